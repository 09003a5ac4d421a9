"""Coordinate a fleet: send out a plan's model, and average the devices' updates round by round.

Run it again with the same --out to resume after any interruption, or with more --rounds to go on.
With --forever, the fleet keeps learning from new data; see `pocketfed releases` and `pocketfed rollback`.
"""

import dataclasses
import re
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
from pocketfed.core.errors import PocketfedError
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
    forever: Annotated[
        bool, Option("--forever", "keep learning from new data, and release each better model")
    ] = False,
    every: Annotated[
        str | None, Option("TIME", "with --forever, the least time between rounds, as in 90s, 10m, 1h or 1d")
    ] = None,
    page: str | None = None,
    observer: Observer | None = None,
) -> Run:
    """Coordinate a fleet until the plan's rounds are done, or resume the run in `out`.

    Give a `broker` URL or a `join` file. `rounds` and `min_devices` replace the plan's own. A live page
    is served on the address `page`, such as "127.0.0.1:8080".

    With `forever`, it does not end unless a privacy budget does. Rounds then start at most once in the time
    `every`, such as "1h", and rest while devices have no new data.
    """
    if every is not None and not forever:
        raise PocketfedError("--every paces a run that goes on for ever; add --forever")
    period = _seconds(every or "0s") if forever else None
    access = resolve_access(broker=broker, join=join, fleet=fleet)
    loaded = read_plan(Path(plan)).amended(rounds=rounds, min_devices=min_devices)
    manifest = loaded.manifest
    test = None if test_data is None else read_test(Path(test_data), manifest.schema, manifest.model)
    can_compare = test is not None or (manifest.schema.has_validation and not manifest.settings.privacy.is_on)
    if forever and not can_compare and not manifest.uses_dp:
        raise PocketfedError(
            "--forever releases a model only if it is no worse than the one in use, and devices "
            "report no scores under this plan; give --test-data, or export it with data.holdout above 0"
        )
    record = dataclasses.replace(RunRecord.of("fleet", test), forever=forever)
    with (
        optional_live_page(Path(out), page) as greeting,
        open_run(Path(out), loaded, record, min_devices=min_devices) as run,
        spending(Path(plan), run) as record_spent,
    ):
        coordinate(
            run,
            access,
            test=test,
            observer=observer or Observer(),
            greeting=greeting,
            on_commit=record_spent,
            every=period,
        )
    return Run(out)


def _seconds(text: str) -> float:
    units = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
    if (
        not (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([a-z]+)", str(text).lower()))
        or found[2] not in units
    ):
        raise PocketfedError(
            f"--every takes a time with its unit, as in 90s, 10m, 1h or 1d, not {text!r:.40}"
        )
    return float(found[1]) * units[found[2]]


def main(page: PageAddress = FREE_LOOPBACK_PORT, **options: Any) -> None:
    with showing_progress() as progress:
        run = serve(**options, page=page, observer=progress)
    print_outcome(run)
