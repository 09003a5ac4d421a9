import hashlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pocketfed.core.arrays import Examples
from pocketfed.core.files import fingerprint
from pocketfed.runtime import features
from pocketfed.runtime.features import FeatureCache, read_only
from pocketfed.runtime.pixels import unpacked_on_demand


@given(st.integers(0, 20_000), st.lists(st.integers(0, 40), max_size=200))
def test_the_cache_keeps_its_bound_and_never_mixes_entries_up(max_bytes, numbers):
    cache = FeatureCache(max_bytes)
    for number in numbers:
        cache.put(bytes([number]), bytes([number]) * 1000)
        assert len(cache) * 1000 <= max_bytes
    held = {number: found for number in range(41) if (found := cache.get(bytes([number])))}
    assert len(held) == len(cache)
    assert held == {number: bytes([number]) * 1000 for number in held}
    assert max_bytes < 2000 or set(numbers[-1:]) <= set(held)


def test_hashes_of_read_only_rows_serve_their_slices_and_go_with_the_array():
    before = len(features._known_hashes)
    x = read_only(Examples(np.arange(60, dtype=np.uint8).reshape(10, 6).copy(), np.zeros(10))).x
    for part in x, x[3:], x[5:7], x.reshape(5, 12):
        hashes = list(map(features._row_hasher(part), range(len(part))))
        assert hashes == [hashlib.sha256(row.tobytes()).digest() for row in part]
    assert len(features._known_hashes[id(x)]) == 10 + 5
    del x, part
    assert len(features._known_hashes) == before


def test_photos_have_the_fingerprint_that_runs_stored_for_their_floats():
    pixels = np.random.default_rng(0).integers(0, 256, (250, 4, 4, 3), np.uint8)
    assert fingerprint([unpacked_on_demand(pixels)]) == fingerprint([np.float32(pixels) / np.float32(255)])
