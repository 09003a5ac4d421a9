"""A fleet that goes on for ever, through the command line and Mosquitto, and a device inside a program."""

import csv
import dataclasses
import json
import queue
import subprocess
import sys
from pathlib import Path

import pytest

import pocketfed
from pocketfed.core.records import with_values
from pocketfed.runtime.plan import read_plan, write_plan
from tests.support.brokers import wait_until
from tests.support.fleets import finishes, rounds_in, run_command

STORED = Path(__file__).parents[1] / "stored" / "format-1"
ROWS = list(csv.DictReader((STORED / "data.csv").read_text().splitlines()))
FLOOD = """
import sys, time
from paho.mqtt.client import CallbackAPIVersion, Client
from pocketfed.broker.protocol.messages import Status, encode

client, end = Client(CallbackAPIVersion.VERSION2), time.monotonic() + 60
client.connect("127.0.0.1", int(sys.argv[1]))
for serial in range(1, 10**6):
    client.publish("pocketfed/default/up/flood", encode(Status(session="0" * 16, serial=serial)))
    if time.monotonic() > end:
        break
"""


def write_table_plan(folder, **changes):
    """The stored plan for a small table, with other settings."""
    plan = read_plan(STORED / "plan")
    values = {"fleet.heartbeat": 2.0, "fleet.min_devices": 1} | {
        k.replace("__", "."): v for k, v in changes.items()
    }
    manifest = dataclasses.replace(plan.manifest, settings=with_values(plan.manifest.settings, values))
    write_plan(dataclasses.replace(plan, manifest=manifest), folder)
    return folder


def test_a_program_adds_examples_hears_of_releases_predicts_and_follows_a_rollback(
    mosquitto, commands, tmp_path
):
    run, heard = tmp_path / "run", queue.Queue()
    serve = "serve", write_table_plan(tmp_path / "plan"), "--out", run, "--broker", mosquitto.url, "--forever"
    coordinator = commands.start(*serve, "--every", "0.1s")
    options = {"broker": mosquitto.url, "id": "app", "state": tmp_path / "state"}
    with pocketfed.BackgroundDevice(**options, on_release=heard.put) as device:
        assert not device.has_model
        device.add(ROWS[0])
        device.add(ROWS[1:])
        wait_until(lambda: "resting until devices have new data" in coordinator.log())
        wait_until(lambda: "is in use on 1 devices" in run_command("status", run).stdout)
        guesses = [prediction.label for prediction in device.predict(ROWS)]
        assert sum(guess == list(row.values())[-1] for guess, row in zip(guesses, ROWS, strict=True)) > 100
        index = json.loads(run_command("releases", run, "--json").stdout)
        assert (
            [heard.get_nowait() for _ in range(heard.qsize())][-1]
            == index["releases"][index["in_use"] - 1]["round"]
            > 1
        )

        assert "no release 99" in run_command("rollback", run, "--to", 99, status=1).stderr
        assert "release 1, of round 1, is now in use" in run_command("rollback", run, "--to", 1).stdout
        assert heard.get(timeout=30) == 1
        first = [prediction.confidence for prediction in device.predict(ROWS)]
        assert first == [prediction.confidence for prediction in pocketfed.predict(ROWS, model=run)]
    assert run_command("releases", run).stdout.splitlines()[1].endswith("in use")
    assert len(list((device.folder / "examples").iterdir())) == 1

    coordinator.terminate()
    finishes(coordinator, 130)
    updates, coordinator = pocketfed.status(run).devices[0].updates, commands.start(*serve)
    wait_until(lambda: pocketfed.status(run).running and pocketfed.status(run).phase != "stopped")
    assert pocketfed.status(run).devices[0].updates == updates > 0


def test_the_oldest_examples_go_first_and_a_fault_is_raised(tmp_path):
    with pocketfed.BackgroundDevice(
        broker="mqtt://127.0.0.1:1", id="a", state=tmp_path, max_bytes=4000
    ) as device:
        for number in range(1000):
            device.add({"number": number, "label": "=x"})
        with pytest.raises(pocketfed.PocketfedError, match="an example along the first axis"):
            device.add([[1, 2]], [1, 2])
        with pytest.raises(pocketfed.PocketfedError, match="holds no model"):
            device.predict({"number": 1})
    text = "".join(path.read_text() for path in sorted((tmp_path / "examples").iterdir()))
    assert 2500 < len(text) <= 4000
    assert text.endswith("\n999,'=x\n")


def test_a_resumed_run_takes_other_rates_and_records_when(mosquitto, commands, tmp_path):
    run = tmp_path / "run"
    commands.device("a", STORED / "data.csv", "--broker", mosquitto.url, "--forever")
    pocketfed.serve(write_table_plan(tmp_path / "first", training__rounds=2), run, broker=mosquitto.url)
    before = pocketfed.Run(run).checkpoint()
    changes = {"training__rounds": 3, "training__learning_rate": 1e-9, "training__epochs": 7}
    after = pocketfed.serve(write_table_plan(tmp_path / "second", **changes), run, broker=mosquitto.url)
    assert [(change.round, change.key, change.now) for change in after.record().changes] == [
        (3, "training.epochs", 7),
        (3, "training.learning_rate", 1e-9),
    ]
    assert after.metrics()[2].drift < 1e-6 < abs(before.weights).max()
    assert after.metrics()[2].train_loss < after.metrics()[0].train_loss


def test_a_flooding_login_does_not_stall_rounds(mosquitto, commands, tmp_path):
    plan, run = write_table_plan(tmp_path / "plan", training__rounds=10**6), tmp_path / "run"
    coordinator = commands.start("serve", plan, "--out", run, "--broker", mosquitto.url)
    commands.device("a", STORED / "data.csv", "--broker", mosquitto.url)
    wait_until(lambda: rounds_in(run))
    with subprocess.Popen([sys.executable, "-P", "-c", FLOOD, str(mosquitto.port)]) as flood:
        try:
            wait_until(lambda: "device flood sends too many messages" in coordinator.log())
            before = rounds_in(run)
            wait_until(lambda: rounds_in(run) > before + 50)
            assert flood.poll() is None
        finally:
            flood.kill()
    assert "device a sends too many" not in coordinator.log()


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--every", "1h"], "add --forever"), (["--forever", "--every", "60"], "a time with its unit")],
)
def test_pacing_that_cannot_be_followed_is_refused(tmp_path, options, cause):
    serve = "serve", STORED / "plan", "--out", tmp_path, "--broker", "mqtt://127.0.0.1:1"
    assert cause in run_command(*serve, *options, status=1).stderr


def test_a_device_personalises_offline_only_where_that_helps(mosquitto, commands, tmp_path):
    def accuracy(model, rows):
        guesses = pocketfed.predict(rows, model=model)
        return sum(guess.label == row["kind"] for guess, row in zip(guesses, rows, strict=True)) / len(rows)

    def write(rows):
        data.write_text("\n".join(",".join(row) for row in [ROWS[0], *(row.values() for row in rows)]) + "\n")

    data, state, run = tmp_path / "own.csv", tmp_path / "state-own", tmp_path / "run"
    write(ROWS)
    device = commands.device("a", data, "--broker", mosquitto.url, "--personalize")
    plan = write_table_plan(tmp_path / "plan", training__rounds=30)
    pocketfed.serve(plan, run, broker=mosquitto.url)
    finishes(device)
    assert "adapting the model of round" in device.log()
    assert accuracy(state, ROWS) >= accuracy(run, ROWS) - 0.02
    shared = (state / "last-model.npz").read_bytes()

    # This owner now calls wide things small, and has no network.
    own = [{**row, "kind": "small" if float(row["width"]) > 1.5 else "large"} for row in ROWS]
    write(own)
    offline = "--broker", "mqtt://127.0.0.1:1", "--forever"
    device = commands.device("a", data, *offline, "--personalize")
    wait_until(lambda: "helps, so the result is now in use" in device.log())
    device.terminate()
    finishes(device, 130)
    assert accuracy(state, own) > 0.8 > 0.5 > accuracy(run, own)
    assert (state / "last-model.npz").read_bytes() == shared

    commands.device("a", data, *offline)
    wait_until(lambda: accuracy(state, own) == accuracy(run, own))
