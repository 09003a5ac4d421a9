"""Convolution by Winograd's minimal filtering, which for a 5x5 kernel needs a sixth of the multiplications.

Images and kernels are taken to a domain in which convolving is one matrix product for each point. The
transforms are constant matrices, one for each axis, that also do the tiling and the padding.

The result is right to about 1e-5, but a sum of zeros is not exactly zero. That would open ReLUs on a blank
background, so this serves for gradients and for scoring, and never for a training step's forward pass.
"""

import math
from dataclasses import dataclass

import numpy as np

from pocketfed.models.compiler.ir.arithmetic import total
from pocketfed.models.compiler.ir.products import matmul
from pocketfed.models.compiler.ir.shaping import concatenate, in_runs, reshape, transpose
from pocketfed.models.compiler.ir.values import Value, constant, node
from pocketfed.models.compiler.ir.windows import Span, Window
from pocketfed.models.data.examples import Array

_TILE = 4
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # And infinity. With more, rounding errors grow too large.
_ELEMENTS = 2**20  # Of the transformed images that are in hand at once.
# What moving a number about costs, in multiply-adds, on the way to a patch and through a transform.
_PATCH_COST, _TRANSFORM_COST = 25, 40


@dataclass(frozen=True)
class _Transforms:
    """Along one axis. `inputs` and `outputs` are (point, tile, pixel), and `kernel` is (point, tap)."""

    inputs: Array
    kernel: Array
    outputs: Array

    @classmethod
    def of(cls, span: Span) -> "_Transforms":
        tile = _TILE if span.kernel > 1 else 1
        points = tile + span.kernel - 1
        starts = np.arange(0, span.outputs, tile)[:, None]

        def tiled(matrix: Array, first: Array, length: int) -> Array:
            covers = (first + np.arange(matrix.shape[1]))[..., None] == np.arange(length)
            return np.tensordot(matrix, covers, (1, 1))

        return cls(
            tiled(np.linalg.inv(_powers(points, points)).T, starts - span.before, span.length),
            _powers(points, span.kernel),
            tiled(_powers(points, tile), starts, span.outputs),
        )


def pays(window: Window, channels: int, filters: int) -> bool:
    spans = (window.down, window.across)
    if any(span.stride > 1 or span.dilation > 1 or span.kernel + _TILE - 2 > len(_POINTS) for span in spans):
        return False
    per_point = channels * filters + (max(span.length for span in spans) + _TRANSFORM_COST) * (
        channels + filters
    )
    return _points(window) * per_point < 0.7 * window.table.size * channels * (filters + _PATCH_COST)


def convolve(x: Value, kernel: Value, window: Window) -> Value:
    down, across = _Transforms.of(window.down), _Transforms.of(window.across)
    weights = _transformed_kernel(kernel, down, across)
    products = [
        matmul(_to_points(part, down.inputs, across.inputs), weights)
        for part in _runs(x, window, kernel.shape)
    ]
    return concatenate([_to_pixels(product, down.outputs, across.outputs) for product in products])


def input_gradient(grad: Value, kernel: Value, window: Window) -> Value:
    down, across = _Transforms.of(window.down), _Transforms.of(window.across)
    weights = _transformed_kernel(kernel, down, across)
    parts = [_to_points(part, down.outputs, across.outputs) for part in _runs(grad, window, kernel.shape)]
    return concatenate(
        [_to_pixels(matmul(part, weights, flip_b=True), down.inputs, across.inputs) for part in parts]
    )


def kernel_gradient(x: Value, grad: Value, window: Window) -> Value:
    down, across = _Transforms.of(window.down), _Transforms.of(window.across)
    shape = (window.down.kernel, window.across.kernel, x.shape[3], grad.shape[3])
    at_points = total(
        matmul(
            _to_points(part, down.inputs, across.inputs),
            _to_points(g, down.outputs, across.outputs),
            flip_a=True,
        )
        for part, g in zip(_runs(x, window, shape), _runs(grad, window, shape), strict=True)
    )
    return reshape(
        _along(np.kron(down.kernel, across.kernel).T, reshape(at_points, (at_points.shape[0], -1))), shape
    )


def _powers(points: int, count: int) -> Array:
    """Evaluates a polynomial of `count` coefficients at each point."""
    return np.vstack([np.vander(_POINTS[: points - 1], count, increasing=True), np.eye(count)[-1]])


def _points(window: Window) -> int:
    return math.prod(_Transforms.of(span).inputs[..., 0].size for span in (window.down, window.across))


def _runs(images: Value, window: Window, kernel_shape: tuple[int, ...]) -> list[Value]:
    return in_runs(images, _ELEMENTS // (_points(window) * max(kernel_shape[2:])))


def _along(matrix: Array, x: Value) -> Value:
    """`matrix` times each matrix in `x`."""
    shape = (*x.shape[:-2], len(matrix), x.shape[-1])
    return node("BATCH_MATMUL", [constant(matrix, np.float32), x], shape, adjY=False)


def _transformed_kernel(kernel: Value, down: _Transforms, across: _Transforms) -> Value:
    both = np.kron(down.kernel, across.kernel)
    return reshape(_along(both, reshape(kernel, (both.shape[1], -1))), (-1, *kernel.shape[2:]))


def _to_points(x: Value, down: Array, across: Array) -> Value:
    """From images to (point, tile of an image, channel)."""
    images, height, width, channels = x.shape
    x = transpose(reshape(x, (images, -1, channels)), (1, 0, 2))
    x = _along(down.reshape(-1, height), reshape(x, (height, -1)))
    x = transpose(reshape(x, (*down.shape[:2], width, -1)), (0, 2, 1, 3))
    x = _along(across.reshape(-1, width), reshape(x, (len(down), width, -1)))
    return reshape(x, (len(down) * len(across), -1, channels))


def _to_pixels(x: Value, down: Array, across: Array) -> Value:
    """The transpose of `_to_points`."""
    height, width, channels = down.shape[2], across.shape[2], x.shape[2]
    x = _along(across.reshape(-1, width).T, reshape(x, (len(down), across.size // width, -1)))
    x = transpose(reshape(x, (len(down), width, down.shape[1], -1)), (0, 2, 1, 3))
    x = _along(down.reshape(-1, height).T, reshape(x, (down.size // height, -1)))
    x = transpose(reshape(x, (height * width, -1, channels)), (1, 0, 2))
    return reshape(x, (-1, height, width, channels))
