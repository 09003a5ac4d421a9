"""Writing a trained model out for apps."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from pocketfed.models.compiler.flatbuffer import Signature, write_model
from pocketfed.models.compiler.ir.fusion import KERNEL_OPS, optimised
from pocketfed.models.compiler.ir.values import Value, constant, node, placeholder, rewritten
from pocketfed.models.compiler.translation import Translator
from pocketfed.models.data.examples import Vector
from pocketfed.models.errors import explained
from pocketfed.models.files import write_atomically
from pocketfed.models.plan.model_spec import ModelSpec
from pocketfed.models.training.archive import scoring_graph, with_weights

_SMALLEST_QUANTISED = 1024  # Below this a tensor saves too little to be worth its rounding.
_LEVELS = 127


def package_model(saved_keras: bytes, spec: ModelSpec, weights: Vector, out: Path, *, quantize: bool) -> None:
    """Write model.tflite, which predicts for one example, and model.keras into the folder `out`."""
    trained = spec.unpack(weights)
    x = placeholder((1, *spec.input_shape), spec.input_dtype)
    unused_labels = placeholder((1, *spec.label_shape), spec.label_dtype)
    tensors = {f"weight_{index}": constant(tensor, np.float32) for index, tensor in trained.items()}
    scores = Translator(scoring_graph(saved_keras), trains=False)(tensors | {"x": x, "y": unused_labels})
    outputs = optimised([scores["predictions"]])
    if quantize:
        outputs = rewritten(outputs, functools.partial(_with_int8_weights, functools.cache(_quantised)))
    files = {
        "model.tflite": write_model({"serving_default": Signature({"x": x}, {"predictions": outputs[0]})}),
        "model.keras": with_weights(saved_keras, trained),
    }
    for name, content in files.items():
        with explained(f"cannot write {out / name}"):
            write_atomically(out / name, content)


def _with_int8_weights(
    quantised: Callable[[Value, int], Value], old: Value, new: Mapping[Value, Value]
) -> Value | None:
    if old.op != "GATHER" and old.op not in KERNEL_OPS:
        return None
    inputs = [new[each] for each in old.inputs]
    place = 0 if old.op == "GATHER" else 1
    weights = inputs[place]
    if not weights.is_constant or weights.dtype != np.float32 or weights.size < _SMALLEST_QUANTISED:
        return None
    inputs[place] = quantised(weights, KERNEL_OPS.get(old.op, 0))
    return old.with_inputs(inputs)


def _quantised(weights: Value, axis: int) -> Value:
    """Stored as int8 with a scale for each place along `axis`, and turned back into floats when loaded."""
    others = tuple(each for each in range(weights.rank) if each != axis)
    scales = np.maximum(np.abs(weights.data).max(others, keepdims=True) / _LEVELS, np.finfo(np.float32).tiny)
    levels = np.round(weights.data / scales).astype(np.int8)
    stored = Value(
        "constant", (), levels.shape, levels.dtype, {"data": levels, "scales": scales.ravel(), "axis": axis}
    )
    return node("DEQUANTIZE", [stored], weights.shape, np.float32)
