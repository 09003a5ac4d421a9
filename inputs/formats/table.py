"""The table format: CSV and TSV files with a header, whose columns hold numbers or categories."""

import csv
import dataclasses
import functools
import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.base import Format, Source, UnlabelledBlock, fit_scaling, grouped, standardised
from pocketfed.inputs.formats.labels import class_names, is_quantity
from pocketfed.inputs.parsing.categories import (
    as_cell,
    category_code,
    folded_name,
    in_order,
    listed,
    positions,
    tidy,
)
from pocketfed.inputs.parsing.column_profile import profile_columns
from pocketfed.inputs.parsing.csv_layout import CsvLayout, Cursor, find_columns, open_csv
from pocketfed.inputs.parsing.csv_values import TableReader
from pocketfed.inputs.parsing.file_names import TABLE_SUFFIXES
from pocketfed.inputs.parsing.files import Omissions, OnFault, table_files
from pocketfed.runtime.schema import MAX_CATEGORIES, Column, Scaling, Schema


class TableFormat(Format):
    suffixes = TABLE_SUFFIXES
    expected = "a CSV or TSV file"
    settings = ("label", "client", "drop", "categories", "decimal", "classes")
    file_settings = ("encoding", "columns", "label_from", "name_pattern")
    split_suffix = ".csv"
    is_text = True

    def load(self, files: Sequence[Path], root: Path, data: DataSettings, task: Task | None) -> Source:
        inputs, client, label = _choose_columns(files, data, task)
        values, spellings, counts = _read_sample(files, [*inputs, *client, label], data)
        y, names, owners = values[:, -1], tuple[str, ...](), None
        if label.scaling is None:
            names = class_names(_categories_of(y, spellings), data)
            y = positions(y, names)
        if client:
            clients = _categories_of(values[:, -2], spellings)
            owners = grouped(clients, positions(values[:, -2], clients))
        schema = Schema(
            kind="table",
            columns=tuple(inputs),
            label=label.name,
            label_names=names,
            target=label.scaling,
            decimal=data.decimal,
        )
        return Source(schema, Examples(values[:, : len(inputs)], y), None, owners, spellings, counts)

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
        x, spellings = source.examples.x, source.spellings
        columns = [_fit_column(column, x[rows, at], spellings) for at, column in enumerate(schema.columns)]
        if not any(column.width for column in columns):
            raise PocketfedError("the training rows have no values in any input column")
        return dataclasses.replace(schema, columns=tuple(columns))

    def features(self, x: Array, schema: Schema) -> Array:
        """Scales numbers and one-hot encodes categories. Whatever is missing or unknown becomes 0."""
        columns = schema.columns
        starts = np.cumsum([0, *(column.width for column in columns)])
        encoded = np.zeros((len(x), starts[-1]), np.float32)
        scalings = {at: column.scaling for at, column in enumerate(columns) if column.scaling is not None}
        numbers = standardised(x[:, list(scalings)], list(scalings.values()))
        numbers[np.isnan(numbers)] = 0
        encoded[:, starts[list(scalings)]] = numbers
        for at, column in enumerate(columns):
            if column.scaling is None:
                found = positions(x[:, at], column.categories)
                rows = np.flatnonzero(found >= 0)
                encoded[rows, starts[at] + found[rows]] = 1
        return encoded

    def identity(self, x: Array, schema: Schema) -> Array:
        """Sorts the columns by name, so that their order in the sample does not matter."""
        names = [folded_name(column.name) for column in schema.columns]
        return x.take(np.argsort(names, kind="stable"), axis=1)

    def to_file(self, stored: Examples, schema: Schema, source: Source) -> bytes:
        return to_csv(stored, schema, source.spellings)

    def describe(self, source: Source) -> Iterator[str]:
        columns = source.schema.columns
        names = [column.name for column in columns if column.scaling is None]
        which = f" ({listed(names)})" if names else ""
        yield f"Input columns: {len(columns) - len(names):,} of numbers, {len(names):,} of categories{which}."
        if gaps := np.isnan(source.examples.x).any(axis=1).sum():
            yield f"Rows with missing cells: {gaps:,}. A missing number counts as its column's mean."


def read_table(
    path: Path,
    schema: Schema,
    omissions: Omissions | None = None,
    *,
    labelled: bool = True,
    cursor: Cursor | None = None,
) -> Iterator[Examples]:
    """Reads stored examples, a block at a time. Without labels, `y` holds each example's row number.

    What is left out goes to `omissions`, or else to the log.
    """
    label = Column(schema.label, schema.target, schema.label_names)
    columns = [*schema.columns, label] if labelled else schema.columns
    with open_csv(
        path, [column.name for column in columns], omissions, schema.file_options, cursor
    ) as layout:
        for block in TableReader(layout, columns, schema.decimal, labelled=labelled):
            y = block.values[:, -1] if labelled else np.array(block.rows)
            is_class = labelled and schema.target is None
            x = block.values[:, : len(schema.columns)]
            yield Examples(x, positions(y, schema.label_names) if is_class else y)
    if omissions is None and cursor is None:
        layout.omissions.warn(path)


def read_records(records: Sequence[Mapping[str, object]], schema: Schema) -> Array:
    """Reads the stored inputs of rows that a program gives, each a mapping from column name to value."""
    names = [column.name for column in schema.columns]
    places = functools.cache(lambda *keys: find_columns([tidy(key) for key in keys], names))
    rows = []
    for number, record in enumerate(records):
        values = list(record.values())
        with explained(f"row {number}"):
            rows.append((number, ["" if values[at] is None else str(values[at]) for at in places(*record)]))
    layout = CsvLayout(names, ",", iter([rows]))
    (block,) = TableReader(layout, schema.columns, schema.decimal, labelled=False)
    layout.omissions.warn("the rows")
    return block.values


def to_csv(stored: Examples, schema: Schema, spellings: Mapping[float, str]) -> bytes:
    """Makes a file from which `read_table` gives `stored` again. An unknown code is left missing."""

    def cell(value: float, column: Column) -> str:
        if math.isnan(value):
            return ""
        return as_cell(spellings.get(value, "")) if column.scaling is None else repr(value).removesuffix(".0")

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*(as_cell(column.name) for column in schema.columns), as_cell(schema.label)])
    for values, label in zip(stored.x, stored.y.tolist(), strict=True):
        name = as_cell(schema.label_names[label]) if schema.target is None else repr(label)
        writer.writerow([*map(cell, values.tolist(), schema.columns), name])
    return text.getvalue().encode(schema.encoding or "utf-8")


def _choose_columns(
    files: Sequence[Path], data: DataSettings, task: Task | None
) -> tuple[list[Column], list[Column], Column]:
    """Returns the inputs, the client's column if there is one, and the label's."""
    if data.label is None:
        raise PocketfedError(f"{files[0]} is a table, so data.label must name the column to predict")
    if data.label == data.client:
        raise PocketfedError("the label and the client must be different columns")
    roles = [data.label] if data.client is None else [data.label, data.client]
    profiles = profile_columns(files, roles, data.drop, data.file_options)
    header = [profile.name for profile in profiles]
    with explained(files[0]):
        special, categorical = find_columns(header, roles), find_columns(header, data.categories)
        inputs = [
            Column(profile.name, Scaling() if at not in categorical and profile.is_numeric else None)
            for at, profile in enumerate(profiles)
            if at not in special
        ]
        if not inputs:
            raise PocketfedError("has no column left to learn from")
    label = profiles[special[0]]
    seems_quantity = not data.classes and label.is_numeric and is_quantity(label.numbers, label.distinct)
    if is_regression := task == "regression" if task else seems_quantity:
        data.refuse(("classes",), "has no use in regression")
    client = [Column(header[at]) for at in special[1:]]
    return inputs, client, Column(label.name, Scaling() if is_regression else None)


def _read_sample(
    files: Sequence[Path], columns: Sequence[Column], data: DataSettings
) -> tuple[Array, Mapping[float, str], list[int]]:
    blocks, counts, spellings = [], [], dict[float, str]()
    categorical = [at for at, column in enumerate(columns) if column.scaling is None]
    for path in files:
        counts.append(0)
        with open_csv(path, [column.name for column in columns], None, data.file_options) as layout:
            for block in TableReader(layout, columns, data.decimal, labelled=True):
                if data.client is not None and (unowned := np.isnan(block.values[:, -2])).any():
                    raise PocketfedError(
                        block.fault(int(unowned.argmax()), -2, columns[-2].name, "names no client")
                    )
                for cell in dict.fromkeys(cell for at in categorical for cell in block.cells[at]):
                    spellings.setdefault(category_code(cell), tidy(cell))
                blocks.append(block.values)
                counts[-1] += len(block.rows)
        layout.omissions.warn(path)
    if not blocks:
        raise PocketfedError(f"{files[0]} has no row with a value in {columns[-1].name!r}")
    return np.concatenate(blocks), spellings, counts


def _categories_of(codes: Array, spellings: Mapping[float, str]) -> tuple[str, ...]:
    return in_order(spellings[code] for code in np.unique(codes[~np.isnan(codes)]).tolist())


def _fit_column(column: Column, values: Array, spellings: Mapping[float, str]) -> Column:
    if column.scaling is not None:
        return Column(column.name, fit_scaling(values))
    categories = _categories_of(values, spellings)
    if len(categories) > MAX_CATEGORIES:
        raise PocketfedError(
            f"column {column.name!r:.60} holds {len(categories):,} different words, and a category may have "
            f"{MAX_CATEGORIES:,}; add it to data.drop"
        )
    return Column(column.name, categories=categories)
