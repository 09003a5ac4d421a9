"""What the three programs beside this share: the packaged model, and windows from a clean CSV log.

The log must be one client's, at the model's rate, with ISO or numeric times. `predict` takes others.
"""

import collections
import csv
import json
import math
import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

Schema = dict[str, Any]


def load(package: str) -> tuple[Schema, Callable[[Any], Any]]:
    """Returns schema.json, and a function from one example to the model's output."""
    schema = json.loads(Path(package, "schema.json").read_bytes())
    runner = Interpreter(str(Path(package, "model.tflite"))).get_signature_runner()
    return schema, lambda x: runner(x=np.array([x], np.float32))["predictions"][0]


def rows(log: str) -> Iterator[dict[str, str]]:
    with sys.stdin if log == "-" else Path(log).open(encoding="utf-8-sig", newline="") as file:
        yield from csv.DictReader(file)


def seconds(cell: str) -> float:
    try:
        number = float(cell)
    except ValueError:
        return datetime.fromisoformat(cell).replace(tzinfo=UTC).timestamp()
    return next((number / unit for unit in (1e3, 1e6, 1e9) if 6.3e8 <= number / unit < 4.2e9), number)


def windows(schema: Schema, log: str) -> Iterator[tuple[float, Any, Any]]:
    """Yields each window's time in readings, its last reading, and the model's input."""
    window, channels = schema["window"], [column for column in schema["columns"] if column["scaling"]]
    mean, scale = (np.array([column["scaling"][key] for column in channels]) for key in ("mean", "scale"))
    recent: collections.deque[Any] = collections.deque(maxlen=window["length"])
    stride, count, before = 1 if window["horizon"] else window["stride"], 0, -math.inf
    for number, row in enumerate(rows(log)):
        time = seconds(" ".join(row[name] for name in schema["time"])) if window["period"] else number
        now = time / (window["period"] or 1)
        count, before = count + 1 if 0 <= now - before <= 5.5 else 1, now  # A gap starts a new window.
        reading = np.array([float(row[column["name"]]) for column in channels])
        angle = time / 86_400 * 2 * math.pi
        clock = [math.sin(angle), math.cos(angle)] if window["time_of_day"] else []
        recent.append([*((reading - mean) / scale).clip(-schema["clip"], schema["clip"]), *clock])
        if count >= window["length"] and (count - window["length"]) % stride == 0:
            yield now, reading, np.array(recent)
