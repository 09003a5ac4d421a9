"""The layout of a CSV or TSV file as people and spreadsheets save it: its separator, header and data rows."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pocketfed.models.errors import PocketfedError
from pocketfed.models.inputs.numbers import is_blank, is_number
from pocketfed.models.inputs.schema import MAX_COLUMNS
from pocketfed.models.inputs.text import open_text
from pocketfed.models.inputs.words import folded, folded_name, tidy
from pocketfed.models.records import suggestion

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
_MOST_FOOTER_ROWS = 5
_BLOCK_CELLS = 2**14  # Small enough to stay in the processor's cache.
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?")

Row = tuple[int, list[str]]  # Its number, as a spreadsheet shows it, and its cells.


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    separator: str
    blocks: Iterator[list[Row]]  # Data rows, each as long as the header.
    remarks: list[str]  # On the rows that `blocks` has left out so far.


@contextlib.contextmanager
def open_sheet(path: Path, names: Sequence[str]) -> Iterator[Sheet]:
    """The table whose header has the most of `names`. Faults in the block get the file's name."""
    with open_text(path) as lines:
        head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
        separator, start, header = _find_header(head, names)
        if len(header) > MAX_COLUMNS:
            raise PocketfedError(f"has more than {MAX_COLUMNS:,} columns")
        body = itertools.chain(head[start + 1 :], lines)
        remarks: list[str] = []
        rows = _data_rows(body, separator, header, start + 1, remarks)
        yield Sheet([tidy(name) for name in header], separator, _blocks(rows, len(header), remarks), remarks)


def find_columns(header: Sequence[str], names: Iterable[str]) -> list[int]:
    """Where each name stands. Its exact spelling wins over others, since x and X may both be columns."""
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


def _data_rows(
    lines: Iterable[str], separator: str, header: list[str], number: int, remarks: list[str]
) -> Iterator[Row]:
    is_ended = True

    def trimmed() -> Iterator[str]:
        nonlocal is_ended
        for line in lines:
            is_ended = line.endswith("\n")
            yield line.rstrip(" \n") + "\n"

    width = len(header)
    named = max((at + 1 for at, name in enumerate(header) if name.strip()), default=0)
    misfit, footer = "", 0  # Lone cells are notes if only a few of them, and no data, follow the table.
    try:
        for cells in csv.reader(trimmed(), delimiter=separator, skipinitialspace=True, strict=True):
            number += 1
            if not any(cells) or _repeats(header, cells):
                continue
            if len(cells) == width and not misfit:
                yield number, cells
            elif len(cells) >= named and not any(cells[width:]) and not misfit:
                yield number, (cells + [""] * width)[:width]
            elif len(cells) < named and not is_ended:
                remarks.append(f"left out row {number}, which is cut short")
            elif not cells[0].startswith("#"):
                misfit = misfit or f"row {number} does not have the header's {width} cells, but {len(cells)}"
                if len(cells) > 1 or (footer := footer + 1) > _MOST_FOOTER_ROWS:
                    raise PocketfedError(misfit)
                remarks.append(f"left out row {number}, which seems to be a note")
    except csv.Error as fault:
        raise PocketfedError(f"row {number + 1} has a stray or unclosed quotation mark ({fault})") from fault


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Logs that were joined repeat their header, perhaps behind another byte-order mark."""
    return cells[-1] == header[-1] and cells[1:] == header[1:] and tidy(cells[0]) == tidy(header[0])


def _blocks(rows: Iterator[Row], width: int, remarks: list[str]) -> Iterator[list[Row]]:
    size = max(_BLOCK_CELLS // max(width, 1), 64)
    block = list(itertools.islice(rows, size))
    if len(block) > 1 and _gives_units(block[0][1], [cells for _, cells in block[1:16]]):
        remarks.append(f"left out row {block.pop(0)[0]}, which seems to give units")
    for following in rows:
        yield block
        block = [following, *itertools.islice(rows, size)]
    if block and _gives_totals(block[-1][1], [cells for _, cells in block[:-1]]):
        remarks.append(f"left out row {block.pop()[0]}, which seems to give totals")
    if block:
        yield block


def _gives_units(cells: list[str], below: list[list[str]]) -> bool:
    """No number, and words only above numbers."""
    above_numbers = [
        any(is_number(row[at]) for row in below) for at, cell in enumerate(cells) if not is_blank(cell)
    ]
    enough = all(above_numbers) or sum(above_numbers) > 1
    return any(above_numbers) and enough and not any(map(is_number, cells))


def _gives_totals(cells: list[str], above: list[list[str]]) -> bool:
    """Numbers, and one word such as "Total" that no row above has in that place."""
    words = [
        (at, folded(cell)) for at, cell in enumerate(cells) if not is_blank(cell) and not is_number(cell)
    ]
    if len(words) != 1 or not _TOTAL.fullmatch(words[0][1]):
        return False
    at, word = words[0]
    return all(folded(row[at]) != word for row in above)
