"""What is recorded of each round: one line of a run's metrics.jsonl, which an `Observer` also gets."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pocketfed.core.records import Count, NonNegative, Share, Whole, since
from pocketfed.federated.evaluation import Evaluation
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

    `scores` has the figures of any metrics besides loss and accuracy.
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

    @classmethod
    def of(cls, number: int, cohort: CohortMetrics | None, evaluation: Evaluation, cost: RoundCost) -> Self:
        figures = dict(evaluation.score.figures) if evaluation.score else {}
        return cls(
            round=number,
            clients=None if cohort is None else len(cohort.cohort),
            test_loss=figures.pop("loss", None),
            test_accuracy=figures.pop("accuracy", None),
            scores=figures or None,
            spread=Spread.of(accuracies) if (accuracies := evaluation.client_accuracies) else None,
            **vars(cost),
            **(vars(cohort) if cohort else {}),
        )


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
