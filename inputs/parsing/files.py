"""Finds the data files in a folder, opens text, and records what had to be left out of a file."""

import contextlib
import gzip
import io
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from pocketfed.core.errors import PocketfedError, explained

log = logging.getLogger(__name__)

MAX_DEPTH = 16
MAX_LINE_LENGTH = 2**24
NOT_UTF8 = 'not UTF-8 text; save it as UTF-8 (in Excel, as "CSV UTF-8")'

_LEFT_BY_SYSTEMS = (".", "~$", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")
_MOST_NAMED_FAULTS = 5
_UNDECODED = re.compile("[\udc80-\udcff]")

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

    An entry that cannot be searched goes to `on_fault`, or else is an error.
    """
    require_present(path)
    if not path.is_dir():
        return [path]
    return [Path(name) for name in _walk(str(path), tuple(suffixes), set(), MAX_DEPTH, on_fault)]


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
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(_LEFT_BY_SYSTEMS):
            continue
        try:
            with explained(entry.path):
                is_folder, is_file = entry.is_dir(), entry.is_file()
            if is_folder:
                yield from _walk(entry.path, suffixes, visited, depth - 1, on_fault)
            elif entry.name.lower().endswith(suffixes) and is_file:
                yield entry.path
        except PocketfedError as fault:
            if on_fault is None:
                raise
            on_fault(Path(entry), fault)


@contextlib.contextmanager
def open_text(path: Path, *, tolerant: bool = False) -> Iterator[Iterator[str]]:
    """Opens the lines of a UTF-8 file. A fault in the block is reported with the file's name.

    If `tolerant`, other bytes are left for `is_garbled` to find, and a line that is too long comes in pieces.
    """
    errors = "surrogateescape" if tolerant else "strict"
    opener = gzip.open if has_suffix(path, ".gz") else io.open
    with explained(path, EOFError), opener(path, "rt", encoding="utf-8-sig", errors=errors) as file:
        try:
            yield _lines(file, tolerant)
        except UnicodeDecodeError as fault:
            raise PocketfedError(NOT_UTF8) from fault


def is_garbled(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def _lines(file: TextIO, tolerant: bool) -> Iterator[str]:
    while line := file.readline(MAX_LINE_LENGTH):
        if len(line) == MAX_LINE_LENGTH and not tolerant:
            raise PocketfedError(f"has a line of more than {MAX_LINE_LENGTH:,} characters")
        yield line
