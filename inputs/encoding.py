"""Turning stored examples into what a plan's graphs take, alike in the simulator and on devices.

Stored examples are what the readers give: bytes for images, and raw numbers and word codes for a table.
Every fault is a PocketfedError that names the first row concerned.
"""

from collections.abc import Sequence

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.words import exact_position, positions
from pocketfed.runtime.augmentation import centre_crops
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import MAX_DEVIATIONS, Column, Scaling, Schema


class RowsError(PocketfedError):
    """Some rows of the array `name` are unfit, and the others, which are `valid`, may be sound."""

    def __init__(self, name: str, complaint: str, valid: Array) -> None:
        super().__init__(f"{name}[{valid.argmin()}] {complaint}")
        self.name, self.complaint, self.valid = name, complaint, valid


def encode(stored: Examples, schema: Schema, spec: ModelSpec) -> Examples:
    return Examples(encode_inputs(stored.x, schema, spec), _encode_labels(stored.y, schema, spec))


def encode_for_training(stored: Examples, schema: Schema, spec: ModelSpec) -> Examples:
    """Like `encode`, except that images to be augmented stay whole, for `for_epoch` to crop."""
    if not schema.augments:
        return encode(stored, schema, spec)
    return Examples(_whole_images(stored.x, schema), _encode_labels(stored.y, schema, spec))


def encode_inputs(x: Array, schema: Schema, spec: ModelSpec) -> Array:
    x = _shaped(features(x, schema), spec.input_shape, "x")
    if spec.vocabulary is not None or spec.input_dtype == "int32":
        return _whole(x, "x", spec.vocabulary).astype(spec.input_dtype, copy=False)
    return _finite(x, "x") if schema.kind == "arrays" else x.astype(np.float32, copy=False)


def features(x: Array, schema: Schema) -> Array:
    """All of the encoding that does not depend on the model."""
    if schema.kind == "table":
        return _table_features(x, schema.columns)
    if schema.crop is not None:
        return centre_crops(_whole_images(x, schema), schema.crop)
    if schema.kind == "images":
        return _scaled_pixels(x)
    if schema.channels:
        x = x.reshape(-1, 1) if x.ndim == 1 else x
        if x.shape[-1] != len(schema.channels):
            raise PocketfedError(f"the last axis of x has {x.shape[-1]} values, not {len(schema.channels)}")
        _require(np.isfinite(x), x, "x", "a finite number")
        return _standardised(x, schema.channels)
    return x


def targets(y: Array, schema: Schema) -> Array:
    """Labels as the model learns them: names become their positions, and quantities are scaled."""
    if y.dtype.kind == "U":
        names, index = np.unique(y, return_inverse=True)
        found = np.array([exact_position(name, schema.label_names) for name in names.tolist()])
        classes: Array = found[index].reshape(y.shape)
        _require(classes >= 0, y, "y", "one of the plan's classes")
        return classes
    if not schema.label_scalings:
        return y
    mean, scale = _label_scaling(y, schema)
    scaled: Array = (y.astype(np.float64) - mean) / scale
    return scaled


def in_label_units(outputs: Array, schema: Schema) -> Array:
    """A model's outputs with the scaling of `targets` undone."""
    if not schema.label_scalings:
        return outputs
    mean, scale = _label_scaling(outputs, schema)
    quantities: Array = outputs.astype(np.float64) * scale + mean
    return quantities


def _label_scaling(y: Array, schema: Schema) -> tuple[Array, Array]:
    """Means and scales in the shape of one row of `y`."""
    scalings, shape = schema.label_scalings, y.shape[1:]
    if np.prod(shape) % len(scalings):
        raise PocketfedError(f"each row of y has shape {shape}, but the model has {len(scalings)} outputs")
    means, scales = [each.mean for each in scalings], [each.scale for each in scalings]
    return np.resize(means, shape), np.resize(scales, shape)


def _encode_labels(y: Array, schema: Schema, spec: ModelSpec) -> Array:
    if spec.classes is not None and spec.classes < len(schema.label_names):
        raise PocketfedError(
            f"the model tells {spec.classes} classes apart, but the data has {len(schema.label_names)}"
        )
    y = _shaped(targets(y, schema), spec.label_shape, "y")
    return _finite(y, "y") if spec.classes is None else _whole(y, "y", spec.classes)


def _table_features(values: Array, columns: Sequence[Column]) -> Array:
    """A missing number becomes the mean, and a missing or unknown word sets none of its column's inputs."""
    starts = np.cumsum([0, *(column.width for column in columns)])
    encoded = np.zeros((len(values), starts[-1]), np.float32)
    scalings = {at: column.scaling for at, column in enumerate(columns) if column.scaling is not None}
    numbers = _standardised(values[:, list(scalings)], list(scalings.values()))
    numbers[np.isnan(numbers)] = 0
    encoded[:, starts[list(scalings)]] = numbers
    for at, column in enumerate(columns):
        if column.scaling is None:
            found = positions(values[:, at], column.categories)
            rows = np.flatnonzero(found >= 0)
            encoded[rows, starts[at] + found[rows]] = 1
    return encoded


def _standardised(values: Array, scalings: Sequence[Scaling]) -> Array:
    scaled: Array = values - np.array([scaling.mean for scaling in scalings])
    with np.errstate(over="ignore"):
        scaled /= np.array([scaling.scale for scaling in scalings])
    return scaled.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=scaled).astype(np.float32)


def _whole_images(x: Array, schema: Schema) -> Array:
    x = _shaped(x, schema.image_shape, "x")
    return x if x.dtype == np.uint8 else np.rint(_scaled_pixels(x) * 255).astype(np.uint8)


def _scaled_pixels(x: Array) -> Array:
    """Whole numbers run to 255; floats must already run to 1."""
    if x.dtype.kind not in "iu":
        _require((x >= 0) & (x <= 1), x, "x", "between 0 and 1 (or store pixels as uint8)")
        return x
    if x.dtype != np.uint8:
        _require((x >= 0) & (x <= 255), x, "x", "between 0 and 255")
    scaled: Array = np.divide(x, 255, dtype=np.float32)
    return scaled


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
        complaint = f"holds {array[position]!s:.60}, but must be {expected}"
        raise RowsError(name, complaint, np.asarray(valid.reshape(len(valid), -1).all(axis=1)))
