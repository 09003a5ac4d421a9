"""Renders the live page and /metrics from the run folder as it grows."""

import contextlib
import dataclasses
import math
import time
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from pocketfed.broker.coordinator.status import IN_TROUBLE, DeviceStatus, FleetStatus, read_status
from pocketfed.cli.scores import title_of
from pocketfed.core.errors import PocketfedError
from pocketfed.federated.metrics.summary import figure_text
from pocketfed.federated.runs.folder import METRICS, Run
from pocketfed.pages.charts import Series, charts, pens
from pocketfed.pages.history import History, column_of, in_numeric_order
from pocketfed.pages.markup import content_policy, render
from pocketfed.pages.prometheus import exposition
from pocketfed.pages.report_page import figures

Ending = Literal["finished", "stopped", "failed"]

MOST_LISTED = 1000
_SHARE_OF_A_CORE = 0.03
_SHORTEST_CACHE, _LONGEST_CACHE = 0.5, 5.0
_ENDINGS = {"finished": "The run is over", "stopped": "The run was stopped", "failed": "The run has failed"}


class LiveView:
    """Caches the page for all viewers. The longer it took to render, the longer it is kept."""

    policy = content_policy(live=True)

    def __init__(self, run: Path) -> None:
        self._path = run
        self._history: History | None = None
        self._ending: Ending | None = None
        self._page = b""
        self._due = -math.inf

    def page(self) -> bytes:
        if time.monotonic() >= self._due:
            began, fleet = time.thread_time(), self._fleet()
            state, words = self._contact(fleet)
            content = {"title": self._path.resolve().name, **self._content(fleet)}
            self._page = render("live.html", live=True, state=state, contact=words, **content)
            seconds = (time.thread_time() - began) / _SHARE_OF_A_CORE
            self._due = time.monotonic() + min(max(seconds, _SHORTEST_CACHE), _LONGEST_CACHE)
        return self._page

    def metrics(self) -> bytes:
        """The run in Prometheus's text format. A private run gives only what its status has."""
        if (fleet := self._fleet()) is None:
            return b""
        is_private = Run(self._path).manifest().settings.privacy.is_on
        return exposition(fleet, _trouble_first(fleet), None if is_private else self._caught_up())

    def end(self, ending: Ending) -> None:
        """Makes every later page a final one."""
        if self._ending is None:
            self._ending, self._due = ending, -math.inf

    def _fleet(self) -> FleetStatus | None:
        with contextlib.suppress(PocketfedError):  # There is none until the coordinator has started.
            return dataclasses.replace(read_status(self._path), running=self._ending is None)
        return None

    def _contact(self, fleet: FleetStatus | None) -> tuple[str, str]:
        """Whether the page is up to date, as a state and in words."""
        if self._ending is not None:
            return self._ending, _ENDINGS[self._ending]
        if fleet is not None and not fleet.connected:
            return "cut-off", "No contact with the broker"
        return "live", "Live"

    def _caught_up(self) -> History:
        if self._history is None:
            self._history = History(self._path)
        self._history.catch_up()
        return self._history

    def _content(self, fleet: FleetStatus | None) -> dict[str, Any]:
        try:
            if not (self._path / METRICS).exists():  # It is the last file that a new run makes.
                return {
                    "notice": "The run did not start." if self._ending else "Waiting for the run to start."
                }
            settings, history = Run(self._path).manifest().settings, self._caught_up()
        except (PocketfedError, OSError) as fault:
            return {"notice": f"The run cannot be read just now: {fault}"}
        devices, forever = _trouble_first(fleet) if fleet else [], fleet is not None and fleet.forever
        series = Series(self._path.resolve().name, pens(1)[0], history)
        shown = {name: text for name, text in figures(history, settings.training.targets).items() if text}
        return {
            "notice": None,
            "fleet": fleet,
            "forever": forever,
            "rounds_done": len(history),
            "rounds": settings.training.rounds,
            "figures": shown,
            "quality": _quality(history, shown, forever=forever),
            "charts": charts([series], targets=settings.training.targets),
            "devices": devices[:MOST_LISTED],
            "counted": any(device.updates for device in devices),  # A private run keeps no such counts.
            "states": Counter(device.state for device in devices),
        }


def _quality(history: History, shown: dict[str, str], *, forever: bool) -> dict[str, Any]:
    """The first tile: the figure that the model is judged by."""
    usual = next((name for name in ("accuracy", "test_loss", "training_loss") if name in shown), "accuracy")
    title, value, notes = usual.replace("_", " ").capitalize(), shown.get(usual), []
    for name in history.headline[-1:]:
        if (latest := history.latest(column_of(name))) is not None:
            title, value = title_of(name), figure_text(name, latest)
        if (baseline := history.baseline(name)) is not None:
            notes.append(f"baseline {figure_text(name, baseline)}")
    if forever:  # Its data changes, so an old round's score is nothing to compare with.
        notes.insert(0, "latest round")
    else:
        notes += [f"{name} {shown[name]}" for name in ("target", "best") if name in shown][:1]
    return {"title": title, "value": value, "notes": notes}


def _trouble_first(fleet: FleetStatus) -> list[DeviceStatus]:
    def rank(device: DeviceStatus) -> tuple[int, str]:
        return (*IN_TROUBLE, device.state).index(device.state), in_numeric_order(device.id)

    return sorted(fleet.devices, key=rank)
