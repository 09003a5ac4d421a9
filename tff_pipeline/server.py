"""The server's half of FedAvg on arrays: run by TFF in the simulator, and compiled for a coordinator."""

import functools
from collections import OrderedDict
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pocketfed.core.arrays import Vector
from pocketfed.federated.backend import Accumulator
from pocketfed.runtime.litert import OptimizerState
from pocketfed.runtime.manifest import OptimizerSlot
from pocketfed.tff_pipeline.fedavg import FedAvg, weighted_mean
from pocketfed.tff_pipeline.in_process import Round, flat_function


class TffServer:
    """Runs TFF's mean and TFF's server update in this process."""

    def __init__(self, fedavg: FedAvg) -> None:
        self._update, self._slots = flat_function(fedavg.server_update), fedavg.initial_optimizer
        self._mean = functools.cache(lambda size: Round(weighted_mean(size)))

    def accumulator(self, size: int) -> Accumulator:
        return _TffMean(self._mean(size))

    def step(self, weights: Vector, optimizer: OptimizerState, mean: Vector) -> tuple[Vector, OptimizerState]:
        slots = (
            optimizer[name].reshape(like.shape).astype(like.dtype, copy=False)
            for name, like in self._slots.items()
        )
        weights, *state, _ = map(np.asarray, self._update([weights, *slots, 0, mean]))
        return weights, {
            name: slot.astype(np.float32, copy=False).ravel()
            for name, slot in zip(self._slots, state, strict=True)
        }


class _TffMean:
    def __init__(self, computation: Round) -> None:
        self._aggregation = computation.begin([])

    def add(self, vector: Vector, weight: float) -> None:
        self._aggregation.add(vector, weight)

    def mean(self) -> NDArray[np.float64]:
        return np.asarray(self._aggregation.finish()[0], np.float64)


def optimizer_slots(fedavg: FedAvg) -> tuple[OptimizerSlot, ...]:
    state = fedavg.initial_optimizer
    return tuple(
        OptimizerSlot(name, np.size(value), float(np.ravel(value)[0])) for name, value in state.items()
    )


def compile_server(fedavg: FedAvg) -> bytes:
    """Makes server.tflite, with which a coordinator runs TFF's optimizers without TensorFlow.

    Every input is a float32 vector, because a scalar crashes LiteRT's signature runner on aarch64.
    """
    like = fedavg.initial_optimizer

    def step(**inputs: tf.Tensor) -> dict[str, Any]:
        state = OrderedDict(
            (name, tf.cast(tf.reshape(inputs[name], np.shape(value)), value.dtype))
            for name, value in like.items()
        )
        weights, state = fedavg.step(inputs["weights"], state, inputs["mean"])
        return {"weights": weights} | {k: tf.reshape(tf.cast(v, tf.float32), [-1]) for k, v in state.items()}

    sizes = dict.fromkeys(("weights", "mean"), fedavg.spec.size) | {k: np.size(v) for k, v in like.items()}
    module = tf.Module()
    module.step = tf.function(step, autograph=False)
    function = module.step.get_concrete_function(**{k: tf.TensorSpec([n], name=k) for k, n in sizes.items()})
    return bytes(tf.lite.TFLiteConverter.from_concrete_functions([function], module).convert())
