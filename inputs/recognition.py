"""Works out which kind of data a path holds, and completes the settings that follow from its file names."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError
from pocketfed.core.file_options import LABEL_COLUMNS
from pocketfed.inputs.parsing.csv_header import HEADER_WITHIN_LINES, looks_like_table
from pocketfed.inputs.parsing.file_names import UNREAD_SUFFIXES, content_suffix, likely_pattern, why_unread
from pocketfed.inputs.parsing.files import data_files, table_files
from pocketfed.inputs.parsing.leaf import is_leaf
from pocketfed.inputs.parsing.text_cursor import open_text
from pocketfed.runtime.schema import Kind

log = logging.getLogger(__name__)

_MOST_INSPECTED = 5


def recognised(path: Path, kinds: Mapping[str, Kind], data: DataSettings, *, needs_table: bool) -> Kind:
    """Returns the kind of most files at `path`, given the kind of each suffix.

    A file of text is a table if the settings need one or if it looks like one. `sequence_length` says prose.
    """
    files = data_files(path, {*kinds, ".json", *UNREAD_SUFFIXES})
    counts = collections.Counter[Kind]()
    for file in files:
        if kind := "arrays" if is_leaf(file) else kinds.get(content_suffix(file.name)):
            counts[kind] += 1
    tables = [file for file in table_files(path) if not is_leaf(file) and not why_unread(file)]
    needs_table = needs_table or bool(data.columns)
    if needs_table and (counts["table"] or (tables and not counts["arrays"] + counts["audio"])):
        return "table"
    best = max(counts, key=lambda kind: (counts[kind], kind != "text"), default=None)
    if best in ("text", None) and tables and data.sequence_length is None:
        inspected = tables[:: max(len(tables) // _MOST_INSPECTED, 1)]
        if data.label_from or 2 * sum(_is_table(file, data.encoding) for file in inspected) >= len(inspected):
            return "table"
    if best is not None:
        return best
    if unread := next(filter(why_unread, files), None):
        raise PocketfedError(f"{unread} {why_unread(unread)}")
    if tables and content_suffix(tables[0].name) == ".json":
        return "table"  # Its reader says which forms of JSON it takes.
    raise PocketfedError(
        f"{path} holds no .csv, .tsv, .jsonl, .npz, .wav or .txt file, no other table, and no images"
    )


def warn_of_unread(path: Path) -> None:
    if unread := data_files(path, UNREAD_SUFFIXES):
        others = f" (and {len(unread) - 1:,} more)" if unread[1:] else ""
        if reason := why_unread(unread[0]):
            log.warning("left out %s%s: it %s", unread[0], others, reason)


def with_names(data: DataSettings, kind: Kind, files: Sequence[Path], root: Path) -> DataSettings:
    """Settles which part of a file's path is its label, where a path gives the label."""
    source, pattern = data.label_from, data.name_pattern
    if kind == "audio" and source is None:
        in_folders = all(len(file.relative_to(root).parts) > 1 + data.per_client for file in files)
        source = "folder" if in_folders else "file"
    if source is None or kind in ("arrays", "images", "text"):
        return data
    if source == "file" and pattern is None:
        pattern = likely_pattern(files)
    label = data.label if kind == "audio" else LABEL_COLUMNS[source]
    return dataclasses.replace(data, label=label, label_from=source, name_pattern=pattern)


def _is_table(file: Path, encoding: str | None) -> bool:
    with open_text(file, encoding, tolerant=True) as lines:
        return looks_like_table([line[:100_000] for line in itertools.islice(lines, HEADER_WITHIN_LINES)])
