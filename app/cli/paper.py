"""Reproduce a table of McMahan et al. (2017), and print our rounds to its target beside the paper's.

  pocketfed paper 2nn --out runs/paper --only E=1,B=10 --only B=full,E=1,iid

It estimates the time first. Run it again with the same --out to resume; all tables can share one folder.
"""

import argparse
from pathlib import Path

from pocketfed.cli.arguments import add_changes, chosen_changes, count
from pocketfed.cli.sweep import add_workers, print_results, showing_sweep
from pocketfed.operations.paper import paper
from pocketfed.paper_tables.comparison import table
from pocketfed.paper_tables.presets import TABLES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the folder for the runs")
    parser.add_argument(
        "--only",
        metavar="CELLS",
        action="append",
        default=[],
        help="conditions on C, E, B and iid or non-iid, as in E=5,B=10,iid (may be repeated)",
    )
    rates = parser.add_mutually_exclusive_group()
    rates.add_argument("--rates", metavar="A,B,...", type=_rates, help="the learning rates to try")
    rates.add_argument(
        "--grid",
        metavar="N",
        type=count,
        default=3,
        help="or N around each preset (default: 3; the paper: 11)",
    )
    parser.add_argument(
        "--data", metavar="DIR", type=Path, help="the dataset's files (default: download them)"
    )
    add_changes(parser)
    actions = parser.add_mutually_exclusive_group()
    for action, summary in ("estimate", "only estimate the time"), ("show", "only print the results so far"):
        actions.add_argument(f"--{action}", dest="action", action="store_const", const=action, help=summary)
    add_workers(parser)


def run(arguments: argparse.Namespace) -> None:
    with showing_sweep() as progress:
        comparisons = paper(
            arguments.table,
            arguments.out,
            only=arguments.only,
            rates=arguments.rates or arguments.grid,
            data=arguments.data,
            changes=chosen_changes(arguments),
            action=arguments.action or "run",
            cluster=arguments.cluster,
            threads=arguments.threads,
            observer=progress,
        )
    print_results(table(comparisons), [each.result for each in comparisons])


def _rates(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be numbers with commas between, not {text!r:.40}") from None
