"""A run's metrics as columns, which are small for any number of rounds and can follow a growing file."""

import itertools
import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pocketfed.models.errors import PocketfedError, explained
from pocketfed.models.runs.folder import METRICS

Column = NDArray[np.float64]

_ALWAYS = ("round", "bytes_up", "bytes_down", "seconds")
_SOMETIMES = ("train_loss", "test_loss", "test_accuracy", "drift", "epsilon")
_IN_SPREAD = ("deviation", "p10", "median", "p90")
_NAMES = (*_ALWAYS, *_SOMETIMES, *_IN_SPREAD)
_LINES_AT_ONCE = 256


class History:
    """`history[name]` has one value for each round: NaN where it was not measured."""

    def __init__(self, run: Path) -> None:
        self._file = run / METRICS
        self._forget()
        self.catch_up()

    def __len__(self) -> int:
        return self._table.shape[1]

    def __getitem__(self, name: str) -> Column:
        column: Column = self._table[_NAMES.index(name)]
        return column

    def has(self, name: str) -> bool:
        return not np.isnan(self[name]).all()

    def latest(self, name: str) -> float | None:
        measured = self[name][~np.isnan(self[name])]
        return float(measured[-1]) if measured.size else None

    def total(self, name: str) -> float:
        return float(self[name].sum())

    def catch_up(self) -> None:
        """Read the rounds that have been added since the last call, and no others."""
        if not self._file.exists():
            self._forget()
            return
        with explained(self._file), self._file.open("rb") as file:
            file.seek(self._read - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # A resumed run has cut the file back.
                self._forget()
                file.seek(0)
            # A line with no end is still being written.
            lines = enumerate(itertools.takewhile(lambda line: line.endswith(b"\n"), file), len(self) + 1)
            blocks, read, last_line = [], self._read, self._last_line
            while batch := list(itertools.islice(lines, _LINES_AT_ONCE)):
                blocks.append(np.array([_figures(number, line) for number, line in batch]).T)
                read, last_line = read + sum(len(line) for _, line in batch), batch[-1][1]
        if blocks:
            self._table = np.concatenate([self._table, *blocks], axis=1)
            self._read, self._last_line = read, last_line

    def _forget(self) -> None:
        self._table: Column = np.empty((len(_NAMES), 0))
        self._read, self._last_line = 0, b""


def _figures(number: int, line: bytes) -> Column:
    """Checks only what is drawn: a whole RoundMetrics, with its cohort, takes many times longer to build."""
    try:
        row = json.loads(line)
        spread = row.get("spread") or {}
        always = [float(row[name]) for name in _ALWAYS]
        if all(0 <= value < 2**53 for value in always):
            figures = np.array([*always, *map(row.get, _SOMETIMES), *map(spread.get, _IN_SPREAD)], float)
            if not np.isinf(figures).any():
                return figures
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        pass
    raise PocketfedError(f"line {number:,} is not a round's metrics")
