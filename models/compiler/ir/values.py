"""The compiler's one data structure: an immutable value, which is the op that computes it."""

import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pocketfed.models.data.examples import Array

Shape = tuple[int, ...]


class UnsupportedError(Exception):
    """Something that built-in ops cannot express. The message completes "layer NAME ..."."""


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """`op` is a built-in op's name, "input" or "constant". Equal computations are the same object."""

    op: str
    inputs: tuple["Value", ...]
    shape: Shape
    dtype: np.dtype[Any]
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def data(self) -> Array:
        if not self.is_constant:
            raise UnsupportedError(
                "has a shape or a loop that depends on the data; use fixed sizes and a mask"
            )
        data: Array = self.options["data"]
        return data

    @functools.cached_property
    def fill(self) -> float | None:
        """The number in every element, if it is known and there is only one."""
        if not self.is_constant or self.size == 0 or (self.data != self.data.flat[0]).any():
            return None
        return float(self.data.flat[0])

    def ints(self) -> list[int]:
        return [int(number) for number in self.data.flat]

    def with_inputs(self, inputs: Sequence["Value"]) -> "Value":
        return node(self.op, inputs, self.shape, self.dtype, **self.options)


_known: weakref.WeakValueDictionary[object, Value] = weakref.WeakValueDictionary()


def placeholder(shape: Sequence[int], dtype: DTypeLike = np.float32) -> Value:
    return Value("input", (), tuple(shape), np.dtype(dtype))


def constant(values: ArrayLike, dtype: DTypeLike = None) -> Value:
    data = np.asarray(values, dtype, order="C")
    key = (data.shape, data.dtype, hashlib.sha1(data.data, usedforsecurity=False).digest())
    return _known.setdefault(key, Value("constant", (), data.shape, data.dtype, {"data": data}))


def indices(values: ArrayLike) -> Value:
    return constant(values, np.int32)


def zeros(shape: Sequence[int], dtype: DTypeLike = np.float32) -> Value:
    return constant(np.zeros(shape, dtype))


def node(
    op: str, inputs: Sequence[Value], shape: Sequence[int], dtype: DTypeLike = None, **options: Any
) -> Value:
    """`options` are fields of the op's table in the TFLite schema. `dtype` defaults to the first input's."""
    narrow = tuple(indices(each.data) if each.dtype == np.int64 else each for each in inputs)
    value = Value(op, narrow, tuple(shape), np.dtype(narrow[0].dtype if dtype is None else dtype), options)
    key = (op, tuple(map(id, narrow)), value.shape, value.dtype, tuple(sorted(options.items())))
    return _known.setdefault(key, value)


def in_order(outputs: Iterable[Value]) -> list[Value]:
    """All that `outputs` need, each value after its inputs and as late as can be."""
    done: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(list(outputs))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            done[value] = None
        elif value not in done:
            stack.append((value, True))
            stack.extend((each, False) for each in reversed(value.inputs))
    return list(done)


def rewritten(
    outputs: Sequence[Value], replace: Callable[[Value, Mapping[Value, Value]], Value | None]
) -> list[Value]:
    """Rebuild a graph. `replace` sees each old value, and the new forms of those before it."""
    new: dict[Value, Value] = {}
    for value in in_order(outputs):
        inputs = tuple(new[each] for each in value.inputs)
        new[value] = replace(value, new) or (value if inputs == value.inputs else value.with_inputs(inputs))
    return [new[value] for value in outputs]
