"""Write each client's share of an experiment's data as DIR/clients/<id>, and the test set beside them."""

import argparse

from pocketfed.cli.arguments import add_experiment, chosen_experiment
from pocketfed.operations.split import split


def configure(parser: argparse.ArgumentParser) -> None:
    add_experiment(parser, out="DIR", out_help="a new folder for the files")


def run(arguments: argparse.Namespace) -> None:
    written = split(chosen_experiment(arguments), arguments.out)
    test = "" if written.test is None else f", and the test set in {written.test}"
    print(f"{len(written.clients):,} clients in {arguments.out / 'clients'}{test}")
