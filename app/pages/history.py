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

_COSTS = ("bytes_up", "bytes_down", "seconds")
_MEASURES = ("train_loss", "test_loss", "test_accuracy", "drift", "epsilon")
_IN_SPREAD = ("deviation", "p10", "median", "p90")
_COLUMN_OF = {"loss": "test_loss", "accuracy": "test_accuracy"}
_FIGURES = tuple(name for kind in metrics.METRICS for name in kind.shown)
_SCORES = tuple(name for name in _FIGURES if name not in _COLUMN_OF)
_NAMES = ("round", *_COSTS, *_MEASURES, *_IN_SPREAD, *_SCORES, *(f"baseline {name}" for name in _FIGURES))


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
    _table: Column
    _place: _Position

    def __init__(self, run: Path) -> None:
        self._file = run / METRICS
        self._forget()
        self.catch_up()

    def __len__(self) -> int:
        return int(self._table.shape[1])

    def __getitem__(self, name: str) -> Column:
        column: Column = self._table[_NAMES.index(name)]
        return column

    def has(self, name: str) -> bool:
        return not np.isnan(self[name]).all()

    def latest(self, name: str) -> float | None:
        measured = self[name][~np.isnan(self[name])]
        return float(measured[-1]) if measured.size else None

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
        if values:
            added = np.frombuffer(values).reshape(-1, len(_NAMES)).T
            self._table = np.concatenate([self._table, added], axis=1)
        self._place = place

    def _forget(self) -> None:
        self._table, self._place, self.headline = np.empty((len(_NAMES), 0)), _Position(), ()


def _figures(line: bytes) -> tuple[list[float], tuple[str, ...]] | None:
    """Parses the figures that are drawn, and the headline. A whole RoundMetrics takes far longer to build."""
    try:
        row = json.loads(line)
        given = [*map(row.get, _COSTS + _MEASURES), *map((row.get("spread") or {}).get, _IN_SPREAD)]
        given += [
            *map((row.get("scores") or {}).get, _SCORES),
            *map((row.get("baselines") or {}).get, _FIGURES),
        ]
        headline = tuple(name for name in row.get("headline") or () if name in _FIGURES)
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
