"""Look at a sample of your data, say what it holds, and write DIR/experiment.toml and DIR/model.py for it.

The sample is a CSV or TSV table, an .npz file, a text, or a folder: of such files, or of images per class.
"""

import argparse
import shlex
from pathlib import Path

from pocketfed.cli.progress import showing_notices
from pocketfed.operations.init import init


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="where to write the two files")
    parser.add_argument("--data", metavar="PATH", type=Path, required=True, help="a file or a folder")
    parser.add_argument("--label", metavar="COLUMN", help="the column of a table to predict")
    parser.add_argument("--client", metavar="COLUMN", help="the column that says whose row it is")
    parser.add_argument("--per-client", action="store_true", help="each entry of the folder is one client's")
    parser.add_argument("--test-data", metavar="PATH", type=Path, help="score on this, and hold no rows back")
    parser.add_argument(
        "--drop", metavar="COLUMN", action="append", default=[], help="a column to ignore (may be repeated)"
    )
    parser.add_argument("--task", choices=("classification", "regression"), help="in place of the guess")
    parser.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="what marks decimals: . or ,")


def run(arguments: argparse.Namespace) -> None:
    with showing_notices():
        starter = init(
            arguments.folder,
            data=arguments.data,
            label=arguments.label,
            client=arguments.client,
            per_client=arguments.per_client,
            test_data=arguments.test_data,
            drop=arguments.drop,
            task=arguments.task,
            decimal=arguments.decimal,
        )
    print(*starter.findings, sep="\n")
    print(f"Wrote {starter.experiment} and {starter.model}. Next:")
    command = [
        "pocketfed",
        "simulate",
        str(starter.experiment),
        "--out",
        str(arguments.folder / "simulation"),
    ]
    print(f"  {shlex.join(command)}")
