"""Keys and masks, from the `cryptography` library's X25519, HKDF and AES."""

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from pocketfed.core.errors import explained
from pocketfed.federated.secagg.formats import Words

_BLOCK_WORDS = 2**15  # A block of the mask stays in the cache while it is added.
_ZEROS = memoryview(bytes(4 * _BLOCK_WORDS))


class KeyPair:
    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._key = X25519PrivateKey.from_private_bytes(secret)
        self.public = self._key.public_key().public_bytes_raw()

    def agree(self, public: bytes, context: bytes) -> bytes:
        with explained("a peer's key is not valid", ValueError):
            return derive(self._key.exchange(X25519PublicKey.from_public_bytes(public)), context)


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
