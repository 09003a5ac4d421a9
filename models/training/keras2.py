"""Converts the contents of a .keras file that Keras 2 wrote, as in format-1 plans, for Keras 3 to load."""

import io
import json
import re
from typing import Any

import h5py

_Json = dict[str, Any]

_UNUSED_KERNEL = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
# The arguments that Keras 2 stored and Keras 3 does not take, by a pattern of the layer's class.
_DROPPED_ARGUMENTS = {
    r"(?!InputLayer).*": ("batch_input_shape",),
    r"(Depthwise|Separable)Conv\dD": _UNUSED_KERNEL,
    r"Conv\dDTranspose": ("groups",),
    r"SpatialDropout\dD": ("trainable", "noise_shape"),
    r"Embedding": ("input_length",),
    r"LSTM|GRU|SimpleRNN|RNN": ("time_major",),
    r"MultiHeadAttention": ("query_shape", "key_shape", "value_shape"),
}
# Keras 2 stored `a + b` as a layer that calls one of these functions. Each is a merging layer in Keras 3.
_OPERATORS = {"__operators__.add": "Add", "math.subtract": "Subtract", "math.multiply": "Multiply"}


def upgraded_config(content: bytes) -> bytes:
    """config.json, in Keras 3's words."""
    config = json.loads(content, object_hook=_upgraded_object)
    config.pop("compile_config", None)  # Keras 2's optimizers are gone.
    return json.dumps(config).encode()


def upgraded_weights(content: bytes) -> bytes:
    """model.weights.h5, with each weight where Keras 3 looks for it."""
    buffer = io.BytesIO()
    with h5py.File(io.BytesIO(content)) as old, h5py.File(buffer, "w") as new:

        def copy(name: str, item: Any) -> None:
            name = name.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
            name = re.sub(r"/_(query|key|value|output)_dense", r"/\1_dense", name)
            if isinstance(item, h5py.Dataset):
                new[name] = item[()]
            else:
                new.require_group(name)

        old.visititems(copy)
    return buffer.getvalue()


def _upgraded_object(item: _Json) -> _Json:
    """Upgrade one serialised object, whose parts are already upgraded."""
    kind, config = item.get("class_name", ""), item.get("config")
    if not isinstance(config, dict) or not str(item.get("module")).startswith("keras"):
        return item
    for pattern, arguments in _DROPPED_ARGUMENTS.items():
        for argument in arguments if re.fullmatch(pattern, kind) else ():
            config.pop(argument, None)
    if kind == "BatchNormalization" and isinstance(config["axis"], list):
        [config["axis"]] = config["axis"]
    elif kind == "MultiHeadAttention":
        item.pop("build_config", None)  # It has only the query's shape, so let the first call build it.
    elif kind == "TFOpLambda":
        return _as_merging_layer(item)
    elif kind == "Functional":
        item["module"] = "keras.src.models.functional"
        _upgrade_calls(config)
    return item


def _as_merging_layer(item: _Json) -> _Json:
    kind, calls = _OPERATORS.get(item["config"]["function"]), item["inbound_nodes"]
    if kind is None or not all(_is_tensor(call[:3]) and _is_tensor(call[3].get("y")) for call in calls):
        return item
    return {
        "module": "keras.layers",
        "class_name": kind,
        "config": {"name": item["name"]},
        "name": item["name"],
        "inbound_nodes": [[[*call[:3], {}], [*call[3]["y"], {}]] for call in calls],
    }


def _upgrade_calls(model: _Json) -> None:
    """Rewrite how a Functional model's layers are connected."""
    # Keras 2 numbered the calls of a nested model from 1.
    nested = {layer["name"]: layer["class_name"] for layer in model["layers"] if _has_input_layer(layer)}

    def upgraded(value: Any) -> Any:
        if not _is_tensor(value):
            return [upgraded(each) for each in value] if isinstance(value, list) else value
        history = [value[0], value[1] - (value[0] in nested), value[2]]
        return {
            "class_name": "__keras_tensor__",
            "config": {"shape": [], "dtype": "float32", "keras_history": history},
        }

    def upgraded_call(inputs: list[Any]) -> _Json:
        tensors = [upgraded(each[:3]) for each in inputs]
        keywords = {name: upgraded(value) for name, value in inputs[0][3].items()}
        return {"args": tensors if len(tensors) == 1 else [tensors], "kwargs": keywords}

    for layer in model["layers"]:
        if layer["class_name"] != "TFOpLambda":
            layer["inbound_nodes"] = [upgraded_call(call) for call in layer["inbound_nodes"]]
    for output in model["output_layers"]:  # Here Keras 3 itself allows for it, but only in a Functional.
        if _is_tensor(output) and nested.get(output[0]) == "Sequential":
            output[1] -= 1
    for end in "input_layers", "output_layers":  # Keras 3 would take and return a list of one.
        if isinstance(model[end], list) and len(model[end]) == 1:
            [model[end]] = model[end]


def _has_input_layer(layer: _Json) -> bool:
    return any(each["class_name"] == "InputLayer" for each in layer["config"].get("layers", ()))


def _is_tensor(value: Any) -> bool:
    """Whether `value` names a tensor, by its layer, the layer's call and the call's output."""
    return isinstance(value, list) and [type(each) for each in value] == [str, int, int]
