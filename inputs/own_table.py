"""The user's own table, read before there is a schema to read it by."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import MAX_CLASSES, DataSettings
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.settings import Task
from pocketfed.inputs.fitting import words_of
from pocketfed.inputs.partitions import grouped
from pocketfed.inputs.sheet import find_columns, open_sheet
from pocketfed.inputs.source import Source
from pocketfed.inputs.survey import survey
from pocketfed.inputs.table import TableReader
from pocketfed.inputs.words import folded, in_order, positions, tidy, word_code
from pocketfed.runtime.schema import Column, Scaling, Schema


def load_table(files: Sequence[Path], data: DataSettings, task: Task | None) -> tuple[Source, list[int]]:
    """The table, and how many of its rows each file gave."""
    inputs, client, label = _choose_columns(files, data, task)
    values, spellings, counts = _read(files, [*inputs, *client, label], data, has_client=bool(client))
    y, names, owners = values[:, -1], tuple[str, ...](), None
    if label.scaling is None:
        names = class_names(words_of(y, spellings), data)
        y = positions(y, names)
    if client:
        clients = words_of(values[:, -2], spellings)
        owners = grouped(clients, positions(values[:, -2], clients))
    schema = Schema(
        kind="table",
        columns=tuple(inputs),
        label=label.name,
        label_names=names,
        target=label.scaling,
        decimal=data.decimal,
    )
    return Source(schema, Examples(values[:, : len(inputs)], y), None, owners, spellings), counts


def class_names(found: Sequence[str], data: DataSettings, *, exact: bool = False) -> tuple[str, ...]:
    """The classes that the experiment lists, which may include some that the sample lacks, or those found.

    Unless `exact`, the spellings of a word are one class.
    """
    key, shown = (str, str) if exact else (folded, tidy)
    names = tuple(map(shown, data.classes)) or in_order({key(name): shown(name) for name in found}.values())
    known = set(map(key, names))
    if len(known) < len(names):
        advice = "" if exact else " (letter case does not tell classes apart)"
        raise PocketfedError(f"data.classes names a class twice{advice}")
    for name in (*found, *names):
        if key(name) not in known:
            raise PocketfedError(f"the data has the class {name!r:.60}, which data.classes lacks")
        if name.splitlines() != [name] if exact else np.isnan(word_code(name)):
            reason = "is empty or has a line break" if exact else "stands for a missing value"
            raise PocketfedError(f"{name!r:.60} cannot name a class, since it {reason}")
    if not 2 <= len(names) <= MAX_CLASSES:
        raise PocketfedError(f"there must be 2 to {MAX_CLASSES:,} classes, but the data has {len(names):,}")
    return names


def _choose_columns(
    files: Sequence[Path], data: DataSettings, task: Task | None
) -> tuple[list[Column], list[Column], Column]:
    """The inputs, the client's column if there is one, and the label's."""
    if data.label is None:
        raise PocketfedError(f"{files[0]} is a table, so data.label must name the column to predict")
    if data.label == data.client:
        raise PocketfedError("the label and the client must be different columns")
    roles = [data.label] if data.client is None else [data.label, data.client]
    profiles = survey(files, roles, data.drop)
    header = [profile.name for profile in profiles]
    with explained(files[0]):
        special, worded = find_columns(header, roles), find_columns(header, data.categories)
        inputs = [
            Column(profile.name, Scaling() if at not in worded and profile.is_numeric else None)
            for at, profile in enumerate(profiles)
            if at not in special
        ]
        if not inputs:
            raise PocketfedError("has no column left to learn from")
    label = profiles[special[0]]
    is_quantity = task == "regression" if task else not data.classes and label.is_quantity
    if is_quantity:
        data.refuse(("classes",), "has no use in regression")
    client = [Column(header[at]) for at in special[1:]]
    return inputs, client, Column(label.name, Scaling() if is_quantity else None)


def _read(
    files: Sequence[Path], columns: Sequence[Column], data: DataSettings, *, has_client: bool
) -> tuple[Array, Mapping[float, str], list[int]]:
    blocks, counts, spellings = [], [], dict[float, str]()
    worded = [at for at, column in enumerate(columns) if column.scaling is None]
    for path in files:
        counts.append(0)
        with open_sheet(path, [column.name for column in columns]) as sheet:
            for block in TableReader(sheet, columns, data.decimal, labelled=True):
                if has_client and (unowned := np.isnan(block.values[:, -2])).any():
                    raise PocketfedError(
                        block.fault(int(unowned.argmax()), -2, columns[-2].name, "names no client")
                    )
                for cell in dict.fromkeys(cell for at in worded for cell in block.cells[at]):
                    spellings.setdefault(word_code(cell), tidy(cell))
                blocks.append(block.values)
                counts[-1] += len(block.rows)
        sheet.omissions.warn(path)
    if not blocks:
        raise PocketfedError(f"{files[0]} has no row with a value in {columns[-1].name!r}")
    return np.concatenate(blocks), spellings, counts
