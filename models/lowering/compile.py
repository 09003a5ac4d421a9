"""Compiling a learner's traced graphs into model.tflite. docs/training-graph.md describes the result."""

import contextlib
from collections.abc import Iterator, Mapping

import keras
import numpy as np

from pocketfed.models.errors import PocketfedError
from pocketfed.models.lowering.flatbuffer import Signature, write_model
from pocketfed.models.lowering.ir.arithmetic import add
from pocketfed.models.lowering.ir.fusion import optimised
from pocketfed.models.lowering.ir.products import outer, worth_deferring
from pocketfed.models.lowering.ir.shaping import concatenate, reshape, split, stack, unstack
from pocketfed.models.lowering.ir.values import Value, placeholder, zeros
from pocketfed.models.lowering.sizing import scoring_size, training_size
from pocketfed.models.lowering.translation import Translator, UnsupportedNodeError
from pocketfed.models.plan.model_spec import ModelSpec
from pocketfed.models.training.learner import Learner
from pocketfed.models.training.stateless import all_layers, refusal


def compile_model(learner: Learner) -> bytes:
    step, scoring = Translator(learner.step), Translator(learner.scoring)
    spec, proximal = learner.spec, learner.training.proximal > 0
    with _naming_layers(learner.keras_model):
        steps, rows = training_size(learner, lambda rows: _train(step, spec, 1, rows, proximal))
        train = _train(step, spec, steps, rows, proximal)
        scores = _scores(scoring, spec, *scoring_size(lambda rows: _scores(scoring, spec, 1, rows)))
    return write_model(
        {
            "train": train,
            "evaluate": _only(scores, "loss", "correct"),
            "infer": Signature(
                {name: scores.inputs[name] for name in ("weights", "x")},
                {"predictions": scores.outputs["predictions"]},
            ),
        }
    )


def _train(step: Translator, spec: ModelSpec, steps: int, rows: int, proximal: bool) -> Signature:
    per_step = {
        "x": placeholder((steps, rows, *spec.input_shape), spec.input_dtype),
        "y": placeholder((steps, rows, *spec.label_shape), spec.label_dtype),
        "mask": placeholder((steps, rows)),
        "count": placeholder((steps,)),
        "seed": placeholder((steps, 3), np.int32),
    }
    inputs = {"weights": placeholder((spec.size,)), **per_step, "learning_rate": placeholder((1,))}
    if proximal:
        inputs |= {"anchor": placeholder((spec.size,)), "proximal": placeholder((1,))}
    start = named_tensors("weight", inputs["weights"], spec)
    fixed = named_tensors("anchor", inputs.get("anchor", inputs["weights"]), spec) | {
        "learning_rate": reshape(inputs["learning_rate"], ()),
        "proximal": reshape(inputs["proximal"], ()) if proximal else zeros(()),
    }
    columns = {name: unstack(value) for name, value in per_step.items()}
    updates: dict[str, Value] = {}
    losses = []
    for number in range(steps):
        weights = {name: add(start[name], updates[name]) for name in updates} or start
        outputs = step(fixed | weights | {name: column[number] for name, column in columns.items()})
        losses.append(outputs["loss"])
        for name in start:
            latest = outputs[name.replace("weight", "update")]
            updates[name] = _accumulated(updates[name], latest) if number else latest
    update = concatenate([reshape(tensor, [-1]) for tensor in updates.values()])
    return _signature(inputs, {"update": update, "loss": stack(losses)})


def _accumulated(earlier: Value, latest: Value) -> Value:
    """A dense layer's update has low rank. While it does, it is kept as factors and never written out."""
    if earlier.op == latest.op == "outer" and worth_deferring(earlier, rows=latest.inputs[0].shape[0]):
        return outer(*map(concatenate, zip(earlier.inputs, latest.inputs, strict=True)))
    return add(earlier, latest)


def _scores(scoring: Translator, spec: ModelSpec, blocks: int, rows: int) -> Signature:
    inputs = {
        "weights": placeholder((spec.size,)),
        "x": placeholder((blocks * rows, *spec.input_shape), spec.input_dtype),
        "y": placeholder((blocks * rows, *spec.label_shape), spec.label_dtype),
    }
    weights = named_tensors("weight", inputs["weights"], spec)
    xs, ys = (split(inputs[name], 0, [rows] * blocks) for name in "xy")
    parts = [scoring(weights | {"x": x, "y": y}) for x, y in zip(xs, ys, strict=True)]
    return _signature(inputs, {name: concatenate([part[name] for part in parts]) for name in parts[0]})


def named_tensors(prefix: str, vector: Value, spec: ModelSpec) -> dict[str, Value]:
    pieces = split(vector, 0, [spec.tensors[index].size for index in spec.layout()])
    return {
        f"{prefix}_{index}": reshape(piece, spec.tensors[index].shape)
        for index, piece in zip(spec.layout(), pieces, strict=True)
    }


def _signature(inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> Signature:
    return Signature(inputs, dict(zip(outputs, optimised(list(outputs.values())), strict=True)))


def _only(signature: Signature, *outputs: str) -> Signature:
    return Signature(signature.inputs, {name: signature.outputs[name] for name in outputs})


@contextlib.contextmanager
def _naming_layers(model: keras.Model) -> Iterator[None]:
    try:
        yield
    except UnsupportedNodeError as error:
        layers = {layer.name: layer for layer in all_layers(model)}
        for scope in reversed(error.path.split("/")):
            if scope in layers:
                raise refusal(layers[scope], error.reason) from error
        raise PocketfedError(f"the model {error.reason}") from error
