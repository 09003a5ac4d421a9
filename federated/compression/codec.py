"""The bytes of one vector: exact float32, or whole multiples of a step for each tensor.

The multiples are mostly small, and are laid out as bytes that DEFLATE's Huffman coder compresses well.
"""

import struct
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from pocketfed.core.arrays import Array, Vector
from pocketfed.core.errors import PeerError
from pocketfed.runtime.model_spec import ModelSpec

EXACT = 0.0  # The step of a tensor that travels as float32.

_HEADER = struct.Struct("<II")  # coding, number of values
_FLOAT32 = 0
_BLOCK = 2**16  # Values that stay in the cache through all the passes over them.
DENSE, SPARSE = 1, 2

_MORE = 255  # A byte that adds 255 to the number which the next smaller byte ends.
_RAW_DEFLATE = -15
_LENGTH = struct.Struct("<I")
_SPARSE_BELOW = 0.3  # Of mean magnitude. Huffman codes spend a bit on each zero, which gaps avoid.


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


def encode_integers(integers: Array) -> tuple[int, bytes] | None:
    """The coding and the bytes of signed integers, or None if its numbers are too large to be worth it."""
    magnitude = int(np.abs(integers).sum(dtype=np.int64))
    if 2 * magnitude > _MORE * len(integers):
        return None
    if magnitude > _SPARSE_BELOW * len(integers):
        folded = (integers << 1) ^ (integers >> 8 * integers.itemsize - 1)
        return DENSE, _squeeze(folded.view(f"u{integers.itemsize}"), zlib.Z_RLE)
    places = np.flatnonzero(integers != 0)
    found = integers[places]
    # A magnitude of m is m hits on one place, so the gaps between hits say where and how much.
    gaps = np.diff(np.repeat(places, np.abs(found)), prepend=0)
    return SPARSE, _squeeze(gaps, zlib.Z_HUFFMAN_ONLY) + np.packbits(found < 0).tobytes()


def decode_integers(coding: int, payload: memoryview, count: int) -> Array:
    """Exactly `count` numbers. Memory stays in proportion to `count`, whatever the payload claims."""
    naturals, rest = _expand(payload, limit=2 * count)
    if coding == DENSE:
        if len(naturals) != count or rest:
            raise PeerError(f"malformed: it does not code exactly {count:,} values")
        signed: Array = ((naturals >> 1) ^ -(naturals & 1)).view(f"i{naturals.itemsize}")
        return signed
    hits = np.cumsum(naturals, dtype=np.int64)
    if len(hits) and hits[-1] >= count:
        raise PeerError(f"malformed: it places a value beyond the model's {count:,}")
    firsts = np.flatnonzero(np.diff(hits, prepend=-1))
    if len(rest) != -(-len(firsts) // 8):
        raise PeerError("malformed: its signs do not match its values")
    signs = 1 - 2 * np.unpackbits(np.frombuffer(rest, np.uint8), count=len(firsts)).view(np.int8)
    integers = np.zeros(count, np.int32)
    integers[hits[firsts]] = np.diff(firsts, append=len(hits)) * signs
    return integers


def _squeeze(naturals: Array, strategy: int) -> bytes:
    symbols, large = naturals.astype(np.uint8), np.flatnonzero(naturals >= _MORE)
    if len(large):
        extra, symbols[large] = np.divmod(naturals[large], _MORE)
        symbols = np.insert(symbols, np.repeat(large, extra), _MORE)
    coder = zlib.compressobj(1, wbits=_RAW_DEFLATE, strategy=strategy)
    stream = coder.compress(symbols.data) + coder.flush()
    return _LENGTH.pack(len(stream)) + stream


def _expand(payload: memoryview, *, limit: int) -> tuple[Array, memoryview]:
    if len(payload) < _LENGTH.size:
        raise PeerError("malformed: it is cut short")
    end, decoder = _LENGTH.size + _LENGTH.unpack_from(payload)[0], zlib.decompressobj(_RAW_DEFLATE)
    try:
        symbols = np.frombuffer(decoder.decompress(payload[_LENGTH.size : end], limit + 1), np.uint8)
    except zlib.error:
        raise PeerError("malformed: its DEFLATE stream is corrupt") from None
    if len(symbols) > limit:
        raise PeerError("oversized: it would expand past the model's size")
    if not decoder.eof or decoder.unused_data or end > len(payload) or symbols[-1:].tolist() == [_MORE]:
        raise PeerError("malformed: its DEFLATE stream does not end where it should")
    carries = np.flatnonzero(symbols == _MORE)
    if len(carries) == 0:
        return symbols, payload[end:]
    naturals = np.delete(symbols, carries).astype(np.int32)
    owners, times = np.unique(carries - np.arange(len(carries)), return_counts=True)
    if times.max() >= 2**31 // _MORE - 1:
        raise PeerError("malformed: it holds a number beyond 31 bits")
    naturals[owners] += _MORE * times
    return naturals, payload[end:]
