"""Reading and writing files so that a crash never leaves half of one."""

import contextlib
import hashlib
import io
import json
import math
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.computed_rows import Rows
from pocketfed.core.errors import PocketfedError, explained, reporting_shortages
from pocketfed.core.records import Record, format_needed, plain, read_record

MAX_ARRAY_BYTES = 16 * 2**30
MAX_JSON_BYTES = 32 * 2**20


def write_atomically(path: Path, content: bytes, *, mode: int = 0o666, durable: bool = True) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as fault:
        fault.filename = str(path)  # A failed write names no file, and a failed open only the draft.
        raise
    finally:
        draft.unlink(missing_ok=True)
    if durable and os.name == "posix":  # The rename itself is durable only once its folder is.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_drafts(folder: Path) -> None:
    """Clear away what a killed writer left. Call it only while nothing else can be writing to `folder`."""
    for draft in folder.glob(".*.????????.draft"):
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def require_vacant(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise PocketfedError(f"{folder} already exists and is not an empty folder; choose another")


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a draft that becomes `folder` once it is complete. Nothing is overwritten."""
    require_vacant(folder)
    target = folder.resolve()
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.draft")
    try:
        with reporting_shortages(folder):
            draft.mkdir(parents=True)
            yield draft
            if target.exists():  # It may be a shell's working directory or a mount, so it has to stay.
                for entry in draft.iterdir():
                    shutil.move(entry, target)
            else:
                draft.rename(target)
    except OSError as fault:
        raise PocketfedError(f"cannot write {folder}: {fault.strerror}") from fault
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def to_json(record: Any) -> bytes:
    """A record's JSON. Its `format`, if it has one, is raised to what its content needs."""
    table = plain(record)
    if "format" in table:
        table["format"] = max(table["format"], format_needed(record))
    return json.dumps(table, indent=1, allow_nan=False).encode() + b"\n"


def from_json(kind: type[Record], content: bytes, *, newest_format: int) -> Record:
    """Read a record that carries a `format` number, refusing one written by a later release."""
    if len(content) > MAX_JSON_BYTES:
        raise PocketfedError(f"larger than {MAX_JSON_BYTES // 2**20} MB")
    with explained("not valid JSON", ValueError, RecursionError):
        table = json.loads(content)
    version = table.get("format") if isinstance(table, dict) else None
    if isinstance(version, int) and version > newest_format:
        raise PocketfedError(f"format {version} is newer than this pocketfed reads; upgrade pocketfed")
    return read_record(kind, table)


def read_json(kind: type[Record], path: Path, *, newest_format: int) -> Record:
    with explained(path), path.open("rb") as file:
        return from_json(kind, file.read(MAX_JSON_BYTES + 1), newest_format=newest_format)


def to_npz(*ordered: Array, named: Mapping[str, Any] | None = None) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, *ordered, **(named or {}))
    return buffer.getvalue()


def read_npz(path: Path) -> dict[str, Array]:
    """The arrays of an .npz file, in the order in which they were saved."""
    with explained(path, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise PocketfedError("not a complete .npz file, as numpy.savez writes one")
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            if sum(member.file_size for member in members) > MAX_ARRAY_BYTES:
                raise PocketfedError(f"its arrays take more than {MAX_ARRAY_BYTES // 2**30} GB")
            return {member.filename[:-4]: _read_array(archive, member) for member in members}


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with explained(f"array {member.filename[:-4]!r}", ValueError), archive.open(member) as file:
        try:
            array: Array = np.lib.format.read_array(file, allow_pickle=False)
        except MemoryError as fault:  # NumPy's has the shape that it was asked for.
            if math.prod(getattr(fault, "shape", ())) > member.file_size:
                raise PocketfedError("its header claims more numbers than it holds") from fault
            raise
    return array


def fingerprint(arrays: Iterable[Rows]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        is_whole = isinstance(array, np.ndarray)
        for part in [array] if is_whole else (array[at : at + 100] for at in range(0, len(array), 100)):
            digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()
