"""Splits a table's lines into data rows, and leaves out its notes, units, totals and damage."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pocketfed.inputs.parsing.categories import folded, tidy
from pocketfed.inputs.parsing.csv_header import Dialect
from pocketfed.inputs.parsing.files import Omissions
from pocketfed.inputs.parsing.json_lines import cells_of
from pocketfed.inputs.parsing.numbers import is_blank, is_number
from pocketfed.inputs.parsing.text_cursor import is_garbled, lines_of, not_text

_MOST_FOOTER_ROWS = 5
_BLOCK_CELLS = 2**14  # Small enough to stay in the processor's cache.
_REMEMBERED_CHARACTERS = 2**14
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?")

CsvRow = tuple[int, list[str]]  # Its number, as a spreadsheet shows it, and its cells.


@dataclass
class RowReader:
    """Takes a table's text chunk by chunk. Its fields are what a chunk must know of those before."""

    dialect: Dialect
    omissions: Omissions
    encoding: str | None = None
    added: list[str] = field(default_factory=list)  # Cells that every row gets after its own.
    unended_row: int | None = None  # The last row, if no newline follows it.
    _count: int = 0  # Of the rows so far, blank ones too.
    _open_lines: list[str] = field(default_factory=list)  # Those of a quoted cell that has not closed yet.
    _held: list[CsvRow] = field(default_factory=list)  # A row that gives units or totals, or perhaps not.
    _has_begun: bool = False
    _earlier_text: str = ""
    _misfit: str = ""  # Lone cells are notes if only a few of them, and no data, follow the table.
    _footer: int = 0
    _first_length: int = 0
    _previous_length: int = 0

    @property
    def next_number(self) -> int:
        return self.dialect.start + self._count + 1

    @property
    def is_between_rows(self) -> bool:
        """Whether the table is under way, and nothing waits for the lines that come next."""
        return self._has_begun and not (self._open_lines or self._held or self._misfit)

    def skip(self, text: str, rows: int) -> None:
        """Passes over a chunk of sound rows that has been read in another way."""
        self._count += rows
        self._previous_length, self._earlier_text = len(self.dialect.header), text[-_REMEMBERED_CHARACTERS:]

    def read(self, text: str, *, is_last: bool = False) -> Iterator[list[CsvRow]]:
        """Yields the data rows in blocks, each row as long as the header."""
        lines, self._open_lines = self._open_lines + lines_of(text), []
        if self.dialect.is_json:
            rows = self._json_rows(lines)
        else:
            rows = self._data_rows(self._records(lines, is_last=is_last))
        size = max(_BLOCK_CELLS // max(len(self.dialect.header), 1), 64)
        block, self._held = [*self._held, *itertools.islice(rows, size)], []
        if block and not self._has_begun:
            if len(block) == 1 and not is_last and not any(map(is_number, block[0][1])):
                self._held = block
                return
            self._has_begun = True
            if len(block) > 1 and _gives_units(block[0][1], [cells for _, cells in block[1:16]]):
                self.omissions.remark(f"left out row {block.pop(0)[0]}, which seems to give units")
        for following in rows:
            yield self._completed(block)
            block = [following, *itertools.islice(rows, size)]
        if block and self._gives_totals(block):
            self._held = [block.pop()]
            if is_last:
                remark = f"left out row {self._held[0][0]}, which seems to give totals"
                self.omissions.remark(remark, topic="totals")
        self._earlier_text = (self._earlier_text + text)[-_REMEMBERED_CHARACTERS:] * (not self._held)
        if block:
            yield self._completed(block)

    def _completed(self, block: list[CsvRow]) -> list[CsvRow]:
        return [(number, cells + self.added) for number, cells in block] if self.added else block

    def _json_rows(self, lines: Iterable[str]) -> Iterator[CsvRow]:
        for line in lines:
            number, self._count = self.next_number, self._count + 1
            if (cells := None if is_garbled(line) else cells_of(line)) is not None:
                yield number, [cells.get(key, "") for key in self.dialect.header]
            elif line.strip() and line[-1] != "\n":
                self._cut_short(number)
            elif line.strip():
                self.omissions.damage(f"row {number} is not one JSON object on one line")

    def _records(self, lines: Iterable[str], *, is_last: bool) -> Iterator[CsvRow]:
        """Yields the cells of each row. A quoted cell may run over several lines."""
        taken: list[str] = []
        has_run_out = False

        def trimmed() -> Iterator[str]:
            nonlocal has_run_out
            for line in lines:
                taken.append(line)
                yield line.rstrip(" \n") + "\n"
            has_run_out = True

        omissions, width, number = self.omissions, len(self.dialect.header), self.next_number - 1
        reader = csv.reader(trimmed(), delimiter=self.dialect.separator, skipinitialspace=True, strict=True)
        while True:
            try:
                for cells in reader:
                    if len(taken) > 1 and omissions.tolerant and len(cells) < width:
                        raise csv.Error("it runs into the next row")
                    number += 1
                    if taken[-1][-1] != "\n":
                        self.unended_row = number
                    if omissions.tolerant and is_garbled("".join(taken)):
                        omissions.damage(f"row {number} is damaged, or {not_text(self.encoding)}")
                    else:
                        yield number, cells
                    taken.clear()
                break
            except csv.Error as fault:
                if has_run_out and not is_last:
                    self._open_lines = taken
                    break
                omissions.damage(f"row {number + 1} has a stray or unclosed quotation mark ({fault})")
            # The open quotation mark swallowed the lines after it. Taken singly, none is read a third time.
            self._count = number + 1 - self.dialect.start
            for line in taken[1:]:
                yield from self._records([line], is_last=True)
            number += len(taken)
            taken.clear()
        self._count = number - self.dialect.start

    def _data_rows(self, records: Iterable[CsvRow]) -> Iterator[CsvRow]:
        header, omissions = list(self.dialect.header), self.omissions
        width, named = len(header), max((at + 1 for at, name in enumerate(header) if name.strip()), default=0)
        for number, cells in records:
            if not any(cells) or _repeats(header, cells):
                continue
            length = len(cells)
            self._first_length = self._first_length or length
            # Empty cells past the header's end are harmless, unless one row alone has them: it may be two.
            usual = self._first_length, self._previous_length
            is_odd = length > width and omissions.tolerant and length not in usual
            self._previous_length = length
            if length == width and not self._misfit:
                yield number, cells
            elif length >= named and not any(cells[width:]) and not self._misfit and not is_odd:
                yield number, (cells + [""] * width)[:width]
            elif length < named and number == self.unended_row:
                self._cut_short(number)
            elif not cells[0].startswith("#"):
                fault = self._misfit or f"row {number} does not have the header's {width} cells, but {length}"
                self._footer += 1
                if omissions.tolerant or length > 1 or self._footer > _MOST_FOOTER_ROWS:
                    omissions.damage(fault)
                else:
                    self._misfit = fault
                    omissions.remark(f"left out row {number}, which seems to be a note")

    def _cut_short(self, number: int) -> None:
        if self.omissions.tolerant:
            self.omissions.damage(f"row {number} is cut short", topic="last row")
        else:
            self.omissions.remark(f"left out row {number}, which is cut short")

    def _gives_totals(self, block: list[CsvRow]) -> bool:
        """Recognises a last row of totals: numbers, and a word such as "Total" that is new to its column."""
        cells = enumerate(block[-1][1])
        words = [(at, folded(cell)) for at, cell in cells if not is_blank(cell) and not is_number(cell)]
        if len(words) != 1 or not _TOTAL.fullmatch(words[0][1]) or self.dialect.is_json:
            return False
        at, word = words[0]
        earlier = (line.split(self.dialect.separator) for line in self._earlier_text.split("\n"))
        above = itertools.chain(earlier, (cells for _, cells in block[:-1]))
        return all(folded(row[at]).strip('"') != word for row in above if len(row) > at)


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Logs that were joined repeat their header, perhaps behind another byte-order mark."""
    if not header or cells[-1] != header[-1]:
        return False
    names = header[len(cells) < len(header) and not header[0] :]  # R has no cell above its row names.
    return cells[1:] == names[1:] and tidy(cells[0]) == tidy(names[0])


def _gives_units(cells: list[str], below: list[list[str]]) -> bool:
    """Recognises a row of units: it has no number, and words only above numbers."""
    if {cell.strip() for cell in cells} <= {"", "-", "[-]", "(-)"}:
        return True
    above_numbers = [
        any(is_number(row[at]) for row in below) for at, cell in enumerate(cells) if not is_blank(cell)
    ]
    enough = all(above_numbers) or sum(above_numbers) > 1
    return any(above_numbers) and enough and not any(map(is_number, cells))
