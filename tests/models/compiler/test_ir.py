"""The simplifications must never change a result: random chains of ops, in LiteRT and in NumPy."""

import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from pocketfed.models.compiler.flatbuffer import write_model
from pocketfed.models.compiler.ir import arithmetic, shaping, winograd
from pocketfed.models.compiler.ir.convolution import SlidingWindow
from pocketfed.models.compiler.ir.graph import Graph, placeholder
from pocketfed.models.compiler.ir.linear import apply_matrix
from pocketfed.models.compiler.ir.passes import optimise
from pocketfed.runtime.litert import load_interpreter


def evaluated(output, arrays):
    inputs = {f"in{place}": value for place, value in enumerate(arrays)}
    content = write_model({"run": optimise(Graph(inputs, {"out": output}))})
    result = load_interpreter(content).get_signature_runner()(
        **{name: arrays[inputs[name]] for name in inputs}
    )
    return result["out"].reshape(output.shape)


def random_input(shape, seed=0):
    return placeholder(shape), np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


@settings(max_examples=250)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.data())
def test_chains_of_shaping_ops(shape, data):
    value, array = random_input(shape)
    inputs = {value: array}
    for move in data.draw(st.lists(st.integers(0, 7), max_size=6)):
        axis = data.draw(st.integers(0, array.ndim - 1))
        start = data.draw(st.integers(0, array.shape[axis] - 1))
        rest = array.shape[axis] - start
        match move:
            case 0:
                order = data.draw(st.permutations(range(array.ndim)))
                value, array = shaping.transpose(value, order), array.transpose(order)
            case 1:
                value, array = (
                    shaping.slice_axis(value, axis, start, rest),
                    array.take(range(start, start + rest), axis),
                )
            case 2:
                order = data.draw(st.permutations([0, 1]))
                values, arrays = shaping.split(value, axis, [start, rest]), np.split(array, [start], axis)
                value = shaping.concatenate([values[each] for each in order], axis)
                array = np.concatenate([arrays[each] for each in order], axis)
            case 3:
                value, array = shaping.stack(shaping.unstack(value, axis)), np.moveaxis(array, axis, 0)
            case 4:
                array = array.reshape(*array.shape[:axis], -1)
                value = shaping.reshape(value, array.shape)
            case 5:
                margins = [(start, 1) if each == axis else (0, 0) for each in range(array.ndim)]
                value, array = (
                    shaping.pad(value, margins, start),
                    np.pad(array, margins, constant_values=start),
                )
            case 6:
                spread = shaping.broadcast(arithmetic.reduce_sum(value, [axis], keep_dims=True), array.shape)
                value, array = spread - value, array.sum(axis, keepdims=True) - array
            case 7:
                value, array = (
                    arithmetic.is_positive(shaping.reverse(value, axis)),
                    np.flip(array > 0, axis) * 1.0,
                )
    np.testing.assert_allclose(evaluated(value, inputs), array, atol=1e-4)


@settings(max_examples=25)
@given(*[st.integers(1, 5)] * 2, *[st.integers(5, 13)] * 2, st.sampled_from(["SAME", "VALID"]))
def test_winograd_is_a_convolution(rows, columns, height, width, padding):
    (x, image), (kernel, weights) = (
        random_input((2, height, width, 3)),
        random_input((rows, columns, 3, 4), 1),
    )
    with tf.GradientTape() as tape:
        tape.watch(tensors := [tf.constant(image), tf.constant(weights)])
        y = tf.nn.conv2d(*tensors, 1, padding)
    grad, slope = random_input(tuple(y.shape), 2)
    window = SlidingWindow.of(x.shape, kernel.shape, (1, 1, 1, 1), padding)
    found = (
        winograd.convolve(x, kernel, window),
        winograd.input_gradient(grad, kernel, window),
        winograd.kernel_gradient(x, grad, window),
    )
    for value, expected in zip(found, [y, *tape.gradient(y, tensors, tf.constant(slope))], strict=True):
        result = evaluated(value, {x: image, kernel: weights, grad: slope})
        np.testing.assert_allclose(result, expected, atol=3e-5 * np.abs(expected).max())


@settings(max_examples=40)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=5), st.integers(1, 7), st.floats(0, 1), st.data())
def test_a_sparse_or_dense_matrix_along_any_axis(shape, length, density, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    (x, array), (_, matrix) = random_input(shape), random_input((length, shape[axis]), 1)
    matrix *= np.random.default_rng(2).random(matrix.shape) < density
    matrix[0, 0] = 1
    expected = np.moveaxis(np.tensordot(matrix, array, (1, axis)), 0, axis)
    np.testing.assert_allclose(evaluated(apply_matrix(x, matrix, axis), {x: array}), expected, atol=1e-5)
