"""Evaluation metrics, as named sums that add up across clients.

A client sends its sums, the server adds them, and each metric turns the totals into figures.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pocketfed.core.arrays import Array, Examples, Vector
from pocketfed.core.errors import PocketfedError
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.pool import RuntimePool
from pocketfed.runtime.signatures import Runtime

Sums = Mapping[str, Array]  # Each is a vector of float64.

_BLOCK = 100  # Rows. The `evaluate` signature takes a divisor of it, so none is wasted.


class Outputs:
    """What a model makes of some labelled examples. Each signature is run only if a metric needs it."""

    def __init__(self, runtime: Runtime, weights: Vector, examples: Examples) -> None:
        self._runtime, self._weights, self.examples, self.spec = runtime, weights, examples, runtime.spec

    @functools.cached_property
    def evaluated(self) -> Mapping[str, Array]:
        """Each example's summed `loss`, and its number of `correct` labels."""
        return self._runtime.evaluate(self._weights, self.examples)

    @functools.cached_property
    def predictions(self) -> Array:
        return self._runtime.infer(self._weights, self.examples.x)


class Metric(ABC):
    @abstractmethod
    def sizes(self, spec: ModelSpec) -> Mapping[str, int]:
        """The name and length of each of its sums. There are none for a model that it does not suit."""

    @abstractmethod
    def sums(self, outputs: Outputs) -> Mapping[str, ArrayLike]: ...

    @abstractmethod
    def figures(self, sums: Sums) -> Mapping[str, float]:
        """What the totals say, by the names under which it is recorded."""


class Loss(Metric):
    """The mean loss of a label. An example may have several labels, and padding is not counted."""

    def sizes(self, spec: ModelSpec) -> Mapping[str, int]:
        return {"count": 1, "loss": 1}

    def sums(self, outputs: Outputs) -> Mapping[str, ArrayLike]:
        count = outputs.spec.labels_per_example(outputs.examples.y).sum()
        return {"count": count, "loss": outputs.evaluated["loss"].sum(dtype=np.float64)}

    def figures(self, sums: Sums) -> Mapping[str, float]:
        return {"loss": sums["loss"].item() / sums["count"].item()}


class Accuracy(Metric):
    def sizes(self, spec: ModelSpec) -> Mapping[str, int]:
        return {} if spec.task == "regression" else {"correct": 1}

    def sums(self, outputs: Outputs) -> Mapping[str, ArrayLike]:
        return {"correct": outputs.evaluated["correct"].sum(dtype=np.float64)}

    def figures(self, sums: Sums) -> Mapping[str, float]:
        return {"accuracy": min(1.0, sums["correct"].item() / sums["count"].item())}


METRICS: list[Metric] = [Loss(), Accuracy()]


def sum_sizes(spec: ModelSpec) -> dict[str, int]:
    return {name: size for metric in METRICS for name, size in metric.sizes(spec).items()}


@dataclass(frozen=True, eq=False)
class Score:
    """The sums of all metrics over some examples. Scores add up to that of all their examples together."""

    spec: ModelSpec
    sums: Sums

    @classmethod
    def of(cls, runtime: Runtime, weights: Vector, examples: Examples) -> "Score":
        outputs, suited = Outputs(runtime, weights, examples), (m for m in METRICS if m.sizes(runtime.spec))
        sums = {name: value for metric in suited for name, value in metric.sums(outputs).items()}
        score = cls(runtime.spec, {name: np.ravel(value).astype(np.float64) for name, value in sums.items()})
        if score.count == 0:
            raise PocketfedError("there are no labels to score the model on")
        return score

    def __add__(self, other: "Score") -> "Score":
        """A device of an earlier release may lack some of the sums."""
        added = {name: values + self.sums.get(name, 0) for name, values in other.sums.items()}
        return Score(self.spec, {**self.sums, **added})

    def scaled(self, factor: float) -> "Score":
        return Score(self.spec, {name: values * factor for name, values in self.sums.items()})

    @functools.cached_property
    def figures(self) -> dict[str, float]:
        known = (m for m in METRICS if (names := m.sizes(self.spec).keys()) and names <= self.sums.keys())
        return {name: value for metric in known for name, value in metric.figures(self.sums).items()}

    @property
    def count(self) -> int:
        return round(float(self.sums["count"].item()))

    @property
    def loss(self) -> float:
        return self.figures["loss"]

    @property
    def accuracy(self) -> float | None:
        return self.figures.get("accuracy")


def total(scores: Iterable[Score]) -> Score | None:
    scores = list(scores)
    return sum(scores[1:], scores[0]) if scores else None


def score_each(pool: RuntimePool, weights: Vector, sets: Sequence[Examples]) -> list[Score]:
    """A score for each set of examples, computed on all cores."""
    # About ten pieces however many cores there are, so that a score does not depend on the machine.
    rows = _BLOCK * min(10, 1 + (sum(map(len, sets)) - 1) // (10 * _BLOCK))
    pieces = [(at, start) for at, examples in enumerate(sets) for start in range(0, len(examples), rows)]

    def score(runtime: Runtime, piece: tuple[int, int]) -> Score:
        return Score.of(runtime, weights, sets[piece[0]].take(slice(piece[1], piece[1] + rows)))

    totals: dict[int, Score] = {}
    for (at, _), part in zip(pieces, pool.map(score, pieces), strict=True):
        totals[at] = totals[at] + part if at in totals else part
    return list(totals.values())
