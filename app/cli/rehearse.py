"""Run an experiment as a real fleet on this machine: every client is a device that talks MQTT.

Run it again with the same --out to resume, or to add rounds.
"""

import argparse

from pocketfed.cli.arguments import add_experiment, add_page, chosen_experiment, count
from pocketfed.cli.progress import print_outcome, showing_progress
from pocketfed.operations.rehearse import rehearse


def configure(parser: argparse.ArgumentParser) -> None:
    add_experiment(parser, out="RUN", out_help="the run folder")
    parser.add_argument(
        "--broker", metavar="URL", help="a broker to use (default: an embedded one on loopback)"
    )
    parser.add_argument("--processes", metavar="N", type=count, help="for the devices (default: one a core)")
    add_page(parser)


def run(arguments: argparse.Namespace) -> None:
    experiment = chosen_experiment(arguments)
    with showing_progress() as progress:
        result = rehearse(
            experiment,
            arguments.out,
            broker=arguments.broker,
            processes=arguments.processes,
            page=arguments.page,
            observer=progress,
        )
    print_outcome(result)
