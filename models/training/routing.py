"""Feeds a model's named inputs and outputs from a table's columns, or from named arrays.

Below the model an example is always one flat row and one label. The row is taken apart inside the traced
graph, so the runtime and the protocol know nothing of its parts. The label belongs to the model's main
output. The labels of its other outputs lie in the row, where no input gets them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.records import suggestion
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.named import Field, fields_of
from pocketfed.models.training.losses import CompiledLoss
from pocketfed.models.training.stateless import declared_inputs
from pocketfed.models.training.tasks import Objective, choose_objective, final_op, find_link
from pocketfed.runtime.model_spec import ExtraOutput
from pocketfed.runtime.schema import Schema

Routes = Mapping[str, Sequence[str]]


def output_names(model: keras.Model) -> list[str]:
    """The outputs in Keras's flat order, by their key in a dict or else by their layer's name."""
    structure = getattr(model, "_outputs_struct", None)
    if isinstance(structure, dict):
        keys = {id(each): key for key, each in structure.items()}
        return [keys.get(id(each), "") for each in model.outputs]
    return list(getattr(model, "output_names", None) or [""])


class Routing:
    """Which fields go to each input, and which field labels each output but the main one.

    `routes` gives the fields of some inputs. Each other input takes the field of its name.
    """

    def __init__(self, model: keras.Model, schema: Schema, routes: Routes | None) -> None:
        self._model, self._outputs = model, output_names(model)
        inputs, routes, fields = _named_inputs(model), routes or {}, fields_of(schema)
        if routes and not fields:
            raise PocketfedError("model.inputs has no effect without a table or named arrays; remove it")
        for name in routes.keys() - inputs.keys():
            known = ", ".join(inputs) or "not declared with keras.Input"
            raise PocketfedError(f"model.inputs names {name!r:.60}, but the model's inputs are {known:.200}")
        labels = {name: fields[name] for name in self._outputs if name in fields and len(self._outputs) > 1}
        self.main_output = self._main_output(labels, schema)
        self._labels, self._heads = labels, dict[str, Objective]()
        self.extra_outputs: tuple[ExtraOutput, ...] = ()
        self.extra_predictions: dict[str, tf.Tensor] = {}  # Of the latest trace.
        fields = {name: field for name, field in fields.items() if name not in labels}
        for field in fields.values():
            if field.is_label:
                raise PocketfedError(f"the array y_{field.name} needs an output named {field.name!r}")
        takes_row = len(inputs) < 2 and not routes and not labels and not schema.parts
        takes_row &= not any(_takes_ids(model, each) for each in inputs.values()) and not isinstance(
            _structure(model), dict
        )
        self.is_needed = bool(fields and inputs and not takes_row)
        if not self.is_needed:
            return
        if len(inputs) == 1 and not routes and not inputs.keys() <= fields.keys():
            routes = {name: list(fields) for name in inputs}
        self._feeds = [
            _Feed.of(name, each, routes.get(name, [name]), fields, model) for name, each in inputs.items()
        ]
        used = {field.name for feed in self._feeds for field in feed.fields}
        if unused := [name for name in fields if name not in used]:
            raise PocketfedError(
                f"no input of the model takes {', '.join(unused):.200}; give them to one under "
                "[model.inputs], or leave them out of the data (for a table, with data.drop)"
            )

    def flat_model(self, losses: Mapping[str, CompiledLoss], sample: Array) -> keras.Model:
        """The model as a function of the flat row, with the same weights in the same order."""
        if not self.is_needed:
            return self._model
        self._check_embeddings(sample)
        if self._labels:
            self._choose_objectives(losses, tf.constant(sample, tf.float32))
        return _FlatModel(self._model, self)

    def call(self, x: tf.Tensor, *, training: bool) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """The main output, and the other outputs' losses."""
        outputs, losses = self._all_outputs(x, training), []
        for number, (name, objective) in enumerate(self._heads.items() if tf.is_symbolic_tensor(x) else ()):
            y, is_known = _labels_in(x, self._labels[name], objective)
            each = objective.losses(outputs[name], y, tf.cast(tf.shape(x)[0], tf.float32))
            losses.append(tf.reduce_mean(each * is_known))
            predictions = objective.predictions(objective.scores(outputs[name]))
            self.extra_predictions[f"predictions_{number + 1}"] = predictions
        return outputs[self.main_output], losses

    def _all_outputs(self, x: tf.Tensor, training: bool) -> dict[str, tf.Tensor]:
        inputs = keras.tree.pack_sequence_as(_structure(self._model), [feed(x) for feed in self._feeds])
        outputs = keras.tree.flatten(self._model(inputs, training=training))
        return dict(zip(self._outputs, outputs, strict=True))

    def _check_embeddings(self, sample: Array) -> None:
        """Calls the model on the largest ids, which an Embedding that is too short rejects."""
        for feed in self._feeds:
            for field in feed.fields if feed.takes_ids else ():
                row, largest = sample[:1].astype("float32"), field.width
                for other in (each for one in self._feeds if one.takes_ids for each in one.fields):
                    other.values(row)[:] = 0
                if field.categories:
                    field.values(row)[:, -1] = 1
                else:
                    field.values(row)[:] = largest = int(field.values(sample).max())
                try:
                    self._all_outputs(tf.constant(row), False)
                except tf.errors.InvalidArgumentError as error:
                    if "is not in [0" not in str(error):
                        raise
                    held = "categories, and 0 stands for an unknown one" if field.categories else "as an id"
                    raise PocketfedError(
                        f"{field.name!r} has {largest:,} {held}, so its Embedding needs "
                        f"input_dim={largest + 1} or more"
                    ) from None

    def _main_output(self, labels: Mapping[str, Field], schema: Schema) -> str:
        left = [name for name in self._outputs if name not in labels]
        if len(left) != 1:
            raise PocketfedError(
                f"the model has the outputs {', '.join(self._outputs):.200}, and {len(left)} are left for "
                "the data's label; name all but one after the column that holds its labels, or in an .npz "
                "file give each an array y_NAME in place of y"
            )
        if labels and schema.parts and schema.label.lower() != "y" and left[0] != schema.label:
            raise PocketfedError(f"the array y_{schema.label} needs an output named {schema.label!r}")
        return left[0]

    def _choose_objectives(self, losses: Mapping[str, CompiledLoss], x: tf.Tensor) -> None:
        last_ops: dict[str, str] = {}

        def probe(rows: tf.Tensor) -> None:
            last_ops.update(
                {name: final_op(each).type for name, each in self._all_outputs(rows, False).items()}
            )

        tf.function(probe, autograph=False).get_concrete_function(tf.TensorSpec((None, x.shape[1])))
        outputs = self._all_outputs(x[:3], False)
        for name, field in self._labels.items():
            shape, y = tuple(outputs[name].shape[1:]), field.values(x.numpy())
            task: Task | None = "regression" if field.scaling else None
            link = find_link(last_ops[name], outputs[name].numpy())
            with explained(f"the output {name!r}"):
                if field.scaling and field.width > 1:
                    raise PocketfedError("its column is a label, which cannot be binned; remove data.bins")
                if field.scaling and link != "none":
                    raise PocketfedError("it gives probabilities, so list its column in data.categories")
                if field.categories:  # All of them, which the sample may lack.
                    y = tf.range(field.width).numpy()
                    task = "binary" if shape == (1,) else "classification"
                objective = choose_objective(task, link, shape, y, reads_tokens=False, loss=losses.get(name))
            self._heads[name] = objective
            loss = objective.compiled.name if objective.compiled else None
            self.extra_outputs += (ExtraOutput(name, objective.task, loss),)


class _FlatModel(keras.Model):
    def __init__(self, model: keras.Model, routing: Routing) -> None:
        super().__init__(name=model.name)
        self.model, self.routing, self.built = model, routing, True

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        output, losses = self.routing.call(x, training=training)
        for loss in losses:
            self.add_loss(loss)
        return output


def extra_predictions(model: keras.Model) -> dict[str, tf.Tensor]:
    """`predictions_1` and so on, for the other outputs of a model that has just been traced."""
    return dict(model.routing.extra_predictions) if isinstance(model, _FlatModel) else {}


def _labels_in(x: tf.Tensor, field: Field, objective: Objective) -> tuple[tf.Tensor, tf.Tensor]:
    """An output's labels, and 1 for each that is known. A missing one, or an unknown class, adds no loss."""
    values = _category_numbers(x, field) - 1 if field.categories else field.values(x)
    shape = [-1, *objective.label_shape]
    if objective.classes is None:  # A table's missing number has become exactly 0.
        return tf.reshape(values, shape), tf.cast(values != 0, tf.float32) if field.scaling else 1.0
    classes = tf.clip_by_value(values, 0, objective.classes - 1)
    return tf.reshape(tf.cast(classes, tf.int32), shape), tf.cast(classes == values, tf.float32)


def _category_numbers(x: tf.Tensor, field: Field) -> tf.Tensor:
    """Each category's number from 1, or 0 for an unknown or missing one."""
    return tf.reduce_sum(field.values(x) * tf.range(1.0, field.width + 1), 1, keepdims=True)


@dataclass(frozen=True, eq=False)
class _Feed:
    """Makes one input from its fields. A category is one-hot, or its number if the input `takes_ids`."""

    name: str
    tensor: keras.KerasTensor
    fields: Sequence[Field]
    shape: Sequence[int]
    takes_ids: bool

    @classmethod
    def of(
        cls,
        name: str,
        tensor: keras.KerasTensor,
        wanted: Sequence[str],
        known: Mapping[str, Field],
        model: keras.Model,
    ) -> "_Feed":
        for each in wanted or [""]:
            if each not in known:
                raise PocketfedError(
                    f"the data has no column or array {each!r:.60} for the input {name!r}; name the input "
                    f"after one, or list its own under [model.inputs]{suggestion(each, known)}"
                )
        fields, is_integer = [known[each] for each in wanted], _takes_ids(model, tensor)
        if tensor.dtype == "string":
            raise PocketfedError(
                f'the input {name!r} takes strings, which devices cannot; with dtype="int32" it gets the '
                "number of its column's category, so leave out the StringLookup"
            )
        if is_integer and (numeric := [each.name for each in fields if each.scaling or each.is_pixels]):
            raise PocketfedError(
                f"the input {name!r} takes ids, but {numeric[0]!r} holds quantities, which are scaled; "
                "list a column of ids in data.categories, and give quantities to a float input"
            )
        width = sum(1 if is_integer and each.categories else each.width for each in fields)
        found = fields[0].shape if len(fields) == 1 and fields[0].shape else (width,)
        declared = tuple(tensor.shape[1:])
        shape = declared
        if None in declared and len(declared) == len(found):
            shape = tuple(ours or theirs for ours, theirs in zip(declared, found, strict=True))
        axes = [[size for size in each if size != 1] for each in (shape, found)]
        if None in shape or math.prod(shape) != width or (axes[0] != axes[1] and min(map(len, axes)) > 1):
            has_words = not is_integer and any(each.categories for each in fields)
            advice = '; with dtype="int32" it gets one number for each category' if has_words else ""
            raise PocketfedError(
                f"the input {name!r} has shape {declared}, but its data's is {found}{advice}"
            )
        return cls(name, tensor, fields, shape, is_integer)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        numbers = self.takes_ids
        parts = [_category_numbers(x, f) if numbers and f.categories else f.values(x) for f in self.fields]
        return tf.cast(tf.reshape(tf.concat(parts, 1), [-1, *self.shape]), self.tensor.dtype)


def _structure(model: keras.Model) -> Any:
    """The model's inputs, as the tensor, list or dict that it is called with."""
    functional = getattr(model, "_functional", None) or model  # That of a Sequential.
    return getattr(functional, "_inputs_struct", None)


def _named_inputs(model: keras.Model) -> dict[str, keras.KerasTensor]:
    """The inputs in Keras's flat order, by their key in a dict or else by their own name."""
    structure = _structure(model)
    keys = {id(each): key for key, each in structure.items()} if isinstance(structure, dict) else {}
    return {keys.get(id(each), each.name): each for each in declared_inputs(model)}


def _takes_ids(model: keras.Model, tensor: keras.KerasTensor) -> bool:
    """Whether an input is of integers, or goes straight into an Embedding."""
    embeddings = (layer for layer in model.layers if isinstance(layer, keras.layers.Embedding))
    embedded = (each for layer in embeddings for node in layer._inbound_nodes for each in node.input_tensors)
    return "int" in tensor.dtype or any(each is tensor for each in embedded)
