"""Blanks the cells that hold a logger's own marker for "missing", such as -200 or ERR."""

from collections.abc import Sequence

import numpy as np

from pocketfed.core.data_settings import DataSettings
from pocketfed.inputs.parsing.categories import folded, folded_name
from pocketfed.inputs.parsing.column_profile import ColumnProfile
from pocketfed.inputs.parsing.csv_layout import CsvLayout, find_columns
from pocketfed.inputs.parsing.numbers import is_number, read_number, read_numbers, shown_mark
from pocketfed.runtime.schema import Markers


def markers_for(data: DataSettings, columns: Sequence[str]) -> tuple[Markers, ...]:
    """Returns `data.missing` for each of `columns` that it applies to."""
    given = data.missing if isinstance(data.missing, dict) else dict.fromkeys(columns, data.missing)
    dropped = set(map(folded_name, data.drop)) - set(map(folded_name, columns))
    given = {name: values for name, values in given.items() if values and folded_name(name) not in dropped}
    return tuple(
        Markers(columns[at], tuple(str(value).removesuffix(".0") for value in values))
        for at, values in zip(find_columns(columns, given), given.values(), strict=True)
    )


def without_markers(profiles: Sequence[ColumnProfile], markers: Sequence[Markers]) -> list[ColumnProfile]:
    """Blanks the markers among sampled cells."""
    cells = {profile.name: list(profile.cells) for profile in profiles}
    for each in markers:
        for row in marked_rows(cells[each.column], each.values):
            cells[each.column][row] = ""
    return [ColumnProfile(name, column) for name, column in cells.items()]


def blank_markers(layout: CsvLayout, markers: Sequence[Markers]) -> None:
    """Has each marker in `layout` read as an empty cell. A number matches by value: -200 is -200,0."""
    if markers and layout.header:
        places = find_columns(layout.header, [each.column for each in markers])
        layout.markers = {place: each.values for place, each in zip(places, markers, strict=True)}


def marked_rows(cells: Sequence[str], values: Sequence[str]) -> list[int]:
    rows: list[int] = []
    if numbers := [read_number(value, shown_mark([value]) or ".") for value in values if is_number(value)]:
        found = read_numbers(cells, shown_mark(cells) or ".")
        rows += np.flatnonzero(np.isin(found, np.array(numbers))).tolist()
    if words := {folded(value) for value in values if not is_number(value)}:
        spellings = {cell for cell in set(cells) if folded(cell) in words}
        rows += [row for row, cell in enumerate(cells) if cell in spellings]
    return rows
