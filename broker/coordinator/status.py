"""A snapshot of the fleet, which the coordinator keeps in its run folder for `pocketfed status`."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pocketfed.broker.coordinator.machine import Switchboard
from pocketfed.broker.coordinator.roster import Member
from pocketfed.broker.coordinator.rounds import Rounds
from pocketfed.core.errors import PocketfedError
from pocketfed.core.files import read_json, to_json, write_atomically
from pocketfed.core.records import since
from pocketfed.runtime.manifest import Manifest

_FILE = "status.json"
_FORMAT = 2
_PROBLEMS = {
    "data": "its data does not fit the plan",
    "plan": "it cannot load the plan",
    "training": "it failed while training",
}

State = Literal[
    "joining",
    "online",
    "resting",
    "training",
    "scoring",
    "fetching",
    "uploading",
    "slow",
    "rejected",
    "offline",
]
_DOING: dict[str, State] = {"train": "training", "evaluate": "scoring", "finish": "fetching"}


@dataclass(frozen=True)
class DeviceStatus:
    id: str
    state: State
    why: str
    updates: int | None
    omitted_rows: int = since(2, 0)
    omitted_files: int = since(2, 0)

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
    failure: str | None = since(2, None)  # What ended the coordinator.


def snapshot(board: Switchboard, rounds: Rounds, *, fleet: str, manifest: Manifest) -> FleetStatus:
    """Under differential privacy it does not say who is sampled, nor how many."""
    is_secret = manifest.budget is not None
    call = None if is_secret else board.call
    return FleetStatus(
        fleet=fleet,
        activity="failed"
        if rounds.failure
        else f"retrying round {rounds.checkpoint.rounds_done + 1:,}: {rounds.shortfall}"
        if rounds.shortfall and rounds.activity == "training"
        else rounds.activity,
        failure=rounds.failure,
        best_round=rounds.checkpoint.best_round or None,
        rounds_done=rounds.checkpoint.rounds_done,
        rounds=manifest.settings.training.rounds,
        received=0 if call is None else len(call.accepted),
        goal=0 if call is None else call.goal,
        devices=tuple(
            DeviceStatus(device, "online" if member.online else "offline", "", None)
            if is_secret
            else DeviceStatus(
                device,
                *_describe(board, device, member, rounds.capped.get(device)),
                member.accepted,
                member.status.omitted_rows,
                member.status.omitted_files,
            )
            for device, member in sorted(board.roster.members.items())
        ),
    )


def write_status(run: Path, status: FleetStatus) -> None:
    with contextlib.suppress(OSError):  # A full disk is for the next commit to report.
        write_atomically(run / _FILE, to_json(status), durable=False)


def read_status(run: Path) -> FleetStatus:
    if not (run / _FILE).is_file():
        raise PocketfedError(f"no fleet has been served into {run}")
    return read_json(FleetStatus, run / _FILE, newest_format=_FORMAT)


def _describe(board: Switchboard, device: str, member: Member, cap: float | None) -> tuple[State, str]:
    call, receipt, status = board.call, member.receipt, member.status
    if status.problem is not None:
        return "rejected", _PROBLEMS[status.problem]
    if not member.online:
        rejected = "" if member.rejection is None else f"; its last update was rejected: {member.rejection}"
        return "offline", ("it left" if status.leaving else "its heartbeats stopped") + rejected
    if status.resting:
        return "resting", "its owner does not allow training now"
    if device not in board.roster.ready:
        return "joining", "fetching the plan"
    if member.rejection is not None:
        return "rejected", member.rejection
    if call is not None and device in call.pending:
        progress = call.pending[device].progress
        doing: State = (
            "uploading" if progress >= 1 else _DOING.get(call.pending[device].task.kind, "uploading")
        )
        done = f"{progress if progress < 1 else progress - 1:.0%} done"
        return ("slow", f"still {doing}, {done}") if call.is_slow(board.now) else (doing, done)
    if receipt is not None and receipt.outcome == "late":
        return "slow", f"left out of its last round: {receipt.reason}"
    capped = cap and f"far larger than the others, so it weighs as {cap:,.0f} examples"
    return "online", member.remark or capped or ""
