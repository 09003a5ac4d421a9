"""`pocketfed.paper`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from pocketfed.core.errors import PocketfedError
from pocketfed.operations.sweep import finish
from pocketfed.paper_tables.comparison import Comparison
from pocketfed.paper_tables.estimate import estimate
from pocketfed.paper_tables.experiments import cell_for, chosen_entries, rates_for
from pocketfed.sweeps.results import read_cell
from pocketfed.sweeps.scheduler import SweepObserver

log = logging.getLogger(__name__)

_MOST_RATES = 25


def paper(
    table: str,
    out: str | Path,
    *,
    only: Sequence[str] = (),
    rates: int | Sequence[float] = 3,
    data: str | Path | None = None,
    changes: Mapping[str, object] | None = None,
    action: Literal["run", "estimate", "show"] = "run",
    cluster: str | None = None,
    threads: int | None = None,
    observer: SweepObserver | None = None,
) -> list[Comparison]:
    """Run a table of the FedAvg paper, or resume it, after logging an estimate of the time.

    `only` picks cells, as in `["E=1,B=10,iid"]`. `rates` are the learning rates, or how many to try around
    each cell's preset. `data` is a folder with the dataset's files, and `changes` replaces settings in every
    cell. The actions "estimate" and "show" run nothing, and return what is in `out`. Tables can share `out`.
    """
    if isinstance(rates, int) and not 1 <= rates <= _MOST_RATES:
        raise PocketfedError(f"the number of rates must be between 1 and {_MOST_RATES}, not {rates}")
    if action not in ("run", "estimate", "show"):
        raise PocketfedError(f"action must be 'run', 'estimate' or 'show', not {action!r:.40}")
    entries = chosen_entries(table, [only] if isinstance(only, str) else only)
    changes = {"data.dir": None if data is None else str(data), **(changes or {})}
    results = [
        read_cell(
            cell_for(entry, rates_for(entry, rates) if isinstance(rates, int) else rates, changes, Path(out))
        )
        for entry in entries
    ]
    # A cluster's speed cannot be told from this machine's, which may not even have TensorFlow.
    if action == "estimate" or (action == "run" and cluster is None):
        log.info("%s", estimate(list(map(Comparison, entries, results)), threads=threads))
    if action == "run":
        results = finish(results, Path(out), cluster=cluster, threads=threads, observer=observer)
    return list(map(Comparison, entries, results))
