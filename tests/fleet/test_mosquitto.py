"""The real commands over real Mosquitto."""

import json
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import pocketfed
from pocketfed.broker.protocol.messages import Chunk
from pocketfed.edge_client.plans import read_trained
from tests.support.brokers import Mosquitto, free_port, wait_until
from tests.support.fleets import (
    POCKETFED,
    finishes,
    recompute,
    rounds_in,
    sample,
    write_demo_plan,
    write_devices,
)
from tests.support.proxy import Proxy

QUICK = {"fleet__heartbeat": 2.0}


def peak_megabytes(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1000


def test_a_fleet_trains_exactly_in_little_memory_and_no_example_crosses_the_broker(
    mosquitto, commands, tmp_path
):
    files = write_devices(tmp_path, {"pi/#+ 1": 600, "phone": 33})
    plan = write_demo_plan(tmp_path, training__rounds=4, fleet__min_devices=2, **QUICK)
    np.savez(tmp_path / "test.npz", **vars(sample().test))
    peaks = []

    class Weigh(pocketfed.Observer):
        def round_done(self, metrics):
            peaks.append(peak_megabytes(devices[0]))

    with Proxy(mosquitto.port) as proxy:
        devices = [commands.device(name, path, "--broker", proxy.url) for name, path in files.items()]
        run = pocketfed.serve(
            plan, tmp_path / "run", broker=mosquitto.url, test_data=tmp_path / "test.npz", observer=Weigh()
        )
        logs = [finishes(device) for device in devices]

    *_, expected = models = list(recompute(run.plan(), files, [metrics.cohort for metrics in run.metrics()]))
    np.testing.assert_array_equal(run.checkpoint().weights, expected)
    assert run.metrics()[-1].test_accuracy > 0.8
    assert max(peaks) < 100
    assert "round 4: accepted" in logs[0]
    assert "INFO" not in logs[0]

    kept = read_trained(tmp_path / "state-device-0")
    assert kept.round == 1 + np.argmax([metrics.test_accuracy for metrics in run.metrics()])
    np.testing.assert_array_equal(kept.weights, models[kept.round - 1])

    for direction, key in (True, "bytes_up"), (False, "bytes_down"):
        carried = sum(
            len(s.payload) for s in proxy.seen if s.to_broker == direction and "beacon" not in s.topic
        )
        assert sum(getattr(metrics, key) for metrics in run.metrics()) == pytest.approx(carried, rel=1e-3)

    chunks = [seen.message for seen in proxy.seen if isinstance(seen.message, Chunk)]
    others = [seen.payload for seen in proxy.seen if not isinstance(seen.message, Chunk)]
    traffic = b"".join([*others, *(chunk.data for chunk in chunks)])
    assert models[0][1000:1020].tobytes() in traffic, "the recording must be able to show a leak"
    for image in np.load(files["phone"])["x"]:
        row = image[image.sum(axis=(1, 2)).argmax()].ravel()
        for form in row, row.astype("<f4"), np.divide(row, 255, dtype="<f4"), row / 255:
            assert form.tobytes() not in traffic
        assert json.dumps(row.tolist(), separators=(",", ":"))[1:-1].encode() not in traffic


def test_a_run_folder_and_a_fleet_each_have_one_coordinator(mosquitto, commands, tmp_path):
    plan = write_demo_plan(tmp_path, **QUICK)
    serve = "serve", plan, "--broker", mosquitto.url, "--out"
    first = commands.start(*serve, tmp_path / "run")
    commands.device("a", write_devices(tmp_path, {"a": 5})["a"], "--broker", mosquitto.url)
    wait_until(lambda: "1 online" in first.log())
    same_folder, same_fleet = (
        commands.start(*serve, tmp_path / "run"),
        commands.start(*serve, tmp_path / "other"),
    )
    assert "another pocketfed process is writing this run" in finishes(same_folder, 1)
    assert "another coordinator is serving the fleet 'default'" in finishes(same_fleet, 1)

    shown = finishes(commands.start("status", tmp_path / "run"))
    assert "0 of 12 rounds done; waiting for 10 devices" in shown
    assert re.search(r"\na +online +0", shown)
    first.send_signal(signal.SIGINT)
    assert finishes(first, 130).endswith("pocketfed: stopped\n")
    assert "the coordinator is not running" in finishes(commands.start("status", tmp_path / "run"))


def test_a_full_disk_stops_the_run_with_one_line_and_it_resumes(mosquitto, commands, tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, to make a small disk")
    files = write_devices(tmp_path, {"a": 20})
    plan = write_demo_plan(tmp_path, training__rounds=20, fleet__min_devices=1, **QUICK)
    commands.device("a", files["a"], "--broker", mosquitto.url)
    script = """
        mkdir disk && mount -t tmpfs -o size=8m none disk || exit
        "$@" 2> first.log &
        until grep -qs "round 3:" first.log; do sleep 0.01; kill -0 $! || exit; done
        while kill -0 $! 2> /dev/null; do cat /dev/zero >> disk/filler 2> /dev/null; done
        rm disk/filler && "$@" 2> second.log && cp -r disk/run run
    """
    serve = [*POCKETFED, "serve", plan, "--broker", mosquitto.url, "--out", "disk/run"]
    subprocess.run(
        ["unshare", "-rm", "bash", "-c", script, "-", *serve], cwd=tmp_path, check=True, timeout=120
    )
    last_line = (tmp_path / "first.log").read_text().splitlines()[-1]
    assert last_line.startswith("pocketfed: cannot write to disk/run: No space left on device")
    assert "resuming after round" in (tmp_path / "second.log").read_text()
    run = pocketfed.Run(tmp_path / "run")
    assert [metrics.round for metrics in run.metrics()] == list(range(1, 21))
    *_, expected = recompute(run.plan(), files, [("a",)] * 20)
    np.testing.assert_array_equal(run.checkpoint().weights, expected)


def test_a_broker_that_cannot_be_reached_gets_one_line(commands, tmp_path):
    url, data = f"mqtt://127.0.0.1:{free_port()}", write_devices(tmp_path, {"a": 5})["a"]
    serve = commands.start(
        "serve", write_demo_plan(tmp_path), "--broker", url, "--out", tmp_path / "run", "--no-page"
    )
    for process in serve, commands.device("a", data, "--broker", url):
        assert finishes(process, 1) == f"pocketfed: cannot reach the broker at {url}: Connection refused\n"


@pytest.fixture
def cnn_plan(tmp_path):
    experiment = pocketfed.read_experiment(Path(pocketfed.__file__).with_name("quickstart"))
    changes = {"model.name": "cnn", "training.rounds": 1, "training.epochs": 1, "fleet.min_devices": 1}
    pocketfed.export(experiment.changed(changes), tmp_path / "cnn")
    return tmp_path / "cnn"


def test_the_cnn_trains_through_a_broker_capped_at_128_kb(needs_mosquitto, cnn_plan, commands, tmp_path):
    files = write_devices(tmp_path, {"a": 20, "b": 10})
    with Mosquitto.open_to_all(tmp_path, "max_packet_size 131072") as broker:
        for name, path in files.items():
            commands.device(name, path, "--broker", broker.url)
        run = pocketfed.serve(cnn_plan, tmp_path / "run", broker=broker.url, min_devices=2, rounds=2)
    *_, expected = recompute(run.plan(), files, [("a", "b")] * 2)
    np.testing.assert_array_equal(run.checkpoint().weights, expected)


@pytest.mark.parametrize(("model", "rate"), [("2nn", 4e6), pytest.param("cnn", 1e6, marks=pytest.mark.long)])
def test_a_slow_link_that_is_cut_resumes_its_transfers(mosquitto, commands, tmp_path, request, model, rate):
    one_round = {"training__rounds": 1, "fleet__min_devices": 1}
    plan = request.getfixturevalue("cnn_plan") if model == "cnn" else write_demo_plan(tmp_path, **one_round)
    files, count = write_devices(tmp_path, {"a": 20}), 111 if model == "cnn" else 14
    with Proxy(mosquitto.port, bits_per_second=rate) as link:

        def chunks(to_broker):
            return [s.message for s in link.seen if s.to_broker == to_broker and isinstance(s.message, Chunk)]

        device = commands.device("a", files["a"], "--broker", link.url)
        commands.start("serve", plan, "--broker", mosquitto.url, "--out", tmp_path / "run")
        for to_broker in False, True:
            wait_until(lambda up=to_broker: any(c.index >= count // 2 for c in chunks(up)), seconds=200)
            link.cut()
        wait_until(lambda: rounds_in(tmp_path / "run"), seconds=200)
        sent = {
            up: [c.index for c in chunks(up) if c.blob == next(c.blob for c in chunks(up) if c.index > 5)]
            for up in (False, True)
        }
    assert device.log().count("reconnected to the broker") == 2
    for indexes in sent.values():
        assert set(indexes) == set(range(count))
        assert indexes.count(0) == 1
        assert len(indexes) <= count + 3
    run = pocketfed.Run(tmp_path / "run")
    wait_until(lambda: run.checkpoint().rounds_done)
    assert run.metrics()[0].attempts == 1
    np.testing.assert_array_equal(run.checkpoint().weights, next(recompute(run.plan(), files, [("a",)])))
