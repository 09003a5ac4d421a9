"""The reference for checking compiled graphs: a step by `tf.GradientTape` on the model's own variables."""

from collections.abc import Sequence
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from pocketfed.core.arrays import Examples, Vector
from pocketfed.core.errors import PocketfedError
from pocketfed.models.training.compile_args import keras_optimizer
from pocketfed.models.training.learner import Learner
from pocketfed.models.training.noise import seeded_noise
from pocketfed.models.training.stateless import call_model
from pocketfed.models.training.step import TRACING


@dataclass(frozen=True, eq=False)
class KerasStep:
    loss: float
    gradient: Vector  # Of the trainable tensors.
    statistics_change: Vector


class Reference:
    """Differentiates the first batch of the epoch with `seed`, and leaves the weights as they were."""

    def __init__(self, learner: Learner, seed: int) -> None:
        self._model, self._spec = model, spec = learner.keras_model, learner.spec
        self._learner, objective = learner, learner.objective
        trainable = [
            model.weights[index].value for index in spec.layout() if spec.tensors[index].role == "trainable"
        ]

        def differentiate(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
            with tf.GradientTape() as tape, seeded_noise(tf.constant([seed, 0, 0]), tf.shape(x)[0]):
                outputs = call_model(model, x, training=True)
                losses = objective.training_losses(outputs, y, tf.cast(tf.shape(x)[0], tf.float32))
                counted = objective.counted(y)
                loss = tf.reduce_sum(losses * counted) / tf.reduce_sum(counted)
                loss += sum(tf.reduce_sum(penalty) for penalty in model.losses)
            gradients = tape.gradient(loss, trainable, unconnected_gradients="zero")
            return loss, [tf.reshape(gradient, [-1]) for gradient in gradients]

        with TRACING:
            specs = (learner.step.inputs[name] for name in "xy")
            self._differentiate = tf.function(differentiate, autograph=False).get_concrete_function(*specs)

    def step(self, weights: Vector, batch: Examples) -> KerasStep:
        model, spec = self._model, self._spec
        before = model.get_weights()
        try:
            model.set_weights(spec.unflatten(weights, before))
            loss, gradients = self._differentiate(
                tf.constant(batch.x, spec.input_dtype), tf.constant(batch.y, spec.label_dtype)
            )
            statistics_change = (spec.flatten(model.get_weights()) - weights)[spec.trainable_size :]
        except tf.errors.InvalidArgumentError as error:  # Such as an id beyond an Embedding's table.
            reason = error.message.strip().splitlines()[-2:][0][:200]
            raise PocketfedError(f"the model failed on this data: {reason}") from error
        finally:
            model.set_weights(before)
        return KerasStep(float(loss), np.concatenate(gradients), statistics_change)

    def train(
        self, start: Vector, batches: Sequence[Examples], *, learning_rate: float, proximal: float
    ) -> Vector:
        """The change to the weights after a step on each batch, by Keras's own optimizer."""
        spec, size = self._spec, self._spec.trainable_size
        optimizer = self._learner.optimizer and keras_optimizer(self._learner.training, learning_rate)
        variables = {
            index: keras.Variable(tensor, name="weight")
            for index, tensor in spec.unpack(start).items()
            if optimizer and spec.tensors[index].role == "trainable"
        }
        for index, variable in variables.items():
            variable.constraint = self._model.weights[index].constraint
        weights = start.copy()
        for batch in batches:
            step = self.step(weights, batch)
            gradient = step.gradient + np.float32(proximal) * (weights - start)[:size]
            if optimizer:
                tensors = spec.unpack(np.concatenate([gradient, step.statistics_change]))
                optimizer.apply([tf.constant(tensors[at]) for at in variables], list(variables.values()))
                weights[:size] = np.concatenate([each.numpy().ravel() for each in variables.values()])
            else:
                weights[:size] -= np.float32(learning_rate) * gradient
            weights[size:] += step.statistics_change
        return weights - start
