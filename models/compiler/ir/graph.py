"""The IR's data structures: the ops, the values that they compute, and graphs of those values.

Values are immutable and interned, so the same computation is always the same object and is done only once.
"""

import enum
import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pocketfed.core.arrays import Array

Shape = tuple[int, ...]
_LARGEST_PRINTED_CONSTANT = 6


class UnsupportedError(Exception):
    """The model does something that built-in ops cannot express. The message completes "layer NAME ..."."""

    path = ""  # The full name of the TensorFlow node at fault, which includes the names of its layers.


@enum.unique
class Op(enum.Enum):
    """Every op of the IR, as its code in the TFLite schema, its table of options and its oldest version."""

    # These three have no code in the schema, and are never written to a file as ops.
    INPUT = -1
    CONSTANT = -2
    LOW_RANK = -3  # See `arithmetic.low_rank`.

    ABS = 101
    ADD = 0, "AddOptions"
    ARG_MAX = 56, "ArgMaxOptions"
    ATAN2 = 156
    AVERAGE_POOL_2D = 1, "Pool2DOptions"
    BATCH_MATMUL = 126, "BatchMatMulOptions"
    BITWISE_XOR = 160
    BROADCAST_TO = 130, None, 2
    CAST = 53
    CEIL = 104
    CONCATENATION = 2, "ConcatenationOptions"
    CONV_2D = 3, "Conv2DOptions"
    COS = 108
    DEPTHWISE_CONV_2D = 4, "DepthwiseConv2DOptions"
    DEQUANTIZE = 6, None, 5
    DIV = 42, "DivOptions"
    EQUAL = 71
    EXP = 47
    FLOOR = 8
    FLOOR_DIV = 90
    FLOOR_MOD = 95
    FULLY_CONNECTED = 9, "FullyConnectedOptions"
    GATHER = 36, "GatherOptions"
    GREATER = 61
    GREATER_EQUAL = 62
    IMAG = 133
    LESS = 58
    LESS_EQUAL = 63
    LOG = 73
    LOGICAL_AND = 86
    LOGICAL_NOT = 87
    LOGICAL_OR = 84
    LOGISTIC = 14
    MAXIMUM = 55
    MAX_POOL_2D = 17, "Pool2DOptions"
    MINIMUM = 57
    MUL = 18, "MulOptions"
    NEG = 59
    NOT_EQUAL = 72
    PAD = 34
    POW = 78
    REAL = 134
    REDUCE_MAX = 82, "ReducerOptions"
    REDUCE_MIN = 89, "ReducerOptions"
    REDUCE_PROD = 81, "ReducerOptions"
    RELU = 19
    RELU6 = 21
    RESHAPE = 22
    RFFT2D = 131
    RIGHT_SHIFT = 161
    ROUND = 116
    RSQRT = 76
    SCATTER_ND = 122
    SELECT_V2 = 123
    SIN = 66
    SLICE = 65
    SOFTMAX = 25, "SoftmaxOptions"
    SQRT = 75
    SQUARED_DIFFERENCE = 99
    SUB = 41, "SubOptions"
    SUM = 74, "ReducerOptions"
    TANH = 28
    TRANSPOSE = 39

    def __init__(self, code: int, options_table: str | None = None, version: int = 1) -> None:
        self.code, self.options_table, self.version = code, options_table, version

    __hash__ = object.__hash__  # Enum's own is slow, and every pass looks up every value's op.


def _operator(op: Op, *, reflected: bool = False) -> Callable[["Value", "Value | float"], "Value"]:
    """Makes one of `Value`'s arithmetic operators, so that rules can be written as formulas."""

    def method(self: "Value", other: "Value | float") -> "Value":
        from pocketfed.models.compiler.ir.arithmetic import binary  # That module needs `Value` first.

        return binary(op, other, self) if reflected else binary(op, self, other)

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A tensor of fixed shape, together with the op and the inputs that compute it."""

    op: Op
    inputs: tuple["Value", ...]
    shape: Shape
    dtype: np.dtype[Any]
    options: Mapping[str, Any] = field(default_factory=dict)

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, reflected=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, reflected=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, reflected=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, reflected=True)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op is Op.CONSTANT

    @property
    def data(self) -> Array:
        """The elements of a constant. Refuses the model if they are known only when the graph runs."""
        if not self.is_constant:
            raise UnsupportedError(
                "has a shape or a loop that depends on the data; use fixed sizes and a mask"
            )
        data: Array = self.options["data"]
        return data

    @functools.cached_property
    def fill_value(self) -> float | None:
        """The number in every element, or None unless this is a constant whose elements are all equal."""
        if not self.is_constant or self.size == 0 or (self.data != self.data.flat[0]).any():
            return None
        return float(self.data.flat[0])

    def ints(self) -> list[int]:
        return [int(number) for number in self.data.flat]

    def with_inputs(self, inputs: Sequence["Value"]) -> "Value":
        return emit(self.op, inputs, self.shape, self.dtype, **self.options)


# Takes a value and the new forms of all that come before it. Returns its replacement, or None to keep it.
Rewrite = Callable[[Value, Mapping[Value, Value]], Value | None]


@dataclass(frozen=True)
class Graph:
    """Named inputs and outputs, which become one signature of a .tflite file. `str(graph)` lists its ops."""

    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    compute_first: Sequence[Value] = ()  # Intermediate values to compute early, so that memory is freed.

    @property
    def roots(self) -> list[Value]:
        """The values from which all others are reached."""
        return [*self.outputs.values(), *self.compute_first]

    def schedule(self) -> list[Value]:
        """All values, in the order in which the runtime computes them."""
        return toposort([*self.compute_first, *self.outputs.values()])

    def rewrite(self, rewrites: Mapping[Op, Rewrite]) -> "Graph":
        """Rebuilds the graph, offering each value to the rewrite that is declared for its op."""
        new: dict[Value, Value] = {}
        for old in toposort(self.roots):
            replacement = rewrites[old.op](old, new) if old.op in rewrites else None
            inputs = tuple([new[each] for each in old.inputs])
            new[old] = replacement or (old if inputs == old.inputs else old.with_inputs(inputs))
        outputs = {name: new[value] for name, value in self.outputs.items()}
        return Graph(self.inputs, outputs, [new[value] for value in self.compute_first])

    def __str__(self) -> str:
        names = {value: f"%{name}" for name, value in self.inputs.items()}
        lines = [f"{name}: {_type_text(value)}" for value, name in names.items()]
        for value in self.schedule():
            if value.is_constant:
                is_small = value.size <= _LARGEST_PRINTED_CONSTANT
                names[value] = str(value.data.tolist()) if is_small else f"<{_type_text(value)}>"
            elif value not in names:
                names[value] = f"%{len(lines) - len(self.inputs)}"
                arguments = [names[each] for each in value.inputs]
                arguments += [f"{key}={option}" for key, option in value.options.items()]
                lines.append(f"{names[value]}: {_type_text(value)} = {value.op.name}({', '.join(arguments)})")
        results = ", ".join(f"{name}={names[value]}" for name, value in self.outputs.items())
        return "\n".join([*lines, f"return {results}"])


def _type_text(value: Value) -> str:
    return f"{value.dtype}{list(value.shape)}"


_interned: weakref.WeakValueDictionary[object, Value] = weakref.WeakValueDictionary()


def placeholder(shape: Sequence[int], dtype: DTypeLike = np.float32) -> Value:
    return Value(Op.INPUT, (), tuple(shape), np.dtype(dtype))


def constant(values: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    data = np.asarray(values, dtype, order="C")
    key = (data.shape, data.dtype, hashlib.sha1(data.data, usedforsecurity=False).digest())
    return _interned.setdefault(key, Value(Op.CONSTANT, (), data.shape, data.dtype, {"data": data}))


def int32(values: ArrayLike) -> Value:
    """A constant of the type that ops take for shapes, axes and indices."""
    return constant(values, np.int32)


def zeros(shape: Sequence[int], dtype: DTypeLike = np.float32) -> Value:
    return constant(np.zeros(shape, dtype))


def emit(
    op: Op, inputs: Sequence[Value], shape: Sequence[int], dtype: DTypeLike | None = None, **options: Any
) -> Value:
    """Applies `op` without simplifying. `dtype` defaults to the first input's; `options` fill its table."""
    inputs = tuple(int32(each.data) if each.dtype == np.int64 else each for each in inputs)
    shape, dtype = tuple(shape), np.dtype(inputs[0].dtype if dtype is None else dtype)
    key = (op, tuple(map(id, inputs)), shape, dtype, tuple(sorted(options.items())))
    return _interned.setdefault(key, Value(op, inputs, shape, dtype, options))


def toposort(outputs: Iterable[Value]) -> list[Value]:
    """Lists the values that `outputs` need, each after its inputs and as late as possible."""
    done: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(list(outputs))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            done[value] = None
        elif value not in done:
            stack.append((value, True))
            stack += [(each, False) for each in reversed(value.inputs) if each not in done]
    return list(done)
