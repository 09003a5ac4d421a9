"""Simulate every combination of some settings, and count the rounds that each needs to reach its target.

  pocketfed sweep EXPERIMENT --out DIR --vary training.epochs=1,5 --vary training.learning_rate=0.03,0.1,0.3

Runs that differ only in learning rate are compared as in the FedAvg paper, and stop once one of them reaches
training.target_accuracy. Run it again with the same --out to resume, or to add values or rounds.
"""

import argparse
import contextlib
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from pocketfed.cli.arguments import add_experiment, chosen_experiment, count, setting_value
from pocketfed.cli.progress import print_table, quality, say, showing_notices
from pocketfed.core.errors import PocketfedError
from pocketfed.federated.round_metrics import RoundMetrics
from pocketfed.operations.sweep import sweep
from pocketfed.sweeps.grid import SEED, Trial
from pocketfed.sweeps.results import CellResult
from pocketfed.sweeps.scheduler import SweepObserver
from pocketfed.sweeps.summary import RESULTS, table


def configure(parser: argparse.ArgumentParser) -> None:
    add_experiment(parser, out="DIR", out_help="the folder for the runs")
    parser.add_argument(
        "--vary",
        metavar="KEY=A,B,...",
        action="append",
        default=[],
        help="a setting and its values, as in training.batch_size=10,full (may be repeated)",
    )
    parser.add_argument("--seeds", metavar="N", type=count, help="repeat with N seeds, from the experiment's")
    add_workers(parser)


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cluster", metavar="ADDRESS", help="a Dask scheduler, such as tls://HOST:8786")
    parser.add_argument(
        "--threads",
        metavar="N",
        type=count,
        help="clients at once in a run (default: one a core; 1 on a cluster)",
    )


def run(arguments: argparse.Namespace) -> None:
    experiment = chosen_experiment(arguments)
    axes = [_axis(text) for text in arguments.vary]
    if arguments.seeds is not None:
        first = experiment.settings.training.seed
        axes.append((SEED, range(first, first + arguments.seeds)))
    keys = [key for key, _ in axes]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise PocketfedError(f"{twice[0]!r:.60} is varied twice; give all its values at once")
    with showing_sweep() as progress:
        results = sweep(
            experiment,
            dict(axes),
            arguments.out,
            cluster=arguments.cluster,
            threads=arguments.threads,
            observer=progress,
        )
    print_results(table(results), results)
    print(f"Every run is in {arguments.out / RESULTS}")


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
        for standing in result.standings:
            if standing.diverged is not None:
                say(f"{standing.trial.path}: abandoned, since {standing.diverged}")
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
