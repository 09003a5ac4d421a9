"""Coordinate a fleet: send out a plan's model, and average the devices' updates round by round.

Run it again with the same --out to resume after any interruption, or with more --rounds to go on.
"""

import argparse
from pathlib import Path

from pocketfed.cli.arguments import add_access, add_page, count
from pocketfed.cli.progress import print_outcome, showing_progress
from pocketfed.operations.serve import serve


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", type=Path, help="a folder from `pocketfed export`")
    parser.add_argument("--out", metavar="RUN", type=Path, required=True, help="the run folder")
    add_access(parser)
    parser.add_argument(
        "--test-data", metavar="PATH", type=Path, help="examples to score each round's model on"
    )
    parser.add_argument("--rounds", metavar="N", type=count, help="in place of the plan's number of rounds")
    parser.add_argument("--min-devices", metavar="N", type=count, help="start once so many have joined")
    add_page(parser)


def run(arguments: argparse.Namespace) -> None:
    with showing_progress() as progress:
        result = serve(
            arguments.plan,
            arguments.out,
            broker=arguments.broker,
            join=arguments.join,
            fleet=arguments.fleet,
            test_data=arguments.test_data,
            rounds=arguments.rounds,
            min_devices=arguments.min_devices,
            page=arguments.page,
            observer=progress,
        )
    print_outcome(result)
