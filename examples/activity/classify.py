"""Use a packaged model on the rows of a clean CSV file, with LiteRT and NumPy but without pocketfed.

Usage: python classify.py PACKAGE FILE.csv
"""

import csv
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def encode(row: dict[str, str], schema: dict[str, Any]) -> list[float]:
    inputs: list[float] = []
    for column in schema["columns"]:
        cell, scaling = row[column["name"]], column["scaling"]
        if scaling is None:
            inputs += [cell.casefold() == category.casefold() for category in column["categories"]]
        elif cell in ("", "?", "NA"):
            inputs.append(0)
        else:
            scaled = (float(cell) - scaling["mean"]) / scaling["scale"]
            inputs.append(max(-schema["clip"], min(scaled, schema["clip"])))
    return inputs


def main(package: str, table: str) -> None:
    schema = json.loads(Path(package, "schema.json").read_bytes())
    model = Interpreter(str(Path(package, "model.tflite"))).get_signature_runner()
    with Path(table).open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            outputs = model(x=np.array([encode(row, schema)], np.float32))["predictions"].ravel()
            if schema["task"] == "regression":
                scalings = itertools.cycle(schema.get("targets") or [schema["target"]])
                pairs = zip(outputs.tolist(), scalings, strict=False)
                print(*(output * scaling["scale"] + scaling["mean"] for output, scaling in pairs))
            else:
                number = int(outputs[0] > 0.5) if schema["task"] == "binary" else outputs.argmax()
                print(schema["label_names"][number])


if __name__ == "__main__":
    main(*sys.argv[1:])
