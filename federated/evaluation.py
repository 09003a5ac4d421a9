"""A round's scores, and choosing from them the round whose model a run delivers."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.records import Count, Share, Whole, since
from pocketfed.federated.metrics import merit
from pocketfed.federated.metrics.score import Score, added, total, without_each
from pocketfed.federated.metrics.summary import Summary

SERVER = ""  # Stands for the server's test set among client ids, none of which is empty.
_TIE = 1e-9


@dataclass(frozen=True)
class ClientScore:
    """A model's mean loss and accuracy over `count` of one client's validation labels.

    Where another figure is the `criterion`, `pooled` is its value over all the clients that were scored, and
    `without` its value over all but this one. One client's own rows may be too few to have an F1 or an AUC.
    """

    client: str
    loss: float
    accuracy: Share | None
    count: Whole
    criterion: str | None = since(2, None)
    pooled: float | None = since(2, None)
    without: float | None = since(2, None)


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

    @functools.cached_property
    def parts(self) -> tuple[ClientScore, ...]:
        """What `score` is made of."""
        return self._compared(self._scores)

    def half(self, which: int) -> tuple[ClientScore, ...]:
        """The same, on one half of each client's rows."""
        return self._compared({c: half for c, score in self._scores.items() if (half := score.half(which))})

    @property
    def _scores(self) -> Mapping[str, Score]:
        return self.on_clients if self.on_server is None else {SERVER: self.on_server}

    def _compared(self, scores: Mapping[str, Score]) -> tuple[ClientScore, ...]:
        parts = tuple(ClientScore(client, s.loss, s.accuracy, s.count) for client, s in scores.items())
        if not parts or self.score is None or (name := self.score.criterion) in ("accuracy", "r2"):
            return parts  # Each client's own accuracy or loss says the same.
        together = Score(self.score.metrics, added(score.sums for score in scores.values()))
        return tuple(
            replace(part, criterion=name, pooled=together.figures.get(name), without=without)
            for part, without in zip(parts, without_each(list(scores.values()), name), strict=True)
        )

    @property
    def client_accuracies(self) -> tuple[float, ...]:
        return self.estimated or tuple(s.accuracy for s in self.on_clients.values() if s.accuracy is not None)


@dataclass(frozen=True)
class HalfBest:
    """The best round by one half of the rows, and its `figures` on the other half, which had no say."""

    round: Count
    scores: tuple[ClientScore, ...]
    figures: dict[str, float]


@dataclass(frozen=True)
class BestRound:
    """The best round so far, with the scores that a later round has to match.

    The best of many rounds owes part of its score to luck on the very rows that chose it. To measure that
    part, each of the two `halves` chooses a round of its own, which is then judged on the other
    (cross-fitting). `on_halves` are this round's figures on the rows that judge each.
    """

    round: Count
    scores: tuple[ClientScore, ...]
    measured: Summary | None = since(2, None)
    halves: tuple[HalfBest, ...] = since(2, ())
    on_halves: tuple[dict[str, float], ...] = since(2, ())

    @property
    def summary(self) -> Summary | None:
        """What to report of the model: its figures as `measured`, less what they owe to its being chosen."""
        return self.measured and self.without_luck(self.measured)

    def without_luck(self, summary: Summary) -> Summary:
        """Corrects a score of this round's model, or of one adapted from it, on the rows that chose it."""
        figures = dict(summary.figures)
        pairs = list(zip(self.on_halves, (half.figures for half in self.halves), strict=False))
        for name, value in figures.items():
            gaps = [own[name] - fair[name] for own, fair in pairs if name in own and name in fair]
            is_score = name in summary.baselines or name in ("loss", "accuracy")  # Unlike, say, a threshold.
            if is_score and merit(name, luck := sum(gaps) / 2) > 0:
                figures[name] = max(value - luck, 0.0) if name != "r2" else value - luck
        return replace(summary, figures=figures)

    def is_matched_by(self, scores: Sequence[ClientScore], *, asked: int) -> bool:
        """Whether a model with these scores, from some of `asked` clients, is at least as good.

        Their criterion decides, which by default is accuracy. Loss does where that is tied or absent, or
        where the verdict would hang on one client.
        """
        if len(scores) < max(1, min(2, asked, len(self.scores))):  # One answer of several is not a verdict.
            return False
        earlier = {score.client: score for score in self.scores}
        common = [score for score in scores if score.client in earlier]
        # Clients differ far more from each other than from round to round, so compare each with itself.
        if is_paired := 2 * len(common) > min(len(scores), len(earlier)):
            before = _merits([earlier[score.client] for score in common])
            gain = _winsorized_mean(_merits(common) - before, common)
        else:
            gain = _winsorized_mean(_merits(scores), scores) - _winsorized_mean(
                _merits(self.scores), self.scores
            )
        lead, loss = gain
        if scores[0].criterion or self.scores[0].criterion:
            # A pooled figure would take a change of clients for a change of the model.
            has_changed = is_paired and len(scores) + len(earlier) - 2 * len(common) > 1
            lead = 0.0 if has_changed else _agreed_gain(self.scores, scores)
        return bool(lead > 0 if abs(lead) > _TIE else loss >= 0)


def best_after(best: BestRound | None, number: int, evaluation: Evaluation) -> BestRound | None:
    """The best round, now that round `number` has had its `evaluation`."""
    score, asked = evaluation.score, evaluation.asked
    if score is None:
        return best
    judges = tuple(half.figures for which in (1, 0) if (half := score.half(which)))
    halves = best.halves if best else ()
    if len(judges) < 2:
        judges = ()
    else:
        new = [HalfBest(number, evaluation.half(which), judges[which]) for which in (0, 1)]
        halves = tuple(
            now if BestRound(was.round, was.scores).is_matched_by(now.scores, asked=asked) else was
            for was, now in zip(halves, new, strict=False)
        ) or tuple(new)
    if best is None or best.is_matched_by(evaluation.parts, asked=asked):
        return BestRound(number, evaluation.parts, Summary.of(score), halves, judges)
    return replace(best, halves=halves)


def _agreed_gain(before: Sequence[ClientScore], after: Sequence[ClientScore]) -> float:
    """The gain in the pooled criterion, if it has one sign whichever client is left out. Otherwise 0."""
    name = after[0].criterion
    if name is None or name != before[0].criterion:
        return 0.0
    was, now = ({score.client: score.without for score in scores} for scores in (before, after))
    pairs = [(before[0].pooled, after[0].pooled)]
    if min(len(was), len(now)) > 1:
        pairs += [
            (was.get(client, before[0].pooled), now.get(client, after[0].pooled)) for client in was | now
        ]
    gains = [0.0 if old is None or new is None else merit(name, new - old) for old, new in pairs]
    return max(min(gains), 0.0) + min(max(gains), 0.0)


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
