"""A first look at a table, to tell what each of its columns holds."""

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.numbers import is_blank, is_number, read_number, shown_mark
from pocketfed.inputs.sheet import find_columns, open_sheet
from pocketfed.inputs.words import folded

MOST_NUMBERED_CLASSES = 20

_SURVEYED_CELLS = 2**18
_LEAST_SURVEYED_ROWS = 200
_WITH_UNIT = re.compile(r"(\S+) +\D{1,8}")


@dataclass(frozen=True, eq=False)
class Profile:
    """One column's cells in the rows that were surveyed."""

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

    @property
    def is_quantity(self) -> bool:
        """Whether, as a label, it calls for regression: it has fractions, or too many values for classes."""
        has_fractions = any(number % 1 for number in self.numbers)
        return self.is_numeric and (has_fractions or self.distinct > MOST_NUMBERED_CLASSES)


def survey(files: Sequence[Path], names: Sequence[str], drop: Sequence[str]) -> list[Profile]:
    """The first file's columns, less `drop`, from evenly spaced rows of all files. `names` are required."""
    header: list[str] = []
    kept: list[list[str]] = []
    seen, stride = 0, 1
    for path in files:
        with open_sheet(path, header or names) as sheet:
            if not sheet.header:
                continue
            if not header:
                needed = {sheet.header[at] for at in find_columns(sheet.header, names)}
                distinct = [name for name in dict.fromkeys(sheet.header) if name]
                dropped = {distinct[find_columns(distinct, [name])[0]] for name in drop} - needed
                if not (header := [name for name in distinct if name not in dropped]):
                    raise PocketfedError("has no column left to learn from")
            places = find_columns(sheet.header, header)
            for block in sheet.blocks:
                kept += [[cells[place] for place in places] for _, cells in block[-seen % stride :: stride]]
                seen += len(block)
                if len(kept) > max(_SURVEYED_CELLS // len(header), _LEAST_SURVEYED_ROWS):
                    kept, stride = kept[::2], stride * 2
    if not kept:
        raise PocketfedError(f"{files[0]} has no rows of data")
    return [Profile(name, cells) for name, cells in zip(header, zip(*kept, strict=True), strict=True)]
