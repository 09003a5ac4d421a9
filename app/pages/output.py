"""Writing a report's files in place of an earlier report's, and of nothing else."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import read_json, to_json, write_atomically
from pocketfed.core.records import matching
from pocketfed.runtime.manifest import BlobRef

_LEDGER = ".pocketfed-report.json"
_FORMAT: Literal[1] = 1


@dataclass(frozen=True)
class _Written:
    name: Annotated[str, matching(r"[a-z0-9-]+\.(html|png)", "the name of a report's file")]
    content: BlobRef


@dataclass(frozen=True, kw_only=True)
class _Ledger:
    """Files are known by their content, so one that the user has since edited is the user's."""

    format: Literal[1] = _FORMAT
    files: tuple[_Written, ...] = ()


def replace_report(folder: Path, files: Mapping[str, bytes]) -> None:
    ledger = folder / _LEDGER
    with explained(f"cannot write a report to {folder}"):
        if folder.exists() and not folder.is_dir():
            raise PocketfedError("it is a file; a report is a folder")
        listed = read_json(_Ledger, ledger, newest_format=_FORMAT).files if ledger.exists() else ()
        earlier = tuple(each for each in listed if _is_intact(folder / each.name, each.content))
        own = {each.name for each in earlier}
        for name in files:
            if name not in own and os.path.lexists(folder / name):
                raise PocketfedError(f"its {name} is not as an earlier report left it; choose another --out")
        fresh = tuple(_Written(name, BlobRef.of(content)) for name, content in files.items())
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(ledger, to_json(_Ledger(files=earlier + fresh)))  # True wherever a crash comes.
        for name, content in files.items():
            write_atomically(folder / name, content)
        for name in own - set(files):
            (folder / name).unlink()


def _is_intact(path: Path, content: BlobRef) -> bool:
    return not path.is_symlink() and path.is_file() and BlobRef.of(path.read_bytes()) == content
