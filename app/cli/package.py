"""Write a run's trained model for apps: model.tflite, model.keras, schema.json and labels.txt.

A program with only LiteRT and these files gives the same answers as `pocketfed predict`.
"""

import argparse
from pathlib import Path

from pocketfed.cli.progress import showing_notices, size
from pocketfed.operations.package import package


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="the run folder")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="a new folder for the files")
    parser.add_argument("--quantize", action="store_true", help="store large tensors as 8-bit integers")


def run(arguments: argparse.Namespace) -> None:
    with showing_notices():
        files = package(arguments.run, arguments.out, quantize=arguments.quantize)
    for path in files:
        print(f"{path}  {size(path.stat().st_size)}")
