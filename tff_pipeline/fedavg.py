"""Federated averaging (McMahan et al., 2017) as TFF computations. This is the algorithm's definition."""

import functools
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from pocketfed.core.settings import ServerSettings, Settings
from pocketfed.models.training.learner import Learner
from pocketfed.tff_pipeline.tff_import import tff

_ADAPTIVE_RATE = 0.01
# The second moment's decay and the degree of adaptivity of Reddi et al., "Adaptive Federated Optimization".
_BETA_2, _EPSILON = 0.99, 1e-3


class ServerState(NamedTuple):
    """`weights` is one vector: the trainable tensors, then the statistics."""

    weights: Any
    optimizer: Any
    rounds_done: Any


class ClientReport(NamedTuple):
    delta: Any
    loss: Any
    examples: Any


class FedAvg:
    def __init__(self, learner: Learner, settings: Settings) -> None:
        self._learner, self._training, self.spec = learner, settings.training, learner.spec
        self.optimizer = server_optimizer(settings.server)
        self._vector = tff.TensorType(np.float32, [self.spec.size])
        optimizer_state = self.optimizer.initialize(tf.TensorSpec([self.spec.trainable_size]))
        self.initial_optimizer = OrderedDict((name, _array(value)) for name, value in optimizer_state.items())
        slots = OrderedDict((k, tff.TensorType(v.dtype, v.shape)) for k, v in self.initial_optimizer.items())
        self.state_type = tff.to_type(ServerState(self._vector, slots, np.int32))

    def step(self, weights: tf.Tensor, optimizer: Any, mean: tf.Tensor) -> tuple[tf.Tensor, Any]:
        """The server's update. The mean change stands in for a gradient; statistics simply take it."""
        sizes = [self.spec.trainable_size, self.spec.size - self.spec.trainable_size]
        if sizes[1] == 0:
            optimizer, weights = self.optimizer.next(optimizer, weights, -mean)
            return weights, optimizer
        (trainable, statistics), (descent, change) = tf.split(weights, sizes), tf.split(mean, sizes)
        optimizer, trainable = self.optimizer.next(optimizer, trainable, -descent)
        return tf.concat([trainable, statistics + change], axis=0), optimizer

    @functools.cached_property
    def server_update(self) -> tff.Computation:
        @tff.tensorflow.computation(self.state_type, self._vector)
        def update(state: ServerState, mean: tf.Tensor) -> ServerState:
            return ServerState(*self.step(state.weights, state.optimizer, mean), state.rounds_done + 1)

        return update

    @functools.cached_property
    def next(self) -> tff.Computation:
        """A whole round. A client's data is a sequence of stretches to train on, each in its own order."""
        spec, training = self.spec, self._training
        stretch = OrderedDict(
            x=tff.TensorType(np.dtype(spec.input_dtype), [None, *spec.input_shape]),
            y=tff.TensorType(np.dtype(spec.label_dtype), [None, *spec.label_shape]),
            seed=tff.TensorType(np.int32),
        )

        @tff.tensorflow.computation(self._vector, np.int32, tff.SequenceType(stretch))
        @tf.function(autograph=False)
        def client_work(start: tf.Tensor, rounds_done: tf.Tensor, data: tf.data.Dataset) -> ClientReport:
            rate = training.rate_in(1) * training.learning_rate_decay ** tf.cast(rounds_done, tf.float32)

            def train(totals: Any, part: Any) -> Any:
                weights, loss_sum, seen, state = totals
                weights, loss, state = self._learner.train_epoch(
                    weights, start, part["x"], part["y"], rate, training.proximal, part["seed"], state
                )
                return weights, loss_sum + loss, seen + tf.cast(tf.shape(part["x"])[0], tf.float32), state

            weights, loss_sum, seen, _ = data.reduce((start, 0.0, 0.0, self._learner.initial_state()), train)
            return ClientReport(weights - start, tf.math.divide_no_nan(loss_sum, seen), seen)

        @tff.federated_computation(
            tff.FederatedType(self.state_type, tff.SERVER),
            tff.FederatedType(tff.SequenceType(stretch), tff.CLIENTS),
        )
        def next_round(state: Any, data: Any) -> Any:
            weights, rounds_done = (
                tff.federated_broadcast(state.weights),
                tff.federated_broadcast(state.rounds_done),
            )
            reports = tff.federated_map(client_work, (weights, rounds_done, data))
            state = tff.federated_map(
                self.server_update, (state, tff.federated_mean(reports.delta, reports.examples))
            )
            metrics = tff.federated_zip(
                OrderedDict(train_loss=tff.federated_mean(reports.loss, reports.examples))
            )
            return tff.learning.templates.LearningProcessOutput(state, metrics)

        return next_round


def weighted_mean(size: int) -> tff.Computation:
    """The mean of `next` alone, for clients that train outside TensorFlow. It has no state."""

    @tff.federated_computation(
        tff.FederatedType((), tff.SERVER),
        tff.FederatedType((tff.TensorType(np.float32, [size]), np.float32), tff.CLIENTS),
    )
    def mean(state: Any, reports: Any) -> Any:
        return state, tff.federated_mean(reports[0], reports[1])

    return mean


def server_optimizer(server: ServerSettings) -> tff.learning.optimizers.Optimizer:
    optimizers = tff.learning.optimizers
    if server.optimizer in ("sgd", "momentum"):
        momentum = server.momentum if server.optimizer == "momentum" else None
        return optimizers.build_sgdm(server.learning_rate or 1.0, momentum or None)
    build = optimizers.build_adam if server.optimizer == "adam" else optimizers.build_yogi
    return build(server.learning_rate or _ADAPTIVE_RATE, server.momentum, _BETA_2, _EPSILON)


def _array(value: Any) -> Any:
    return tf.convert_to_tensor(value).numpy()[...]
