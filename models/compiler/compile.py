"""Compiling a learner's traced graphs into model.tflite. docs/training-graph.md describes the result."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np

from pocketfed.models.compiler.flatbuffer import Signature, write_model
from pocketfed.models.compiler.ir.arithmetic import add
from pocketfed.models.compiler.ir.fusion import optimised
from pocketfed.models.compiler.ir.products import outer, worth_deferring
from pocketfed.models.compiler.ir.shaping import concatenate, reshape, split, stack, unstack
from pocketfed.models.compiler.ir.values import Value, placeholder, zeros
from pocketfed.models.compiler.sizing import scoring_size, training_size
from pocketfed.models.compiler.translation import Translator, UnsupportedNodeError
from pocketfed.models.errors import PocketfedError
from pocketfed.models.plan.model_spec import ModelSpec
from pocketfed.models.training.learner import Learner
from pocketfed.models.training.stateless import all_layers, refusal


def compile_model(learner: Learner) -> bytes:
    step, scoring = Translator(learner.step, trains=True), Translator(learner.scoring, trains=False)
    spec, proximal = learner.spec, learner.training.proximal > 0
    with _naming_layers(learner.keras_model):
        steps, rows = training_size(learner, lambda rows: _train(step, spec, 1, rows, proximal))
        train = _train(step, spec, steps, rows, proximal)
        scores = _scores(scoring, spec, *scoring_size(lambda rows: _scores(scoring, spec, 1, rows)))
    unlabelled = {name: value for name, value in scores.inputs.items() if name != "y"}
    return write_model(
        {
            "train": train,
            "evaluate": Signature(
                scores.inputs, {name: scores.outputs[name] for name in ("loss", "correct")}
            ),
            "infer": Signature(unlabelled, {"predictions": scores.outputs["predictions"]}),
        }
    )


def _train(step: Translator, spec: ModelSpec, steps: int, rows: int, proximal: bool) -> Signature:
    per_step = _examples(spec, steps, rows) | {
        "mask": placeholder((steps, rows)),
        "count": placeholder((steps,)),
        "seed": placeholder((steps, 3), np.int32),
    }
    start, anchors = _tensors("weight", spec), _tensors("anchor", spec)
    rate, pull = placeholder((1,)), placeholder((1,))
    inputs = start | per_step | {"learning_rate": rate} | (anchors | {"proximal": pull} if proximal else {})
    # Without FedProx its term is multiplied by a known zero, and vanishes from the graph.
    fixed = anchors | {
        "learning_rate": reshape(rate, ()),
        "proximal": reshape(pull, ()) if proximal else zeros(()),
    }
    columns = {name: unstack(value) for name, value in per_step.items()}
    weights, losses, milestones = start, [], []
    updates = {index: zeros(()) for index in spec.layout()}
    for number in range(steps):
        outputs = step(fixed | weights | {name: column[number] for name, column in columns.items()})
        losses.append(outputs["loss"])
        # Last layer first, so that each layer's activations are freed as the gradient passes it.
        latest = [outputs[f"update_{index}"] for index in reversed(updates)]
        milestones += [update for update in latest if update.rank > 2]
        updates = {index: _accumulated(sum_, outputs[f"update_{index}"]) for index, sum_ in updates.items()}
        weights = {f"weight_{index}": add(start[f"weight_{index}"], sum_) for index, sum_ in updates.items()}
    return _signature(
        inputs, {f"update_{index}": updates[index] for index in updates} | {"loss": stack(losses)}, milestones
    )


def _accumulated(earlier: Value, latest: Value) -> Value:
    """A dense layer's update has low rank. While it does, it is kept as factors and never written out."""
    if earlier.op == latest.op == "outer" and worth_deferring(earlier, rows=latest.inputs[0].shape[0]):
        return outer(*map(concatenate, zip(earlier.inputs, latest.inputs, strict=True)))
    return add(earlier, latest)


def _scores(scoring: Translator, spec: ModelSpec, blocks: int, rows: int) -> Signature:
    weights, examples = _tensors("weight", spec), _examples(spec, blocks * rows)
    xs, ys = (split(examples[name], 0, [rows] * blocks) for name in "xy")
    parts = [scoring(weights | {"x": x, "y": y}) for x, y in zip(xs, ys, strict=True)]
    outputs = {name: concatenate([part[name] for part in parts]) for name in parts[0]}
    return _signature(weights | examples, outputs)


def _tensors(prefix: str, spec: ModelSpec) -> dict[str, Value]:
    return {f"{prefix}_{index}": placeholder(spec.tensors[index].shape) for index in spec.layout()}


def _examples(spec: ModelSpec, *leading: int) -> dict[str, Value]:
    return {
        "x": placeholder((*leading, *spec.input_shape), spec.input_dtype),
        "y": placeholder((*leading, *spec.label_shape), spec.label_dtype),
    }


def _signature(
    inputs: Mapping[str, Value], outputs: Mapping[str, Value], milestones: Sequence[Value] = ()
) -> Signature:
    values = optimised([*outputs.values(), *milestones])
    return Signature(inputs, dict(zip(outputs, values, strict=False)), values[len(outputs) :])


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
