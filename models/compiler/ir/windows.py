"""Sliding windows over images, as tables of pixel numbers that one GATHER follows.

One table covers any kernel, stride, dilation and padding, and read backwards it gives the gradient.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pocketfed.models.compiler.ir.arithmetic import sum_over
from pocketfed.models.compiler.ir.shaping import gather, pad_axis, reshape, transpose
from pocketfed.models.compiler.ir.values import Value, indices
from pocketfed.models.data.examples import Array

# GATHER calls memcpy for each pixel, which costs more than the copy itself if it has fewer channels.
_FEW_CHANNELS = 8


@dataclass(frozen=True)
class Span:
    """How a window slides along one axis of `length` pixels, with zeros `before` and `after` them."""

    length: int
    kernel: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.before + self.length + self.after - self.reach) // self.stride + 1

    def same(self) -> "Span":
        """With TensorFlow's SAME padding."""
        extra = max((math.ceil(self.length / self.stride) - 1) * self.stride + self.reach - self.length, 0)
        return Span(self.length, self.kernel, self.stride, self.dilation, extra // 2, extra - extra // 2)

    def backwards(self) -> "Span":
        """The gradient's window: a flipped kernel over the outputs, once the stride has spread them."""
        spread, before = (self.outputs - 1) * self.stride + 1, self.reach - 1 - self.before
        return Span(spread, self.kernel, 1, self.dilation, before, self.length + self.before - spread)

    def pixels(self) -> Array:
        """For each output and each tap of the kernel. Those in the padding are out of range."""
        starts = np.arange(self.outputs) * self.stride - self.before
        return np.asarray(starts[:, None] + np.arange(self.kernel) * self.dilation)


@dataclass(frozen=True)
class Window:
    down: Span
    across: Span

    @classmethod
    def of(
        cls,
        image: Sequence[int],
        kernel: Sequence[int],
        strides: Sequence[int],
        padding: str,
        dilations: Sequence[int] = (1, 1, 1, 1),
        explicit_paddings: Sequence[int] = (),
    ) -> "Window":
        """From a TensorFlow op's attributes. `kernel` starts with its height and width."""
        spans = [
            Span(
                image[axis],
                kernel[axis - 1],
                strides[axis],
                dilations[axis],
                *explicit_paddings[2 * axis :][:2],
            )
            for axis in (1, 2)
        ]
        return cls(*(span.same() if padding == "SAME" else span for span in spans))

    @property
    def pixels(self) -> int:
        return self.down.length * self.across.length

    @property
    def output_shape(self) -> tuple[int, int]:
        return self.down.outputs, self.across.outputs

    def backwards(self) -> "Window":
        return Window(self.down.backwards(), self.across.backwards())

    @functools.cached_property
    def table(self) -> Array:
        """The pixel under each tap (columns) for each output (rows). Padding is one past the last pixel."""
        row, column = self.down.pixels()[:, None, :, None], self.across.pixels()[None, :, None, :]
        inside = (row >= 0) & (row < self.down.length) & (column >= 0) & (column < self.across.length)
        table = np.where(inside, row * self.across.length + column, self.pixels)
        return table.reshape(math.prod(self.output_shape), -1)


def look_up(x: Value, table: Array, fill: float = 0) -> Value:
    """The pixels of each image that `table` names, as (image, *table.shape, channel)."""
    images, channels = x.shape[0], x.shape[-1]
    x = reshape(x, (images, -1, channels))
    x = pad_axis(x, 1, 0, int(table.max() == x.shape[1]), fill)
    if channels >= min(_FEW_CHANNELS, images):
        return gather(x, indices(table), 1)
    elements = indices((table[..., None] * channels + np.arange(channels)).ravel())
    found = transpose(gather(transpose(reshape(x, (images, -1))), elements))
    return reshape(found, (images, *table.shape, channels))


def add_up(parts: Value, targets: Array, pixels: int, sources: Array | None = None) -> Value:
    """The gradient of `look_up`: each of an image's `pixels` gets the sum of the parts that target it.

    `parts` is (image, part, channel). `targets` go with `sources`, which by default count up from 0.
    """
    sources = np.arange(targets.size) if sources is None else sources
    order = np.argsort(targets, axis=None, kind="stable")
    order = order[targets.flat[order] < pixels]
    sorted_targets = targets.flat[order]
    turns = np.arange(len(order)) - np.searchsorted(sorted_targets, sorted_targets)
    table = np.full((turns.max() + 1, pixels), parts.shape[1])
    table[turns, sorted_targets] = sources.flat[order]
    return sum_over(look_up(parts, table), [1])
