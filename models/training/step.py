"""Traces the training step and the evaluation of a model, for batches of any size.

TensorFlow runs these graphs as they are, and the compiler turns the same graphs into model.tflite.
"""

import threading

import keras
import tensorflow as tf

from pocketfed.models.training.noise import seeded_noise
from pocketfed.models.training.pure_graph import PureGraph, Tensors
from pocketfed.models.training.routing import extra_predictions
from pocketfed.models.training.stateless import call_stateless, masked_batch_norm
from pocketfed.models.training.tasks import Objective
from pocketfed.runtime.model_spec import ModelSpec

# Tracing changes settings of the whole process: random seeds, random ops and layer names.
TRACING = threading.Lock()


def trace_step(model: keras.Model, spec: ModelSpec, objective: Objective) -> PureGraph:
    """Trace SGD on some rows of a batch. The updates and losses of a batch's parts add up to the batch's own.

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
        rows = tf.reduce_sum(mask)
        batch_size = tf.maximum(tf.math.divide_no_nan(rows, batch_share), 1)
        with (
            tf.GradientTape() as tape,
            masked_batch_norm(model, mask) as statistics,
            seeded_noise(inputs["seed"], tf.shape(x)[0]),
        ):
            tape.watch(trainable)
            model_outputs, penalty = call_stateless(model, weights, x, training=True, batch_size=batch_size)
            losses = objective.training_losses(model_outputs, y, batch_size)
            if penalty.shape.rank:
                penalty = tf.reduce_sum(penalty * mask) / tf.maximum(rows, 1)
            loss = tf.reduce_sum(losses * label_shares) + batch_share * penalty

        # Scaling the loss's own gradient spares a pass over every weight.
        descent = -inputs["learning_rate"]
        updates = tape.gradient(loss, trainable, descent, unconnected_gradients="zero")
        pull = descent * inputs["proximal"] * batch_share
        outputs = {"loss": loss}
        for index, weight in weights.items():
            if index in trainable:
                update = tf.convert_to_tensor(updates[index]) + pull * (weight - inputs[f"anchor_{index}"])
            else:
                update = statistics.get(id(model.weights[index]), tf.zeros_like(weight))
            outputs[f"update_{index}"] = update
        return outputs

    scalars = dict.fromkeys(("count", "learning_rate", "proximal"), tf.TensorSpec(()))
    others = {"mask": tf.TensorSpec([None]), "seed": tf.TensorSpec([3], tf.int32), **scalars}
    return PureGraph.trace(
        step, _tensors("weight", spec) | _tensors("anchor", spec) | _examples(spec) | others
    )


def trace_scoring(model: keras.Model, spec: ModelSpec, objective: Objective) -> PureGraph:
    """Trace evaluation: from `weight_I`, `x` and `y`, each example's `predictions`, `loss` and `correct`."""
    batch_size = 1.0 if spec.batch_size == "full" else float(spec.batch_size)  # For a loss that sums a batch.

    def scoring(inputs: Tensors) -> Tensors:
        x, y = inputs["x"], inputs["y"]
        weights = {index: inputs[f"weight_{index}"] for index in spec.layout()}
        model_outputs, penalty = call_stateless(model, weights, x, training=False, batch_size=batch_size)
        if penalty.shape.rank:
            penalty = penalty[:, None]
        scores = objective.scores(model_outputs)
        losses, counted = objective.losses(model_outputs, y, batch_size) + penalty, objective.counted(y)
        return extra_predictions(model) | {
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
