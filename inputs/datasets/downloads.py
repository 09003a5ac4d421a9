"""Public data files: read from the user's folder, or downloaded once and checked."""

import hashlib
import http.client
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from tqdm import tqdm

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import write_atomically

MAX_DOWNLOAD_BYTES = 2**29
# Other places with the same files, tried in turn. Whatever they send must match the same checksum.
MIRRORS = {
    "https://storage.googleapis.com/cvdf-datasets/mnist": ["https://ossci-datasets.s3.amazonaws.com/mnist"],
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion": [
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
    ],
    "https://www.cs.toronto.edu/~kriz": ["https://cave.cs.toronto.edu/kriz"],
    "https://www.gutenberg.org/files/100/old/old": ["https://www.gutenberg.org/files/100/old"],
}


@dataclass(frozen=True)
class PublicFile:
    url: str
    md5: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def urls(self) -> list[str]:
        return [self.url, *(f"{site}/{self.name}" for site in MIRRORS.get(self.url.rpartition("/")[0], []))]

    def matches(self, content: bytes | bytearray) -> bool:
        return hashlib.md5(content, usedforsecurity=False).hexdigest() == self.md5


def cached(dataset: str, files: Sequence[PublicFile], *, substitute: PublicFile | None = None) -> Path:
    """The cache folder that holds `files`, after downloading any that are missing.

    A `substitute` serves in place of a file that cannot be had.
    """
    folder = platformdirs.user_cache_path("pocketfed") / "data" / dataset
    for file in files:
        choices = [file, substitute] if substitute else [file]
        if any(_is_kept(choice, folder / choice.name) for choice in choices):
            continue
        faults = []
        for choice, url in [(each, url) for each in choices for url in each.urls]:
            try:
                content = _download(url, choice)
            except (OSError, http.client.HTTPException) as fault:
                faults.append(f"{url} ({getattr(fault, 'reason', fault)})")
                continue
            with explained(f"cannot write to {folder}"):
                folder.mkdir(parents=True, exist_ok=True)
                write_atomically(folder / choice.name, content)
            break
        else:
            raise PocketfedError(
                f"cannot download {' or '.join(faults)}; put {', '.join(file.name for file in files)} "
                f"in {folder}, or name their folder in data.dir"
            )
    return folder


def first_present(folder: Path, names: Sequence[str], needed: str) -> Path:
    """The first of `names` in `folder`. `needed` completes "data.dir must hold ..."."""
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise PocketfedError(f"{folder} has no {names[0]}; data.dir must hold {needed}")


def _is_kept(file: PublicFile, path: Path) -> bool:
    with explained(path):
        if path.exists() and not file.matches(path.read_bytes()):
            raise PocketfedError("does not match its checksum; delete it to download it again")
        return path.exists()


def _download(url: str, file: PublicFile) -> bytes:
    content = bytearray()
    with (
        urllib.request.urlopen(url, timeout=30) as response,
        tqdm(desc=file.name, total=response.length, unit="B", unit_scale=True, disable=None) as progress,
    ):
        while len(content) <= MAX_DOWNLOAD_BYTES and (chunk := response.read(2**16)):
            content += chunk
            progress.update(len(chunk))
    if not file.matches(content):
        raise OSError("it does not match its checksum")
    return bytes(content)
