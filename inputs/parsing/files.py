"""Finds the data files in a folder, and records what had to be left out of a file."""

import logging
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.inputs.parsing.file_names import (
    LOOSE_TABLE_SUFFIXES,
    TABLE_SUFFIXES,
    content_suffix,
    oldest_first,
)

log = logging.getLogger(__name__)

MAX_DEPTH = 16

_LEFT_BY_SYSTEMS = (".", "~$", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")
_NOTES = ("readme", "license", "licence", "copying", "changelog")
_MOST_NAMED_FAULTS = 5

OnFault = Callable[[Path, PocketfedError], None]


@dataclass
class Omissions:
    """Records what is left out of one file, and why.

    Damage is an error unless `tolerant`, as on a device, where nobody is at hand to mend a file.
    """

    tolerant: bool = False
    damaged_rows: int = 0
    first_fault: str = ""
    # By topic, so that a device which reads a growing file again can tell what it has said already.
    remarks: dict[str, str] = field(default_factory=dict)

    def damage(self, fault: str, rows: int = 1, *, topic: str = "") -> None:
        if not self.tolerant:
            raise PocketfedError(fault)
        if self.damaged_rows < _MOST_NAMED_FAULTS:
            others = f", with {rows - 1:,} more like it" if rows > 1 else ""
            self.remark(f"{fault}; left out{others}", topic=topic or fault)
        self.damaged_rows += rows
        self.first_fault = self.first_fault or fault

    def remark(self, text: str, *, topic: str = "") -> None:
        self.remarks[topic or text] = text

    def warn(self, source: object) -> None:
        for remark in self.remarks.values():
            log.warning("%s: %s", source, remark)


def data_files(path: Path, suffixes: Collection[str], on_fault: OnFault | None = None) -> list[Path]:
    """Lists `path` if it is a file, or else the files below it with one of `suffixes`, in a fixed order.

    Rotated and gzipped logs count as what they hold, and come oldest first.
    An entry that cannot be searched goes to `on_fault`, or else is an error.
    """
    require_present(path)
    if not path.is_dir():
        return [path]
    return [Path(name) for name in _walk(str(path), tuple(suffixes), set(), MAX_DEPTH, on_fault)]


def table_files(path: Path, on_fault: OnFault | None = None) -> list[Path]:
    """Lists the tables at `path`. Files such as .txt and .log count only if there is no .csv or the like."""
    files = data_files(path, (*TABLE_SUFFIXES, *LOOSE_TABLE_SUFFIXES, ".json"), on_fault)
    if files == [path]:
        return files
    if certain := [file for file in files if content_suffix(file.name) in TABLE_SUFFIXES]:
        return certain
    files = [file for file in files if not file.name.lower().startswith(_NOTES)]
    return [file for file in files if content_suffix(file.name) != ".json"] or files


def require_present(path: Path) -> None:
    with explained(path):
        path.stat()
        if not (path.is_file() or path.is_dir()):
            raise PocketfedError("neither a file nor a folder")


def has_suffix(path: Path, *suffixes: str) -> bool:
    return path.suffix.lower() in suffixes


def _walk(
    folder: str, suffixes: tuple[str, ...], visited: set[str], depth: int, on_fault: OnFault | None
) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in visited:  # Links can lead in circles.
        return
    visited.add(real)
    if depth < 0:
        raise PocketfedError(f"{folder} lies more than {MAX_DEPTH} folders deep")
    with explained(folder), os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: oldest_first(entry.name))
    packed_copies = {f"{entry.name}.gz" for entry in entries}  # As while a log is being compressed.
    for entry in entries:
        if entry.name.startswith(_LEFT_BY_SYSTEMS) or entry.name in packed_copies:
            continue
        try:
            with explained(entry.path):
                is_folder, is_file = entry.is_dir(), entry.is_file()
            if is_folder:
                yield from _walk(entry.path, suffixes, visited, depth - 1, on_fault)
            elif content_suffix(entry.name) in suffixes and is_file:
                yield entry.path
        except PocketfedError as fault:
            if on_fault is None:
                raise
            on_fault(Path(entry), fault)
