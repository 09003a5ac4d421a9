"""Rules for the ops that reshape, slice and index tensors, and for the lists in which loops keep them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pocketfed.models.compiler.ir import shaping
from pocketfed.models.compiler.ir.arithmetic import cast, one_hot, where
from pocketfed.models.compiler.ir.graph import Value, constant, int32, zeros
from pocketfed.models.compiler.ir.shaping import broadcast, gather, reshape, slice_axis
from pocketfed.models.compiler.rules import RULES, rule

_SLICE_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


@rule("Squeeze")
def _squeeze(x: Value, *, squeeze_dims: Sequence[int]) -> Value:
    dropped = {axis % x.rank for axis in squeeze_dims} or range(x.rank)
    return reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in dropped])


@rule("ExpandDims")
def _expand_dims(x: Value, axis: Value) -> Value:
    position = axis.ints()[0] % (x.rank + 1)
    return reshape(x, (*x.shape[:position], 1, *x.shape[position:]))


@rule("Slice")
def _slice(x: Value, begin: Value, size: Value) -> Value:
    for axis, (start, length) in enumerate(zip(begin.ints(), size.ints(), strict=True)):
        x = slice_axis(x, axis, start, x.shape[axis] - start if length == -1 else length)
    return x


@rule("SplitV")
def _split_by_lengths(x: Value, lengths: Value, axis: Value) -> list[Value]:
    position = axis.ints()[0] % x.rank
    rest = x.shape[position] - sum(lengths.ints()) - 1
    return shaping.split(x, position, [rest if length == -1 else length for length in lengths.ints()])


@rule("Split")
def _split_evenly(axis: Value, x: Value, *, num_split: int) -> list[Value]:
    return _split_by_lengths(x, int32([x.shape[axis.ints()[0]] // num_split] * num_split), axis)


def _strided_ranges(
    shape: Sequence[int], bounds: Sequence[Value], masks: dict[str, int]
) -> tuple[list[range], tuple[int, ...]]:
    """Returns the indices that a strided slice takes along each axis, and the shape of its result."""
    key: list[Any] = []
    for position, (begin, end, stride) in enumerate(zip(*(each.ints() for each in bounds), strict=True)):
        has = {name for name in _SLICE_MASKS if masks[f"{name}_mask"] >> position & 1}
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


@rule("StridedSlice")
def _strided_slice(x: Value, *bounds: Value, **masks: int) -> Value:
    ranges, shape = _strided_ranges(x.shape, bounds, masks)
    for axis, taken in enumerate(ranges):
        x = gather(x, int32(taken), axis) if taken else slice_axis(x, axis, 0, 0)
    return reshape(x, shape)


@rule("StridedSliceGrad")
def _strided_slice_grad(shape: Value, *operands: Value, **masks: int) -> Value:
    ranges, _ = _strided_ranges(shape.ints(), operands[:3], masks)
    grad = reshape(operands[3], [len(taken) for taken in ranges])
    for axis, (taken, size) in enumerate(zip(ranges, shape.ints(), strict=True)):
        if taken.step == 1:
            grad = shaping.pad_axis(grad, axis, taken.start, size - taken.start - len(taken))
        else:
            sources = [taken.index(position) if position in taken else len(taken) for position in range(size)]
            grad = gather(shaping.pad_axis(grad, axis, 0, 1), int32(sources), axis)
    return grad


@rule("Tile")
def _tile(x: Value, multiples: Value) -> Value:
    pairs = list(zip(multiples.ints(), x.shape, strict=True))
    if all(1 in pair for pair in pairs):
        return broadcast(x, [math.prod(pair) for pair in pairs])
    for axis, (copies, _) in enumerate(pairs):
        x = shaping.concatenate([x] * copies, axis)
    return x


@rule("ReverseV2")
def _reverse(x: Value, axes: Value) -> Value:
    for axis in axes.ints():
        x = shaping.reverse(x, axis % x.rank)
    return x


@rule("OneHot")
def _one_hot(labels: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    high, low = cast(on, np.float32), cast(off, np.float32)
    hot = cast(one_hot(labels, depth.ints()[0]) * (high - low) + low, on.dtype)
    order = list(range(labels.rank))
    order.insert(axis % hot.rank, labels.rank)
    return shaping.transpose(hot, order)


@rule("Select")
def _select_rows(condition: Value, chosen: Value, otherwise: Value) -> Value:
    one_per_row = reshape(condition, condition.shape + (1,) * (chosen.rank - condition.rank))
    return where(one_per_row, chosen, otherwise)


@dataclass(frozen=True)
class TensorList:
    """A loop's list of tensors, which unrolling removes. An item that was never set is None, for zeros."""

    items: tuple[Any, ...]

    def __add__(self, other: "TensorList") -> "TensorList":
        pairs = zip(self.items, other.items, strict=True)
        return TensorList(tuple(a + b if a and b else a or b for a, b in pairs))

    def zeros_like(self) -> "TensorList":
        return TensorList((None,) * len(self.items))

    def element_shape(self, hint: Value | None = None) -> list[int]:
        """The shape of any item that is set, or else the shape in `hint`, or else [-1] for unknown."""
        known = next((item.shape for item in self.items if item), None)
        return list(known) if known is not None else hint.ints() if hint else [-1]


@rule("TensorListGetItem")
def _get_item(source: TensorList, index: Value, shape: Value, *, element_dtype: Any) -> Any:
    return source.items[index.ints()[0]] or zeros(source.element_shape(shape), element_dtype.as_numpy_dtype)


@rule("TensorListSetItem")
def _set_item(target: TensorList, index: Value, item: Value) -> TensorList:
    position = index.ints()[0]
    items = target.items + (None,) * (position - len(target.items))
    return TensorList((*items[:position], item, *items[position + 1 :]))


@rule("TensorListStack")
def _stack_items(source: TensorList, shape: Value, *, element_dtype: Any) -> Value:
    indices = map(int32, range(len(source.items)))
    return shaping.stack([_get_item(source, index, shape, element_dtype=element_dtype) for index in indices])


RULES |= {
    **dict.fromkeys(("Identity", "StopGradient", "PreventGradient", "Snapshot", "EnsureShape"), lambda x: x),
    "BroadcastTo": lambda x, shape: broadcast(x, shape.ints()),
    "ConcatV2": lambda *xs: shaping.concatenate(xs[:-1], xs[-1].ints()[0] % xs[0].rank),
    "Fill": lambda shape, x: broadcast(x, shape.ints()),
    "IdentityN": lambda *xs: xs,
    "OnesLike": lambda x: constant(np.ones(x.shape, x.dtype)),
    "Pack": lambda *xs, axis: shaping.stack(xs, axis % (xs[0].rank + 1)),
    "Pad": lambda x, margins: shaping.pad(x, margins.data.tolist()),
    "PadV2": lambda x, margins, fill: shaping.pad(x, margins.data.tolist(), fill.data.item()),
    "Rank": lambda x: int32(x.rank),
    "Reshape": lambda x, shape: reshape(x, shape.ints()),
    "SelectV2": where,
    "Shape": lambda x, *, out_type: constant(x.shape, out_type.as_numpy_dtype),
    "ShapeN": lambda *xs, out_type: [constant(x.shape, out_type.as_numpy_dtype) for x in xs],
    "Size": lambda x, *, out_type: constant(x.size, out_type.as_numpy_dtype),
    "Transpose": lambda x, order: shaping.transpose(x, [axis % x.rank for axis in order.ints()]),
    "Unpack": lambda x, *, axis: shaping.unstack(x, axis % x.rank),
    "ZerosLike": lambda x: x.zeros_like() if isinstance(x, TensorList) else zeros(x.shape, x.dtype),
    "EmptyTensorList": lambda shape, limit: TensorList(()),
    # A branch hands its intermediate values to its gradient in these.
    "OptionalFromValue": lambda *values: TensorList(values),
    "OptionalGetValue": lambda optional: optional.items,
    "OptionalNone": lambda: TensorList(()),
    "TensorListElementShape": lambda source: int32(source.element_shape()),
    "TensorListFromTensor": lambda x, shape: TensorList(tuple(shaping.unstack(x))),
    "TensorListLength": lambda source: int32(len(source.items)),
    "TensorListPopBack": lambda source, shape: (TensorList(source.items[:-1]), source.items[-1]),
    "TensorListPushBack": lambda target, item: TensorList((*target.items, item)),
    "TensorListReserve": lambda shape, length: TensorList((None,) * length.ints()[0]),
}
