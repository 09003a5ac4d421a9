"""Time and peak memory for a device to load a CSV file, at 100,000 and 1,000,000 rows.

Usage: python benchmarks/load_csv.py [--rows N ...] [--log ROWS]

Each load runs in a fresh process, beside numpy.loadtxt, which only parses the numbers. The table has 20
columns of numbers, one of categories and a label. With --log, it is instead a 50 Hz accelerometer's log of
timestamps, three numbers and a label, to which an hour is then appended.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from pocketfed.inputs.local import LocalData
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Column, Scaling, Schema

NUMBERS = [f"sensor_{number}" for number in range(20)]
PLACES, STATES = ("attic", "cellar", "hall"), ("busy", "idle")
HOUR = 50 * 3600
INPUTS = len(NUMBERS) + len(PLACES)


def write_table(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    with path.open("w") as file:
        print(*NUMBERS, "place", "state", sep=",", file=file)
        for row in range(rows):
            numbers = ",".join(map("{:.4f}".format, random.normal(0, 10, len(NUMBERS)).tolist()))
            file.write(f"{numbers},{PLACES[row % 3]},{STATES[row % 2]}\n")


def device(path: Path) -> Callable[[], object]:
    columns = (*(Column(name, Scaling(0, 10)) for name in NUMBERS), Column("place", categories=PLACES))
    schema = Schema(kind="table", columns=columns, label="state", label_names=STATES, holdout=0.2)
    spec = ModelSpec(tensors=(), task="classification", input_shape=(INPUTS,), label_shape=(), classes=2)
    return lambda: LocalData(path).load(schema, spec)


def loadtxt(path: Path) -> Callable[[], object]:
    return lambda: np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(len(NUMBERS)))


def measure(prepare: Callable[[Path], Callable[[], object]], path: Path) -> tuple[float, float]:
    """CPU seconds, and the megabytes by which the process's peak grew."""
    load = prepare(path)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    load()
    return time.process_time() - start, (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    ) * 1024 / 1e6


def append_readings(path: Path, start: int, rows: int) -> None:
    values = np.random.default_rng(0).normal(0, 10, (HOUR, 3)).tolist()
    readings = [f",{x:.3f},{y:.3f},{z:.3f},{STATES[at // 3000 % 2]}\n" for at, (x, y, z) in enumerate(values)]
    with path.open("a") as file:
        file.write("" if start else "time,x,y,z,state\n")
        for first in range(start, start + rows, HOUR):
            steps = np.arange(first, min(first + HOUR, start + rows))
            times = (np.datetime64("2026-01-01", "ms") + 20 * steps).astype(str).tolist()
            file.write("".join(map(str.__add__, times, readings)))


def follow_log(path: Path, rows: int) -> None:
    columns = (Column("time", cycles=()), *(Column(name, Scaling(0, 10)) for name in "xyz"))
    schema = Schema(
        kind="table",
        columns=columns,
        label="state",
        label_names=STATES,
        holdout=0.2,
        time=("time",),
        block=600,
    )
    spec = ModelSpec(tensors=(), task="classification", input_shape=(3,), label_shape=(), classes=2)
    data = LocalData(path)
    for step in f"{rows:,} readings", "one more hour":
        start = time.process_time()
        data.load(schema, spec)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        print(f"{step}: {time.process_time() - start:.2f} s; the whole process peaks at {peak:.0f} MB")
        append_readings(path, rows, HOUR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--log", type=int, metavar="ROWS")
    options = parser.parse_args()
    if options.log:
        with tempfile.TemporaryDirectory() as folder:
            append_readings(path := Path(folder, "log.csv"), 0, options.log)
            follow_log(path, options.log)
        return
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_table(path := Path(folder, "table.csv"), rows)
            text, inputs = path.stat().st_size / 1e6, rows * INPUTS * 4 / 1e6
            print(f"{rows:,} rows: {text:.0f} MB of text, {inputs:.0f} MB as inputs")
            for loader in device, loadtxt:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds, megabytes = process.submit(measure, loader, path).result()
                print(f"  {loader.__name__:8} {seconds:6.2f} s {megabytes:6.0f} MB")


if __name__ == "__main__":
    main()
