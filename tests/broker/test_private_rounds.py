"""Rounds under privacy and compression, with the real state machines on a simulated network."""

import base64
import dataclasses

import numpy as np
import pytest

from pocketfed.broker.protocol.messages import Chunk, Orders, Status, decode
from pocketfed.core.records import plain
from pocketfed.edge_client.worker import LocalWorker
from pocketfed.federated.aggregators.secure import first_limit
from pocketfed.federated.compression.codec import decode_vector
from pocketfed.federated.privacy import Mechanism, spent
from pocketfed.federated.secagg.formats import FixedPoint
from tests.support.fleets import recompute, relative_error, sample, write_devices
from tests.support.network import Network
from tests.support.specs import private_plan
from tests.support.spoilers import spoiling, times

SIZES = {"a": 1, "b": 25, "c": 7, "d": 30, "e": 12, "f": 9}
SECURE = {"privacy__secure_aggregation": True}


@pytest.fixture
def files(tmp_path):
    return write_devices(tmp_path, SIZES)


def start(tmp_path, files, special=None, *, network=None, **changes):
    network = network or Network(tmp_path)
    plan = private_plan(**{"training__rounds": 1, "fleet__min_devices": 6, "fleet__heartbeat": 1.0} | changes)
    board = network.coordinator(plan)
    devices = {
        name: network.device(name, path, **(special or {}).get(name, {})) for name, path in files.items()
    }
    return network, plan, board, devices


def changes_of(board):
    return np.diff([board.start.weights, *(commit.weights for commit in board.commits)], axis=0)


def sent_by(network, device, kind):
    messages = [decode(payload) for topic, payload in network.traffic if topic.endswith(f"/up/{device}")]
    return [message for message in messages if isinstance(message, kind)]


@pytest.mark.parametrize(
    "changes", [{}, SECURE, {"compression__level": "safe"}, {"training__fraction": 1e-3}], ids=str
)
def test_the_noise_that_is_really_added_has_the_stated_deviation(tmp_path, files, changes):
    network, plan, board, _ = start(tmp_path, files, privacy__epsilon=2.0, training__rounds=2, **changes)
    network.run(lambda: board.is_finished)
    budget, clip = plan.manifest.budget, None
    for change, commit in zip(changes_of(board), board.commits, strict=True):
        stated = budget.noise_multiplier * Mechanism(plan.manifest, clip).sensitivity / budget.expected_cohort
        assert np.std(np.float64(change)) == pytest.approx(stated, rel=0.01)
        clip = commit.progress.limits.clip
    assert abs(np.corrcoef(changes_of(board))[0, 1]) < 0.015


@pytest.mark.parametrize("changes", [{}, SECURE], ids=str)
def test_clipped_updates_count_equally_over_a_denominator_that_dropouts_do_not_change(
    tmp_path, files, monkeypatch, changes
):
    monkeypatch.setattr(Mechanism, "noise", lambda self: np.zeros(self.size))
    special = {} if changes else {"b": spoiling(times(np.float32(1000)))}
    network, plan, board, devices = start(
        tmp_path, files, special, privacy__epsilon=2.0, privacy__clip=0.05, **changes
    )
    network.run(lambda: board.group is not None)
    network.kill(devices["f"])
    network.run(lambda: board.commits)
    updates = [next(recompute(plan, files, [name])) - board.start.weights for name in "abcde"]
    expected = sum(0.05 * update / np.linalg.norm(update) for update in updates) / 6
    assert relative_error(changes_of(board)[0], expected) < 1e-3


def test_a_private_run_publishes_only_what_is_accounted_for(tmp_path, files):
    network, plan, board, _ = start(
        tmp_path, files, privacy__epsilon=2.0, training__fraction=0.9, training__rounds=3
    )
    seen = set()

    def watch():
        seen.update((device.state, device.why, device.updates) for device in board.status().values())
        return len(board.commits) == 3

    network.run(watch)
    assert seen == {("online", "", None)}
    for commit in board.commits:
        assert plain(commit.latest(), skip_defaults=True).keys() == {"round", "epsilon"}
        assert commit.latest().epsilon == spent(plan.manifest, commit.rounds_done)
        assert commit.progress.population is None
    answers = [status.answer for name in SIZES for status in sent_by(network, name, Status) if status.answer]
    assert {(answer.examples, answer.loss) for answer in answers} == {(0, None)}


def test_under_dp_a_failed_secure_sum_spends_its_round_and_is_not_drawn_again(tmp_path, files):
    network, _, board, devices = start(tmp_path, files, privacy__epsilon=2.0, **SECURE)
    network.run(lambda: board.group is not None)
    for name in "abc":
        network.kill(devices[name])
    network.run(lambda: board.commits)
    assert not changes_of(board).any()
    assert board.commits[0].latest().epsilon == pytest.approx(2, rel=0.01)


def test_secure_rounds_survive_a_bad_network_and_equal_plain_ones(tmp_path, files):
    bad = Network(tmp_path, seed=3, drop=0.1, duplicate=0.2, jitter=1.0)
    network, plan, board, _ = start(tmp_path, files, network=bad, training__rounds=2, **SECURE)
    network.run(lambda: board.is_finished)
    *_, expected = recompute(plan, files, [commit.latest().cohort for commit in board.commits])
    assert relative_error(changes_of(board).sum(axis=0), expected - board.start.weights) < 1e-3
    answers = [status.answer for name in SIZES for status in sent_by(network, name, Status) if status.answer]
    assert {(answer.examples, answer.loss) for answer in answers} == {(0, None)}
    assert 0 < board.commits[0].latest().train_loss < 3


def test_a_device_that_requires_secure_sums_follows_no_plan_without_them(tmp_path, files):
    network, _, _, devices = start(tmp_path, files, {"a": {"secure_cohort": 3}})
    network.wait(10)
    assert "no secure aggregation, which this device requires" in network.faults[devices["a"]]
    assert sent_by(network, "a", Chunk) == []


def test_nor_does_it_join_a_sum_that_may_be_smaller_than_its_owner_allows(tmp_path, files):
    network, _, board, _ = start(
        tmp_path, files, {"a": {"secure_cohort": 6}, "b": {"secure_cohort": 5}}, **SECURE
    )
    network.run(lambda: board.commits)
    assert board.commits[0].latest().cohort == tuple("bcdef")
    assert sent_by(network, "a", Chunk) == []


def test_nor_can_a_doctored_task_get_a_plain_update_or_a_score_out_of_it(tmp_path, files):
    class Misled(LocalWorker):
        def perform(self, assignment, content):
            if assignment.task.kind == "train":
                task, assignment.task = assignment.task, dataclasses.replace(assignment.task, kind="evaluate")
                assert plain(super().perform(assignment, content).answer, skip_defaults=True) == {}
                assignment.task = dataclasses.replace(task, limit=None, cohort=None)
            return super().perform(assignment, content)

    network, _, board, devices = start(
        tmp_path, files, {"a": {"worker": Misled, "secure_cohort": 2}}, **SECURE
    )
    network.run(lambda: board.commits)
    assert "lacks the terms of a secure sum" in network.faults[devices["a"]]
    assert sent_by(network, "a", Chunk) == []


def likeness_of_best_guess(update):
    """With one example, each column of the first layer's update is the image times that unit's error."""
    kernel, bias = np.float64(update[: 784 * 200]).reshape(784, 200), update[784 * 200 :][:200]
    image = sample().examples.x[0].ravel()
    return max(abs(np.corrcoef(kernel[:, unit], image)[0, 1]) for unit in np.flatnonzero(bias))


def test_an_image_is_recovered_from_a_plain_update_and_not_from_the_masked_one(tmp_path, files):
    uploads = []
    for changes in {}, SECURE:
        network, plan, board, _ = start(tmp_path, files, **changes)
        network.run(lambda board=board: board.commits)
        uploads.append(
            b"".join(chunk.data for chunk in sorted(sent_by(network, "a", Chunk), key=lambda c: c.index))
        )
    assert likeness_of_best_guess(decode_vector(uploads[0], plan.manifest.model)) > 0.999
    assert likeness_of_best_guess(np.frombuffer(uploads[1], "<i4")) < 0.2
    inlined = sum(
        len(base64.b64decode(s.answer.data or "")) for s in sent_by(network, "a", Status) if s.answer
    )
    assert len(uploads[1]) + inlined < 1.01 * len(uploads[0])


@pytest.mark.parametrize("level", ["safe", "max"])
def test_compressed_rounds_do_not_depend_on_what_devices_held(tmp_path, files, level):
    results = []
    for restarts in False, True:
        network, _, board, devices = start(tmp_path, files, compression__level=level, training__rounds=4)
        network.run(lambda board=board: len(board.commits) == 2)
        if restarts:
            network.kill(devices["a"])
            network.device("a", files["a"])
        network.run(lambda network=network: not network.machines)
        orders = [decode(payload) for topic, payload in network.traffic if topic.endswith("/down/a")]
        tasks = [each.task for each in orders if isinstance(each, Orders) and each.task and each.task.blob]
        wholes = {task.round for task in tasks if task.kind == "train" and task.base is None}
        assert wholes == ({1, 3} if restarts else {1})
        results.append(board.commits[-1].weights)
    np.testing.assert_array_equal(*results)


def test_a_fleet_too_small_for_a_secure_sum_spends_no_budget(tmp_path, files):
    changes = {"privacy__epsilon": 2.0, "privacy__threshold": 4, "training__rounds": 50}
    network, _, board, devices = start(tmp_path, files, **changes, **SECURE)
    network.run(lambda: board.commits)
    for name in "abc":
        network.kill(devices[name])
    network.wait(200)
    assert len(board.commits) == 2


def test_private_rounds_that_keep_failing_stop_the_run_before_the_budget_is_gone(tmp_path, files):
    wary = {name: {"secure_cohort": 10} for name in SIZES}
    network, _, board, _ = start(tmp_path, files, wary, privacy__epsilon=2.0, training__rounds=50, **SECURE)
    network.run(lambda: board in network.faults)
    assert len(board.commits) == 5
    assert "to save the rest of the budget" in network.faults[board]


@pytest.mark.parametrize("factor", [np.nan, 1e20])
def test_one_diverging_device_does_not_cost_the_secure_sum_its_precision(
    tmp_path, files, monkeypatch, factor
):
    def weighted(coding, update, honest=FixedPoint.weighted):
        is_wild = update.examples == 7
        return honest(
            coding,
            dataclasses.replace(update, delta=update.delta * np.float32(factor)) if is_wild else update,
        )

    monkeypatch.setattr(FixedPoint, "weighted", weighted)
    network, plan, board, _ = start(tmp_path, files, training__rounds=8, server__learning_rate=1e-6, **SECURE)
    network.run(lambda: board.is_finished)
    assert board.commits[-1].progress.limits.secure <= 4 * first_limit(plan.manifest)
    assert board.commits[-1].latest().rejected == np.isnan(factor)
