import dataclasses
import errno
import itertools
import os

import numpy as np
import pytest

from pocketfed import PocketfedError, RoundMetrics, Run
from pocketfed.federated.runs.folder import RunRecord
from pocketfed.federated.runs.writer import open_run
from tests.support.experiments import flat
from tests.support.fleets import demo_plan

PLAN, RECORD = demo_plan(), RunRecord.of("fleet", None)


def train(path, rounds=2, plan=PLAN, record=RECORD):
    with open_run(path, plan, record) as run:
        for number in range(run.checkpoint.rounds_done + 1, rounds + 1):
            progress = dataclasses.replace(run.checkpoint.progress, latest=RoundMetrics(round=number))
            run.commit(
                dataclasses.replace(run.checkpoint, weights=run.checkpoint.weights + 1, progress=progress)
            )


def assert_whole(path, rounds=2):
    assert [metrics.round for metrics in Run(path).metrics()] == list(range(1, rounds + 1))
    np.testing.assert_allclose(flat(Run(path).weights()), flat(PLAN.initial_weights) + rounds, atol=1e-6)


def test_a_failure_at_any_write_loses_and_repeats_nothing(tmp_path, monkeypatch):
    for failing in itertools.count():
        syncs = itertools.count()

        def sync(descriptor, syncs=syncs, failing=failing):
            if next(syncs) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", sync)
        try:
            train(tmp_path / str(failing))
            break
        except PocketfedError as fault:
            assert "No space left on device" in str(fault)
        train(tmp_path / str(failing))
        assert_whole(tmp_path / str(failing))
    assert failing > 15


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: text + b'{"round": 3}\n{"rou'])
def test_metrics_are_brought_into_line_with_the_checkpoint(tmp_path, damage):
    train(tmp_path)
    (tmp_path / "metrics.jsonl").write_bytes(damage((tmp_path / "metrics.jsonl").read_bytes()))
    (tmp_path / "weights.npz").unlink()
    (tmp_path / ".checkpoint.npz.0123abcd.draft").touch()
    train(tmp_path, 3)
    assert_whole(tmp_path, 3)
    assert not list(tmp_path.glob("*.draft"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"plan": demo_plan(server__optimizer="adam")}, "server.optimizer was 'sgd', now 'adam'"),
        ({"record": RunRecord.of("simulation", None)}, "it is a fleet's, not a simulation's"),
        ({"record": RunRecord(kind="fleet", test="0" * 64)}, "the test data has changed"),
    ],
)
def test_a_different_run_is_refused_and_the_difference_named(tmp_path, options, cause):
    train(tmp_path)
    with pytest.raises(PocketfedError, match=cause):
        train(tmp_path, 3, **options)
    assert_whole(tmp_path)


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"PK")])
def test_a_run_that_has_lost_its_checkpoint_is_not_started_over(tmp_path, harm):
    train(tmp_path)
    harm(tmp_path / "checkpoint.npz")
    with pytest.raises(PocketfedError, match=r"checkpoint\.npz"):
        train(tmp_path, 3)
    assert_whole(tmp_path)


def test_a_later_releases_run_is_refused(tmp_path):
    train(tmp_path)
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(PocketfedError, match="upgrade pocketfed"):
        train(tmp_path, 3)


def test_a_fleet_that_has_shrunk_can_be_resumed_with_fewer_devices(tmp_path):
    train(tmp_path)
    with open_run(tmp_path, PLAN.amended(min_devices=2), RECORD, min_devices=2) as run:
        assert (run.plan.manifest.settings.fleet.min_devices, run.checkpoint.rounds_done) == (2, 2)
