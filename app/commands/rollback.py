"""Put an earlier release back into use on every device. Training then goes on from it.

Devices that are online get it at once, and the others when they return.
"""

from pathlib import Path
from typing import Annotated, Any

from pocketfed.cli.options import Argument, Option
from pocketfed.federated.runs.folder import Run
from pocketfed.federated.runs.releases import Release, ReleaseStore


def rollback(
    run: Annotated[str | Path, Argument("RUN", "the run folder of `serve`")],
    *,
    to: Annotated[
        int | None, Option("N", "a number from `pocketfed releases` (default: the one before)")
    ] = None,
) -> Release:
    """Put the release `to` into use, by default the one before the current one, and return it."""
    return ReleaseStore(Run(run).path).roll_back(to)


def main(run: Path, **options: Any) -> None:
    release = rollback(run, **options)
    delivery = "" if Run(run).is_being_written() else "; devices get it once `pocketfed serve` runs again"
    print(f"release {release.number}, of round {release.round:,}, is now in use{delivery}")
