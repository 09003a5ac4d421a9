"""Public data files: read from the user's folder, or downloaded once and checked."""

import hashlib
import http.client
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from tqdm import tqdm

from pocketfed.models.errors import PocketfedError, explained
from pocketfed.models.files import write_atomically


@dataclass(frozen=True)
class PublicFile:
    name: str
    url: str
    md5: str


def cached(dataset: str, files: Sequence[PublicFile]) -> Path:
    """The cache folder that holds `files`, after downloading any that are missing."""
    folder = platformdirs.user_cache_path("pocketfed") / "data" / dataset
    for file in files:
        if (folder / file.name).exists():
            continue
        try:
            content = _download(file)
        except (OSError, http.client.HTTPException) as fault:
            raise PocketfedError(
                f"cannot download {file.url} ({getattr(fault, 'reason', fault)}); put "
                f"{', '.join(file.name for file in files)} in {folder}, or name their folder in data.dir"
            ) from fault
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != file.md5:
            raise PocketfedError(f"the download of {file.url} does not match its checksum; try again")
        with explained(f"cannot write to {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / file.name, content)
    return folder


def _download(file: PublicFile) -> bytes:
    with urllib.request.urlopen(file.url, timeout=30) as response:
        with tqdm.wrapattr(response, "read", response.length, desc=file.name, disable=None) as metered:
            return b"".join(iter(lambda: metered.read(2**16), b""))
