"""Filling in a schema's scalings and categories from the training rows, and from no others."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.source import Source
from pocketfed.inputs.words import in_order
from pocketfed.runtime.schema import MAX_CATEGORIES, Column, Scaling, Schema


def fitted(schema: Schema, source: Source, rows: Array) -> Schema:
    x, y = source.examples.x, source.examples.y
    columns = [_column(column, x[rows, at], source.spellings) for at, column in enumerate(schema.columns)]
    if columns and not any(column.width for column in columns):
        raise PocketfedError("the training rows have no values in any input column")
    channels = x.reshape(len(x), -1, len(schema.channels)) if schema.channels else x
    outputs = y[rows].reshape(-1, len(schema.targets)).T if schema.targets else ()
    return dataclasses.replace(
        schema,
        columns=tuple(columns),
        channels=tuple(_scaling(channels[rows, :, at]) for at in range(len(schema.channels))),
        target=schema.target and _scaling(y[rows]),
        targets=tuple(map(_scaling, outputs)),
    )


def words_of(codes: Array, spellings: Mapping[float, str]) -> tuple[str, ...]:
    return in_order(spellings[code] for code in np.unique(codes[~np.isnan(codes)]).tolist())


def _column(column: Column, values: Array, spellings: Mapping[float, str]) -> Column:
    if column.scaling is not None:
        return Column(column.name, _scaling(values))
    categories = words_of(values, spellings)
    if len(categories) > MAX_CATEGORIES:
        raise PocketfedError(
            f"column {column.name!r:.60} holds {len(categories):,} different words, and a category may have "
            f"{MAX_CATEGORIES:,}; add it to data.drop"
        )
    return Column(column.name, categories=categories)


def _scaling(values: Array) -> Scaling:
    known = values[np.isfinite(values)].astype(np.float64)
    if not known.size:
        return Scaling()
    # Rounding leaves equal values a tiny deviation, which would magnify any other value enormously.
    deviation = float(known.std()) if known.min() < known.max() else 0.0
    return Scaling(float(known.mean()), deviation or 1.0)
