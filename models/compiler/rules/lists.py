"""Tensor lists, in which loops keep their steps. Loops are unrolled, so no list reaches the file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pocketfed.models.compiler.ir.arithmetic import add
from pocketfed.models.compiler.ir.shaping import stack, unstack
from pocketfed.models.compiler.ir.values import Value, indices, zeros


@dataclass(frozen=True)
class TensorList:
    """An item that was never set is None, and reads as zeros."""

    items: tuple[Any, ...]

    def __add__(self, other: "TensorList") -> "TensorList":
        pairs = zip(self.items, other.items, strict=True)
        return TensorList(tuple(add(a, b) if a and b else a or b for a, b in pairs))

    def blank(self) -> "TensorList":
        return TensorList((None,) * len(self.items))

    def element_shape(self, hint: Value | None = None) -> list[int]:
        known = next((item.shape for item in self.items if item), None)
        return list(known) if known is not None else hint.ints() if hint else [-1]


def _get(source: TensorList, index: Value, shape: Value, *, element_dtype: Any) -> Any:
    return source.items[index.ints()[0]] or zeros(source.element_shape(shape), element_dtype.as_numpy_dtype)


def _set(target: TensorList, index: Value, item: Value) -> TensorList:
    place = index.ints()[0]
    items = target.items + (None,) * (place - len(target.items))
    return TensorList((*items[:place], item, *items[place + 1 :]))


def _stack(source: TensorList, shape: Value, *, element_dtype: Any) -> Value:
    places = range(len(source.items))
    return stack([_get(source, indices(place), shape, element_dtype=element_dtype) for place in places])


RULES: dict[str, Callable[..., Any]] = {
    "EmptyTensorList": lambda shape, limit: TensorList(()),
    # A branch hands its intermediate values to its gradient in these.
    "OptionalFromValue": lambda *values: TensorList(values),
    "OptionalGetValue": lambda optional: optional.items,
    "OptionalNone": lambda: TensorList(()),
    "TensorListElementShape": lambda source: indices(source.element_shape()),
    "TensorListFromTensor": lambda x, shape: TensorList(tuple(unstack(x))),
    "TensorListGetItem": _get,
    "TensorListLength": lambda source: indices(len(source.items)),
    "TensorListPopBack": lambda source, shape: (TensorList(source.items[:-1]), source.items[-1]),
    "TensorListPushBack": lambda target, item: TensorList((*target.items, item)),
    "TensorListReserve": lambda shape, length: TensorList((None,) * length.ints()[0]),
    "TensorListSetItem": _set,
    "TensorListStack": _stack,
}
