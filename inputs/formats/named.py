"""The named fields of an example's flat row: a table's columns, or the arrays of an .npz file.

A model's inputs are fed from fields by name, and some fields may hold the labels of its extra outputs.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.base import shaped
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Part, Scaling, Schema

_SPLITS = {"train", "test", "val", "valid", "validation"}  # x_train and x_test are not two inputs.
_LARGEST_EXACT = 2**24  # Of the integers in float32.


@dataclass(frozen=True)
class Field:
    name: str
    start: int
    width: int
    categories: tuple[str, ...] = ()
    scaling: Scaling | None = None
    shape: tuple[int, ...] = ()
    is_pixels: bool = False
    is_label: bool = False

    def values(self, x: Any) -> Any:
        return x[:, self.start : self.start + self.width]


@dataclass(frozen=True)
class OutputDescription:
    """How to read an extra output: by the names of its classes if they have any, or by its scaling."""

    name: str
    task: Task
    label_names: tuple[str, ...]
    target: Scaling | None

    def answers(self, outputs: Array) -> list[Any]:
        """Each example's class or quantity, or a list of them."""
        rows: list[list[Any]]
        if self.task == "regression":
            target = self.target or Scaling()
            rows = (
                (outputs.astype(np.float64) * target.scale + target.mean).reshape(len(outputs), -1).tolist()
            )
        else:
            classes = (outputs > 0.5).astype(int) if self.task == "binary" else outputs.argmax(-1)
            names = dict(enumerate(self.label_names))
            rows = [
                [names.get(at, str(at)) for at in row] for row in classes.reshape(len(outputs), -1).tolist()
            ]
        return [row[0] if len(row) == 1 else row for row in rows]


def describe_outputs(schema: Schema, spec: ModelSpec) -> tuple[OutputDescription, ...]:
    fields = fields_of(schema)
    return tuple(
        OutputDescription(each.name, each.task, fields[each.name].categories, fields[each.name].scaling)
        for each in spec.extra_outputs
    )


def fields_of(schema: Schema) -> dict[str, Field]:
    fields, start = {}, 0
    for column in schema.columns:
        fields[column.name] = Field(column.name, start, column.width, column.categories, column.scaling)
        start += column.width
    for part in schema.parts:
        fields[part.name] = Field(start=start, width=math.prod(part.shape), **vars(part))
        start += math.prod(part.shape)
    return fields


def find_parts(arrays: Mapping[str, Array]) -> tuple[tuple[Part, ...], str]:
    """The parts of a sample file, and the name of its main label. There are none in a file of x and y."""
    labels = [name for name in arrays if name.lower().startswith("y_")]
    label = next((name for name in arrays if name.lower() == "y"), labels[0] if labels else None)
    names = [name for name in arrays if name != label and name.lower() != "client"]
    is_plain = {"x", "y"} <= {name.lower() for name in arrays}
    if is_plain or label is None or len(names) < 2 or _SPLITS & {_bare(name).lower() for name in arrays}:
        return (), ""
    if len(set(map(_bare, [*names, label]))) <= len(names):
        raise PocketfedError(f"two of its arrays have the same name but for x_ or y_: {list(arrays)!r:.200}")
    parts = (Part(_bare(n), arrays[n].shape[1:], _is_pixels(arrays[n]), n in labels) for n in names)
    return tuple(parts), _bare(label)


def as_x_and_y(arrays: Mapping[str, Array], schema: Schema) -> dict[str, Array]:
    """A file's arrays with the schema's parts joined into x. A file that `split` wrote has that already."""
    named = {_bare(name): array for name, array in arrays.items()}
    wanted = [part.name for part in schema.parts]
    missing = [name for name in wanted if name not in named]
    if not wanted or (missing and {"x", "y"} <= named.keys()):
        return dict(arrays)
    if missing:
        raise PocketfedError(f"needs an array named {missing[0]!r}, but has {list(arrays)!r:.200}")
    rows: list[Array] = []
    for part in schema.parts:
        array = np.asarray(named[part.name])
        if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
            raise PocketfedError(f"{part.name} must hold numbers for each row, not {array.dtype.name}")
        if (
            array.dtype.kind in "iu"
            and not -_LARGEST_EXACT <= int(array.min()) <= int(array.max()) <= _LARGEST_EXACT
        ):
            raise PocketfedError(f"{part.name} holds integers beyond {_LARGEST_EXACT:,}; number ids from 0")
        if part.is_pixels and array.dtype.kind == "f":
            raise PocketfedError(f"{part.name} must hold pixels from 0 to 255 as uint8, as in the sample")
        if rows and len(array) != len(rows[0]):
            raise PocketfedError(f"{wanted[0]} has {len(rows[0]):,} rows but {part.name} has {len(array):,}")
        rows.append(shaped(array, part.shape, part.name).reshape(len(array), -1))
    others = {name: array for name, array in arrays.items() if name.lower() == "client"}
    label = {"y": named[schema.label]} if schema.label in named else {}
    return {"x": np.concatenate(rows, axis=1, dtype=np.float32)} | label | others


def part_features(x: Array, schema: Schema) -> Array:
    """Scales the pixels in joined rows."""
    fields = fields_of(schema).values()
    divisors = np.repeat([255 if each.is_pixels else 1 for each in fields], [each.width for each in fields])
    scaled: Array = shaped(x, divisors.shape, "x") / divisors.astype(np.float32)
    return scaled


def for_predicting(schema: Schema, spec: ModelSpec) -> tuple[Schema, ModelSpec]:
    """Both without the fields that label the extra outputs, which rows to predict from need not have."""
    if not (labels := {output.name for output in spec.extra_outputs}):
        return schema, spec
    schema = dataclasses.replace(
        schema,
        columns=tuple(each for each in schema.columns if each.name not in labels),
        parts=tuple(each for each in schema.parts if each.name not in labels),
    )
    width = sum(field.width for field in fields_of(schema).values())
    return schema, dataclasses.replace(spec, input_shape=(width,))


def row_positions(schema: Schema, spec: ModelSpec) -> Array | None:
    """For each place in a whole row, a place in a row of `for_predicting`. Labels are not read, and get 0."""
    if not spec.extra_outputs:
        return None
    kept = fields_of(for_predicting(schema, spec)[0])
    spans = (
        kept[name].start + np.arange(field.width) if name in kept else np.zeros(field.width, int)
        for name, field in fields_of(schema).items()
    )
    return np.concatenate(list(spans))


def _bare(name: str) -> str:
    return name[2:] if name.lower().startswith(("x_", "y_")) else name


def _is_pixels(array: Array) -> bool:
    shape = (*array.shape[1:], 1) if array.ndim == 3 else array.shape[1:]
    return array.dtype == np.uint8 and len(shape) == 3 and shape[2] in (1, 3) and min(shape[:2]) >= 8
