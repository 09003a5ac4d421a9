"""What comes of a round's updates, and what it changes for the next round."""

import dataclasses
from dataclasses import dataclass

from pocketfed.core.arrays import Vector
from pocketfed.core.records import Positive, since
from pocketfed.federated.privacy.mechanism import Mechanism
from pocketfed.runtime.manifest import Scale


@dataclass(frozen=True)
class Limits:
    """Fixed before each attempt. `clip` is differential privacy's, and `secure` a secure sum's range.

    `rejected` are the clients whose latest update was rejected. They are not asked for scores.
    """

    scale: Scale
    clip: Positive | None = None
    secure: Positive | None = None
    rejected: tuple[str, ...] = since(2, ())

    def after_release(
        self, mechanism: Mechanism, noisy_mean: Vector, weights: Vector, round_number: int
    ) -> "Limits":
        return dataclasses.replace(self, clip=mechanism.next_clip(noisy_mean, weights, round_number))


@dataclass(frozen=True, kw_only=True)
class Attendance:
    """What may be said about a round's updates. Under differential privacy that is nothing."""

    cohort: tuple[str, ...]
    train_loss: float
    rejected: int
    drift: float | None = None
