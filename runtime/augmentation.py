"""The paper's preparation of CIFAR-10: crop, flip, change contrast and brightness, and whiten."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.randomness import uniforms
from pocketfed.runtime.pixels import unpacked
from pocketfed.runtime.schema import Schema

_LOWEST_CONTRAST, _HIGHEST_CONTRAST = 0.2, 1.8


def for_epoch(examples: Examples, schema: Schema, seed: int) -> Examples:
    """Augments one epoch's images. It is a pure function of its arguments, and rows keep their order."""
    if not schema.augments or schema.crop is None:
        return examples
    count, size = len(examples), schema.crop
    top, left, flip, contrast = uniforms(4 * count, "augment", seed).reshape(count, 4).T
    # Axes: image, top, left, colour, row, column.
    windows = sliding_window_view(examples.x, (size, size), axis=(1, 2))
    crops = windows[
        np.arange(count), (top * windows.shape[1]).astype(int), (left * windows.shape[2]).astype(int)
    ]
    crops[flip < 0.5] = crops[flip < 0.5, ..., ::-1]
    planes = np.ascontiguousarray(crops, np.float32)
    means = planes.mean(axis=(2, 3), keepdims=True)
    planes -= means
    planes *= (_LOWEST_CONTRAST + contrast * (_HIGHEST_CONTRAST - _LOWEST_CONTRAST)).reshape(-1, 1, 1, 1)
    planes += means
    # A change of brightness adds a constant that whitening takes away again, so none is drawn.
    return Examples(np.ascontiguousarray(_whitened(planes).transpose(0, 2, 3, 1)), examples.y)


def as_model_sees(examples: Examples, schema: Schema, seed: int) -> Examples:
    """One epoch's training examples, all at once in the numbers that TensorFlow takes."""
    examples = for_epoch(examples, schema, seed)
    return Examples(unpacked(examples.x), examples.y)


def centre_crops(images: Array, size: int) -> Array:
    """Prepares images for evaluation, which draws nothing at random."""
    top, left = ((side - size) // 2 for side in images.shape[1:3])
    return _whitened(images[:, top : top + size, left : left + size].astype(np.float32))


def _whitened(images: Array) -> Array:
    """Give each image a mean of 0 and a variance of 1, in place."""
    axes = (1, 2, 3)
    images -= images.mean(axis=axes, keepdims=True)
    deviation = np.sqrt(np.square(images).mean(axis=axes, keepdims=True))
    images /= np.maximum(deviation, 1 / math.sqrt(math.prod(images.shape[1:])))
    return images
