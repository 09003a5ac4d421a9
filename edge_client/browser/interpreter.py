"""LiteRT.js behind the part of LiteRT's Python `Interpreter` that the runtime uses.

The two WebAssembly modules share no memory. So a signature's inputs lie in one block of bytes here, and its
outputs in another, which page/litert.js copies on each run.
"""

import functools
import json
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array

_Details = dict[str, Any]


class BrowserInterpreter:
    """`litert` is the object from page/litert.js. It has one thread, so LiteRT's options do not apply."""

    def __init__(self, litert: Any, *, model_content: bytes, **_: object) -> None:
        model = litert.compile(model_content)
        _check(model.fault)
        weakref.finalize(self, model.release)
        self._signatures = {
            name: _Signature(functools.partial(model.run, name), **tensors)
            for name, tensors in json.loads(model.signatures).items()
        }
        self._first = self._signatures.get("train") or next(iter(self._signatures.values()))

    def allocate_tensors(self) -> None:
        """Each signature's are allocated when it is first used."""

    def get_signature_list(self) -> dict[str, "_Signature"]:
        return self._signatures

    def get_signature_runner(self, name: str) -> "_Signature":
        return self._signatures[name]

    def get_input_details(self) -> list[_Details]:
        return self._first.inputs.details()

    def get_output_details(self) -> list[_Details]:
        return self._first.outputs.details()

    def tensor(self, index: Callable[[], Array]) -> Callable[[], Array]:
        return index

    def invoke(self) -> None:
        self._first.run()


class _Tensors:
    def __init__(self, layout: list[_Details]) -> None:
        self.layout = {each["name"]: each for each in layout}

    @functools.cached_property
    def block(self) -> Array:
        return np.zeros(max(each["end"] for each in self.layout.values()), np.uint8)

    @functools.cached_property
    def arrays(self) -> dict[str, Array]:
        return {
            name: self.block[each["start"] : each["end"]].view(each["dtype"]).reshape(each["shape"])
            for name, each in self.layout.items()
        }

    def details(self) -> list[_Details]:
        """A tensor's `index` only has to lead back to it, so it is the function that returns its view."""
        return [each | {"index": self.arrays[name].view} for name, each in self.layout.items()]


class _Signature:
    def __init__(
        self, run: Callable[[Array, Array], str], inputs: list[_Details], outputs: list[_Details]
    ) -> None:
        self._run, self.inputs, self.outputs = run, _Tensors(inputs), _Tensors(outputs)

    def get_input_details(self) -> dict[str, _Details]:
        return self.inputs.layout

    def get_output_details(self) -> dict[str, _Details]:
        return self.outputs.layout

    def run(self) -> None:
        _check(self._run(self.inputs.block, self.outputs.block))

    def __call__(self, **inputs: Array) -> dict[str, Array]:
        for name, tensor in self.inputs.arrays.items():
            tensor[...] = np.reshape(inputs[name], tensor.shape)
        self.run()
        return {name: tensor.copy() for name, tensor in self.outputs.arrays.items()}


def _check(fault: str) -> None:
    if fault:
        raise RuntimeError(fault)
