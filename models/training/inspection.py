"""Infers a model's spec and objective from a sample of its data, and refuses what devices cannot train."""

import math
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.core.settings import BatchSize, Task
from pocketfed.models.training.losses import CompiledLoss
from pocketfed.models.training.optimizers import constraints_of
from pocketfed.models.training.stateless import (
    all_layers,
    call_stateless,
    declared_inputs,
    refusal,
    trainable_batch_norms,
)
from pocketfed.models.training.substitutes import REFUSED_LAYERS, substituting
from pocketfed.models.training.tasks import RESHAPING_OPS, Objective, choose_objective, final_op, find_link
from pocketfed.runtime.model_spec import ModelSpec, Role, TensorSpec

_PROBE_ROWS = 3
_MASKING_OPS = ("Shape", "Equal", "NotEqual", "Greater", "OnesLike", "ZerosLike")


@dataclass(frozen=True)
class _Ends:
    """What a model does first to its input and last to its output."""

    vocabulary: int | None
    last_op: str


def inspect_model(
    model: keras.Model,
    sample: Examples,
    *,
    task: Task | None,
    batch_size: BatchSize,
    loss: CompiledLoss | None,
) -> tuple[ModelSpec, Objective]:
    if len(sample) == 0 or sample.x.dtype.kind not in "biuf":
        raise PocketfedError("the model needs at least one example, with numbers as its input")
    input_shape = _input_shape(model, sample.x.shape[1:])
    x = sample.x[:_PROBE_ROWS].reshape(-1, *input_shape)
    for layer in all_layers(model):
        _check_settings(layer)
    with substituting():
        outputs = _first_call(model, x)
    for layer in reversed(all_layers(model)):  # Innermost first, since a layer lists its sublayers' weights.
        _check_weights(layer)
    ends = _trace_ends(model, input_shape)
    reads_tokens = ends.vocabulary is not None
    if ends.vocabulary is not None and not 0 <= sample.x.min() <= sample.x.max() < ends.vocabulary:
        raise PocketfedError(
            f"the model embeds tokens 0 to {ends.vocabulary - 1}, "
            f"but the inputs run from {sample.x.min()} to {sample.x.max()}"
        )
    link = find_link(ends.last_op, outputs)
    objective = choose_objective(
        task, link, outputs.shape[1:], sample.y, reads_tokens=reads_tokens, loss=loss
    )
    spec = ModelSpec(
        tensors=_tensor_specs(model),
        task=objective.task,
        input_shape=input_shape,
        label_shape=objective.label_shape,
        input_dtype="int32" if reads_tokens or _declared_dtype(model).is_integer else "float32",
        classes=objective.classes,
        vocabulary=ends.vocabulary,
        batch_size=batch_size,
        loss=objective.compiled.name if objective.compiled else None,
        has_constraints=bool(constraints_of(model)),
    )
    if spec.trainable_size == 0:
        raise PocketfedError("the model has no trainable weights")
    return spec, objective


def _declared_dtype(model: keras.Model) -> tf.DType:
    inputs = declared_inputs(model)
    return tf.as_dtype(inputs[0].dtype) if inputs else tf.float32


def _input_shape(model: keras.Model, stored: tuple[int, ...]) -> tuple[int, ...]:
    """The shape in which the model takes an example whose shape in the data is `stored`."""
    if not (inputs := declared_inputs(model)):
        return stored or (1,)
    if len(inputs) > 1:
        raise PocketfedError(
            f"the model has {len(inputs)} inputs, but the data has one; name them after a table's columns, "
            "or give an .npz file an array for each in place of x"
        )
    declared = tuple(inputs[0].shape[1:])
    for candidate in (stored, (*stored, 1)):
        if len(declared) == len(candidate) and all(
            a in (None, b) for a, b in zip(declared, candidate, strict=True)
        ):
            return candidate
    if None not in declared and math.prod(declared) == math.prod(stored):
        ours, theirs = ([size for size in shape if size != 1] for shape in (declared, stored))
        if ours == theirs or len(ours) == 1 or len(theirs) == 1:
            return declared
    raise PocketfedError(f"the model takes inputs of shape {declared}, but the data's are {stored}")


def _first_call(model: keras.Model, x: Array) -> Array:
    """Build the model if it is not built yet, and see what it gives."""
    try:
        outputs = model(tf.cast(x, _declared_dtype(model)), training=False)
    except tf.errors.InvalidArgumentError:
        # An embedding rejects tokens beyond its table here, and that gets a clearer message later.
        outputs = model(tf.zeros(x.shape, _declared_dtype(model)), training=False)
    if not tf.is_tensor(outputs):
        raise PocketfedError(f"the model must return one tensor, not a {type(outputs).__name__}")
    if outputs.dtype != tf.float32 or outputs.shape[:1] != [len(x)]:
        raise PocketfedError(
            f"the model must return a float32 row for each example, but {len(x)} examples gave "
            f"{outputs.dtype.name} of shape {outputs.shape}"
        )
    return np.asarray(outputs)


def _check_settings(layer: keras.Layer) -> None:
    if reason := REFUSED_LAYERS.get(type(layer)):
        raise refusal(layer, reason)
    if isinstance(layer, keras.layers.RNN) and layer.stateful:
        raise refusal(layer, "carries state from batch to batch; use stateful=False")
    if layer.compute_dtype in ("float16", "bfloat16", "float64"):
        raise refusal(layer, f"computes in {layer.compute_dtype}; use float32")
    if isinstance(layer, keras.layers.BatchNormalization) and layer.renorm:
        raise refusal(layer, "uses renorm; use plain batch normalisation")


def _check_weights(layer: keras.Layer) -> None:
    attributes = (value if isinstance(value, list) else [value] for value in vars(layer).values())
    if any(isinstance(each, tf.Variable) for values in attributes for each in values):
        raise refusal(layer, "holds a tf.Variable, which Keras 3 does not train; use self.add_weight")
    for variable in layer.trainable_weights:
        if variable.dtype != "float32":
            raise refusal(layer, f"has {variable.dtype} weights; use float32")


def _trace_ends(model: keras.Model, input_shape: tuple[int, ...]) -> _Ends:
    found = []

    def probe(x: tf.Tensor) -> None:
        outputs = call_stateless(model, {}, x, training=False).outputs
        tables = _tables_indexed_by(x)
        found.append(_Ends(min(tables) if tables else None, final_op(outputs).type))

    tf.function(probe, autograph=False).get_concrete_function(
        tf.TensorSpec((None, *input_shape), _declared_dtype(model))
    )
    return found[-1]


def _tables_indexed_by(tensor: tf.Tensor) -> list[int] | None:
    """The lengths of the tables that `tensor` indexes, or None if it is also used as a quantity."""
    lengths = []
    for op in tensor.consumers():
        if op.type == "GatherV2" and op.inputs[1] is tensor:
            lengths.append(op.inputs[0].shape[0])
        elif op.type in (*RESHAPING_OPS, "Cast") or _wraps_negatives(op, tensor):
            if (further := _tables_indexed_by(op.outputs[0])) is None:
                return None
            lengths += further
        elif op.type not in _MASKING_OPS and not _feeds_wrapping(op, tensor):
            return None
    return lengths


def _wraps_negatives(op: tf.Operation, indices: tf.Tensor) -> bool:
    """Whether `op` is the `where(indices < 0, indices + length, indices)` that Keras puts before a lookup."""
    return op.type == "SelectV2" and op.inputs[0].op.type == "Less" and op.inputs[2] is indices


def _feeds_wrapping(op: tf.Operation, indices: tf.Tensor) -> bool:
    return all(_wraps_negatives(user, indices) for output in op.outputs for user in output.consumers())


def _tensor_specs(model: keras.Model) -> tuple[TensorSpec, ...]:
    roles: dict[int, Role] = {id(variable): "trainable" for variable in model.trainable_weights}
    for layer in trainable_batch_norms(model):
        roles[id(layer.moving_mean)] = roles[id(layer.moving_variance)] = "statistic"
    tensors: dict[str, TensorSpec] = {}
    for index, variable in enumerate(model.weights):
        name = variable.path.removeprefix(f"{model.name}/")
        name = f"{name}_{index}" if name in tensors else name
        tensors[name] = TensorSpec(name, tuple(variable.shape), roles.get(id(variable), "frozen"))
    return tuple(tensors.values())
