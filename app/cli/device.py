"""Join a fleet and train on this device's own data. Only updates, example counts and scores leave it.

The device waits for a coordinator for as long as it takes, and ends once it has the final model.
"""

import argparse
from pathlib import Path

from pocketfed.cli.arguments import add_access, count
from pocketfed.cli.progress import showing_notices
from pocketfed.edge_client.runner import command_hook
from pocketfed.operations.device import device


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", metavar="PATH", type=Path, required=True, help="a file or a folder of examples"
    )
    parser.add_argument("--id", metavar="ID", help="this device's name in the fleet")
    add_access(parser)
    parser.add_argument("--state", metavar="DIR", type=Path, help="where to keep the plan and the last model")
    parser.add_argument("--threads", metavar="N", type=count, default=1, help="for training (default: 1)")
    parser.add_argument("--when", metavar="COMMAND", help="train only while this shell command exits with 0")
    parser.add_argument(
        "--secure-cohort", metavar="N", type=count, help="send updates only in secure sums of N or more"
    )


def run(arguments: argparse.Namespace) -> None:
    with showing_notices():
        folder = device(
            arguments.data,
            broker=arguments.broker,
            id=arguments.id,
            join=arguments.join,
            fleet=arguments.fleet,
            state=arguments.state,
            threads=arguments.threads,
            secure_cohort=arguments.secure_cohort,
            when=None if arguments.when is None else command_hook(arguments.when),
        )
    print(f"the run is finished; its model is in {folder}")
