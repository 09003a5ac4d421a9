"""Turning stored examples into what a plan's graphs take, alike in the simulator and on devices."""

from pathlib import Path

import numpy as np

from pocketfed.models.data.arrays import read_arrays
from pocketfed.models.data.examples import Array, Examples
from pocketfed.models.errors import PocketfedError, explained
from pocketfed.models.plan.model_spec import ModelSpec


def encode_examples(examples: Examples, spec: ModelSpec, *, pixels: bool) -> Examples:
    """Raises a PocketfedError that names the first row at fault."""
    return Examples(_inputs(examples.x, spec, pixels), _labels(examples.y, spec))


def read_encoded(path: Path, spec: ModelSpec, *, pixels: bool) -> Examples:
    examples, _ = read_arrays(path)
    with explained(path):
        return encode_examples(examples, spec, pixels=pixels)


def scaled_pixels(x: Array) -> Array:
    """Whole numbers run to 255; floats must already run to 1."""
    if x.dtype.kind not in "iu":
        _require((x >= 0) & (x <= 1), x, "x", "between 0 and 1 (or store pixels as uint8)")
        return x
    if x.dtype != np.uint8:
        _require((x >= 0) & (x <= 255), x, "x", "between 0 and 255")
    scaled: Array = np.divide(x, 255, dtype=np.float32)
    return scaled


def _inputs(x: Array, spec: ModelSpec, pixels: bool) -> Array:
    x = _shaped(x, spec.input_shape, "x")
    if pixels:
        x = scaled_pixels(x)
    if spec.vocabulary is not None or spec.input_dtype == "int32":
        return _whole(x, "x", spec.vocabulary).astype(spec.input_dtype, copy=False)
    return x.astype(np.float32, copy=False) if pixels else _finite(x, "x")


def _labels(y: Array, spec: ModelSpec) -> Array:
    y = _shaped(y, spec.label_shape, "y")
    return _finite(y, "y") if spec.classes is None else _whole(y, "y", spec.classes)


def _shaped(array: Array, shape: tuple[int, ...], name: str) -> Array:
    found, wanted = ([length for length in each if length != 1] for each in (array.shape[1:], shape))
    flattened = min(len(found), len(wanted)) == 1 and np.prod(found) == np.prod(wanted)
    if found != wanted and not flattened:
        raise PocketfedError(f"each row of {name} has shape {array.shape[1:]}, but the model needs {shape}")
    return array.reshape(len(array), *shape)


def _finite(array: Array, name: str) -> Array:
    with np.errstate(over="ignore"):
        converted = array.astype(np.float32, copy=False)
    _require(np.isfinite(converted), array, name, "a finite number")
    return converted


def _whole(array: Array, name: str, limit: int | None) -> Array:
    low, high = (-(2**31), 2**31 - 1) if limit is None else (0, limit - 1)
    with np.errstate(invalid="ignore"):
        converted = array.astype(np.int32, copy=False)
    valid = (converted == array) & (converted >= low) & (converted <= high)
    _require(valid, array, name, f"a whole number from {low:,} to {high:,}")
    return converted


def _require(valid: Array, array: Array, name: str, expected: str) -> None:
    if not valid.all():
        position = np.unravel_index(np.argmin(valid), valid.shape)
        raise PocketfedError(f"{name}[{position[0]}] holds {array[position]}, but must be {expected}")
