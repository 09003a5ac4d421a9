"""`pocketfed.serve`."""

from pathlib import Path

from pocketfed.broker.coordinator.service import coordinate
from pocketfed.broker.transport.address import resolve_access
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import Run, RunRecord
from pocketfed.federated.runs.ledger import spending
from pocketfed.federated.runs.writer import open_run
from pocketfed.inputs.local import read_test
from pocketfed.runtime.plan import read_plan
from pocketfed.watching import watched


def serve(
    plan: str | Path,
    out: str | Path,
    *,
    broker: str | None = None,
    join: str | Path | None = None,
    fleet: str | None = None,
    test_data: str | Path | None = None,
    rounds: int | None = None,
    min_devices: int | None = None,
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
        watched(Path(out), page) as greeting,
        open_run(Path(out), loaded, RunRecord.of("fleet", test), min_devices=min_devices) as run,
        spending(Path(plan), run) as record,
    ):
        coordinate(
            run, access, test=test, observer=observer or Observer(), greeting=greeting, on_commit=record
        )
    return Run(out)
