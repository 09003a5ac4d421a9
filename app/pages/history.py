"""Reads a run's metrics as compact columns, and follows the file as it grows."""

import array
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.federated import metrics
from pocketfed.federated.metrics.base import Figures
from pocketfed.federated.runs.folder import METRICS

Column = NDArray[np.float64]

_VALUES_AT_ONCE = 2**19
_COSTS = ("bytes_up", "bytes_down", "seconds")
_MEASURES = ("train_loss", "test_loss", "test_accuracy", "drift", "epsilon")
_IN_SPREAD = ("deviation", "p10", "median", "p90")
_COLUMN_OF = {"loss": "test_loss", "accuracy": "test_accuracy"}
FIGURES = tuple(name for kind in metrics.METRICS for name in kind.shown)
_SCORES = tuple(name for name in FIGURES if name not in _COLUMN_OF)
_NAMES = ("round", *_COSTS, *_MEASURES, *_IN_SPREAD, *_SCORES, *(f"baseline {name}" for name in FIGURES))


def column_of(figure: str) -> str:
    return _COLUMN_OF.get(figure, figure)


class _Position(NamedTuple):
    """How much of the file has been read, and the last text read, which shows if it has been rewritten."""

    offset: int = 0
    lines: int = 0
    tail: bytes = b""

    def after(self, line: bytes) -> "_Position":
        tail = self.tail + line if line.isspace() else line
        return _Position(self.offset + len(line), self.lines + line.endswith(b"\n"), tail)


class History:
    """A run's metrics. `history[name]` has one value for each round: NaN where it was not measured."""

    headline: tuple[str, ...]  # The figures that say most about the task, if the run names them.
    _columns: dict[str, Column]  # Most runs measure few of the figures, and the others take no memory.
    _place: _Position

    def __init__(self, run: Path) -> None:
        self._file = run / METRICS
        self._forget()
        self.catch_up()

    def __len__(self) -> int:
        return len(self._columns["round"])

    def __getitem__(self, name: str) -> Column:
        return self._columns[name] if name in self._columns else np.full(len(self), np.nan)

    def has(self, name: str) -> bool:
        return name in self._columns and len(self) > 0

    def latest(self, name: str) -> float | None:
        return float(self[name][~np.isnan(self[name])][-1]) if self.has(name) else None

    def baseline(self, figure: str) -> float | None:
        return self.latest(f"baseline {figure}")

    def reached(self, targets: Figures) -> int | None:
        """The first round that met `targets` while its baseline did not."""

        def meets(column: Callable[[str], str]) -> NDArray[np.bool_]:
            leads = [metrics.merit(name, 1) * (self[column(name)] - value) for name, value in targets.items()]
            return np.asarray(np.min(leads, axis=0) >= 0)

        rounds = self["round"][meets(column_of) & ~meets("baseline {}".format)]
        return int(rounds[0]) if rounds.size else None

    def total(self, name: str) -> float | None:
        total = float(self[name].sum())
        return None if math.isnan(total) else total

    def catch_up(self) -> None:
        """Read the rounds that have been added since the last call, and no others."""
        if not self._file.exists():
            self._forget()
            return
        with explained(self._file), self._file.open("rb") as file:
            offset, _, tail = self._place
            file.seek(offset - len(tail))
            if file.read(len(tail)) != tail:  # A resumed run has cut the file back.
                self._forget()
                file.seek(0)
            values, place = array.array("d"), self._place
            for line in file:
                if not line.isspace():
                    if (found := _figures(line)) is None:
                        if not line.endswith(b"\n"):  # It is still being written.
                            break
                        raise PocketfedError(f"line {place.lines + 1:,} is not a round's metrics")
                    values.extend(found[0])
                    self.headline = found[1] or self.headline
                place = place.after(line)
                if len(values) >= _VALUES_AT_ONCE:
                    self._add(values, place)
                    values = array.array("d")
        self._add(values, place)

    def _add(self, values: "array.array[float]", place: _Position) -> None:
        added = zip(_NAMES, np.frombuffer(values).reshape(-1, len(_NAMES)).T, strict=True)
        self._columns |= {
            name: np.concatenate([self[name], column])
            for name, column in added
            if len(column) and (name in self._columns or not np.isnan(column).all())
        }
        self._place = place

    def _forget(self) -> None:
        self._columns, self._place, self.headline = {"round": np.empty(0)}, _Position(), ()


def _figures(line: bytes) -> tuple[list[float], tuple[str, ...]] | None:
    """Parses the figures that are drawn, and the headline. A whole RoundMetrics takes far longer to build."""
    try:
        row = json.loads(line)
        given = [*map(row.get, _COSTS + _MEASURES), *map((row.get("spread") or {}).get, _IN_SPREAD)]
        given += [
            *map((row.get("scores") or {}).get, _SCORES),
            *map((row.get("baselines") or {}).get, FIGURES),
        ]
        headline = tuple(name for name in row.get("headline") or () if name in FIGURES)
        figures = [float(row["round"]), *(math.nan if value is None else float(value) for value in given)]
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return None
    in_range = 0 < figures[0] < 2**53 and not any(
        cost < 0 or cost > 2**53 for cost in figures[1 : 1 + len(_COSTS)]
    )
    return (figures, headline) if in_range and not any(map(math.isinf, figures)) else None


def in_numeric_order(name: str) -> str:
    """A sort key that puts phone-2 before phone-10, and rate=0.05 before rate=0.1."""
    return re.sub(r"(?<![\d.])\d+", lambda digits: digits[0].zfill(20), name)
