"""Calling a Keras model as a pure function of tensors, without touching its variables."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import keras
import tensorflow as tf

from pocketfed.core.errors import PocketfedError


def all_layers(model: keras.Model) -> list[keras.layers.Layer]:
    return list(model._flatten_layers())


def refusal(layer: keras.layers.Layer, reason: str) -> PocketfedError:
    return PocketfedError(f"layer {layer.name!r} ({type(layer).__name__}) {reason}")


def learning_batch_norms(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    layers = all_layers(model)
    return [
        layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]


@contextlib.contextmanager
def reading_from(model: keras.Model, tensors: Mapping[int, tf.Tensor]) -> Iterator[None]:
    """Let `tensors` stand in for the weights at those indices, and constants for all the other weights."""
    owners = {id(variable): layer for layer in all_layers(model) for variable in layer.weights}
    with contextlib.ExitStack() as stack:
        for index, variable in enumerate(model.weights):
            with tf.init_scope():
                current = None if index in tensors else variable.numpy()
            value = tensors[index] if index in tensors else tf.constant(current)
            refuse = functools.partial(_refuse_assignment, owners[id(variable)])
            methods = {
                "_read_variable_op": lambda no_copy=False, value=value: value,
                "sparse_read": functools.partial(tf.gather, value),
                "gather_nd": functools.partial(tf.gather_nd, value),
                **dict.fromkeys(("assign", "assign_add", "assign_sub"), refuse),
            }
            stack.enter_context(_overriding(variable, methods))
        yield


@contextlib.contextmanager
def masked_batch_norm(model: keras.Model, mask: tf.Tensor) -> Iterator[dict[int, tf.Tensor]]:
    """Keep spare rows out of batch statistics. Yields how each moving statistic changes, by its `id`."""
    changes: dict[int, tf.Tensor] = {}
    with contextlib.ExitStack() as stack:
        for layer in learning_batch_norms(model):
            stack.enter_context(_overriding(layer, {"call": _masked_call(layer, mask, changes)}))
        yield changes


def _masked_call(
    layer: keras.layers.BatchNormalization, row_mask: tf.Tensor, changes: dict[int, tf.Tensor]
) -> Any:
    keras_call = layer.call

    def call(inputs: tf.Tensor, training: Any = None, mask: tf.Tensor | None = None) -> tf.Tensor:
        if not training:
            return keras_call(inputs, training=False)
        rank = inputs.shape.rank
        axes = [axis for axis in range(rank) if axis not in layer.axis]
        # TimeDistributed folds time into the batch axis, so one example may have several rows here.
        copies = tf.shape(inputs)[0] // tf.shape(row_mask)[0]
        # An idle step is normalised by its spare rows, or a deep model's activations would overflow.
        is_busy = tf.reduce_max(row_mask)
        weight = tf.reshape(tf.tile(row_mask[:, None] + (1 - is_busy), [1, copies]), [-1] + [1] * (rank - 1))
        if mask is not None and not layer.fused:
            weight *= tf.cast(mask, tf.float32)[(..., *[None] * (rank - mask.shape.rank))]
        spanned = tf.gather(tf.shape(inputs) // tf.shape(weight), axes)
        count = tf.reduce_sum(weight) * tf.cast(tf.reduce_prod(spanned), tf.float32)
        share = weight / tf.maximum(count, 1)
        alike = [axis for axis in axes[1:] if weight.shape[axis] == 1]

        def average(values: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(tf.reduce_sum(values, alike, keepdims=True) * share, axes, keepdims=True)

        # The variance does not change with the mean, and leaving that out spares passes over the activations.
        mean = average(inputs)
        centred = inputs - tf.stop_gradient(mean)
        variance = average(centred * centred)

        # Keras's fused kernel, and only that one, keeps the unbiased estimate.
        kept_variance = variance * count / tf.maximum(count - 1, 1) if layer.fused else variance
        for variable, observed in ((layer.moving_mean, mean), (layer.moving_variance, kept_variance)):
            earlier = changes.get(id(variable), 0.0)  # A shared layer moves them once for each call.
            gap = tf.reshape(observed, variable.shape) - (variable + earlier)
            changes[id(variable)] = earlier + gap * (1 - layer.momentum) * tf.minimum(count, is_busy)

        scale = tf.math.rsqrt(variance + layer.epsilon)
        if layer.scale:
            scale *= tf.reshape(layer.gamma, tf.shape(mean))
        offset = (tf.stop_gradient(mean) - mean) * scale  # Zero, but it carries the mean's gradient.
        if layer.center:
            offset += tf.reshape(layer.beta, tf.shape(mean))
        return centred * scale + offset

    return call


@contextlib.contextmanager
def _overriding(target: object, methods: Mapping[str, Any]) -> Iterator[None]:
    # Straight into the instance's dictionary, because Keras tracks whatever is set as an attribute.
    vars(target).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(target)[name]


def _refuse_assignment(layer: keras.layers.Layer, *_: Any, **__: Any) -> NoReturn:
    raise refusal(
        layer, "assigns to its own weights as it runs; of such layers only BatchNormalization trains"
    )
