"""`pocketfed.sweep`."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pocketfed.core.experiment import Experiment, as_experiment
from pocketfed.extras import require
from pocketfed.operations.simulate import simulate
from pocketfed.sweeps.folder import claim
from pocketfed.sweeps.grid import cells_of
from pocketfed.sweeps.results import CellResult, read_cell
from pocketfed.sweeps.scheduler import SweepObserver, race
from pocketfed.sweeps.segments import ThisProcess, Workers
from pocketfed.sweeps.summary import write_results


def sweep(
    experiment: str | Path | Experiment,
    grid: Mapping[str, Iterable[object]],
    out: str | Path,
    *,
    cluster: str | None = None,
    threads: int | None = None,
    observer: SweepObserver | None = None,
) -> list[CellResult]:
    """Simulate every combination in `grid`, such as `{"training.epochs": [1, 5]}`, or resume doing so.

    There is one result for each combination of the settings other than learning rates. `cluster` is the
    address of a Dask scheduler. `threads` clients of a run train at once: by default one on each core, or
    on a cluster one in all.
    """
    results = [read_cell(cell) for cell in cells_of(as_experiment(experiment), grid, Path(out))]
    results = finish(results, Path(out), cluster=cluster, threads=threads, observer=observer)
    write_results(results, Path(out))
    return results


def finish(
    results: Sequence[CellResult],
    out: Path,
    *,
    cluster: str | None,
    threads: int | None,
    observer: SweepObserver | None,
) -> list[CellResult]:
    observer = observer or SweepObserver()
    require("workstation" if cluster is None else "cluster")
    with contextlib.ExitStack() as stack:
        workers: Workers
        if cluster is None:
            workers = ThisProcess(simulate, observer, threads=threads)
        else:
            from pocketfed.sweeps.cluster import connected

            workers = stack.enter_context(connected(cluster, simulate, threads=threads or 1))
        claim(out)
        return race(results, workers, observer)
