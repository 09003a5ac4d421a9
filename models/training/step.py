"""The one training step, and the scoring that goes with it, traced for batches of any size.

TensorFlow runs these graphs as they are, and the compiler turns the same graphs into model.tflite.
"""

import contextlib
import threading
from collections.abc import Iterator

import keras
import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx

from pocketfed.core.errors import PocketfedError
from pocketfed.models.training.noise import seeded_noise
from pocketfed.models.training.pure_graph import PureGraph, Tensors
from pocketfed.models.training.stateless import all_layers, masked_batch_norm, reading_from, refusal
from pocketfed.models.training.tasks import Objective
from pocketfed.runtime.model_spec import ModelSpec

# Tracing changes settings of the whole process: random seeds, random ops and layer names.
TRACING = threading.Lock()


def trace_step(model: keras.Model, spec: ModelSpec, objective: Objective) -> PureGraph:
    """SGD on some rows of a batch. The updates and losses of a batch's parts add up to the batch's own.

    Inputs: `weight_I` and `anchor_I` for each tensor I in the vector; `x`, `y` and `mask`, a row each;
    `count`, the labels in the whole batch; `learning_rate`, `proximal` and `seed`.
    Outputs: `update_I`, to be added to `weight_I`, and `loss`.
    """

    def step(inputs: Tensors) -> Tensors:
        weights = {index: inputs[f"weight_{index}"] for index in spec.layout()}
        trainable = {index: weights[index] for index in weights if spec.tensors[index].role == "trainable"}
        x, y, mask = inputs["x"], inputs["y"], inputs["mask"]
        label_shares = objective.counted(y) * (mask / tf.maximum(inputs["count"], 1))[:, None]
        batch_share = tf.reduce_sum(label_shares)
        with (
            tf.GradientTape() as tape,
            reading_from(model, weights),
            masked_batch_norm(model, mask) as moved,
            seeded_noise(inputs["seed"], tf.shape(x)[0]),
        ):
            tape.watch(trainable)
            scores = objective.scores(call_model(model, x, training=True))
            loss = tf.reduce_sum(objective.losses(scores, y) * label_shares) + batch_share * _penalty(
                model, x
            )

        # Scaling the loss's own gradient spares a pass over every weight.
        descent = -inputs["learning_rate"]
        updates = tape.gradient(loss, trainable, descent, unconnected_gradients="zero")
        pull = descent * inputs["proximal"] * batch_share
        outputs = {"loss": loss}
        for index, weight in weights.items():
            if index in trainable:
                update = tf.convert_to_tensor(updates[index]) + pull * (weight - inputs[f"anchor_{index}"])
            else:
                update = moved.get(id(model.weights[index]), tf.zeros_like(weight))
            outputs[f"update_{index}"] = update
        return outputs

    scalars = dict.fromkeys(("count", "learning_rate", "proximal"), tf.TensorSpec(()))
    others = {"mask": tf.TensorSpec([None]), "seed": tf.TensorSpec([3], tf.int32), **scalars}
    return PureGraph.trace(
        step, _tensors("weight", spec) | _tensors("anchor", spec) | _examples(spec) | others
    )


def trace_scoring(model: keras.Model, spec: ModelSpec, objective: Objective) -> PureGraph:
    """From `weight_I`, `x` and `y`: each example's `predictions`, summed `loss` and `correct` labels."""

    def scoring(inputs: Tensors) -> Tensors:
        x, y = inputs["x"], inputs["y"]
        with reading_from(model, {index: inputs[f"weight_{index}"] for index in spec.layout()}):
            scores = objective.scores(call_model(model, x, training=False))
            losses = objective.losses(scores, y) + _penalty(model, x)
        counted = objective.counted(y)
        return {
            "predictions": objective.predictions(scores),
            "loss": tf.reduce_sum(losses * counted, axis=1),
            "correct": tf.reduce_sum(objective.hits(scores, y) * counted, axis=1),
        }

    return PureGraph.trace(scoring, _tensors("weight", spec) | _examples(spec))


def _tensors(prefix: str, spec: ModelSpec) -> dict[str, tf.TensorSpec]:
    return {f"{prefix}_{index}": tf.TensorSpec(spec.tensors[index].shape) for index in spec.layout()}


def _examples(spec: ModelSpec) -> dict[str, tf.TensorSpec]:
    return {
        "x": tf.TensorSpec((None, *spec.input_shape), spec.input_dtype),
        "y": tf.TensorSpec((None, *spec.label_shape), spec.label_dtype),
    }


def call_model(model: keras.Model, x: tf.Tensor, *, training: bool) -> tf.Tensor:
    """As `fit` would: AutoGraph converts custom layers, and a model that declares no input gets floats."""
    with _inlining_functions(), ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED):
        return model(x if model.inputs else tf.cast(x, tf.float32), training=training)


@contextlib.contextmanager
def _inlining_functions() -> Iterator[None]:
    """A layer's own `tf.function` would reuse a trace that holds other weights and other noise."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def _penalty(model: keras.Model, x: tf.Tensor) -> tf.Tensor:
    """The sum of the regularisers. One that depends on the examples could not leave out spare rows."""
    penalty = tf.add_n([tf.zeros(()), *(tf.reduce_sum(loss) for loss in model.losses)])
    if _depends_on(penalty, x):
        reason = "adds a loss that depends on the examples; use a weight regulariser instead"
        for layer in reversed(all_layers(model)):
            if any(_depends_on(loss, x) for loss in layer.losses):
                raise refusal(layer, reason)
        raise PocketfedError(f"the model {reason}")
    return penalty


def _depends_on(tensor: tf.Tensor, source: tf.Tensor) -> bool:
    waiting, seen = [tensor.op], set()
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            waiting.extend(earlier.op for earlier in op.inputs)
    return source.op in seen
