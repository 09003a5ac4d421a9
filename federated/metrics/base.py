"""What a metric is: named sums that add up across clients, and the figures that their totals give."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from pocketfed.core.arrays import Array, Examples
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Schema

Sums = Mapping[str, Array]  # Each is a vector of float64.
Figures = Mapping[str, float]

# Where one class has this share of the labels, accuracy says little about the others.
DOMINANT_SHARE = 0.75
_RARER_SHARE = 0.4
STEADY = 0.05  # At twice this deviation, later data may well score ten points less.


@dataclass(frozen=True)
class Figure:
    """How to show a figure, and which way is better."""

    title: str
    format: str = ".3f"
    is_error: bool = False  # Lower is better.
    # For a figure that is 1 at best: the most that it may deviate between periods of time, and be trusted.
    steady_within: float | None = None


@dataclass(frozen=True, eq=False)
class Outputs:
    """Some encoded examples, with each one's summed `loss`, number of `correct` labels and predictions."""

    examples: Examples
    loss: Array
    correct: Array
    predictions: Array  # Empty unless some metric `needs_predictions`.
    loss_of: Callable[[Examples], Array]  # The same model's `loss` on other examples.

    def take(self, rows: Array) -> "Outputs":
        return Outputs(
            self.examples.take(rows),
            self.loss[rows],
            self.correct[rows],
            self.predictions[rows],
            self.loss_of,
        )


class Metric(ABC):
    """One kind of sums, for one model. Three methods are required.

    A device of an earlier release sends only `count`, `loss` and `correct`. So a metric's figures must come
    from its own sums, with a count of its own among them if it needs one. A figure that is undefined may be
    left out or NaN. Where two metrics give the same baseline, or a `headline`, the later in METRICS decides.
    """

    shown: ClassVar[Mapping[str, Figure]] = {}  # Its figures, each of which can be a target.
    baseline_name: ClassVar[str] = ""  # What its `baselines` are the figures of, as in "the last value".
    needs_predictions: ClassVar[bool] = True

    def __init__(self, spec: ModelSpec, schema: Schema) -> None:
        self.spec, self.schema = spec, schema

    @abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """The name and length of each of its sums. There are none for a model that it does not suit."""

    @abstractmethod
    def sums(self, outputs: Outputs) -> Mapping[str, ArrayLike]:
        """Its sums over some examples. Zeros are not sent, so a sparse histogram is cheap."""

    @abstractmethod
    def figures(self, sums: Sums) -> Figures:
        """What the totals say, by the names under which it is recorded."""

    def baselines(self, sums: Sums) -> Figures:
        """What a rule that needs no model scores on the same rows, for any metric's figures."""
        return {}

    def noise(self, sums: Sums, baselines: Figures) -> Figures:
        """The standard error of each figure's lead over its baseline, if rows are independent."""
        return {}

    def headline(self, sums: Sums) -> tuple[str, ...]:
        """The figures that a line of progress shows. A model is judged by the last."""
        return ()

    def is_possible(self, sums: Sums) -> bool:
        """Whether `sums["count"]` labels can have given one device's sums."""
        return True

    def rows(self, sums: Sums) -> Mapping[str, Figures]:
        """Figures for each class or output, by its name."""
        return {}


def are_counts(values: Array, total: ArrayLike) -> bool:
    """Whether `values` are whole numbers, none negative, that add up to `total` along their last axis."""
    return bool((values >= 0).all() and (values == np.rint(values)).all() and (values.sum(-1) == total).all())


def share_noise(share: float, count: float) -> float:
    """The standard error of a share of `count`, which stays above 0 at the ends (Agresti and Coull, 1998)."""
    centre = (share * count + 2) / (count + 4)
    return math.sqrt(centre * (1 - centre) / (count + 4))


def positive_class(support: Array) -> int:
    """Which of two classes is the one to detect: the second, unless the first is clearly the rarer."""
    return int(support[0] >= _RARER_SHARE * support.sum())


def is_imbalanced(support: Array) -> bool:
    return bool(support.max() >= DOMINANT_SHARE * support.sum())
