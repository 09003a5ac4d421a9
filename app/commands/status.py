"""Show which of a run's devices are online, training, slow or rejected, and why."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Annotated

from pocketfed.broker.coordinator.backend import Phase
from pocketfed.broker.coordinator.status import FleetStatus, read_status
from pocketfed.cli.options import Argument, Option
from pocketfed.cli.progress import print_table
from pocketfed.core.files import to_json
from pocketfed.federated.runs.folder import Run


def status(
    run: Annotated[str | Path, Argument("RUN", "the run folder of `serve` or `rehearse`")],
) -> FleetStatus:
    """Return what the coordinator of `run` knows of its fleet, or last knew if it is not `running`."""
    folder = Run(run)
    return dataclasses.replace(read_status(folder.path), running=folder.is_being_written())


def main(run: Path, json: Annotated[bool, Option("--json", "print JSON instead of a table")] = False) -> None:
    fleet = status(run)
    if json:
        print(to_json(fleet).decode(), end="")
        return
    answers = f" ({fleet.received} of {fleet.goal} answers)" if fleet.goal and fleet.running else ""
    done = f"{fleet.rounds_done:,}" if fleet.forever else f"{fleet.rounds_done:,} of {fleet.rounds:,}"
    print(f"fleet {fleet.fleet}: {done} rounds done; {fleet.summary}{answers}")
    if fleet.forever and fleet.release is not None:
        users = fleet.devices_with_release
        print(f"release {fleet.release}, of round {fleet.best_round:,}, is in use on {users:,} devices")
    states = Counter(device.state for device in fleet.devices)
    counts = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
    is_stale = counts and not fleet.running and fleet.phase is not Phase.FINISHED
    print(f"as last known: {counts}" if is_stale else counts or "no device has joined")
    if fleet.devices:
        rows = [
            (device.id, device.state, "" if device.updates is None else str(device.updates), device.remarks)
            for device in fleet.devices
        ]
        print_table([("DEVICE", "STATE", "UPDATES", "WHY"), *rows], align="<")
