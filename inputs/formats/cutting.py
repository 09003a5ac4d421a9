"""Cuts a log into windows, alike in the simulator, on a device and in `predict`.

A *recording* is a stretch of one client's readings in one file, with no gap in time and no change of class.
Each is brought to the plan's rate by itself. Time alone then decides which of its readings are for
validation, and every window lies within one recording and one side of that split. Nothing depends on readings
that are yet to come, so a log that grows only gains windows.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.randomness import stream_key
from pocketfed.inputs.formats.resampling import Resampler
from pocketfed.inputs.formats.time_blocks import Role, block_roles
from pocketfed.inputs.formats.windows import Windows
from pocketfed.inputs.parsing.times import DAY, are_unix_times
from pocketfed.runtime.schema import Schema

LONGEST_STEP = 5.5  # In periods. A longer step from one reading to the next is a gap.


@dataclass(frozen=True, eq=False)
class Readings:
    """Consecutive rows of a log. Where it has no such column, `times`, `labels` or `clients` are zeros."""

    rows: Array
    times: Array
    values: Array
    labels: Array
    clients: Array

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Array | slice) -> "Readings":
        return Readings(*(column[chosen] for column in vars(self).values()))

    def by_client(self) -> Iterator[tuple[float, "Readings"]]:
        clients = np.unique(self.clients).tolist()
        for client in clients:
            yield client, self.take(self.clients == client) if len(clients) > 1 else self


@dataclass(frozen=True, eq=False)
class Cut:
    """Stored windows, with the row of the log that completed each, and its client."""

    examples: Examples
    is_validation: Array
    rows: Array
    times: Array  # In readings.
    clients: Array

    @classmethod
    def joined(cls, parts: Sequence["Cut"]) -> "Cut":
        columns = ((cut.examples.x, cut.examples.y, *list(vars(cut).values())[1:]) for cut in parts)
        x, y, *others = map(np.concatenate, zip(*columns, strict=True))
        return cls(Examples(x, y), *others)


def too_short(span: int) -> str:
    return f"nowhere are there {span:,} readings in a row, with no gap in time and no change of class"


class Cutter:
    """Cuts one file or stream. However its readings are divided among calls, the windows are the same.

    Unless `labelled`, it cuts windows to predict from: it needs no labels and holds nothing back.
    """

    def __init__(self, schema: Schema, *, labelled: bool = True) -> None:
        self.schema, self.labelled = schema, labelled
        self._recordings: dict[float, _Recording] = {}

    def feed(self, readings: Readings) -> Cut | None:
        """Returns the windows that `readings` complete, if any."""
        cuts = [cut for client, own in readings.by_client() for cut in self._cuts(client, own) if cut]
        return Cut.joined(cuts) if cuts else None

    def _cuts(self, client: float, readings: Readings) -> Iterator[Cut | None]:
        schema, current = self.schema, self._recordings.get(client)
        time, label = current.last if current else (math.nan, math.nan)
        steps = np.diff(readings.times, prepend=time)
        goes_on = (steps >= 0) & (steps <= LONGEST_STEP * (schema.windowing.period or 1))
        if self.labelled and schema.label_names:
            goes_on &= np.diff(readings.labels, prepend=label) == 0
        for start, end in itertools.pairwise(sorted({0, *np.flatnonzero(~goes_on).tolist(), len(readings)})):
            part = readings.take(slice(start, end))
            if not goes_on[start]:
                self._recordings[client] = _Recording(schema, part, labelled=self.labelled)
            yield self._recordings[client].feed(part)


class _Recording:
    def __init__(self, schema: Schema, first: Readings, *, labelled: bool) -> None:
        self._schema, self._labelled, window = schema, labelled, schema.windowing
        self._span = window.length + window.horizon * labelled
        self._stride = 1 if window.horizon and not labelled else window.stride
        start = float(first.times[0])
        self._resampler = window.period and Resampler(start, window.period, hold=window.horizon > 0)
        # Logs that all count from zero would otherwise all hold back the same part, or none.
        opening = np.nan_to_num(first.values[0]).astype(np.float32).tolist()
        self._offset = (
            0.0 if are_unix_times(first.times[:1]) else stream_key("log", repr(opening)) % 2**20 / 16
        )
        self._count = 0
        self._role, self._age = -1, 0  # Of the latest reading, and how many in a row have had that role.
        self._tail = np.empty((0, len(schema.numbers) + 2 * window.time_of_day), np.float32)
        self.last = (math.nan, math.nan)  # The latest reading's time and label.

    def feed(self, readings: Readings) -> Cut | None:
        self.last = float(readings.times[-1]), float(readings.labels[-1])
        window, sources = self._schema.windowing, np.arange(len(readings))
        times, values = self._count + sources, readings.values
        if self._resampler:
            times, values, sources = self._resampler.feed(readings.times, values)
        if not len(times):
            return None
        self._count += len(times)
        if window.time_of_day:
            angles = times % DAY * (2 * math.pi / DAY)
            values = np.column_stack([values, np.sin(angles), np.cos(angles)])
        with np.errstate(over="ignore"):
            block = np.concatenate([self._tail, values], dtype=np.float32)
        roles = self._roles(times)
        ends = self._ends(roles)
        starts = ends + len(self._tail) + 1 - self._span
        self._tail = block[max(len(block) + 1 - self._span, 0) :].copy()

        labels = readings.labels[sources[ends]]
        usable: Array = np.ones(len(ends), bool)
        if window.horizon:
            now, columns = starts[:, None] + window.length - 1, list(window.forecast)
            # The label is the change. To predict, it is the last value, to which the change is added.
            labels = block[now, columns]
            if self._labelled:
                labels = block[now + window.horizon, columns] - labels
            usable &= np.isfinite(labels).all(axis=1)
        if not usable.any():
            return None
        ends, windows = ends[usable], Windows.over(block, starts[usable], window.length)
        return Cut(
            Examples(windows.as_array(), labels[usable]),
            roles[ends] == Role.VALIDATION,
            readings.rows[sources[ends]],
            times[ends] / (window.period or 1),
            readings.clients[sources[ends]],
        )

    def _roles(self, times: Array) -> Array:
        schema = self._schema
        if not (self._labelled and schema.has_validation and schema.block):
            return np.full(len(times), Role.TRAINING)
        roles = block_roles(times + self._offset * schema.block, schema.block, schema.holdout)
        # No window crosses the split, so the two sides share no reading even without a gap.
        return np.where(roles == Role.GAP, Role.TRAINING, roles)

    def _ends(self, roles: Array) -> Array:
        """Returns the positions at which a window ends."""
        positions = np.arange(len(roles))
        changes = np.diff(roles.astype(np.int64), prepend=self._role) != 0
        ages = positions + 1 - np.maximum.accumulate(np.where(changes, positions, -self._age))
        self._role, self._age = int(roles[-1]), int(ages[-1])
        return np.flatnonzero((ages >= self._span) & ((ages - self._span) % self._stride == 0))
