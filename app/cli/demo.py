"""Train ten devices on a sample of MNIST through an embedded MQTT broker. It needs no network.

Where TensorFlow Federated is installed, the same experiment is also simulated, for comparison.
"""

import argparse
import tempfile
from pathlib import Path

from pocketfed.cli.progress import print_table, showing_progress, size
from pocketfed.federated.round_metrics import RoundMetrics
from pocketfed.operations.demo import QUICKSTART, demo


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", type=Path, help="keep the runs here (default: discard them)")


def run(arguments: argparse.Namespace) -> None:
    print(
        "Ten devices, 400 MNIST images each (LeCun, Cortes and Burges). Only weights leave a device.",
        flush=True,
    )
    with tempfile.TemporaryDirectory(prefix="pocketfed-") as scratch:
        with showing_progress(logs_rounds=False) as progress:
            runs = demo(arguments.out or scratch, observer=progress)
        columns = {"fleet": runs.fleet.metrics()}
        if runs.simulation is not None:
            columns["simulated"] = runs.simulation.metrics()
    heading = ["round", *(cell for name in columns for cell in (f"{name} accuracy", "up", "down"))]
    rounds = zip(*columns.values(), strict=True)
    print_table(
        [heading, *([str(row[0].round), *(cell for m in row for cell in _cells(m))] for row in rounds)]
    )
    print(f"The fleet ended at {columns['fleet'][-1].test_accuracy:.1%} test accuracy.")
    print(
        f"The experiment is {QUICKSTART / 'experiment.toml'}; `pocketfed init` starts one for your own data."
    )


def _cells(metrics: RoundMetrics) -> tuple[str, str, str]:
    return f"{metrics.test_accuracy:.1%}", size(metrics.bytes_up or 0), size(metrics.bytes_down or 0)
