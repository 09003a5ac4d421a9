"""MNIST (LeCun, Cortes and Burges): the original IDX files, and the sample that ships with pocketfed."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from pocketfed.models.data.arrays import read_arrays
from pocketfed.models.data.downloads import PublicFile, cached
from pocketfed.models.data.examples import Array, Examples
from pocketfed.models.errors import PocketfedError, explained

_MIRROR = "https://storage.googleapis.com/cvdf-datasets/mnist"
_CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
_MAX_IDX_BYTES = 2**30
_SAMPLE = Path(__file__).with_name("mnist_sample")


def load_mnist(folder: Path | None) -> tuple[Examples, Examples]:
    """The training and test sets, as bytes from 0 to 255."""
    folder = folder or cached(
        "mnist", [PublicFile(name, f"{_MIRROR}/{name}", md5) for name, md5 in _CHECKSUMS.items()]
    )
    return _read_split(folder, "train"), _read_split(folder, "t10k")


def load_mnist_sample() -> tuple[Examples, Examples]:
    return read_arrays(_SAMPLE / "train.npz")[0], read_arrays(_SAMPLE / "test.npz")[0]


def _read_split(folder: Path, split: str) -> Examples:
    images = _read_idx(_find(folder, f"{split}-images-idx3-ubyte"), axes=3)
    labels = _read_idx(_find(folder, f"{split}-labels-idx1-ubyte"), axes=1)
    if len(images) != len(labels):
        raise PocketfedError(f"{folder}: {len(images):,} {split} images but {len(labels):,} labels")
    return Examples(images[..., np.newaxis], labels.astype(np.int32))


def _find(folder: Path, stem: str) -> Path:
    # Browsers unpack the files, and the archives name their content "...images.idx3-ubyte".
    for name in f"{stem}.gz", stem, stem.replace("-idx", ".idx"):
        if (folder / name).is_file():
            return folder / name
    raise PocketfedError(f"{folder} has no {stem}.gz; data.dir must hold {', '.join(_CHECKSUMS)}")


def _read_idx(path: Path, *, axes: int) -> Array:
    opener = gzip.open if path.suffix == ".gz" else open
    with explained(path, EOFError, zlib.error), opener(path, "rb") as file:
        header = file.read(4 + 4 * axes)
        if len(header) < 4 + 4 * axes or header[:4] != bytes([0, 0, 8, axes]):
            raise PocketfedError(f"not an IDX file of bytes with {axes} axes")
        shape = struct.unpack(f">{axes}I", header[4:])
        size = math.prod(shape)
        if not 0 < size <= _MAX_IDX_BYTES:
            raise PocketfedError(f"its header gives the shape {shape}, which is empty or over 1 GB")
        content = file.read(size + 1)
        if len(content) != size:
            raise PocketfedError(f"its length does not match the shape {shape} in its header")
    return np.frombuffer(content, np.uint8).reshape(shape)
