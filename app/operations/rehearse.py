"""`pocketfed.rehearse`."""

from pathlib import Path

from pocketfed.broker.transport.address import resolve_access
from pocketfed.core.experiment import Experiment
from pocketfed.extras import require
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import Run
from pocketfed.local.rehearsal import run_rehearsal
from pocketfed.workstation import prepare


def rehearse(
    experiment: str | Path | Experiment,
    out: str | Path,
    *,
    broker: str | None = None,
    processes: int | None = None,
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
    setup = prepare(experiment, observer)
    from pocketfed.tff_pipeline.export import make_plan

    run_rehearsal(
        make_plan(setup), setup.federation, Path(out), access, observer, processes=processes, page=page
    )
    return Run(out)
