import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pocketfed.core.errors import PeerError
from pocketfed.federated.secagg import crypto
from pocketfed.federated.secagg.client import SecAggClient
from pocketfed.federated.secagg.crypto import KeyPair
from pocketfed.federated.secagg.formats import STEPS, FixedPoint, pack_group
from pocketfed.federated.secagg.server import SecAggServer
from pocketfed.runtime.local_update import LocalUpdate

WORDS = np.random.default_rng(0).integers(0, 2**32, (9, 40_000), np.uint32)


def begin(count=6, threshold=4, *, least=0, terms=lambda name: b""):
    members = {str(at): SecAggClient(WORDS[at].copy(), terms=terms(at), least=least) for at in range(count)}
    client_keys = {name: member.public_keys for name, member in members.items()}
    return members, SecAggServer(client_keys, terms=b"", threshold=threshold, size=WORDS.shape[1])


def take(step, members, server, absent=()):
    asked = server.questions(step)
    answers = {name: members[name].answer(step, asked[name]) for name in asked if name not in absent}
    for name, answer in answers.items():
        server.take(step, name, answer)
    return answers


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*range(4), *[9] * 6]), min_size=2, max_size=9), st.data())
def test_the_sum_is_exact_if_a_threshold_stays_and_otherwise_there_is_none(leaves_at, data):
    threshold = data.draw(st.integers(len(leaves_at) // 2 + 1, len(leaves_at)))
    members, server = begin(len(leaves_at), threshold)

    def run():
        for at, step in enumerate(STEPS):
            take(step, members, server, [str(m) for m, left in enumerate(leaves_at) if left <= at])
        return server.total()

    if leaves_at.count(9) >= threshold:
        summed = [member for member, left in enumerate(leaves_at) if left > STEPS.index("mask")]
        np.testing.assert_array_equal(run(), WORDS[summed].sum(axis=0, dtype=np.uint32))
    else:
        with pytest.raises(PeerError, match=r"below the threshold|cannot remove the masks"):
            run()


def test_for_each_peer_a_device_gives_up_one_secret_and_never_the_other():
    members, server = begin()
    take("share", members, server)
    take("mask", members, server, absent=["5"])
    take("confirm", members, server)
    asked, answers = server.questions("reveal"), take("reveal", members, server)
    for peer, member in enumerate(members.values()):
        shares = [server._open(holder, answers[str(holder)])[32 * peer :][:32] for holder in range(4)]
        assert not any(share in answer for share in shares for answer in answers.values()), (
            "the broker sees them"
        )
        secret = crypto.recover(shares, crypto.lagrange_weights(range(4)))
        is_key = KeyPair(secret).public == member.public_keys[32:64]
        assert (is_key, secret == member._seed) == (peer == 5, peer != 5)
    for step, question in (
        ("reveal", asked["0"]),
        ("confirm", pack_group(range(4), 6)),
        ("reveal", asked["0"]),
    ):
        with pytest.raises(PeerError, match="out of turn"):
            members["0"].answer(step, question)


def test_a_coordinator_that_tells_two_stories_about_who_dropped_out_gets_no_share():
    members, server = begin()
    take("share", members, server)
    take("mask", members, server)
    stories = {at: list(range(6 if at < 3 or at == 5 else 5)) for at in range(5)}
    proofs = {at: members[str(at)].answer("confirm", pack_group(story, 6)) for at, story in stories.items()}
    for at in stories:
        relayed = b"".join(proofs[peer][16 * (at - (at > peer)) :][:16] for peer in stories if peer != at)
        with pytest.raises(PeerError, match="was told something else"):
            members[str(at)].answer("reveal", pack_group(stories, 6) + relayed)


def test_devices_that_were_given_different_models_do_not_go_on():
    members, server = begin(terms=lambda at: b"another model" * (at == 2))
    take("share", members, server)
    with pytest.raises(PeerError, match="was told something else"):
        members["2"].answer("mask", server.questions("mask")["2"])


@pytest.mark.parametrize(
    ("count", "threshold", "least", "cause"),
    [
        (6, 4, 5, "below this device's least, 5"),
        (6, 3, 0, "does not suit"),
        (1, 1, 0, "least, 2"),
        (3, 5, 0, "suit"),
    ],
)
def test_a_device_cannot_be_talked_into_a_smaller_sum(count, threshold, least, cause):
    members, server = begin(count, threshold, least=least)
    with pytest.raises(PeerError, match=cause):
        take("share", members, server)


def test_a_false_share_fails_the_sum_instead_of_spoiling_it():
    members, server = begin()
    for step in STEPS[:3]:
        take(step, members, server)
    members["1"]._shares[0] = bytes(64)
    take("reveal", members, server)
    with pytest.raises(PeerError, match="do not agree"):
        server.total()


@settings(max_examples=40)
@given(st.integers(0, 3), st.binary(max_size=500))
def test_nonsense_at_any_step_is_refused(at, nonsense):
    members, server = begin(3, 2)
    for step in STEPS[:at]:
        take(step, members, server)
    if STEPS[at] != "confirm" or nonsense[:1] not in (b"\3", b"\5", b"\7"):
        with pytest.raises(PeerError):
            members["0"].answer(STEPS[at], nonsense)


def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not():
    shares = crypto.deal(secret := crypto.new_secret(), members=6, threshold=4)
    for count in 3, 4, 5:
        for holders in itertools.combinations(range(6), count):
            found = crypto.recover([shares[at] for at in holders], crypto.lagrange_weights(holders))
            assert (found == secret) == (count >= 4)


@given(st.integers(1, 1000), st.floats(-10, 10, width=32), st.integers(1, 10**6))
def test_a_whole_cohort_at_the_limit_does_not_overflow(cohort, value, examples):
    coding = FixedPoint(limit=1000.0, cohort=cohort)
    words = coding.weighted(LocalUpdate(np.float32([value, -value, 0]), examples, 2.5))
    totals, expected = (
        coding.totals(words * np.uint32(cohort)),
        np.clip(value * examples, -1000, 1000) * cohort,
    )
    np.testing.assert_allclose(
        totals.values, [expected, -expected, 0], rtol=1e-6, atol=1000 * cohort**2 / 2**31
    )
    assert (totals.examples, totals.loss) == (examples * cohort, 2.5 * examples * cohort)
    assert totals.clipped == cohort * (abs(value * examples) > 1000)
