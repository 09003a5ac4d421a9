"""Encodes stored examples for a plan's graphs, and describes that encoding for apps that do it themselves."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DateOrder
from pocketfed.core.errors import PocketfedError
from pocketfed.core.files import to_json, write_atomically
from pocketfed.core.records import since
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.base import require_rows, shaped
from pocketfed.inputs.formats.images import are_photos, uncropped_images
from pocketfed.inputs.formats.labels import targets
from pocketfed.inputs.formats.named import OutputDescription, describe_outputs, for_predicting
from pocketfed.inputs.reading import FORMATS
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import MAX_DEVIATIONS, Column, Kind, Markers, Part, Scaling, Schema
from pocketfed.runtime.window import Window


@dataclass(frozen=True, kw_only=True)
class Description:
    """The content of schema.json. docs/data.md explains each key; those that do not apply are empty."""

    format: Literal[1, 2] = 1
    task: Task
    kind: Kind
    input_shape: tuple[int, ...]
    input_dtype: str
    columns: tuple[Column, ...]
    channels: tuple[Scaling, ...]
    clip: float
    image_shape: tuple[int, ...]
    crop: int | None
    label_names: tuple[str, ...]
    target: Scaling | None
    targets: tuple[Scaling, ...] = since(2, ())
    sample_rate: int | None = since(2, None)
    missing: tuple[Markers, ...] = since(2, ())
    date_order: DateOrder | None = since(2, None)
    time: tuple[str, ...] = since(2, ())
    window: Window | None = since(2, None)
    threshold: float | None = since(2, None)
    parts: tuple[Part, ...] = since(2, ())
    extra_outputs: tuple[OutputDescription, ...] = since(2, ())


def encode(stored: Examples, schema: Schema, spec: ModelSpec) -> Examples:
    x = encode_inputs(stored.x, schema, spec)
    y = shaped(x, spec.label_shape, "x") if schema.is_anomaly else _encode_labels(stored.y, schema, spec)
    return Examples(x, y)


def encode_for_training(stored: Examples, schema: Schema, spec: ModelSpec) -> Examples:
    """Works like `encode`, except that images to be augmented stay whole, for `for_epoch` to crop."""
    if not schema.augments:
        return encode(stored, schema, spec)
    return Examples(uncropped_images(stored.x, schema), _encode_labels(stored.y, schema, spec))


def encode_inputs(x: Array, schema: Schema, spec: ModelSpec) -> Array:
    """Photos stay bytes, which the runtime scales a batch at a time."""
    if are_photos(x, schema) and spec.input_dtype == "float32":
        return shaped(x, spec.input_shape, "x")
    x = shaped(features(x, schema), spec.input_shape, "x")
    if schema.window is not None:  # Windows are encoded as they are gathered, and are finite then.
        return x
    if spec.vocabulary is not None or spec.input_dtype == "int32":
        return _whole_numbers(x, "x", spec.vocabulary).astype(spec.input_dtype, copy=False)
    return _finite_floats(x, "x")


def _encode_labels(y: Array, schema: Schema, spec: ModelSpec) -> Array:
    if spec.classes is not None and spec.classes < len(schema.label_names):
        raise PocketfedError(
            f"the model tells {spec.classes} classes apart, but the data has {len(schema.label_names)}"
        )
    y = shaped(targets(y, schema), spec.label_shape, "y")
    return _finite_floats(y, "y") if spec.classes is None else _whole_numbers(y, "y", spec.classes)


def features(x: Array, schema: Schema) -> Array:
    """Encodes stored inputs, as far as that does not depend on the model."""
    return FORMATS[schema.kind].features(x, schema)


def write_description(schema: Schema, spec: ModelSpec, folder: Path, threshold: float | None = None) -> None:
    """Writes a packaged model's schema.json, and its labels.txt if there are classes."""
    extra_outputs = describe_outputs(schema, spec)
    schema, spec = for_predicting(schema, spec)
    has_classes = spec.task != "regression" and not FORMATS[schema.kind].predicts_tokens
    names = class_labels(schema, spec) if has_classes else ()
    description = Description(
        task="anomaly" if schema.is_anomaly else "forecast" if schema.is_forecast else spec.task,
        kind=schema.kind,
        input_shape=spec.input_shape,
        input_dtype=spec.input_dtype,
        columns=schema.columns,
        channels=schema.channels,
        clip=MAX_DEVIATIONS,
        image_shape=schema.image_shape,
        crop=schema.crop,
        label_names=names,
        target=schema.target,
        targets=schema.targets,
        sample_rate=schema.sample_rate,
        missing=schema.missing,
        date_order=schema.date_order,
        time=schema.time if schema.window else (),
        window=schema.window,
        threshold=threshold,
        parts=schema.parts,
        extra_outputs=extra_outputs,
    )
    write_atomically(folder / "schema.json", to_json(description))
    if names:
        write_atomically(folder / "labels.txt", "".join(f"{name}\n" for name in names).encode())


def class_labels(schema: Schema, spec: ModelSpec) -> tuple[str, ...]:
    """Names each class that the model tells apart, by its number where the data gave it none."""
    return (*schema.label_names, *map(str, range(len(schema.label_names), spec.classes or 0)))


def _finite_floats(array: Array, name: str) -> Array:
    with np.errstate(over="ignore"):
        converted = array.astype(np.float32, copy=False)
    require_rows(np.isfinite(converted), array, name, "a finite number")
    return converted


def _whole_numbers(array: Array, name: str, limit: int | None) -> Array:
    low, high = (-(2**31), 2**31 - 1) if limit is None else (0, limit - 1)
    with np.errstate(invalid="ignore"):
        converted = array.astype(np.int32, copy=False)
    valid = (converted == array) & (converted >= low) & (converted <= high)
    require_rows(valid, array, name, f"a whole number from {low:,} to {high:,}")
    return converted
