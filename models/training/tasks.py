"""Infers a model's task from its output and the labels, and defines each task's loss and predictions."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import tensorflow as tf

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.labels import guess_task
from pocketfed.models.training.losses import CompiledLoss
from pocketfed.runtime.model_spec import PADDING_TOKEN

# What the model's output has been through: "normalised" is probabilities that no final softmax made.
Link = Literal["none", "softmax", "sigmoid", "normalised"]

RESHAPING_OPS = ("Identity", "Reshape", "Squeeze", "ExpandDims", "EnsureShape")
_SMALLEST_PROBABILITY = 1e-7  # Keras's.


@dataclass(frozen=True)
class Objective:
    """A task's loss, accuracy and predictions, as TensorFlow ops."""

    task: Task
    link: Link
    label_shape: tuple[int, ...]
    classes: int | None
    compiled: CompiledLoss | None = None  # In place of the task's own loss.
    class_weights: tuple[float, ...] = ()

    def scores(self, outputs: tf.Tensor) -> tf.Tensor:
        """The logits behind a model's outputs, or for regression the outputs themselves."""
        if self.task == "regression" or self.link == "none":
            return outputs
        if self.link == "normalised":
            return tf.math.log(tf.clip_by_value(outputs, _SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY))
        return tf.reshape(final_op(outputs).inputs[0], tf.shape(outputs))

    def predictions(self, scores: tf.Tensor) -> tf.Tensor:
        if self.task == "regression":
            return scores
        return tf.sigmoid(scores) if self.task == "binary" else tf.nn.softmax(scores)

    def counted(self, y: tf.Tensor) -> tf.Tensor:
        """Gives 1 for each label and 0 for padding. As in `losses` and `hits`, each example has a row."""
        y = tf.cast(self._in_rows(y), tf.float32)
        return tf.minimum(tf.abs(y - PADDING_TOKEN), 1) if self.task == "tokens" else tf.ones_like(y)

    def losses(self, outputs: tf.Tensor, y: tf.Tensor, batch_size: tf.Tensor | float) -> tf.Tensor:
        """The loss of each label. One that is given for a whole example stands for each of its labels."""
        if self.compiled is None:
            return self._task_losses(self.scores(outputs), y)
        if self.task in ("regression", "binary"):
            y = tf.reshape(y, [-1, *outputs.shape[1:]])
        losses, labels = self.compiled(outputs, y, batch_size), math.prod(self.label_shape)
        if losses.shape[1:].num_elements() == labels:
            return self._in_rows(losses)
        means = tf.reduce_mean(tf.reshape(losses, [tf.shape(y)[0], -1]), 1, keepdims=True)
        return tf.tile(means, [1, labels])

    def training_losses(self, outputs: tf.Tensor, y: tf.Tensor, batch_size: tf.Tensor | float) -> tf.Tensor:
        """As in Keras, class weights count in training and not in evaluation."""
        losses = self.losses(outputs, y, batch_size)
        return losses * tf.gather(self.class_weights, self._in_rows(y)) if self.class_weights else losses

    def _task_losses(self, scores: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        if self.task == "regression":
            return tf.square(self._in_rows(scores) - self._in_rows(y))
        if self.task == "binary":
            logits = self._in_rows(scores)
            return tf.nn.softplus(logits) - logits * tf.cast(self._in_rows(y), tf.float32)
        logits = tf.reshape(scores, [-1, self.classes])
        return self._in_rows(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.reshape(y, [-1]), logits))

    def hits(self, scores: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        if self.task == "regression":
            return tf.zeros_like(self._in_rows(y))
        guess = tf.cast(scores > 0, tf.int32) if self.task == "binary" else tf.argmax(scores, -1, tf.int32)
        return tf.cast(self._in_rows(guess) == self._in_rows(y), tf.float32)

    def _in_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tensor, [-1, math.prod(self.label_shape)])


def final_op(outputs: tf.Tensor) -> tf.Operation:
    """The last op that changed the values of `outputs`."""
    op = outputs.op
    while op.type in RESHAPING_OPS:
        op = op.inputs[0].op
    return op


def find_link(last_op: str, outputs: Array) -> Link:
    if last_op in ("Softmax", "Sigmoid"):
        return "softmax" if last_op == "Softmax" else "sigmoid"
    is_distribution = outputs.ndim > 1 and outputs.min() >= 0 and np.allclose(outputs.sum(-1), 1, atol=1e-4)
    return "normalised" if is_distribution and outputs.shape[-1] > 1 else "none"


def choose_objective(
    task: Task | None,
    link: Link,
    output_shape: tuple[int, ...],
    y: Array,
    *,
    reads_tokens: bool,
    loss: CompiledLoss | None,
) -> Objective:
    """The objective for outputs of `output_shape` (one example's) and the labels `y`. `task` overrides."""
    if y.dtype.kind not in "biuf" or not np.isfinite(y).all():
        raise PocketfedError("the labels must be finite numbers")
    labels = math.prod(y.shape[1:])
    label_per_output = labels == math.prod(output_shape)
    if loss and loss.is_of_quantities and link == "none" and label_per_output:
        task = task or "regression"
    task = task or _guess_task(link, output_shape, y, label_per_output, reads_tokens)
    if task in ("regression", "binary"):
        fits, label_shape = label_per_output, () if output_shape == (1,) else output_shape
    else:
        fits, label_shape = labels == math.prod(output_shape[:-1]) and not label_per_output, output_shape[:-1]
    if not fits:
        raise PocketfedError(
            f"the model's output of shape {output_shape} does not suit {task} "
            f"with labels of shape {y.shape[1:]}"
        )
    if task == "regression":
        return Objective(task, link, label_shape, None, loss and loss.for_task(task, output_shape, link))

    if task == "binary" and link in ("softmax", "normalised"):
        raise PocketfedError("a binary model must end in a sigmoid or in no activation, not in a softmax")
    if task != "binary" and link == "sigmoid":
        raise PocketfedError(
            "a model that picks one class must end in a softmax or no activation, not a sigmoid"
        )
    classes = 2 if task == "binary" else output_shape[-1]
    if (y != np.round(y.astype(np.float64))).any():
        raise PocketfedError(f"{task} needs whole numbers as labels, and some have a fraction")
    if not 0 <= y.min() <= y.max() < classes:
        raise PocketfedError(
            f"the model tells {classes} classes apart, "
            f"but the labels run from {int(y.min())} to {int(y.max())}"
        )
    return Objective(task, link, label_shape, classes, loss and loss.for_task(task, output_shape, link))


def _guess_task(
    link: Link, output_shape: tuple[int, ...], y: Array, label_per_output: bool, reads_tokens: bool
) -> Task:
    is_sequence = reads_tokens and len(output_shape) == 2 and output_shape[0] > 1
    task = guess_task(y, reads_tokens=is_sequence, label_per_output=label_per_output)
    one_hot = task == "binary" and y.ndim > 1 and y.shape[-1] > 1 and (y.sum(-1) == 1).all()
    if one_hot and link != "sigmoid":
        raise PocketfedError("the labels are one-hot: give each example's class as one number, y.argmax(-1)")
    if label_per_output and link == "softmax" and output_shape[-1] == 1:
        raise PocketfedError(
            "a softmax over one output is always 1: use a sigmoid, or one output for each class"
        )
    return task
