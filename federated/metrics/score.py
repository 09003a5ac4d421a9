"""The sums of all of a model's metrics over some examples."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pocketfed.core.arrays import Array, Examples, Vector
from pocketfed.core.errors import PocketfedError
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.base import Figures, Metric, Outputs, Sums
from pocketfed.runtime.pool import RuntimePool
from pocketfed.runtime.signatures import Runtime

_BLOCK = 100  # Rows. The `evaluate` signature takes a divisor of it, so none is wasted.
_VALUES_AT_ONCE = 2**20  # Of the predictions, so that memory does not grow with a device's data.


@dataclass(frozen=True, eq=False)
class Score:
    """Scores add up to that of all their examples together.

    `parts` has the sums of each part of the rows; see `MetricSet`. A device of an earlier release sends no
    parts, and lacks some of the sums.
    """

    metrics: MetricSet
    sums: Sums
    parts: tuple[Sums, ...] = ()

    @classmethod
    def of(cls, runtime: Runtime, weights: Vector, examples: Examples, metrics: MetricSet) -> "Score":
        spec, parts = metrics.spec, part_numbers(len(examples), metrics)
        values = math.prod(spec.label_shape) * (spec.classes or 1)
        rows = _BLOCK * max(1, _VALUES_AT_ONCE // (values * _BLOCK))
        pieces = (slice(start, start + rows) for start in range(0, len(examples), rows))
        return _whole(_piece(runtime, weights, examples.take(at), parts[at], metrics) for at in pieces)

    @classmethod
    def of_parts(cls, metrics: MetricSet, parts: Sequence[Sums]) -> "Score":
        return cls(metrics, added(parts), tuple(parts))

    def __add__(self, other: "Score") -> "Score":
        pairs = zip(self.parts, other.parts, strict=False)
        parts = tuple(map(added, pairs)) or self.parts or other.parts
        return Score(self.metrics, added([self.sums, other.sums]), parts)

    def scaled(self, factor: float) -> "Score":
        sums, *parts = ({k: values * factor for k, values in of.items()} for of in (self.sums, *self.parts))
        return Score(self.metrics, sums, tuple(parts))

    def half(self, which: int) -> "Score | None":
        """The score on the first or the second half of the rows, if there are any."""
        size = len(self.parts) // 2
        half = Score(self.metrics, added(self.parts[which * size : (which + 1) * size]))
        return half if size and half.count else None

    @functools.cached_property
    def figures(self) -> dict[str, float]:
        return self._gathered(lambda metric: metric.figures(self.sums))

    @functools.cached_property
    def baselines(self) -> dict[str, float]:
        """Metrics know a baseline for the task's own loss, and not for one from `compile()`."""
        found = self._gathered(lambda metric: metric.baselines(self.sums))
        return {name: value for name, value in found.items() if name != "loss" or not self.metrics.spec.loss}

    @property
    def noise(self) -> dict[str, float]:
        return self._gathered(lambda metric: metric.noise(self.sums, self.baselines))

    @property
    def headline(self) -> tuple[str, ...]:
        """The figures that say most about this task. A model is judged by the last."""
        return next(filter(None, (m.headline(self.sums) for m in reversed(self.metrics.having(self.sums)))))

    @property
    def rows(self) -> dict[str, dict[str, float]]:
        """Figures for each class or output."""
        rows: dict[str, dict[str, float]] = {}
        with np.errstate(all="ignore"):
            for metric in self.metrics.having(self.sums):
                for name, figures in metric.rows(self.sums).items():
                    rows.setdefault(name, {}).update(_defined(figures))
        return rows

    @property
    def criterion(self) -> str:
        """The figure by which to choose between models: the run's target, or else what suits the task."""
        return next((name for name in self.metrics.targets if name in self.figures), self.headline[-1])

    @property
    def count(self) -> int:
        return round(float(self.sums["count"].item()))

    @property
    def loss(self) -> float:
        return float(self.sums["loss"].item() / self.sums["count"].item())

    @property
    def accuracy(self) -> float | None:
        correct = self.sums.get("correct")
        return None if correct is None else min(1.0, float(correct.item() / self.sums["count"].item()))

    def _gathered(self, ask: Callable[[Metric], Figures]) -> dict[str, float]:
        with np.errstate(all="ignore"):
            return _defined({k: v for m in self.metrics.having(self.sums) for k, v in ask(m).items()})


def without_each(scores: Sequence[Score], name: str) -> list[float | None]:
    """For each score, the figure `name` of all the others together, where they have one."""
    metric = next(metric for metric in scores[0].metrics.all if name in metric.shown)
    needed = {"count", *metric.sizes()}
    own = [{k: score.sums[k] for k in needed} if needed <= score.sums.keys() else {} for score in scores]
    before, after = (
        list(itertools.accumulate(order, lambda a, b: added([a, b]), initial=added([])))
        for order in (own, own[::-1])
    )
    others = (added(pair) for pair in zip(before[:-1], after[-2::-1], strict=True))
    with np.errstate(all="ignore"):
        return [
            _defined(metric.figures(sums)).get(name) if sums and sums["count"] else None for sums in others
        ]


def added(many: Iterable[Sums]) -> Sums:
    totals: dict[str, Array] = {}
    for sums in many:
        for name, values in sums.items():
            totals[name] = totals[name] + values if name in totals else values
    return totals


def total(scores: Iterable[Score]) -> Score | None:
    scores = iter(scores)
    first = next(scores, None)
    return None if first is None else sum(scores, first)


def part_numbers(rows: int, metrics: MetricSet) -> Array:
    """The part that each row belongs to."""
    positions = np.arange(rows)
    return positions * metrics.parts // rows if metrics.schema.is_time_ordered else positions % metrics.parts


def score_on_all_cores(pool: RuntimePool, weights: Vector, examples: Examples, metrics: MetricSet) -> Score:
    # About ten pieces however many cores there are, so that a score does not depend on the machine.
    rows, parts = (
        _BLOCK * min(10, 1 + (len(examples) - 1) // (10 * _BLOCK)),
        part_numbers(len(examples), metrics),
    )
    pieces = [slice(start, start + rows) for start in range(0, len(examples), rows)]
    return _whole(pool.map(lambda on, at: _piece(on, weights, examples.take(at), parts[at], metrics), pieces))


def _piece(runtime: Runtime, weights: Vector, examples: Examples, parts: Array, metrics: MetricSet) -> Score:
    evaluated = runtime.evaluate(weights, examples)
    predictions = evaluated.get("predictions")
    if predictions is None:  # An earlier release's graph gives them only through `infer`.
        is_needed = any(metric.needs_predictions for metric in metrics.all)
        predictions = runtime.infer(weights, examples.x) if is_needed else np.empty((len(examples), 0))
    outputs = Outputs(
        examples,
        evaluated["loss"],
        evaluated["correct"],
        predictions,
        lambda other: runtime.evaluate(weights, other)["loss"],
    )
    return Score.of_parts(metrics, [_sums(outputs.take(parts == at), metrics) for at in range(metrics.parts)])


def _sums(outputs: Outputs, metrics: MetricSet) -> Sums:
    if not outputs.examples:
        return {name: np.zeros(size) for name, size in metrics.sizes.items()}
    with np.errstate(all="ignore"):  # A model that has diverged is found by its loss.
        sums = {name: values for metric in metrics.all for name, values in metric.sums(outputs).items()}
    return {name: np.asarray(values, np.float64).ravel() for name, values in sums.items()}


def _whole(pieces: Iterable[Score]) -> Score:
    score = total(pieces)
    if score is None or score.count == 0:
        raise PocketfedError("there are no labels to score the model on")
    return score


def _defined(figures: Figures) -> dict[str, float]:
    return {name: float(value) for name, value in figures.items() if math.isfinite(value)}
