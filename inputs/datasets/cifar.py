"""CIFAR-10 (Krizhevsky, 2009), from its binary version: the Python version is a pickle."""

import tarfile
import zlib
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.inputs.datasets.downloads import PublicFile, cached, first_present
from pocketfed.inputs.formats.base import Source, joined
from pocketfed.runtime.schema import Schema

ARCHIVE = PublicFile(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"
)

_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_BATCHES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_UNPACKED = "cifar-10-batches-bin"
_RECORD_BYTES = 1 + 3 * 32 * 32
_MAX_BATCH_BYTES = 10_000 * _RECORD_BYTES


def load_cifar10(folder: Path | None, *, augment: bool) -> Source:
    folder = folder or cached("cifar10", [ARCHIVE])
    needed = f"{ARCHIVE.name}, or the .bin files in it"
    found = first_present(folder, [_BATCHES[0], f"{_UNPACKED}/{_BATCHES[0]}", ARCHIVE.name], needed)
    *train, test = _read_archive(found) if found.name == ARCHIVE.name else _read_files(found.parent)
    schema = Schema(kind="images", label_names=_CLASSES, image_shape=(32, 32, 3), crop=24, augments=augment)
    return Source(schema, joined(train, folder), test)


def _read_files(folder: Path) -> list[Examples]:
    batches = []
    for name in _BATCHES:
        with explained(folder / name), (folder / name).open("rb") as file:
            batches.append(_parse(file.read(_MAX_BATCH_BYTES + 1)))
    return batches


def _read_archive(path: Path) -> list[Examples]:
    batches = {}
    with explained(path, tarfile.TarError, EOFError, zlib.error), tarfile.open(path, "r:gz") as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            if name in _BATCHES and member.isfile() and (file := archive.extractfile(member)):
                batches[name] = _parse(file.read(_MAX_BATCH_BYTES + 1))
        if missing := [name for name in _BATCHES if name not in batches]:
            raise PocketfedError(f"has no {missing[0]}")
    return [batches[name] for name in _BATCHES]


def _parse(content: bytes) -> Examples:
    """A record is a label, then the red, green and blue planes."""
    if not content or len(content) % _RECORD_BYTES:
        raise PocketfedError(f"a batch must be 1 to 10,000 whole records of {_RECORD_BYTES:,} bytes")
    records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD_BYTES)
    if records[:, 0].max() >= len(_CLASSES):
        raise PocketfedError("has labels above 9, so it is not CIFAR-10")
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return Examples(np.ascontiguousarray(images), records[:, 0].astype(np.int32))
