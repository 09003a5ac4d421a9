"""Simulate every combination of some settings, and count the rounds that each needs to reach its target.

  pocketfed sweep EXPERIMENT --out DIR --vary training.epochs=1,5 --vary training.learning_rate=0.03,0.1,0.3

Runs that differ only in learning rate are compared as in the FedAvg paper, and stop once one of them reaches
training.target_accuracy. Run it again with the same --out to resume, or to add values or rounds.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from tqdm import tqdm

from pocketfed.cli.options import Changes, ExperimentSource, Option, read_changed, setting_value
from pocketfed.cli.progress import print_table, quality, say, showing_notices
from pocketfed.commands.simulate import simulate
from pocketfed.core.errors import PocketfedError
from pocketfed.core.experiment import as_experiment
from pocketfed.extras import require
from pocketfed.federated.round_metrics import RoundMetrics
from pocketfed.sweeps.grid import SEED, Trial, cells_of, claim_folder
from pocketfed.sweeps.results import CellResult, read_cell
from pocketfed.sweeps.scheduler import SweepObserver, ThisProcess, Workers, run_to_end
from pocketfed.sweeps.summary import RESULTS, table, winner, write_results

ClusterAddress = Annotated[str | None, Option("ADDRESS", "a Dask scheduler, such as tls://HOST:8786")]
RunThreads = Annotated[
    int | None, Option("N", "clients at once in a run (default: one a core; 1 on a cluster)")
]


def sweep(
    experiment: ExperimentSource,
    grid: Mapping[str, Iterable[object]],
    out: Annotated[str | Path, Option("DIR", "the folder for the runs")],
    *,
    cluster: ClusterAddress = None,
    threads: RunThreads = None,
    observer: SweepObserver | None = None,
) -> list[CellResult]:
    """Simulate every combination in `grid`, such as `{"training.epochs": [1, 5]}`, or resume doing so.

    There is one result for each combination of the settings other than learning rates. `cluster` is the
    address of a Dask scheduler. `threads` clients of a run train at once: by default one on each core, or
    on a cluster one in all.
    """
    results = [read_cell(cell) for cell in cells_of(as_experiment(experiment), grid, Path(out))]
    results = run_cells(results, Path(out), cluster, threads, observer)
    write_results(results, Path(out))
    return results


def run_cells(
    results: Sequence[CellResult],
    out: Path,
    cluster: str | None,
    threads: int | None,
    observer: SweepObserver | None,
) -> list[CellResult]:
    """Runs what is left of each cell, in this process or on the cluster."""
    observer = observer or SweepObserver()
    require("workstation" if cluster is None else "cluster")
    with contextlib.ExitStack() as stack:
        workers: Workers
        if cluster is None:
            workers = ThisProcess(simulate, observer, threads=threads)
        else:
            from pocketfed.sweeps.cluster import connected

            workers = stack.enter_context(connected(cluster, simulate, threads=threads or 1))
        claim_folder(out)
        return run_to_end(results, workers, observer)


def main(
    experiment: Path,
    out: Path,
    changes: Changes = (),
    vary: Annotated[
        Sequence[str],
        Option(
            "KEY=A,B,...", "a setting and its values, as in training.batch_size=10,full (may be repeated)"
        ),
    ] = (),
    seeds: Annotated[int | None, Option("N", "repeat with N seeds, from the experiment's")] = None,
    **options: Any,
) -> None:
    axes = [_axis(text) for text in vary]
    chosen = read_changed(experiment, changes, varied=[key for key, _ in axes])
    if seeds is not None:
        first = chosen.settings.training.seed
        axes.append((SEED, range(first, first + seeds)))
    keys = [key for key, _ in axes]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise PocketfedError(f"{twice[0]!r:.60} is varied twice; give all its values at once")
    with showing_sweep() as progress:
        results = sweep(chosen, dict(axes), out, **options, observer=progress)
    print_results(table(results), results)
    if best := winner(results):
        print(best)
    print(f"Every run is in {out / RESULTS}")


def print_results(rows: list[list[str]], results: Sequence[CellResult]) -> None:
    print_table(rows)
    if any(result.best.rounds and result.best_rate_is_at_edge for result in results):
        print("* the lowest or highest rate tried, so one beyond it may do better")


class _Progress(SweepObserver):
    def __init__(self) -> None:
        self._bar = tqdm(bar_format="{desc} [{elapsed}]", disable=None, leave=False, dynamic_ncols=True)

    def close(self) -> None:
        self._bar.close()

    def stint_started(self, trial: Trial, rounds_done: int, until: int) -> None:
        say(f"{trial.path}: from round {rounds_done + 1:,}, to {until:,} at most")

    def round_done(self, metrics: RoundMetrics) -> None:
        self._bar.set_description_str(f"round {metrics.round:,}: {quality(metrics)}")

    def cell_done(self, result: CellResult) -> None:
        for trial_result in result.trial_results:
            if trial_result.diverged is not None:
                say(f"{trial_result.trial.path}: abandoned, since {trial_result.diverged}")
        if result.best.rounds:
            say(f"{result.best.trial.path}: best in its cell, ending at {quality(result.best.metrics[-1])}")


@contextlib.contextmanager
def showing_sweep() -> Iterator[SweepObserver]:
    with showing_notices(), contextlib.closing(_Progress()) as progress:
        yield progress


def _axis(text: str) -> tuple[str, Sequence[object]]:
    key, equals, values = text.partition("=")
    if not equals or not values.strip():
        raise PocketfedError(f"--vary takes KEY=A,B,..., not {text!r:.60}")
    # As a TOML list, values may hold commas: data.drop=["a","b"],[]
    listed = setting_value(f"[{values}]")
    return key.strip(), listed if isinstance(listed, list) else list(map(setting_value, values.split(",")))
