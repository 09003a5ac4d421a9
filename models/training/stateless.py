"""Calls a Keras model as a pure function of its weights and inputs, without touching its variables."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from pocketfed.core.errors import PocketfedError
from pocketfed.models.training.batch_losses import MixesExamplesError, per_example
from pocketfed.models.training.substitutes import substituting

# Keras's own name scopes cannot tell layers apart: the ops of "dense" may well lie in "dense_1".
_LAYER_SCOPE = "layer.number."


class ModelOutput(NamedTuple):
    outputs: tf.Tensor
    penalty: tf.Tensor  # The regularisers and `add_loss`: one for each example if it depends on them.


def all_layers(model: keras.Model) -> list[keras.Layer]:
    """The model itself and every layer inside it, at any depth."""
    return list(model._flatten_layers())


def declared_inputs(model: keras.Model) -> list[keras.KerasTensor]:
    """The model's `keras.Input`s. A subclassed model has none."""
    return list(getattr(model, "inputs", None) or ())


def refusal(layer: keras.Layer, reason: str) -> PocketfedError:
    return PocketfedError(f"layer {layer.name!r} ({type(layer).__name__}) {reason}")


def layer_of_op(model: keras.Model, op_name: str) -> keras.Layer:
    """The innermost layer that made an op in a trace of `call_model`, or else the model itself."""
    indices = re.findall(rf"{re.escape(_LAYER_SCOPE)}(\d+)", op_name)
    return all_layers(model)[int(indices[-1])] if indices else model


def trainable_batch_norms(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    """The batch normalisation layers that use each batch's statistics in training."""
    norms = (layer for layer in all_layers(model) if isinstance(layer, keras.layers.BatchNormalization))
    return [layer for layer in norms if layer.trainable and layer.built]


def call_model(model: keras.Model, x: tf.Tensor, *, training: bool) -> tf.Tensor:
    """Call a model inside a trace. One that declares no input gets floats."""
    with _inlining_functions(), substituting(), _traceable_layers(model):
        return model(x if declared_inputs(model) else tf.cast(x, tf.float32), training=training)


def call_stateless(
    model: keras.Model,
    weights: Mapping[int, tf.Tensor],
    x: tf.Tensor,
    *,
    training: bool,
    batch_size: tf.Tensor | float = 1.0,
) -> ModelOutput:
    """Call a model with `weights` at those indices of `model.weights`, and constants for all the others."""
    with tf.init_scope():
        frozen = {index: each.numpy() for index, each in enumerate(model.weights) if index not in weights}
    values = {**weights, **{index: tf.constant(value) for index, value in frozen.items()}}
    state = [(variable, values[index]) for index, variable in enumerate(model.weights)]
    # This is the scope behind `stateless_call`. That method skips `__call__`, and so would not pass
    # `training` on to the layers of a model whose own `call` does not take it.
    with keras.StatelessScope(state, collect_losses=True) as scope:
        outputs = call_model(model, x, training=training)
        penalty = _penalty(model, x, batch_size)
    for variable, value in reversed(state):
        if scope.get_current_value(variable) is not value:
            reason = "assigns to its own weights as it runs; of such layers only BatchNormalization trains"
            raise refusal(_owner(model, variable), reason)
    return ModelOutput(outputs, penalty)


@contextlib.contextmanager
def masked_batch_norm(model: keras.Model, row_mask: tf.Tensor) -> Iterator[dict[int, tf.Tensor]]:
    """Keep padding rows out of batch statistics. Yields the change of each moving statistic, by its `id`."""
    changes: dict[int, tf.Tensor] = {}
    with contextlib.ExitStack() as stack:
        for layer in trainable_batch_norms(model):
            stack.enter_context(overriding(layer, "call", _masked_call(layer, row_mask, changes)))
        yield changes


@contextlib.contextmanager
def overriding(layer: keras.Layer, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Replace a method of one layer for a while."""
    attributes = vars(layer)  # Set directly, because Keras tracks whatever is assigned to a layer.
    previous, attributes[name] = attributes.get(name), method
    try:
        yield
    finally:
        del attributes[name]
        if previous is not None:
            attributes[name] = previous


def _masked_call(
    layer: keras.layers.BatchNormalization, row_mask: tf.Tensor, changes: dict[int, tf.Tensor]
) -> Callable[..., tf.Tensor]:
    keras_call = layer.call

    def call(inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None) -> tf.Tensor:
        if not training:
            return keras_call(inputs, training=False)
        rank = inputs.shape.rank
        axes = [axis for axis in range(rank) if axis != layer.axis % rank]
        # A model may fold time into the batch axis, so one example may have several rows here.
        copies = tf.shape(inputs)[0] // tf.shape(row_mask)[0]
        # A step of nothing but padding is normalised by that, or a deep model's activations would overflow.
        has_rows = tf.reduce_max(row_mask)
        weight = tf.reshape(tf.tile(row_mask[:, None] + (1 - has_rows), [1, copies]), [-1] + [1] * (rank - 1))
        if mask is not None:
            weight *= tf.cast(mask, tf.float32)[..., None]
        spanned = tf.gather(tf.shape(inputs) // tf.shape(weight), axes)
        count = tf.reduce_sum(weight) * tf.cast(tf.reduce_prod(spanned), tf.float32)
        share = weight / tf.maximum(count, 1)
        unweighted = [axis for axis in axes[1:] if weight.shape[axis] == 1]

        def average(values: tf.Tensor) -> tf.Tensor:
            sums = tf.reduce_sum(values, unweighted, keepdims=True)
            return tf.reduce_sum(sums * share, axes, keepdims=True)

        # The variance does not change with the mean, and leaving that out spares passes over the activations.
        mean = average(inputs)
        centred = inputs - tf.stop_gradient(mean)
        variance = average(centred * centred)

        for variable, observed in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
            earlier = changes.get(id(variable), 0.0)  # A shared layer moves them once for each call.
            gap = tf.reshape(observed, variable.shape) - (variable.value + earlier)
            changes[id(variable)] = earlier + gap * (1 - layer.momentum) * has_rows

        scale = tf.math.rsqrt(variance + layer.epsilon)
        if layer.scale:
            scale *= tf.reshape(layer.gamma, tf.shape(mean))
        offset = (tf.stop_gradient(mean) - mean) * scale  # Zero, but it carries the mean's gradient.
        if layer.center:
            offset += tf.reshape(layer.beta, tf.shape(mean))
        return centred * scale + offset

    return call


def _penalty(model: keras.Model, x: tf.Tensor, batch_size: tf.Tensor | float) -> tf.Tensor:
    shared, each_example = [tf.zeros(())], list[tf.Tensor]()
    for loss in model.losses:
        try:
            term = per_example(tf.reduce_sum(loss), x, batch_size)
        except MixesExamplesError:
            owners = [layer for layer in all_layers(model) if any(each is loss for each in layer.losses)]
            reason = "adds a loss that mixes the examples of a batch; add a mean or a sum over the examples"
            raise refusal(owners[-1], reason) from None
        (each_example if term.shape.rank else shared).append(term)
    return sum(each_example, tf.add_n(shared))


def _owner(model: keras.Model, variable: keras.Variable) -> keras.Layer:
    """The innermost layer that holds `variable`."""
    return [layer for layer in all_layers(model) if any(each is variable for each in layer.weights)][-1]


@contextlib.contextmanager
def _inlining_functions() -> Iterator[None]:
    """Trace through a layer's own `tf.function`s, whose cached traces hold other weights and other noise."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


@contextlib.contextmanager
def _traceable_layers(model: keras.Model) -> Iterator[None]:
    """Give each layer a name scope, and AutoGraph if it asks for that by making `call` a `tf.function`."""
    with contextlib.ExitStack() as stack:
        for index, layer in enumerate(all_layers(model)):
            function = getattr(type(layer).call, "python_function", None)
            call = functools.partial(tf.autograph.to_graph(function), layer) if function else layer.call
            stack.enter_context(overriding(layer, "call", _in_scope(f"{_LAYER_SCOPE}{index}", call)))
        yield


def _in_scope(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with tf.name_scope(name):
            return call(*args, **kwargs)

    return scoped
