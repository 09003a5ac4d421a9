import contextlib
import json
import tracemalloc

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pocketfed import PocketfedError
from pocketfed.broker.protocol import messages
from pocketfed.broker.protocol.messages import Chunk, decode, encode
from pocketfed.broker.protocol.timing import Timing
from pocketfed.broker.protocol.topics import Topics
from pocketfed.broker.protocol.transfer import Blob, ChunkQueue, Download
from pocketfed.broker.transport.address import parse_url
from pocketfed.broker.transport.connection import backoff
from pocketfed.core.errors import PeerError
from pocketfed.core.names import is_name
from pocketfed.runtime.manifest import BlobRef
from tests.support.fleets import demo_plan, write_devices
from tests.support.network import Network

JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """All the control messages of a real run, and one chunk."""
    network = Network(folder := tmp_path_factory.mktemp("recorded"))
    network.coordinator(demo_plan(training__rounds=1, fleet__min_devices=1))
    network.device("a", write_devices(folder, {"a": 5})["a"])
    network.run(lambda: not network.machines)
    return [(topic, payload) for topic, payload in network.traffic if 0 < len(payload) < 5000]


def mutated(payload, data):
    """With one value anywhere in its JSON replaced, or else with some bytes changed."""
    if payload[3] != 5 and data.draw(st.integers(0, 3)):
        node = root = json.loads(payload[4:])
        key = data.draw(st.sampled_from(sorted(node)))
        while isinstance(node[key], dict) and node[key] and data.draw(st.booleans()):
            node, key = node[key], data.draw(st.sampled_from(sorted(node[key])))
        node[key] = data.draw(JSON | st.integers(0, 2**53))
        return payload[:4] + json.dumps(root).encode()
    cut = data.draw(st.integers(0, len(payload)))
    return payload[:cut] + data.draw(st.binary(max_size=8)) + payload[cut + data.draw(st.integers(0, 8)) :]


@settings(max_examples=1500)
@given(data=st.data())
def test_the_decoder_gives_a_message_that_round_trips_or_a_peer_error(recorded, data):
    with contextlib.suppress(PeerError):
        message = decode(mutated(data.draw(st.sampled_from(recorded))[1], data))
        assert decode(encode(message)) == message


@given(st.binary(max_size=200).map(lambda rest: b"PF\1" + rest))
@example(b"PF\1\2" + b"[" * 16_000)
@example(b"PF\1\2" + b"9" * 16_000)
@example(b'PF\1\2{"answer":{"data":"' + b"A" * 16_001 + b'"},"session":"0000000000000000","serial":1}')
@example(b"PF\1\2" + b" " * 10**7)
@example(b"PF\1\5" + bytes(10**7))
def test_no_payload_costs_much_memory(payload):
    tracemalloc.start()
    with contextlib.suppress(PeerError):
        decode(payload)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


@settings(max_examples=15)
@given(data=st.data())
def test_nothing_that_one_device_sends_stops_the_others(recorded, tmp_path_factory, data):
    network = Network(folder := tmp_path_factory.mktemp("garbled"))
    board = network.coordinator(demo_plan(training__rounds=2, fleet__min_devices=2, fleet__heartbeat=0.2))
    files = write_devices(folder, {"honest": 5, "garbled": 5})
    network.device("honest", files["honest"])
    garbled, turns = network.device("garbled", files["garbled"]), iter(range(10**6))
    spoilt = data.draw(st.sets(st.integers(0, 30), max_size=10))
    network.tamper = lambda machine, sent: (
        mutated(sent.payload, data) if machine is garbled and next(turns) in spoilt else sent.payload
    )
    network.run(lambda: len(board.commits) == 2)
    assert board not in network.faults
    assert all("honest" in commit.latest().cohort for commit in board.commits)


def test_another_version_is_named_and_unknown_keys_are_ignored():
    with pytest.raises(PeerError, match="speaks protocol version 2, not 1"):
        decode(b"PF\2\6{}")
    assert decode(b'PF\1\6{"nonce":"0123456789abcdef","new":1}') == messages.Probe("0123456789abcdef")


@given(st.integers(1, 12 * messages.CHUNK_BYTES), st.randoms(use_true_random=False), st.floats(0, 0.5))
def test_a_transfer_completes_whatever_is_lost_repeated_or_reordered(size, random, loss):
    blob, sender, now = Blob.of((bytes(range(251)) * 3000)[:size]), ChunkQueue(), 0.0
    download, flying, drops = Download(blob.ref, Timing(), now), [], 40
    while not download.is_complete:
        now += 0.3
        assert now < 1000
        if download.falls_overdue(now):
            download.forget_requests()
        if want := download.want(now):
            assert len(want.chunks) <= messages.MAX_WINDOW
            sender.request("topic", blob, want)
        while taken := sender.take():
            assert len(encode(taken[1])) <= 60_000
            is_lost = drops > 0 and random.random() < loss
            drops -= is_lost
            flying += [decode(encode(taken[1]))] * (0 if is_lost else random.randint(1, 2))
        if flying:
            download.receive(flying.pop(random.randrange(len(flying))), now)
    assert download.assemble().content == blob.content


def test_a_promised_size_allocates_nothing_and_a_misplaced_chunk_is_refused():
    with pytest.raises(PeerError, match="over the limit"):
        Download(BlobRef("0" * 64, 2**40), Timing(), 0)
    with pytest.raises(PeerError, match="does not fit"):
        Download(BlobRef("0" * 64, 2**30), Timing(), 0).receive(Chunk("0" * 16, 2**31, b"x"), 0)


@given(st.text(min_size=1, max_size=40).filter(is_name), st.text(min_size=1, max_size=40).filter(is_name))
@example("lab.1", "pi.%2E")
@example("x" * 112, "y" * 112)
def test_any_name_stays_one_level_of_a_short_topic(fleet, device):
    topics = Topics(fleet)
    assert topics.sender(topics.up(device)) == device
    assert topics.sender(topics.up(device).replace(".", "%2E")) == device
    assert topics.sender(topics.down(device)) is None
    assert topics.down(device).count("/") == 3
    assert not set("+#$ ") & set(topics.down(device))
    assert len(topics.down(device)) <= 256


@pytest.mark.parametrize(
    ("url", "meaning"),
    [
        ("pi.example", "mqtts://pi.example:8883"),
        ("192.0.2.1:1883", "mqtts://192.0.2.1:1883"),
        ("localhost", "mqtt://localhost:1883"),
        ("[::1]:1999", "mqtt://[::1]:1999"),
        ("localhost:8883", "mqtts://localhost:8883"),
        ("mqtt://pi.example", "mqtt://pi.example:1883"),
        ("MQTTS://Pi.example:1/", "mqtts://pi.example:1"),
    ],
)
def test_traffic_leaves_the_machine_unencrypted_only_when_asked(url, meaning):
    assert str(parse_url(url)) == meaning


@pytest.mark.parametrize("url", ["", "http://host", "host:port", "host:0", "mqtt://", "mqtt://a/b", "a..b"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(PocketfedError, match="broker's URL"):
        parse_url(url)


def test_reconnects_back_off_with_jitter_up_to_half_a_minute():
    assert backoff(0) < 0.3 < 1 < backoff(4) < 15 <= backoff(10**6) <= 30
    assert len({backoff(3) for _ in range(20)}) == 20
