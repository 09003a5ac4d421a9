"""Keys and masks, from the `cryptography` library's X25519, HKDF and AES; and Shamir's secret sharing."""

import math
import secrets
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from pocketfed.core.arrays import Words
from pocketfed.core.errors import PeerError

PRIME = 2**256 - 189
SECRET_BYTES = 32
_BLOCK_WORDS = 2**15  # A block of the mask stays in the cache while it is added.
_ZEROS = memoryview(bytes(4 * _BLOCK_WORDS))


class KeyPair:
    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._key = X25519PrivateKey.from_private_bytes(secret)
        self.public = self._key.public_key().public_bytes_raw()

    def agree(self, public: bytes, context: bytes) -> bytes:
        try:
            return derive(self._key.exchange(X25519PublicKey.from_public_bytes(public)), context)
        except ValueError as fault:
            raise PeerError(f"a peer's key is not valid: {fault}") from fault


def derive(secret: bytes, context: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 16, salt=None, info=context).derive(secret)


def apply_masks(words: Words, *, add: list[bytes], subtract: list[bytes]) -> None:
    """Each key's mask is AES-128's counter-mode key stream, read as little-endian words."""
    streams = [
        (Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), operation)
        for keys, operation in ((add, np.add), (subtract, np.subtract))
        for key in keys
    ]
    buffer = bytearray(4 * _BLOCK_WORDS + 15)
    for start in range(0, len(words), _BLOCK_WORDS):
        block = words[start : start + _BLOCK_WORDS]
        zeros, mask = _ZEROS[: block.nbytes], np.frombuffer(buffer, "<u4", len(block))
        for stream, operation in streams:
            stream.update_into(zeros, buffer)
            operation(block, mask, out=block)


def new_secret() -> bytes:
    return secrets.randbelow(PRIME).to_bytes(SECRET_BYTES)


def deal(secret: bytes, *, members: int, threshold: int) -> list[bytes]:
    """Splits a secret into shares. Member i, counted from 0, holds the polynomial's value at i + 1."""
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
