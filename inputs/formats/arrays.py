"""The arrays format: an .npz file with `x`, `y` and, optionally, the `client` of each row; or LEAF's JSON."""

import dataclasses
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import read_npz
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.base import (
    Format,
    Source,
    UnlabelledBlock,
    fit_scaling,
    joined,
    natural,
    require_rows,
    standardised,
)
from pocketfed.inputs.formats.labels import class_names, targets
from pocketfed.inputs.formats.named import as_x_and_y, find_parts, part_features
from pocketfed.inputs.parsing.categories import has_lookalikes
from pocketfed.inputs.parsing.files import Omissions, OnFault, data_files, has_suffix
from pocketfed.inputs.parsing.leaf import is_leaf, read_leaf
from pocketfed.runtime.schema import MAX_COLUMNS, Scaling, Schema

_UNLIKE_DEVIATIONS = 10


class ArraysFormat(Format):
    suffixes = (".npz",)
    expected = "an .npz file"
    settings = ("scaling", "classes")

    def load(self, files: Sequence[Path], root: Path, data: DataSettings, task: Task | None) -> Source:
        named_arrays = _named_arrays(files[0])
        if named_arrays.parts:
            data.refuse(("scaling",), "has no use with named arrays; scale them inside the model")
        parts, owners = zip(*(read_arrays(file, named_arrays) for file in files), strict=True)
        examples = joined(parts, root)
        x, y = examples.x, examples.y
        with explained(root):
            found = np.unique(y).tolist() if y.dtype.kind == "U" else []
            exact = has_lookalikes(found) or has_lookalikes(data.classes)
            names = class_names(found, data, exact=exact) if found or data.classes else ()
            schema = dataclasses.replace(named_arrays, label_names=names, exact_labels=exact)
            if found:
                examples = Examples(x, targets(y, schema))
            shape = (*x.shape[1:], 1) if x.ndim == 3 else x.shape[1:]
            is_picture = (
                len(shape) == 3 and shape[2] in (1, 3) and 8 <= min(shape[:2]) <= max(shape[:2]) <= 2048
            )
            if data.scaling == "pixels" or (data.scaling is None and x.dtype == np.uint8 and is_picture):
                schema = dataclasses.replace(schema, kind="images", image_shape=shape if is_picture else ())
            elif data.scaling == "standard":
                channels = x.shape[-1] if x.ndim > 1 else 1
                if channels > MAX_COLUMNS:
                    raise PocketfedError(
                        f"can standardise {MAX_COLUMNS:,} values along the last axis, not {channels:,}"
                    )
                target = Scaling() if task == "regression" and y.size == len(y) else None
                schema = dataclasses.replace(schema, channels=(Scaling(),) * channels, target=target)
            if y.size > len(y) and _scales_outputs(examples.y, data, task):
                count = next(count for count in (y[0].size, y.shape[-1], 1) if count <= MAX_COLUMNS)
                schema = dataclasses.replace(schema, targets=(Scaling(),) * count)
            named = [each for each in owners if each is not None]
            if 0 < len(named) < len(files):
                raise PocketfedError("only some of its files have a client array")
            clients = natural(np.concatenate(named)) if named else None
        return Source(schema, examples, owners=clients, file_sizes=[len(part) for part in parts])

    def find(self, path: Path, on_fault: OnFault | None = None) -> list[Path]:
        files = data_files(path, (".npz", ".json"), on_fault)
        return [file for file in files if file == path or has_suffix(file, ".npz") or is_leaf(file)]

    def files(self, path: Path, on_fault: OnFault | None = None) -> list[Path]:
        return [path] if is_leaf(path) else super().files(path, on_fault)

    def read(self, file: Path, root: Path, schema: Schema, omissions: Omissions | None) -> Iterator[Examples]:
        yield read_arrays(file, schema)[0]

    def read_unlabelled(self, file: Path, schema: Schema) -> Iterator[UnlabelledBlock]:
        x = _read(file, schema, "x")["x"]
        yield UnlabelledBlock(file, range(len(x)), x)

    def from_python(self, items: Sequence[Any], schema: Schema) -> Array | None:
        if not schema.parts or not all(isinstance(item, Mapping) for item in items):
            return None
        rows = [{name: np.asarray(value)[None] for name, value in item.items()} for item in items]
        return np.concatenate([as_x_and_y(row, schema)["x"] for row in rows])

    def fit(self, schema: Schema, source: Source, rows: Array) -> Schema:
        x, count = source.examples.x, len(schema.channels)
        by_channel = x.reshape(len(x), -1, count) if count else x
        channels = (by_channel[rows, :, at] for at in range(count))
        return dataclasses.replace(schema, channels=tuple(map(fit_scaling, channels)))

    def features(self, x: Array, schema: Schema) -> Array:
        if schema.parts:
            return part_features(x, schema)
        if not schema.channels:
            return x
        x = x.reshape(-1, 1) if x.ndim == 1 else x
        if x.shape[-1] != len(schema.channels):
            raise PocketfedError(f"the last axis of x has {x.shape[-1]} values, not {len(schema.channels)}")
        require_rows(np.isfinite(x), x, "x", "a finite number")
        return standardised(x, schema.channels)

    def suggest(self, data: DataSettings, source: Source) -> DataSettings:
        if source.schema.parts:
            return data
        return dataclasses.replace(data, scaling="pixels" if source.schema.image_shape else "standard")


def reader_for(file: Path, data_format: Format) -> Format:
    """Returns the format that reads `file`. Most formats write their split files as arrays."""
    holds_arrays = has_suffix(file, ".npz") or is_leaf(file)
    return ArraysFormat() if holds_arrays and data_format.split_suffix == ".npz" else data_format


def load_files(data_format: Format, schema: Schema, roots: Mapping[Path, Path], path: Path) -> Source:
    """Does the rest of `Format.load` once the schema is known. `roots` maps each file to its root folder."""
    parts = [list(reader_for(file, data_format).read(file, roots[file], schema, None)) for file in roots]
    examples = joined([block for blocks in parts for block in blocks], path)
    return Source(schema, examples, file_sizes=[sum(map(len, blocks)) for blocks in parts])


def read_arrays(path: Path, schema: Schema | None = None) -> tuple[Examples, Array | None]:
    """Returns the examples, whose labels may be text, and their owners if the file names them."""
    arrays = _read(path, schema or Schema(), "x", "y")
    x, y, owners = arrays["x"], arrays["y"], arrays.get("client")
    with explained(path):
        if y.dtype.kind not in "biufU" or y.ndim == 0:
            raise PocketfedError(f"y must hold a number or a name for each row, not {y.dtype.name} {y.shape}")
        if len(x) != len(y):
            raise PocketfedError(f"x has {len(x):,} rows but y has {len(y):,}")
        if owners is not None and owners.shape not in ((len(y),), (len(y), 1)):
            raise PocketfedError(f"client must have one entry for each of the {len(y):,} rows")
    return Examples(x, y), None if owners is None else owners.ravel()


def _named_arrays(path: Path) -> Schema:
    stored = _stored(path)
    with explained(path):
        parts, label = find_parts(stored)
    return Schema(parts=parts, label=label)


def _stored(path: Path) -> dict[str, Array]:
    try:
        return (read_leaf if is_leaf(path) else read_npz)(path)
    except (RuntimeError, SyntaxError, TypeError, OverflowError, tokenize.TokenError) as fault:
        raise PocketfedError(f"{path}: damaged ({fault})") from fault  # In the zip's or an array's header.


def _read(path: Path, schema: Schema, *needed: str) -> dict[str, Array]:
    stored = _stored(path)
    with explained(path, UnicodeDecodeError):
        stored = as_x_and_y(stored, schema)
        arrays = {name.lower(): array for name, array in stored.items()}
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


def _scales_outputs(y: Array, data: DataSettings, task: Task | None) -> bool:
    """Says whether to scale several outputs: if asked to, or if some would dominate the loss."""
    if data.scaling == "standard" and task == "regression":
        return True
    is_regression = task == "regression" or (task is None and y.dtype.kind == "f" and (y % 1).any())
    # Labels within 1 may be meant for a last layer, such as a sigmoid, that could not reach scaled ones.
    if data.scaling == "none" or not is_regression or np.abs(y).max() <= 1:
        return False
    deviations = y.std(axis=0)[y.min(axis=0) < y.max(axis=0)]
    return bool((deviations * _UNLIKE_DEVIATIONS < deviations.max(initial=0)).any())
