"""Compiles a model's traced graphs into .tflite files: a plan's, which trains, and an app's, which predicts.

It chooses how many examples each signature takes in a call, translates the TensorFlow graphs into the IR for
that size, runs the optimisation passes, and writes the file. docs/training-graph.md describes the result.
"""

import functools
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Array, Vector
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import write_atomically
from pocketfed.models.compiler.flatbuffer import write_model
from pocketfed.models.compiler.ir.arithmetic import is_faster_factored, low_rank
from pocketfed.models.compiler.ir.graph import Graph, Op, UnsupportedError, Value, constant, emit, placeholder
from pocketfed.models.compiler.ir.passes import FILTER_AXES, optimise
from pocketfed.models.compiler.ir.shaping import concatenate, gather, reshape, split, stack, unstack
from pocketfed.models.compiler.translation import Translator
from pocketfed.models.training.archive import scoring_graph, with_weights
from pocketfed.models.training.learner import SPLIT_BATCH_NORM, Learner
from pocketfed.models.training.optimizers import STATE
from pocketfed.models.training.pure_graph import PureGraph
from pocketfed.models.training.stateless import layer_of_op, refusal
from pocketfed.runtime.model_spec import ModelSpec

_MB = 2**20
_TRAINING_BYTES = 64 * _MB  # For the activations of one step.
_WHOLE_BATCH_BYTES = 1024 * _MB  # The same, for a batch that cannot be split.
_EVALUATION_BYTES = 4 * _MB  # Little enough to stay in the processor's cache.
_MAX_TRAINING_ROWS = 256
_ROUND_NUMBERS = (1, 2, 5, 10, 20, 25, 50, 100, 250, 500)
_MAX_STEPS, _ROWS_PER_CALL = 5, 100
_OPS_PER_CALL = 4000  # Loading takes time and memory for each op.
_FROZEN_BYTES = 16 * _MB  # Each copy of an op packs its frozen kernel anew.
# The rows of the graph that is built to measure costs. A prime, so that a size shows if it grows with them.
_PROBE_ROWS = 101
_SMALLEST_QUANTISED = 1024  # Below this a tensor saves too little to be worth its rounding.


def compile_model(learner: Learner, others: Mapping[str, Graph] | None = None) -> bytes:
    """Returns model.tflite, with the signatures `train`, `evaluate` and `infer`, and any `others`."""
    step, scoring = Translator(learner.step, trains=True), Translator(learner.scoring, trains=False)
    spec = learner.spec
    try:
        steps, rows = _training_size(learner, _train_graph(step, learner, 1, _PROBE_ROWS))
        train = _train_graph(step, learner, steps, rows)
        blocks, rows = _evaluation_size(_evaluation_graph(scoring, spec, 1, _PROBE_ROWS))
        both = _evaluation_graph(scoring, spec, blocks, rows)
    except UnsupportedError as error:
        if (layer := layer_of_op(learner.keras_model, error.path)) is not learner.keras_model:
            raise refusal(layer, str(error)) from error
        raise PocketfedError(f"the model {error}") from error
    # With the predictions, one pass serves every metric. A token model's are large, and none is read.
    scored = ("loss", "correct") if spec.task == "tokens" else ("loss", "correct", "predictions")
    evaluate = Graph(both.inputs, {name: both.outputs[name] for name in scored})
    unlabelled = {name: value for name, value in both.inputs.items() if name != "y"}
    infer = Graph(unlabelled, _predictions(both.outputs))
    return write_model({"train": train, "evaluate": evaluate, "infer": infer, **(others or {})})


def package_model(
    saved_keras: bytes,
    spec: ModelSpec,
    weights: Vector,
    out: Path,
    *,
    quantize: bool,
    positions: Array | None = None,
) -> None:
    """Writes model.tflite, which predicts for one example, and model.keras into the folder `out`.

    With `positions`, the file takes a shorter row, and finds each place of the whole row at its position.
    """
    trained = spec.unpack(weights)
    example = _example_inputs(spec, 1)
    x = example["x"]
    if positions is not None:
        x = placeholder((1, int(positions.max()) + 1))
        example["x"] = gather(x, constant(positions, np.int32), 1)
    tensors = {f"weight_{index}": constant(tensor, np.float32) for index, tensor in trained.items()}
    scores = Translator(scoring_graph(saved_keras), trains=False)(tensors | example)
    graph = optimise(Graph({"x": x}, _predictions(scores)), "serving_default")
    files = {
        "model.tflite": write_model({"serving_default": _quantise_weights(graph) if quantize else graph}),
        "model.keras": with_weights(saved_keras, trained),
    }
    for name, content in files.items():
        with explained(f"cannot write {out / name}"):
            write_atomically(out / name, content)


def _predictions(outputs: Mapping[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in outputs.items() if name.startswith("predictions")}


def _train_graph(step: Translator, learner: Learner, steps: int, rows: int) -> Graph:
    """Builds the `train` signature: `steps` steps, one after another, on `rows` examples each."""
    spec, proximal = learner.spec, learner.training.proximal > 0
    per_step = _example_inputs(spec, steps, rows) | {
        "mask": placeholder((steps, rows)),
        "count": placeholder((steps,)),
        "seed": placeholder((steps, 3), np.int32),
    }
    start, anchors = _weight_inputs("weight", spec), _weight_inputs("anchor", spec)
    rate, mu = placeholder((1,)), placeholder((1,))
    inputs = start | per_step | {"learning_rate": rate} | (anchors | {"proximal": mu} if proximal else {})
    # Without FedProx its term is multiplied by a known zero, and vanishes from the graph.
    fixed = anchors | {
        "learning_rate": reshape(rate, ()),
        "proximal": reshape(mu, ()) if proximal else constant(0, np.float32),
    }
    optimizer = None
    if learner.optimizer is not None:
        optimizer = _Optimizer(learner.optimizer, spec, fixed["learning_rate"], steps, rows)
        inputs |= optimizer.inputs
        fixed["learning_rate"] = constant(-1, np.float32)  # So that the step gives the gradient itself.
    columns = {name: unstack(value) for name, value in per_step.items()}
    weights, losses, compute_first = start, [], []
    updates = {index: constant(0, np.float32) for index in spec.layout()}
    for number in range(steps):
        outputs = step(fixed | weights | {name: column[number] for name, column in columns.items()})
        losses.append(outputs["loss"])
        # Last layer first, so that each layer's activations are freed as the gradient passes it.
        latest = [outputs[f"update_{index}"] for index in reversed(updates)]
        compute_first += [update for update in latest if update.rank > 2]
        if optimizer is not None:
            outputs |= optimizer.step(number, weights, outputs)
        updates = {index: _accumulate(sum_, outputs[f"update_{index}"]) for index, sum_ in updates.items()}
        weights = {f"weight_{index}": start[f"weight_{index}"] + sum_ for index, sum_ in updates.items()}
    outputs = {f"update_{index}": update for index, update in updates.items()} | {"loss": stack(losses)}
    if optimizer is not None:
        outputs |= {f"next_{name}": value for name, value in optimizer.state.items()}
    return optimise(Graph(inputs, outputs, compute_first), f"train, {steps} x {rows} rows")


class _Optimizer:
    """Threads an optimizer's state through the steps of a call."""

    def __init__(self, graph: PureGraph, spec: ModelSpec, rate: Value, steps: int, rows: int) -> None:
        self._update, self._rate = Translator(graph, trains=False), rate
        shapes = {name: tuple(each.shape) for name, each in graph.inputs.items()}
        self._gradients = [name for name in shapes if name.startswith("gradient_")]
        # The parts of a batch are summed in the state, since the optimizer needs the whole gradient.
        if spec.batch_size == "full" or spec.batch_size > rows:
            shapes |= {STATE + name: shapes[name] for name in self._gradients}
        self.state = {name: placeholder(shape) for name, shape in shapes.items() if name.startswith(STATE)}
        self.inputs = self.state | {"ends_batch": placeholder((steps,))}

    def step(self, number: int, weights: dict[str, Value], step: dict[str, Value]) -> dict[str, Value]:
        """The updates of the trainable tensors, from the outputs of a `step` that gave their gradients."""
        ends_batch = unstack(self.inputs["ends_batch"])[number]
        gradients = {name: step[name.replace("gradient", "update")] for name in self._gradients}
        for name in self._gradients:
            if STATE + name in self.state:
                gradients[name] += self.state[STATE + name]
                self.state[STATE + name] = gradients[name] * (1 - ends_batch)
        scalars = {"learning_rate": self._rate, "ends_batch": ends_batch}
        outputs = self._update(weights | gradients | self.state | scalars)
        self.state |= {name: outputs.pop(name) for name in list(outputs) if name.startswith(STATE)}
        return outputs


def _accumulate(earlier: Value, latest: Value) -> Value:
    """Adds a step's update to the earlier ones. A dense layer's stays as factors while that is faster."""
    if earlier.op is latest.op is Op.LOW_RANK and is_faster_factored(earlier, rows=latest.inputs[0].shape[0]):
        return low_rank(*map(concatenate, zip(earlier.inputs, latest.inputs, strict=True)))
    return earlier + latest


def _evaluation_graph(scoring: Translator, spec: ModelSpec, blocks: int, rows: int) -> Graph:
    """Builds the outputs of `evaluate` and `infer`, for `blocks` blocks of `rows` examples each."""
    weights, examples = _weight_inputs("weight", spec), _example_inputs(spec, blocks * rows)
    xs, ys = (split(examples[name], 0, [rows] * blocks) for name in "xy")
    parts = [scoring(weights | {"x": x, "y": y}) for x, y in zip(xs, ys, strict=True)]
    outputs = {name: concatenate([part[name] for part in parts]) for name in parts[0]}
    return optimise(Graph(weights | examples, outputs), f"evaluate and infer, {blocks} x {rows} rows")


def _weight_inputs(prefix: str, spec: ModelSpec) -> dict[str, Value]:
    return {f"{prefix}_{index}": placeholder(spec.tensors[index].shape) for index in spec.layout()}


def _example_inputs(spec: ModelSpec, *leading: int) -> dict[str, Value]:
    return {
        "x": placeholder((*leading, *spec.input_shape), spec.input_dtype),
        "y": placeholder((*leading, *spec.label_shape), spec.label_dtype),
    }


def _training_size(learner: Learner, probe: Graph) -> tuple[int, int]:
    """Chooses the steps in a call and the rows in a step: enough to be fast, few enough to fit a device."""
    copies, row_bytes = _cost(probe)
    batch = learner.spec.batch_size
    max_rows = max(1, min(_TRAINING_BYTES // row_bytes, _MAX_TRAINING_ROWS))
    if batch == "full":
        return 1, _round_down(min(max_rows, _ROWS_PER_CALL))
    if learner.batch_norms:
        max_rows = max(1, _WHOLE_BATCH_BYTES // row_bytes)
        if batch > max_rows:
            reason = f"a batch of {batch:,} would take over {_WHOLE_BATCH_BYTES // _MB:,} MB"
            raise refusal(learner.batch_norms[0], SPLIT_BATCH_NORM.format(reason, f"at most {max_rows:,}"))
    if batch > max_rows:
        return 1, math.ceil(batch / math.ceil(batch / max_rows))
    return max(1, min(_MAX_STEPS, _ROWS_PER_CALL // batch, copies)), batch


def _evaluation_size(probe: Graph) -> tuple[int, int]:
    """Chooses the blocks in a call and the rows in a block."""
    copies, row_bytes = _cost(probe)
    if copies < 2:  # Then only more rows can spread the cost of a call.
        return 1, _round_down(min(_TRAINING_BYTES // 4 // row_bytes, _ROWS_PER_CALL))
    rows = _round_down(_EVALUATION_BYTES // row_bytes)
    return _round_down(min(_ROWS_PER_CALL // rows, copies)), rows


def _round_down(limit: int) -> int:
    """Rounds down to a number that tends to divide a dataset, since spare rows cost as much as real ones."""
    return max(number for number in _ROUND_NUMBERS if number <= max(limit, 1))


def _cost(probe: Graph) -> tuple[int, int]:
    """Returns how many copies of the graph a call can afford, and the bytes that a row adds at its peak."""
    order = [value for value in probe.schedule() if not value.is_constant]
    sizes = {value: value.size * value.dtype.itemsize for value in order if value.size % _PROBE_ROWS == 0}
    last_user = {each: value for value in order for each in value.inputs}
    live = peak = 0
    for value in order:
        live += sizes.get(value, 0)
        peak = max(peak, live)
        live -= sum(sizes.get(each, 0) for each in set(value.inputs) if last_user[each] is value)
    frozen = sum(value.inputs[1].data.nbytes for value in order if value.op is Op.CONV_2D)
    return min(_OPS_PER_CALL // len(order), _FROZEN_BYTES // max(frozen, 1)), peak // _PROBE_ROWS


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
    scales = np.maximum(np.abs(weights.data).max(others, keepdims=True) / 127, np.finfo(np.float32).tiny)
    levels = np.round(weights.data / scales).astype(np.int8)
    options = {"data": levels, "scales": scales.ravel(), "axis": axis}
    stored = Value(Op.CONSTANT, (), levels.shape, levels.dtype, options)
    return emit(Op.DEQUANTIZE, [stored], weights.shape, np.float32)
