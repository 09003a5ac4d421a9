"""Convolutions and their gradients. Images are (image, row, column, channel), and kernels as in Keras.

XNNPACK takes CONV_2D only with a constant kernel, and the runtime's own is six times slower. So a kernel
that is being trained is multiplied by its input's patches, a few images at a time to stay in the cache.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pocketfed.models.compiler.ir.arithmetic import multiply, sum_over, total
from pocketfed.models.compiler.ir.products import expand_outer, matmul
from pocketfed.models.compiler.ir.shaping import (
    concatenate,
    cut,
    in_runs,
    pad_axis,
    reshape,
    reverse,
    split,
    transpose,
)
from pocketfed.models.compiler.ir.values import Value, node, zeros
from pocketfed.models.compiler.ir.windows import Window, add_up, look_up

_PATCH_ELEMENTS = 2**19
_LANES = 32  # A product with fewer columns than the widest vector kernel takes as long as one with so many.
SAME, VALID = 0, 1  # The schema's Padding.


def convolve(x: Value, kernel: Value, window: Window) -> Value:
    if kernel.is_constant:
        return _built_in("CONV_2D", x, transpose(kernel, (3, 0, 1, 2)), window, kernel.shape[3])
    shape, shifts = (x.shape[0], *window.output_shape, -1), _shifts(window, kernel.shape[3])
    kernel = concatenate([pad_axis(kernel, 1, shift, shifts[-1] - shift) for shift in shifts], 3)
    window, matrix = _widened(window, shifts), reshape(kernel, (-1, kernel.shape[3]))
    products = [matmul(_patches(part, window), matrix) for part in _parts(x, window, x.shape[3])]
    return reshape(concatenate(products), shape)


def kernel_gradient(x: Value, grad: Value, window: Window) -> Value:
    channels, filters = x.shape[3], grad.shape[3]
    shifts = _shifts(window, filters)
    wide, columns = _widened(window, shifts), len(shifts) * filters
    pairs = zip(_parts(x, wide, channels), _parts(grad, wide, channels), strict=True)
    summed = total(expand_outer(_patches(part, wide), reshape(g, (-1, columns))) for part, g in pairs)
    copies = split(reshape(summed, (window.down.kernel, -1, channels, columns)), 3, [filters] * len(shifts))
    return total(
        cut(copy, 1, shift, window.across.kernel) for copy, shift in zip(copies, shifts, strict=True)
    )


def input_gradient(grad: Value, kernel: Value, window: Window) -> Value:
    _, _, channels, filters = kernel.shape
    if window.down.stride == window.across.stride == 1 and filters <= 3 * channels:
        return convolve(grad, transpose(_flipped(kernel), (0, 1, 3, 2)), window.backwards())
    images = []
    for part in _parts(grad, window, channels):
        patches = matmul(reshape(part, (-1, filters)), reshape(kernel, (-1, filters)), flip_b=True)
        images.append(add_up(reshape(patches, (part.shape[0], -1, channels)), window.table, window.pixels))
    return reshape(concatenate(images), (-1, window.down.length, window.across.length, channels))


def convolve_depthwise(x: Value, kernel: Value, window: Window) -> Value:
    merged = reshape(kernel, (1, *kernel.shape[:2], -1))
    return _built_in("DEPTHWISE_CONV_2D", x, merged, window, merged.shape[3], depthMultiplier=kernel.shape[3])


def depthwise_kernel_gradient(x: Value, grad: Value, window: Window) -> Value:
    channels, taps = x.shape[3], window.table.shape[1]
    sums = []
    for part, g in zip(_parts(x, window, channels), _parts(grad, window, channels), strict=True):
        patches = reshape(_patches(part, window), (-1, taps, channels, 1))
        sums.append(sum_over(multiply(patches, reshape(g, (patches.shape[0], 1, channels, -1))), [0]))
    return reshape(total(sums), (window.down.kernel, window.across.kernel, channels, -1))


def depthwise_input_gradient(grad: Value, kernel: Value, window: Window) -> Value:
    back, outputs = window.backwards(), len(window.table)
    places = np.full((back.down.length, back.across.length), outputs)
    places[:: window.down.stride, :: window.across.stride] = np.arange(outputs).reshape(window.output_shape)
    one_each = reshape(_flipped(kernel), (*kernel.shape[:2], -1, 1))
    copies = convolve_depthwise(look_up(grad, places), one_each, back)
    return sum_over(reshape(copies, (*copies.shape[:3], *kernel.shape[2:])), [4])


def _built_in(op: str, x: Value, kernel: Value, window: Window, filters: int, **options: Any) -> Value:
    down, across = window.down, window.across
    is_same = down == down.same() and across == across.same()
    if not is_same:
        x = pad_axis(pad_axis(x, 1, down.before, down.after), 2, across.before, across.after)
    return node(
        op,
        [x, kernel, zeros([filters])],
        (x.shape[0], *window.output_shape, filters),
        padding=SAME if is_same else VALID,
        strideH=down.stride,
        strideW=across.stride,
        dilationHFactor=down.dilation,
        dilationWFactor=across.dilation,
        **options,
    )


def _shifts(window: Window, filters: int) -> list[int]:
    """Where filters are few, neighbouring outputs share one wider patch. These are their places in it."""
    span = window.across
    overlap = span.dilation == 1 and span.kernel > span.stride
    count = next((n for n in (4, 2) if overlap and n * filters <= _LANES and span.outputs % n == 0), 1)
    return [place * span.stride for place in range(count)]


def _widened(window: Window, shifts: list[int]) -> Window:
    span = window.across
    return Window(
        window.down, replace(span, kernel=span.kernel + shifts[-1], stride=span.stride * len(shifts))
    )


def _patches(x: Value, window: Window) -> Value:
    return reshape(look_up(x, window.table), (-1, window.table.shape[1] * x.shape[3]))


def _parts(x: Value, window: Window, channels: int) -> list[Value]:
    """`x` cut into runs of images whose patches, of so many channels, are small enough."""
    return in_runs(x, _PATCH_ELEMENTS // (window.table.size * channels))


def _flipped(kernel: Value) -> Value:
    return reshape(reverse(reshape(kernel, (-1, *kernel.shape[2:])), 0), kernel.shape)
