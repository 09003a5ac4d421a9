"""Ops that reshape, slice and index."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pocketfed.models.compiler.ir import shaping
from pocketfed.models.compiler.ir.arithmetic import add, cast, multiply, one_hot, select, subtract, sum_over
from pocketfed.models.compiler.ir.shaping import broadcast, cut, gather, reshape, resized
from pocketfed.models.compiler.ir.values import UnsupportedError, Value, constant, indices, node, zeros
from pocketfed.models.compiler.rules.lists import TensorList


def _squeeze(x: Value, *, squeeze_dims: Sequence[int]) -> Value:
    dropped = {axis % x.rank for axis in squeeze_dims} or range(x.rank)
    return reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in dropped])


def _expand_dims(x: Value, axis: Value) -> Value:
    place = axis.ints()[0] % (x.rank + 1)
    return reshape(x, (*x.shape[:place], 1, *x.shape[place:]))


def _slice(x: Value, begin: Value, size: Value) -> Value:
    for axis, (start, length) in enumerate(zip(begin.ints(), size.ints(), strict=True)):
        x = cut(x, axis, start, x.shape[axis] - start if length == -1 else length)
    return x


def _split_by_lengths(x: Value, lengths: Value, axis: Value) -> list[Value]:
    place = axis.ints()[0] % x.rank
    rest = x.shape[place] - sum(lengths.ints()) - 1
    return shaping.split(x, place, [rest if length == -1 else length for length in lengths.ints()])


def _split_evenly(axis: Value, x: Value, *, num_split: int) -> list[Value]:
    return _split_by_lengths(x, indices([x.shape[axis.ints()[0]] // num_split] * num_split), axis)


def _selection(
    shape: Sequence[int], bounds: Sequence[Value], masks: dict[str, int]
) -> tuple[list[range], tuple[int, ...]]:
    """What a strided slice takes along each axis, and the shape of its result."""
    key: list[Any] = []
    for place, (begin, end, stride) in enumerate(zip(*(each.ints() for each in bounds), strict=True)):
        has = {
            name.removesuffix("_mask")
            for name in masks
            if name.endswith("_mask") and masks[name] >> place & 1
        }
        if has & {"ellipsis", "new_axis"}:
            key.append(... if "ellipsis" in has else None)
        elif "shrink_axis" in has:
            key.append(begin)
        else:
            key.append(slice(None if "begin" in has else begin, None if "end" in has else end, stride))
    parts = [part for part in key if part is not None] + ([] if ... in key else [...])
    gap = parts.index(...)
    parts[gap : gap + 1] = [slice(None)] * (len(shape) - len(parts) + 1)
    taken = [range(size)[part] for size, part in zip(shape, parts, strict=True)]
    ranges = [each if isinstance(each, range) else range(each, each + 1) for each in taken]
    return ranges, np.broadcast_to(0, shape)[tuple(key)].shape


def _strided_slice(x: Value, *bounds: Value, **masks: int) -> Value:
    ranges, shape = _selection(x.shape, bounds, masks)
    for axis, taken in enumerate(ranges):
        x = gather(x, indices(taken), axis) if taken else cut(x, axis, 0, 0)
    return reshape(x, shape)


def _strided_slice_grad(shape: Value, *operands: Value, **masks: int) -> Value:
    ranges, _ = _selection(shape.ints(), operands[:3], masks)
    grad = reshape(operands[3], [len(taken) for taken in ranges])
    for axis, (taken, size) in enumerate(zip(ranges, shape.ints(), strict=True)):
        if taken.step == 1:
            grad = shaping.pad_axis(grad, axis, taken.start, size - taken.start - len(taken))
        else:
            sources = [taken.index(place) if place in taken else len(taken) for place in range(size)]
            grad = gather(shaping.pad_axis(grad, axis, 0, 1), indices(sources), axis)
    return grad


def _tile(x: Value, multiples: Value) -> Value:
    pairs = list(zip(multiples.ints(), x.shape, strict=True))
    if all(1 in pair for pair in pairs):
        return broadcast(x, [math.prod(pair) for pair in pairs])
    for axis, (copies, _) in enumerate(pairs):
        x = shaping.concatenate([x] * copies, axis)
    return x


def _reverse(x: Value, axes: Value) -> Value:
    for axis in axes.ints():
        x = shaping.reverse(x, axis % x.rank)
    return x


def _gather(x: Value, places: Value, axis: Value, *, batch_dims: int) -> Value:
    if batch_dims:
        raise UnsupportedError("gathers with batch_dims; multiply by tf.one_hot and sum instead")
    return gather(x, places, axis.ints()[0] % x.rank)


def _segment_sum(data: Value, segments: Value, count: Value) -> Value:
    row = data.shape[segments.rank :]
    flat = (count.ints()[0], math.prod(row))
    # UNSORTED_SEGMENT_SUM has a dynamic shape, which keeps older runtimes from using XNNPACK at all.
    operands = [reshape(segments, (-1, 1)), reshape(data, (-1, flat[1])), indices(flat)]
    return reshape(node("SCATTER_ND", operands, flat, data.dtype), (flat[0], *row))


def _one_hot(labels: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    high, low = cast(on, np.float32), cast(off, np.float32)
    hot = cast(add(multiply(one_hot(labels, depth.ints()[0]), subtract(high, low)), low), on.dtype)
    order = list(range(labels.rank))
    order.insert(axis % hot.rank, labels.rank)
    return shaping.transpose(hot, order)


def _select_rows(condition: Value, chosen: Value, otherwise: Value) -> Value:
    return select(
        reshape(condition, condition.shape + (1,) * (chosen.rank - condition.rank)), chosen, otherwise
    )


def _resize_nearest(x: Value, size: Value, *, align_corners: bool) -> Value:
    for axis, length in enumerate(size.ints(), start=1):
        if align_corners or length % x.shape[axis]:
            raise UnsupportedError("resizes by a fraction; use UpSampling2D, or resize the data beforehand")
        x = gather(x, indices(np.arange(length) * x.shape[axis] // length), axis)
    return x


def _resize_nearest_grad(grad: Value, size: Value) -> Value:
    for axis, length in enumerate(size.ints(), start=1):
        grad = sum_over(reshape(grad, resized(grad.shape, axis, length, -1)), [axis + 1])
    return grad


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Identity", "StopGradient", "PreventGradient", "Snapshot", "EnsureShape"), lambda x: x),
    "BroadcastTo": lambda x, shape: broadcast(x, shape.ints()),
    "ConcatV2": lambda *xs: shaping.concatenate(xs[:-1], xs[-1].ints()[0] % xs[0].rank),
    "ExpandDims": _expand_dims,
    "Fill": lambda shape, x: broadcast(x, shape.ints()),
    "GatherV2": _gather,
    "IdentityN": lambda *xs: xs,
    "OneHot": _one_hot,
    "OnesLike": lambda x: constant(np.ones(x.shape, x.dtype)),
    "Pack": lambda *xs, axis: shaping.stack(xs, axis % (xs[0].rank + 1)),
    "Pad": lambda x, margins: shaping.pad(x, margins.data.tolist()),
    "PadV2": lambda x, margins, fill: shaping.pad(x, margins.data.tolist(), fill.data.item()),
    "Rank": lambda x: indices(x.rank),
    "Reshape": lambda x, shape: reshape(x, shape.ints()),
    "ResizeNearestNeighbor": _resize_nearest,
    "ResizeNearestNeighborGrad": _resize_nearest_grad,
    "ReverseV2": _reverse,
    "Select": _select_rows,
    "SelectV2": select,
    "Shape": lambda x, *, out_type: constant(x.shape, out_type.as_numpy_dtype),
    "ShapeN": lambda *xs, out_type: [constant(x.shape, out_type.as_numpy_dtype) for x in xs],
    "Size": lambda x, *, out_type: constant(x.size, out_type.as_numpy_dtype),
    "Slice": _slice,
    "Split": _split_evenly,
    "SplitV": _split_by_lengths,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_grad,
    "Tile": _tile,
    "Transpose": lambda x, order: shaping.transpose(x, [axis % x.rank for axis in order.ints()]),
    "Unpack": lambda x, *, axis: shaping.unstack(x, axis % x.rank),
    "UnsortedSegmentSum": _segment_sum,
    "ZerosLike": lambda x: x.blank() if isinstance(x, TensorList) else zeros(x.shape, x.dtype),
}
