"""Shamir's secret sharing. Member i, counted from 0, holds the polynomial's value at i + 1."""

import math
import secrets
from collections.abc import Sequence

PRIME = 2**256 - 189
SECRET_BYTES = 32


def new_secret() -> bytes:
    return secrets.randbelow(PRIME).to_bytes(SECRET_BYTES)


def deal(secret: bytes, *, members: int, threshold: int) -> list[bytes]:
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = []
    for point in range(1, members + 1):
        value = 0
        for coefficient in coefficients:  # The points are small, so one reduction at the end is cheapest.
            value = value * point + coefficient
        shares.append((value % PRIME).to_bytes(SECRET_BYTES))
    return shares


def lagrange_weights(holders: Sequence[int]) -> list[int]:
    """The same for every secret that these members hold shares of."""
    points = [holder + 1 for holder in holders]
    return [
        math.prod(p for p in points if p != own)
        * pow(math.prod(p - own for p in points if p != own), -1, PRIME)
        % PRIME
        for own in points
    ]


def recover(shares: Sequence[bytes], weights: Sequence[int]) -> bytes:
    total = sum(int.from_bytes(share) * weight for share, weight in zip(shares, weights, strict=True))
    return (total % PRIME).to_bytes(SECRET_BYTES)
