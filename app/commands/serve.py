"""Coordinate a fleet: send out a plan's model, and average the devices' updates round by round.

Run it again with the same --out to resume after any interruption, or with more --rounds to go on.
"""

from pathlib import Path
from typing import Annotated, Any

from pocketfed.broker.coordinator.service import coordinate
from pocketfed.broker.transport.address import resolve_access
from pocketfed.cli.options import (
    FREE_LOOPBACK_PORT,
    Argument,
    Broker,
    FleetName,
    JoinFile,
    Option,
    PageAddress,
    RunFolder,
)
from pocketfed.cli.progress import print_outcome, showing_progress
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import Run, RunRecord
from pocketfed.federated.runs.ledger import spending
from pocketfed.federated.runs.writer import open_run
from pocketfed.inputs.local import read_test
from pocketfed.pages.live import optional_live_page
from pocketfed.runtime.plan import read_plan


def serve(
    plan: Annotated[str | Path, Argument("PLAN", "a folder from `pocketfed export`")],
    out: RunFolder,
    *,
    broker: Broker = None,
    join: JoinFile = None,
    fleet: FleetName = None,
    test_data: Annotated[str | Path | None, Option("PATH", "examples to score each round's model on")] = None,
    rounds: Annotated[int | None, Option("N", "in place of the plan's number of rounds")] = None,
    min_devices: Annotated[int | None, Option("N", "start once so many have joined")] = None,
    page: str | None = None,
    observer: Observer | None = None,
) -> Run:
    """Coordinate a fleet until the plan's rounds are done, or resume the run in `out`.

    Give a `broker` URL or a `join` file. `rounds` and `min_devices` replace the plan's own. A live page
    is served on the address `page`, such as "127.0.0.1:8080".
    """
    access = resolve_access(broker=broker, join=join, fleet=fleet)
    loaded = read_plan(Path(plan)).amended(rounds=rounds, min_devices=min_devices)
    manifest = loaded.manifest
    test = None if test_data is None else read_test(Path(test_data), manifest.schema, manifest.model)
    with (
        optional_live_page(Path(out), page) as greeting,
        open_run(Path(out), loaded, RunRecord.of("fleet", test), min_devices=min_devices) as run,
        spending(Path(plan), run) as record,
    ):
        coordinate(
            run, access, test=test, observer=observer or Observer(), greeting=greeting, on_commit=record
        )
    return Run(out)


def main(page: PageAddress = FREE_LOOPBACK_PORT, **options: Any) -> None:
    with showing_progress() as progress:
        run = serve(**options, page=page, observer=progress)
    print_outcome(run)
