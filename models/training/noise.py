"""Random numbers that TensorFlow and LiteRT compute alike, so that dropout masks agree everywhere.

Each number is a hash of the seed, the batch, the place in the model that draws it, and its index in the
batch. So it does not depend on how a batch is split or padded.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.ops import gen_random_ops

# Odd multipliers with good avalanche, as signed 32-bit numbers: those of MurmurHash3's finaliser.
_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)
_GOLDEN_RATIO = 0x9E3779B9 - 2**32
_BITS = 24  # As many as a float32 holds exactly.


@contextlib.contextmanager
def seeded_noise(seed: tf.Tensor, rows: tf.Tensor) -> Iterator[None]:
    """Replace TensorFlow's uniform and normal ops while a model is called on `rows` examples.

    `seed` holds the epoch's seed, the batch's number, and the position in the batch of the first row.
    """
    sites = itertools.count(1)

    def uniform(shape: tf.Tensor, dtype: tf.DType, **_: Any) -> tf.Tensor:
        key = _mix(_mix(_mix(seed[0:1]) + seed[1:2]) + next(sites))
        size = tf.reduce_prod(shape)
        shared_by_batch = tf.get_static_value(shape) is not None
        first = 0 if shared_by_batch else seed[2:3] * (size // rows)
        bits = _mix(tf.range(size) * _GOLDEN_RATIO + (first * _GOLDEN_RATIO + key))
        centred = tf.cast(tf.bitwise.right_shift(bits, 32 - _BITS), dtype)
        return tf.reshape(centred * 2.0**-_BITS + 0.5, shape)

    def normal(shape: tf.Tensor, dtype: tf.DType, **_: Any) -> tf.Tensor:
        radius = tf.sqrt(-2 * tf.math.log(1 - uniform(shape, dtype)))
        return radius * tf.cos(2 * math.pi * uniform(shape, dtype))

    with mock.patch.multiple(gen_random_ops, random_uniform=uniform, random_standard_normal=normal):
        yield


def _mix(bits: tf.Tensor) -> tf.Tensor:
    for multiplier in _MULTIPLIERS:
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, 15)) * multiplier
    return bits
