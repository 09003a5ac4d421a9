"""Inspects and traces a Keras model once, and trains and evaluates it in TensorFlow."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from pocketfed.core.arrays import Array, Examples, Vector
from pocketfed.core.errors import PocketfedError
from pocketfed.core.experiment import refuse_unused_options
from pocketfed.core.settings import ModelSettings, Task, TrainingSettings
from pocketfed.models.training.archive import archive_model
from pocketfed.models.training.class_weights import by_class
from pocketfed.models.training.compile_args import compiled_losses, refuse_own_training, with_optimizer
from pocketfed.models.training.faults import reporting_faults
from pocketfed.models.training.inspection import inspect_model
from pocketfed.models.training.loading import build_model, seeded
from pocketfed.models.training.optimizers import STATE, constraints_of, trace_optimizer
from pocketfed.models.training.project import Project
from pocketfed.models.training.routing import Routes, Routing
from pocketfed.models.training.stateless import refusal, trainable_batch_norms
from pocketfed.models.training.step import TRACING, trace_scoring, trace_step
from pocketfed.runtime.schema import Schema

# TensorFlow takes larger batches in parts of this many rows, so that its memory stays bounded too.
_MAX_ROWS = 256

SPLIT_BATCH_NORM = "needs each batch whole, but {}; use GroupNormalization or LayerNormalization, or {}"


class Learner:
    """Holds a model's traced training step and evaluation, which never touch the Keras variables."""

    project: Project | None = None

    def __init__(
        self,
        keras_model: keras.Model,
        training: TrainingSettings,
        sample: Examples,
        task: Task | None = None,
        *,
        schema: Schema | None = None,
        routes: Routes | None = None,
        use_compile: bool = True,
        weights: Sequence[Array] | None = None,
    ) -> None:
        """`training.class_weight` must be a table by now. `self.training` has all else filled in."""
        if use_compile:
            refuse_own_training(keras_model)
        losses = compiled_losses(keras_model) if use_compile else {}
        compiled = keras_model.optimizer if use_compile and keras_model.compiled else None
        self.training = with_optimizer(training, compiled)
        if training.optimizer is None:
            refuse_unused_options(dataclasses.replace(training, optimizer=self.training.optimizer))
        schema, self._own_model = schema or Schema(), keras_model
        routing = Routing(keras_model, schema, routes)
        self.keras_model = keras_model = routing.flat_model(losses, sample.x)
        if weights is not None:
            _set_weights(keras_model, weights)
        self.spec, self.objective = inspect_model(
            keras_model,
            sample,
            task=task,
            batch_size=training.batch_size,
            loss=losses.get(routing.main_output),
        )
        self.spec = dataclasses.replace(self.spec, extra_outputs=routing.extra_outputs)
        if isinstance(training.class_weight, dict):
            class_weights = by_class(training.class_weight, schema.label_names, self.spec)
            self.objective = dataclasses.replace(self.objective, class_weights=class_weights)
        self.optimizer = None
        if self.spec.has_constraints or not self.training.is_plain_sgd:
            self.optimizer = trace_optimizer(self.spec, self.training, constraints_of(keras_model))
        self.initial_weights: list[Array] = [np.asarray(weight) for weight in keras_model.get_weights()]
        self.step = trace_step(keras_model, self.spec, self.objective)
        self.scoring = trace_scoring(keras_model, self.spec, self.objective)
        self.batch_norms = trainable_batch_norms(keras_model)
        if self.batch_norms and training.batch_size == "full":
            reason = SPLIT_BATCH_NORM.format('batch_size = "full" is taken in parts', "a fixed batch size")
            raise refusal(self.batch_norms[0], reason)

    def initial_state(self) -> dict[str, tf.Tensor]:
        """The optimizer's state at the start of a round."""
        inputs = self.optimizer.inputs if self.optimizer else {}
        return {name: tf.zeros(each.shape) for name, each in inputs.items() if name.startswith(STATE)}

    def train_epoch(
        self,
        weights: tf.Tensor,
        anchor: tf.Tensor,
        x: tf.Tensor,
        y: tf.Tensor,
        learning_rate: tf.Tensor,
        proximal: tf.Tensor,
        seed: tf.Tensor,
        state: dict[str, tf.Tensor] | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
        """Train on `x` and `y` in order. Returns the weights, the summed loss and the optimizer's state."""
        rate = tf.convert_to_tensor(learning_rate, tf.float32)
        x, y = tf.convert_to_tensor(x), tf.convert_to_tensor(y)
        examples = tf.shape(x)[0]
        batch_size = tf.maximum(examples, 1) if self.spec.batch_size == "full" else self.spec.batch_size
        max_rows = batch_size if self.batch_norms else _MAX_ROWS
        fixed = self._named("anchor", self._split(anchor)) | {
            # At a rate of -1 the step gives the gradient itself.
            "learning_rate": tf.constant(-1.0) if self.optimizer else rate,
            "proximal": tf.convert_to_tensor(proximal, tf.float32),
        }

        def train_batch(
            start: tf.Tensor, tensors: list[tf.Tensor], loss_sum: tf.Tensor, state: dict[str, tf.Tensor]
        ) -> Sequence[object]:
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
            updates, state = self._optimize(tensors, sums[1:], rate, state)
            return end, _add(tensors, updates), loss_sum + sums[0] * tf.cast(end - start, tf.float32), state

        _, tensors, loss_sum, state = tf.while_loop(
            lambda start, *_: start < examples,
            train_batch,
            (tf.constant(0), self._split(weights), tf.constant(0.0), state or self.initial_state()),
            parallel_iterations=1,
        )
        return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0), loss_sum, state

    def _optimize(
        self, weights: list[tf.Tensor], steps: list[tf.Tensor], rate: tf.Tensor, state: dict[str, tf.Tensor]
    ) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """The updates and the next state, from what `step` gave for a whole batch."""
        if self.optimizer is None:
            return steps, state
        inputs = self._named("weight", weights) | self._named("gradient", steps) | state
        outputs = self.optimizer(inputs | {"learning_rate": rate, "ends_batch": tf.constant(1.0)})
        updates = [outputs.get(name, own) for name, own in self._named("update", steps).items()]
        return updates, {name: tf.ensure_shape(outputs[name], each.shape) for name, each in state.items()}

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
        return archive_model(self._own_model, self.scoring)

    def _split(self, vector: tf.Tensor) -> list[tf.Tensor]:
        tensors = [self.spec.tensors[index] for index in self.spec.layout()]
        pieces = tf.split(vector, [tensor.size for tensor in tensors])
        return [tf.reshape(piece, tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]

    def _named(self, prefix: str, tensors: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        return {
            f"{prefix}_{index}": tensor for index, tensor in zip(self.spec.layout(), tensors, strict=True)
        }


def build_learner(
    model: ModelSettings,
    training: TrainingSettings,
    *,
    folder: Path,
    sample: Examples,
    schema: Schema | None = None,
    weights: Sequence[Array] | None = None,
) -> Learner:
    """Build and trace an experiment's model. `sample` is training data that shows the labels' range."""
    project = None if model.file is None else Project(folder / model.source[0])
    own_code = project.active() if project else contextlib.nullcontext()
    with own_code, TRACING, seeded(training.seed), reporting_faults(model, folder):
        learner = Learner(
            build_model(model, project),
            training,
            sample,
            model.trained_task,
            schema=schema,
            routes=model.inputs,
            use_compile=model.use_compile,
            weights=weights,
        )
    learner.project = project
    return learner


def _set_weights(model: keras.Model, weights: Sequence[Array]) -> None:
    own, given = ([tuple(each.shape) for each in tensors] for tensors in (model.weights, weights))
    if own != given:
        found, wanted = next(pair for pair in itertools.zip_longest(own, given) if pair[0] != pair[1])
        raise PocketfedError(
            f"the model has other layers than the one in model.start_from: it has {len(own)} weight tensors "
            f"and that has {len(given)}, and the first shapes that differ are {found} and {wanted}"
        )
    model.set_weights(weights)


def _add(left: Sequence[tf.Tensor], right: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tf.ensure_shape(a + b, a.shape) for a, b in zip(left, right, strict=True)]
