"""A month of a fleet's life in a few minutes, on Mosquitto, through the command line.

Twenty devices log readings, and keep four days of them. A third of the devices are replaced, one starts to
log a stuck label, the data shifts halfway, the plan is changed once, and everything is killed now and then.
Each release is scored, beside the one that it replaced, on a fresh sample of that day's data.

Usage: python -m benchmarks.fleet.month [--day SECONDS]
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import pocketfed
from tests.support.brokers import Mosquitto
from tests.support.fleets import Commands, run_command

DEVICES, DAYS, DAYS_KEPT, ROWS_A_DAY = 20, 30, 4, 60
FAULT_DAY, SHIFT_DAY, NEW_PLAN_DAY = 8, 15, 22
COLUMNS = ("a", "b", "c", "d", "state")
RANDOM = np.random.default_rng(0)


def readings(count, day, *, stuck=False):
    """Three states, by the direction of (a, b). The shift turns the boundaries by 50 degrees."""
    x = RANDOM.normal(size=(count, 4)).round(3)
    angle = np.degrees(np.arctan2(x[:, 1], x[:, 0])) + 50 * (day >= SHIFT_DAY) + RANDOM.normal(0, 5, count)
    states = np.array(["idle", "busy", "hot"])[(angle // 120 % 3 * (not stuck)).astype(int)]
    return [
        dict(zip(COLUMNS, (*row, state), strict=True))
        for row, state in zip(x.tolist(), states.tolist(), strict=True)
    ]


def append(path, rows):
    lines = ([] if path.exists() else [COLUMNS]) + [row.values() for row in rows]
    with path.open("a") as file:
        file.writelines(",".join(map(str, line)) + "\n" for line in lines)


def accuracy(predictor, rows):
    return np.mean([answer.label == row["state"] for answer, row in zip(predictor(rows), rows, strict=True)])


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


class Month:
    def __init__(self, folder, broker, commands):
        self.folder, self.broker, self.commands = folder, broker, commands
        self.day, self.devices, self.in_use, self.changes = 0, {}, None, []

    def export(self, name, *changes):
        fleet = "fleet.min_devices=20", "fleet.heartbeat=1", "training.fraction=0.5", "training.rounds=30"
        settings = [f"--set={change}" for change in (*fleet, *changes)]
        run_command("export", self.folder / "project", "--out", self.folder / f"plan-{name}", *settings)

    def serve(self, name):
        self.name, self.run = name, self.folder / f"run-{name}"
        options = "--broker", self.broker.url, "--forever", "--every", "1s", "--no-page"
        self.coordinator = self.commands.start(
            "serve", self.folder / f"plan-{name}", "--out", self.run, *options
        )

    def start(self, device):
        (logs := self.folder / device).mkdir(exist_ok=True)
        self.devices[device] = self.commands.device(device, logs, "--broker", self.broker.url, "--forever")

    def log(self, share):
        for device in self.devices:
            rows = readings(
                int(ROWS_A_DAY * share), self.day, stuck=device == "d19" and self.day >= FAULT_DAY
            )
            append(self.folder / device / "today.csv", rows)

    def rotate(self):
        for device in self.devices:
            (self.folder / device / "today.csv").rename(self.folder / device / f"day-{self.day}.csv")
            (self.folder / device / f"day-{self.day - DAYS_KEPT}.csv").unlink(missing_ok=True)

    def kill(self, what):
        for device in random.sample(sorted(self.devices), {"all": DEVICES, "devices": 5}.get(what, 0)):
            self.devices[device].kill()
            self.start(device)
        if what in ("all", "broker"):
            self.broker.kill()
            self.broker.start()
        if what in ("all", "coordinator"):
            self.coordinator.kill()
            self.coordinator.wait()
            self.serve(self.name)

    def on_release(self, _):
        predictor, fresh = pocketfed.Predictor(self.folder / "watcher"), readings(3000, self.day)
        if self.in_use is not None:
            self.changes.append(accuracy(predictor, fresh) - accuracy(self.in_use, fresh))
        self.in_use = predictor

    def live(self, seconds_a_day):
        kills = dict(zip(range(3, DAYS, 4), ["devices", "coordinator", "broker", "all"] * 2, strict=False))
        print("day  accuracy  rounds  coordinator MB  device MB  run MB  device state MB")
        for self.day in range(1, DAYS + 1):
            if self.day % 4 == 1 and self.day > 1:
                self.devices.pop(f"d{self.day // 4 - 1}").kill()
                self.start(f"new{self.day}")
            if self.day in kills:
                self.kill(kills[self.day])
            if self.day == NEW_PLAN_DAY:
                self.coordinator.terminate()
                self.coordinator.wait()
                self.export("second", f"model.start_from='{self.run}'", "training.batch_size=32")
                self.serve("second")
            for _ in range(2):
                self.log(0.5)
                time.sleep(seconds_a_day / 2)
            self.rotate()
            yield self.report()

    def report(self):
        ended = [each.log() for each in (self.coordinator, *self.devices.values()) if each.poll() is not None]
        assert not ended, ended[0]
        in_use = pocketfed.Predictor(self.folder / "watcher") if self.in_use else None
        score = accuracy(in_use, readings(3000, self.day)) if in_use else 0.0
        memory = [
            psutil.Process(each.pid).memory_info().rss / 1e6
            for each in (self.coordinator, self.devices["d10"])
        ]
        rounds = len(pocketfed.Run(self.run).metrics()) if (self.run / "metrics.jsonl").exists() else 0
        disk = megabytes(self.run), megabytes(self.folder / "state-d10")
        sizes = f"{memory[0]:14.0f}  {memory[1]:9.0f}  {disk[0]:6.2f}  {disk[1]:15.2f}"
        print(f"{self.day:3}  {score:8.1%}  {rounds:6}  {sizes}", flush=True)
        return score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--day", type=float, default=8.0, help="seconds")
    seconds = parser.parse_args().day
    random.seed(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        append(folder / "sample.csv", readings(3000, 0))
        run_command("init", folder / "project", "--data", folder / "sample.csv", "--label", "state")
        with Mosquitto.open_to_all(folder) as broker, Commands(folder) as commands:
            month = Month(folder, broker, commands)
            month.export("first")
            month.serve("first")
            for number in range(DEVICES):
                month.start(f"d{number}")
            watcher = {"id": "watcher", "state": folder / "watcher", "on_release": month.on_release}
            with pocketfed.BackgroundDevice(broker=broker.url, **watcher):
                scores = list(month.live(seconds))
    before, lowest = max(scores[: SHIFT_DAY - 1]), min(scores[SHIFT_DAY - 1 :])
    print(f"accuracy: {before:.1%} before the shift, {lowest:.1%} after it, {scores[-1]:.1%} at the end")
    print(
        f"{len(month.changes)} releases; the worst changed accuracy by {100 * min(month.changes):+.1f} points"
    )
    assert scores[-1] > before - 0.03
    assert min(month.changes) > -0.03


if __name__ == "__main__":
    main()
