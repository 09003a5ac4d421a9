"""Finds the separator, header and data rows of a CSV or TSV file, however a spreadsheet saved it."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pocketfed.core.errors import PocketfedError
from pocketfed.core.records import suggestion
from pocketfed.inputs.parsing.categories import folded, folded_name, tidy
from pocketfed.inputs.parsing.files import NOT_UTF8, Omissions, is_garbled, open_text
from pocketfed.inputs.parsing.numbers import is_blank, is_number
from pocketfed.runtime.schema import MAX_COLUMNS

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
_MOST_FOOTER_ROWS = 5
_BLOCK_CELLS = 2**14  # Small enough to stay in the processor's cache.
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?")

CsvRow = tuple[int, list[str]]  # Its number, as a spreadsheet shows it, and its cells.


@dataclass
class CsvLayout:
    """An open CSV file, whose data rows are read a block at a time."""

    header: list[str]
    separator: str
    blocks: Iterator[list[CsvRow]] = field(
        default_factory=lambda: iter(())
    )  # Data rows, as long as the header.
    omissions: Omissions = field(default_factory=Omissions)  # What `blocks` has left out so far.
    unended_row: int | None = None  # The last row, if no newline follows it.


@contextlib.contextmanager
def open_csv(path: Path, names: Sequence[str], omissions: Omissions | None = None) -> Iterator[CsvLayout]:
    """Opens a table, taking for its header the line that has the most of `names`."""
    omissions = omissions or Omissions()
    with open_text(path, tolerant=omissions.tolerant) as lines:
        head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
        separator, start, header = _find_header(head, names)
        if len(header) > MAX_COLUMNS:
            raise PocketfedError(f"has more than {MAX_COLUMNS:,} columns")
        if is_garbled("".join(header)):
            raise PocketfedError(NOT_UTF8)
        if _has_row_names(header, head[start + 1 :], separator):
            header = ["", *header]
        layout = CsvLayout([tidy(name) for name in header], separator, omissions=omissions)
        if not any(layout.header) and any("\0" in line for line in head):
            raise PocketfedError("has NUL bytes in place of a header, as after a power cut")
        records = _records(itertools.chain(head[start + 1 :], lines), layout, start + 1)
        layout.blocks = _blocks(_data_rows(records, header, layout), len(header), omissions)
        yield layout


def find_columns(header: Sequence[str], names: Iterable[str]) -> list[int]:
    """Finds each column by name. Its exact spelling wins over others, since x and X may both be columns."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for at, name in enumerate(header):
        exact.setdefault(name, []).append(at)
        loose.setdefault(folded_name(name), []).append(at)
    places: dict[int, str] = {}
    for name in names:
        found = exact.get(tidy(name)) or loose.get(folded_name(name), [])
        if len(found) > 1:
            raise PocketfedError(f"has {len(found)} columns named {name!r:.60}")
        if not found or places.setdefault(found[0], name) != name:
            others = [other for at, other in enumerate(header) if at not in places]
            advice = suggestion(name, others) or f"; its columns are {list(header)!r:.200}"
            raise PocketfedError(f"has no column {name!r:.60}{advice}")
    return list(places)


def _find_header(head: Sequence[str], names: Sequence[str]) -> tuple[str, int, list[str]]:
    """Titles and notes above the table, and Excel's "sep=" line, lose to the line that names the columns."""
    wanted = set(map(folded_name, names))
    best, found = (0, 0), (",", 0, list[str]())
    for start, line in enumerate(head):
        for separator in SEPARATORS:
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                words = [cell for cell in cells[: MAX_COLUMNS + 1] if cell.strip()]
                if (score := (len(wanted.intersection(map(folded_name, words))), len(words))) > best:
                    best, found = score, (separator, start, cells)
        if best[0] == len(wanted) > 2:
            break
    return found


def _has_row_names(header: list[str], lines: Sequence[str], separator: str) -> bool:
    """Recognises R's tables, whose rows start with a quoted name that the header has no cell for."""
    rows = [next(csv.reader([line[:100_000]], delimiter=separator)) for line in lines if line[0] == '"']
    longer = [cells for cells in rows if len(cells) == len(header) + 1]
    names = {cells[0] for cells in longer}
    return len(names) > len(lines) / 2 and any(cells[-1].strip() for cells in longer)


def _records(lines: Iterable[str], layout: CsvLayout, number: int) -> Iterator[CsvRow]:
    """Yields the cells of each row after row `number`. A quoted cell may run over several lines."""
    taken: list[str] = []

    def trimmed() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line.rstrip(" \n") + "\n"

    omissions, width = layout.omissions, len(layout.header)
    reader = csv.reader(trimmed(), delimiter=layout.separator, skipinitialspace=True, strict=True)
    while True:
        try:
            for cells in reader:
                if len(taken) > 1 and omissions.tolerant and len(cells) < width:
                    raise csv.Error("it runs into the next row")
                number += 1
                if taken[-1][-1] != "\n":
                    layout.unended_row = number
                if omissions.tolerant and is_garbled("".join(taken)):
                    omissions.damage(f"row {number} is damaged, or {NOT_UTF8}")
                else:
                    yield number, cells
                taken.clear()
            return
        except csv.Error as fault:
            omissions.damage(f"row {number + 1} has a stray or unclosed quotation mark ({fault})")
        # The open quotation mark swallowed the lines after it. Taken singly, none is read a third time.
        for at, line in enumerate(taken[1:], number + 1):
            yield from _records([line], layout, at)
        number += len(taken)
        taken.clear()


def _data_rows(records: Iterable[CsvRow], header: list[str], layout: CsvLayout) -> Iterator[CsvRow]:
    width, omissions = len(header), layout.omissions
    named = max((at + 1 for at, name in enumerate(header) if name.strip()), default=0)
    misfit, footer = "", 0  # Lone cells are notes if only a few of them, and no data, follow the table.
    first = previous = 0  # The lengths of those rows.
    for number, cells in records:
        if not any(cells) or _repeats(header, cells):
            continue
        length = len(cells)
        first = first or length
        # Empty cells past the header's end are harmless, unless one row alone has them: it may be two rows.
        is_odd = length > width and omissions.tolerant and length not in (first, previous)
        previous = length
        if length == width and not misfit:
            yield number, cells
        elif length >= named and not any(cells[width:]) and not misfit and not is_odd:
            yield number, (cells + [""] * width)[:width]
        elif length < named and number == layout.unended_row:
            if omissions.tolerant:
                omissions.damage(f"row {number} is cut short", topic="last row")
            else:
                omissions.remark(f"left out row {number}, which is cut short")
        elif not cells[0].startswith("#"):
            fault = misfit or f"row {number} does not have the header's {width} cells, but {length}"
            if omissions.tolerant or length > 1 or (footer := footer + 1) > _MOST_FOOTER_ROWS:
                omissions.damage(fault)
            else:
                misfit = fault
                omissions.remark(f"left out row {number}, which seems to be a note")


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Logs that were joined repeat their header, perhaps behind another byte-order mark."""
    return cells[-1] == header[-1] and cells[1:] == header[1:] and tidy(cells[0]) == tidy(header[0])


def _blocks(rows: Iterator[CsvRow], width: int, omissions: Omissions) -> Iterator[list[CsvRow]]:
    size = max(_BLOCK_CELLS // max(width, 1), 64)
    block = list(itertools.islice(rows, size))
    if len(block) > 1 and _gives_units(block[0][1], [cells for _, cells in block[1:16]]):
        omissions.remark(f"left out row {block.pop(0)[0]}, which seems to give units")
    for following in rows:
        yield block
        block = [following, *itertools.islice(rows, size)]
    if block and _gives_totals(block[-1][1], [cells for _, cells in block[:-1]]):
        omissions.remark(f"left out row {block.pop()[0]}, which seems to give totals", topic="totals")
    if block:
        yield block


def _gives_units(cells: list[str], below: list[list[str]]) -> bool:
    """Recognises a row of units: it has no number, and words only above numbers."""
    above_numbers = [
        any(is_number(row[at]) for row in below) for at, cell in enumerate(cells) if not is_blank(cell)
    ]
    enough = all(above_numbers) or sum(above_numbers) > 1
    return any(above_numbers) and enough and not any(map(is_number, cells))


def _gives_totals(cells: list[str], above: list[list[str]]) -> bool:
    """Recognises a row of totals: numbers, and one word such as "Total" that no row above has there."""
    words = [
        (at, folded(cell)) for at, cell in enumerate(cells) if not is_blank(cell) and not is_number(cell)
    ]
    if len(words) != 1 or not _TOTAL.fullmatch(words[0][1]):
        return False
    at, word = words[0]
    return all(folded(row[at]) != word for row in above)
