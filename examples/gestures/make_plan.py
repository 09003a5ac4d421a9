"""Exports the plan of the phone demo again. Its sample is made up, and its weights are untrained."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

import pocketfed
from pocketfed.commands.demo import GESTURES

SWINGS = {"still": (0.0, 0.0), "shake": (6.0, 4.0), "tilt": (4.0, 0.7)}  # In m/s², and times a second.


def sample() -> str:
    random, lines = np.random.default_rng(0), ["time,accel_x,accel_y,accel_z,gesture"]
    for at, (gesture, (size, rate)) in enumerate(SWINGS.items()):
        times = 1.7e9 + 30 * at + np.arange(500) / 25
        swings = size * np.sin(2 * np.pi * rate * times[:, None] + np.arange(3))
        readings = np.array([0, 4, 8]) + swings + random.normal(0, 0.1, swings.shape)
        lines += [
            f"{t:.2f},{x:.2f},{y:.2f},{z:.2f},{gesture}" for t, (x, y, z) in zip(times, readings, strict=True)
        ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(Path(__file__).parent, Path(scratch) / "gestures"))
        (folder / "sample.csv").write_text(sample())
        pocketfed.export(folder, folder / "plan")
        shutil.copytree(folder / "plan", GESTURES, dirs_exist_ok=True)
