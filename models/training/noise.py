"""Random numbers that TensorFlow and LiteRT compute alike, so that dropout masks agree everywhere.

The seed, the batch and the place in the model are hashed to the coefficients of a polynomial modulo 2**32.
A number is the top bits of that polynomial at its index in the batch, so it does not depend on how the batch
is split or padded. Hashing every index would take ten times as long: LiteRT's shifts are not vectorised.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops_v2

# Odd multipliers with good avalanche, as signed 32-bit numbers: those of MurmurHash3's finaliser.
_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)
_DEGREE = 3
_BELOW_ONE = 1 - 2.0**-24

_Sampler = Callable[..., tf.Tensor]


@contextlib.contextmanager
def seeded_noise(seed: tf.Tensor, rows: tf.Tensor) -> Iterator[None]:
    """Replace the random numbers of Keras and TensorFlow while a model runs on `rows` examples.

    `seed` holds the epoch's seed, the batch's number, and the position in the batch of the first row.
    """
    noise, stateless = _Noise(seed, rows), gen_stateless_random_ops_v2
    with (
        mock.patch.object(keras.random.SeedGenerator, "next", noise.next_seed),
        mock.patch.multiple(
            gen_random_ops,
            random_uniform=noise.uniform,
            random_standard_normal=noise.normal,
            random_uniform_int=noise.integers,
        ),
        mock.patch.multiple(
            stateless,
            stateless_random_uniform_v2=noise.replacing(stateless.stateless_random_uniform_v2, noise.uniform),
            stateless_random_normal_v2=noise.replacing(stateless.stateless_random_normal_v2, noise.normal),
            stateless_random_uniform_int_v2=noise.replacing(
                stateless.stateless_random_uniform_int_v2, noise.integers
            ),
        ),
    ):
        yield


class _Noise:
    def __init__(self, seed: tf.Tensor, rows: tf.Tensor) -> None:
        self._seed, self._rows = seed, rows
        self._sites = itertools.count(1)
        self._has_fresh_seed = False

    def uniform(self, shape: tf.Tensor, dtype: tf.DType, **_: Any) -> tf.Tensor:
        epoch, batch, first_row = self._seed[0:1], self._seed[1:2], self._seed[2]
        key = _mix(_mix(_mix(epoch) + batch) + next(self._sites))
        coefficients = tf.unstack(_mix(_mix(key + tf.range(_DEGREE + 1))))
        index = tf.range(tf.reduce_prod(shape))
        if tf.get_static_value(shape) is None:  # Otherwise the whole batch shares these numbers.
            per_row = tf.size(index) // self._rows
            index = (tf.range(self._rows) + first_row)[:, None] * per_row + tf.range(per_row)
        bits = functools.reduce(lambda sum_, coefficient: sum_ * index + coefficient, coefficients)
        return tf.reshape(tf.minimum(tf.cast(bits, dtype) * 2.0**-32 + 0.5, _BELOW_ONE), shape)

    def normal(self, shape: tf.Tensor, dtype: tf.DType, **_: Any) -> tf.Tensor:
        radius = tf.sqrt(-2 * tf.math.log(1 - self.uniform(shape, dtype)))
        return radius * tf.cos(2 * math.pi * self.uniform(shape, dtype))

    def integers(self, shape: tf.Tensor, minval: tf.Tensor, maxval: tf.Tensor, **_: Any) -> tf.Tensor:
        offsets = self.uniform(shape, tf.float32) * tf.cast(maxval - minval, tf.float32)
        return minval + tf.cast(offsets, minval.dtype)

    def next_seed(self, ordered: bool = True) -> tf.Tensor:
        """Stands in for a SeedGenerator. A constant would let the compiler freeze any other distribution."""
        self._has_fresh_seed = True
        return self._seed[:2]

    def replacing(self, original: _Sampler, ours: _Sampler) -> _Sampler:
        """A stateless op that is `ours` for a SeedGenerator's seed, and `original` for a fixed one."""

        def sample(shape: tf.Tensor, **options: Any) -> tf.Tensor:
            chosen, self._has_fresh_seed = ours if self._has_fresh_seed else original, False
            return chosen(shape, **options)

        return sample


def _mix(bits: tf.Tensor) -> tf.Tensor:
    for multiplier in _MULTIPLIERS:
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, 15)) * multiplier
    return bits
