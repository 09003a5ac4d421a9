"""Reads the JSON files of the LEAF benchmark (Caldas et al., 2018), in which each user is a client."""

import contextlib
import json
import re
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError, explained

MAX_BYTES = 2**30

_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(users|num_samples|user_data|hierarchies)"\s*:\s*[\[{]')


def is_leaf(path: Path) -> bool:
    if path.suffix.lower() == ".json":
        with contextlib.suppress(OSError), path.open("rb") as file:
            return _START.match(file.read(256)) is not None
    return False


def read_leaf(path: Path) -> dict[str, Array]:
    """Returns the arrays x and client and, if the file has labels, y."""
    with explained(path):
        if path.stat().st_size > MAX_BYTES:
            raise PocketfedError(f"is over {MAX_BYTES >> 30} GB; give a folder of smaller files")
        try:
            users = {
                name: held for name, held in json.loads(path.read_bytes())["user_data"].items() if held["x"]
            }
            keys = ["x", "y"] if all("y" in held for held in users.values()) else ["x"]
            if uneven := [name for name, held in users.items() if len({len(held[key]) for key in keys}) > 1]:
                raise PocketfedError(f"x and y of user {uneven[0]!r:.60} differ in length")
            arrays = {key: np.array([row for held in users.values() for row in held[key]]) for key in keys}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as fault:
            raise PocketfedError(
                f"is not LEAF's JSON, in which each user has an x of equal rows and a y ({fault!s:.100})"
            ) from fault
        if arrays["x"].dtype.kind == "U":
            raise PocketfedError(
                "has words or file names as its x, and only numbers are read; "
                "save each user's text as a .txt file, or photos in a folder, and use --per-client"
            )
    return arrays | {"client": np.repeat(list(users), [len(held["x"]) for held in users.values()])}
