"""The bytes of one vector: exact float32, or whole multiples of a step for each tensor."""

import struct
from collections.abc import Callable, Iterator

import numpy as np

from pocketfed.core.arrays import Array, Vector
from pocketfed.core.errors import PeerError
from pocketfed.federated.compression.integers import DENSE, SPARSE, decode_integers, encode_integers
from pocketfed.runtime.model_spec import ModelSpec

EXACT = 0.0  # The step of a tensor that travels as float32.

_HEADER = struct.Struct("<II")  # coding, number of values
_FLOAT32 = 0
_BLOCK = 2**16  # Values that stay in the cache through all the passes over them.


def exact_size(values: int) -> int:
    """No payload is larger."""
    return _HEADER.size + 4 * values


def encode_exact(vector: Vector) -> bytes:
    return b"".join((_HEADER.pack(_FLOAT32, len(vector)), np.ascontiguousarray(vector, "<f4").data))


def encode_rounded(
    vector: Vector,
    spec: ModelSpec,
    steps: Vector,
    rounding: Callable[[Vector], Vector],
    base: Vector | None = None,
) -> bytes | None:
    """`rounding` makes whole numbers of value / step. None if float32 would be no larger."""
    blocks = [np.empty(0, np.int8)]
    for place, _, step in _stepped(spec, steps):
        multiples = rounding(vector[place] / step)
        if base is not None:
            multiples -= np.rint(base[place] / step)
        largest = max(multiples.max(initial=0), -multiples.min(initial=0))
        if not largest < 2**23:  # Past that, float32 rounds.
            return None
        blocks.append(multiples.astype(np.min_scalar_type(-1 - int(largest))))  # Narrow ones are quicker.
    integers = np.concatenate(blocks)
    if (coded := encode_integers(integers)) is None:
        return None
    exact = [vector[place].astype("<f4").data for place in _exact(spec, steps)]
    payload = b"".join((_HEADER.pack(coded[0], spec.size), steps.astype("<f4").data, *exact, coded[1]))
    return payload if len(payload) < exact_size(spec.size) else None


def decode_vector(payload: bytes, spec: ModelSpec, base: Vector | None = None) -> Vector:
    """A vector of exactly the model's size, not to be written to; or else a PeerError."""
    if len(payload) < _HEADER.size:
        raise PeerError("malformed: shorter than its header")
    coding, declared = _HEADER.unpack_from(payload)
    if coding not in (_FLOAT32, DENSE, SPARSE):
        raise PeerError(f"malformed: unknown coding {coding}")
    if declared != spec.size:
        raise PeerError(f"wrong shape: {declared:,} values for a model of {spec.size:,}")
    rest = memoryview(payload)[_HEADER.size :]
    vector, rest = _floats(rest, spec.size if coding == _FLOAT32 else len(spec.layout()))
    if coding == _FLOAT32:
        if rest:
            raise PeerError(f"malformed: {len(rest):,} bytes too long")
        return vector
    steps, vector = vector, np.empty(spec.size, np.float32)
    if not (np.isfinite(steps).all() and (steps >= 0).all()):
        raise PeerError("malformed: a step is negative or not finite")
    for place in _exact(spec, steps):
        vector[place], rest = _floats(rest, place.stop - place.start)
    stepped = list(_stepped(spec, steps))
    integers = decode_integers(coding, rest, stepped[-1][1].stop if stepped else 0)
    with np.errstate(all="ignore"):  # Whoever takes the vector looks for what is not finite.
        for place, span, step in stepped:
            vector[place] = integers[span]
            if base is not None:
                vector[place] += np.rint(base[place] / step)
            vector[place] *= step
    return vector


def root_mean_squares(vector: Vector, spec: ModelSpec) -> Array:
    """One for each tensor, in the vector's order."""
    parts = [vector[place] for place in spec.layout().values()]
    return np.sqrt([np.einsum("i,i", part, part, dtype=np.float64) / max(1, len(part)) for part in parts])


def tensor_sizes(spec: ModelSpec) -> Array:
    """Of the tensors that may be rounded, and 0 for statistics, which never are."""
    tensors = [spec.tensors[index] for index in spec.layout()]
    return np.array([tensor.size * (tensor.role == "trainable") for tensor in tensors])


def _stepped(spec: ModelSpec, steps: Vector) -> Iterator[tuple[slice, slice, np.float32]]:
    """The rounded tensors in blocks: each one's place in the vector and among the integers, and its step."""
    start = 0
    for tensor, step in zip(spec.layout().values(), steps, strict=True):
        for first in range(tensor.start, tensor.stop, _BLOCK) if step != EXACT else ():
            place = slice(first, min(first + _BLOCK, tensor.stop))
            yield place, slice(start, start := start + place.stop - place.start), step


def _exact(spec: ModelSpec, steps: Vector) -> list[slice]:
    return [place for place, step in zip(spec.layout().values(), steps, strict=True) if step == EXACT]


def _floats(payload: memoryview, count: int) -> tuple[Vector, memoryview]:
    if len(payload) < 4 * count:
        raise PeerError("malformed: it is cut short")
    return np.frombuffer(payload, "<f4", count), payload[4 * count :]
