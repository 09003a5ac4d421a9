"""Builds the ops that only move elements. Each costs a copy, so each tries to cancel the one before it."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from pocketfed.models.compiler.ir.graph import Op, Shape, Value, constant, emit, int32, zeros

# Every runtime's kernels take this many dimensions. Beyond it, neighbouring axes are merged.
MAX_RANK = 4


def reshape(x: Value, shape: Sequence[int]) -> Value:
    known = math.prod(size for size in shape if size != -1)
    shape = tuple(x.size // known if size == -1 else size for size in shape)
    if x.op is Op.RESHAPE:
        x = x.inputs[0]
    if shape == x.shape:
        return x
    if x.is_constant:
        return constant(x.data.reshape(shape))
    if x.rank > len(shape) > 1 and shape[0] == x.shape[0] and (start := _slice_start(x, 0)) is not None:
        # Reshape before slicing, so that `concatenate` can rejoin neighbouring slices.
        return slice_axis(reshape(x.inputs[0], (-1, *shape[1:])), 0, start, shape[0])
    return emit(Op.RESHAPE, [x, int32(shape or [1])], shape)


def replace_axis(shape: Shape, axis: int, *sizes: int) -> Shape:
    """Returns `shape` with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def flatten_around(x: Value, axis: int) -> Value:
    """Reshapes `x` to three axes: all those before `axis`, `axis` itself, and all those after it."""
    return reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))


def transpose(x: Value, order: Sequence[int] = (1, 0)) -> Value:
    if x.is_constant:
        return constant(x.data.transpose(order))
    if x.op is Op.TRANSPOSE:
        return transpose(x.inputs[0], [x.inputs[1].ints()[axis] for axis in order])
    shape = [x.shape[axis] for axis in order]
    long_axes = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    groups: list[list[int]] = []  # Axes that stay side by side move as one.
    for axis in (long_axes.index(axis) for axis in order if axis in long_axes):
        if groups and groups[-1][-1] == axis - 1:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    if len(groups) <= 1:
        return reshape(x, shape)
    if x.rank <= MAX_RANK:
        return emit(Op.TRANSPOSE, [x, int32(order)], shape)
    merged = reshape(x, [math.prod(x.shape[long_axes[axis]] for axis in group) for group in sorted(groups)])
    order = [sorted(groups).index(group) for group in groups]
    return reshape(emit(Op.TRANSPOSE, [merged, int32(order)], [merged.shape[axis] for axis in order]), shape)


def slice_axis(x: Value, axis: int, start: int, length: int) -> Value:
    """Takes `length` elements from `start` along one axis."""
    shape = replace_axis(x.shape, axis, length)
    if shape == x.shape:
        return x
    if length == 0:
        return zeros(shape, x.dtype)
    if x.is_constant:
        return constant(x.data.take(range(start, start + length), axis))
    if x.op is Op.CONCATENATION and x.options["axis"] == axis:
        offset = 0
        for piece in x.inputs:
            if offset <= start and start + length <= offset + piece.shape[axis]:
                return slice_axis(piece, axis, start - offset, length)
            offset += piece.shape[axis]
    if (earlier := _slice_start(x, axis)) is not None:
        return slice_axis(x.inputs[0], axis, earlier + start, length)
    if x.rank > MAX_RANK:
        return reshape(slice_axis(flatten_around(x, axis), 1, start, length), shape)
    return emit(Op.SLICE, [x, int32(replace_axis((0,) * x.rank, axis, start)), int32(shape)], shape)


def split(x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
    starts = itertools.accumulate(lengths, initial=0)
    return [slice_axis(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def chunks(x: Value, max_rows: int) -> list[Value]:
    """Splits the first axis of `x` into chunks of even size, with at least one row and up to `max_rows`."""
    rows = x.shape[0]
    size = math.ceil(rows / math.ceil(rows / max(max_rows, 1)))
    return [slice_axis(x, 0, start, min(size, rows - start)) for start in range(0, rows, size)]


def concatenate(values: Sequence[Value], axis: int = 0) -> Value:
    shape = replace_axis(values[0].shape, axis, sum(value.shape[axis] for value in values))
    if all(value.is_constant for value in values):
        return constant(np.concatenate([value.data for value in values], axis))
    pieces: list[Value] = []
    for value in values:
        if pieces and (whole := _rejoin(pieces[-1], value, axis)) is not None:
            pieces[-1] = whole
        elif value.size:
            pieces.append(value)
    return pieces[0] if len(pieces) == 1 else emit(Op.CONCATENATION, pieces, shape, axis=axis)


def stack(values: Sequence[Value], axis: int = 0) -> Value:
    shape = values[0].shape
    if axis == len(shape):
        return concatenate([reshape(value, (*shape, 1)) for value in values], axis)
    return reshape(concatenate(values, axis), replace_axis(shape, axis, len(values), shape[axis]))


def unstack(x: Value, axis: int = 0) -> list[Value]:
    count, shape = x.shape[axis], replace_axis(x.shape, axis)
    if axis == len(shape):
        return [reshape(piece, shape) for piece in split(x, axis, [1] * count)]
    return split(reshape(x, replace_axis(shape, axis, count * shape[axis])), axis, [shape[axis]] * count)


def pad(x: Value, margins: Sequence[Sequence[int]], fill_value: float = 0) -> Value:
    """Pads each axis of `x` by its pair of `margins`, before and after."""
    shape = tuple(size + before + after for size, (before, after) in zip(x.shape, margins, strict=True))
    if shape == x.shape:
        return x
    if x.is_constant:
        return constant(np.pad(x.data, np.array(margins), constant_values=fill_value))
    # PAD works row by row of the last axis, so concatenating is faster where the pieces are long.
    long_pieces = not any(any(sides) for sides in margins[2:])
    if fill_value == 0 and x.rank <= MAX_RANK and x.dtype != bool and not long_pieces:
        return emit(Op.PAD, [x, int32(margins)], shape)
    for axis, sides in enumerate(margins):
        shapes = (replace_axis(x.shape, axis, side) for side in sides)
        before, after = (constant(np.full(each, fill_value, x.dtype)) for each in shapes)
        x = concatenate([before, x, after], axis)
    return x


def pad_axis(x: Value, axis: int, before: int, after: int, fill_value: float = 0) -> Value:
    """Pads one axis of `x`. A negative margin crops it instead."""
    x = slice_axis(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    margins = [(max(before, 0), max(after, 0)) if each == axis else (0, 0) for each in range(x.rank)]
    return pad(x, margins, fill_value)


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    if x.size == math.prod(shape):
        return reshape(x, shape)
    if x.is_constant:
        return constant(np.broadcast_to(x.data, shape))
    return emit(Op.BROADCAST_TO, [x, int32(shape)], shape)


def gather(x: Value, indices: Value, axis: int = 0) -> Value:
    shape = replace_axis(x.shape, axis, *indices.shape)
    if indices.is_constant:
        if x.is_constant:
            return constant(x.data.take(indices.data, axis))
        if (np.diff(indices.data.ravel()) == 1).all():
            return reshape(slice_axis(x, axis, indices.ints()[0], indices.size), shape)
    flat = reshape(indices, [-1])
    return reshape(emit(Op.GATHER, [x, flat], replace_axis(x.shape, axis, flat.size), axis=axis), shape)


def reverse(x: Value, axis: int) -> Value:
    return gather(x, int32(np.arange(x.shape[axis])[::-1]), axis)


def _slice_start(x: Value, axis: int) -> int | None:
    """Where `x` starts in its input, if it is a slice along `axis`. Otherwise None."""
    is_slice = x.op is Op.SLICE and x.shape[axis] != x.inputs[0].shape[axis]
    return x.inputs[1].ints()[axis] if is_slice else None


def _rejoin(left: Value, right: Value, axis: int) -> Value | None:
    """The one slice that covers `left` and `right`, if they are adjacent in one tensor. Otherwise None."""
    start = _slice_start(left, axis)
    if start is None or _slice_start(right, axis) != start + left.shape[axis]:
        return None
    length = left.shape[axis] + right.shape[axis]
    return slice_axis(left.inputs[0], axis, start, length) if left.inputs[0] is right.inputs[0] else None
