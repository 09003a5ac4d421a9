"""Inspects and traces a Keras model once, and trains and evaluates it in TensorFlow."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from pocketfed.core.arrays import Array, Examples, Vector
from pocketfed.core.settings import ModelSettings, Task, TrainingSettings
from pocketfed.models.training.archive import archive_model
from pocketfed.models.training.faults import reporting_faults
from pocketfed.models.training.inspection import inspect_model
from pocketfed.models.training.loading import build_model, seeded
from pocketfed.models.training.project import Project
from pocketfed.models.training.stateless import refusal, trainable_batch_norms
from pocketfed.models.training.step import TRACING, trace_scoring, trace_step

# TensorFlow takes larger batches in parts of this many rows, so that its memory stays bounded too.
_MAX_ROWS = 256

SPLIT_BATCH_NORM = "needs each batch whole, but {}; use GroupNormalization or LayerNormalization, or {}"


class Learner:
    """Holds a model's traced training step and evaluation, which never touch the Keras variables."""

    project: Project | None = None

    def __init__(
        self, keras_model: keras.Model, training: TrainingSettings, sample: Examples, task: Task | None = None
    ) -> None:
        self.keras_model = keras_model
        self.training = training
        self.spec, self.objective = inspect_model(
            keras_model, sample, task=task, batch_size=training.batch_size
        )
        self.initial_weights: list[Array] = [np.asarray(weight) for weight in keras_model.get_weights()]
        self.step = trace_step(keras_model, self.spec, self.objective)
        self.scoring = trace_scoring(keras_model, self.spec, self.objective)
        self.batch_norms = trainable_batch_norms(keras_model)
        if self.batch_norms and training.batch_size == "full":
            reason = SPLIT_BATCH_NORM.format('batch_size = "full" is taken in parts', "a fixed batch size")
            raise refusal(self.batch_norms[0], reason)

    def train_epoch(
        self,
        weights: tf.Tensor,
        anchor: tf.Tensor,
        x: tf.Tensor,
        y: tf.Tensor,
        learning_rate: tf.Tensor,
        proximal: tf.Tensor,
        seed: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Run SGD over `x` and `y` in order. Returns the new weights, and the loss summed over examples."""
        x, y = tf.convert_to_tensor(x), tf.convert_to_tensor(y)
        examples = tf.shape(x)[0]
        batch_size = tf.maximum(examples, 1) if self.spec.batch_size == "full" else self.spec.batch_size
        max_rows = batch_size if self.batch_norms else _MAX_ROWS
        fixed = self._named("anchor", self._split(anchor)) | {
            "learning_rate": tf.convert_to_tensor(learning_rate, tf.float32),
            "proximal": tf.convert_to_tensor(proximal, tf.float32),
        }

        def train_batch(start: tf.Tensor, tensors: list[tf.Tensor], loss_sum: tf.Tensor) -> Sequence[object]:
            end = tf.minimum(start + batch_size, examples)
            count = tf.reduce_sum(self.objective.counted(y[start:end]))

            def part(first: tf.Tensor) -> list[tf.Tensor]:
                last = tf.minimum(first + max_rows, end)
                rows = {
                    "x": x[first:last],
                    "y": y[first:last],
                    "mask": tf.ones([last - first]),
                    "count": count,
                }
                place = {"seed": tf.stack([seed, start // batch_size, first - start])}
                outputs = self.step(fixed | self._named("weight", tensors) | rows | place)
                return [outputs["loss"], *(outputs[f"update_{index}"] for index in self.spec.layout())]

            sums = part(start)
            if self.spec.batch_size == "full" or self.spec.batch_size > max_rows:
                _, sums = tf.while_loop(
                    lambda first, _: first < end,
                    lambda first, sums: (first + max_rows, _add(sums, part(first))),
                    (start + max_rows, sums),
                    parallel_iterations=1,
                )
            return end, _add(tensors, sums[1:]), loss_sum + sums[0] * tf.cast(end - start, tf.float32)

        _, tensors, loss_sum = tf.while_loop(
            lambda start, *_: start < examples,
            train_batch,
            (tf.constant(0), self._split(weights), tf.constant(0.0)),
            parallel_iterations=1,
        )
        return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0), loss_sum

    def evaluate(self, weights: Vector, examples: Examples) -> dict[str, Array]:
        """Each example's summed `loss` and its number of `correct` labels."""
        self.spec.check_vector(weights)
        tensors = self._named("weight", self._split(weights))
        parts = (
            examples.take(slice(start, start + _MAX_ROWS)) for start in range(0, len(examples), _MAX_ROWS)
        )
        scores = [self.scoring(tensors | vars(part)) for part in parts]
        return {name: np.concatenate([each[name] for each in scores]) for name in ("loss", "correct")}

    def own_code(self) -> contextlib.AbstractContextManager[None]:
        """Call the Keras model within this, since its layers may import the modules beside its file."""
        return self.project.active() if self.project else contextlib.nullcontext()

    def save_keras(self) -> bytes:
        """The model as a .keras file that also holds what `package_model` needs to do without its code."""
        return archive_model(self.keras_model, self.scoring)

    def _split(self, vector: tf.Tensor) -> list[tf.Tensor]:
        tensors = [self.spec.tensors[index] for index in self.spec.layout()]
        pieces = tf.split(vector, [tensor.size for tensor in tensors])
        return [tf.reshape(piece, tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]

    def _named(self, prefix: str, tensors: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        return {
            f"{prefix}_{index}": tensor for index, tensor in zip(self.spec.layout(), tensors, strict=True)
        }


def build_learner(
    model: ModelSettings, training: TrainingSettings, *, folder: Path, sample: Examples
) -> Learner:
    """Build and trace an experiment's model. `sample` is training data that shows the labels' range."""
    project = None if model.file is None else Project(folder / model.source[0])
    own_code = project.active() if project else contextlib.nullcontext()
    with own_code, TRACING, seeded(training.seed), reporting_faults(model, folder):
        learner = Learner(build_model(model, project), training, sample, model.task)
    learner.project = project
    return learner


def _add(left: Sequence[tf.Tensor], right: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tf.ensure_shape(a + b, a.shape) for a, b in zip(left, right, strict=True)]
