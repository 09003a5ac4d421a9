"""Examples in an .npz file: `x`, `y` and, optionally, the `client` who holds each row."""

from pathlib import Path

from pocketfed.models.data.examples import Array, Examples
from pocketfed.models.errors import PocketfedError, explained
from pocketfed.models.files import read_npz


def read_arrays(path: Path) -> tuple[Examples, Array | None]:
    stored = read_npz(path)
    arrays = {name.lower(): array for name, array in stored.items()}
    with explained(path):
        if len(arrays) < len(stored) or not {"x", "y"} <= arrays.keys():
            raise PocketfedError(f"needs one array named x and one named y, but has {list(stored)!r:.200}")
        x, y, owners = arrays["x"], arrays["y"], arrays.get("client")
        for name, array in ("x", x), ("y", y):
            if array.dtype.kind not in "biuf":
                raise PocketfedError(f"{name} must hold numbers, not {array.dtype.name}")
            if array.ndim == 0 or array.size == 0:
                raise PocketfedError(f"{name} holds no examples")
        if len(x) != len(y):
            raise PocketfedError(f"x has {len(x):,} rows but y has {len(y):,}")
        if owners is not None and owners.shape not in ((len(y),), (len(y), 1)):
            raise PocketfedError(f"client must have one entry for each of the {len(y):,} rows")
    return Examples(x, y), None if owners is None else owners.ravel()
