"""What is recorded of each round: one line of a run's metrics.jsonl."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from pocketfed.core.errors import DivergedError
from pocketfed.core.records import Count, NonNegative, Share, Whole
from pocketfed.federated.aggregator import Attendance
from pocketfed.federated.evaluation import Evaluation
from pocketfed.federated.privacy.mechanism import spent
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
class RoundMetrics:
    """A figure that was not measured in this round, or that privacy withholds, is None."""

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


@dataclass
class RoundCost:
    """What the round under way has taken so far, over all its attempts."""

    started: float
    attempts: int = 0
    bytes_up: int = 0
    bytes_down: int = 0


def summarise(
    manifest: Manifest,
    number: int,
    attendance: Attendance | None,
    evaluation: Evaluation,
    cost: RoundCost,
    *,
    now: float,
) -> RoundMetrics:
    score = evaluation.score
    if score is not None and not math.isfinite(score.loss):
        raise DivergedError(number, "the test loss is no longer finite")
    public = RoundMetrics(
        round=number,
        test_loss=None if score is None else score.loss,
        test_accuracy=None if score is None else score.accuracy,
        epsilon=spent(manifest, number),
    )
    if manifest.budget is not None or attendance is None:  # Even bytes and seconds give a cohort's size away.
        return public
    return dataclasses.replace(
        public,
        **vars(attendance),
        clients=len(attendance.cohort),
        bytes_up=cost.bytes_up,
        bytes_down=cost.bytes_down,
        seconds=round(now - cost.started, 6),
        spread=Spread.of(evaluation.client_accuracies) if evaluation.client_accuracies else None,
        attempts=cost.attempts,
    )
