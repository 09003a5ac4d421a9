"""The published test vectors, against the code and against the documented formats in plain Python."""

import hashlib
import itertools
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from pocketfed.federated.compression.codec import decode_vector
from scripts.make_test_vectors import SPEC, all_vectors

PUBLISHED = json.loads((Path(__file__).parent.parent / "docs" / "test-vectors.json").read_text())


@pytest.mark.parametrize("section", ["topics", "messages", "stream", "secure_sum"])
def test_the_code_still_speaks_version_1(section):
    assert json.loads(json.dumps(all_vectors()[section])) == PUBLISHED[section]


def decode_as_documented(payload, sizes, base):
    coding, count = struct.unpack_from("<II", payload)
    if coding == 0:
        return list(struct.unpack_from(f"<{count}f", payload, 8))
    steps = struct.unpack_from(f"<{len(sizes)}f", payload, 8)
    steps, at = (
        [step for step, size in zip(steps, sizes, strict=True) for _ in range(size)],
        8 + 4 * len(sizes),
    )
    *exact, length = struct.unpack_from(layout := f"<{steps.count(0)}fI", payload, at)
    at += struct.calcsize(layout)
    numbers, carry = [], 0
    for byte in zlib.decompress(payload[at : at + length], -15):
        numbers, carry = (numbers, carry + 255) if byte == 255 else ([*numbers, carry + byte], 0)
    if coding == 1:
        integers = [-(number + 1) // 2 if number % 2 else number // 2 for number in numbers]
    else:
        places, signs = (
            list(itertools.accumulate(numbers)),
            iter("".join(f"{b:08b}" for b in payload[at + length :])),
        )
        magnitudes = [places.count(place) for place in range(count - len(exact))]
        integers = [-size if size and next(signs) == "1" else size for size in magnitudes]
    return [
        (integers.pop(0) + round(was / step)) * step if step else exact.pop(0)
        for step, was in zip(steps, base or [0] * count, strict=True)
    ]


@pytest.mark.parametrize("vector", PUBLISHED["payloads"], ids=lambda vector: vector["name"])
def test_payloads(vector):
    payload, base, values = bytes.fromhex(vector["hex"]), vector["base"], vector["values"]
    assert decode_as_documented(payload, vector["tensor_sizes"], base) == values
    assert decode_vector(payload, SPEC, base and np.float32(base)).tolist() == values
    assert hashlib.sha256(struct.pack(f"<{len(values)}f", *values)).hexdigest()[:16] == vector["model_id"]


def test_the_stream_is_splitmix64():
    stream = PUBLISHED["stream"]
    state, draws = int(hashlib.sha256(stream["name"].encode()).hexdigest()[:16], 16), []
    for _ in stream["order"]:
        mixed = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            mixed = (mixed ^ mixed >> shift) * factor % 2**64
        draws.append(mixed)
    assert [f"{draw:016x}" for draw in draws[:3]] == stream["draws"]
    assert sorted(range(len(draws)), key=draws.__getitem__) == stream["order"]
