"""Writes a fleet's state in Prometheus's text format, with a bounded number of series."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pocketfed.broker.coordinator.backend import Phase
from pocketfed.broker.coordinator.status import IN_TROUBLE, DevicePhase, DeviceStatus, FleetStatus
from pocketfed.pages.history import FIGURES, History, column_of

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MOST_NAMED = 100  # Devices in trouble that get a series of their own.

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


_Values = dict[tuple[str, ...], float | None]


class _Metric(NamedTuple):
    """`values` has one for each series, by its values of `labels`. One that is None is left out."""

    name: str
    help: str
    values: _Values
    labels: tuple[str, ...] = ()


def exposition(fleet: FleetStatus, devices: Sequence[DeviceStatus], history: History | None) -> bytes:
    """The body of /metrics. `devices` are the fleet's, the worst off first."""
    metrics = [*_of_fleet(fleet, devices), *(_of_rounds(history) if history else ())]
    return "".join(line for metric in metrics for line in _lines(metric)).encode(errors="replace")


def _of_fleet(fleet: FleetStatus, devices: Sequence[DeviceStatus]) -> list[_Metric]:
    states = Counter(device.state for device in devices)
    named = [device for device in devices if device.state in IN_TROUBLE][:MOST_NAMED]
    has_release, goal = fleet.forever and fleet.release is not None, fleet.goal or None
    return [
        _Metric("fleet_info", "The fleet's name.", {(fleet.fleet,): 1}, ("fleet",)),
        _Metric(
            "phase",
            "1 for what the coordinator is doing.",
            {(p,): p == fleet.phase for p in Phase},
            ("phase",),
        ),
        _single("broker_connected", "1 while the coordinator has contact with the broker.", fleet.connected),
        _single("rounds_total", "Rounds done.", fleet.rounds_done),
        _single("rounds_planned", "Rounds in the plan.", None if fleet.forever else fleet.rounds),
        _single("answers_received", "Answers to the current task.", goal and fleet.received),
        _single("answers_wanted", "Answers that complete the current task.", goal),
        _single("release", "The number of the release in use.", fleet.release),
        _single(
            "release_devices", "Devices that use it.", fleet.devices_with_release if has_release else None
        ),
        _Metric("devices", "Devices in each state.", {(s,): states[s] for s in DevicePhase}, ("state",)),
        _Metric(
            "device_in_trouble",
            f"1 for each of up to {MOST_NAMED} devices that are rejected, slow or offline.",
            {(device.id, device.state): 1 for device in named},
            ("device", "state"),
        ),
    ]


def _of_rounds(history: History) -> list[_Metric]:
    scores: _Values = {(name,): history.latest(column_of(name)) for name in FIGURES}
    baselines: _Values = {(name,): history.baseline(name) for name in FIGURES}
    return [
        _Metric("score", "The scores of the latest evaluated round.", scores, ("metric",)),
        _Metric("baseline_score", "Their baselines.", baselines, ("metric",)),
        _single("training_loss", "The devices' mean loss in the latest round.", history.latest("train_loss")),
        _single("uploaded_bytes_total", "Bytes from devices.", history.total("bytes_up")),
        _single("downloaded_bytes_total", "Bytes to devices.", history.total("bytes_down")),
        _single("round_seconds_total", "Time spent in rounds.", history.total("seconds")),
    ]


def _single(name: str, help: str, value: float | None) -> _Metric:
    return _Metric(name, help, {(): value})


def _lines(metric: _Metric) -> Iterator[str]:
    name = f"pocketfed_{metric.name}"
    values = {key: value for key, value in metric.values.items() if value is not None}
    if values:
        yield f"# HELP {name} {metric.help}\n"
        yield f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for key, value in values.items():
        pairs = (
            f'{label}="{text.translate(_ESCAPES)}"' for label, text in zip(metric.labels, key, strict=True)
        )
        yield f"{name}{{{','.join(pairs)}}} {float(value)}\n" if key else f"{name} {float(value)}\n"
