"""Rules for the ops that choose elements by position or by rank, and for their gradients."""

import math

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.models.compiler.ir.arithmetic import binary, cast, one_hot, reduce_sum, where
from pocketfed.models.compiler.ir.graph import Op, UnsupportedError, Value, constant, emit, int32
from pocketfed.models.compiler.ir.linear import apply_sparse
from pocketfed.models.compiler.ir.shaping import (
    concatenate,
    flatten_around,
    gather,
    replace_axis,
    reshape,
    slice_axis,
    split,
    stack,
    transpose,
)
from pocketfed.models.compiler.rules import RULES, rule

_INT32 = 2  # In the schema's TensorType.
_MAX_TOP_K = 256  # Each takes a few ops.


@rule("GatherV2")
def _gather(x: Value, indices: Value, axis: Value, *, batch_dims: int) -> Value:
    position = axis.ints()[0] % x.rank
    if not batch_dims:
        return gather(x, indices, position)
    batch_dims += indices.rank if batch_dims < 0 else 0
    batch, between = math.prod(x.shape[:batch_dims]), math.prod(x.shape[batch_dims:position])
    starts = int32(np.arange(batch * between).reshape(batch, between, 1) * x.shape[position])
    rows = reshape(x, (-1, math.prod(x.shape[position + 1 :])))
    found = gather(rows, reshape(cast(indices, np.int32), (batch, 1, -1)) + starts)
    return reshape(found, replace_axis(x.shape, position, *indices.shape[batch_dims:]))


def _flat_indices(indices: Value, shape: tuple[int, ...]) -> Value:
    """Turns coordinates, along the last axis of `indices`, into row-major positions within `shape`."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return reduce_sum(cast(indices, np.int32) * int32(strides), [-1])


@rule("GatherNd")
def _gather_nd(x: Value, indices: Value) -> Value:
    depth = indices.shape[-1]
    return gather(reshape(x, (-1, *x.shape[depth:])), _flat_indices(indices, x.shape[:depth]))


@rule("UnsortedSegmentSum")
def _segment_sum(data: Value, segments: Value, count: Value) -> Value:
    if segments.is_constant and (segments.data < 0).any():  # Those are dropped, by way of a spare row.
        length = count.ints()[0]
        kept = int32(np.where(segments.data < 0, length, segments.data))
        return slice_axis(_segment_sum(data, kept, int32(length + 1)), 0, 0, length)
    row = data.shape[segments.rank :]
    flat = (count.ints()[0], math.prod(row))
    # UNSORTED_SEGMENT_SUM has a dynamic shape, which keeps older runtimes from using XNNPACK at all.
    operands = [reshape(segments, (-1, 1)), reshape(data, (-1, flat[1])), int32(flat)]
    return reshape(emit(Op.SCATTER_ND, operands, flat, data.dtype), (flat[0], *row))


@rule("ScatterNd")
def _scatter_nd(indices: Value, updates: Value, shape: Value) -> Value:
    indexed = tuple(shape.ints()[: indices.shape[-1]])
    summed = _segment_sum(updates, _flat_indices(indices, indexed), int32(math.prod(indexed)))
    return reshape(summed, shape.ints())


@rule("ArgMax")
def _arg_max(x: Value, axis: Value) -> Value:
    position = axis.ints()[0] % x.rank
    rows = reshape(transpose(flatten_around(x, position), (0, 2, 1)), (-1, x.shape[position]))
    best = emit(Op.ARG_MAX, [rows, int32([1])], rows.shape[:1], np.int32, outputType=_INT32)
    return reshape(best, replace_axis(x.shape, position))


@rule("TopKV2")
def _top_k(x: Value, k: Value) -> tuple[Value, Value]:
    """Takes the largest element k times. A tie goes to the first, as in TensorFlow."""
    if k.ints()[0] > _MAX_TOP_K:
        raise UnsupportedError(f"sorts {k.ints()[0]:,} elements; take at most the top {_MAX_TOP_K}")
    remaining, last = binary(Op.MAXIMUM, cast(x, np.float32), float(np.finfo(np.float32).min)), int32(-1)
    chosen = []
    for _ in range(k.ints()[0]):
        chosen.append(_arg_max(remaining, last))
        remaining = where(cast(one_hot(chosen[-1], x.shape[-1]), bool), -math.inf, remaining)
    indices = stack(chosen, x.rank - 1)
    return _gather(x, indices, last, batch_dims=x.rank - 1), indices


@rule("Roll")
def _roll(x: Value, shifts: Value, axes: Value) -> Value:
    for number, axis in enumerate(each % x.rank for each in axes.ints()):
        length, shift = x.shape[axis], gather(reshape(shifts, [-1]), int32([number]))
        if not shift.is_constant:
            x = gather(x, binary(Op.FLOOR_MOD, int32(range(length)) - shift, length), axis)
        elif moved := shift.ints()[0] % length:
            x = concatenate(split(x, axis, [length - moved, moved])[::-1], axis)
    return x


def _mirrored(length: int, margins: list[int], mode: str) -> Array:
    """The element that each position of a mirror-padded axis repeats."""
    return np.pad(np.arange(length), margins, "reflect" if mode == "REFLECT" else "symmetric")


@rule("MirrorPad")
def _mirror_pad(x: Value, margins: Value, *, mode: str) -> Value:
    for axis, (before, after) in enumerate(margins.data.tolist()):
        sources = _mirrored(x.shape[axis], [before, after], mode)
        ends = (sources[:before], sources[len(sources) - after :])
        first, last = ([gather(x, int32(end), axis)] if len(end) else [] for end in ends)
        x = concatenate([*first, x, *last], axis)
    return x


@rule("MirrorPadGrad")
def _mirror_pad_grad(grad: Value, margins: Value, *, mode: str) -> Value:
    for axis, sides in enumerate(margins.data.tolist()):
        length = grad.shape[axis] - sum(sides)
        targets = _mirrored(length, sides, mode)
        grad = apply_sparse(grad, targets, np.arange(len(targets)), np.ones(len(targets)), length, axis)
    return grad


@rule("MatrixBandPart")
def _band(x: Value, below: Value, above: Value) -> Value:
    lower, upper = (math.inf if each.ints()[0] < 0 else each.ints()[0] for each in (below, above))
    row, column = np.indices(x.shape[-2:])
    return where(constant((row - column <= lower) & (column - row <= upper)), x, 0)


@rule("Bucketize")
def _bucketize(x: Value, *, boundaries: list[float]) -> Value:
    column = reshape(cast(x, np.float32), (*x.shape, 1))
    passed = binary(Op.GREATER_EQUAL, column, constant(boundaries, np.float32))
    return cast(reduce_sum(cast(passed, np.float32), [-1]), np.int32)


@rule("DenseBincount")
def _count(x: Value, size: Value, weights: Value, *, binary_output: bool) -> Value:
    if size.op is Op.MINIMUM and size.inputs[1].op is Op.MAXIMUM:
        # TensorFlow clamps the largest number in the data between two lengths, which Keras makes equal.
        longest, shortest = size.inputs[0], size.inputs[1].inputs[0]
        size = longest if longest is shortest else size
    hot = one_hot(x, size.ints()[0])
    counts = reduce_sum(
        hot * reshape(cast(weights, np.float32), (*x.shape, 1)) if weights.size else hot, [-2]
    )
    return cast(binary(Op.MINIMUM, counts, 1) if binary_output else counts, weights.dtype)


RULES["ArgMin"] = lambda x, axis: _arg_max(0 - x, axis)
