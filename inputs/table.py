"""Reading a table's cells as stored examples: numbers as they are, and words as their codes."""

import csv
import functools
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DecimalMark
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.inputs.numbers import LARGEST, is_blank, read_number, read_numbers, shown_mark
from pocketfed.inputs.omissions import Omissions
from pocketfed.inputs.sheet import Row, Sheet, find_columns, open_sheet
from pocketfed.inputs.words import as_cell, folded, positions, tidy, word_code
from pocketfed.runtime.schema import Column, Schema


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive rows of a table. A missing cell is NaN."""

    rows: Sequence[int]
    values: Array
    cells: Sequence[Sequence[str]]  # Column by column.

    def fault(self, row: int, at: int, column: str, complaint: str) -> str:
        return f"row {self.rows[row]}, column {column!r:.60}: {self.cells[at][row]!r:.60} {complaint}"


class TableReader:
    """Reads `columns` of one sheet. With `labelled`, rows that lack the last, the label, are left out.

    A word must be among its column's categories, if it has any: else it is missing or, as a label, damaged.
    """

    def __init__(
        self, sheet: Sheet, columns: Sequence[Column], decimal: DecimalMark | None, *, labelled: bool
    ) -> None:
        self._sheet, self._columns, self._decimal, self._labelled = sheet, columns, decimal, labelled
        self._places = find_columns(sheet.header, [column.name for column in columns]) if sheet.header else []
        self._marks: dict[int, DecimalMark] = {}
        self._unlabelled = 0
        self._faults: dict[int, str] = {}  # Of the rows of the block that is being read.

    def __iter__(self) -> Iterator[Block]:
        for rows in self._sheet.blocks:
            kept = self._with_labels(rows) if self._labelled else rows
            if kept and (block := self._sound_part(self._read(kept))).rows:
                yield block

    def _with_labels(self, rows: list[Row]) -> list[Row]:
        place, is_word = self._places[-1], self._columns[-1].scaling is None
        labels = {cells[place] for _, cells in rows}
        if is_word:
            blanks = {label for label in labels if math.isnan(word_code(label))}
        else:
            blanks = {label for label in labels if not label[-1:].isdigit() and is_blank(label)}
        kept = [row for row in rows if row[1][place] not in blanks] if blanks else rows
        if blanks:
            self._unlabelled += len(rows) - len(kept)
            remark = f"rows left out for having no {self._columns[-1].name!r}: {self._unlabelled:,}"
            self._sheet.omissions.remark(remark, topic="unlabelled")
        return kept

    def _read(self, rows: list[Row]) -> Block:
        numbers, records = zip(*rows, strict=True)
        every_column = list(zip(*records, strict=True))
        cells = [every_column[place] for place in self._places]
        block = Block(numbers, np.empty((len(rows), len(cells))), cells)
        unsettled = [
            at
            for at, column in enumerate(self._columns)
            if column.scaling is not None and at not in self._marks and _has_mark("".join(cells[at]))
        ]
        self._marks |= {at: mark for at in unsettled if (mark := shown_mark(cells[at]))}
        self._marks |= {at: self._assumed_mark(block, at) for at in unsettled if at not in self._marks}
        for at, column in enumerate(self._columns):
            is_word = column.scaling is None
            block.values[:, at] = list(map(word_code, cells[at])) if is_word else self._numbers(block, at)
        return block

    def _sound_part(self, block: Block) -> Block:
        omissions, faults = self._sheet.omissions, self._faults
        for at, column in enumerate(self._columns):
            if column.categories:
                self._check_words(block, at)
        for row in sorted(faults):
            omissions.damage(faults[row])
        last = len(block.rows) - 1
        if omissions.tolerant and last not in faults and self._may_be_cut(block):
            faults[last] = f"row {block.rows[last]} may be cut short, since no newline ends it"
            omissions.damage(faults[last], topic="last row")
        if not faults:
            return block
        kept, self._faults = [row for row in range(last + 1) if row not in faults], {}
        cells = [[column[row] for row in kept] for column in block.cells]
        return Block([block.rows[row] for row in kept], block.values[kept], cells)

    def _check_words(self, block: Block, at: int) -> None:
        column, codes, omissions = self._columns[at], block.values[:, at], self._sheet.omissions
        new = np.flatnonzero((positions(codes, column.categories) < 0) & ~np.isnan(codes)).tolist()
        if new and self._labelled and at == len(self._columns) - 1:
            complaint = f"is not among the classes {list(column.categories)!r:.200}"
            self._faults |= {row: block.fault(row, at, column.name, complaint) for row in new}
        elif new and (topic := f"column {at}") not in omissions.remarks:
            complaint = "is not among the plan's categories; such cells count as missing"
            omissions.remark(block.fault(new[0], at, column.name, complaint), topic=topic)

    def _may_be_cut(self, block: Block) -> bool:
        """Whether the file ends in a cell that is read, and that could be the start of another value."""
        place = len(self._sheet.header) - 1
        if block.rows[-1] != self._sheet.unended_row or place not in self._places:
            return False
        at = self._places.index(place)
        cell = folded(block.cells[at][-1])
        return [word for word in map(folded, self._columns[at].categories) if word.startswith(cell)] != [cell]

    def _assumed_mark(self, block: Block, at: int) -> DecimalMark:
        """The decimal mark of a column in which every mark could also set off thousands."""
        if len(elsewhere := set(self._marks.values())) == 1:
            return elsewhere.pop()
        row = next(row for row, cell in enumerate(block.cells[at]) if _has_mark(cell))
        cell, separator = block.cells[at][row], self._sheet.separator
        usual = "." in cell and (separator == "," or (separator != ";" and self._decimal is None))
        if usual or read_number(cell, ".") is None:
            return "."
        if self._decimal is None:
            advice = 'may have decimals or thousands; set data.decimal to "," or "."'
            raise PocketfedError(block.fault(row, at, self._columns[at].name, advice))
        return self._decimal

    def _numbers(self, block: Block, at: int) -> Array:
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


def read_table(
    path: Path, schema: Schema, omissions: Omissions | None = None, *, labelled: bool = True
) -> Iterator[Examples]:
    """Stored examples, a block at a time. Without labels, `y` holds each example's row number.

    What is left out goes to `omissions`, or else to the log.
    """
    label = Column(schema.label, schema.target, schema.label_names)
    columns = [*schema.columns, label] if labelled else schema.columns
    with open_sheet(path, [column.name for column in columns], omissions) as sheet:
        for block in TableReader(sheet, columns, schema.decimal, labelled=labelled):
            y = block.values[:, -1] if labelled else np.array(block.rows)
            is_class = labelled and schema.target is None
            x = block.values[:, : len(schema.columns)]
            yield Examples(x, positions(y, schema.label_names) if is_class else y)
    if omissions is None:
        sheet.omissions.warn(path)


def read_records(records: Sequence[Mapping[str, object]], schema: Schema) -> Array:
    """The stored inputs of rows that a program gives, each a mapping from column name to value."""
    names = [column.name for column in schema.columns]
    places = functools.cache(lambda *keys: find_columns([tidy(key) for key in keys], names))
    rows = []
    for number, record in enumerate(records):
        values = list(record.values())
        with explained(f"row {number}"):
            rows.append((number, ["" if values[at] is None else str(values[at]) for at in places(*record)]))
    sheet = Sheet(names, ",", iter([rows]))
    (block,) = TableReader(sheet, schema.columns, schema.decimal, labelled=False)
    sheet.omissions.warn("the rows")
    return block.values


def to_csv(stored: Examples, schema: Schema, spellings: Mapping[float, str]) -> bytes:
    """A file from which `read_table` gives `stored` again. A word with no spelling is left missing."""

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
    return text.getvalue().encode()


def _has_mark(text: str) -> bool:
    return "." in text or "," in text
