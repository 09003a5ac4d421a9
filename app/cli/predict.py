"""Use a trained model on raw rows, images, arrays or text, with no network and no TensorFlow.

It prints CSV: the file, the row, the prediction and, for a class, its probability.
"""

import argparse
import csv
import itertools
import sys
from pathlib import Path

from pocketfed.cli.progress import showing_notices
from pocketfed.inputs.parsing.categories import as_cell
from pocketfed.operations.predict import Prediction, Predictor


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=Path,
        nargs="?",
        help="a run folder or a device's state folder (default: this device's last finished model)",
    )
    parser.add_argument("--data", metavar="PATH", type=Path, required=True, help="a file or a folder")
    parser.add_argument(
        "--fleet", metavar="NAME", help="without MODEL, whose model to use (default: default)"
    )


def run(arguments: argparse.Namespace) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    with showing_notices():
        predictions = Predictor(arguments.model, fleet=arguments.fleet).stream(arguments.data)
        first = list(itertools.islice(predictions, 1))  # So that a file that does not fit prints no header.
        writer.writerow(["file", "row", "prediction", "confidence"])
        writer.writerows(map(_cells, itertools.chain(first, predictions)))


def _cells(prediction: Prediction) -> tuple[str, int, str, str]:
    labels = prediction.label if isinstance(prediction.label, list) else [prediction.label]
    answer = " ".join(as_cell(label) if isinstance(label, str) else f"{label:.8g}" for label in labels)
    confidence = "" if prediction.confidence is None else f"{prediction.confidence:.4f}"
    return as_cell(str(prediction.file)), prediction.row, answer, confidence
