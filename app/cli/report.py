"""Draw runs together on one self-contained HTML page, with a PNG of each figure beside it."""

import argparse
from pathlib import Path

from pocketfed.operations.report import report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="a run folder, or a folder of them")
    parser.add_argument(
        "--out", metavar="DIR", type=Path, default="report", help="the folder to write to (default: report)"
    )
    parser.add_argument("--name", action="append", help="what to call a run (give one for each, in order)")
    parser.add_argument("--title", help="the page's heading")
    parser.add_argument(
        "--accuracy-from", metavar="SHARE", type=float, help="start the accuracy axis here, as in 0.9"
    )
    parser.add_argument("--no-images", action="store_true", help="write only the page")


def run(arguments: argparse.Namespace) -> None:
    written = report(
        arguments.runs,
        arguments.out,
        names=arguments.name,
        title=arguments.title,
        accuracy_from=arguments.accuracy_from,
        images=not arguments.no_images,
    )
    count = len(written.images)
    print(f"{written.page}" + (f", with {count} PNG{'s' * (count != 1)} beside it" if count else ""))
