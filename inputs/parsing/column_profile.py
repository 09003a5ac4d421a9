"""Samples the rows of a table, to tell what each of its columns holds."""

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pocketfed.core.data_settings import DateOrder
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.file_options import FileOptions
from pocketfed.inputs.parsing.categories import folded
from pocketfed.inputs.parsing.csv_layout import find_columns, open_csv
from pocketfed.inputs.parsing.numbers import is_blank, is_number, read_number, shown_mark
from pocketfed.inputs.parsing.times import TimeReader, is_timestamp

_SAMPLED_CELLS = 2**18
_LEAST_SAMPLED_ROWS = 200
_WITH_UNIT = re.compile(r"(\S+) +\D{1,8}")


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """One column's cells in the rows that were sampled."""

    name: str
    cells: Sequence[str]

    @cached_property
    def filled(self) -> collections.Counter[str]:
        counts = collections.Counter(self.cells)
        return collections.Counter({cell: count for cell, count in counts.items() if not is_blank(cell)})

    @cached_property
    def distinct(self) -> int:
        return len(set(map(folded, self.filled)))

    @cached_property
    def numeric_share(self) -> float:
        """How much of the column was meant as numbers. "12 kg" was, and must not pass for a category."""
        meant = sum(
            count
            for cell, count in self.filled.items()
            if is_number(cell) or ((unit := _WITH_UNIT.fullmatch(cell.strip())) and is_number(unit[1]))
        )
        return meant / self.filled.total() if self.filled else 1.0

    @property
    def is_numeric(self) -> bool:
        return self.numeric_share > 0.5

    @cached_property
    def numbers(self) -> list[float]:
        mark = shown_mark(list(self.filled)) or "."
        known = {cell: value for cell in self.filled if (value := read_number(cell, mark)) is not None}
        return [known[cell] for cell in self.cells if cell in known]

    @cached_property
    def holds_timestamps(self) -> bool:
        dated = sum(count for cell, count in self.filled.items() if is_timestamp(cell))
        return dated > self.filled.total() / 2

    def date_order(self, setting: DateOrder | None) -> DateOrder | None:
        """Returns the order of day and month that the cells show or, if they show none, `setting`."""
        reader = TimeReader(setting)
        with explained(f"column {self.name!r:.60}"):
            reader.read(self.cells)
            if setting not in (None, reader.order):
                raise PocketfedError(f'its dates are {reader.order}, but data.date_order is "{setting}"')
        return reader.order


def profile_columns(
    files: Sequence[Path], names: Sequence[str], drop: Sequence[str], options: FileOptions | None = None
) -> list[ColumnProfile]:
    """Profiles the first file's columns, less `drop`, from rows of all files. `names` are required."""
    header: list[str] = []
    kept: list[list[str]] = []
    seen, stride = 0, 1
    for path in files:
        with open_csv(path, header or names, None, options) as layout:
            if not layout.header:
                continue
            if not header:
                needed = {layout.header[at] for at in find_columns(layout.header, names)}
                distinct = [name for name in dict.fromkeys(layout.header) if name]
                dropped = {distinct[find_columns(distinct, [name])[0]] for name in drop} - needed
                if not (header := [name for name in distinct if name not in dropped]):
                    raise PocketfedError("has no column left to learn from")
            places = find_columns(layout.header, header)
            for block in layout.blocks:
                kept += [[cells[place] for place in places] for _, cells in block[-seen % stride :: stride]]
                seen += len(block)
                if len(kept) > max(_SAMPLED_CELLS // len(header), _LEAST_SAMPLED_ROWS):
                    kept, stride = kept[::2], stride * 2
    if not kept:
        raise PocketfedError(f"{files[0]} has no rows of data")
    return [ColumnProfile(name, cells) for name, cells in zip(header, zip(*kept, strict=True), strict=True)]
