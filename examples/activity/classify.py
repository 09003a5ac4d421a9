"""Use a packaged model on the rows of a clean CSV file, with LiteRT and NumPy but without pocketfed.

Usage: python classify.py PACKAGE FILE.csv

Times must be in ISO 8601, as in the files that `pocketfed split` writes, or in Unix seconds.
"""

import csv
import itertools
import json
import math
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

# Each cycle's length in days, and its number of harmonics.
CYCLES = {"day": (1, 4), "week": (7, 3), "year": (365.2425, 1)}


def encode(row: dict[str, str], schema: dict[str, Any]) -> list[float]:
    markers = {each["column"]: each["values"] for each in schema.get("missing", [])}
    inputs: list[float] = []
    for column in schema["columns"]:
        if column.get("cycles") == []:  # This time only ordered the rows.
            continue
        text = row[column["name"]]
        cell = None if is_among(text, ["", "?", "NA", *markers.get(column["name"], [])]) else text
        if "cycles" in column:
            inputs += encode_time(cell, column["cycles"])
        elif column["scaling"] is None:
            inputs += encode_category(cell, column)
        else:
            inputs += encode_number(cell, column, schema["clip"])
    return inputs


def is_among(cell: str, values: list[str]) -> bool:
    whole = cell.rstrip("0").removesuffix(".") if "." in cell else cell  # -200.0 is -200.
    return any(value.casefold() in (cell.casefold(), whole) for value in values)


def encode_category(cell: str | None, column: dict[str, Any]) -> list[float]:
    inputs = [float(cell is not None and is_among(cell, [category])) for category in column["categories"]]
    return [*inputs, cell is not None and not any(inputs)] if column.get("pools") else inputs


def encode_number(cell: str | None, column: dict[str, Any], clip: float) -> list[float]:
    mean, knots = column["scaling"]["mean"], column.get("knots", [])
    value = mean if cell is None else float(cell)
    scaled = (value - mean) / column["scaling"]["scale"]
    inputs = [min(max(math.asinh(scaled) if knots else scaled, -clip), clip)]
    for low, high in itertools.pairwise(knots):
        inputs.append((min(max(value, low), high) - min(max(mean, low), high)) / (high - low or 1))
    return [*inputs, cell is None] if column.get("flags_missing") else inputs


def encode_time(cell: str | None, cycles: list[str]) -> list[float]:
    rates = [k / CYCLES[cycle][0] for cycle in cycles for k in range(1, CYCLES[cycle][1] + 1)]
    if cell is None:
        return [0.0] * 2 * len(rates)
    try:
        seconds = float(cell)
    except ValueError:
        is_clock = cell[2:3] == ":"
        seconds = datetime.fromisoformat("1970-01-01 " * is_clock + cell).replace(tzinfo=UTC).timestamp()
    return [wave(math.tau * rate * seconds / 86_400) for rate in rates for wave in (math.sin, math.cos)]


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
