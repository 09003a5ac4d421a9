"""Reproduce a table of McMahan et al. (2017), and print our rounds to its target beside the paper's.

  pocketfed paper 2nn --out runs/paper --only E=1,B=10 --only B=full,E=1,iid

It estimates the time first. Run it again with the same --out to resume; all tables can share one folder.
"""

import argparse
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pocketfed.cli.options import Argument, Changes, Option, parse_changes
from pocketfed.commands.sweep import ClusterAddress, RunThreads, print_results, run_cells, showing_sweep
from pocketfed.core.errors import PocketfedError
from pocketfed.paper_tables.comparison import Comparison, comparison_table, estimate
from pocketfed.paper_tables.presets import TABLES, cell_for, chosen_entries, rates_for
from pocketfed.sweeps.results import read_cell
from pocketfed.sweeps.scheduler import SweepObserver

log = logging.getLogger(__name__)

_MOST_RATES = 25


def _parse_rates(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be numbers with commas between, not {text!r:.40}") from None


def paper(
    table: Annotated[str, Argument("TABLE", ", ".join(TABLES))],
    out: Annotated[str | Path, Option("DIR", "the folder for the runs")],
    *,
    only: Annotated[
        Sequence[str],
        Option("CELLS", "conditions on C, E, B and iid or non-iid, as in E=5,B=10,iid (may be repeated)"),
    ] = (),
    rates: Annotated[
        int | Sequence[float],
        Option("A,B,...", "the learning rates to try", type=_parse_rates),
        Option("--grid N", "or N around each preset (default: 3; the paper: 11)"),
    ] = 3,
    data: Annotated[str | Path | None, Option("DIR", "the dataset's files (default: download them)")] = None,
    changes: Mapping[str, object] | None = None,
    action: Annotated[
        Literal["run", "estimate", "show"],
        Option("--estimate", "only estimate the time", const="estimate"),
        Option("--show", "only print the results so far", const="show"),
    ] = "run",
    cluster: ClusterAddress = None,
    threads: RunThreads = None,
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
        results = run_cells(results, Path(out), cluster, threads, observer)
    return list(map(Comparison, entries, results))


def main(changes: Changes = (), **options: Any) -> None:
    with showing_sweep() as progress:
        comparisons = paper(**options, changes=parse_changes(changes), observer=progress)
    print_results(comparison_table(comparisons), [each.result for each in comparisons])
