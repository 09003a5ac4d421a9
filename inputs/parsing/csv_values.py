"""Converts a table's cells to floats: numbers as they are, and categories as their codes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.data_settings import DateOrder, DecimalMark
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.inputs.parsing.categories import category_code, folded, positions
from pocketfed.inputs.parsing.clean_chunks import HAS_STRICT_INTEGERS, parse_clean
from pocketfed.inputs.parsing.csv_layout import CsvLayout, find_columns
from pocketfed.inputs.parsing.csv_rows import CsvRow
from pocketfed.inputs.parsing.markers import marked_rows
from pocketfed.inputs.parsing.numbers import LARGEST, is_blank, read_number, read_numbers, shown_mark
from pocketfed.inputs.parsing.times import TimeReader, from_unix
from pocketfed.runtime.schema import Column


@dataclass(frozen=True, eq=False)
class ValueBlock:
    """Consecutive rows of a table. A missing cell is NaN."""

    rows: Sequence[int]
    values: Array
    cells: Sequence[Sequence[str]]  # Column by column. Those of a column of numbers may be left out.

    def fault(self, row: int, at: int, column: str, complaint: str) -> str:
        return f"row {self.rows[row]}, column {column!r:.60}: {self.cells[at][row].strip()!r:.60} {complaint}"


class TableReader:
    """Reads `columns` of one layout. With `labelled`, rows that lack the last, the label, are left out.

    Where a column lists categories, any other value counts as missing or, in the label, as damage.
    """

    def __init__(
        self,
        layout: CsvLayout,
        columns: Sequence[Column],
        decimal: DecimalMark | None,
        *,
        labelled: bool,
        order: DateOrder | None = None,
    ) -> None:
        self._layout, self._columns, self._decimal, self._labelled = layout, columns, decimal, labelled
        self._places = (
            find_columns(layout.header, [column.name for column in columns]) if layout.header else []
        )
        self._marks, self._times = layout.marks, layout.times
        for at, column in enumerate(columns):
            if column.cycles is not None and at not in self._times:
                self._times[at] = TimeReader(order, wall_clock=True)
        self._has_whole_times: dict[int, bool] = {}  # By column, in the last cells that were looked at.
        self._faults: dict[int, str] = {}  # Of the rows of the block that is being read.

    def __iter__(self) -> Iterator[ValueBlock]:
        for text in self._layout.chunks:
            if (block := self._read_clean(text)) is None:
                yield from self._read_carefully(self._layout.rows.read(text))
            elif (block := self._valid_part(block)).rows:
                yield block
        yield from self._read_carefully(self._layout.blocks)

    def _read_carefully(self, blocks: Iterable[list[CsvRow]]) -> Iterator[ValueBlock]:
        for rows in blocks:
            for place, markers in self._layout.markers.items():
                for row in marked_rows([cells[place] for _, cells in rows], markers):
                    rows[row][1][place] = ""
            kept = self._with_labels(rows) if self._labelled else rows
            if kept and (block := self._valid_part(self._read(kept))).rows:
                yield block

    def _read_clean(self, text: str) -> ValueBlock | None:
        """Reads a chunk several times faster, unless it needs more than converting its cells."""
        rows, width = self._layout.rows, len(self._layout.rows.dialect.header)
        types = {place: self._clean_type(at) for at, place in enumerate(self._places) if place < width}
        if (parsed := parse_clean(text, rows, types)) is None:
            return None
        count = len(next(iter(parsed.values())))
        values, cells = np.zeros((count, len(self._places)), order="F"), list[list[str]]()
        for at, place in enumerate(self._places):
            if types.get(place, object) is object:
                cells.append(parsed[place].tolist() if place < width else [rows.added[place - width]] * count)
                for row in marked_rows(cells[at], self._layout.markers.get(place, ())):
                    cells[at][row] = ""
            else:
                cells.append([])
                values[:, at] = from_unix(parsed[place].astype(float)) if at in self._times else parsed[place]
        lacks_label = self._labelled and (self._blanks(cells[-1]) or np.isnan(values[:, -1]).any())
        if lacks_label or (np.abs(values) > LARGEST).any():
            return None
        values = np.add(values, 0.0, order="C")
        values[np.isnan(values)] = np.nan  # As in `_numbers`, equal rows must have equal bits.
        block = ValueBlock(range(rows.next_number, rows.next_number + count), values, cells)
        rows.skip(text, count)
        return self._converted(block)

    def _clean_type(self, at: int) -> type:
        """Returns what NumPy may parse a column as. Until it has shown a decimal mark, it must show none."""
        is_marked = self._places[at] in self._layout.markers
        if self._has_whole_times.get(at) and HAS_STRICT_INTEGERS and not is_marked:
            return np.int64
        if self._columns[at].scaling is None or self._marks.get(at) == "," or is_marked:
            return object
        return np.float64 if at in self._marks else np.int64 if HAS_STRICT_INTEGERS else object

    def _blanks(self, labels: Iterable[str]) -> set[str]:
        if self._columns[-1].scaling is None:
            return {label for label in set(labels) if math.isnan(category_code(label))}
        return {label for label in set(labels) if not label[-1:].isdigit() and is_blank(label)}

    def _with_labels(self, rows: list[CsvRow]) -> list[CsvRow]:
        place = self._places[-1]
        blanks = self._blanks(cells[place] for _, cells in rows)
        kept = [row for row in rows if row[1][place] not in blanks] if blanks else rows
        if blanks:
            self._layout.unlabelled += len(rows) - len(kept)
            remark = f"rows left out for having no {self._columns[-1].name!r}: {self._layout.unlabelled:,}"
            self._layout.omissions.remark(remark, topic="unlabelled")
        return kept

    def _read(self, rows: list[CsvRow]) -> ValueBlock:
        numbers, records = zip(*rows, strict=True)
        every_column = list(zip(*records, strict=True))
        cells = [every_column[place] for place in self._places]
        return self._converted(ValueBlock(numbers, np.empty((len(rows), len(cells))), cells))

    def _converted(self, block: ValueBlock) -> ValueBlock:
        """Fills in the values of each column whose cells the block has."""
        cells = block.cells
        unsettled = [
            at
            for at, column in enumerate(self._columns)
            if column.scaling is not None and at not in self._marks and _has_mark("".join(cells[at]))
        ]
        self._marks |= {at: mark for at in unsettled if (mark := shown_mark(cells[at]))}
        self._marks |= {at: self._assumed_mark(block, at) for at in unsettled if at not in self._marks}
        for at, column in enumerate(self._columns):
            if cells[at]:
                read = self._seconds if at in self._times else self._numbers
                block.values[:, at] = _codes(cells[at]) if column.is_category else read(block, at)
        return block

    def _valid_part(self, block: ValueBlock) -> ValueBlock:
        omissions, faults = self._layout.omissions, self._faults
        for at, column in enumerate(self._columns):
            if column.categories:
                self._check_categories(block, at)
        for row in sorted(faults):
            omissions.damage(faults[row])
        last = len(block.rows) - 1
        if omissions.tolerant and last not in faults and self._may_be_cut(block):
            faults[last] = f"row {block.rows[last]} may be cut short, since no newline ends it"
            omissions.damage(faults[last], topic="last row")
        if not faults:
            return block
        kept, self._faults = [row for row in range(last + 1) if row not in faults], {}
        cells = [[column[row] for row in kept] if column else () for column in block.cells]
        return ValueBlock([block.rows[row] for row in kept], block.values[kept], cells)

    def _check_categories(self, block: ValueBlock, at: int) -> None:
        column, codes, omissions = self._columns[at], block.values[:, at], self._layout.omissions
        new = np.flatnonzero((positions(codes, column.categories) < 0) & ~np.isnan(codes)).tolist()
        if new and self._labelled and at == len(self._columns) - 1:
            complaint = f"is not among the classes {list(column.categories)!r:.200}"
            self._faults |= {row: block.fault(row, at, column.name, complaint) for row in new}
        elif new and (topic := f"column {at}") not in omissions.remarks:
            complaint = "is not among the plan's categories; such cells count as missing"
            omissions.remark(block.fault(new[0], at, column.name, complaint), topic=topic)

    def _may_be_cut(self, block: ValueBlock) -> bool:
        """Says whether the file ends in a cell that is read, and could be the start of another value."""
        place = len(self._layout.rows.dialect.header) - 1
        if block.rows[-1] != self._layout.rows.unended_row or place not in self._places:
            return False
        at = self._places.index(place)
        cell = folded(block.cells[at][-1])
        return [word for word in map(folded, self._columns[at].categories) if word.startswith(cell)] != [cell]

    def _assumed_mark(self, block: ValueBlock, at: int) -> DecimalMark:
        """Chooses the decimal mark of a column in which every mark could also set off thousands."""
        if len(elsewhere := set(self._marks.values())) == 1:
            return elsewhere.pop()
        row = next(row for row, cell in enumerate(block.cells[at]) if _has_mark(cell))
        cell, separator = block.cells[at][row], self._layout.separator
        usual = "." in cell and (separator == "," or (separator != ";" and self._decimal is None))
        if usual or read_number(cell, ".") is None:
            return "."
        if self._decimal is None:
            advice = 'may have decimals or thousands; set data.decimal to "," or "."'
            raise PocketfedError(block.fault(row, at, self._columns[at].name, advice))
        return self._decimal

    def _seconds(self, block: ValueBlock, at: int) -> Array:
        name = self._columns[at].name
        self._has_whole_times[at] = all(map(str.isdecimal, block.cells[at]))
        with explained(f"column {name!r:.60}"):
            seconds = self._times[at].read(block.cells[at])
        for row in np.flatnonzero(np.isinf(seconds)).tolist():
            self._faults.setdefault(row, block.fault(row, at, name, "is not a date or a time"))
        return seconds

    def _numbers(self, block: ValueBlock, at: int) -> Array:
        mark = self._marks.get(at, ".")
        values = read_numbers(block.cells[at], mark)
        for row in np.flatnonzero(np.abs(values) > LARGEST).tolist():
            complaint = "is not a number"
            if read_number(block.cells[at][row], mark) is not None:
                complaint = "is too large"
            elif shown_mark([block.cells[at][row]]):
                complaint = f"does not mark its decimals with {mark!r}, as the rest of the column does"
            self._faults.setdefault(row, block.fault(row, at, self._columns[at].name, complaint))
        return np.where(np.isnan(values), np.nan, values + 0.0)  # Equal rows must have equal bits: no -0.0.


def _codes(cells: Sequence[str]) -> Array:
    known = {cell: category_code(cell) for cell in set(cells)}
    return np.fromiter(map(known.__getitem__, cells), np.float64, len(cells))


def _has_mark(text: str) -> bool:
    return "." in text or "," in text
