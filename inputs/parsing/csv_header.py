"""Works out from a table's first lines how its cells are separated and what its columns are called."""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pocketfed.core.errors import PocketfedError
from pocketfed.core.file_options import FileOptions
from pocketfed.inputs.parsing.categories import folded_name, tidy
from pocketfed.inputs.parsing.json_lines import cells_of
from pocketfed.inputs.parsing.numbers import is_number, read_number
from pocketfed.runtime.schema import MAX_COLUMNS

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50

_ROW_END = re.compile(r"; *(?:\n|\Z|(?=\d))")


@dataclass(frozen=True)
class Dialect:
    """How one file writes its table."""

    header: Sequence[str] = ()
    separator: str = ","  # A space stands for any run of spaces and tabs.
    start: int = 0  # How many lines come before the data.
    ends_in_semicolon: bool = False
    is_json: bool = False

    def plain(self, text: str) -> str:
        """Rewrites lines so that a CSV parser can split them."""
        if self.ends_in_semicolon:
            text = _ROW_END.sub("\n", text)
        return text.replace("\t", " ") if self.separator == " " else text


def find_dialect(lines: Sequence[str], names: Sequence[str], options: FileOptions) -> Dialect:
    """Takes for the header the line that has the most of `names`, or else the one that `options` give."""
    head, wanted = lines[:HEADER_WITHIN_LINES], set(map(folded_name, names))
    if _is_json(head):
        keys = dict.fromkeys(key for line in lines for key in cells_of(line) or ())
        return Dialect(list(keys), is_json=True)
    ended = Dialect(ends_in_semicolon=_ends_in_semicolon(head))
    head = [line.rstrip().removesuffix(";") + "\n" for line in head] if ended.ends_in_semicolon else head
    found = _named_header(head, wanted)
    if options.header and not 0 < len(wanted) == _matches(found.header, wanted - _numbers(wanted)):
        found = _given_header(head, options, wanted) if any(map(str.strip, head)) else Dialect()
    elif _has_row_names(found, head[found.start :]):
        found = dataclasses.replace(found, header=["", *_trimmed(found.header)])
    return dataclasses.replace(found, ends_in_semicolon=ended.ends_in_semicolon)


def is_settled(dialect: Dialect, lines: Sequence[str], names: Sequence[str]) -> bool:
    """Says whether more lines would make no difference to the dialect."""
    wanted = set(map(folded_name, names))
    return 0 < len(wanted) == _matches(dialect.header, wanted) and any(map(str.strip, lines[dialect.start :]))


def require_header(dialect: Dialect, lines: Sequence[str], names: Sequence[str]) -> None:
    """Raises if the line that was taken for the header is a row like the next."""
    below = next(filter(str.strip, lines[dialect.start : HEADER_WITHIN_LINES]), "")
    header, wanted = dialect.header, set(map(folded_name, names))
    if dialect.is_json or _matches(header, wanted - _numbers(wanted)):
        return
    numeric = list(map(is_number, header))
    kinds = zip(numeric, map(is_number, _split(dialect.plain(below), dialect.separator)), strict=False)
    # Years, wavelengths and pandas's column numbers are headers.
    numbers = [read_number(cell, ".") or 0 for cell in itertools.compress(header, numeric)]
    rises = all(before < after for before, after in itertools.pairwise(numbers))
    if rises and (len(numbers) > 4 or 0 < len(wanted) == _matches(header, wanted)):
        return
    if any(numeric) and below and sum(ours == theirs for ours, theirs in kinds) >= 0.75 * len(header):
        raise PocketfedError(
            f"is a table with no header; name its {len(header):,} columns with --columns A,B,... "
            "(data.columns), and the one to predict with --label"
        )


def looks_like_table(head: Sequence[str]) -> bool:
    """Tells a table from prose, whose lines do not agree in their number of cells."""
    if _is_json(head):
        return True
    for separator in (*SEPARATORS, " "):
        rows, share = _usual_rows(head, separator)
        if len(rows) >= 2 and share >= 0.6:
            numeric = [sum(map(is_number, cells)) >= 0.6 * len(rows) for cells in zip(*rows, strict=True)]
            is_terse = all(cell.count(" ") < 3 for cells in rows for cell in cells)
            if separator == " " and sum(numeric) >= len(numeric) / 4:
                return True
            if separator != " " and len(numeric) > 1 and (any(numeric) or (is_terse and len(rows) > 4)):
                return share >= 0.9 or any(numeric)
    return False


def _is_json(head: Sequence[str]) -> bool:
    starts = [line for line in head if line.strip()][:3]  # The first may be damaged.
    is_list = re.match(r"\s*\[\s*\{", "".join(starts))
    return not is_list and any(line.lstrip().startswith("{") and cells_of(line) for line in starts)


def _ends_in_semicolon(head: Sequence[str]) -> bool:
    marked = [line.rstrip() for line in head if ";" in line]
    ended = [line for line in marked if line.find(";") == len(line) - 1 and re.search("[,\t ]", line)]
    return len(ended) >= max(0.95 * len(marked), sum(map(bool, map(str.strip, head))) / 2, 1)


def _named_header(head: Sequence[str], wanted: set[str]) -> Dialect:
    """Spaces separate cells only if nothing else does, since names and titles have spaces too."""
    found = _best_line(head, wanted, SEPARATORS)
    matches = _matches(found.header, wanted)
    if 0 < len(wanted) == matches:
        return found
    rows, _ = _usual_rows(head, " ")
    width = len(rows[0]) if rows else 0
    spaced = _best_line(head, wanted, " ", widths=(width - 1, width))
    if (spaced_matches := _matches(spaced.header, wanted)) != matches:
        return spaced if spaced_matches > matches else found
    others, _ = _usual_rows(head, found.separator)
    return spaced if width > 1 and (len(found.header) < 2 or len(others[0]) < 2) else found


def _best_line(head: Sequence[str], wanted: set[str], separators: str, widths: Sequence[int] = ()) -> Dialect:
    """Titles and notes above the table, and Excel's "sep=" line, lose to the line that names the columns."""
    best, found = (0, 0), Dialect()
    for start, line in enumerate(head, 1):
        for separator in separators:
            # NumPy and gnuplot write the header as a comment.
            cells = _split(line.removeprefix("#") if separator == " " else line, separator)
            words = [cell for cell in cells[: MAX_COLUMNS + 1] if cell.strip()]
            size = len(words)
            if widths:  # Above R's row names, the header is the shorter line.
                is_misfit_header = widths[1] > 1 and _matches(words, wanted) > 0
                size = len(cells) if len(cells) in widths else int(is_misfit_header)
                size += size == widths[0] and line.startswith('"')
            elif start == 1 and size > 1:  # R's header is quoted, and has no cell above the row names.
                size += line.startswith('"') and not any(map(is_number, words))
            if (score := (_matches(words, wanted), size)) > best and size:
                best, found = score, Dialect(cells, separator, start)
        if best[0] == len(wanted) > 2:
            break
    return found


def _given_header(head: Sequence[str], options: FileOptions, wanted: set[str]) -> Dialect:
    label = folded_name(options.label)
    unlabelled = [name for name in options.header if folded_name(name) != label]
    tables = {separator: _usual_rows(head, separator)[0] for separator in (*SEPARATORS[::-1], " ")}
    for header in (options.header, *([] if label in wanted else [unlabelled])):
        for separator, rows in tables.items():
            spare = 0 if any(cells[-1] for cells in rows) else 1  # After a trailing separator.
            if len(rows[0]) in (len(header), len(header) + spare):
                split = (_split(line, separator) for line in head)
                is_data = (len(cells) == len(rows[0]) or any(map(is_number, cells[:1])) for cells in split)
                return Dialect(header, separator, next(at for at, holds in enumerate(is_data) if holds))
    width = max(len(rows[0]) for rows in tables.values())
    raise PocketfedError(f"has rows of {width:,} cells, but data.columns names {len(options.header):,}")


def _has_row_names(found: Dialect, lines: Sequence[str]) -> bool:
    """Recognises R's tables, whose rows start with a name that the header has no cell for.

    The names must be quoted or count from 1: a row could also be too long because of a decimal comma.
    """
    header = _trimmed(found.header)
    rows = [(line, cells) for line in lines if (cells := _trimmed(_split(line, found.separator)))]
    longer = [(line, cells[0]) for line, cells in rows if len(cells) == len(header) + 1]
    # Where the last column is mostly empty, a few values in it rule out a trailing separator.
    widths = {len(_split(line, found.separator)) for line, _ in rows}
    is_sparse = len(longer) > 1 and widths == {len(header) + 1}
    names = {cells[0] for _, cells in rows} if is_sparse else {name for _, name in longer}
    if not header or len(names) <= len(rows) / 2:
        return False
    # A spreadsheet that saves such a table again pads its header, and drops the quotation marks.
    if len(header) == len(found.header) and all(line[0] == '"' for line, _ in longer):
        return True
    has_own_counter = re.fullmatch(r".*(id|index|row|no|number)|[inst]|", folded_name(header[0]))
    counts = sum(tidy(cells[0]) == str(number) for number, (_, cells) in enumerate(rows, 1))
    return counts > len(rows) / 2 and not has_own_counter


def _trimmed(cells: Sequence[str]) -> Sequence[str]:
    return cells[: max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _usual_rows(head: Sequence[str], separator: str) -> tuple[list[list[str]], float]:
    """Returns the rows that have the most common number of cells, and their share of all rows."""
    rows = [_split(line, separator) or [""] for line in head if line.strip()]
    by_width = collections.defaultdict(list)
    for cells in reversed(rows):
        by_width[len(cells)].append(cells)
    usual = max(by_width.values(), key=len, default=[])
    return usual, len(usual) / max(len(rows), 1)


def _split(line: str, separator: str) -> list[str]:
    line = line.replace("\t", " ").strip() if separator == " " else line
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


def _matches(cells: Iterable[str], wanted: set[str]) -> int:
    return len(wanted.intersection(map(folded_name, cells))) if wanted else 0


def _numbers(names: set[str]) -> set[str]:
    return {name for name in names if name.isdecimal()}
