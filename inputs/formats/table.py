"""The table format: CSV and TSV files with a header, whose columns hold numbers or categories."""

import csv
import dataclasses
import functools
import hashlib
import io
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.base import Format, Source, UnlabelledBlock, grouped
from pocketfed.inputs.formats.labels import class_names, is_quantity
from pocketfed.inputs.formats.table_columns import categories_of, encode_columns, fit_columns
from pocketfed.inputs.parsing.categories import (
    as_cell,
    category_code,
    folded_name,
    listed,
    positions,
    tidy,
)
from pocketfed.inputs.parsing.column_profile import ColumnProfile, profile_columns
from pocketfed.inputs.parsing.csv_layout import CsvLayout, Cursor, find_columns, open_csv
from pocketfed.inputs.parsing.csv_values import TableReader, ValueBlock
from pocketfed.inputs.parsing.file_names import TABLE_SUFFIXES
from pocketfed.inputs.parsing.files import Omissions, OnFault, table_files
from pocketfed.inputs.parsing.markers import blank_markers, markers_for, without_markers
from pocketfed.inputs.parsing.times import written
from pocketfed.runtime.schema import Column, Scaling, Schema

ROW_NUMBER = "pocketfed_row"


class TableFormat(Format):
    suffixes = TABLE_SUFFIXES
    expected = "a CSV or TSV file"
    settings: tuple[str, ...] = (
        "label",
        "client",
        "drop",
        "categories",
        "decimal",
        "classes",
        "time",
        "date_order",
        "missing",
        "bins",
        "pool_below",
        "block",
    )
    file_settings = ("encoding", "columns", "label_from", "name_pattern")
    split_suffix = ".csv"
    is_text = True

    def load(self, files: Sequence[Path], root: Path, data: DataSettings, task: Task | None) -> Source:
        schema, client = _choose_columns(files, data, task)
        values, spellings, counts = _read_sample(files, schema, client)
        y, owners = values[:, -1], None
        if schema.label and schema.target is None:
            schema = dataclasses.replace(schema, label_names=class_names(categories_of(y, spellings), data))
            y = positions(y, schema.label_names)
        if client:
            clients = categories_of(values[:, -2], spellings)
            owners = grouped(clients, positions(values[:, -2], clients))
        examples = Examples(values[:, : len(schema.columns)], y)
        return Source(schema, examples, None, owners, spellings, counts, data)

    def read(self, file: Path, root: Path, schema: Schema, omissions: Omissions | None) -> Iterator[Examples]:
        return read_table(file, schema, omissions)

    def resume(self, file: Path, root: Path, schema: Schema, cursor: Cursor) -> Iterator[Examples]:
        return read_table(file, schema, cursor=cursor)

    def find(self, path: Path, on_fault: OnFault | None = None) -> list[Path]:
        return table_files(path, on_fault)

    def read_unlabelled(self, file: Path, schema: Schema) -> Iterator[UnlabelledBlock]:
        for block in read_table(file, schema, labelled=False):
            yield UnlabelledBlock(file, block.y.tolist(), block.x)

    def from_python(self, items: Sequence[Any], schema: Schema) -> Array | None:
        if all(isinstance(item, Mapping) for item in items):
            return read_records(items, schema)
        if all(isinstance(item, str | os.PathLike) for item in items):
            return None
        raise PocketfedError(
            "this model takes rows of a table: give each as a dict from column name to value"
        )

    def fit(self, schema: Schema, source: Source, rows: Array) -> Schema:
        columns = fit_columns(source, rows, bins=source.settings.bins, pool_below=source.settings.pool_below)
        if not any(column.width for column in columns):
            raise PocketfedError("the training rows have no values in any input column")
        return dataclasses.replace(schema, columns=tuple(columns))

    def features(self, x: Array, schema: Schema) -> Array:
        return encode_columns(x, schema.columns)

    def identity(self, x: Array, schema: Schema) -> Array:
        """Sorts the columns by name, so that their order in the sample does not matter."""
        return _by_name(x, schema)

    def times(self, x: Array, schema: Schema) -> Array:
        return row_times(x, schema)

    def to_file(self, stored: Examples, schema: Schema, source: Source) -> bytes:
        return to_csv(stored, schema, source.spellings)

    def describe(self, source: Source) -> Iterator[str]:
        columns = source.schema.columns
        names = [column.name for column in columns if column.is_category]
        numbers = sum(column.scaling is not None for column in columns)
        which = f" ({listed(names)})" if names else ""
        yield f"Input columns: {numbers:,} of numbers, {len(names):,} of categories{which}."
        if gaps := np.isnan(source.examples.x).any(axis=1).sum():
            yield f"Rows with missing cells: {gaps:,}. A missing number counts as its column's mean."


def row_times(x: Array, schema: Schema) -> Array:
    """Returns each stored row's time in seconds or, without `schema.time`, its number in its log."""
    places = [at for at, column in enumerate(schema.columns) if column.name in schema.time]
    times: Array = x[:, places or [len(schema.columns)]].sum(axis=1)
    return times


def first_row_number(row: Array, schema: Schema) -> int:
    """Returns the number from which a log without times counts its rows, given its first stored row.

    It stays as the file grows or is renamed. It differs between files, so that short ones are not all alike.
    """
    digest = hashlib.blake2b(_by_name(row[None], schema).tobytes(), digest_size=3).digest()
    return int.from_bytes(digest, "little")


def _by_name(x: Array, schema: Schema) -> Array:
    names = [folded_name(column.name) for column in schema.columns]
    return x.take(np.argsort(names, kind="stable"), axis=1)


def read_table(
    path: Path,
    schema: Schema,
    omissions: Omissions | None = None,
    *,
    labelled: bool = True,
    cursor: Cursor | None = None,
) -> Iterator[Examples]:
    """Reads stored examples, a block at a time. Without labels, `y` holds each example's row number.

    What is left out goes to `omissions`, or else to the log. If labelled rows are split by blocks and have no
    time, `x` has one more column: the row's number in its log.
    """
    label = [Column(schema.label, schema.target, schema.label_names)] if labelled and schema.label else []
    needed = [column.name for column in (*schema.columns, *label) if labelled or column.cycles != ()]
    is_numbered = labelled and schema.block is not None and not (schema.time or schema.window)
    with open_csv(path, needed, omissions, schema.file_options, cursor) as layout:
        # A file from `pocketfed split` may hold a share of a log, so it says which rows those were.
        numbers = [Column(ROW_NUMBER, Scaling())] if is_numbered and ROW_NUMBER in layout.header else []
        numbers += _client_column(layout.header, schema)
        for block in _blocks(layout, schema, [*numbers, *label], labelled=labelled):
            y = np.zeros(len(block.rows)) if labelled else np.array(block.rows)
            y = block.values[:, -1] if label else y
            is_class = label and schema.target is None
            x = block.values[:, : len(schema.columns) + len(numbers)]
            if is_numbered and not numbers:
                number = first_row_number(x[0], schema) if layout.log_row is None else layout.log_row
                x, layout.log_row = np.column_stack([x, number + np.arange(len(x))]), number + len(x)
            yield Examples(x, positions(y, schema.label_names) if is_class else y)
    if omissions is None and cursor is None:
        layout.omissions.warn(path)


def _client_column(header: Iterable[str], schema: Schema) -> list[Column]:
    """A signal's rows are read with their client, if they name one, so that no window mixes two."""
    client = schema.window and schema.window.client
    return [Column(client)] if client and folded_name(client) in map(folded_name, header) else []


def _blocks(
    layout: CsvLayout, schema: Schema, others: Sequence[Column], *, labelled: bool
) -> Iterator[ValueBlock]:
    """Reads the schema's columns, then `others`. To predict, a time that makes no input may be absent."""
    present = set(map(folded_name, layout.header))
    absent = [
        at
        for at, column in enumerate(schema.columns)
        if not (labelled or schema.window) and column.cycles == () and folded_name(column.name) not in present
    ]
    # Where values are pooled, one that the plan does not list is nothing to warn of.
    columns = [
        Column(column.name) if column.pools else column
        for at, column in enumerate((*schema.columns, *others))
        if at not in absent
    ]
    names = {column.name for column in columns}
    blank_markers(layout, [each for each in schema.missing if each.column in names])
    labelled = labelled and bool(schema.label)
    for block in TableReader(layout, columns, schema.decimal, labelled=labelled, order=schema.date_order):
        if absent:
            values = np.insert(block.values, np.array(absent) - np.arange(len(absent)), math.nan, axis=1)
            yield dataclasses.replace(block, values=values)
        else:
            yield block


def read_records(records: Sequence[Mapping[str, object]], schema: Schema) -> Array:
    """Reads the stored inputs of rows that a program gives, each a mapping from column name to value."""
    given = set(map(folded_name, records[0]))
    client = _client_column(records[0], schema)
    needed = (
        each
        for each in schema.columns
        if each.cycles != () or schema.window or folded_name(each.name) in given
    )
    names = [each.name for each in (*needed, *client)]
    places = functools.cache(lambda *keys: find_columns([tidy(key) for key in keys], names))
    rows = []
    for number, record in enumerate(records):
        values = list(record.values())
        with explained(f"row {number}"):
            rows.append((number, ["" if values[at] is None else str(values[at]) for at in places(*record)]))
    layout = CsvLayout(names, ",", iter([rows]))
    (block,) = _blocks(layout, schema, client, labelled=False)
    layout.omissions.warn("the rows")
    return block.values


def to_csv(stored: Examples, schema: Schema, spellings: Mapping[float, str]) -> bytes:
    """Makes a file from which `read_table` gives `stored` again. An unknown code is left missing."""

    def cell(value: float, column: Column) -> str:
        if math.isnan(value):
            return ""
        if column.cycles is not None:
            return written(value)
        return as_cell(spellings.get(value, "")) if column.scaling is None else repr(value).removesuffix(".0")

    columns = [*schema.columns, Column(ROW_NUMBER, Scaling())][: stored.x.shape[1]]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([as_cell(name) for name in (*(column.name for column in columns), schema.label) if name])
    for values, label in zip(stored.x, stored.y.tolist(), strict=True):
        name = as_cell(schema.label_names[label]) if schema.label_names else repr(label)
        writer.writerow([*map(cell, values.tolist(), columns), *[name] * bool(schema.label)])
    return text.getvalue().encode(schema.encoding or "utf-8")


def _choose_columns(
    files: Sequence[Path], data: DataSettings, task: Task | None
) -> tuple[Schema, list[Column]]:
    """Returns a schema that has no classes and nothing fitted, and the client's column if there is one."""
    if task == "anomaly":
        data.refuse(("label", "classes"), "has no use in anomaly detection; drop the column of labels")
    elif data.label is None:
        raise PocketfedError(f"{files[0]} is a table, so data.label must name the column to predict")
    if data.label is not None and data.label == data.client:
        raise PocketfedError("the label and the client must be different columns")
    roles = [name for name in (data.label, data.client) if name is not None]
    if set(roles) & set(data.time_columns):
        raise PocketfedError("the time must be another column than the label and the client")
    if not data.time:
        data.refuse(("date_order",), "has no use without data.time")
    profiles = profile_columns(files, [*roles, *data.time_columns], data.drop, data.file_options)
    header = [profile.name for profile in profiles]
    with explained(files[0]):
        special, categorical = find_columns(header, roles), find_columns(header, data.categories)
        timed = find_columns(header, data.time_columns)
        owner = special[data.label is not None :]
        marked = [name for at, name in enumerate(header) if at not in (*owner, *timed)]
        missing = markers_for(data, marked)
        profiles = without_markers(profiles, missing)
        inputs = [
            Column(profile.name, cycles=())
            if at in timed
            else Column(profile.name, Scaling() if at not in categorical and profile.is_numeric else None)
            for at, profile in enumerate(profiles)
            if at not in special and profile.name != ROW_NUMBER
        ]
        if not inputs:
            raise PocketfedError("has no column left to learn from")
        orders = [profiles[at].date_order(data.date_order) for at in timed]
    label = ColumnProfile("", ()) if data.label is None else profiles[special[0]]
    seems_quantity = not data.classes and label.is_numeric and is_quantity(label.numbers, label.distinct)
    if is_regression := task == "regression" if task else seems_quantity:
        data.refuse(("classes",), "has no use in regression")
    schema = Schema(
        kind="table",
        columns=tuple(inputs),
        label=label.name,
        target=Scaling() if is_regression else None,
        decimal=data.decimal,
        time=tuple(header[at] for at in timed),
        date_order=next(filter(None, orders), None),
        missing=missing,
        is_anomaly=task == "anomaly",
    )
    return schema.opened_with(data.file_options), [Column(header[at]) for at in owner]


def _read_sample(
    files: Sequence[Path], schema: Schema, client: Sequence[Column]
) -> tuple[Array, Mapping[float, str], list[int]]:
    blocks, counts, spellings = [], [], dict[float, str]()
    others = [*client, Column(schema.label, schema.target)] if schema.label else client
    columns = [*schema.columns, *others]
    categorical = [at for at, column in enumerate(columns) if column.is_category]
    for path in files:
        counts.append(0)
        with open_csv(path, [column.name for column in columns], None, schema.file_options) as layout:
            for block in _blocks(layout, schema, others, labelled=True):
                if client and (unowned := np.isnan(block.values[:, len(schema.columns)])).any():
                    raise PocketfedError(
                        block.fault(
                            int(unowned.argmax()), len(schema.columns), client[0].name, "names no client"
                        )
                    )
                for cell in dict.fromkeys(cell for at in categorical for cell in block.cells[at]):
                    spellings.setdefault(category_code(cell), tidy(cell))
                blocks.append(block.values if schema.label else np.pad(block.values, ((0, 0), (0, 1))))
                counts[-1] += len(block.rows)
        layout.omissions.warn(path)
    if not blocks:
        raise PocketfedError(f"{files[0]} has no row with a value in {columns[-1].name!r}")
    return np.concatenate(blocks), spellings, counts
