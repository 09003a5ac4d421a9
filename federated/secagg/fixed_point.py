"""Updates as 32-bit words whose sum, over a whole cohort, cannot overflow."""

import math
from dataclasses import dataclass

import numpy as np

from pocketfed.core.arrays import Array, Vector, Words
from pocketfed.core.errors import PeerError
from pocketfed.federated.backend import SecureSum, Terms
from pocketfed.runtime.local_update import LocalUpdate

# After the values come four counters, each in 16-bit digits, which leaves room for the carries.
_DIGITS, _COUNTERS = 4, 4
_LOSS_UNIT = 2.0**-16


@dataclass(frozen=True)
class FixedPoint:
    """The coding for at most `cohort` vectors, none with a value beyond `limit`."""

    limit: float
    cohort: int

    @staticmethod
    def words_for(values: int) -> int:
        return values + _DIGITS * _COUNTERS

    @classmethod
    def of(cls, terms: Terms) -> "FixedPoint":
        if terms.limit is None or terms.cohort is None:
            raise PeerError("the task lacks the terms of a secure sum")
        return cls(terms.limit, terms.cohort)

    def factor_to_fit(self, update: LocalUpdate) -> float | None:
        """The factor that brings a weighted update within the limit. None if it is not finite."""
        largest = float(max(update.delta.max(), -update.delta.min())) * update.examples
        return self.limit / max(largest, self.limit) if math.isfinite(largest + update.loss) else None

    def weighted(self, update: LocalUpdate) -> Words:
        """The update times its example count."""
        if (factor := self.factor_to_fit(update)) is None:
            return _words(np.zeros_like(update.delta), 0, 0, 0, 1)
        values = np.multiply(update.delta, update.examples * factor / self._unit, dtype=np.float64)
        loss = round(max(0.0, update.loss) * update.examples / _LOSS_UNIT)
        return _words(np.rint(values), update.examples, loss, factor < 1, 0)

    def bounded(self, contribution: Vector) -> Words:
        """Rounded towards zero, so that its norm cannot grow. It says nothing else about the device."""
        return _words(np.trunc(contribution.astype(np.float64) / self._unit), 0, 0, 0, 0)

    def totals(self, words: Words) -> SecureSum:
        cut = len(words) - _DIGITS * _COUNTERS
        examples, loss, clipped, diverged = (
            sum(digit << 16 * place for place, digit in enumerate(digits))
            for digits in words[cut:].reshape(_COUNTERS, _DIGITS).tolist()
        )
        return SecureSum(
            words[:cut].view(np.int32) * self._unit, examples, loss * _LOSS_UNIT, clipped, diverged
        )

    @property
    def _unit(self) -> float:
        return self.limit * self.cohort / (2**31 - 2**12)  # The slack takes each member's rounding.


def _words(values: Array, *counters: int) -> Words:
    digits = [
        min(int(counter), 2**64 - 1) >> 16 * place & 0xFFFF
        for counter in counters
        for place in range(_DIGITS)
    ]
    return np.concatenate([values, digits], dtype=np.int32, casting="unsafe").view(np.uint32)
