"""Gives a new sample the input encoding of an earlier run, whose weights make sense only with it."""

import dataclasses

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.formats.base import Source
from pocketfed.inputs.parsing.categories import folded, folded_name, listed
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.schema import Column, Schema

_ENCODING_SETTINGS = ("scaling", "bins", "pool_below")


def with_encoding_of(earlier: Manifest, source: Source) -> Source:
    """Returns `source` with the scalings, categories, classes and order of columns that `earlier` has."""
    old, new = earlier.schema, source.schema
    was = _structure(old) | {f"data.{key}": getattr(earlier.settings.data, key) for key in _ENCODING_SETTINGS}
    now = _structure(new) | {f"data.{key}": getattr(source.settings, key) for key in _ENCODING_SETTINGS}
    for what, value in now.items():
        if value != was[what] and (value is not None or not what.startswith("data.")):
            raise _mismatch(f"{what} is {was[what]} there, and {value} here")
    order = _column_order(old, new)
    columns = tuple(
        dataclasses.replace(each, name=new.columns[at].name)
        for each, at in zip(old.columns, order, strict=True)
    )
    window = old.window and dataclasses.replace(
        old.window, stride=new.windowing.stride, client=new.windowing.client
    )
    if old.window and source.settings.period not in (None, old.window.period):
        raise _mismatch(f"data.period is {old.window.period} there, and {source.settings.period} here")
    fitted = {
        key: getattr(old, key) for key in ("label_names", "exact_labels", "target", "targets", "channels")
    }
    schema = dataclasses.replace(new, columns=columns, window=window, **fitted)
    classes = _class_positions(old, new)

    def converted(examples: Examples) -> Examples:
        has_positions = len(classes) and examples.y.dtype.kind != "U"
        y = classes[examples.y.astype(np.intp)] if has_positions else examples.y
        return Examples(examples.x[:, order] if order else examples.x, y)

    test = None if source.test is None else converted(source.test)
    return dataclasses.replace(
        source, schema=schema, examples=converted(source.examples), test=test, is_fitted=True
    )


def _structure(schema: Schema) -> dict[str, object]:
    """What cannot be carried over, because the data has been read by it already."""
    window, label = (
        schema.window,
        "a quantity" if schema.label_scalings else "absent" if schema.is_anomaly else "a class",
    )
    return {
        "the kind of data": schema.kind,
        "the label": label,
        "the number of scaled outputs": len(schema.label_scalings),
        "the number of scaled channels": len(schema.channels),
        "the list of named arrays": [(part.name, part.shape) for part in schema.parts],
        "the size of images": (schema.image_shape, schema.crop) if schema.crop else schema.image_shape,
        "the length of a text's sequences": schema.sequence_length,
        "the rate of sound": schema.sample_rate,
        "the number of samples in a recording": schema.samples,
        "the window's length": window and window.length,
        "the horizon": window and window.horizon,
        "what is forecast": window and sorted(folded_name(schema.numbers[at].name) for at in window.forecast),
    }


def _column_order(old: Schema, new: Schema) -> list[int]:
    """Where each of the earlier columns stands in the sample."""
    places = {folded_name(column.name): at for at, column in enumerate(new.columns)}
    known = {folded_name(column.name): column for column in old.columns}
    if absent := [column.name for name, column in known.items() if name not in places]:
        raise _mismatch(f"its model reads {listed(absent)}, which this data lacks")
    if extra := [new.columns[at].name for name, at in places.items() if name not in known]:
        raise _mismatch(f"its model has no input for {listed(extra)}; add that to data.drop")
    for name, column in known.items():
        if (was := _kind(column)) != (now := _kind(new.columns[places[name]])):
            raise _mismatch(
                f"{column.name!r} holds {was} there, and {now} here; see data.categories and data.time"
            )
    return [places[name] for name in known]


def _kind(column: Column) -> str:
    return "categories" if column.is_category else "times" if column.scaling is None else "numbers"


def _class_positions(old: Schema, new: Schema) -> Array:
    """Where each of the sample's classes stands among the earlier ones."""
    key = str if old.exact_labels else folded
    known = {key(name): at for at, name in enumerate(old.label_names)}
    if unknown := [name for name in new.label_names if key(name) not in known]:
        raise _mismatch(f"its model has no output for the classes {listed(unknown)}")
    return np.array([known[key(name)] for name in new.label_names], np.int64)


def _mismatch(cause: str) -> PocketfedError:
    return PocketfedError(f"the data does not suit the run in model.start_from: {cause}")
