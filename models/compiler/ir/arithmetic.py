"""Element-wise ops and reductions."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from pocketfed.models.compiler.ir.shaping import MOST_AXES, broadcast, reshape
from pocketfed.models.compiler.ir.values import Value, constant, indices, node, zeros
from pocketfed.models.data.examples import Array

Operand = Value | float

# The schema's ActivationFunctionType: a clamp that an op applies to its own result for free.
_RELU, _WITHIN_ONE, _RELU6 = 1, 2, 3
_CLAMPING_OPS = ("ADD", "SUB", "MUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_FOLDS: dict[str, Callable[[Array, Array], Array]] = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply}
_LIFTS_TO_ONE = 2.0**126  # Times the smallest normal float32, this is 1.


def binary(op: str, left: Operand, right: Operand, **options: int) -> Value:
    dtype = next(each.dtype for each in (left, right) if isinstance(each, Value))
    a, b = (each if isinstance(each, Value) else constant(each, dtype) for each in (left, right))
    if a.is_constant and b.is_constant and op in _FOLDS and not options:
        return constant(_FOLDS[op](a.data, b.data))
    shape = np.broadcast_shapes(a.shape, b.shape)
    a, b = _unbroadcast(a), _unbroadcast(b)
    result = None if options else _without_op(op, a, b)
    if result is None:
        result = elementwise(op, [a, b], bool if op in _COMPARISONS else None, **options)
    return broadcast(result, shape)


def elementwise(op: str, operands: Sequence[Value], dtype: DTypeLike = None, **options: float) -> Value:
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    if len(shape) <= MOST_AXES or len(operands) == 1:
        return node(op, operands, shape, dtype, **options)
    shapes = [(1,) * (len(shape) - each.rank) + each.shape for each in operands]
    runs = _runs(shape, lambda axis: [each[axis] == 1 for each in shapes])
    merged = [
        reshape(operand, [math.prod(own[axis] for axis in run) for run in runs])
        for operand, own in zip(operands, shapes, strict=True)
    ]
    return reshape(node(op, merged, np.broadcast_shapes(*(m.shape for m in merged)), dtype, **options), shape)


add = functools.partial(binary, "ADD")
subtract = functools.partial(binary, "SUB")
multiply = functools.partial(binary, "MUL")
divide = functools.partial(binary, "DIV")
maximum = functools.partial(binary, "MAXIMUM")
minimum = functools.partial(binary, "MINIMUM")


def total(values: Iterable[Value]) -> Value:
    return functools.reduce(add, values)


def unary(op: str, x: Value) -> Value:
    if op == "RSQRT" and x.is_constant:  # As in a frozen batch normalisation.
        return constant(1 / np.sqrt(x.data))
    return node(op, [x], x.shape)


def square(x: Value) -> Value:
    return multiply(x, x)


def cast(x: Value, dtype: DTypeLike) -> Value:
    dtype = {"f": np.float32, "b": bool}.get(np.dtype(dtype).kind, np.int32)
    if x.is_constant:
        return constant(x.data.astype(dtype))
    if x.dtype == dtype:
        return x
    if x.op == "SLICE" and x.inputs[0].op in ("input", "RESHAPE"):
        # Each CAST interrupts XNNPACK, so cast the labels of all steps in one go.
        return node("SLICE", [cast(x.inputs[0], dtype), *x.inputs[1:]], x.shape)
    return node("CAST", [x], x.shape, dtype)


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    dtype = next((each.dtype for each in (chosen, otherwise) if isinstance(each, Value)), np.float32)
    a, b = (each if isinstance(each, Value) else constant(each, dtype) for each in (chosen, otherwise))
    shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
    if condition.fill is not None:
        return broadcast(a if condition.fill else b, shape)
    # The kernel is many times slower if it has to broadcast, unless it is from a single number.
    operands = [broadcast(each, shape) for each in (condition, a, b)]
    return node("SELECT_V2", operands, shape, cast(a, dtype).dtype)


def relu(x: Value, *, up_to_six: bool = False) -> Value:
    if x.op in _CLAMPING_OPS and "fusedActivationFunction" not in x.options:
        clamp = _RELU6 if up_to_six else _RELU
        return node(x.op, x.inputs, x.shape, **x.options, fusedActivationFunction=clamp)
    return unary("RELU6" if up_to_six else "RELU", x)


def is_rectified(x: Value) -> bool:
    return x.op in ("RELU", "RELU6") or x.options.get("fusedActivationFunction") in (_RELU, _RELU6)


def sign(x: Value) -> Value:
    """By arithmetic, because XNNPACK has no comparisons and the runtime's own are not vectorised."""
    return binary("MUL", x, _LIFTS_TO_ONE, fusedActivationFunction=_WITHIN_ONE)


def is_positive(x: Value) -> Value:
    """1 or 0, as floats."""
    return sign(x if is_rectified(x) else relu(x))


def one_hot(labels: Value, depth: int) -> Value:
    column = reshape(cast(labels, np.float32), (*labels.shape, 1))
    return relu(subtract(1, binary("SQUARED_DIFFERENCE", column, constant(np.arange(depth), np.float32))))


def reduce(op: str, x: Value, axes: Iterable[int], *, keep: bool = False) -> Value:
    chosen = {axis % x.rank for axis in axes}
    kept_shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
    shape = kept_shape if keep else [size for axis, size in enumerate(x.shape) if axis not in chosen]
    if math.prod(shape) == x.size:
        return reshape(x, shape)
    if x.rank > MOST_AXES:
        runs = _runs(x.shape, lambda axis: axis in chosen)
        x = reshape(x, [math.prod(x.shape[axis] for axis in run) for run in runs])
        kept_shape = [math.prod(kept_shape[axis] for axis in run) for run in runs]
    reduced = [axis for axis in range(x.rank) if kept_shape[axis] != x.shape[axis]]
    return reshape(node(op, [x, indices(reduced)], kept_shape, keepDims=True), shape)


def sum_over(x: Value, axes: Iterable[int], *, keep: bool = False) -> Value:
    return reduce("SUM", x, axes, keep=keep)


def mean_over(x: Value, axes: Iterable[int], *, keep: bool = False) -> Value:
    summed = sum_over(x, axes, keep=keep)
    return divide(summed, x.size // summed.size)


def _runs(shape: Sequence[int], kind: Callable[[int], object]) -> list[list[int]]:
    """Neighbouring axes of one kind, leaving out those of length 1."""
    axes = (axis for axis, size in enumerate(shape) if size != 1)
    return [list(run) for _, run in itertools.groupby(axes, kind)] or [[0]]


def _unbroadcast(x: Value) -> Value:
    if x.fill is not None:
        return constant(x.data.flat[0])
    return x.inputs[0] if x.op == "BROADCAST_TO" else x


def _without_op(op: str, a: Value, b: Value) -> Value | None:
    if op == "MUL" and 0 in (a.fill, b.fill):
        return zeros((), a.dtype)
    if b.fill == {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1}.get(op, math.nan):
        return a
    return b if a.fill == {"ADD": 0, "MUL": 1}.get(op, math.nan) else None
