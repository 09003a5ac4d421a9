"""Finding the data files in a folder, among whatever else systems and people leave there."""

import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.runtime.schema import Kind

# Formats that Pillow cannot open are listed too: such photos must be refused, not passed over.
PHOTO_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".avif",
    ".heic",
    ".heif",
)
SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "table": (".csv", ".tsv"),
    "arrays": (".npz",),
    "images": (*PHOTO_SUFFIXES, ".npz"),
    "text": (".txt", ".npz"),
}
MAX_DEPTH = 16

_LEFT_BY_SYSTEMS = (".", "~$", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")

OnFault = Callable[[Path, PocketfedError], None]


def data_files(path: Path, suffixes: Collection[str], on_fault: OnFault | None = None) -> list[Path]:
    """`path` if it is a file, or else the files below it that have one of `suffixes`, in a fixed order.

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
