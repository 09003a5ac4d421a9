"""Examples in an .npz file: `x`, `y` and, optionally, the `client` who holds each row."""

import tokenize
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import read_npz


def read_arrays(path: Path) -> tuple[Examples, Array | None]:
    """The examples, whose labels may be text, and their owners if the file names them."""
    arrays = _read(path, "x", "y")
    x, y, owners = arrays["x"], arrays["y"], arrays.get("client")
    with explained(path):
        if y.dtype.kind not in "biufU" or y.ndim == 0:
            raise PocketfedError(f"y must hold a number or a name for each row, not {y.dtype.name} {y.shape}")
        if len(x) != len(y):
            raise PocketfedError(f"x has {len(x):,} rows but y has {len(y):,}")
        if owners is not None and owners.shape not in ((len(y),), (len(y), 1)):
            raise PocketfedError(f"client must have one entry for each of the {len(y):,} rows")
    return Examples(x, y), None if owners is None else owners.ravel()


def read_unlabelled(path: Path) -> Array:
    return _read(path, "x")["x"]


def _read(path: Path, *needed: str) -> dict[str, Array]:
    try:
        stored = read_npz(path)
    except (RuntimeError, SyntaxError, TypeError, OverflowError, tokenize.TokenError) as fault:
        raise PocketfedError(f"{path}: damaged ({fault})") from fault  # In the zip's or an array's header.
    arrays = {name.lower(): array for name, array in stored.items()}
    with explained(path, UnicodeDecodeError):
        if len(arrays) < len(stored) or not arrays.keys() >= set(needed):
            names = " and one named ".join(needed)
            raise PocketfedError(f"needs one array named {names}, but has {list(stored)!r:.200}")
        if arrays["x"].dtype.kind not in "biuf":
            raise PocketfedError(f"x must hold numbers, not {arrays['x'].dtype.name}")
        if arrays["x"].ndim == 0 or arrays["x"].size == 0:
            raise PocketfedError("x holds no examples")
        return {
            name: np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
            for name, array in arrays.items()
        }
