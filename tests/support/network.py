"""The coordinator's and the devices' state machines on a simulated network with a simulated clock."""

import functools
import heapq
import itertools
import random
import tempfile
from pathlib import Path

from paho.mqtt.client import topic_matches_sub

from pocketfed.broker.coordinator.backend import Services
from pocketfed.broker.coordinator.service import assemble
from pocketfed.broker.coordinator.status import snapshot
from pocketfed.broker.protocol.topics import Topics
from pocketfed.core.errors import PocketfedError
from pocketfed.edge_client.device import Device
from pocketfed.edge_client.plans import PlanCache
from pocketfed.edge_client.state import DeviceState
from pocketfed.edge_client.worker import LocalWorker
from pocketfed.federated.checkpoint import Checkpoint
from pocketfed.federated.runs.releases import ReleaseStore
from pocketfed.inputs.local import LocalData
from pocketfed.runtime.litert import ServerStep

_TICK = 0.05


class Network:
    """`tamper(machine, publication)` may return another payload, or None to lose the message."""

    buffer_bytes = 50_000

    def __init__(self, folder, *, seed=0, drop=0.0, duplicate=0.0, jitter=0.0):
        self.now, self.machines, self.faults, self.traffic = 0.0, [], {}, []
        self.tamper = lambda machine, publication: publication.payload
        self._random, self._drop, self._duplicate, self._jitter = random.Random(seed), drop, duplicate, jitter
        self._events, self._order, self._retained = [], itertools.count(), {}
        self._rates, self._busy_until = {}, {}
        folder.mkdir(exist_ok=True)
        self._folder, self._plans = folder, PlanCache(DeviceState(folder))
        self._at(0.0, self._tick)

    def coordinator(self, plan, checkpoint=None, *, fleet="default", every=None, run=None):
        commits, run = [], run or Path(tempfile.mkdtemp(dir=self._folder))
        services = Services(
            step=ServerStep(plan.server_graph),
            evaluate=lambda weights: None,
            commit=commits.append,
            restate=lambda checkpoint: None,
            releases=ReleaseStore(run),
            time=lambda: int(self.now),
        )
        start = checkpoint or Checkpoint.initial(plan)
        board, backend = assemble(
            plan, start, services, fleet=fleet, started=int(self.now * 1000), rehearsal=None, every=every
        )
        board.commits, board.start, board.releases, board.backend = commits, start, services.releases, backend
        board.status = lambda: {
            device.id: device
            for device in snapshot(
                board, backend, [start, *commits][-1], fleet=fleet, manifest=plan.manifest
            ).devices
        }
        return self.add(board)

    def device(
        self, name, data, *, fleet="default", seconds=0.01, worker=LocalWorker, forever=False, **options
    ):
        local = worker(device=name, data=data and LocalData(data), plans=self._plans, **options)
        return self.add(Device(local, topics=Topics(fleet), device=name, forever=forever), seconds)

    def add(self, machine, seconds=0.0):
        machine.job_seconds, machine.is_connected = seconds, True
        self.machines.append(machine)
        self._call(machine, machine.connected, self.now)
        for topic, payload in self._retained.items():
            self._deliver(machine, topic, payload)
        return machine

    def limit(self, machine, bits_per_second):
        """Give the machine's link to the broker this rate in each direction."""
        self._rates[machine] = bits_per_second
        return machine

    def kill(self, machine):
        self.machines.remove(machine)

    def publish(self, topic, payload):
        self.traffic.append((topic, payload))
        for machine in self.machines:
            self._deliver(machine, topic, payload)

    def run(self, until, *, seconds=600):
        limit = self.now + seconds
        while not until():
            assert self.now < limit, (
                f"nothing came of it in {seconds} simulated seconds; faults: {self.faults}"
            )
            self.now, _, action = heapq.heappop(self._events)
            action()

    def wait(self, seconds):
        end = self.now + seconds
        self.run(lambda: self.now >= end, seconds=seconds + 1)

    def _at(self, time, action):
        heapq.heappush(self._events, (time, next(self._order), action))

    def _tick(self):
        for machine in list(self.machines):
            self._call(machine, machine.tick, self.now)
        self._at(self.now + _TICK, self._tick)

    def _deliver(self, machine, topic, payload):
        if any(topic_matches_sub(pattern, topic) for pattern in machine.subscriptions):
            copies = (self._random.random() >= self._drop) + (self._random.random() < self._duplicate)
            for _ in range(copies):
                arrival = (
                    self._cross(machine, "in", topic, payload)
                    + 0.001
                    + self._jitter * self._random.random() ** 4
                )
                self._at(arrival, lambda: self._call(machine, machine.receive, topic, payload, self.now))

    def _cross(self, machine, direction, topic, payload):
        """When a message that joins the link's queue now is through it."""
        if machine not in self._rates:
            return self.now
        start = max(self.now, self._busy_until.get((machine, direction), 0))
        end = start + 8 * (len(topic) + len(payload) + 5) / self._rates[machine]
        self._busy_until[machine, direction] = end
        return end

    def _has_room(self, machine):
        """Like a socket's buffer, a link takes `buffer_bytes` ahead of what it has sent."""
        backlog = self._busy_until.get((machine, "out"), 0) - self.now
        return machine not in self.machines or backlog * self._rates.get(machine, 0) / 8 < self.buffer_bytes

    def _call(self, machine, action, *arguments):
        if machine not in self.machines:
            return
        try:
            action(*arguments)
        except PocketfedError as fault:
            self.faults[machine] = str(fault)
            machine.close(fault)
            self.kill(machine)
        else:
            if machine.is_finished:
                machine.close(None)
                self.kill(machine)
        while self._has_room(machine) and (publication := machine.next_publication()) is not None:
            if publication.retain:
                self._retained[publication.topic] = publication.payload
            if (payload := self.tamper(machine, publication)) is None:
                continue
            if machine in self._rates:
                through = self._cross(machine, "out", publication.topic, payload)
                self._at(through, functools.partial(self.publish, publication.topic, payload))
            else:
                self.publish(publication.topic, payload)
        while machine.jobs:
            job = machine.jobs.popleft()
            finish = lambda job=job: job.done(job.run(), self.now)  # noqa: E731
            self._at(self.now + machine.job_seconds, lambda finish=finish: self._call(machine, finish))
