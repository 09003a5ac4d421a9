"""Each promise of `pocketfed broker`, against the Mosquitto that it sets up."""

import dataclasses
import json
import queue
import socket
import ssl
import stat
from pathlib import Path

import pytest
from paho.mqtt import client as mqtt

import pocketfed
from pocketfed.broker.protocol.topics import Topics
from pocketfed.broker.transport.address import resolve_access, tls_context
from pocketfed.cli.main import main
from tests.support.brokers import Mosquitto, free_port, wait_until
from tests.support.fleets import finishes, write_demo_plan, write_devices

TOPICS = Topics("default")
ODD = "x/# %u:+"


@pytest.fixture
def broker(needs_mosquitto, tmp_path):
    folder, port = tmp_path / "my broker", free_port()
    arguments = ["--host", "127.0.0.1", "--host", "Pi.example", "--port", str(port), "--bind", "127.0.0.1"]
    assert main(["broker", "init", str(folder), *arguments]) == 0
    logins, others = (
        pocketfed.add_devices(folder, "a", "b", ODD),
        pocketfed.add_devices(folder, "a", fleet="other"),
    )
    with Mosquitto(logins.config, port) as running:
        running.folder = folder
        running.join = logins.devices | {"coordinator": logins.coordinator, "stranger": others.coordinator}
        yield running


@pytest.fixture
def connect(broker):
    clients = []

    def connected(who, client_id=""):
        access = resolve_access(broker=None, join=broker.join[who], fleet=None)
        client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, client_id, reconnect_on_failure=False)
        client.heard, granted = queue.Queue(), queue.Queue()
        client.on_message = lambda _c, _u, message: client.heard.put((message.topic, message.payload))
        client.on_connect = lambda *_: client.subscribe("#")
        client.on_subscribe = lambda *_: granted.put(True)
        client.username_pw_set(access.username, access.password)
        client.tls_set_context(tls_context(access))
        client.connect("127.0.0.1", broker.port)
        client.loop_start()
        clients.append(client)
        granted.get(timeout=20)
        return client

    yield connected
    for client in clients:
        client.disconnect()
        client.loop_stop()


def heard_until_last(client):
    """Mosquitto keeps one sender's order, so what was sent before b"last" has come by then, or never will."""
    topics = []
    while (message := client.heard.get(timeout=20))[1] != b"last":
        topics.append(message[0])
    return topics


def send(client, *topics, last):
    for topic in topics:
        client.publish(topic, b"message", qos=1).wait_for_publish(20)
    client.publish(last, b"last")


@pytest.mark.parametrize("name", ["a", ODD])
def test_a_device_reads_only_its_own_topics_and_the_beacon(connect, name):
    device, other, coordinator = connect(name), connect("b"), connect("coordinator")
    send(other, TOPICS.up("b"), last=TOPICS.up("b"))
    assert heard_until_last(coordinator) == [TOPICS.up("b")]
    send(coordinator, TOPICS.down("b"), TOPICS.down(name), TOPICS.beacon, last=TOPICS.down(name))
    assert heard_until_last(device) == [TOPICS.down(name), TOPICS.beacon]


@pytest.mark.parametrize("name", ["a", ODD])
def test_a_device_can_pose_neither_as_another_nor_as_the_coordinator(connect, name):
    device, coordinator = connect(name, client_id="device.b@default"), connect("coordinator")
    forged = TOPICS.up("b"), TOPICS.down("b"), TOPICS.down(name), TOPICS.beacon, *TOPICS.self_test
    send(device, *forged, TOPICS.up(name), last=TOPICS.up(name))
    assert heard_until_last(coordinator) == [TOPICS.up(name)]


def test_a_device_cannot_evict_the_coordinator(connect):
    coordinator = connect("coordinator", client_id="boss")
    for client_id in "boss", "coordinator@default":
        send(connect("a", client_id=client_id), TOPICS.up("a"), last=TOPICS.up("a"))
        assert heard_until_last(coordinator) == [TOPICS.up("a")]


def test_one_fleets_coordinator_has_no_rights_in_another(connect):
    ours, theirs = connect("coordinator"), connect("stranger")
    send(theirs, TOPICS.beacon, last=Topics("other").beacon)
    assert heard_until_last(theirs) == []
    send(ours, TOPICS.down("a"), last=TOPICS.beacon)
    assert heard_until_last(ours) == [TOPICS.down("a")]
    send(theirs, last=Topics("other").beacon)
    assert heard_until_last(theirs) == []


def test_a_fleet_trains_from_join_files_and_a_revoked_device_is_thrown_out(broker, commands, tmp_path):
    files = write_devices(tmp_path, {"a": 20, "b": 20, ODD: 20})
    plan = write_demo_plan(tmp_path, training__rounds=2, fleet__min_devices=3)
    serve = commands.start("serve", plan, "--join", broker.join["coordinator"], "--out", tmp_path / "run")

    def start(name):
        return commands.start("device", "--join", broker.join[name], "--data", files[name])

    revoked = start("b")
    wait_until(lambda: "joined" in revoked.log())
    assert pocketfed.revoke(broker.folder, "b").reloaded
    assert "denied the login" in finishes(revoked, 1)
    assert not broker.join["b"].exists()

    pocketfed.add_devices(broker.folder, "b")
    logs = [finishes(process) for process in [serve, *[start(name) for name in files]]]
    assert pocketfed.Run(tmp_path / "run").metrics()[-1].cohort == ("a", "b", ODD)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    for file in broker.join.values():
        password = json.loads(file.read_text())["password"]
        assert password not in "".join(logs)
        assert password.encode() not in stored + (broker.folder / "passwords").read_bytes()


def test_two_devices_with_one_join_file_are_told_although_they_evict_each_other(broker, commands, tmp_path):
    plan, data = write_demo_plan(tmp_path, fleet__heartbeat=0.3), write_devices(tmp_path, {"a": 5})["a"]
    commands.start("serve", plan, "--join", broker.join["coordinator"], "--out", tmp_path / "run")
    first = commands.start("device", "--join", broker.join["a"], "--data", data)
    wait_until(lambda: "joined" in first.log())
    second = commands.start("device", "--join", broker.join["a"], "--data", data)
    assert "already using the id 'a'" in finishes(second, 1)
    wait_until(lambda: "another device tried to use the id" in first.log())
    rival = commands.start("serve", plan, "--join", broker.join["coordinator"], "--out", tmp_path / "other")
    assert "another coordinator is serving" in finishes(rival, 1)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"password": "wrong"}, {}, "denied the login"),
        ({"username": None}, {}, "denied the login"),
        ({}, {"id": "b"}, "lets no message through on pocketfed/default/up/b"),
        ({"ca": None}, {}, "its certificate is not trusted"),
        ({}, {"broker": "mqtts://localhost:{port}"}, "its certificate is not trusted .Hostname mismatch"),
        ({}, {"broker": "mqtt://127.0.0.1:{port}"}, "if this port has TLS, write mqtts://"),
    ],
)
def test_a_denial_is_reported_and_not_waited_on(broker, tmp_path, monkeypatch, changes, options, cause):
    monkeypatch.setattr("pocketfed.broker.transport.connection.HANDSHAKE_SECONDS", 2.0)
    access = dataclasses.replace(resolve_access(broker=None, join=broker.join["a"], fleet=None), **changes)
    (tmp_path / "join.json").write_text(json.dumps(vars(access)))
    options = {key: value.format(port=broker.port) for key, value in options.items()}
    with pytest.raises(pocketfed.PocketfedError, match=cause):
        pocketfed.device(write_devices(tmp_path, {"a": 5})["a"], join=tmp_path / "join.json", **options)


@pytest.mark.parametrize("host", ["127.0.0.1", "pi.example", "10.0.2.2"])
def test_the_certificate_covers_the_hosts_and_the_android_emulators_alias(broker, host):
    context = tls_context(resolve_access(broker=None, join=broker.join["a"], fleet=None))
    context.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from Python 3.13.
    plain = socket.create_connection(("127.0.0.1", broker.port))
    with context.wrap_socket(plain, server_hostname=host) as secured:
        assert host in {name for _, name in secured.getpeercert()["subjectAltName"]}


def test_secrets_are_for_their_owner_alone_and_nothing_is_overwritten(broker):
    secrets = [
        *broker.join.values(),
        *(broker.folder / name for name in ("broker.key", "passwords", "broker.json")),
    ]
    before = [path.read_bytes() for path in secrets]
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets} == {0o600}
    for attempt, cause in (
        (lambda: pocketfed.init_broker(broker.folder, "host"), "already exists"),
        (lambda: pocketfed.init_broker(broker.folder / "new", "mqtts://host"), "not a host name"),
        (lambda: pocketfed.add_devices(broker.folder, "c", "A"), "'A' already has a login"),
        (lambda: pocketfed.add_devices(broker.folder, "c\nuser x"), "cannot be a device id"),
        (lambda: pocketfed.revoke(broker.folder, "a", "c"), "has no device 'c'"),
        (lambda: pocketfed.add_devices(Path(broker.folder, ".."), "c"), "not a broker's folder"),
    ):
        with pytest.raises(pocketfed.PocketfedError, match=cause):
            attempt()
    assert [path.read_bytes() for path in secrets] == before
