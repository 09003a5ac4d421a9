"""Run an experiment as a real fleet on this machine: every client is a device that talks MQTT.

Run it again with the same --out to resume, or to add rounds.
"""

from pathlib import Path
from typing import Annotated, Any

from pocketfed.broker.transport.address import resolve_access
from pocketfed.cli.options import (
    FREE_LOOPBACK_PORT,
    Changes,
    ExperimentSource,
    Option,
    PageAddress,
    RunFolder,
    read_changed,
)
from pocketfed.cli.progress import print_outcome, showing_progress
from pocketfed.extras import require
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import Run
from pocketfed.local.rehearsal import run_rehearsal
from pocketfed.workstation import prepare


def rehearse(
    experiment: ExperimentSource,
    out: RunFolder,
    *,
    broker: Annotated[
        str | None, Option("URL", "a broker to use (default: an embedded one on loopback)")
    ] = None,
    processes: Annotated[int | None, Option("N", "for the devices (default: one a core)")] = None,
    page: str | None = None,
    observer: Observer | None = None,
) -> Run:
    """Run an experiment as a real fleet on this machine, or resume the run in `out`.

    Every client is a device with its own connection; they are spread over `processes`, by default one for
    each core. Without a `broker` URL, an embedded broker is started on a free loopback port. A live page
    is served on the address `page`, such as "127.0.0.1:8080".
    """
    observer = observer or Observer()
    if broker is None:
        require("server")
    access = None if broker is None else resolve_access(broker=broker, join=None, fleet=None)
    setup = prepare(experiment, observer, out=Path(out))
    from pocketfed.tff_pipeline.export import make_plan

    run_rehearsal(
        make_plan(setup), setup.federation, Path(out), access, observer, processes=processes, page=page
    )
    return Run(out)


def main(
    experiment: Path, changes: Changes = (), page: PageAddress = FREE_LOOPBACK_PORT, **options: Any
) -> None:
    with showing_progress() as progress:
        run = rehearse(read_changed(experiment, changes), **options, page=page, observer=progress)
    print_outcome(run)
