"""Choosing the round whose model a run delivers: the best by validation, whatever any one client claims."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.records import Count, Share, Whole

SERVER = ""  # Stands for the server's test set among client ids, none of which is empty.


@dataclass(frozen=True)
class ClientScore:
    """A model's mean loss and accuracy over `count` of one client's validation labels."""

    client: str
    loss: float
    accuracy: Share | None
    count: Whole


@dataclass(frozen=True)
class BestRound:
    """The best round so far, with the scores that a later round has to match."""

    round: Count
    scores: tuple[ClientScore, ...]

    def is_matched_by(self, scores: Sequence[ClientScore], *, asked: int) -> bool:
        """Whether a model with these scores, from some of `asked` clients, is at least as good.

        Accuracy decides, and loss where accuracy is tied or absent.
        """
        if len(scores) < max(1, min(2, asked, len(self.scores))):  # One answer of several is not a verdict.
            return False
        earlier = {score.client: score for score in self.scores}
        common = [score for score in scores if score.client in earlier]
        # Clients differ far more from each other than from round to round, so compare each with itself.
        if 2 * len(common) > min(len(scores), len(earlier)):
            before = _merits([earlier[score.client] for score in common])
            gain = _winsorized_mean(_merits(common) - before, common)
        else:
            gain = _winsorized_mean(_merits(scores), scores) - _winsorized_mean(
                _merits(self.scores), self.scores
            )
        accuracy, loss = gain
        return bool(accuracy > 0 if abs(accuracy) > 1e-9 else loss >= 0)


def _merits(scores: Sequence[ClientScore]) -> Array:
    """A row for each score, in which higher is better."""
    return np.array([(score.accuracy or 0.0, -score.loss) for score in scores])


def _winsorized_mean(rows: Array, scores: Sequence[ClientScore]) -> Array:
    """The mean by count, with each column's extremes, and the largest count, brought in to the next."""
    counts = np.array([score.count for score in scores], np.float64)
    if len(rows) > 2:
        ordered = np.sort(rows, axis=0)
        rows = rows.clip(ordered[1], ordered[-2])
    mean: Array = np.average(rows, axis=0, weights=counts.clip(max=np.sort(counts)[-2:][0]))
    return mean
