"""What is recorded of each round: one line of a run's metrics.jsonl."""

import math
from dataclasses import dataclass

import numpy as np

from pocketfed.models.data.examples import Vector
from pocketfed.models.errors import DivergedError
from pocketfed.models.records import Count, NonNegative, Share, Whole
from pocketfed.models.rounds.evaluation import Evaluation
from pocketfed.models.rounds.tally import Tally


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
    """A figure that was not measured in this round is None."""

    round: Count
    clients: Whole | None
    train_loss: float | None
    test_loss: float | None
    test_accuracy: Share | None
    bytes_up: Whole
    bytes_down: Whole
    seconds: NonNegative
    drift: NonNegative | None = None
    spread: Spread | None = None
    attempts: Count = 1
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
    number: int,
    tally: Tally,
    cost: RoundCost,
    *,
    mean: Vector,
    train_loss: float,
    evaluation: Evaluation,
    now: float,
) -> RoundMetrics:
    score = evaluation.score
    if score is not None and not math.isfinite(score.loss):
        raise DivergedError(number, "the test loss is no longer finite")
    return RoundMetrics(
        round=number,
        clients=len(tally.accepted),
        train_loss=train_loss,
        test_loss=None if score is None else score.loss,
        test_accuracy=None if score is None else score.accuracy,
        bytes_up=cost.bytes_up,
        bytes_down=cost.bytes_down,
        seconds=round(now - cost.started, 6),
        drift=tally.drift(mean),
        spread=Spread.of(evaluation.client_accuracies) if evaluation.client_accuracies else None,
        attempts=cost.attempts,
        rejected=len(tally.rejected),
        cohort=tuple(sorted(tally.accepted)),
    )
