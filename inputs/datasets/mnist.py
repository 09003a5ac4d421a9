"""MNIST (LeCun, Cortes and Burges), its bundled sample, and Fashion-MNIST (Xiao, Rasul and Vollgraf)."""

import gzip
import math
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.inputs.datasets.downloads import PublicFile, cached, first_present
from pocketfed.inputs.formats.arrays import read_arrays
from pocketfed.inputs.formats.base import Source
from pocketfed.runtime.schema import Schema

_NAMES = [
    f"{split}-{part}-ubyte.gz" for split in ("train", "t10k") for part in ("images-idx3", "labels-idx1")
]
_DIGITS = tuple("0123456789")
_CLOTHES = (
    *("T-shirt or top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_MAX_IDX_BYTES = 2**30
_SAMPLE = Path(__file__).with_name("mnist_sample")


def _published(address: str, *checksums: str) -> list[PublicFile]:
    return [PublicFile(f"{address}/{name}", md5) for name, md5 in zip(_NAMES, checksums, strict=True)]


MNIST_FILES = _published(
    "https://storage.googleapis.com/cvdf-datasets/mnist",
    "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "d53e105ee54ea40749a09fcbcd1e9432",
    "9fb629c4189551a2d022fa330f9573f3",
    "ec29112dd5afa0611ce80d1b7f02629c",
)
FASHION_FILES = _published(
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)


def load_mnist(folder: Path | None) -> Source:
    return _source(_read_splits(folder or cached("mnist", MNIST_FILES)), _DIGITS)


def load_fashion_mnist(folder: Path | None) -> Source:
    return _source(_read_splits(folder or cached("fashion-mnist", FASHION_FILES)), _CLOTHES)


def load_mnist_sample() -> Source:
    return _source([read_arrays(_SAMPLE / name)[0] for name in ("train.npz", "test.npz")], _DIGITS)


def _source(splits: Sequence[Examples], names: tuple[str, ...]) -> Source:
    train, test = splits
    return Source(Schema(kind="images", label_names=names, image_shape=train.x.shape[1:]), train, test)


def _read_splits(folder: Path) -> list[Examples]:
    splits = []
    for images_name, labels_name in _NAMES[:2], _NAMES[2:]:
        images = _read_idx(_find(folder, images_name), axes=3)
        labels = _read_idx(_find(folder, labels_name), axes=1)
        if len(images) != len(labels):
            raise PocketfedError(
                f"{folder / images_name} has {len(images):,} images but {len(labels):,} labels"
            )
        splits.append(Examples(images[..., np.newaxis], labels.astype(np.int32)))
    return splits


def _find(folder: Path, name: str) -> Path:
    # Browsers unpack the files, and the archives name their content "...images.idx3-ubyte".
    stem = name.removesuffix(".gz")
    return first_present(folder, [name, stem, stem.replace("-idx", ".idx")], ", ".join(_NAMES))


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
