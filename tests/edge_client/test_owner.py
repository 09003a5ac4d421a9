"""What a device's owner can count on."""

import shlex

import numpy as np

import pocketfed
from pocketfed.edge_client.plans import read_trained
from pocketfed.edge_client.runner import Permission, command_hook
from tests.support.brokers import wait_until
from tests.support.fleets import finishes, recompute, rounds_in, write_demo_plan, write_devices
from tests.support.proxy import Proxy


def test_the_hook_is_asked_again_and_again_and_a_broken_one_means_no(tmp_path, caplog):
    flag = tmp_path / "charging now"
    with Permission(command_hook(f"test -e {shlex.quote(str(flag))}"), interval=0.01) as permission:
        assert not permission.is_granted()
        flag.touch()
        wait_until(permission.is_granted)
        flag.unlink()
        wait_until(lambda: not permission.is_granted())
    with Permission(command_hook("./no-such-check 2>/dev/null")) as permission:
        assert not permission.is_granted()
    assert "the shell cannot run" in caplog.text


def test_a_stopped_device_keeps_its_last_model_and_fetches_the_plan_only_once(mosquitto, commands, tmp_path):
    files, run = write_devices(tmp_path, {"a": 10}), tmp_path / "run"
    plan = write_demo_plan(tmp_path, training__rounds=10**6, fleet__min_devices=1, fleet__heartbeat=2.0)
    commands.start("serve", plan, "--broker", mosquitto.url, "--out", run)
    device = commands.device("a", files["a"], "--broker", mosquitto.url)
    wait_until(lambda: rounds_in(run) >= 3)
    device.terminate()
    finishes(device, 130)
    kept = read_trained(tmp_path / "state-device-0")
    assert kept.round >= rounds_in(run) - 2
    *_, expected = recompute(pocketfed.Run(run).plan(), files, ["a"] * kept.round)
    np.testing.assert_array_equal(kept.weights, expected)

    with Proxy(mosquitto.port) as proxy:
        commands.device("a", files["a"], "--broker", proxy.url, "--when", "false")
        wait_until(
            lambda: any(getattr(seen.message, "resting", 0) and seen.message.plan for seen in proxy.seen)
        )
    assert max(len(seen.payload) for seen in proxy.seen) < 500


def test_a_new_file_in_the_folder_counts_from_the_next_round(mosquitto, commands, tmp_path):
    files, logs = write_devices(tmp_path, {"first": 10, "second": 15}), tmp_path / "logs"
    logs.mkdir()
    files["first"].rename(logs / "1.npz")

    class Log(pocketfed.Observer):
        def round_done(self, metrics):
            if metrics.round == 1:
                files["second"].rename(logs / "2.npz")

    plan = write_demo_plan(tmp_path, training__rounds=2, fleet__min_devices=1, fleet__heartbeat=2.0)
    with Proxy(mosquitto.port) as proxy:
        commands.device("a", logs, "--broker", proxy.url)
        pocketfed.serve(plan, tmp_path / "run", broker=mosquitto.url, observer=Log())
    answers = [getattr(seen.message, "answer", None) for seen in proxy.seen]
    assert list(dict.fromkeys(answer.examples for answer in answers if answer and answer.blob)) == [10, 25]
