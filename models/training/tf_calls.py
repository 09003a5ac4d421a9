"""Lets a Functional model call TensorFlow's functions between its layers, which Keras 3 alone refuses.

TensorFlow offers a call that failed on its arguments to its dispatchers. Ours makes the call a layer.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from tensorflow.python.util import dispatch, tf_export


class TensorFlowCall(keras.Layer):
    """Calls `tf.FUNCTION`. Its inputs go to the `places` in the flattened `arguments`, which hold None."""

    def __init__(self, function: str, arguments: Any, places: Sequence[int], **options: Any) -> None:
        super().__init__(**options)
        # Set directly, because Keras would wrap the lists and dictionaries in types of its own.
        object.__setattr__(self, "_call", {"function": function, "arguments": arguments, "places": places})

    def call(self, inputs: Sequence[tf.Tensor]) -> Any:
        function, arguments, places = self._call.values()
        tensors = dict(zip(places, inputs, strict=True))
        leaves = [tensors.get(place, leaf) for place, leaf in enumerate(tf.nest.flatten(arguments))]
        args, kwargs = tf.nest.pack_sequence_as(arguments, leaves)
        return tf_export.get_symbol_from_name(function)(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._call}


@contextlib.contextmanager
def tf_calls_as_layers() -> Iterator[None]:
    with mock.patch.object(dispatch, "_GLOBAL_DISPATCHERS", [*dispatch._GLOBAL_DISPATCHERS, _Dispatcher()]):
        yield


class _Dispatcher:
    def handle(self, function: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        leaves = tf.nest.flatten([args, kwargs])
        inputs = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, keras.KerasTensor)}
        name = tf_export.get_canonical_name_for_symbol(function)
        if not inputs or name is None:
            return dispatch.OpDispatcher.NOT_SUPPORTED
        others = [None if place in inputs else _savable(leaf) for place, leaf in enumerate(leaves)]
        arguments = tf.nest.pack_sequence_as([args, kwargs], others)
        return TensorFlowCall(name, arguments, list(inputs))(list(inputs.values()))


def _savable(argument: object) -> object:
    return argument.name if isinstance(argument, tf.DType) else argument
