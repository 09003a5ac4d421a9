import contextlib
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pocketfed.core.errors import PeerError
from pocketfed.federated.compression.codec import (
    DENSE,
    SPARSE,
    decode_integers,
    decode_vector,
    encode_integers,
    exact_size,
)
from pocketfed.federated.compression.levels import MAX_NOISE, Downlink, PublishedModel, encode_update
from pocketfed.runtime.local_update import LocalUpdate
from tests.support.specs import manifest_of

LEVELS = {
    level: manifest_of(3000, 40, 1500, statistics=8, compression__level=level)
    for level in ("none", "safe", "max")
}
SPEC = LEVELS["none"].model
RANDOM = np.random.default_rng(0)
UPDATE = np.float32(RANDOM.standard_t(3, SPEC.size) * 0.01)


def encoded(delta, manifest, *, cohort=10, examples=400, round_number=1):
    update = LocalUpdate(delta, examples, 0.0)
    return encode_update(update, manifest, cohort=cohort, client="a", round_number=round_number)


@given(
    arrays(
        np.int32,
        st.integers(0, 3000),
        elements=st.integers(-3, 3) | st.integers(-900, 900),
        fill=st.integers(0, 1),
    )
)
def test_integers_round_trip(integers):
    if (coded := encode_integers(integers)) is not None:
        np.testing.assert_array_equal(
            decode_integers(coded[0], memoryview(coded[1]), len(integers)), integers
        )
    else:
        assert np.abs(integers).mean() > 127


@pytest.mark.parametrize(("deviation", "coding"), [(0.2, SPARSE), (0.35, SPARSE), (1.5, DENSE), (20, DENSE)])
def test_integers_take_little_more_than_their_entropy(deviation, coding):
    integers = np.int32(np.rint(np.random.default_rng(1).laplace(0, deviation / 2**0.5, 300_000)))
    shares = np.unique(integers, return_counts=True)[1] / len(integers)
    found, payload = encode_integers(integers)
    assert found == coding
    assert 8 * len(payload) < 1.1 * len(integers) * -(shares @ np.log2(shares))


@pytest.mark.parametrize("level", LEVELS)
@given(
    arrays(
        np.float32, SPEC.size, elements=st.floats(width=32), fill=st.sampled_from([0.0, 2.0**-126, 2.0**-7])
    )
)
def test_any_update_comes_through_and_statistics_are_exact(level, delta):
    payload = encoded(delta, LEVELS[level])
    decoded = decode_vector(payload, SPEC)
    assert len(payload) <= exact_size(SPEC.size)
    assert np.isfinite(decoded).all() == np.isfinite(delta).all()
    exact = slice(0 if level == "none" else SPEC.trainable_size, None)
    np.testing.assert_array_equal(decoded[exact], delta[exact])
    assert not decoded[delta == 0].any()


@pytest.mark.parametrize("level", ["safe", "max"])
def test_rounding_is_unbiased(level):
    draws = np.array(
        [decode_vector(encoded(UPDATE, LEVELS[level], round_number=n), SPEC) for n in range(400)]
    )
    errors = np.float64(draws - UPDATE)
    # Unbiased errors shrink in the mean as one over the number of draws, and do not lean on the update.
    assert (errors.mean(axis=0) ** 2).sum() == pytest.approx((errors**2).sum(axis=1).mean() / 400, rel=0.15)
    assert draws.mean(axis=0) @ UPDATE == pytest.approx(UPDATE @ UPDATE, rel=0.02)


@pytest.mark.parametrize("counts", [[400], [400] * 2, [400] * 10, [400] * 60, [40_000] + [400] * 9])
def test_under_max_the_noise_in_the_mean_stays_bounded_whatever_the_cohort(counts):
    sent = [
        encoded(UPDATE, LEVELS["max"], cohort=len(counts), examples=n, round_number=at)
        for at, n in enumerate(counts)
    ]
    mean = np.average([decode_vector(payload, SPEC) for payload in sent], axis=0, weights=counts)
    assert ((mean - UPDATE) ** 2).sum() / (UPDATE @ UPDATE) < (1.2 * MAX_NOISE if len(counts) > 1 else 0.15)


@pytest.mark.parametrize("draw", [RANDOM.normal, RANDOM.laplace, RANDOM.uniform, RANDOM.exponential])
def test_safe_takes_under_an_eighth_of_float32_even_for_a_small_model_of_many_tensors(draw):
    manifest = manifest_of(*[500] * 20, compression__level="safe")
    protocol = 400  # The messages around an upload.
    assert 8 * (len(encoded(np.float32(draw(size=10_000)), manifest)) + protocol) < 40_000 + protocol


@pytest.mark.parametrize("level", LEVELS)
def test_every_device_gets_the_same_model_whatever_it_held_and_no_error_piles_up(level):
    downlink, random = Downlink(LEVELS[level]), np.random.default_rng(2)
    weights, held, differences = np.float32(random.normal(0, 0.05, SPEC.size)), [None] * 5, []
    for number in range(300):
        weights = weights + np.float32(random.normal(0, 0.001, SPEC.size))
        downlink.publish(weights, final=number == 299)
        base = held[device := random.integers(5)]
        if payload := downlink.difference(base and base.id):
            differences.append(len(payload) / len(downlink.whole))
        decoded = (
            decode_vector(payload, SPEC, base.weights) if payload else decode_vector(downlink.whole, SPEC)
        )
        held[device] = PublishedModel.of(decoded)
        assert held[device].id == downlink.model.id
        error = np.sqrt(np.mean((decoded - weights) ** 2) / np.mean(weights**2))
        assert error <= {"none": 0, "safe": 0.01, "max": 0.25}[level]
    assert downlink.difference("0" * 16) is None
    if level != "max":
        np.testing.assert_array_equal(decoded, weights)
    if level != "none":
        assert len(differences) > 280
        assert np.median(differences) < 0.6


@pytest.mark.parametrize("level", ["safe", "max"])
@given(st.data())
def test_corrupt_bytes_are_refused_or_give_a_vector_of_the_right_size(level, data):
    payload = bytearray(encoded(UPDATE, LEVELS[level]))
    place = st.integers(0, 80) | st.integers(0, len(payload) - 1)
    for at, byte in data.draw(st.lists(st.tuples(place, st.integers(0, 255)), max_size=3)):
        payload[at] = byte
    with contextlib.suppress(PeerError):
        assert decode_vector(bytes(payload), SPEC).shape == (SPEC.size,)
    for wrong_length in payload[: data.draw(place)], payload + b"\0":
        if payload == encoded(UPDATE, LEVELS[level]):
            with pytest.raises(PeerError):
                decode_vector(bytes(wrong_length), SPEC)


@pytest.mark.parametrize("coding", [DENSE, SPARSE])
def test_a_payload_that_would_expand_is_refused_before_memory_is_spent(coding):
    bomb = zlib.compress(bytes(10**7), wbits=-15)
    payload = struct.pack("<II4fI", coding, SPEC.size, 1, 1, 1, 1, len(bomb)) + bomb
    assert len(payload) < exact_size(SPEC.size)
    tracemalloc.start()
    with pytest.raises(PeerError, match="would expand past the model's size"):
        decode_vector(payload, SPEC)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000


def test_max_adds_less_noise_for_a_server_that_amplifies_it():
    amplified = manifest_of(
        3000, 40, 1500, statistics=8, compression__level="max", server__optimizer="momentum"
    )
    plain, careful = (
        ((decode_vector(encoded(UPDATE, m), SPEC) - UPDATE) ** 2).sum() for m in (LEVELS["max"], amplified)
    )
    assert careful < plain / 3
