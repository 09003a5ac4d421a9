"""A snapshot of the fleet, which the coordinator keeps in its run folder for `pocketfed status`."""

import contextlib
import dataclasses
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path
from typing import Literal

from pocketfed.broker.coordinator.backend import FleetBackend, Phase
from pocketfed.broker.coordinator.machine import CoordinatorMachine
from pocketfed.broker.coordinator.membership import FORGET_SECONDS, Member
from pocketfed.core.errors import PocketfedError
from pocketfed.core.files import read_json, to_json, write_atomically
from pocketfed.core.records import since
from pocketfed.federated.checkpoint import Checkpoint
from pocketfed.runtime.manifest import Manifest

_FILE = "status.json"
_FORMAT = 2
_PROBLEMS = {
    "data": "its data does not fit the plan",
    "plan": "it cannot load the plan",
    "training": "it failed while training",
}


class DevicePhase(StrEnum):
    JOINING = auto()
    ONLINE = auto()
    RESTING = auto()
    TRAINING = auto()
    SCORING = auto()
    FETCHING = auto()
    UPLOADING = auto()
    SLOW = auto()
    REJECTED = auto()
    OFFLINE = auto()
    FINISHED = auto()
    UNKNOWN = auto()  # The coordinator has no contact with the broker.


IN_TROUBLE = (DevicePhase.REJECTED, DevicePhase.SLOW, DevicePhase.OFFLINE)  # The worst first.
_SETTLED = (
    DevicePhase.REJECTED,
    DevicePhase.OFFLINE,
    DevicePhase.FINISHED,
)  # These outlast a loss of contact.
_DOING = {"train": DevicePhase.TRAINING, "evaluate": DevicePhase.SCORING, "finish": DevicePhase.FETCHING}


@dataclass(frozen=True)
class DeviceStatus:
    id: str
    state: DevicePhase
    why: str
    updates: int | None
    omitted_rows: int = since(2, 0)
    omitted_files: int = since(2, 0)
    has_release: bool = since(2, False)  # Whether it predicts with the release in use.

    @property
    def remarks(self) -> str:
        """`why`, and how much of its data the device leaves out."""
        counts = (self.omitted_rows, "row"), (self.omitted_files, "file")
        omitted = " and ".join(
            f"{count:,} damaged {kind}{'s' * (count > 1)}" for count, kind in counts if count
        )
        return "; ".join(filter(None, [self.why, omitted and f"leaves out {omitted}"]))


@dataclass(frozen=True, kw_only=True)
class FleetStatus:
    format: Literal[1, 2] = 1
    running: bool = True
    fleet: str
    activity: str
    rounds_done: int
    rounds: int
    received: int
    goal: int
    devices: tuple[DeviceStatus, ...]
    best_round: int | None = since(2, None)
    phase: Phase = since(2, Phase.STARTING)  # `activity` says the same in words.
    connected: bool = since(2, True)  # To the broker.
    forever: bool = since(2, False)
    release: int | None = since(2, None)  # The number of the one in use.

    @property
    def online(self) -> int:
        away = DevicePhase.OFFLINE, DevicePhase.FINISHED, DevicePhase.UNKNOWN
        return sum(device.state not in away for device in self.devices)

    @property
    def devices_with_release(self) -> int:
        return sum(device.has_release for device in self.devices)

    @property
    def summary(self) -> str:
        """What the coordinator is doing, or how it ended."""
        if self.phase is Phase.FINISHED:
            return f"{self.activity}, with the model of round {self.best_round or self.rounds_done:,}"
        if self.phase is Phase.FAILED or (self.running and self.phase is not Phase.STOPPED):
            return self.activity
        was = "was stopped while" if self.phase is Phase.STOPPED else "was last"
        return f"the coordinator is not running; it {was} {self.activity}"


def snapshot(
    machine: CoordinatorMachine,
    backend: FleetBackend,
    checkpoint: Checkpoint,
    *,
    fleet: str,
    manifest: Manifest,
    earlier: dict[str, DeviceStatus] | None = None,
) -> FleetStatus:
    """The fleet's state now. Under differential privacy it does not say who is sampled, nor how many.

    What an `earlier` coordinator of the run knew of a device stands until this one knows better.
    """
    before, release = earlier or {}, machine.blobs.release

    def describe(device: str, member: Member) -> DeviceStatus:
        status, known = member.status, before.get(device)
        has_release = release is not None and status.in_use == release[0].model
        if manifest.uses_dp:
            away = DevicePhase.FINISHED if member.has_finished else DevicePhase.OFFLINE
            state = DevicePhase.ONLINE if member.online else away
            return DeviceStatus(device, state, "", None, has_release=has_release)
        state, why = _describe(machine, device, member, backend.capped.get(device))
        if (
            state is DevicePhase.ONLINE
            and device in checkpoint.progress.limits.rejected
            and not member.accepted
        ):
            state, why = DevicePhase.REJECTED, known.why if known else "its last update was rejected"
        if dropped := machine.rate_limit.dropped(device):
            why = "; ".join(filter(None, [why, f"it sends too many messages, and {dropped:,} were ignored"]))
        updates = member.accepted + ((known.updates or 0) if known else 0)
        return DeviceStatus(
            device, state, why, updates, status.omitted_rows, status.omitted_files, has_release
        )

    devices = {device: describe(device, member) for device, member in machine.roster.members.items()}
    if machine.now - machine.started > FORGET_SECONDS:
        before.clear()
    for device in machine.flood_guard.excluded:
        flooding = DeviceStatus(
            device, DevicePhase.REJECTED, "it floods the broker, and is not listened to", None
        )
        devices[device] = flooding
    for device in before.keys() - devices.keys():
        devices[device] = before[device] = _absent(before[device], is_over=backend.is_finished(checkpoint))
    group, current = None if manifest.uses_dp else machine.group, backend.releaser.index.current
    connected = machine.is_connected or backend.phase in (Phase.FINISHED, Phase.STOPPED, Phase.FAILED)
    for device, known in devices.items():
        if not connected and known.state not in _SETTLED:
            devices[device] = dataclasses.replace(known, state=DevicePhase.UNKNOWN, why="")
    return FleetStatus(
        fleet=fleet,
        phase=backend.phase,
        activity=backend.activity if connected else "waiting for the broker",
        connected=connected,
        forever=machine.is_forever,
        release=None if current is None else current.number,
        best_round=current.round
        if current and (machine.is_forever or backend.phase is Phase.FINISHED)
        else checkpoint.best_round or None,
        rounds_done=checkpoint.rounds_done,
        rounds=manifest.settings.training.rounds,
        received=0 if group is None or not connected else len(group.accepted),
        goal=0 if group is None or not connected else group.goal,
        devices=tuple(devices[device] for device in sorted(devices)),
    )


def devices_of_last_time(run: Path) -> dict[str, DeviceStatus]:
    """What the run's previous coordinator last knew of each device."""
    with contextlib.suppress(PocketfedError):
        return {device.id: device for device in read_status(run).devices}
    return {}


def _absent(device: DeviceStatus, *, is_over: bool) -> DeviceStatus:
    if device.state in _SETTLED and (is_over or device.state is not DevicePhase.FINISHED):
        return device
    return dataclasses.replace(device, state=DevicePhase.OFFLINE, why="it has not returned since the restart")


def write_status(run: Path, status: FleetStatus) -> None:
    with contextlib.suppress(OSError):  # A full disk is for the next commit to report.
        write_atomically(run / _FILE, to_json(status), durable=False)


def read_status(run: Path) -> FleetStatus:
    if not (run / _FILE).is_file():
        raise PocketfedError(f"no fleet has been served into {run}")
    status = read_json(FleetStatus, run / _FILE, newest_format=_FORMAT)
    is_finished = status.format == 1 and status.activity == "finished"  # Format 1 has only the words.
    return dataclasses.replace(status, phase=Phase.FINISHED) if is_finished else status


def _describe(
    machine: CoordinatorMachine, device: str, member: Member, cap: float | None
) -> tuple[DevicePhase, str]:
    group, receipt, status = machine.group, member.receipt, member.status
    if status.problem is not None:
        return DevicePhase.REJECTED, _PROBLEMS[status.problem]
    if member.has_finished and not member.online:
        return DevicePhase.FINISHED, "it has the final model"
    if not member.online:
        rejected = "" if member.rejection is None else f"; its last update was rejected: {member.rejection}"
        return DevicePhase.OFFLINE, ("it left" if status.leaving else "its heartbeats stopped") + rejected
    if status.resting:
        return DevicePhase.RESTING, "it has no data, or its owner does not allow training now"
    if device not in machine.roster.ready:
        return DevicePhase.JOINING, "fetching the plan"
    if member.rejection is not None:
        return DevicePhase.REJECTED, member.rejection
    if group is not None and device in group.pending:
        progress = group.pending[device].progress
        doing = (
            DevicePhase.UPLOADING
            if progress >= 1
            else _DOING.get(group.pending[device].task.kind, DevicePhase.UPLOADING)
        )
        done = f"{progress if progress < 1 else progress - 1:.0%} done"
        return (DevicePhase.SLOW, f"still {doing}, {done}") if group.is_slow(machine.now) else (doing, done)
    if receipt is not None and receipt.outcome == "late":
        return DevicePhase.SLOW, f"left out of its last round: {receipt.reason}"
    capped = cap and f"far larger than the others, so it weighs as {cap:,.0f} examples"
    return DevicePhase.ONLINE, member.remark or capped or ""
