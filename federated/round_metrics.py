"""What is recorded of each round: one line of a run's metrics.jsonl, which an `Observer` also gets."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pocketfed.core.records import Count, NonNegative, Share, Whole, since
from pocketfed.federated.evaluation import Evaluation
from pocketfed.federated.metrics import merit
from pocketfed.federated.metrics.base import Figures
from pocketfed.runtime.manifest import Manifest


@dataclass(frozen=True)
class Spread:
    """Accuracy across clients, each counted once however much data it has."""

    deviation: Share
    lowest: Share
    p10: Share
    median: Share
    p90: Share
    highest: Share

    @classmethod
    def of(cls, accuracies: tuple[float, ...]) -> "Spread":
        quantiles = np.quantile(accuracies, [0, 0.1, 0.5, 0.9, 1]).clip(0, 1)
        return cls(float(np.std(accuracies)), *map(float, quantiles))


@dataclass(frozen=True, kw_only=True)
class CohortMetrics:
    """What is known of a round's updates."""

    cohort: tuple[str, ...]
    train_loss: float
    rejected: int
    drift: float | None = None
    attempts: int = 1


@dataclass
class RoundCost:
    """What a round has taken so far, over all its attempts."""

    bytes_up: int = 0
    bytes_down: int = 0
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class RoundMetrics:
    """The record of one round. A figure that was not measured, or that privacy withholds, is None.

    `scores` has the figures of any metrics besides loss and accuracy, and `baselines` what a rule that needs
    no model scores on the same rows. `headline` names the figures that say most about the task.
    """

    round: Count
    clients: Whole | None = None
    train_loss: float | None = None
    test_loss: float | None = None
    test_accuracy: Share | None = None
    bytes_up: Whole | None = None
    bytes_down: Whole | None = None
    seconds: NonNegative | None = None
    epsilon: NonNegative | None = None
    drift: NonNegative | None = None
    spread: Spread | None = None
    attempts: Count | None = None
    rejected: Whole | None = None
    cohort: tuple[str, ...] | None = None
    scores: dict[str, float] | None = since(2, None)
    baselines: dict[str, float] | None = since(2, None)
    headline: tuple[str, ...] | None = since(2, None)

    @classmethod
    def of(cls, number: int, cohort: CohortMetrics | None, evaluation: Evaluation, cost: RoundCost) -> Self:
        score = evaluation.score
        figures, baselines = (dict(score.figures), score.baselines) if score else ({}, {})
        return cls(
            round=number,
            clients=None if cohort is None else len(cohort.cohort),
            test_loss=figures.pop("loss", None),
            test_accuracy=figures.pop("accuracy", None),
            scores=_rounded(figures),
            baselines=_rounded(baselines),
            headline=score.headline if score else None,
            spread=Spread.of(accuracies) if (accuracies := evaluation.client_accuracies) else None,
            **vars(cost),
            **(vars(cohort) if cohort else {}),
        )

    @property
    def figures(self) -> dict[str, float]:
        """All the scores by name, with `loss` and `accuracy`."""
        usual = {"loss": self.test_loss, "accuracy": self.test_accuracy}
        return {name: value for name, value in usual.items() if value is not None} | (self.scores or {})

    def is_on_target(self, targets: Figures) -> bool:
        """A target that the baseline meets too says nothing of the model, so it is never reached."""
        return meets(self.figures, targets) and not meets(self.baselines or {}, targets)


def meets(figures: Figures, targets: Figures) -> bool:
    """Whether there are targets, and each figure is at least as good as its own."""
    return bool(targets) and all(
        name in figures and merit(name, figures[name] - target) >= 0 for name, target in targets.items()
    )


def _rounded(figures: Figures) -> dict[str, float] | None:
    return {name: float(f"{value:.6g}") for name, value in figures.items()} or None


class Observer:
    """Follows a run. Override what you need. An exception stops the run, which can then be resumed."""

    def begin(self, manifest: Manifest, rounds_done: int) -> None:
        """Rounds are about to start, or to resume after `rounds_done`."""

    def activity(self, text: str) -> None:
        """What is being done, or waited for."""

    def waiting(self, text: str) -> None:
        """The run cannot go on until more devices are ready."""
        self.activity(text)

    def round_done(self, metrics: RoundMetrics) -> None:
        """A round has been recorded."""
