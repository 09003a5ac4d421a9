"""Tells whether a sample's rows are in time order, and chooses the length of its validation blocks.

Neighbouring rows of a log are nearly copies. Split row by row, a model scores well by recalling the
neighbours of each validation row, and then fails on next week's data.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.formats.base import Source, recordings_of, rows_by_client
from pocketfed.inputs.formats.table import first_row_number, row_times
from pocketfed.inputs.formats.time_blocks import Role, block_roles

_BLOCKS = 5  # Of a smallish client. Fewer make a noisy score, and shorter ones leak.
_LEAST_PERIOD_ROWS = 25
_SIZEABLE_ROWS = 50  # A client with so many should have both training and validation rows.
_MOST_COMPARED_ROWS = 20_000
_LEAST_CHANGES = 20
_LABEL_CORRELATION = 0.2
_INPUT_CORRELATION = 0.5


def with_blocks(source: Source, data: DataSettings, holdout: float) -> Source:
    """Returns `source` set to be split by blocks, if it is a table in time order."""
    schema = source.schema
    if schema.window is not None:  # Its blocks depend on its windows.
        return source
    if data.split == "blocks" and (schema.kind != "table" or not holdout):
        raise PocketfedError('data.split = "blocks" needs a table, and a data.holdout above 0')
    if schema.kind != "table" or data.split == "random" or not holdout:
        data.refuse(("block",), "has no use unless validation rows are chosen by blocks")
        return source
    if not schema.time:
        recordings = recordings_of(source)
        if data.split is None and data.block is None and not _shows_order(source, recordings):
            return source
        x, numbers = source.examples.x, np.empty(len(source.examples))
        for rows in recordings:
            numbers[rows] = first_row_number(x[rows[0]], schema) + np.arange(len(rows))
        source = dataclasses.replace(
            source, examples=Examples(np.column_stack([x, numbers]), source.examples.y)
        )
    block = data.block or _choose_block(source, holdout)
    return dataclasses.replace(source, schema=dataclasses.replace(schema, block=block))


def _shows_order(source: Source, recordings: Sequence[Array]) -> bool:
    """Says whether a row resembles the one before it, in its label and in some input."""
    rows = np.concatenate(recordings)[:_MOST_COMPARED_ROWS]
    groups = np.repeat(np.arange(len(recordings)), list(map(len, recordings)))[: len(rows)]
    x, y = source.examples.x[rows], source.examples.y[rows]
    if source.schema.label_names:
        commonest = np.argsort(-np.bincount(y))[:10]
        # A file may hold one class only, so the label is compared across a client's files.
        owners = np.repeat(np.arange(len(clients := rows_by_client(source))), list(map(len, clients)))[
            : len(rows)
        ]
        label = float(np.mean([_autocorrelation(y == each, owners) for each in commonest]))
        # Rows that are only sorted by class resemble their neighbours no more than the rest of their class.
        groups = groups * len(source.schema.label_names) + y
    else:
        label = _autocorrelation(y, groups) if source.schema.label else 1.0
    # A column that changes only a few times, such as a year, shows sorting and no drift.
    numbers = (
        values
        for column, values in zip(source.schema.columns, x.T, strict=True)
        if column.scaling and np.count_nonzero(np.diff(values[~np.isnan(values)])) >= _LEAST_CHANGES
    )
    return bool(label > _LABEL_CORRELATION) and any(
        _autocorrelation(values, groups) > _INPUT_CORRELATION for values in numbers
    )


def _autocorrelation(values: Array, groups: Array) -> float:
    """Returns the rank correlation of neighbours within groups, less what chance could give."""
    known = ~np.isnan(values)
    _, index, counts = np.unique(values[known], return_inverse=True, return_counts=True)
    ranks, groups = (np.cumsum(counts) - counts / 2)[index], np.unique(groups[known], return_inverse=True)[1]
    ranks = ranks - (np.bincount(groups, ranks) / np.bincount(groups))[groups]
    follows = groups[1:] == groups[:-1]
    before, after = ranks[:-1][follows], ranks[1:][follows]
    spread = float(np.sqrt((before @ before) * (after @ after)))
    return float(before @ after / spread - 2 / np.sqrt(len(before))) if spread > 1e-6 else 0.0


def _choose_block(source: Source, holdout: float) -> float:
    times, clients = row_times(source.examples.x, source.schema), rows_by_client(source)
    steps = [np.diff(np.unique(times[rows][~np.isnan(times[rows])])) for rows in clients]
    if not any(map(len, steps)):  # Each client has one moment.
        steps = [np.diff(np.unique(times[~np.isnan(times)]))]
    if not (lengths := [len(each) + 1 for each in steps if len(each)]):
        raise PocketfedError('all rows have the same time; remove data.time, or set data.split = "random"')
    period = max(np.quantile(lengths, 0.25) / _BLOCKS, _LEAST_PERIOD_ROWS) * np.median(np.concatenate(steps))
    sizeable = [rows for rows in clients if len(rows) >= _SIZEABLE_ROWS]
    y = source.examples.y

    def faults(block: float) -> int:
        roles = block_roles(times, block, holdout)
        trains, validates = roles == Role.TRAINING, roles == Role.VALIDATION
        count = sum(not (trains[rows].any() and validates[rows].any()) for rows in sizeable)
        if source.schema.label_names:
            count += len(np.unique(y)) - len(np.unique(y[trains]))
        is_off = abs(validates.mean() - holdout) > min(holdout, 1 - holdout) / 3
        return int(count + is_off + len(times) * (not trains.any() or not validates.any()))

    tried = {}
    for shortening in range(24):
        block = float(f"{period * holdout * 0.85**shortening:.2g}")
        tried[block] = faults(block)
        if not tried[block]:
            break
    return min(tried, key=tried.__getitem__)
