"""Updates as 32-bit words whose sum, over a whole cohort, cannot overflow."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pocketfed.core.arrays import Array, Vector
from pocketfed.federated.aggregators.bounds import growth
from pocketfed.federated.secagg.formats import Words
from pocketfed.runtime.local_update import LocalUpdate
from pocketfed.runtime.manifest import Manifest

# After the values come four counters, each in 16-bit digits, which leaves room for the carries.
_DIGITS, _COUNTERS = 4, 4
_LOSS_UNIT = 2.0**-16
_HEADROOM = 16


@dataclass(frozen=True, eq=False)
class Totals:
    """Sums over the cohort. `cramped` updates had to be scaled down, and `diverged` ones were not finite."""

    values: NDArray[np.float64]
    examples: int
    loss: float
    cramped: int
    diverged: int


@dataclass(frozen=True)
class FixedPoint:
    """For at most `cohort` vectors, none with a value beyond `limit`."""

    limit: float
    cohort: int

    @staticmethod
    def words_for(values: int) -> int:
        return values + _DIGITS * _COUNTERS

    def weighted(self, update: LocalUpdate) -> Words:
        """The update times its example count."""
        largest = float(max(update.delta.max(), -update.delta.min())) * update.examples
        if not math.isfinite(largest + update.loss):
            return _words(np.zeros_like(update.delta), 0, 0, 0, 1)
        factor = update.examples * self.limit / max(largest, self.limit) / self._unit
        loss = round(max(0.0, update.loss) * update.examples / _LOSS_UNIT)
        return _words(
            np.rint(np.multiply(update.delta, factor, dtype=np.float64)),
            update.examples,
            loss,
            largest > self.limit,
            0,
        )

    def bounded(self, contribution: Vector) -> Words:
        """Rounded towards zero, so that its norm cannot grow. It says nothing else about the device."""
        return _words(np.trunc(contribution.astype(np.float64) / self._unit), 0, 0, 0, 0)

    def totals(self, words: Words) -> Totals:
        cut = len(words) - _DIGITS * _COUNTERS
        examples, loss, cramped, diverged = (
            sum(digit << 16 * place for place, digit in enumerate(digits))
            for digits in words[cut:].reshape(_COUNTERS, _DIGITS).tolist()
        )
        return Totals(words[:cut].view(np.int32) * self._unit, examples, loss * _LOSS_UNIT, cramped, diverged)

    @property
    def _unit(self) -> float:
        return self.limit * self.cohort / (2**31 - 2**12)  # The slack takes each member's rounding.


def first_limit(manifest: Manifest) -> float:
    """A few times the norm of the largest client's weighted update, which no single value of it can reach."""
    scale, training = manifest.scale, manifest.settings.training
    examples = math.ceil(scale.largest_client)
    usual_norm = growth(examples, training) * math.hypot(scale.update_size, scale.statistics_size)
    return 4 * examples * (usual_norm or 1.0)


def next_limit(limit: float, totals: Totals, manifest: Manifest) -> float:
    """Wider if an update did not fit, but never so wide that a wild one costs the others their precision."""
    widest = 4 * first_limit(manifest) * max(1.0, totals.examples / manifest.scale.largest_client)
    return max(limit, min(_HEADROOM * limit, widest)) if totals.cramped else limit


def _words(values: Array, *counters: int) -> Words:
    digits = [
        min(int(counter), 2**64 - 1) >> 16 * place & 0xFFFF
        for counter in counters
        for place in range(_DIGITS)
    ]
    return np.concatenate([values, digits], dtype=np.int32, casting="unsafe").view(np.uint32)
