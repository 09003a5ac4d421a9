"""Feeds a model whose inputs are named after a table's columns.

Below the model an example is always one flat row: a scaled number, or a one-hot run, for each column. The
row is taken apart inside the traced graph, so devices and packaged models need know nothing of the inputs.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from pocketfed.core.errors import PocketfedError
from pocketfed.core.records import suggestion
from pocketfed.models.training.stateless import declared_inputs
from pocketfed.runtime.schema import Column

Routes = Mapping[str, Sequence[str]]


class TableModel(keras.Model):  # type: ignore[misc]
    """`model` as a function of the flat row. It has the same weights, in the same order."""

    def __init__(self, model: keras.Model, feeds: Sequence["_Feed"]) -> None:
        super().__init__(name=model.name)
        self.model = model
        self._take_apart = lambda x: [feed(x) for feed in feeds]  # Out of reach of Keras's tracking.
        self.built = True

    def call(self, x: tf.Tensor, training: bool = False) -> Any:
        inputs = keras.tree.pack_sequence_as(_input_structure(self.model), self._take_apart(x))
        return self.model(inputs, training=training)


def fed_by_columns(model: keras.Model, columns: Sequence[Column], routes: Routes | None) -> keras.Model:
    """`model` itself if it takes the whole row, and otherwise a TableModel.

    `routes` gives the columns of some inputs. Each other input takes the column of its name.
    """
    inputs, routes = _named_inputs(model), routes or {}
    if routes and not columns:
        raise PocketfedError("model.inputs has no effect unless the data is a table; remove it")
    for name in routes.keys() - inputs.keys():
        known = ", ".join(inputs) or "not declared with keras.Input"
        raise PocketfedError(f"model.inputs names {name!r:.60}, but the model's inputs are {known:.200}")
    if not columns or not inputs:
        return model
    if len(inputs) == 1 and not routes:
        ((name, only),) = inputs.items()
        if not _is_integer(only) and not isinstance(_input_structure(model), dict):
            return model
        if all(column.name != name for column in columns):
            routes = {name: [column.name for column in columns]}
    feeds = [_Feed(name, each, routes.get(name, [name]), columns) for name, each in inputs.items()]
    used = {column.name for feed in feeds for column in feed.columns}
    if unused := [column.name for column in columns if column.name not in used]:
        raise PocketfedError(
            f"no input of the model takes the columns {', '.join(unused):.200}; "
            "list them in data.drop, or give them to an input under [model.inputs]"
        )
    for feed in feeds:
        feed.check_embeddings(model)
    return TableModel(model, feeds)


class _Feed:
    """Makes one input. An integer input gets each category's number from 1, or 0 for an unknown one."""

    def __init__(
        self, name: str, tensor: keras.KerasTensor, wanted: Sequence[str], columns: Sequence[Column]
    ) -> None:
        self._name, self._tensor = name, tensor
        by_name = {column.name: column for column in columns}
        starts = itertools.accumulate((column.width for column in columns), initial=0)
        self._starts = dict(zip(by_name, starts, strict=False))
        if not wanted:
            raise PocketfedError(f"model.inputs gives the input {name!r} no column")
        for column in wanted:
            if column not in by_name:
                raise PocketfedError(
                    f"the model's input {name!r} takes the column {column!r:.60}, which the data's inputs "
                    f"lack; name it after a column, or list its columns under [model.inputs]"
                    f"{suggestion(column, by_name)}"
                )
        self.columns = [by_name[column] for column in wanted]
        if tensor.dtype == "string":
            raise PocketfedError(
                f'the input {name!r} takes strings, which devices cannot; with dtype="int32" it gets the '
                "number of its column's category, so leave out the StringLookup"
            )
        if _is_integer(tensor) and (numeric := [each.name for each in self.columns if each.scaling]):
            raise PocketfedError(
                f"the input {name!r} takes integers, but the column {numeric[0]!r} holds quantities; "
                "list it in data.categories if they are ids, or make the input float32"
            )
        width = len(self.columns) if _is_integer(tensor) else sum(each.width for each in self.columns)
        self._shape = [width if size is None else size for size in tensor.shape[1:]]
        if math.prod(self._shape) != width:
            has_words = not _is_integer(tensor) and any(each.categories for each in self.columns)
            advice = ', or dtype="int32" for the numbers of categories' if has_words else ""
            raise PocketfedError(
                f"the input {name!r} has shape {tuple(tensor.shape[1:])}, but its columns give {width} "
                f"values; give it shape ({width},){advice}"
            )

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        parts = [x[:, (start := self._starts[each.name]) : start + each.width] for each in self.columns]
        if _is_integer(self._tensor):
            numbered = (part * tf.range(1.0, part.shape[1] + 1) for part in parts)
            parts = [tf.reduce_sum(part, 1, keepdims=True) for part in numbered]
        return tf.cast(tf.reshape(tf.concat(parts, 1), [-1, *self._shape]), self._tensor.dtype)

    def check_embeddings(self, model: keras.Model) -> None:
        """Refuses an Embedding of this input that is too short for the categories."""
        largest = max(self.columns, key=lambda column: column.width)
        for layer in model.layers:
            if not isinstance(layer, keras.layers.Embedding):
                continue
            if not any(each is self._tensor for node in layer._inbound_nodes for each in node.input_tensors):
                continue
            if not _is_integer(self._tensor):
                raise PocketfedError(
                    f'the input {self._name!r} feeds the Embedding {layer.name!r}, so give it dtype="int32"'
                )
            if layer.input_dim <= largest.width:
                raise PocketfedError(
                    f"the column {largest.name!r} has {largest.width:,} categories, and 0 stands for an "
                    f"unknown one, so the Embedding {layer.name!r} needs input_dim={largest.width + 1}, "
                    f"not {layer.input_dim}"
                )


def _input_structure(model: keras.Model) -> Any:
    functional = getattr(model, "_functional", None) or model  # That of a Sequential.
    return getattr(functional, "_inputs_struct", None)


def _named_inputs(model: keras.Model) -> dict[str, keras.KerasTensor]:
    """The inputs in Keras's flat order, by their key in a dict of inputs or else by their own name."""
    structure = _input_structure(model)
    keys = {id(each): key for key, each in structure.items()} if isinstance(structure, dict) else {}
    return {keys.get(id(each), each.name): each for each in declared_inputs(model)}


def _is_integer(tensor: keras.KerasTensor) -> bool:
    return "int" in tensor.dtype
