"""Examples that a program adds from memory, kept as ordinary data files so that they survive a restart."""

import csv
import io
import itertools
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import to_npz, write_atomically
from pocketfed.inputs.parsing.categories import as_cell

_FILE_BYTES = 2**20  # A log is continued up to this size, so that the oldest rows can go a file at a time.


class ExampleLog:
    """A folder of numbered files, of which the oldest are deleted once all take more than `max_bytes`."""

    def __init__(self, folder: Path, *, max_bytes: int) -> None:
        self.folder, self._max_bytes, self._lock = folder, max_bytes, threading.Lock()
        with explained(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._sizes = {path: path.stat().st_size for path in sorted(folder.glob("[0-9]*"))}
        self._open: tuple[Path, list[str]] | None = None  # The log that is being continued, and its columns.

    def add_rows(self, rows: Sequence[Mapping[str, object]]) -> None:
        if not all(isinstance(row, Mapping) and row for row in rows):
            raise PocketfedError("give each row as a dict from column name to value, or give both x and y")
        with self._lock, explained(f"cannot add examples to {self.folder}"):
            for names, group in itertools.groupby(rows, key=list):
                lines: list[Iterable[object]] = [row.values() for row in group]
                limit = min(_FILE_BYTES, self._max_bytes // 4)
                if self._open is None or self._open[1] != names or self._sizes[self._open[0]] > limit:
                    self._open, lines = (self._next_file(".csv"), names), [names, *lines]
                text = io.StringIO()
                cells = (
                    [as_cell(each) if isinstance(each, str) else each for each in line] for line in lines
                )
                csv.writer(text, lineterminator="\n").writerows(cells)
                with self._open[0].open("ab") as file:
                    file.write(text.getvalue().encode())
                self._note(self._open[0])

    def add_arrays(self, x: ArrayLike, y: ArrayLike) -> None:
        with explained("the examples", ValueError):
            x, y = np.asarray(x), np.asarray(y)
            if (
                x.dtype.kind not in "biuf"
                or y.dtype.kind not in "biufU"
                or x.shape[:1] != y.shape[:1]
                or not y.ndim
            ):
                raise PocketfedError(
                    "x must hold numbers and y labels, with an example along the first axis of each"
                )
        with self._lock, explained(f"cannot add examples to {self.folder}"):
            self._open, path = None, self._next_file(".npz")
            write_atomically(path, to_npz(named={"x": x, "y": y}))
            self._note(path)

    def _next_file(self, suffix: str) -> Path:
        last = next(reversed(self._sizes), None)
        return self.folder / f"{1 if last is None else int(last.stem) + 1:012}{suffix}"

    def _note(self, path: Path) -> None:
        self._sizes[path] = path.stat().st_size
        while len(self._sizes) > 1 and sum(self._sizes.values()) > self._max_bytes:
            del self._sizes[oldest := next(iter(self._sizes))]
            oldest.unlink(missing_ok=True)
