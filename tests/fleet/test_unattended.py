"""Commands that nobody watches: they start late, their hooks hang and their logs fill up."""

import os
import subprocess
from pathlib import Path

import pytest

from pocketfed.edge_client.runner import command_hook
from tests.support.brokers import wait_until
from tests.support.fleets import POCKETFED, finishes, rounds_in, write_demo_plan, write_devices
from tests.support.network import Network
from tests.support.programs import require


@pytest.fixture
def data(tmp_path):
    return write_devices(tmp_path, {"a": 5})["a"]


@pytest.fixture
def serve(mosquitto, tmp_path):
    plan = write_demo_plan(tmp_path, training__rounds=2, fleet__min_devices=1)
    return "serve", plan, "--broker", mosquitto.url, "--out", tmp_path / "run"


def test_a_device_that_comes_too_late_says_how_to_get_the_model(mosquitto, commands, serve, data):
    commands.device("a", data, "--broker", mosquitto.url)
    finishes(commands.start(*serve))
    late = commands.device("late", data, "--broker", mosquitto.url)
    wait_until(lambda: "has finished. To get its model" in late.log())
    commands.start(*serve)
    assert finishes(late).count("waiting for a coordinator") == 1


def test_a_device_with_no_coordinator_says_so_once(tmp_path, data):
    network = Network(tmp_path)
    device = network.device("a", data)
    network.wait(300)
    (notice,) = device.notices
    assert "none is serving the fleet 'default'" in notice


def test_logs_on_a_full_disk_end_nothing(mosquitto, serve, data, tmp_path):
    device = "device", "--id", "a", "--data", data, "--state", tmp_path / "state", "--broker", mosquitto.url
    with Path("/dev/full").open("w") as full:
        processes = [subprocess.Popen([*POCKETFED, *a], stdout=full, stderr=full) for a in (serve, device)]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert rounds_in(tmp_path / "run") == 2


def hanging_pipeline(folder):
    """The command, and a function that says whether its first process lives, or None before it has."""
    file = folder / "pid"

    def lives():
        if not (file.exists() and (pid := file.read_text().strip())):
            return None
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    return f"sh -c 'echo $$ > {file}; exec sleep 100' | cat", lives


def test_a_pipeline_that_hangs_is_ended_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("pocketfed.edge_client.runner._COMMAND_SECONDS", 2.0)
    command, lives = hanging_pipeline(tmp_path)
    with pytest.raises(subprocess.TimeoutExpired):
        command_hook(command)()
    wait_until(lambda: lives() is False, seconds=20)


def test_a_pipeline_ends_with_its_device(mosquitto, commands, data, tmp_path):
    command, lives = hanging_pipeline(tmp_path)
    second_time = f"test -e {tmp_path}/asked || exec touch {tmp_path}/asked; {command}"
    device = commands.device("a", data, "--broker", mosquitto.url, "--when", second_time)
    wait_until(lives)
    device.terminate()
    finishes(device, 130)
    wait_until(lambda: lives() is False, seconds=20)


def test_a_missing_program_fails_continuous_integration_and_is_skipped_elsewhere(tmp_path, monkeypatch):
    (make := tmp_path / "make").write_text('#!/bin/sh\nprintf %s "$POCKETFED_REQUIRE_PROGRAMS"\n')
    make.chmod(0o755)
    monkeypatch.delenv("POCKETFED_REQUIRE_PROGRAMS", raising=False)
    with pytest.raises(pytest.skip.Exception):
        require(None, "Mosquitto")
    ci, path = Path(__file__).parents[2] / ".ci" / "run", f"{tmp_path}:{os.environ['PATH']}"
    monkeypatch.setenv(
        "POCKETFED_REQUIRE_PROGRAMS", subprocess.check_output(ci, env={"PATH": path}, text=True)
    )
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as stopped:
        require(None, "Mosquitto")
    assert stopped.type is pytest.fail.Exception
