"""All that is shown of one model's score: its figures beside their baselines, and whether to trust them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.federated.metrics import figure_of, merit
from pocketfed.federated.metrics.base import Figures, positive_class
from pocketfed.federated.metrics.confusion import matrix
from pocketfed.federated.metrics.score import Score, added

_STANDARD_ERRORS = 2


@dataclass(frozen=True, kw_only=True)
class Summary:
    """A model's `figures` over `count` labels, and the `baselines` that `baseline_name` scores on them.

    `noise` is the standard error of the lead of the last `headline` figure. `variation` is the standard
    deviation of a figure between periods of time, beyond what chance explains. `rows` has figures for each
    class or output, and `confusion` a row for each true class. Of two classes, `positive` is the one that
    precision, recall, F1 and average precision are about.
    """

    count: int
    headline: tuple[str, ...]
    figures: dict[str, float]
    baselines: dict[str, float] = field(default_factory=dict)
    baseline_name: str = ""
    noise: float = 0.0
    variation: dict[str, float] = field(default_factory=dict)
    positive: str | None = None
    rows: dict[str, dict[str, float]] = field(default_factory=dict)
    confusion: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def of(cls, score: Score) -> Self:
        headline, rows, counts = score.headline, score.rows, matrix(score.sums)
        names = [metric.baseline_name for metric in score.metrics.having(score.sums) if metric.baseline_name]
        noise, variation = _over_time(score)
        positive = None
        if counts is not None and len(counts) == len(rows) == 2:
            positive = list(rows)[positive_class(counts.sum(1))]
        return cls(
            count=score.count,
            headline=headline,
            figures=score.figures,
            baselines={name: value for name, value in score.baselines.items() if name in score.figures},
            baseline_name=names[-1] if names else "",
            noise=max(noise, score.noise.get(headline[-1], 0.0)),
            variation=variation,
            positive=positive,
            rows=rows,
            confusion=() if counts is None else tuple(tuple(map(round, row)) for row in counts.tolist()),
        )

    @property
    def only_answer(self) -> str | None:
        """The class that the model gives for every row, if it tells none apart."""
        answers = [name for name, figures in self.rows.items() if figures.get("predicted")]
        return answers[0] if len(answers) == 1 else None

    @property
    def beats_baseline(self) -> bool | None:
        """Whether the model leads its baseline by more than noise. None if there is no baseline."""
        name = self.headline[-1]
        if name not in self.baselines or name not in self.figures:
            return None
        lead = merit(name, self.figures[name] - self.baselines[name])
        return self.only_answer is None and lead > _STANDARD_ERRORS * self.noise

    @property
    def warnings(self) -> list[str]:
        """Why the figures should not be taken at face value."""
        found = []
        if self.beats_baseline is False:
            reason = (
                "beyond noise" if self.only_answer is None else f"and always answers {self.only_answer!r}"
            )
            found.append(f"the model does not beat its baseline ({self.baseline_name}) {reason}")
        for name, deviation in self.variation.items():
            if deviation > (figure_of(name).steady_within or math.inf):
                moves = f"{figure_of(name).title} moves by ±{figure_text(name, _STANDARD_ERRORS * deviation)}"
                return [*found, f"the score varies too much over time to trust: {moves} between periods"]
        return found

    def text(self, also: Iterable[str] = ()) -> str:
        """The headline figures, and `also` some others, each beside its baseline."""
        return beside_baselines([*self.headline, *also], self.figures, self.baselines)


def figure_text(name: str, value: float) -> str:
    return format(value, figure_of(name).format)


def beside_baselines(names: Sequence[str], figures: Figures, baselines: Figures) -> str:
    """As in "accuracy 91.20% (baseline 38.40%)"."""
    return ", ".join(
        f"{figure_of(name).title} {figure_text(name, figures[name])}"
        + (f" (baseline {figure_text(name, baselines[name])})" if name in baselines else "")
        for name in dict.fromkeys(names)
        if name in figures
    )


def _over_time(score: Score) -> tuple[float, dict[str, float]]:
    """The noise and the variation that the periods show.

    Each period is left out in turn (the jackknife), since one alone may lack a class, or any variance.
    """
    periods = [part for part in score.parts if part["count"].item()]
    if not score.metrics.schema.is_time_ordered or len(periods) < 3:
        return 0.0, {}
    rests = [Score(score.metrics, added(p for p in periods if p is not left)) for left in periods]
    judged, variation = score.headline[-1], {}
    # Long easy stretches of one class, such as a room's nights, steady an accuracy but not an F1.
    for name in dict.fromkeys((*score.headline, *["f1"] * (score.metrics.spec.classes == 2))):
        if name in score.figures and figure_of(name).steady_within:
            estimates = [rest.figures[name] for rest in rests if name in rest.figures]
            if name == "accuracy" and (counts := matrix(score.sums)) is not None and len(counts) > 2:
                estimates = [_accuracy_at_mix_of(counts, matrix(rest.sums)) for rest in rests]
            error = _jackknife(estimates)
            variation[name] = math.sqrt(len(periods) * max(0, error**2 - score.noise.get(name, 0) ** 2))
    leads = [r.figures[judged] - r.baselines.get(judged, 0) for r in rests if judged in r.figures]
    return _jackknife(leads), variation


def _accuracy_at_mix_of(whole: Array, part: Array | None) -> float:
    """The accuracy of a `part` of a confusion matrix, if it had the classes in the shares of the `whole`.

    A recording often goes through its classes in turn. That some are harder is no change over time.
    """
    rows = whole if part is None else np.where(part.sum(1, keepdims=True) > 0, part, whole)
    return float(np.average(rows.diagonal() / np.maximum(rows.sum(1), 1e-9), weights=whole.sum(1)))


def _jackknife(estimates: Sequence[float]) -> float:
    return float(np.std(estimates)) * math.sqrt(len(estimates) - 1) if estimates else 0.0
