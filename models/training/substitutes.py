"""Stands in, while a model is traced, for the few parts of Keras and TensorFlow that cannot be used as is.

Each substitute is written in ordinary TensorFlow ops, so TensorFlow and the compiler see the same graph.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from keras.src.backend.tensorflow import numpy as keras_numpy
from tensorflow.python.ops import gen_nn_ops

_Function = Callable[..., tf.Tensor]

_MIXES = "mixes the examples of a batch, and needs their labels; use RandomErasing or Dropout"
_CHOOSES = "picks among transformations that devices cannot run; list RandomRotation, RandomContrast and such"
_DISTORTS = "distorts images in a way that devices cannot run; use RandomShear, RandomZoom or RandomRotation"
# The augmentation layers that have no substitute, each with the reason and what to use in its place.
REFUSED_LAYERS = {
    keras.layers.AugMix: _CHOOSES,
    keras.layers.CutMix: _MIXES,
    keras.layers.MixUp: _MIXES,
    keras.layers.RandAugment: _CHOOSES,
    keras.layers.RandomElasticTransform: _DISTORTS,
    keras.layers.RandomPerspective: _DISTORTS,
    keras.layers.RandomPosterization: "shifts the bits of bytes, which devices cannot do; use RandomContrast",
}


@contextlib.contextmanager
def substituting() -> Iterator[None]:
    """Put every substitute in place. Each takes the original as its first argument."""
    with (
        _replacing(gen_nn_ops, "conv2d", _convolve_groups),
        _replacing(keras_numpy, "signbit", _sign_bit),
        _replacing(keras.layers.MelSpectrogram, "_dbscale", _decibels),
        _replacing(keras.layers.RandomCrop, "transform_images", _crop),
    ):
        yield


def _replacing(owner: object, name: str, substitute: _Function) -> contextlib.AbstractContextManager[object]:
    original = getattr(owner, name)

    @functools.wraps(original)
    def replaced(*args: Any, **kwargs: Any) -> tf.Tensor:
        return substitute(original, *args, **kwargs)

    return mock.patch.object(owner, name, replaced)


def _convolve_groups(
    conv2d: _Function, input: tf.Tensor, filter: tf.Tensor, strides: list[int], padding: str, **options: Any
) -> tf.Tensor:
    """A grouped convolution as a depthwise one, or one for each group. Only XLA has its gradient on a CPU."""
    channels, (rows, columns, per_group, _) = input.shape[-1], filter.shape
    if options.get("data_format") == "NCHW" or channels in (None, per_group) or channels % per_group:
        return conv2d(input, filter, strides, padding, **options)
    # TensorFlow's depthwise op needs equal strides. Along the single row of a 1-D input, any will do.
    if per_group == 1 and (strides[1] == strides[2] or input.shape[1] == rows == 1):
        options.pop("use_cudnn_on_gpu", None)
        kernel = tf.reshape(filter, (rows, columns, channels, -1))
        strides = [1, strides[2], strides[2], 1]
        return gen_nn_ops.depthwise_conv2d_native(input, kernel, strides, padding, **options)
    options.pop("name", None)  # It would be taken after the first group.
    groups = channels // per_group
    pairs = zip(tf.split(input, groups, 3), tf.split(filter, groups, 3), strict=True)
    return tf.concat([conv2d(*pair, strides, padding, **options) for pair in pairs], 3)


def _sign_bit(original: _Function, x: Any) -> tf.Tensor:
    """Tells -0.0 from 0.0 by division, not by its bits. Keras's argmax and argmin ask for that."""
    x = keras.ops.convert_to_tensor(x)
    return (x < 0) | (1 / x < 0) if x.dtype.is_floating else original(x)


def _decibels(original: _Function, layer: keras.layers.MelSpectrogram, power: tf.Tensor) -> tf.Tensor:
    """Measures `top_db` from each example's own peak. Keras takes the batch's, which mixes its examples."""
    with mock.patch.dict(vars(layer), top_db=float("inf")):
        levels = original(layer, power)
    return tf.maximum(levels, tf.reduce_max(levels, (-2, -1), keepdims=True) - layer.top_db)


def _crop(
    original: _Function,
    layer: keras.layers.RandomCrop,
    images: tf.Tensor,
    transformation: tuple[Any, Any],
    training: bool = True,
) -> tf.Tensor:
    """RandomCrop with a fixed shape, and outside training as Keras documents it: 3.15 does not crop there."""
    size = (layer.height, layer.width)
    if not training:
        return keras.ops.image.resize(images, size, crop_to_aspect_ratio=True, data_format=layer.data_format)
    if not tf.is_tensor(transformation[0]):  # The image is too small to leave a choice.
        return original(layer, images, transformation, training)
    for start, length, axis in zip(transformation, size, (layer.height_axis, layer.width_axis), strict=True):
        images = tf.gather(images, start + tf.range(length), axis=axis % images.shape.rank)
    return tf.cast(images, layer.compute_dtype)
