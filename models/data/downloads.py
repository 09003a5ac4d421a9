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

MAX_DOWNLOAD_BYTES = 2**29


@dataclass(frozen=True)
class PublicFile:
    url: str
    md5: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def matches(self, content: bytes | bytearray) -> bool:
        return hashlib.md5(content, usedforsecurity=False).hexdigest() == self.md5


def cached(dataset: str, files: Sequence[PublicFile]) -> Path:
    """The cache folder that holds `files`, after downloading any that are missing."""
    folder = platformdirs.user_cache_path("pocketfed") / "data" / dataset
    for file in files:
        path = folder / file.name
        if path.exists():
            with explained(path):
                if not file.matches(path.read_bytes()):
                    raise PocketfedError("does not match its checksum; delete it to download it again")
            continue
        try:
            content = _download(file)
        except (OSError, http.client.HTTPException) as fault:
            raise PocketfedError(
                f"cannot download {file.url} ({getattr(fault, 'reason', fault)}); put "
                f"{', '.join(file.name for file in files)} in {folder}, or name their folder in data.dir"
            ) from fault
        if not file.matches(content):
            raise PocketfedError(f"the download of {file.url} does not match its checksum; try again")
        with explained(f"cannot write to {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, bytes(content))
    return folder


def first_present(folder: Path, names: Sequence[str], needed: str) -> Path:
    """The first of `names` in `folder`. `needed` completes "data.dir must hold ..."."""
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise PocketfedError(f"{folder} has no {names[0]}; data.dir must hold {needed}")


def _download(file: PublicFile) -> bytearray:
    content = bytearray()
    with (
        urllib.request.urlopen(file.url, timeout=30) as response,
        tqdm(desc=file.name, total=response.length, unit="B", unit_scale=True, disable=None) as progress,
    ):
        while len(content) <= MAX_DOWNLOAD_BYTES and (chunk := response.read(2**16)):
            content += chunk
            progress.update(len(chunk))
    return content
