"""Through the command line: which model a fleet delivers, whose data counts, and how a failure ends."""

import csv
import dataclasses
import io
import re
import shutil

import numpy as np
import pytest

import pocketfed
from pocketfed.runtime.plan import write_plan
from tests.support.brokers import Mosquitto, wait_until
from tests.support.fleets import (
    demo_plan,
    finishes,
    recompute,
    rounds_in,
    run_command,
    sample,
    write_demo_plan,
    write_devices,
)
from tests.support.specs import private_plan

QUICK = {"fleet__heartbeat": 2.0}


@pytest.fixture
def test_file(tmp_path):
    np.savez(tmp_path / "test.npz", **vars(sample().test.take(slice(300))))
    return tmp_path / "test.npz"


def predicted(test_file, *model):
    """The accuracy of `pocketfed predict`, and what it says besides."""
    result = run_command("predict", *model, "--data", test_file)
    answers = [int(row["prediction"]) for row in csv.DictReader(io.StringIO(result.stdout))]
    return np.mean(answers == np.load(test_file)["y"]), result.stderr


def serve_to_the_end(commands, url, plan, run, files, *options):
    devices = [commands.device(name, path, "--broker", url) for name, path in files.items()]
    log = finishes(commands.start("serve", plan, "--broker", url, "--out", run, "--no-page", *options))
    for device in devices:
        finishes(device)
    return log


def write_validated_plan(folder, scale=None, **changes):
    """The demo's plan, with rows kept for validation."""
    plan = demo_plan(**QUICK, **changes)
    schema = dataclasses.replace(plan.manifest.schema, holdout=0.2)
    scale = dataclasses.replace(plan.manifest.scale, **(scale or {}))
    manifest = dataclasses.replace(plan.manifest, schema=schema, scale=scale)
    write_plan(dataclasses.replace(plan, manifest=manifest), folder / "plan")
    return folder / "plan"


def test_a_device_keeps_its_finished_model_through_a_run_of_another_plan_that_is_stopped(
    mosquitto, commands, tmp_path, test_file
):
    files, state = write_devices(tmp_path, {"a": 600}), tmp_path / "state-device-0"
    endless = write_demo_plan(
        tmp_path / "endless",
        training__rounds=10**6,
        training__learning_rate=1e-6,
        fleet__min_devices=1,
        **QUICK,
    )

    def stop_a_run(run):
        serve = commands.start("serve", endless, "--broker", mosquitto.url, "--out", run)
        device = commands.device("a", files["a"], "--broker", mosquitto.url)
        wait_until(lambda: rounds_in(run) >= 2)
        for process in device, serve:
            process.terminate()
            finishes(process, 130)

    stop_a_run(tmp_path / "first")
    accuracy, said = predicted(test_file, state)
    assert accuracy < 0.3
    assert "still in training" in said
    plan = write_demo_plan(tmp_path, training__rounds=3, fleet__min_devices=1, **QUICK)
    serve_to_the_end(commands, mosquitto.url, plan, tmp_path / "second", files)
    finished = predicted(test_file, state)
    assert finished[0] > 0.75
    stop_a_run(tmp_path / "third")
    assert predicted(test_file, state) == finished == (finished[0], "using the model of round 3\n")


def test_the_best_round_is_delivered_when_later_ones_are_worse(mosquitto, commands, tmp_path, test_file):
    files, run = write_devices(tmp_path, {"a": 600}), tmp_path / "run"
    plan = write_demo_plan(tmp_path, training__rounds=2, fleet__min_devices=1, **QUICK)
    serve_to_the_end(commands, mosquitto.url, plan, run, files, "--test-data", test_file)
    good, stored = pocketfed.Run(run).weights(), dict(np.load(files["a"]))
    np.savez(files["a"], x=stored["x"], y=(stored["y"] + 1) % 10)
    log = serve_to_the_end(commands, mosquitto.url, plan, run, files, "--test-data", test_file, "--rounds", 4)

    accuracies = [metrics.test_accuracy for metrics in pocketfed.Run(run).metrics()]
    assert accuracies[3] < 0.3 < accuracies[0] < accuracies[1]
    for holder in run, tmp_path / "state-device-0":
        accuracy, said = predicted(test_file, holder)
        assert accuracy == pytest.approx(accuracies[1])
        assert "the model of round 2" in said
    assert re.search(rf"accuracy {accuracies[1]:.2%} .* in round 2,", log.splitlines()[-1])
    assert "with the model of round 2" in run_command("status", run).stdout
    np.testing.assert_array_equal(pocketfed.Run(run).best_weights()[0], good[0])
    assert not np.array_equal(pocketfed.Run(run).weights()[0], good[0])


def test_brokers_whose_fleets_share_a_name_do_not_share_a_state_folder(
    mosquitto, commands, tmp_path, test_file, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    data, folders = write_devices(tmp_path, {"a": 600})["a"], []
    with Mosquitto.open_to_all(tmp_path) as other:
        for name, url, rate in ("good", mosquitto.url, 0.1), ("poor", other.url, 1e-6):
            changes = {"training__rounds": 2, "training__learning_rate": rate, "fleet__min_devices": 1}
            plan = write_demo_plan(tmp_path / name, **changes, **QUICK)
            device = commands.start("device", "--id", "a", "--data", data, "--broker", url)
            finishes(commands.start("serve", plan, "--broker", url, "--out", tmp_path / name / "run"))
            folders.append(finishes(device).split()[-1])
            if name == "good":
                assert predicted(test_file)[0] > 0.75
    assert predicted(test_file, folders[0])[0] > 0.75 > predicted(test_file, folders[1])[0]
    refusal = run_command("predict", "--data", test_file, status=1).stderr
    assert all(folder in refusal for folder in folders)


@pytest.mark.parametrize(
    ("sizes", "is_exact"),
    [([60, 60, 60, 2100, 2100], False), ([60, 2100], False), ([1500, 3000], True)],
    ids=["two large", "one large", "all large"],
)
def test_devices_far_larger_than_the_plans_sample_count_in_every_round(
    mosquitto, commands, tmp_path, sizes, is_exact
):
    files = write_devices(tmp_path, {f"d{at}": size for at, size in enumerate(sizes)})
    small = {"typical_client": 32.0, "largest_client": 32.0}
    plan = write_validated_plan(
        tmp_path, small, training__rounds=4, fleet__quorum=1, fleet__min_devices=len(sizes)
    )
    log = serve_to_the_end(commands, mosquitto.url, plan, tmp_path / "run", files)
    run = pocketfed.Run(tmp_path / "run")
    assert [metrics.cohort for metrics in run.metrics()] == [tuple(files)] * 4
    assert run.metrics()[-1].test_accuracy > 0.85
    assert ("weighs as" in log) != is_exact
    if is_exact:
        *_, expected = recompute(run.plan(), files, [tuple(files)] * 4)
        np.testing.assert_array_equal(run.checkpoint().weights, expected)


@pytest.mark.parametrize(
    "privacy",
    [{}, {"privacy__epsilon": 8.0}, {"privacy__epsilon": 8.0, "privacy__secure_aggregation": True}],
    ids=["plain", "private", "private and secure"],
)
def test_a_fleet_whose_updates_are_all_nan_fails_and_says_so(mosquitto, commands, tmp_path, privacy):
    changes = {"training__learning_rate": 1e30, "training__rounds": 50, "fleet__min_devices": 2}
    write_plan(private_plan(**changes, **QUICK, **privacy), tmp_path / "plan")
    devices = [
        commands.device(name, path, "--broker", mosquitto.url)
        for name, path in write_devices(tmp_path, {"a": 40, "b": 40}).items()
    ]
    serve = commands.start("serve", tmp_path / "plan", "--broker", mosquitto.url, "--out", tmp_path / "run")
    assert "training diverged in round 1" in finishes(serve, 1).splitlines()[-1]
    assert rounds_in(tmp_path / "run") == 0
    assert "failed: training diverged" in run_command("status", tmp_path / "run").stdout
    assert all("not finite" in device.log() for device in devices)


def test_a_restored_copy_of_both_plan_and_run_does_not_spend_the_budget_again(mosquitto, commands, tmp_path):
    files, live, backup = write_devices(tmp_path, {"a": 10}), tmp_path / "live", tmp_path / "backup"
    write_plan(
        private_plan(privacy__epsilon=3.0, training__rounds=4, fleet__min_devices=1, **QUICK), live / "plan"
    )
    serve_to_the_end(commands, mosquitto.url, live / "plan", live / "run", files, "--rounds", 2)
    shutil.copytree(live, backup)
    serve_to_the_end(commands, mosquitto.url, live / "plan", live / "run", files)
    again = commands.start("serve", backup / "plan", "--broker", mosquitto.url, "--out", backup / "run")
    assert "has spent its privacy budget up to round 4" in finishes(again, 1, seconds=30)


@pytest.mark.parametrize(
    "damage", [lambda text: b"", lambda text: b"\0" * 99 + text[99:]], ids=["empty", "NULs"]
)
def test_a_run_whose_metrics_are_lost_still_resumes(mosquitto, commands, tmp_path, damage):
    files, metrics = write_devices(tmp_path, {"a": 10}), tmp_path / "run" / "metrics.jsonl"
    plan = write_demo_plan(tmp_path, training__rounds=3, fleet__min_devices=1, **QUICK)
    serve_to_the_end(commands, mosquitto.url, plan, metrics.parent, files)
    metrics.write_bytes(damage(metrics.read_bytes()))
    log = serve_to_the_end(commands, mosquitto.url, plan, metrics.parent, files, "--rounds", 4)
    assert re.search("had lost [12] rounds", log)
    rounds = pocketfed.Run(metrics.parent).metrics()
    assert [each.round for each in rounds] == [1, 2, 3, 4]
    assert (rounds[0].clients, rounds[2].clients) == (None, 1)
