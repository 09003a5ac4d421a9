"""Builds element-wise ops, reductions and matrix products, folding constants and dropping no-ops."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from pocketfed.models.compiler.ir.graph import Op, Value, constant, emit, int32, zeros
from pocketfed.models.compiler.ir.shaping import MAX_RANK, broadcast, reshape, transpose

Operand = Value | float

COMPARISONS = (Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL, Op.GREATER, Op.GREATER_EQUAL)
# The schema's ActivationFunctionType: a clamp that these ops apply to their own result at no cost.
_RELU, _RELU_N1_TO_1, _RELU6 = 1, 2, 3
_OPS_WITH_ACTIVATION = (Op.ADD, Op.SUB, Op.MUL, Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED)
_CONSTANT_FOLDS = {Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul}
_LEFT_IDENTITY, _RIGHT_IDENTITY = {Op.ADD: 0, Op.MUL: 1}, {Op.ADD: 0, Op.SUB: 0, Op.MUL: 1, Op.DIV: 1}
_INVERSE_OF_SMALLEST_FLOAT = 2.0**126
_WEIGHT_UPDATE_COST = 40  # Writing one updated weight takes about as long as this many multiply-adds.


def binary(op: Op, left: Operand, right: Operand, **options: int) -> Value:
    """Applies an element-wise op to two operands, which broadcast. One of them may be a Python number."""
    dtype = next(each.dtype for each in (left, right) if isinstance(each, Value))
    a, b = (each if isinstance(each, Value) else constant(each, dtype) for each in (left, right))
    if a.is_constant and b.is_constant and op in _CONSTANT_FOLDS and not options:
        return constant(_CONSTANT_FOLDS[op](a.data, b.data))
    shape = np.broadcast_shapes(a.shape, b.shape)
    a, b = _unbroadcast(a), _unbroadcast(b)
    trivial = None if options else _trivial_result(op, a, b)
    return broadcast(trivial or emit_binary(op, a, b, **options), shape)


def emit_binary(op: Op, a: Value, b: Value, **options: int) -> Value:
    """Emits an element-wise op without simplifying it, merging axes if the runtime would find too many."""
    shape, dtype = np.broadcast_shapes(a.shape, b.shape), bool if op in COMPARISONS else None
    if len(shape) <= MAX_RANK:
        return emit(op, [a, b], shape, dtype, **options)
    a_shape, b_shape = ((1,) * (len(shape) - each.rank) + each.shape for each in (a, b))
    groups = _axis_groups(shape, lambda axis: (a_shape[axis] == 1, b_shape[axis] == 1))
    a, b = reshape(a, _merged_shape(a_shape, groups)), reshape(b, _merged_shape(b_shape, groups))
    return reshape(emit(op, [a, b], np.broadcast_shapes(a.shape, b.shape), dtype, **options), shape)


def add_n(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, values)


def unary(op: Op, x: Value) -> Value:
    if op is Op.RSQRT and x.is_constant:  # As in a frozen batch normalisation.
        return constant(1 / np.sqrt(x.data))
    return emit(op, [x], x.shape)


def atan2(y: Value, x: Value) -> Value:
    shape = np.broadcast_shapes(y.shape, x.shape)
    return emit(Op.ATAN2, [broadcast(y, shape), broadcast(x, shape)], shape)


def cast(x: Value, dtype: DTypeLike) -> Value:
    """Converts `x` to whichever of float32, int32 and bool is of the same kind as `dtype`."""
    dtype = {"f": np.float32, "b": bool}.get(np.dtype(dtype).kind, np.int32)
    if x.is_constant:
        return constant(x.data.astype(dtype))
    if x.dtype == dtype:
        return x
    if x.op is Op.SLICE and x.inputs[0].op in (Op.INPUT, Op.RESHAPE):
        # Each CAST interrupts XNNPACK, so cast the labels of all steps at once.
        return emit(Op.SLICE, [cast(x.inputs[0], dtype), *x.inputs[1:]], x.shape)
    return emit(Op.CAST, [x], x.shape, dtype)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    dtype = next((each.dtype for each in (chosen, otherwise) if isinstance(each, Value)), np.float32)
    a, b = (each if isinstance(each, Value) else constant(each, dtype) for each in (chosen, otherwise))
    shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
    if condition.fill_value is not None:
        return broadcast(a if condition.fill_value else b, shape)
    # The kernel is many times slower if it has to broadcast, unless it is from a single number.
    operands = [broadcast(each, shape) for each in (condition, a, b)]
    return emit(Op.SELECT_V2, operands, shape, cast(a, dtype).dtype)


def relu(x: Value, *, up_to_six: bool = False) -> Value:
    """ReLU or ReLU6, fused into the op that computes `x` where that op allows it."""
    if x.op in _OPS_WITH_ACTIVATION and "fusedActivationFunction" not in x.options:
        clamp = _RELU6 if up_to_six else _RELU
        return emit(x.op, x.inputs, x.shape, **x.options, fusedActivationFunction=clamp)
    return unary(Op.RELU6 if up_to_six else Op.RELU, x)


def sign(x: Value) -> Value:
    """Gives -1, 0 or 1 by scaling and clamping. XNNPACK has no comparisons, and LiteRT's own are slow."""
    return binary(Op.MUL, x, _INVERSE_OF_SMALLEST_FLOAT, fusedActivationFunction=_RELU_N1_TO_1)


def is_positive(x: Value) -> Value:
    """Gives 1.0 where `x` is above zero, and 0.0 elsewhere."""
    is_relu = x.op in (Op.RELU, Op.RELU6) or x.options.get("fusedActivationFunction") in (_RELU, _RELU6)
    return sign(x if is_relu else relu(x))


def one_hot(labels: Value, depth: int) -> Value:
    column = reshape(cast(labels, np.float32), (*labels.shape, 1))
    return relu(1 - binary(Op.SQUARED_DIFFERENCE, column, constant(np.arange(depth), np.float32)))


def reduce(op: Op, x: Value, axes: Iterable[int], *, keep_dims: bool = False) -> Value:
    """Applies a reduction such as SUM over `axes`, merging axes if the runtime would find too many."""
    chosen = {axis % x.rank for axis in axes}
    kept_shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
    shape = kept_shape if keep_dims else [size for axis, size in enumerate(x.shape) if axis not in chosen]
    if math.prod(shape) == x.size:
        return reshape(x, shape)
    if x.rank > MAX_RANK:
        groups = _axis_groups(x.shape, lambda axis: axis in chosen)
        x, kept_shape = reshape(x, _merged_shape(x.shape, groups)), _merged_shape(kept_shape, groups)
    reduced = [axis for axis in range(x.rank) if kept_shape[axis] != x.shape[axis]]
    return reshape(emit(op, [x, int32(reduced)], kept_shape, keepDims=True), shape)


reduce_sum = functools.partial(reduce, Op.SUM)


def reduce_mean(x: Value, axes: Iterable[int], *, keep_dims: bool = False) -> Value:
    summed = reduce_sum(x, axes, keep_dims=keep_dims)
    return summed / (x.size // summed.size)


def matmul(a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    """Multiplies matrices over the last two axes. The other axes broadcast.

    With weights that change, BATCH_MATMUL is the only product that XNNPACK takes. It reads its left operand
    in place and cannot transpose it, but copies its right operand into a packed form on every call.
    """
    if b.rank == 2 and a.rank > 2 and not transpose_a:
        product = matmul(reshape(a, (-1, a.shape[-1])), b, transpose_b=transpose_b)
        return reshape(product, (*a.shape[:-1], -1))
    if a.rank > 2 or b.rank > 2:
        a = transpose(a, (*range(a.rank - 2), a.rank - 1, a.rank - 2)) if transpose_a else a
        return _batched_matmul(a, b, transpose_b)
    shape = (a.shape[transpose_a], b.shape[not transpose_b])
    if 0 in (a.fill_value, b.fill_value):
        return zeros(shape)
    if transpose_a:
        return low_rank(a, transpose(b) if transpose_b else b)
    if b.op is Op.ADD and b.inputs[1].op is Op.LOW_RANK and b.inputs[0].shape == b.shape and not b.options:
        weight, update = b.inputs
        if is_faster_factored(update, rows=shape[0]):
            first, second = update.inputs[::-1] if transpose_b else update.inputs
            correction = matmul(matmul(a, first, transpose_b=True), second)
            return matmul(a, weight, transpose_b=transpose_b) + correction
    return emit(Op.BATCH_MATMUL, [a, b], shape, adjY=transpose_b)


def low_rank(left: Value, right: Value) -> Value:
    """The product `left.T @ right`, such as a dense layer's gradient, kept as factors until the last pass."""
    return emit(Op.LOW_RANK, [left, right], (left.shape[1], right.shape[1]))


def is_faster_factored(update: Value, *, rows: int) -> bool:
    """Whether multiplying so many rows by a low-rank update's factors beats adding it to the weight."""
    return rows * update.inputs[0].shape[0] * sum(update.shape) < _WEIGHT_UPDATE_COST * update.size


def expand_low_rank(left: Value, right: Value) -> Value:
    """Computes `left.T @ right`, with whichever transposes move fewer elements."""
    shape = (left.shape[1], right.shape[1])
    if left.op is not Op.TRANSPOSE and right.size + math.prod(shape) < left.size:
        return transpose(emit(Op.BATCH_MATMUL, [transpose(right), left], shape[::-1], adjY=False))
    return emit(Op.BATCH_MATMUL, [transpose(left), right], shape, adjY=False)


def _batched_matmul(a: Value, b: Value, transpose_b: bool) -> Value:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (broadcast(each, (*batch, *each.shape[-2:])) for each in (a, b))
    if len(batch) > 2:
        a, b = (reshape(each, (-1, *each.shape[-2:])) for each in (a, b))
    matrix = (a.shape[-2], b.shape[-2 if transpose_b else -1])
    product = emit(Op.BATCH_MATMUL, [a, b], (*a.shape[:-2], *matrix), adjY=transpose_b)
    return reshape(product, (*batch, *matrix))


def _axis_groups(shape: Sequence[int], kind: Callable[[int], object]) -> list[list[int]]:
    """Groups neighbouring axes of the same kind, so that they can be merged. Leaves out those of length 1."""
    axes = (axis for axis, size in enumerate(shape) if size != 1)
    return [list(group) for _, group in itertools.groupby(axes, kind)] or [[0]]


def _merged_shape(shape: Sequence[int], groups: list[list[int]]) -> list[int]:
    return [math.prod(shape[axis] for axis in group) for group in groups]


def _unbroadcast(x: Value) -> Value:
    """Undoes a broadcast, which an element-wise op can do by itself."""
    if x.fill_value is not None:
        return constant(x.data.flat[0])
    return x.inputs[0] if x.op is Op.BROADCAST_TO else x


def _trivial_result(op: Op, a: Value, b: Value) -> Value | None:
    """The result of an op that needs no computing, such as `a * 0` or `a + 0`. Otherwise None."""
    if op is Op.MUL and 0 in (a.fill_value, b.fill_value):
        return zeros((), a.dtype)
    if b.fill_value == _RIGHT_IDENTITY.get(op, math.nan):
        return a
    return b if a.fill_value == _LEFT_IDENTITY.get(op, math.nan) else None
