"""Secure sums and the privacy budget, on real Mosquitto."""

import contextlib
import shutil
import threading

import pytest

import pocketfed
from pocketfed.broker.protocol.messages import Orders
from pocketfed.broker.protocol.topics import Topics
from pocketfed.broker.transport.address import Access
from pocketfed.broker.transport.loop import run_machines
from pocketfed.edge_client.device import Device
from pocketfed.edge_client.plans import PlanCache
from pocketfed.edge_client.state import DeviceState
from pocketfed.edge_client.worker import LocalWorker
from pocketfed.inputs.local import LocalData
from pocketfed.runtime.plan import write_plan
from tests.support.brokers import wait_until
from tests.support.experiments import change_in, flat
from tests.support.fleets import (
    finishes,
    recompute,
    relative_error,
    rounds_in,
    write_demo_plan,
    write_devices,
)
from tests.support.proxy import Proxy
from tests.support.specs import private_plan

PHASES = "train", "share", "mask", "confirm", "reveal"
THIRTY = {
    "privacy__secure_aggregation": True,
    "privacy__threshold": 20,
    "fleet__min_devices": 30,
    "training__rounds": 1,
}


class Quitter(Device):
    """Drops out when it is first given a task of the kind `quits_at`."""

    quits_at = None

    def _follow_orders(self, now):
        task = self._orders and self._orders.task
        if task and task.kind == self.quits_at:
            self.is_finished = True
        else:
            super()._follow_orders(now)


@contextlib.contextmanager
def devices(files, url, folder, quits):
    plans, machines = PlanCache(DeviceState(folder)), []
    for name, path in files.items():
        worker = LocalWorker(device=name, data=LocalData(path), plans=plans, secure_cohort=20)
        machines.append(Quitter(worker, topics=Topics("default"), device=name))
        machines[-1].quits_at = quits.get(name)
    thread = threading.Thread(
        target=run_machines, args=[[(machine, Access(broker=url)) for machine in machines]]
    )
    thread.start()
    try:
        yield
    finally:
        for machine in machines:
            machine.is_finished = True
        thread.join()


def scenario(tmp_path, counts):
    files = write_devices(tmp_path, {f"d{at:02}": 3 + at for at in range(30)})
    phases = [phase for phase, count in zip(PHASES, counts, strict=True) for _ in range(count)]
    return files, dict(zip(list(files)[1::2], phases, strict=False)), write_demo_plan(tmp_path, **THIRTY)


@pytest.mark.parametrize(
    "counts", [(0, 0, 0, 0, 0), (2, 2, 2, 2, 2), (0, 0, 10, 0, 0), (0, 5, 0, 0, 5)], ids=str
)
def test_the_secure_sum_equals_the_plain_one_with_up_to_ten_of_thirty_dropping(mosquitto, tmp_path, counts):
    files, quits, plan = scenario(tmp_path, counts)
    with devices(files, mosquitto.url, tmp_path, quits):
        run = pocketfed.serve(plan, tmp_path / "run", broker=mosquitto.url)
    (metrics,) = run.metrics()
    assert metrics.cohort == tuple(name for name in files if quits.get(name) not in PHASES[:3])
    assert metrics.attempts == 1
    expected = next(recompute(run.plan(), files, [metrics.cohort])) - flat(run.plan().initial_weights)
    assert relative_error(change_in(run), expected) < 1e-3


def test_with_eleven_dropping_the_round_fails_and_no_share_is_asked_for(mosquitto, commands, tmp_path):
    files, quits, plan = scenario(tmp_path, (2, 3, 3, 3, 0))
    with Proxy(mosquitto.port, keep=lambda seen: isinstance(seen.message, Orders)) as proxy:
        serve = commands.start("serve", plan, "--broker", proxy.url, "--out", tmp_path / "run")
        with devices(files, mosquitto.url, tmp_path, quits):
            wait_until(lambda: "waiting for a quorum" in serve.log())
    assert "19 devices answered the step 'confirm', below the secure sum's threshold of 20" in serve.log()
    assert {seen.message.task.kind for seen in proxy.seen if seen.message.task} == set(PHASES[:4])
    assert rounds_in(tmp_path / "run") == 0


def test_no_restart_copy_or_added_round_spends_a_budget_twice(mosquitto, commands, tmp_path):
    plan, run = tmp_path / "plan", tmp_path / "run"
    write_plan(
        private_plan(privacy__epsilon=3.0, training__rounds=5, fleet__min_devices=1, fleet__heartbeat=2.0),
        plan,
    )
    device = commands.device("a", write_devices(tmp_path, {"a": 10})["a"], "--broker", mosquitto.url)
    released = []

    class Crash(pocketfed.Observer):
        def round_done(self, metrics):
            released.append(metrics)
            assert pocketfed.Run(run).checkpoint().latest() == metrics, "it is committed before it is seen"
            if metrics.round == 1:
                shutil.copytree(run, tmp_path / "backup")
            if metrics.round == 3:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pocketfed.serve(plan, run, broker=mosquitto.url, observer=Crash())
    for source, out in (plan, "backup"), (plan, "fresh"), (run / "plan", "fresh"):
        with pytest.raises(pocketfed.PocketfedError, match="has spent its privacy budget up to round 3"):
            pocketfed.serve(source, tmp_path / out, broker=mosquitto.url)
    for _ in range(2):
        pocketfed.serve(plan, run, broker=mosquitto.url, rounds=50, observer=Crash())
    finishes(device)
    assert [metrics.round for metrics in released] == [1, 2, 3, 4, 5]
    assert pocketfed.Run(run).metrics() == released
    assert 2.97 < released[-1].epsilon <= 3
