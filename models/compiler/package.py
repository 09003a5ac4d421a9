"""Writes a trained model for apps to predict with, as a .tflite file and as a Keras file."""

import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pocketfed.models.compiler.flatbuffer import write_model
from pocketfed.models.compiler.ir.graph import Graph, Op, Value, constant, emit, placeholder
from pocketfed.models.compiler.ir.passes import FILTER_AXES, optimise
from pocketfed.models.compiler.translation import Translator
from pocketfed.models.data.examples import Vector
from pocketfed.models.errors import explained
from pocketfed.models.files import write_atomically
from pocketfed.models.plan.model_spec import ModelSpec
from pocketfed.models.training.archive import scoring_graph, with_weights

_SMALLEST_QUANTISED = 1024  # Below this a tensor saves too little to be worth its rounding.
_LEVELS = 127


def package_model(saved_keras: bytes, spec: ModelSpec, weights: Vector, out: Path, *, quantize: bool) -> None:
    """Writes model.tflite, which predicts for one example, and model.keras into the folder `out`."""
    trained = spec.unpack(weights)
    x = placeholder((1, *spec.input_shape), spec.input_dtype)
    unused_labels = placeholder((1, *spec.label_shape), spec.label_dtype)
    tensors = {f"weight_{index}": constant(tensor, np.float32) for index, tensor in trained.items()}
    scores = Translator(scoring_graph(saved_keras), trains=False)(tensors | {"x": x, "y": unused_labels})
    graph = optimise(Graph({"x": x}, {"predictions": scores["predictions"]}), "serving_default")
    files = {
        "model.tflite": write_model({"serving_default": _quantise_weights(graph) if quantize else graph}),
        "model.keras": with_weights(saved_keras, trained),
    }
    for name, content in files.items():
        with explained(f"cannot write {out / name}"):
            write_atomically(out / name, content)


def _quantise_weights(graph: Graph) -> Graph:
    """Stores the graph's large kernels and embedding tables as int8."""
    quantise = functools.cache(_quantise)

    def rewrite(old: Value, new: Mapping[Value, Value]) -> Value | None:
        inputs = [new[each] for each in old.inputs]
        index = 0 if old.op is Op.GATHER else 1
        weights = inputs[index]
        if not weights.is_constant or weights.dtype != np.float32 or weights.size < _SMALLEST_QUANTISED:
            return None
        inputs[index] = quantise(weights, FILTER_AXES.get(old.op, 0))
        return old.with_inputs(inputs)

    return graph.rewrite(dict.fromkeys([Op.GATHER, *FILTER_AXES], rewrite))


def _quantise(weights: Value, axis: int) -> Value:
    """Stores `weights` as int8, with a scale for each index along `axis`. They become floats when loaded."""
    others = tuple(each for each in range(weights.rank) if each != axis)
    scales = np.maximum(np.abs(weights.data).max(others, keepdims=True) / _LEVELS, np.finfo(np.float32).tiny)
    levels = np.round(weights.data / scales).astype(np.int8)
    options = {"data": levels, "scales": scales.ravel(), "axis": axis}
    stored = Value(Op.CONSTANT, (), levels.shape, levels.dtype, options)
    return emit(Op.DEQUANTIZE, [stored], weights.shape, np.float32)
