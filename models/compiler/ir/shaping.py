"""Ops that move elements about. Each costs a copy, so each first tries to cancel the one before it."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from pocketfed.models.compiler.ir.values import Shape, Value, constant, indices, node, zeros

# Every runtime's kernels take this many dimensions. Beyond it, neighbouring axes are merged.
MOST_AXES = 4


def reshape(x: Value, shape: Sequence[int]) -> Value:
    known = math.prod(size for size in shape if size != -1)
    shape = tuple(x.size // known if size == -1 else size for size in shape)
    if x.op == "RESHAPE":
        x = x.inputs[0]
    if shape == x.shape:
        return x
    if x.is_constant:
        return constant(x.data.reshape(shape))
    if x.rank > len(shape) > 1 and shape[0] == x.shape[0] and (start := _cut_from(x, 0)) is not None:
        return cut(reshape(x.inputs[0], (-1, *shape[1:])), 0, start, shape[0])  # So that neighbours rejoin.
    return node("RESHAPE", [x, indices(shape or [1])], shape)


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def around(x: Value, axis: int) -> Value:
    """`x` with three axes: all before `axis`, `axis`, and all after it."""
    return reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))


def transpose(x: Value, order: Sequence[int] = (1, 0)) -> Value:
    if x.is_constant:
        return constant(x.data.transpose(order))
    if x.op == "TRANSPOSE":
        return transpose(x.inputs[0], [x.inputs[1].ints()[axis] for axis in order])
    shape = [x.shape[axis] for axis in order]
    real = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    runs: list[list[int]] = []  # Axes that stay side by side move as one.
    for axis in (real.index(axis) for axis in order if axis in real):
        if runs and runs[-1][-1] == axis - 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    if len(runs) <= 1:
        return reshape(x, shape)
    if x.rank <= MOST_AXES:
        return node("TRANSPOSE", [x, indices(order)], shape)
    merged = reshape(x, [math.prod(x.shape[real[axis]] for axis in run) for run in sorted(runs)])
    moves = [sorted(runs).index(run) for run in runs]
    return reshape(node("TRANSPOSE", [merged, indices(moves)], [merged.shape[axis] for axis in moves]), shape)


def cut(x: Value, axis: int, start: int, length: int) -> Value:
    shape = resized(x.shape, axis, length)
    if shape == x.shape:
        return x
    if length == 0:
        return zeros(shape, x.dtype)
    if x.is_constant:
        return constant(x.data.take(range(start, start + length), axis))
    if x.op == "CONCATENATION" and x.options["axis"] == axis:
        offset = 0
        for piece in x.inputs:
            if offset <= start and start + length <= offset + piece.shape[axis]:
                return cut(piece, axis, start - offset, length)
            offset += piece.shape[axis]
    if (earlier := _cut_from(x, axis)) is not None:
        return cut(x.inputs[0], axis, earlier + start, length)
    if x.rank > MOST_AXES:
        return reshape(cut(around(x, axis), 1, start, length), shape)
    return node("SLICE", [x, indices(resized((0,) * x.rank, axis, start)), indices(shape)], shape)


def split(x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
    starts = itertools.accumulate(lengths, initial=0)
    return [cut(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def in_runs(x: Value, most: int) -> list[Value]:
    """`x` cut along its first axis into even runs of at most so many rows, but at least one."""
    rows = x.shape[0]
    size = math.ceil(rows / math.ceil(rows / max(most, 1)))
    return [cut(x, 0, start, min(size, rows - start)) for start in range(0, rows, size)]


def concatenate(values: Sequence[Value], axis: int = 0) -> Value:
    shape = resized(values[0].shape, axis, sum(value.shape[axis] for value in values))
    if all(value.is_constant for value in values):
        return constant(np.concatenate([value.data for value in values], axis))
    pieces: list[Value] = []
    for value in values:
        if pieces and (whole := _rejoined(pieces[-1], value, axis)) is not None:
            pieces[-1] = whole
        elif value.size:
            pieces.append(value)
    return pieces[0] if len(pieces) == 1 else node("CONCATENATION", pieces, shape, axis=axis)


def stack(values: Sequence[Value], axis: int = 0) -> Value:
    shape = values[0].shape
    if axis == len(shape):
        return concatenate([reshape(value, (*shape, 1)) for value in values], axis)
    return reshape(concatenate(values, axis), resized(shape, axis, len(values), shape[axis]))


def unstack(x: Value, axis: int = 0) -> list[Value]:
    count, shape = x.shape[axis], resized(x.shape, axis)
    if axis == len(shape):
        return [reshape(piece, shape) for piece in split(x, axis, [1] * count)]
    return split(reshape(x, resized(shape, axis, count * shape[axis])), axis, [shape[axis]] * count)


def pad(x: Value, margins: Sequence[Sequence[int]], fill: float = 0) -> Value:
    shape = tuple(size + before + after for size, (before, after) in zip(x.shape, margins, strict=True))
    if shape == x.shape:
        return x
    if x.is_constant:
        return constant(np.pad(x.data, np.array(margins), constant_values=fill))
    # PAD works row by row of the last axis, so joining is faster where the pieces are long.
    long_pieces = not any(any(sides) for sides in margins[2:])
    if fill == 0 and x.rank <= MOST_AXES and x.dtype != bool and not long_pieces:
        return node("PAD", [x, indices(margins)], shape)
    for axis, sides in enumerate(margins):
        before, after = (constant(np.full(resized(x.shape, axis, side), fill, x.dtype)) for side in sides)
        x = concatenate([before, x, after], axis)
    return x


def pad_axis(x: Value, axis: int, before: int, after: int, fill: float = 0) -> Value:
    """A negative margin crops."""
    x = cut(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    margins = [(max(before, 0), max(after, 0)) if each == axis else (0, 0) for each in range(x.rank)]
    return pad(x, margins, fill)


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    if x.size == math.prod(shape):
        return reshape(x, shape)
    if x.is_constant:
        return constant(np.broadcast_to(x.data, shape))
    return node("BROADCAST_TO", [x, indices(shape)], shape)


def gather(x: Value, places: Value, axis: int = 0) -> Value:
    shape = resized(x.shape, axis, *places.shape)
    if places.is_constant:
        if x.is_constant:
            return constant(x.data.take(places.data, axis))
        if (np.diff(places.data.ravel()) == 1).all():
            return reshape(cut(x, axis, places.ints()[0], places.size), shape)
    flat = reshape(places, [-1])
    return reshape(node("GATHER", [x, flat], resized(x.shape, axis, flat.size), axis=axis), shape)


def reverse(x: Value, axis: int) -> Value:
    return gather(x, indices(np.arange(x.shape[axis])[::-1]), axis)


def _cut_from(x: Value, axis: int) -> int | None:
    """Where `x` starts in its input, if it is a cut along `axis`."""
    is_cut = x.op == "SLICE" and x.shape[axis] != x.inputs[0].shape[axis]
    return x.inputs[1].ints()[axis] if is_cut else None


def _rejoined(left: Value, right: Value, axis: int) -> Value | None:
    start = _cut_from(left, axis)
    if start is None or _cut_from(right, axis) != start + left.shape[axis]:
        return None
    length = left.shape[axis] + right.shape[axis]
    return cut(left.inputs[0], axis, start, length) if left.inputs[0] is right.inputs[0] else None
