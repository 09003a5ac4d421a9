"""`pocketfed.status`."""

import dataclasses
from pathlib import Path

from pocketfed.broker.coordinator.status import FleetStatus, read_status
from pocketfed.federated.runs.folder import Run


def status(run: str | Path) -> FleetStatus:
    """What the coordinator of `run` knows of its fleet, or last knew if it is not `running`."""
    folder = Run(run)
    return dataclasses.replace(read_status(folder.path), running=folder.is_being_written())
