"""Guesses the task from the labels, names the classes, and encodes labels as the model learns them."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.data_settings import MAX_CLASSES, DataSettings
from pocketfed.core.errors import PocketfedError
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.base import fit_scaling, require_rows
from pocketfed.inputs.parsing.categories import category_code, exact_position, folded, in_order, tidy
from pocketfed.runtime.schema import Scaling, Schema

MOST_NUMBERED_CLASSES = 20


def guess_task(y: Array, *, reads_tokens: bool = False, label_per_output: bool | None = None) -> Task:
    """Returns the task that the labels suggest.

    `label_per_output` says whether the model has one output for each label, rather than one for each class.
    Where there is no model yet, the labels decide that too.
    """
    if label_per_output is None:
        label_per_output = not reads_tokens and (y.size > len(y) or not _are_class_numbers(y))
    if label_per_output:
        return "binary" if np.isin(y, (0, 1)).all() else "regression"
    return "tokens" if reads_tokens else "classification"


def is_quantity(numbers: Iterable[float], distinct: int) -> bool:
    """Says whether a label calls for regression: it has fractions, or too many values to be classes."""
    return distinct > MOST_NUMBERED_CLASSES or any(number % 1 for number in numbers)


def _are_class_numbers(y: Array) -> bool:
    values = np.unique(y).tolist()
    counts_from_zero = y.dtype.kind != "f" and len(values) == values[-1] + 1
    return 0 <= values[0] <= values[-1] < MAX_CLASSES and (
        counts_from_zero or not is_quantity(values, len(values))
    )


def class_names(found: Sequence[str], data: DataSettings, *, exact: bool = False) -> tuple[str, ...]:
    """Returns the classes that the experiment lists, or else those `found` in the sample.

    Unless `exact`, the spellings of a name are one class.
    """
    key, shown = (str, str) if exact else (folded, tidy)
    names = tuple(map(shown, data.classes)) or in_order({key(name): shown(name) for name in found}.values())
    known = set(map(key, names))
    if len(known) < len(names):
        advice = "" if exact else " (letter case does not tell classes apart)"
        raise PocketfedError(f"data.classes names a class twice{advice}")
    for name in (*found, *names):
        if key(name) not in known:
            raise PocketfedError(f"the data has the class {name!r:.60}, which data.classes lacks")
        if name.splitlines() != [name] if exact else np.isnan(category_code(name)):
            reason = "is empty or has a line break" if exact else "stands for a missing value"
            raise PocketfedError(f"{name!r:.60} cannot name a class, since it {reason}")
    if not 2 <= len(names) <= MAX_CLASSES:
        raise PocketfedError(f"there must be 2 to {MAX_CLASSES:,} classes, but the data has {len(names):,}")
    return names


def fit_labels(schema: Schema, y: Array) -> Schema:
    """Fills in the schema's label scalings from the training labels."""
    outputs = y.reshape(-1, len(schema.targets)).T if schema.targets else ()
    if schema.is_forecast:  # Scaled about 0, so that an output of 0 repeats the last value.
        sizes = (math.hypot(each.mean, each.scale) for each in map(fit_scaling, outputs))
        return dataclasses.replace(schema, targets=tuple(Scaling(0.0, size) for size in sizes))
    return dataclasses.replace(
        schema, target=schema.target and fit_scaling(y), targets=tuple(map(fit_scaling, outputs))
    )


def targets(y: Array, schema: Schema) -> Array:
    """Encodes labels: names become their positions, and quantities are scaled."""
    if y.dtype.kind == "U":
        names, index = np.unique(y, return_inverse=True)
        found = np.array([exact_position(name, schema.label_names) for name in names.tolist()])
        classes: Array = found[index].reshape(y.shape)
        require_rows(classes >= 0, y, "y", "one of the plan's classes")
        return classes
    if not schema.label_scalings:
        return y
    mean, scale = _label_scaling(y, schema)
    scaled: Array = (y.astype(np.float64) - mean) / scale
    return scaled


def in_label_units(outputs: Array, schema: Schema) -> Array:
    """Undoes the scaling of `targets` on a model's outputs."""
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
