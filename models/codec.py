"""Weights and updates as bytes, for the wire and for the simulator's byte counts."""

import struct

import numpy as np

from pocketfed.models.data.examples import Vector
from pocketfed.models.errors import PocketfedError

_HEADER = struct.Struct("<II")  # coding, number of values
_FLOAT32 = 0


def encoded_size(values: int) -> int:
    return _HEADER.size + 4 * values


def encode_vector(vector: Vector) -> bytes:
    return b"".join((_HEADER.pack(_FLOAT32, len(vector)), np.ascontiguousarray(vector, "<f4").data))


def decode_vector(payload: bytes, values: int) -> Vector:
    """A read-only vector of exactly `values` numbers."""
    if len(payload) < _HEADER.size:
        raise PocketfedError("malformed: shorter than its header")
    coding, declared = _HEADER.unpack_from(payload)
    if coding != _FLOAT32:
        raise PocketfedError(f"malformed: unknown coding {coding}")
    if declared != values:
        raise PocketfedError(f"wrong shape: {declared:,} values for a model of {values:,}")
    if len(payload) != encoded_size(values):
        raise PocketfedError(f"malformed: {len(payload):,} bytes where {encoded_size(values):,} belong")
    return np.frombuffer(payload, "<f4", offset=_HEADER.size)
