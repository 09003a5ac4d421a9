"""Random numbers that TensorFlow and LiteRT compute alike, so that dropout masks agree everywhere.

The seed, the batch and the place in the model are hashed to the coefficients of a polynomial modulo 2**32.
A number is the top bits of that polynomial at its index in the batch, so it does not depend on how the batch
is split or padded. Hashing every index would take ten times as long: LiteRT's shifts are not vectorised.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.ops import gen_random_ops

# Odd multipliers with good avalanche, as signed 32-bit numbers: those of MurmurHash3's finaliser.
_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)
_DEGREE = 3
_BELOW_ONE = 1 - 2.0**-24


@contextlib.contextmanager
def seeded_noise(seed: tf.Tensor, rows: tf.Tensor) -> Iterator[None]:
    """Replace TensorFlow's uniform and normal ops while a model is called on `rows` examples.

    `seed` holds the epoch's seed, the batch's number, and the position in the batch of the first row.
    """
    sites = itertools.count(1)

    def uniform(shape: tf.Tensor, dtype: tf.DType, **_: Any) -> tf.Tensor:
        key = _mix(_mix(_mix(seed[0:1]) + seed[1:2]) + next(sites))
        coefficients = tf.unstack(_mix(_mix(key + tf.range(_DEGREE + 1))))
        index = tf.range(tf.reduce_prod(shape))
        if tf.get_static_value(shape) is None:  # Otherwise the whole batch shares these numbers.
            each = tf.size(index) // rows
            index = (tf.range(rows) + seed[2])[:, None] * each + tf.range(each)
        bits = functools.reduce(lambda sum_, coefficient: sum_ * index + coefficient, coefficients)
        return tf.reshape(tf.minimum(tf.cast(bits, dtype) * 2.0**-32 + 0.5, _BELOW_ONE), shape)

    def normal(shape: tf.Tensor, dtype: tf.DType, **_: Any) -> tf.Tensor:
        radius = tf.sqrt(-2 * tf.math.log(1 - uniform(shape, dtype)))
        return radius * tf.cos(2 * math.pi * uniform(shape, dtype))

    with mock.patch.multiple(gen_random_ops, random_uniform=uniform, random_standard_normal=normal):
        yield


def _mix(bits: tf.Tensor) -> tf.Tensor:
    for multiplier in _MULTIPLIERS:
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, 15)) * multiplier
    return bits
