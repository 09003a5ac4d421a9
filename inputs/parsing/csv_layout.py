"""Opens a table, however it was saved, at its start or where an earlier read stopped."""

import contextlib
import copy
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pocketfed.core.data_settings import DecimalMark
from pocketfed.core.errors import PocketfedError
from pocketfed.core.file_options import FileOptions
from pocketfed.core.records import suggestion
from pocketfed.inputs.parsing.categories import folded_name, tidy
from pocketfed.inputs.parsing.csv_header import (
    HEADER_WITHIN_LINES,
    Dialect,
    find_dialect,
    is_settled,
    require_header,
)
from pocketfed.inputs.parsing.csv_rows import CsvRow, RowReader
from pocketfed.inputs.parsing.file_names import content_suffix, named_label
from pocketfed.inputs.parsing.files import Omissions
from pocketfed.inputs.parsing.text_cursor import TextCursor, is_garbled, lines_of, not_text
from pocketfed.inputs.parsing.times import TimeReader
from pocketfed.runtime.schema import MAX_COLUMNS

_CHUNK_BYTES_A_COLUMN = 2**9  # So that a chunk of a wide table still has dozens of rows.


@dataclass
class CsvLayout:
    """An open table. `blocks` gives its data rows, from whichever `chunks` of text nobody else has taken."""

    header: list[str]
    separator: str
    blocks: Iterator[list[CsvRow]] = field(default_factory=lambda: iter(()))
    omissions: Omissions = field(default_factory=Omissions)  # What has been left out so far.
    chunks: Iterator[str] = field(default_factory=lambda: iter(()))
    rows: RowReader = field(default_factory=lambda: RowReader(Dialect(), Omissions()))
    markers: dict[int, Sequence[str]] = field(default_factory=dict)  # For a missing cell, by place.
    # What `TableReader` has learned so far.
    marks: dict[int, DecimalMark] = field(default_factory=dict)
    times: dict[int, TimeReader] = field(default_factory=dict)
    unlabelled: int = 0
    log_row: int | None = None  # In a log without times, the number that the next row gets.


class Cursor:
    """Remembers how far a growing table has been read, so that the next read gives only the new rows.

    A read with a cursor stops after the last complete row, and must be run to its end. Ask `can_resume`
    before the next, and start with a new cursor if the answer is no, or if a read has failed.
    A `stream`, such as standard input, is read in place of the file, and its rows come as they arrive.
    """

    def __init__(self, omissions: Omissions | None = None, stream: io.BufferedIOBase | None = None) -> None:
        self.omissions, self.stream = omissions or Omissions(), stream
        self.text = TextCursor(self.omissions.tolerant, is_finished=False)
        self.layout: CsvLayout | None = None

    def can_resume(self, path: Path) -> bool:
        """Says whether the file has at most grown, and has not been truncated, replaced or rewritten."""
        return self.text.can_resume(path)

    def finished(self) -> "Cursor":
        """Returns a copy that reads what this cursor has kept back, as if the file ended there for good."""
        ending = copy.deepcopy(self)
        ending.text.is_finished = ending.text.is_frozen = True
        return ending


@contextlib.contextmanager
def open_csv(
    path: Path,
    names: Sequence[str],
    omissions: Omissions | None = None,
    options: FileOptions | None = None,
    cursor: Cursor | None = None,
) -> Iterator[CsvLayout]:
    """Opens a table, taking for its header the line that has the most of `names`.

    A `cursor` brings its own omissions. Until its file has a header and a row, the layout has no header.
    """
    options = options or FileOptions()
    if cursor is None:
        cursor = Cursor(omissions)
        cursor.text.is_finished = True
    with cursor.text.open(path, options.encoding, cursor.stream) as chunks:
        if cursor.layout is None:
            chunks = itertools.chain(_read_head(path, names, options, cursor, chunks), chunks)
        if (layout := cursor.layout) is None:
            yield CsvLayout([], ",", omissions=cursor.omissions)
            return
        layout.chunks = map(layout.rows.dialect.plain, chunks)
        layout.blocks = _blocks(layout, cursor.text)
        try:
            yield layout
        finally:
            layout.chunks, layout.blocks = iter(()), iter(())


def _read_head(
    path: Path, names: Sequence[str], options: FileOptions, cursor: Cursor, chunks: Iterator[str]
) -> list[str]:
    """Gives the cursor its layout, if enough lines have come, and returns the text after the header."""
    is_named = options.label_from is not None and options.label in names
    own_names = [name for name in names if not (is_named and name == options.label)]
    lines: list[str] = []
    for chunk in chunks:
        lines += lines_of(chunk)
        if len(lines) >= HEADER_WITHIN_LINES:
            break
        with contextlib.suppress(PocketfedError):
            if is_settled(find_dialect(lines, own_names, options), lines, own_names):
                break
    else:
        if not cursor.text.is_finished:
            cursor.text.pending = "".join(lines) + cursor.text.pending
            return []
    dialect = find_dialect(lines, own_names, options)
    _check(path, dialect, lines, options)
    if not options.header:
        require_header(dialect, lines, own_names)
    header = [tidy(name) for name in dialect.header]
    rows = RowReader(dialect, cursor.omissions, options.encoding)
    if is_named and header and options.label not in header:  # The files that `split` writes have the column.
        header, rows.added = [*header, options.label], [named_label(path, options)]
    cursor.layout = CsvLayout(header, dialect.separator, omissions=cursor.omissions, rows=rows)
    cursor.text.chunk_bytes = max(cursor.text.chunk_bytes, _CHUNK_BYTES_A_COLUMN * len(header))
    return ["".join(lines[dialect.start :])]


def _check(path: Path, dialect: Dialect, lines: Sequence[str], options: FileOptions) -> None:
    names = "".join(dialect.header)
    if len(dialect.header) > MAX_COLUMNS:
        raise PocketfedError(f"has more than {MAX_COLUMNS:,} columns")
    if is_garbled(names):
        raise PocketfedError(not_text(options.encoding))
    if not tidy(names) and any("\0" in line for line in lines):
        raise PocketfedError("has NUL bytes in place of a header, as after a power cut")
    if names and not dialect.is_json and content_suffix(path.name) in (".json", ".jsonl", ".ndjson"):
        raise PocketfedError(
            "is neither JSON Lines, with one object on each line, nor LEAF's JSON; "
            "a list of objects is converted by: jq -c '.[]'"
        )


def _blocks(layout: CsvLayout, text: TextCursor) -> Iterator[list[CsvRow]]:
    for chunk in layout.chunks:
        yield from layout.rows.read(chunk)
    if text.is_finished:
        yield from layout.rows.read("", is_last=True)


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
