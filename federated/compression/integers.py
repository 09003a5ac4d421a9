"""Entropy coding of whole numbers that are mostly small: bytes for DEFLATE's Huffman coder to squeeze."""

import struct
import zlib

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PeerError

DENSE, SPARSE = 1, 2

_MORE = 255  # A byte that adds 255 to the number which the next smaller byte ends.
_RAW_DEFLATE = -15
_LENGTH = struct.Struct("<I")
_SPARSE_BELOW = 0.3  # Of mean magnitude. Huffman codes spend a bit on each zero, which gaps avoid.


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
