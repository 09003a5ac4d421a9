"""Arithmetic, comparisons, reductions and products."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pocketfed.models.compiler.ir import arithmetic
from pocketfed.models.compiler.ir.arithmetic import (
    binary,
    cast,
    divide,
    multiply,
    reduce,
    select,
    square,
    subtract,
    sum_over,
    unary,
)
from pocketfed.models.compiler.ir.products import matmul
from pocketfed.models.compiler.ir.shaping import around, reshape, resized, transpose
from pocketfed.models.compiler.ir.values import UnsupportedError, Value, constant, indices, node
from pocketfed.models.compiler.rules.lists import TensorList

_BINARY = {
    "Add": "ADD",
    "AddV2": "ADD",
    "Equal": "EQUAL",
    "FloorDiv": "FLOOR_DIV",
    "FloorMod": "FLOOR_MOD",
    "Greater": "GREATER",
    "GreaterEqual": "GREATER_EQUAL",
    "Less": "LESS",
    "LessEqual": "LESS_EQUAL",
    "LogicalAnd": "LOGICAL_AND",
    "LogicalOr": "LOGICAL_OR",
    "Maximum": "MAXIMUM",
    "Minimum": "MINIMUM",
    "Mul": "MUL",
    "NotEqual": "NOT_EQUAL",
    "RealDiv": "DIV",
    "SquaredDifference": "SQUARED_DIFFERENCE",
    "Sub": "SUB",
    "BitwiseXor": "BITWISE_XOR",
    "RightShift": "RIGHT_SHIFT",
}
_UNARY = {
    "Abs": "ABS",
    "Ceil": "CEIL",
    "Cos": "COS",
    "Exp": "EXP",
    "Floor": "FLOOR",
    "Log": "LOG",
    "LogicalNot": "LOGICAL_NOT",
    "Neg": "NEG",
    "Round": "ROUND",
    "Rsqrt": "RSQRT",
    "Sin": "SIN",
    "Sqrt": "SQRT",
}
_REDUCTIONS = {"Max": "REDUCE_MAX", "Min": "REDUCE_MIN", "Prod": "REDUCE_PROD", "Sum": "SUM"}
_INT32 = 2  # In the schema's TensorType.


def _add_all(*terms: Any) -> Any:
    return (
        functools.reduce(operator.add, terms) if isinstance(terms[0], TensorList) else arithmetic.total(terms)
    )


def _reduction(op: str, x: Value, axes: Value, *, keep_dims: bool) -> Value:
    return reduce(op, x, axes.ints(), keep=keep_dims)


def _logical_reduction(op: str, x: Value, axes: Value, *, keep_dims: bool) -> Value:
    return cast(reduce(op, cast(x, np.float32), axes.ints(), keep=keep_dims), bool)


def _arg_max(x: Value, axis: Value) -> Value:
    place = axis.ints()[0] % x.rank
    rows = reshape(transpose(around(x, place), (0, 2, 1)), (-1, x.shape[place]))
    best = node("ARG_MAX", [rows, indices([1])], rows.shape[:1], np.int32, outputType=_INT32)
    return reshape(best, resized(x.shape, place))


def _running_sum(x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    place = axis.ints()[0] % x.rank
    earlier = constant(np.tri(x.shape[place], k=-exclusive), np.float32)
    rows = transpose(around(cast(x, np.float32), place), (0, 2, 1))
    return cast(reshape(transpose(matmul(rows, earlier, flip_b=not reverse), (0, 2, 1)), x.shape), x.dtype)


def _power(x: Value, exponent: Value) -> Value:
    if exponent.fill in (1, 2, 3, 4) and exponent.size == 1:
        return functools.reduce(multiply, [x] * int(exponent.data.item()))
    return binary("POW", x, exponent)


def _einsum(*operands: Value, equation: str) -> Value:
    terms, result = equation.split("->")
    spare = "".join(chr(0x100 + axis) for axis in range(max(x.rank for x in operands)))
    spans = [
        x.rank - len(term) + 3 for x, term in zip(operands, terms.split(","), strict=True) if "..." in term
    ]
    result = result.replace("...", spare[len(spare) - max(spans, default=0) :])
    labels = [
        term.replace("...", spare[len(spare) - (x.rank - len(term) + 3) :])
        for x, term in zip(operands, terms.split(","), strict=True)
    ]
    sizes = {
        pair for x, term in zip(operands, labels, strict=True) for pair in zip(term, x.shape, strict=True)
    }
    size = dict(sizes)
    if len(size) != len(sizes) or any(len(set(term)) != len(term) for term in (*labels, result)):
        raise UnsupportedError(
            f"uses the einsum {equation}, which repeats or broadcasts an axis; use tf.matmul"
        )

    def arranged(x: Value, term: str, *groups: str) -> Value:
        """`x` with one axis for each group of labels, and summed over labels that are in none."""
        wanted = "".join(groups)
        x = sum_over(x, [axis for axis, label in enumerate(term) if label not in wanted])
        kept = [label for label in term if label in wanted]
        x = transpose(x, [kept.index(label) for label in wanted])
        return reshape(x, [math.prod(size[label] for label in group) for group in groups])

    if len(operands) == 1:
        return arranged(operands[0], labels[0], *result)
    first, second = labels
    batch = "".join(label for label in first if label in second and label in result)
    inner = "".join(label for label in first if label in second and label not in result)
    rows = "".join(label for label in first if label not in second and label in result)
    columns = "".join(label for label in second if label not in first and label in result)
    lead = [batch] if batch else []
    flip_a, flip_b = first.endswith(inner + rows), second.endswith(columns + inner)
    a = arranged(operands[0], first, *lead, *((inner, rows) if flip_a else (rows, inner)))
    b = arranged(operands[1], second, *lead, *((columns, inner) if flip_b else (inner, columns)))
    made = batch + rows + columns
    product = reshape(matmul(a, b, flip_a=flip_a, flip_b=flip_b), [size[label] for label in made])
    return arranged(product, made, *result)


RULES: dict[str, Callable[..., Any]] = {
    **{name: lambda a, b, op=op: binary(op, a, b) for name, op in _BINARY.items()},
    **{name: functools.partial(unary, op) for name, op in _UNARY.items()},
    **{name: functools.partial(_reduction, op) for name, op in _REDUCTIONS.items()},
    "AddN": _add_all,
    "All": functools.partial(_logical_reduction, "REDUCE_MIN"),
    "Any": functools.partial(_logical_reduction, "REDUCE_MAX"),
    "ArgMax": _arg_max,
    "BatchMatMulV2": lambda a, b, *, adj_x, adj_y: matmul(a, b, flip_a=adj_x, flip_b=adj_y),
    "Cast": lambda x, *, DstT: cast(x, DstT.as_numpy_dtype),
    "Cumsum": _running_sum,
    "DivNoNan": lambda a, b: select(binary("EQUAL", b, 0), 0, divide(a, b)),
    "Einsum": _einsum,
    "IsFinite": lambda x: binary("LESS", unary("ABS", x), math.inf),
    "L2Loss": lambda x: multiply(sum_over(square(reshape(x, [-1])), [0]), 0.5),
    "Log1p": lambda x: unary("LOG", arithmetic.add(x, 1)),
    "MatMul": lambda a, b, *, transpose_a, transpose_b: matmul(a, b, flip_a=transpose_a, flip_b=transpose_b),
    "Mean": lambda x, axes, *, keep_dims: arithmetic.mean_over(x, axes.ints(), keep=keep_dims),
    "MulNoNan": lambda a, b: select(binary("EQUAL", b, 0), 0, multiply(a, b)),
    "Pow": _power,
    "Reciprocal": lambda x: divide(1, x),
    "ReciprocalGrad": lambda y, grad: multiply(subtract(0, grad), square(y)),
    "RsqrtGrad": lambda y, grad: multiply(multiply(grad, -0.5), multiply(square(y), y)),
    "Sign": lambda x: cast(arithmetic.sign(cast(x, np.float32)), x.dtype),
    "SqrtGrad": lambda y, grad: divide(multiply(grad, 0.5), y),
    "Square": square,
}
