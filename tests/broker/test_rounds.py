"""The rules of a round, with the real state machines and real training on a simulated network."""

import dataclasses
import random

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pocketfed.broker.protocol.messages import Chunk, Status, decode
from tests.support.fleets import demo_plan, recompute, write_devices
from tests.support.network import Network
from tests.support.spoilers import spoiling, times

SIZES = {"a": 10, "b": 25, "c": 7, "d": 30}


@pytest.fixture
def files(tmp_path):
    return write_devices(tmp_path, SIZES)


@pytest.fixture
def network(tmp_path):
    return Network(tmp_path)


def plan_of(rounds=2, **changes):
    return demo_plan(
        **{"training__rounds": rounds, "fleet__min_devices": 4, "fleet__heartbeat": 1.0} | changes
    )


def join(network, files, **special):
    return {name: network.device(name, path, **special.get(name, {})) for name, path in files.items()}


def cohorts(commits):
    return [commit.latest().cohort for commit in commits]


def assert_exact(plan, files, commits):
    assert [commit.rounds_done for commit in commits] == list(
        range(1, plan.manifest.settings.training.rounds + 1)
    )
    for commit, expected in zip(commits, recompute(plan, files, cohorts(commits)), strict=True):
        np.testing.assert_array_equal(commit.weights, expected)


def test_a_round_is_the_example_weighted_mean_and_everyone_is_dismissed(network, files):
    plan = plan_of()
    board = network.coordinator(plan)
    join(network, files)
    network.run(lambda: not network.machines)
    assert cohorts(board.commits) == [tuple(SIZES)] * 2
    assert_exact(plan, files, board.commits)
    assert network.faults == {}


def test_it_waits_for_min_devices(network, files):
    board = network.coordinator(plan_of())
    join(network, {name: files[name] for name in "abc"})
    network.wait(30)
    assert board.commits == []
    network.device("d", files["d"])
    network.run(lambda: board.is_finished)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 2**32), drop=st.floats(0, 0.25), duplicate=st.floats(0, 0.3), jitter=st.floats(0, 3)
)
def test_whatever_is_lost_repeated_late_or_killed_every_round_is_exact(
    tmp_path, files, seed, drop, duplicate, jitter
):
    network = Network(tmp_path, seed=seed, drop=drop, duplicate=duplicate, jitter=jitter)
    plan, luck = plan_of(rounds=4, training__fraction=0.5, fleet__over_selection=0.5), random.Random(seed)
    board, devices, commits = network.coordinator(plan), join(network, files), []
    for _ in range(6):
        network.wait(luck.uniform(0, 4))
        if board not in network.machines:
            break
        if (victim := luck.choice([*SIZES, None])) is None:
            network.kill(board)
            commits += board.commits
            board = network.coordinator(plan, commits[-1] if commits else None)
        elif devices[victim] in network.machines:
            network.kill(devices[victim])
            devices[victim] = network.device(victim, files[victim])
    network.run(lambda: board.is_finished)
    assert_exact(plan, files, commits + board.commits)


def test_over_selection_closes_the_round_at_the_goal_without_the_slowest(network, files):
    board = network.coordinator(plan_of(rounds=1, training__fraction=0.75, fleet__over_selection=0.3))
    join(network, files, c={"seconds": 3})
    network.run(lambda: board.commits)
    assert cohorts(board.commits) == [("a", "b", "d")]


def test_a_device_a_thousand_times_slower_is_waited_for_and_shown_as_slow(network, files):
    board = network.coordinator(plan_of(rounds=1))
    join(network, files, c={"seconds": 10})
    network.run(lambda: "c" in board.status() and board.status()["c"].state == "slow")
    network.run(lambda: board.commits)
    assert cohorts(board.commits) == [tuple(SIZES)]


def test_a_fixed_deadline_leaves_the_slow_out_and_says_why(network, files):
    board = network.coordinator(plan_of(rounds=50, fleet__deadline=2.0))
    devices = join(network, files, c={"seconds": 5})
    network.run(lambda: board.commits)
    network.wait(0.01)
    assert cohorts(board.commits)[0] == ("a", "b", "d")
    assert "round 1: late: 'it missed the deadline of 2 s'" in devices["c"].notices


@pytest.mark.parametrize("fate", ["dies", "hangs"])
def test_a_device_that_never_answers_does_not_hold_the_round(network, files, fate):
    board = network.coordinator(plan_of(rounds=1))
    devices = join(network, files)
    network.run(lambda: board.group is not None)
    if fate == "dies":
        network.kill(devices["b"])
    devices["b"].job_seconds = 10**6
    network.run(lambda: board.commits, seconds=20)
    assert cohorts(board.commits) == [("a", "c", "d")]


def test_below_the_quorum_the_round_is_retried_once_devices_return(network, files):
    plan = plan_of(rounds=1, fleet__quorum=0.75)
    board, devices = network.coordinator(plan), join(network, files)
    network.run(lambda: board.group is not None)
    network.kill(devices["a"])
    network.kill(devices["b"])
    network.wait(60)
    assert board.commits == []
    assert board.status()["a"].state == "offline"
    network.device("a", files["a"])
    network.run(lambda: board.commits)
    assert board.commits[0].latest().attempts == 2
    assert cohorts(board.commits) == [("a", "c", "d")]
    assert_exact(plan, files, board.commits)


def test_replaying_all_of_a_round_changes_nothing(network, files):
    plan = plan_of(rounds=3)
    board = network.coordinator(plan)
    join(network, files, d={"seconds": 1})
    network.run(lambda: board.commits)
    recorded = list(network.traffic)
    network.wait(0.1)
    for topic, payload in recorded:
        network.publish(topic, payload)
    network.run(lambda: board.is_finished)
    assert cohorts(board.commits) == [tuple(SIZES)] * 3
    assert_exact(plan, files, board.commits)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda content: (b"nonsense" * 9, {}), "malformed"),
        (lambda content: (content[:-4], {}), "malformed"),
        (lambda content: (b"", {}), "malformed"),
        (lambda content: (content * 2, {}), "oversized"),
        (lambda content: (content[:4] + (5).to_bytes(4, "little") + content[8:28], {}), "wrong shape"),
        (lambda content: (content[:-4] + np.float32("nan").tobytes(), {}), "not finite"),
        (lambda content: (content, {"loss": None}), "not finite"),
        (lambda content: (content, {"examples": 0}), "no examples"),
        (times(np.float32(1000)), "times more than usual"),
    ],
)
def test_a_bad_update_is_rejected_with_a_reason_and_the_round_goes_on(network, files, change, reason):
    plan = plan_of()
    board, devices = network.coordinator(plan), join(network, files, b=spoiling(change))
    network.run(lambda: len(board.commits) == 2)
    assert cohorts(board.commits) == [("a", "c", "d")] * 2
    assert_exact(plan, files, board.commits)
    assert board.status()["b"].state == "rejected"
    assert reason in board.status()["b"].why
    assert any(reason in notice for notice in devices["b"].notices)


def test_an_upload_that_does_not_match_its_hash_is_rejected(network, files):
    board, devices = network.coordinator(plan_of(rounds=1)), join(network, files)
    network.tamper = lambda machine, sent: (
        sent.payload[:-1] + bytes([sent.payload[-1] ^ 1])
        if machine is devices["a"] and isinstance(decode(sent.payload), Chunk)
        else sent.payload
    )
    network.run(lambda: board.commits)
    assert "does not match its hash" in board.status()["a"].why


def test_only_the_missing_chunks_are_sent_again(network, files):
    board, lost = network.coordinator(plan_of(rounds=1, fleet__min_devices=1)), set()
    device = network.device("a", files["a"])

    def lose_each_third_once(machine, sent):
        message = decode(sent.payload) if sent.payload else None
        is_due = machine is device and isinstance(message, Chunk) and message.index % 3 == 0
        if is_due and message.index not in lost:
            return lost.add(message.index)
        return sent.payload

    network.tamper = lose_each_third_once
    network.run(lambda: board.commits)
    uploaded = [decode(payload) for topic, payload in network.traffic if "/up/" in topic]
    assert len(lost) == 5
    assert sorted(chunk.index for chunk in uploaded if isinstance(chunk, Chunk)) == list(range(14))


def test_a_second_device_with_the_same_id_is_turned_away_and_both_are_told(network, files):
    board, first = network.coordinator(plan_of()), network.device("a", files["a"])
    network.wait(5)
    second = network.device("a", files["b"])
    network.wait(10)
    assert list(network.faults) == [second]
    assert "already using the id 'a'" in network.faults[second]
    assert any("another device tried to use the id" in notice for notice in first.notices)
    assert board.status()["a"].state == "online"


def test_a_restarted_device_takes_its_place_at_once(network, files):
    board, first = network.coordinator(plan_of()), network.device("a", files["a"])
    network.wait(5)
    network.kill(first)
    second = network.device("a", files["a"])
    network.wait(0.2)
    assert "joined the fleet as a" in second.notices
    network.wait(20)
    assert network.faults == {}
    assert board.status()["a"].why == ""


@pytest.mark.parametrize("head_start", [0.01, 20])
def test_a_second_coordinator_is_refused(network, head_start):
    network.coordinator(plan_of())
    network.wait(head_start)
    second = network.coordinator(plan_of())
    network.wait(10)
    assert list(network.faults) == [second]
    assert "another coordinator is serving the fleet 'default'" in network.faults[second]
    assert len(network.traffic) < 100


def test_fleets_on_one_broker_keep_apart(network, files):
    plans = {"one": plan_of(), "two/#": plan_of(training__seed=5, training__learning_rate=0.05)}
    boards = {fleet: network.coordinator(plan, fleet=fleet) for fleet, plan in plans.items()}
    for fleet in plans:
        join(network, files, **{name: {"fleet": fleet} for name in files})
    network.run(lambda: not network.machines)
    for fleet, plan in plans.items():
        assert_exact(plan, files, boards[fleet].commits)


def test_a_device_trains_only_while_its_owner_allows(network, files):
    allowed = {"now": True}
    board = network.coordinator(plan_of(rounds=4))
    devices = join(
        network, files, a={"seconds": 0.5}, b={"may_train": lambda: allowed["now"], "seconds": 0.4}
    )
    network.run(lambda: board.group is not None and board.group.pending["b"].progress == 0)
    network.wait(0.1)
    allowed["now"] = False
    network.run(lambda: len(board.commits) == 2)
    assert board.status()["b"].state == "resting"
    allowed["now"] = True
    network.run(lambda: len(board.commits) == 4)
    allowed["now"] = False
    network.run(lambda: not network.machines)
    assert ["b" in cohort for cohort in cohorts(board.commits)] == [False, False, False, True]
    assert devices["b"].is_finished


def test_data_that_does_not_fit_is_named_locally_and_no_value_leaves(network, tmp_path):
    np.savez(tmp_path / "bad.npz", x=np.zeros((3, 28, 28), np.uint8), y=[1, 31337, 31337])
    board, device = network.coordinator(plan_of()), network.device("a", tmp_path / "bad.npz")
    network.run(lambda: network.faults)
    network.wait(1)
    assert "bad.npz" in network.faults[device]
    assert "31337" in network.faults[device]
    sent = [payload for topic, payload in network.traffic if "/up/" in topic]
    assert not any(b"31337" in payload or b"bad.npz" in payload for payload in sent)
    assert decode(sent[-1]) == dataclasses.replace(decode(sent[-1]), problem="data", leaving=True)
    assert isinstance(decode(sent[-1]), Status)
    assert (board.status()["a"].state, board.status()["a"].why) == (
        "rejected",
        "its data does not fit the plan",
    )


def test_with_one_device_a_round_an_inflating_one_still_never_gets_in(network, files):
    board = network.coordinator(plan_of(rounds=60, training__fraction=0.1))
    join(network, files, b=spoiling(times(np.float32(1000))))
    network.run(lambda: board.is_finished)
    assert set(cohorts(board.commits)) == {("a",), ("c",), ("d",)}
    assert sum(commit.latest().attempts - 1 for commit in board.commits) > 10


def test_a_device_that_claims_a_million_examples_weighs_no_more_than_the_bound(network, files):
    plan = plan_of(rounds=1)
    board = network.coordinator(plan)
    join(network, files, b=spoiling(lambda content: (content, {"examples": 10**6})))
    network.run(lambda: board.commits)
    weights = SIZES | {"b": 30 * plan.manifest.scale.typical_client}
    models = [next(recompute(plan, files, [name])) for name in SIZES]
    np.testing.assert_allclose(
        board.commits[0].weights, np.average(models, 0, list(weights.values())), atol=1e-6
    )


def test_a_device_whose_updates_are_rejected_does_not_count_in_the_score(tmp_path):
    files, plan = write_devices(tmp_path, dict.fromkeys("abcd", 100)), plan_of(rounds=3)
    schema = dataclasses.replace(plan.manifest.schema, holdout=0.2)
    plan = dataclasses.replace(plan, manifest=dataclasses.replace(plan.manifest, schema=schema))
    scores = []
    for present in "abcd", "acd":
        network = Network(tmp_path)
        board = network.coordinator(plan.amended(min_devices=len(present)))
        join(network, {name: files[name] for name in present}, b=spoiling(times(np.float32(1000))))
        network.run(lambda board=board: board.is_finished)
        scores.append([(commit.latest().test_loss, commit.latest().spread) for commit in board.commits])
    assert scores[0] == scores[1]


def test_one_broken_device_cannot_end_the_run_of_a_fleet_that_needs_it(network, files):
    board = network.coordinator(plan_of(rounds=1, fleet__quorum=1.0))
    devices = join(network, files, b=spoiling(times(np.float32("nan"))))
    network.wait(200)
    assert (network.faults, board.commits) == ({}, [])
    network.kill(devices["b"])
    network.device("b", files["b"])
    network.run(lambda: board.commits)
    assert board.commits[0].latest().attempts > 10


def test_a_device_whose_data_is_deleted_rests_until_there_is_some_again(network, files):
    board = network.coordinator(plan_of(rounds=10**4))
    join(network, files, a={"seconds": 0.5})
    network.run(lambda: board.commits)
    hidden = files["b"].rename(files["b"].with_suffix(".gone"))
    network.run(lambda: len(board.commits) == 3)
    assert cohorts(board.commits)[-1] == ("a", "c", "d")
    assert board.status()["b"].why == "its data does not fit the plan"
    hidden.rename(files["b"])
    network.run(lambda: "b" in cohorts(board.commits)[-1], seconds=10)
    assert network.faults == {}
