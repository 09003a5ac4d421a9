"""Looks at all of a table's values, for markers of missing cells and for columns that would mislead."""

import re

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.inputs.formats.base import Source
from pocketfed.inputs.parsing.numbers import read_numbers
from pocketfed.starter.association import explained_share

_FEW_VALUES = 50
_SERIAL_DAYS = (32_874, 73_051)  # 1990 and 2100, as spreadsheets number days.
# Nines, round negative numbers, the limits of integer types, and a thermometer's -127.
_MARKER = re.compile(
    r"-?9{2,}(\.9+)?|-9|-1|-[1-9]0{2,}|-12[78]|255|-?3276[78]|65535|-?214748364[78]|4294967295"
)


def find_markers(source: Source) -> dict[str, tuple[float, ...]]:
    """Finds, by column, numbers such as -200 that recur and lie far beyond all the others."""
    schema, y = source.schema, source.examples.y
    columns = {
        column.name: values
        for column, values in zip(schema.columns, source.examples.x.T, strict=True)
        if column.scaling is not None
    }
    if schema.label:
        columns[schema.label] = read_numbers(schema.label_names, ".")[y] if schema.label_names else y
    apart = {name: _apart(values) for name, values in columns.items()}
    markers = {value for found in apart.values() for value, count in found.items() if count >= 3}
    chosen = {name: tuple(value for value in found if value in markers) for name, found in apart.items()}
    return {name: values for name, values in chosen.items() if values}


def _apart(values: Array) -> dict[float, int]:
    """Counts the values at either end that look like markers, and that a wide gap parts from the rest."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    found: dict[float, int] = {}
    for ordered, times in (distinct, counts), (distinct[::-1], counts[::-1]):
        for at, value in enumerate(ordered[: min(3, max(len(ordered) - 2, 0))].tolist()):
            if not _MARKER.fullmatch(repr(value).removesuffix(".0")):
                break
            steps = np.abs(np.diff(ordered[at : at + 12]))
            # Measurements may pile up at -1, as a cosine does, but then others are negative too.
            if steps[0] >= 9 * np.median(steps[1:]) and (value != -1 or ordered[at + 1] >= 0):
                found |= dict(zip(ordered[: at + 1].tolist(), times[: at + 1].tolist(), strict=True))
    return found


def useless_columns(source: Source) -> dict[str, str]:
    """Finds the columns to leave out, each with a reason that completes "it ..."."""
    constant, misleading = {}, {}
    for at, column in enumerate(source.schema.columns):
        values = source.examples.x[:, at]
        known = values[~np.isnan(values)]
        if column.cycles is not None:
            continue
        if not len(known):
            constant[column.name] = "is empty"
        elif known.min() == known.max() and (column.scaling is not None or len(known) == len(values)):
            constant[column.name] = "never changes"
        elif column.scaling is not None and (reason := _why_misleading(source, at, known)):
            misleading[column.name] = reason
    # A model needs some input, and a lone column that counts up may well be it.
    return constant | misleading if len(constant | misleading) < len(source.schema.columns) else constant


def _why_misleading(source: Source, at: int, known: Array) -> str | None:
    """A column that looks like a counter, a clock or an id is kept if it says something of the label."""
    distinct, steps = len(np.unique(known)), np.diff(known)
    if distinct <= min(_FEW_VALUES, max(len(known) / 2, 9)):
        return None
    is_whole, step = not (known % 1).any(), np.median(steps)
    is_range = is_whole and distinct == len(known) == np.ptp(known) + 1
    counts = is_range or (is_whole and step > 0 and (steps == step).mean() > 0.9)
    if counts and distinct == len(known):
        return None if _is_trend(source, at) else "counts the rows"
    if counts:
        reason = "counts the rows"
    elif (steps >= 0).all():
        reason = "only ever rises, like a clock"
        if _SERIAL_DAYS[0] < known[0] and known[-1] < _SERIAL_DAYS[1]:
            reason += " (if these are a spreadsheet's dates, save them formatted as dates to use them)"
    elif is_whole and distinct == len(known) and np.median(known) > 10_000:
        reason = "is a different whole number in every row, like an id"
    else:
        return None
    return None if source.schema.label and explained_share(source, at) > (0.2 if counts else 0.02) else reason


def _is_trend(source: Source, at: int) -> bool:
    """Says whether a quantity moves with a row counter, other than because the rows were sorted by it."""
    if source.schema.label_names or not source.schema.label:
        return False
    steps = np.diff(source.examples.y[np.argsort(source.examples.x[:, at])])
    is_sorted = ((steps >= 0).all() or (steps <= 0).all()) and not np.allclose(steps, steps[0])
    return not is_sorted and abs(np.corrcoef(np.arange(len(steps) + 1), np.cumsum([0, *steps]))[0, 1]) > 0.7
