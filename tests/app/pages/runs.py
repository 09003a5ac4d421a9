"""Run folders with chosen settings and metrics, made without training."""

import dataclasses
import json
import math
from pathlib import Path

import pocketfed
from pocketfed.broker.coordinator.status import DeviceStatus, FleetStatus
from pocketfed.core.files import to_json
from pocketfed.core.records import plain, with_values
from pocketfed.federated.round_metrics import RoundMetrics, Spread
from pocketfed.federated.runs.folder import METRICS, PLAN, RECORD, RunRecord
from pocketfed.runtime.plan import read_manifest

QUICKSTART = Path(pocketfed.__file__).parent / "quickstart"
HOSTILE = "<img src=x onerror=alert(1)>\"'&amp;$\\bad{$"
PRIVATE = dict.fromkeys(["clients", "train_loss", "drift", "spread", "bytes_up", "bytes_down", "seconds"])
PRIVATE["epsilon"] = 2.5


def metrics_line(number, **changes):
    accuracy = 0.95 - 0.5 / math.sqrt(number)
    metrics = RoundMetrics(
        round=number,
        clients=10,
        train_loss=1 / number,
        test_loss=2 / math.sqrt(number),
        test_accuracy=accuracy,
        bytes_up=1_000_000,
        bytes_down=2_000_000,
        seconds=0.5,
        drift=1 + 1 / number,
        spread=Spread.of((accuracy - 0.1, accuracy, accuracy + 0.04)),
    )
    return json.dumps(plain(metrics) | changes).encode() + b"\n"


def make_run(path, rounds=5, *, settings=None, mix=None, labels=None, **changes):
    """`changes` replace those figures in every round."""
    manifest = read_manifest(QUICKSTART / "plan")
    manifest = dataclasses.replace(
        manifest,
        settings=with_values(manifest.settings, settings or {}),
        schema=dataclasses.replace(manifest.schema, label_names=labels or manifest.schema.label_names),
    )
    (path / PLAN).mkdir(parents=True)
    (path / PLAN / "manifest.json").write_bytes(to_json(manifest))
    (path / RECORD).write_bytes(to_json(RunRecord.of("fleet", None, mix)))
    (path / METRICS).write_bytes(b"".join(metrics_line(at + 1, **changes) for at in range(rounds)))
    return path


def fleet_of(states, **changes):
    devices = tuple(DeviceStatus(f"phone-{at}", state, "a reason", at) for at, state in enumerate(states))
    fleet = FleetStatus(
        fleet=HOSTILE, activity="training", rounds_done=5, rounds=12, received=3, goal=7, devices=devices
    )
    return dataclasses.replace(fleet, **changes)


def append(run, content):
    with (run / METRICS).open("ab") as file:
        file.write(content)
