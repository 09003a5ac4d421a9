"""A fleet that keeps learning, with the real state machines and real training on a simulated network."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paho.mqtt.client import topic_matches_sub

from pocketfed.broker.coordinator import rate_limit
from pocketfed.broker.coordinator.backend import Phase
from pocketfed.broker.protocol.messages import Beacon, Orders, Status, decode, encode
from pocketfed.edge_client.device import Device
from pocketfed.edge_client.plans import read_trained
from pocketfed.edge_client.state import DeviceState, ModelWriter
from pocketfed.federated.runs import releases
from tests.support.fleets import sample
from tests.support.network import Network
from tests.support.specs import private_plan

HEARTBEAT = 2.0


def plan_of(**changes):
    usual = {"training__rounds": 3, "fleet__min_devices": 3, "fleet__heartbeat": HEARTBEAT}
    plan = private_plan(**usual | changes)
    schema = dataclasses.replace(plan.manifest.schema, holdout=0.3)
    return dataclasses.replace(plan, manifest=dataclasses.replace(plan.manifest, schema=schema))


class Fleet(Network):
    def __init__(self, folder):
        super().__init__(folder)
        self.folder, self.devices, self._taken = folder, {}, 0
        (folder / "run").mkdir()

    def record(self, name, count=100, shift=0):
        """Gives a device one more file of images."""
        rows = sample().examples.take(slice(self._taken, self._taken + count))
        self._taken += count
        (self.folder / name).mkdir(exist_ok=True)
        np.savez(self.folder / name / f"{self._taken}.npz", x=rows.x, y=(rows.y + shift) % 10)

    def join(self, *names, data=True, **options):
        for name in names:
            if data and not (self.folder / name).exists():
                self.record(name)
            writer = ModelWriter(DeviceState(self.folder / f"state-{name}"))
            writer.keep = lambda *_: None  # It would use a real timer.
            self.devices[name] = self.device(
                name, self.folder / name if data else None, writer=writer, **options
            )

    def serve(self, plan, checkpoint=None, every=0.0):
        self.machine = self.coordinator(plan, checkpoint, every=every, run=self.folder / "run")
        return self.machine

    def until_resting(self):
        self.run(lambda: "new data" in self.machine.backend.activity)
        self.wait(HEARTBEAT)

    def used_by(self, name):
        return read_trained(self.folder / f"state-{name}")

    def all_use_the_release(self, names="abc"):
        store = self.machine.releases
        weights = store.weights(store.index().current)
        return all(np.array_equal(self.used_by(name).weights, weights) for name in names)


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    fleet.join(*"abc", forever=True)
    return fleet


def test_it_rests_with_nothing_but_heartbeats_and_wakes_for_new_data_at_its_pace(fleet):
    machine = fleet.serve(plan_of(), every=30.0)
    fleet.until_resting()
    assert (len(machine.commits), fleet.all_use_the_release()) == (3, True)
    assert 60 < fleet.now < 70
    fleet.traffic.clear()
    for file in (fleet.folder / "a").iterdir():
        file.rename(file.with_name("rotated.npz"))
    fleet.wait(100)
    messages = [decode(payload) for _, payload in fleet.traffic]
    assert {type(message) for message in messages} == {Status, Orders, Beacon}
    assert not any(message.task or message.release for message in messages if isinstance(message, Orders))
    assert len(messages) < (2 * 3 + 1) * 100 / (0.8 * HEARTBEAT)
    fleet.record("b")
    fleet.run(lambda: len(machine.commits) == 4, seconds=3 * HEARTBEAT)


def test_a_worse_model_is_not_released_and_one_that_follows_the_data_is(fleet):
    machine = fleet.serve(plan_of())
    fleet.until_resting()
    good = machine.releases.index().in_use
    fleet.kill(machine)
    machine = fleet.serve(plan_of(training__learning_rate=0.8), machine.commits[-1])
    fleet.record("a")
    fleet.run(lambda: len(machine.commits) == 3)
    fleet.until_resting()
    index = machine.releases.index()
    assert (index.in_use, fleet.all_use_the_release()) == (good, True)
    assert index.releases[-1].withheld
    assert index.releases[-1].accuracy < index.releases[-1].previous_accuracy - 0.2

    machine.releases.roll_back(good)
    fleet.kill(machine)
    machine = fleet.serve(plan_of(training__rounds=5), machine.commits[-1])
    for name in "abc":
        for file in (fleet.folder / name).iterdir():
            file.unlink()
        fleet.record(name, 150, shift=1)
    fleet.run(lambda: machine.commits)
    fleet.until_resting()
    assert machine.releases.index().current.accuracy > 0.6
    assert fleet.all_use_the_release()


def test_a_rollback_reaches_busy_and_absent_devices_and_stays(fleet):
    machine = fleet.serve(plan_of())
    fleet.until_resting()
    fleet.kill(fleet.devices["c"])
    fleet.record("a")
    fleet.devices["a"].job_seconds = 1.0
    fleet.run(lambda: machine.group is not None and "a" in machine.group.pending)
    machine.releases.roll_back(1)
    fleet.run(lambda: fleet.used_by("a").round == fleet.used_by("b").round == 1, seconds=2 * HEARTBEAT)
    fleet.until_resting()
    assert (machine.releases.index().in_use, fleet.all_use_the_release("ab")) == (1, True)
    assert fleet.used_by("c").round > 1
    fleet.join("c", may_train=lambda: False)
    fleet.run(fleet.all_use_the_release, seconds=HEARTBEAT)


def test_a_device_with_no_data_or_no_labels_gets_the_release_without_training(fleet):
    machine = fleet.serve(plan_of())
    fleet.until_resting()
    (fleet.folder / "unlabelled").mkdir()
    np.savez(fleet.folder / "unlabelled" / "x.npz", x=sample().examples.x[:9])
    fleet.join("new", data=False)
    fleet.join("unlabelled")
    fleet.wait(HEARTBEAT)
    assert fleet.all_use_the_release(["new", "unlabelled"])
    assert (len(machine.commits), fleet.faults) == (3, {})


def test_a_fleet_that_has_shrunk_for_good_goes_on(fleet):
    machine = fleet.serve(plan_of(fleet__quorum=1.0))
    fleet.until_resting()
    fleet.kill(fleet.devices["c"])
    fleet.wait(10)
    fleet.record("a")
    fleet.wait(60)
    assert (len(machine.commits), machine.backend.phase) == (3, Phase.WAITING)
    fleet.run(lambda: len(machine.commits) == 4, seconds=30)


def test_devices_stay_for_the_next_run_and_keep_their_model_if_its_is_clearly_worse(fleet):
    def finish(**changes):
        machine = fleet.coordinator(plan_of(**changes))
        fleet.run(lambda: machine.is_finished)
        return machine

    finish(training__rounds=4)
    good = fleet.used_by("a")
    fleet.join("new", data=False, forever=True)
    machine = finish(training__rounds=1, training__learning_rate=1e-4)
    assert np.array_equal(fleet.used_by("a").weights, good.weights)
    assert fleet.used_by("new").round == 1
    assert any("not as good" in notice for notice in machine.notices)
    finish(training__rounds=8)
    assert fleet.used_by("a").round > good.round
    assert all(isinstance(machine, Device) for machine in fleet.machines)
    assert (len(fleet.machines), fleet.faults) == (4, {})


def test_a_private_run_ends_with_its_budget_and_never_says_when_data_is_new(fleet):
    machine = fleet.serve(plan_of(privacy__epsilon=2.0), every=10.0)
    fleet.run(lambda: machine.is_finished)
    assert (len(machine.commits), fleet.used_by("a").round) == (3, 3)
    assert not any(b"new_data" in payload for _, payload in fleet.traffic)


def test_recent_releases_are_kept_within_the_bound_and_never_at_the_cost_of_the_one_in_use(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(releases, "MAX_BYTES", 3 * 40)
    store = releases.ReleaseStore(tmp_path)
    for number in range(1, 9):
        release = releases.Release(number=1, round=number, time=0, withheld=number > 5)
        store.add(release, np.full(10, number, np.float32), rollbacks=store.index().rollbacks)
        if number == 5:
            assert store.roll_back(3).round == 3
    index = store.index()
    assert [(each.number, each.round) for each in index.releases] == [(3, 3), (5, 5), (6, 8)]
    assert (store.weights(index.current)[0], len(list(tmp_path.glob("*/*.npz")))) == (3, 3)
    assert store.add(release, np.zeros(10, np.float32), rollbacks=0) == index


@given(st.lists(st.tuples(st.floats(0, 0.2), st.integers(0, 300)), max_size=30))
def test_no_pattern_of_messages_beats_the_rate_limit_or_costs_another_device(bursts):
    limit, now, admitted = rate_limit.RateLimit(plan_chunks=0, most_senders=10), 0.0, 0
    for pause, count in bursts:
        now += pause
        limit.sweep(now)
        admitted += sum(limit.admits("flood", now) for _ in range(count))
        assert limit.admits("honest", now)
    assert admitted <= rate_limit.BURST + rate_limit.PER_SECOND * now + 1e-6


def test_a_flood_is_kept_back_at_the_broker_and_new_devices_still_join(fleet):
    machine = fleet.serve(plan_of())
    fleet.until_resting()
    topic, payload = "pocketfed/default/up/flood", encode(Status(session="0" * 16, serial=1))

    def flood(until, seconds):
        for _ in range(int(seconds * 10)):
            for _ in range(300 * any(topic_matches_sub(each, topic) for each in machine.subscriptions)):
                machine.receive(topic, payload, fleet.now)
            fleet.wait(0.1)
            if until():
                return True
        return False

    assert flood(lambda: "pocketfed/default/up/a" in machine.subscriptions, 1)
    assert "floods" in machine.status()["flood"].why
    fleet.join("new", data=False)
    assert flood(lambda: "new" in machine.status() and machine.status()["new"].has_release, 35)
    assert flood(lambda: "pocketfed/default/up/new" in machine.subscriptions, 2)
    fleet.wait(35)
    assert (machine.subscriptions[0], "flood" in machine.status()) == ("pocketfed/default/up/+", False)
