"""Simulate an experiment with TensorFlow Federated, in this process and with no open port.

Run it again with the same --out to resume, or to add rounds.
"""

import argparse

from pocketfed.cli.arguments import add_experiment, chosen_experiment, count
from pocketfed.cli.progress import print_outcome, showing_progress
from pocketfed.operations.simulate import simulate


def configure(parser: argparse.ArgumentParser) -> None:
    add_experiment(parser, out="RUN", out_help="the run folder")
    parser.add_argument("--central", action="store_true", help="pool all the data: plain SGD, as a baseline")
    parser.add_argument("--threads", metavar="N", type=count, help="clients at once (default: one a core)")


def run(arguments: argparse.Namespace) -> None:
    experiment = chosen_experiment(arguments)
    with showing_progress() as progress:
        result = simulate(
            experiment, arguments.out, central=arguments.central, threads=arguments.threads, observer=progress
        )
    print_outcome(result)
