"""Builds convolutions by Winograd's algorithm, which for a 5x5 kernel needs a sixth of the multiplications.

Images and kernels are taken to a domain in which convolving is one matrix product for each point. The
transforms are constant matrices, one for each axis, that also do the tiling and the padding.

The result is right to about 1e-5, but a sum of zeros is not exactly zero. That would activate ReLUs on a
blank background, so it is used for gradients and evaluation, and never for a training step's forward pass.
"""

import math
from dataclasses import dataclass

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.models.compiler.ir.arithmetic import add_n, matmul
from pocketfed.models.compiler.ir.convolution import SlidingWindow, WindowAxis
from pocketfed.models.compiler.ir.graph import Op, Value, constant, emit
from pocketfed.models.compiler.ir.shaping import chunks, concatenate, reshape, transpose

_TILE = 4
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # And infinity. With more, rounding errors grow too large.
_MAX_ELEMENTS = 2**20  # Of the transformed images that are in memory at once.
# The cost, in multiply-adds, of copying a number into a patch and of taking it through a transform.
_PATCH_COST, _TRANSFORM_COST = 25, 40


@dataclass(frozen=True)
class _Transforms:
    """The matrices of one axis. `inputs` and `outputs` are (point, tile, pixel); `kernel` is (point, tap)."""

    inputs: Array
    kernel: Array
    outputs: Array

    @classmethod
    def of(cls, axis: WindowAxis) -> "_Transforms":
        tile = _TILE if axis.kernel > 1 else 1
        points = tile + axis.kernel - 1
        starts = np.arange(0, axis.outputs, tile)[:, None]

        def tiled(matrix: Array, first: Array, length: int) -> Array:
            covers = (first + np.arange(matrix.shape[1]))[..., None] == np.arange(length)
            return np.tensordot(matrix, covers, (1, 1))

        return cls(
            tiled(np.linalg.inv(_powers(points, points)).T, starts - axis.before, axis.length),
            _powers(points, axis.kernel),
            tiled(_powers(points, tile), starts, axis.outputs),
        )


def is_faster(window: SlidingWindow, channels: int, filters: int) -> bool:
    """Whether Winograd's algorithm can do this convolution, and should beat multiplying by patches."""
    axes = (window.rows, window.columns)
    if any(axis.stride > 1 or axis.dilation > 1 or axis.kernel + _TILE - 2 > len(_POINTS) for axis in axes):
        return False
    transform_cost = max(axis.length for axis in axes) + _TRANSFORM_COST
    per_point = channels * filters + transform_cost * (channels + filters)
    return _point_count(window) * per_point < 0.7 * window.table.size * channels * (filters + _PATCH_COST)


def convolve(x: Value, kernel: Value, window: SlidingWindow) -> Value:
    rows, columns = _Transforms.of(window.rows), _Transforms.of(window.columns)
    weights = _transformed_kernel(kernel, rows, columns)
    images = [_to_points(chunk, rows.inputs, columns.inputs) for chunk in _chunks(x, window, kernel.shape)]
    return concatenate([_to_pixels(matmul(each, weights), rows.outputs, columns.outputs) for each in images])


def input_gradient(grad: Value, kernel: Value, window: SlidingWindow) -> Value:
    rows, columns = _Transforms.of(window.rows), _Transforms.of(window.columns)
    weights = _transformed_kernel(kernel, rows, columns)
    grads = [_to_points(each, rows.outputs, columns.outputs) for each in _chunks(grad, window, kernel.shape)]
    products = [matmul(each, weights, transpose_b=True) for each in grads]
    return concatenate([_to_pixels(product, rows.inputs, columns.inputs) for product in products])


def kernel_gradient(x: Value, grad: Value, window: SlidingWindow) -> Value:
    rows, columns = _Transforms.of(window.rows), _Transforms.of(window.columns)
    shape = (window.rows.kernel, window.columns.kernel, x.shape[3], grad.shape[3])
    images = [_to_points(chunk, rows.inputs, columns.inputs) for chunk in _chunks(x, window, shape)]
    grads = [_to_points(chunk, rows.outputs, columns.outputs) for chunk in _chunks(grad, window, shape)]
    summed = add_n(matmul(image, g, transpose_a=True) for image, g in zip(images, grads, strict=True))
    to_taps = np.kron(rows.kernel, columns.kernel).T
    return reshape(_left_multiply(to_taps, reshape(summed, (summed.shape[0], -1))), shape)


def _powers(points: int, count: int) -> Array:
    """The matrix that evaluates a polynomial of `count` coefficients at each point."""
    return np.vstack([np.vander(_POINTS[: points - 1], count, increasing=True), np.eye(count)[-1]])


def _point_count(window: SlidingWindow) -> int:
    return math.prod(_Transforms.of(axis).inputs[..., 0].size for axis in (window.rows, window.columns))


def _chunks(images: Value, window: SlidingWindow, kernel_shape: tuple[int, ...]) -> list[Value]:
    return chunks(images, _MAX_ELEMENTS // (_point_count(window) * max(kernel_shape[2:])))


def _left_multiply(matrix: Array, x: Value) -> Value:
    """Multiplies a constant `matrix` by each matrix in `x`."""
    shape = (*x.shape[:-2], len(matrix), x.shape[-1])
    return emit(Op.BATCH_MATMUL, [constant(matrix, np.float32), x], shape, adjY=False)


def _transformed_kernel(kernel: Value, rows: _Transforms, columns: _Transforms) -> Value:
    both = np.kron(rows.kernel, columns.kernel)
    return reshape(_left_multiply(both, reshape(kernel, (both.shape[1], -1))), (-1, *kernel.shape[2:]))


def _to_points(x: Value, rows: Array, columns: Array) -> Value:
    """Transforms images to (point, tile of an image, channel)."""
    images, height, width, channels = x.shape
    x = transpose(reshape(x, (images, -1, channels)), (1, 0, 2))
    x = _left_multiply(rows.reshape(-1, height), reshape(x, (height, -1)))
    x = transpose(reshape(x, (*rows.shape[:2], width, -1)), (0, 2, 1, 3))
    x = _left_multiply(columns.reshape(-1, width), reshape(x, (len(rows), width, -1)))
    return reshape(x, (len(rows) * len(columns), -1, channels))


def _to_pixels(x: Value, rows: Array, columns: Array) -> Value:
    """Transforms back to images: the transpose of `_to_points`."""
    height, width, channels = rows.shape[2], columns.shape[2], x.shape[2]
    x = _left_multiply(columns.reshape(-1, width).T, reshape(x, (len(rows), columns.size // width, -1)))
    x = transpose(reshape(x, (len(rows), width, rows.shape[1], -1)), (0, 2, 1, 3))
    x = _left_multiply(rows.reshape(-1, height).T, reshape(x, (rows.size // height, -1)))
    x = transpose(reshape(x, (height * width, -1, channels)), (1, 0, 2))
    return reshape(x, (-1, height, width, channels))
