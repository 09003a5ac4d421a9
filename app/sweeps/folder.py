"""The folder of a sweep: a run folder for each trial, and a file that marks it as ours to write in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pocketfed.core.errors import explained
from pocketfed.core.files import read_json, require_vacant, to_json, write_atomically

_RECORD = "sweep.json"
_FORMAT: Literal[1] = 1


@dataclass(frozen=True)
class _Record:
    format: Literal[1] = _FORMAT


def claim(folder: Path) -> None:
    with explained(f"cannot use {folder}"):
        is_ours = (folder / _RECORD).exists()
    if is_ours:
        read_json(_Record, folder / _RECORD, newest_format=_FORMAT)
        return
    require_vacant(folder)
    with explained(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / _RECORD, to_json(_Record()))
