"""Recognises a sampled signal in a table, and proposes a window for it."""

import dataclasses
import math

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.base import Source, recordings_of
from pocketfed.inputs.formats.cutting import LONGEST_STEP
from pocketfed.inputs.formats.signal import sample_period
from pocketfed.inputs.formats.table import row_times
from pocketfed.inputs.parsing.times import are_unix_times
from pocketfed.starter.columns import ColumnChoices

_SLOWEST_PERIOD = 0.5  # In seconds. In slower logs, a row tends to mean something by itself.
_WINDOW_SECONDS = 2.56  # A step, a stroke or a turn fits in it.
_WINDOWS = (16, 256)
_USUAL_WINDOW = 128
_LEAST_FORECAST_WINDOW = 32
_LEAST_RECORDING = 32
_LAGS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MOST_COMPARED_ROWS = 50_000


def with_windows(
    asked: DataSettings, data: DataSettings, table: Source, task: Task | None, choices: ColumnChoices
) -> DataSettings | None:
    """Returns the settings for reading `table` as a signal, or None if it is not one.

    `asked` has what the user gave, and `data` what was found in the table. Adds to `choices`.
    """
    period = sample_period(table)
    length = asked.window or _proposed_window(table, period, asked.horizon)
    if length is None:
        return None
    unused = {column.name: "holds no readings" for column in table.schema.columns if column.is_category}
    if period is None:
        unused |= dict.fromkeys(table.schema.time, "mostly stands still or goes back, so rows count as even")
    choices.drop |= unused
    choices.categories = {}
    missing = data.missing
    if isinstance(missing, dict):
        missing = {name: values for name, values in missing.items() if name not in unused}
    return dataclasses.replace(
        data,
        label=asked.label if task == "forecast" else data.label,
        window=length,
        horizon=asked.horizon,
        period=period,
        time=data.time if period else (),
        date_order=data.date_order if period else None,
        drop=(*data.drop, *unused),
        missing=missing or (),
        categories=(),
        bins=None,
        pool_below=None,
    )


def _proposed_window(table: Source, period: float | None, horizon: int | None) -> int | None:
    rows, numbers = _recordings(table, period)
    # The length of the recording that the median reading is in.
    typical = int(np.median(np.bincount(numbers)[numbers]))
    longest = max(2 ** int(math.log2(max(typical // 2, 1))), 2)
    if horizon is not None:
        return min(max(2 ** math.ceil(math.log2(2 * horizon)), _LEAST_FORECAST_WINDOW), max(longest // 8, 4))
    if typical < _LEAST_RECORDING or table.schema.target or not table.schema.numbers:
        return None
    if period is not None and are_unix_times(row_times(table.examples.x[rows[:1]], table.schema)):
        if period > _SLOWEST_PERIOD:
            return None
        return min(int(np.clip(2 ** round(math.log2(_WINDOW_SECONDS / period)), *_WINDOWS)), longest)
    # Without a date, the unit of time is not known.
    channels = [at for at, column in enumerate(table.schema.columns) if column.scaling]
    values = table.examples.x[rows[:_MOST_COMPARED_ROWS]][:, channels]
    swinging = sum(_swings(channel, numbers[: len(values)]) for channel in values.T)
    return min(_USUAL_WINDOW, longest) if 2 * swinging >= len(channels) else None


def _recordings(table: Source, period: float | None) -> tuple[Array, Array]:
    """Returns the rows by client and file, and the number of the recording that each is in."""
    logs = recordings_of(table)
    rows = np.concatenate(logs)
    breaks = np.diff(np.repeat(np.arange(len(logs)), list(map(len, logs)))) != 0
    if table.schema.label_names:
        breaks |= np.diff(table.examples.y[rows]) != 0
    if period is not None:
        steps = np.diff(row_times(table.examples.x, table.schema)[rows])
        breaks |= (steps < 0) | (steps > LONGEST_STEP * period)
    return rows, np.concatenate([[0], np.cumsum(breaks)])


def _swings(values: Array, recordings: Array) -> bool:
    """Says whether values move smoothly and come back, unlike both unrelated rows and a slow drift."""

    def spread(lag: int) -> float:
        moves = np.abs(values[lag:] - values[:-lag])[recordings[lag:] == recordings[:-lag]]
        return float(moves[~np.isnan(moves)].mean()) if np.isfinite(moves).any() else 0.0

    near = [spread(lag) for lag in _LAGS]
    return near[0] < 0.8 * max(near) and 0 < spread(4 * _LAGS[-1]) < 1.4 * max(near)
