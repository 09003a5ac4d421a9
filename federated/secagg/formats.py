"""What secure aggregation's clients and server send each other: fixed-point vectors, keys and groups.

Members are numbered by the roster.
"""

import hashlib
import math
import struct
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pocketfed.core.arrays import Array, Vector, Words
from pocketfed.core.errors import PeerError
from pocketfed.federated.backend import SecureSum, Terms
from pocketfed.runtime.local_update import LocalUpdate

Step = Literal["share", "mask", "confirm", "reveal"]

STEPS: tuple[Step, ...] = ("share", "mask", "confirm", "reveal")
KEY_BYTES, TAG_BYTES, SHARE_BYTES = 32, 16, 32
ENTRY_BYTES = 2 * KEY_BYTES  # In the roster: the key for sealing, then the key for masks.
ROSTER_HEADER_BYTES = 2 + KEY_BYTES  # The threshold, and the server's key.
KEYS_BYTES = ENTRY_BYTES + TAG_BYTES  # An entry, and a hash of the member's own seed.
SEALED_BYTES = 2 * SHARE_BYTES + TAG_BYTES
# After the values come four counters, each in 16-bit digits, which leaves room for the carries.
_DIGITS, _COUNTERS = 4, 4
_LOSS_UNIT = 2.0**-16


def context_of(terms: bytes, roster: bytes) -> bytes:
    """Every key depends on this, so members who were told different things produce only noise."""
    return hashlib.sha256(b"pocketfed secure sum 1" + hashlib.sha256(terms).digest() + roster).digest()


def nonce(step: int, sender: int, recipient: int) -> bytes:
    return struct.pack("<III", step, sender, recipient)


def seed_hash(seed: bytes) -> bytes:
    return hashlib.sha256(b"seed" + seed).digest()[:TAG_BYTES]


def pack_group(group: Collection[int], members: int) -> bytes:
    return sum(1 << member for member in group).to_bytes(-(-members // 8), "little")


def unpack_group(content: bytes, members: int) -> tuple[list[int], bytes]:
    """The group that `content` starts with, in order, and the rest."""
    length = -(-members // 8)
    bits = int.from_bytes(content[:length], "little")
    if len(content) < length or bits >> members:
        raise PeerError("malformed: a group does not fit the roster")
    return [member for member in range(members) if bits >> member & 1], content[length:]


def pieces(content: bytes, count: int, size: int) -> list[bytes]:
    if len(content) != count * size:
        raise PeerError(f"malformed: {len(content):,} bytes where {count * size:,} belong")
    return [content[start : start + size] for start in range(0, len(content), size)]


@dataclass(frozen=True)
class FixedPoint:
    """Codes vectors with no value beyond `limit` as 32-bit words, so that `cohort` of them sum exactly."""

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
            words[:cut].view(np.int32) * np.float64(self._unit),
            examples,
            loss * _LOSS_UNIT,
            clipped,
            diverged,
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
