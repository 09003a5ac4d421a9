"""The coordinator, put together: a plan, a run folder and a broker."""

import time
from collections.abc import Callable
from pathlib import Path

from pocketfed.broker.coordinator.election import Claim
from pocketfed.broker.coordinator.machine import Switchboard
from pocketfed.broker.coordinator.rounds import Rounds, Services
from pocketfed.broker.coordinator.shelf import Shelf
from pocketfed.broker.coordinator.status import FleetStatus, snapshot, write_status
from pocketfed.broker.coordinator.task_group import Patience
from pocketfed.broker.protocol.messages import new_token
from pocketfed.broker.protocol.timing import Timing
from pocketfed.broker.protocol.topics import Topics
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.broker.transport.address import Access
from pocketfed.broker.transport.loop import run_machines
from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.federated.checkpoint import Checkpoint
from pocketfed.federated.privacy.mechanism import announce
from pocketfed.federated.runs.observer import Observer
from pocketfed.federated.runs.writer import RunWriter
from pocketfed.runtime.offer import pack
from pocketfed.runtime.plan import Plan
from pocketfed.runtime.pool import RuntimePool
from pocketfed.runtime.server_step import ServerStep

_LISTEN_SECONDS = 2.0  # Long enough for an evicted rival to reconnect and object.
_STATUS_SECONDS = 1.0


def assemble(
    plan: Plan, checkpoint: Checkpoint, services: Services, *, fleet: str, started: int, rehearsal: int | None
) -> tuple[Switchboard, Rounds]:
    """A `rehearsal` is of so many devices, which take turns on this machine and are all the fleet has."""
    settings = plan.manifest.settings.fleet
    timing = Timing(settings.heartbeat)
    patience = Patience(
        timing, settings.deadline, stalls=not rehearsal, independent=plan.manifest.budget is not None
    )
    rounds = Rounds(plan.manifest, checkpoint, services, patience, rehearsal=rehearsal)
    listen_seconds = 0 if rehearsal else min(_LISTEN_SECONDS, timing.absence)
    board = Switchboard(
        rounds.script,
        topics=Topics(fleet),
        timing=timing,
        claim=Claim(token=new_token(), fleet=fleet, started=started, listen_seconds=listen_seconds),
        shelf=Shelf(*map(Blob.of, pack(plan.manifest, plan.model_graph))),
    )
    return board, rounds


def coordinate(
    run: RunWriter,
    access: Access,
    *,
    test: Examples | None,
    observer: Observer,
    rehearsal: int | None = None,
    on_tick: Callable[[], None] = lambda: None,
    greeting: str | None = None,
    on_commit: Callable[[int], None] = lambda rounds_done: None,
) -> None:
    """Serve the fleet until the run is complete. The `greeting` is logged once the fleet is ours."""
    plan, manifest = run.plan, run.plan.manifest

    def commit(checkpoint: Checkpoint) -> None:
        run.commit(checkpoint)
        on_commit(checkpoint.rounds_done)
        observer.round_done(checkpoint.latest())

    with RuntimePool(plan.model_graph, manifest.model) as pool:
        services = Services(
            step=ServerStep(plan.server_graph),
            evaluate=lambda weights: None if test is None else pool.evaluate(weights, test),
            commit=commit,
            restate=run.restate,
        )
        board, rounds = assemble(
            plan,
            run.checkpoint,
            services,
            fleet=access.fleet,
            started=int(time.time() * 1000),
            rehearsal=rehearsal,
        )
        rounds.greeting = greeting
        reporter = _Reporter(
            run.path,
            lambda: snapshot(board, rounds, fleet=access.fleet, manifest=manifest),
            observer,
        )

        def tick() -> None:
            on_tick()
            reporter.report_if_due()

        announce(manifest)
        observer.begin(manifest, run.checkpoint.rounds_done)
        try:
            run_machines([(board, access)], on_tick=tick)
        except PocketfedError as fault:
            rounds.failure = str(fault)
            write_status(run.path, snapshot(board, rounds, fleet=access.fleet, manifest=manifest))
            raise
        reporter.report()


class _Reporter:
    def __init__(self, folder: Path, take: Callable[[], FleetStatus], observer: Observer) -> None:
        self._folder, self._take, self._observer = folder, take, observer
        self._written: FleetStatus | None = None
        self._due = 0.0

    def report_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _STATUS_SECONDS
            self.report()

    def report(self) -> None:
        status = self._take()
        if status != self._written:  # An idle fleet does not wear the disk.
            self._written = status
            write_status(self._folder, status)
            online = sum(device.state != "offline" for device in status.devices)
            self._observer.activity(f"{status.activity}, {online:,} online")
