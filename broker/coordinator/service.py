"""The coordinator, put together: a plan, a run folder and a broker."""

import time
from collections.abc import Callable

from pocketfed.broker.coordinator.backend import Dispatcher, FleetBackend, Phase, Services
from pocketfed.broker.coordinator.continuous import ContinuousBackend
from pocketfed.broker.coordinator.machine import CoordinatorMachine
from pocketfed.broker.coordinator.membership import LeaderElection
from pocketfed.broker.coordinator.status import (
    FleetStatus,
    devices_of_last_time,
    snapshot,
    write_status,
)
from pocketfed.broker.coordinator.task_group import DeadlinePolicy
from pocketfed.broker.coordinator.transfers import BlobStore
from pocketfed.broker.protocol.messages import new_token
from pocketfed.broker.protocol.timing import Timing
from pocketfed.broker.protocol.topics import Topics
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.broker.transport.address import Access
from pocketfed.broker.transport.loop import run_machines
from pocketfed.core.arrays import Examples
from pocketfed.federated.aggregators import aggregator_for
from pocketfed.federated.backend import Script
from pocketfed.federated.checkpoint import Checkpoint
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.score import score_on_all_cores, total
from pocketfed.federated.privacy import announce
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.rounds import run_rounds
from pocketfed.federated.runs.releases import ReleaseStore
from pocketfed.federated.runs.writer import RunWriter
from pocketfed.runtime.litert import ServerStep
from pocketfed.runtime.plan import Plan, pack
from pocketfed.runtime.pool import RuntimePool

_LISTEN_SECONDS = 2.0  # Long enough for an evicted rival to reconnect and object.
_STATUS_SECONDS = 1.0


def assemble(
    plan: Plan,
    checkpoint: Checkpoint,
    services: Services,
    *,
    fleet: str,
    started: int,
    rehearsal: int | None,
    every: float | None = None,
) -> tuple[CoordinatorMachine, FleetBackend]:
    """The state machine that runs the round loop on a fleet. A `rehearsal` is of so many devices.

    With `every`, the run goes on for ever, and starts a round at most once in so many seconds.
    """
    manifest, aggregator = plan.manifest, aggregator_for(plan.manifest)
    timing, deadline = Timing(manifest.settings.fleet.heartbeat), manifest.settings.fleet.deadline
    listen_seconds = 0 if rehearsal else min(_LISTEN_SECONDS, timing.absence)
    machine = CoordinatorMachine(
        topics=Topics(fleet),
        timing=timing,
        election=LeaderElection(
            token=new_token(), fleet=fleet, started=started, listen_seconds=listen_seconds
        ),
        blobs=BlobStore(*map(Blob.of, pack(manifest, plan.model_graph))),
    )
    policy = DeadlinePolicy(timing, deadline, stalls=not rehearsal, independent=aggregator.is_secret)
    kind = FleetBackend if every is None else ContinuousBackend
    backend = kind(Dispatcher(machine, manifest, policy), aggregator, services, rehearsal=rehearsal)
    if isinstance(backend, ContinuousBackend):
        backend.every, machine.waits_for_broker, machine.is_forever = every or 0.0, True, True
    machine.script = run_rounds(manifest, checkpoint, backend, aggregator)
    return machine, backend


def coordinate(
    run: RunWriter,
    access: Access,
    *,
    test: Examples | None,
    observer: Observer,
    rehearsal: int | None = None,
    every: float | None = None,
    on_tick: Callable[[], None] = lambda: None,
    greeting: str | None = None,
    on_commit: Callable[[int], None] = lambda rounds_done: None,
) -> None:
    """Serve the fleet until the run is complete. The `greeting` is logged once the fleet is ours."""
    plan, manifest = run.plan, run.plan.manifest
    written: FleetStatus | None = None
    earlier = devices_of_last_time(run.path)
    due, tests = 0.0, [] if test is None else [test]

    def commit(checkpoint: Checkpoint) -> None:
        run.commit(checkpoint)
        on_commit(checkpoint.rounds_done)
        observer.round_done(checkpoint.latest())

    def report() -> None:
        nonlocal written, due
        due = time.monotonic() + _STATUS_SECONDS
        status = snapshot(
            machine, backend, run.checkpoint, fleet=access.fleet, manifest=manifest, earlier=earlier
        )
        if status != written:  # An idle fleet does not wear the disk.
            write_status(run.path, written := status)
            tell = observer.waiting if status.phase in (Phase.WAITING, Phase.RESTING) else observer.activity
            tell(f"{status.activity}, {status.online:,} online")

    def tick() -> None:
        on_tick()
        if time.monotonic() >= due:
            report()

    metrics = MetricSet.of(manifest)
    with RuntimePool(plan.model_graph, manifest.model) as pool:
        services = Services(
            step=ServerStep(plan.server_graph),
            evaluate=lambda weights: total(score_on_all_cores(pool, weights, t, metrics) for t in tests),
            commit=commit,
            restate=run.restate,
            releases=ReleaseStore(run.path),
            time=lambda: int(time.time()),
        )
        started = int(time.time() * 1000)
        machine, backend = assemble(
            plan,
            run.checkpoint,
            services,
            fleet=access.fleet,
            started=started,
            rehearsal=rehearsal,
            every=every,
        )
        machine.script = _after_saying(greeting, backend, machine.script)
        announce(manifest)
        observer.begin(manifest, run.checkpoint.rounds_done)
        try:
            run_machines([(machine, access)], on_tick=tick)
        except BaseException as fault:
            is_failure = isinstance(fault, Exception)
            backend.enter(
                *((Phase.FAILED, f"failed: {fault}") if is_failure else (Phase.STOPPED, backend.activity))
            )
            status = snapshot(
                machine, backend, run.checkpoint, fleet=access.fleet, manifest=manifest, earlier=earlier
            )
            write_status(run.path, status)
            raise
        report()


def _after_saying(greeting: str | None, backend: FleetBackend, script: Script[None]) -> Script[None]:
    if greeting is not None:
        backend.notify(greeting)
    yield from script
