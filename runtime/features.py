"""Runs a model's frozen front once for each example, and keeps the features that it gives.

A graph with a `front` signature takes those features, in place of the inputs, in its other signatures.
"""

import functools
import hashlib
import random
import threading
import weakref
from collections.abc import Callable

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.computed_rows import ComputedRows, Rows
from pocketfed.runtime.litert import Interpreter, reporting_faults
from pocketfed.runtime.pixels import unpacked, unpacked_on_demand

FRONT = "front"

DEVICE_CACHE_BYTES = 64 * 2**20
POOL_CACHE_BYTES = 1024 * 2**20
_ENTRY_BYTES = 256  # What Python spends on an entry, beside its features.

# For each read-only array that still exists, by its id: the hashes of its rows, by their address and size.
_known_hashes: dict[int, dict[tuple[int, int], bytes]] = {}


class FeatureCache:
    """One front's features, by a hash of the example that they come from. Threads may share it.

    When it is full, a random entry makes room. Epochs visit every example in turn, so the least recently used
    one would be the very next that is needed.
    """

    def __init__(self, max_bytes: int = DEVICE_CACHE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._features: dict[bytes, bytes] = {}
        self._keys: list[bytes] = []
        self._random, self._lock = random.Random(0), threading.Lock()

    def __len__(self) -> int:
        return len(self._keys)

    def get(self, key: bytes) -> bytes | None:
        return self._features.get(key)

    def put(self, key: bytes, features: bytes) -> None:
        capacity = self._max_bytes // (len(features) + _ENTRY_BYTES)
        with self._lock:
            if capacity == 0 or key in self._features:
                return
            if len(self._keys) < capacity:
                self._keys.append(key)
            else:
                place = self._random.randrange(capacity)
                del self._features[self._keys[place]]
                self._keys[place] = key
            self._features[key] = features


def signature_inputs(x: Array, interpreter: Interpreter, cache: FeatureCache) -> Rows:
    """What `train`, `evaluate` and `infer` take for the encoded inputs `x`, which must be contiguous."""
    if FRONT not in interpreter.get_signature_list():
        return unpacked_on_demand(x)
    width = int(interpreter.get_signature_runner(FRONT).get_output_details()["features"]["shape"][1])
    hash_of = _row_hasher(x)

    def features_of(row: int) -> bytes:
        if (features := cache.get(key := hash_of(row))) is None:
            features = _run_front(interpreter, _example(x, row))
            cache.put(key, features)
        return features

    def compute(rows: Array) -> Array:
        wanted = rows.tolist()
        found = {row: features_of(row) for row in dict.fromkeys(wanted)}  # Spare rows repeat a real one.
        return np.frombuffer(b"".join(found[row] for row in wanted), np.float32)

    return ComputedRows((len(x), width), compute)


def read_only(examples: Examples) -> Examples:
    """Promises that the inputs will not change, so that they are hashed once and not in every round."""
    if isinstance(examples.x, np.ndarray):
        examples.x.flags.writeable = False
    return examples


def _row_hasher(x: Array) -> Callable[[int], bytes]:
    if not isinstance(x, np.ndarray):  # Such as windows, which are gathered on demand.
        return functools.cache(lambda row: hashlib.sha256(_example(x, row).data).digest())
    owner = x.base if isinstance(x.base, np.ndarray) else x
    hashes: dict[tuple[int, int], bytes] = {}
    if owner.flags.owndata and not (owner.flags.writeable or x.flags.writeable):
        if id(owner) not in _known_hashes:
            weakref.finalize(owner, _known_hashes.pop, id(owner), None)
        hashes = _known_hashes.setdefault(id(owner), hashes)
    start, size = x.ctypes.data, x[:1].nbytes

    def hash_of(row: int) -> bytes:
        if (place := (start + row * size, size)) not in hashes:
            hashes[place] = hashlib.sha256(x[row].data).digest()
        return hashes[place]

    return hash_of


def _example(x: Array, row: int) -> Array:
    return np.ascontiguousarray(x[row : row + 1])


def _run_front(interpreter: Interpreter, example: Array) -> bytes:
    """It takes one example at a time, so features are the same to the bit whatever else is being computed."""
    with reporting_faults("the model failed on this data"):
        # A runner that is kept would count as a view of the interpreter's memory, and block `train`.
        return bytes(interpreter.get_signature_runner(FRONT)(x=unpacked(example))["features"])
