"""Renders the live page from the run folder as it grows."""

import contextlib
import math
import time
from collections import Counter
from pathlib import Path
from typing import Any

from pocketfed.broker.coordinator.status import DevicePhase, DeviceStatus, FleetStatus, read_status
from pocketfed.cli.scores import title_of
from pocketfed.core.errors import PocketfedError
from pocketfed.federated.metrics.summary import figure_text
from pocketfed.federated.runs.folder import METRICS, Run
from pocketfed.pages.charts import Series, charts, pens
from pocketfed.pages.history import History, column_of, in_numeric_order
from pocketfed.pages.markup import content_policy, render
from pocketfed.pages.report_page import figures

POLICY = content_policy(live=True)

_SHARE_OF_A_CORE = 0.03
_SHORTEST_CACHE, _LONGEST_CACHE = 0.5, 5.0
_NEED_ATTENTION = (DevicePhase.REJECTED, DevicePhase.SLOW, DevicePhase.OFFLINE)


class LiveView:
    """Caches the page for all viewers. The longer it took to render, the longer it is kept."""

    def __init__(self, run: Path) -> None:
        self._path = run
        self._history: History | None = None
        self._page = b""
        self._due = -math.inf

    def page(self) -> bytes:
        if time.monotonic() >= self._due:
            began = time.thread_time()
            self._page = render("live.html", live=True, title=self._path.resolve().name, **self._content())
            seconds = (time.thread_time() - began) / _SHARE_OF_A_CORE
            self._due = time.monotonic() + min(max(seconds, _SHORTEST_CACHE), _LONGEST_CACHE)
        return self._page

    def expire(self) -> None:
        self._due = -math.inf

    def _content(self) -> dict[str, Any]:
        try:
            if not (self._path / METRICS).exists():  # It is the last file that a new run makes.
                return {"notice": "Waiting for the run to start."}
            settings = Run(self._path).manifest().settings
            if self._history is None:
                self._history = History(self._path)
            self._history.catch_up()
        except (PocketfedError, OSError) as fault:
            return {"notice": f"The run cannot be read just now: {fault}"}
        fleet: FleetStatus | None = None
        with contextlib.suppress(PocketfedError):  # There is none until the broker answers.
            fleet = read_status(self._path)
        devices = sorted(fleet.devices if fleet else (), key=_trouble_first)
        series = Series(self._path.resolve().name, pens(1)[0], self._history)
        shown = {name: text for name, text in figures(self._history, settings).items() if text}
        return {
            "notice": None,
            "fleet": fleet,
            "rounds_done": len(self._history),
            "rounds": settings.training.rounds,
            "figures": shown,
            "quality": _quality(self._history, shown),
            "charts": charts([series], targets=settings.training.targets),
            "devices": devices,
            "counted": any(device.updates for device in devices),  # A private run keeps no such counts.
            "states": Counter(device.state for device in devices),
        }


def _quality(history: History, shown: dict[str, str]) -> dict[str, Any]:
    """The first tile: the figure that the model is judged by."""
    usual = next((name for name in ("accuracy", "test_loss", "training_loss") if name in shown), "accuracy")
    title, value, notes = usual.replace("_", " ").capitalize(), shown.get(usual), []
    for name in history.headline[-1:]:
        if (latest := history.latest(column_of(name))) is not None:
            title, value = title_of(name), figure_text(name, latest)
        if (baseline := history.baseline(name)) is not None:
            notes.append(f"baseline {figure_text(name, baseline)}")
    notes += [f"{name} {shown[name]}" for name in ("target", "best") if name in shown][:1]
    return {"title": title, "value": value, "notes": notes}


def _trouble_first(device: DeviceStatus) -> tuple[int, str]:
    rank = (*_NEED_ATTENTION, device.state).index(device.state)
    return rank, in_numeric_order(device.id)
