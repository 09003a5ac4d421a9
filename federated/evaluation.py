"""A round's scores, and choosing from them the round whose model a run delivers."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.records import Count, Share, Whole
from pocketfed.federated.metrics.score import Score, total

SERVER = ""  # Stands for the server's test set among client ids, none of which is empty.


@dataclass(frozen=True)
class ClientScore:
    """A model's mean loss and accuracy over `count` of one client's validation labels."""

    client: str
    loss: float
    accuracy: Share | None
    count: Whole


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The scores of the server's test set, and of those of the `asked` clients that answered.

    Where clients have no validation rows, a simulation gives `estimated` accuracies for them.
    """

    on_server: Score | None = None
    on_clients: Mapping[str, Score] = field(default_factory=dict)
    asked: int = 0
    estimated: tuple[float, ...] = ()

    def capped(self, most_labels: float) -> "Evaluation":
        """The same, with no client counting for more than `most_labels`."""
        scores = {  # In order, so that the order of arrival leaves no trace in a sum.
            client: score.scaled(most_labels / score.count) if score.count > most_labels else score
            for client, score in sorted(self.on_clients.items())
        }
        return replace(self, on_clients=scores)

    @functools.cached_property
    def score(self) -> Score | None:
        """The server's where it has a test set, and otherwise that of all the clients together."""
        return self.on_server or total(self.on_clients.values())

    @property
    def parts(self) -> tuple[ClientScore, ...]:
        """What `score` is made of."""
        scores = self.on_clients if self.on_server is None else {SERVER: self.on_server}
        return tuple(ClientScore(client, s.loss, s.accuracy, s.count) for client, s in scores.items())

    @property
    def client_accuracies(self) -> tuple[float, ...]:
        return self.estimated or tuple(s.accuracy for s in self.on_clients.values() if s.accuracy is not None)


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
