"""Builds convolutions and their gradients. Images are (image, row, column, channel), kernels as in Keras.

XNNPACK takes CONV_2D only with a constant kernel, and LiteRT's own is six times slower. So a kernel that is
being trained is multiplied by its input's patches (im2col), a few images at a time to stay in the cache.

One GATHER builds the patches from a table of pixel indices. The table covers any kernel size, stride,
dilation and padding, and its inverse gives the gradient. Pooling uses the same tables.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.models.compiler.ir import shaping
from pocketfed.models.compiler.ir.arithmetic import add_n, expand_low_rank, matmul, reduce_sum
from pocketfed.models.compiler.ir.graph import Op, Value, emit, int32, zeros
from pocketfed.models.compiler.ir.shaping import concatenate, gather, pad_axis, reshape, slice_axis, transpose

PADDING_CODES = {"SAME": 0, "VALID": 1}  # The schema's Padding.
_MAX_PATCH_ELEMENTS = 2**19
_VECTOR_WIDTH = 32  # A product with fewer columns takes as long as one with this many.
# GATHER calls memcpy for each pixel, and with fewer channels than this the call costs more than the copy.
_FEW_CHANNELS = 8


@dataclass(frozen=True)
class WindowAxis:
    """How a window slides along one axis of `length` pixels, with padding `before` and `after` them."""

    length: int
    kernel: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0

    @property
    def dilated_kernel(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.before + self.length + self.after - self.dilated_kernel) // self.stride + 1

    def with_same_padding(self) -> "WindowAxis":
        last_start = (math.ceil(self.length / self.stride) - 1) * self.stride
        padding = max(last_start + self.dilated_kernel - self.length, 0)
        return replace(self, before=padding // 2, after=padding - padding // 2)

    def transposed(self) -> "WindowAxis":
        """The input gradient's window: a flipped kernel over the outputs, spaced out by the stride."""
        length, before = (self.outputs - 1) * self.stride + 1, self.dilated_kernel - 1 - self.before
        return WindowAxis(length, self.kernel, 1, self.dilation, before, self.length + self.before - length)

    def indices(self) -> Array:
        """The pixel under each tap of the kernel, for each output. Those in the padding are out of range."""
        starts = np.arange(self.outputs) * self.stride - self.before
        return np.asarray(starts[:, None] + np.arange(self.kernel) * self.dilation)


@dataclass(frozen=True)
class SlidingWindow:
    """How a convolution's kernel, or a pooling window, slides over an image."""

    rows: WindowAxis
    columns: WindowAxis

    @classmethod
    def of(
        cls,
        image: Sequence[int],
        kernel: Sequence[int],
        strides: Sequence[int],
        padding: str,
        dilations: Sequence[int] = (1, 1, 1, 1),
        explicit_paddings: Sequence[int] = (),
    ) -> "SlidingWindow":
        """Reads the window from a TensorFlow op's attributes. `kernel` starts with its height and width."""
        axes = []
        for axis in (1, 2):
            margins = explicit_paddings[2 * axis : 2 * axis + 2]
            axes.append(WindowAxis(image[axis], kernel[axis - 1], strides[axis], dilations[axis], *margins))
        return cls(*(axis.with_same_padding() if padding == "SAME" else axis for axis in axes))

    @property
    def input_pixels(self) -> int:
        return self.rows.length * self.columns.length

    @property
    def output_shape(self) -> tuple[int, int]:
        return self.rows.outputs, self.columns.outputs

    def transposed(self) -> "SlidingWindow":
        return SlidingWindow(self.rows.transposed(), self.columns.transposed())

    @functools.cached_property
    def table(self) -> Array:
        """The index of the pixel that each output reads with each tap. Padding is one past the last pixel."""
        row, column = self.rows.indices()[:, None, :, None], self.columns.indices()[None, :, None, :]
        inside = (row >= 0) & (row < self.rows.length) & (column >= 0) & (column < self.columns.length)
        table = np.where(inside, row * self.columns.length + column, self.input_pixels)
        return table.reshape(math.prod(self.output_shape), -1)


def gather_pixels(x: Value, table: Array, fill_value: float = 0) -> Value:
    """Takes from each image the pixels that `table` lists. The result is (image, *table.shape, channel)."""
    images, channels = x.shape[0], x.shape[-1]
    x = reshape(x, (images, -1, channels))
    x = pad_axis(x, 1, 0, int(table.max() == x.shape[1]), fill_value)
    if channels >= min(_FEW_CHANNELS, images):
        return gather(x, int32(table), 1)
    elements = int32((table[..., None] * channels + np.arange(channels)).ravel())
    found = transpose(gather(transpose(reshape(x, (images, -1))), elements))
    return reshape(found, (images, *table.shape, channels))


def scatter_add(terms: Value, targets: Array, pixels: int, sources: Array | None = None) -> Value:
    """The gradient of `gather_pixels`: each of an image's `pixels` gets the sum of the terms that target it.

    `terms` is (image, term, channel). Term `sources[i]`, by default term `i`, goes to pixel `targets[i]`.
    """
    sources = np.arange(targets.size) if sources is None else sources
    order = np.argsort(targets, axis=None, kind="stable")
    order = order[targets.flat[order] < pixels]
    sorted_targets = targets.flat[order]
    occurrence = np.arange(len(order)) - np.searchsorted(sorted_targets, sorted_targets)
    table = np.full((occurrence.max() + 1, pixels), terms.shape[1])
    table[occurrence, sorted_targets] = sources.flat[order]
    return reduce_sum(gather_pixels(terms, table), [1])


def convolve(x: Value, kernel: Value, window: SlidingWindow) -> Value:
    if kernel.is_constant:
        return _emit_convolution(Op.CONV_2D, x, transpose(kernel, (3, 0, 1, 2)), window, kernel.shape[3])
    wide, shifts = _widen(window, kernel.shape[3])
    kernel = concatenate([pad_axis(kernel, 1, shift, shifts[-1] - shift) for shift in shifts], 3)
    matrix = reshape(kernel, (-1, kernel.shape[3]))
    products = [matmul(_patches(chunk, wide), matrix) for chunk in _chunks(x, wide, x.shape[3])]
    return reshape(concatenate(products), (x.shape[0], *window.output_shape, -1))


def kernel_gradient(x: Value, grad: Value, window: SlidingWindow) -> Value:
    channels, filters = x.shape[3], grad.shape[3]
    wide, shifts = _widen(window, filters)
    width = len(shifts) * filters
    pairs = zip(_chunks(x, wide, channels), _chunks(grad, wide, channels), strict=True)
    summed = add_n(expand_low_rank(_patches(chunk, wide), reshape(g, (-1, width))) for chunk, g in pairs)
    summed = reshape(summed, (window.rows.kernel, -1, channels, width))
    copies = zip(shaping.split(summed, 3, [filters] * len(shifts)), shifts, strict=True)
    return add_n(slice_axis(copy, 1, shift, window.columns.kernel) for copy, shift in copies)


def input_gradient(grad: Value, kernel: Value, window: SlidingWindow) -> Value:
    _, _, channels, filters = kernel.shape
    if window.rows.stride == window.columns.stride == 1 and filters <= 3 * channels:
        return convolve(grad, transpose(_flip(kernel), (0, 1, 3, 2)), window.transposed())
    images = []
    for chunk in _chunks(grad, window, channels):
        patches = matmul(reshape(chunk, (-1, filters)), reshape(kernel, (-1, filters)), transpose_b=True)
        terms = reshape(patches, (chunk.shape[0], -1, channels))
        images.append(scatter_add(terms, window.table, window.input_pixels))
    return reshape(concatenate(images), (-1, window.rows.length, window.columns.length, channels))


def convolve_depthwise(x: Value, kernel: Value, window: SlidingWindow) -> Value:
    merged, multiplier = reshape(kernel, (1, *kernel.shape[:2], -1)), kernel.shape[3]
    filters = merged.shape[3]
    return _emit_convolution(Op.DEPTHWISE_CONV_2D, x, merged, window, filters, depthMultiplier=multiplier)


def depthwise_kernel_gradient(x: Value, grad: Value, window: SlidingWindow) -> Value:
    channels, taps = x.shape[3], window.table.shape[1]
    sums = []
    for chunk, g in zip(_chunks(x, window, channels), _chunks(grad, window, channels), strict=True):
        patches = reshape(_patches(chunk, window), (-1, taps, channels, 1))
        sums.append(reduce_sum(patches * reshape(g, (patches.shape[0], 1, channels, -1)), [0]))
    return reshape(add_n(sums), (window.rows.kernel, window.columns.kernel, channels, -1))


def depthwise_input_gradient(grad: Value, kernel: Value, window: SlidingWindow) -> Value:
    back, outputs = window.transposed(), len(window.table)
    spaced = np.full((back.rows.length, back.columns.length), outputs)
    spaced[:: window.rows.stride, :: window.columns.stride] = np.arange(outputs).reshape(window.output_shape)
    one_filter_each = reshape(_flip(kernel), (*kernel.shape[:2], -1, 1))
    copies = convolve_depthwise(gather_pixels(grad, spaced), one_filter_each, back)
    return reduce_sum(reshape(copies, (*copies.shape[:3], *kernel.shape[2:])), [4])


def _emit_convolution(
    op: Op, x: Value, kernel: Value, window: SlidingWindow, filters: int, **options: Any
) -> Value:
    """Emits one of LiteRT's own convolutions, padding `x` first unless the padding is SAME."""
    rows, columns = window.rows, window.columns
    is_same = rows == rows.with_same_padding() and columns == columns.with_same_padding()
    if not is_same:
        x = pad_axis(pad_axis(x, 1, rows.before, rows.after), 2, columns.before, columns.after)
    options.update(padding=PADDING_CODES["SAME" if is_same else "VALID"])
    options.update(strideH=rows.stride, dilationHFactor=rows.dilation)
    options.update(strideW=columns.stride, dilationWFactor=columns.dilation)
    return emit(op, [x, kernel, zeros([filters])], (x.shape[0], *window.output_shape, filters), **options)


def _widen(window: SlidingWindow, filters: int) -> tuple[SlidingWindow, list[int]]:
    """Lets neighbouring outputs share a wider patch if filters are few. Returns it and their shifts in it."""
    axis = window.columns
    overlap = axis.dilation == 1 and axis.kernel > axis.stride
    count = next((n for n in (4, 2) if overlap and n * filters <= _VECTOR_WIDTH and axis.outputs % n == 0), 1)
    shifts = [output * axis.stride for output in range(count)]
    wide = replace(axis, kernel=axis.kernel + shifts[-1], stride=axis.stride * count)
    return SlidingWindow(window.rows, wide), shifts


def _patches(x: Value, window: SlidingWindow) -> Value:
    return reshape(gather_pixels(x, window.table), (-1, window.table.shape[1] * x.shape[3]))


def _chunks(images: Value, window: SlidingWindow, channels: int) -> list[Value]:
    """Splits a batch into chunks whose patches, of so many channels, fit in the cache."""
    return shaping.chunks(images, _MAX_PATCH_ELEMENTS // (window.table.size * channels))


def _flip(kernel: Value) -> Value:
    """Reverses a kernel's rows and columns."""
    return reshape(shaping.reverse(reshape(kernel, (-1, *kernel.shape[2:])), 0), kernel.shape)
