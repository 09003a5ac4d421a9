"""The signal format: a table whose rows are readings in time order, and whose examples are windows."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.base import Source, UnlabelledBlock, fit_scaling, recordings_of
from pocketfed.inputs.formats.cutting import Cut, Cutter, Readings
from pocketfed.inputs.formats.resampling import usual_period
from pocketfed.inputs.formats.table import TableFormat, read_records, read_table, row_times
from pocketfed.inputs.formats.windows import Windows
from pocketfed.inputs.parsing.categories import folded_name, listed
from pocketfed.inputs.parsing.csv_layout import Cursor, find_columns
from pocketfed.inputs.parsing.files import Omissions
from pocketfed.inputs.parsing.times import DAY, are_unix_times
from pocketfed.runtime.schema import Scaling, Schema
from pocketfed.runtime.window import Window

SIGNAL_SETTINGS = ("window", "stride", "period", "horizon")
_TABLES_ONLY = ("categories", "bins", "pool_below")
_FITTED_VALUES = 2**22
_DAILY_PERIODS = (10, DAY / 2)  # At other rates, the time of day says little about the next readings.
_LEAST_DAYS = 3


@dataclass(frozen=True, eq=False)
class WindowBlock(UnlabelledBlock):
    cut: Cut


class SignalFormat(TableFormat):
    settings = (*(key for key in TableFormat.settings if key not in _TABLES_ONLY), *SIGNAL_SETTINGS)

    def load(self, files: Sequence[Path], root: Path, data: DataSettings, task: Task | None) -> Source:
        """The source holds readings. They are cut once they have clients, by `cut_clients`."""
        if task != "forecast":
            data.refuse(("horizon",), 'goes with model.task = "forecast"')
        elif data.horizon is None or data.window is None:
            raise PocketfedError(
                "a forecast needs data.horizon and data.window: how many rows ahead and back"
            )
        if not data.time:
            data.refuse(("period",), "has no use without data.time")
        source = super().load(files, root, *as_table(data, task))
        if words := [column.name for column in source.schema.columns if column.is_category]:
            raise PocketfedError(f"windows hold only numbers; add {listed(words)} to data.drop")
        if not source.schema.numbers:
            raise PocketfedError(f"{root} has no column of readings")
        with explained(root):
            window = _window(source, data)
        schema = dataclasses.replace(
            source.schema,
            kind="signal",
            window=window,
            is_anomaly=task == "anomaly",
            targets=(Scaling(),) * len(window.forecast),
        )
        return dataclasses.replace(source, schema=schema, settings=data)

    def read(self, file: Path, root: Path, schema: Schema, omissions: Omissions | None) -> Iterator[Examples]:
        return (cut.examples for cut in cut_file(file, Cutter(schema), omissions))

    def resume(self, file: Path, root: Path, schema: Schema, cursor: Cursor) -> Iterator[Examples]:
        """Reads the whole file. To read on, keep a `Cutter` beside the cursor and call `cut_file`."""
        return self.read(file, root, schema, cursor.omissions)

    def read_unlabelled(self, file: Path, schema: Schema) -> Iterator[UnlabelledBlock]:
        return (to_predict(file, cut) for cut in cut_file(file, Cutter(schema, labelled=False)))

    def from_python(self, items: Sequence[Any], schema: Schema) -> Array | None:
        if not all(isinstance(item, str | os.PathLike) for item in items):
            raise PocketfedError(
                "this model takes a log: give each reading as a dict from column name to value"
            )
        return None

    def fit(self, schema: Schema, source: Source, rows: Array) -> Schema:
        windows = source.examples.x
        chosen = np.asarray(windows[rows[:: max(len(rows) * windows[0].size // _FITTED_VALUES, 1)]])
        fitted = {each.name: fit_scaling(chosen[..., at]) for at, each in enumerate(schema.numbers)}
        columns = (dataclasses.replace(each, scaling=fitted.get(each.name)) for each in schema.columns)
        return dataclasses.replace(schema, columns=tuple(columns))

    def features(self, x: Array, schema: Schema) -> Array:
        scalings = [column.scaling or Scaling() for column in schema.numbers]
        scalings += [Scaling()] * (x.shape[-1] - len(scalings))  # For the time of day.
        return dataclasses.replace(cast(Windows, x), scalings=tuple(scalings)).as_array()

    def describe(self, source: Source) -> Iterator[str]:
        window, names = source.schema.windowing, [column.name for column in source.schema.numbers]
        rate = "It has no times, so its rows are taken as evenly spaced."
        if window.period:
            rate = f"A reading comes every {window.period:g} s; devices at other rates are resampled."
        yield f"A signal of {len(names):,} channels ({listed(names)}). {rate}"
        yield f"An example is a window of {window.length:,} readings, and one starts every {window.stride:,}."


def as_table(data: DataSettings, task: Task | None) -> tuple[DataSettings, Task | None]:
    """Returns how a signal's rows are read. To a forecast, the columns that it predicts are inputs too."""
    unset: dict[str, Any] = dict.fromkeys((*SIGNAL_SETTINGS, *["label"] * (task == "forecast")))
    return dataclasses.replace(data, **unset), "anomaly" if task == "forecast" else task


def sample_period(source: Source) -> float | None:
    """Returns the usual time between a table's rows, if it has times that mostly go forward."""
    if not source.schema.time:
        return None
    times = row_times(source.examples.x, source.schema)
    steps = np.concatenate([np.diff(times[rows]) for rows in recordings_of(source)])
    return usual_period(steps[~np.isnan(steps)])


def forecast_names(label: str | None, schema: Schema) -> list[str]:
    """Finds the columns that `label` names, with commas between them. No label means all."""
    names = [column.name for column in schema.numbers]
    if label is None:
        return names
    wanted = [label] if folded_name(label) in map(folded_name, names) else label.split(",")
    with explained("among the readings to forecast from, the data"):
        return [names[at] for at in find_columns(names, wanted)]


def _window(source: Source, data: DataSettings) -> Window:
    assert data.window is not None
    schema, period = source.schema, data.period or sample_period(source)
    if schema.time and period is None:
        raise PocketfedError(
            "its times mostly stand still or go back; sort the rows by time, name the column of devices as "
            "data.client, or move the time column to data.drop to take the rows as evenly spaced"
        )
    names, has_days = [column.name for column in schema.numbers], False
    if data.horizon and period and _DAILY_PERIODS[0] <= period <= _DAILY_PERIODS[1]:
        times = row_times(source.examples.x, schema)
        times = times[~np.isnan(times)]
        has_days = are_unix_times(times) and bool(np.ptp(times) >= _LEAST_DAYS * DAY)
    return Window(
        length=data.window,
        stride=data.stride or max(data.window // (32 if data.horizon else 4), 1),
        period=period,
        horizon=data.horizon or 0,
        forecast=tuple(map(names.index, forecast_names(data.label, schema))) if data.horizon else (),
        time_of_day=has_days,
        client=data.client,
    )


def as_readings(stored: Examples, schema: Schema, rows: Array | None = None) -> Readings:
    """Arranges a table's stored rows, less any that lack their time. One more column holds the client."""
    x, count = stored.x, len(stored)
    channels = [at for at, column in enumerate(schema.columns) if column.scaling]
    readings = Readings(
        rows=np.arange(count) if rows is None else rows,
        times=row_times(x, schema) if schema.time else np.zeros(count),
        values=x[:, channels],
        labels=stored.y,
        clients=np.nan_to_num(x[:, -1]) if x.shape[1] > len(schema.columns) else np.zeros(count),
    )
    is_timed = ~np.isnan(readings.times)
    return readings if is_timed.all() else readings.take(is_timed)


def cut_file(
    file: Path, cutter: Cutter, omissions: Omissions | None = None, cursor: Cursor | None = None
) -> Iterator[Cut]:
    """Cuts the rows of a file, or those that follow a `cursor`."""
    schema = cutter.schema
    for stored in read_table(file, schema, omissions, labelled=cutter.labelled, cursor=cursor):
        if cut := cutter.feed(as_readings(stored, schema, None if cutter.labelled else stored.y)):
            yield cut


def cut_records(records: Sequence[Mapping[str, object]], cutter: Cutter, first: int = 0) -> Cut | None:
    """Cuts readings that a program gives, which are numbered from `first`."""
    rows = np.arange(first, first + len(records))
    return cutter.feed(as_readings(Examples(read_records(records, cutter.schema), rows), cutter.schema, rows))


def to_predict(file: Path | None, cut: Cut) -> WindowBlock:
    return WindowBlock(file, cut.rows.tolist(), cut.examples.x, cut)
