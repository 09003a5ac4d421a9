"""The server's update as server.tflite, so that a coordinator runs TFF's optimizers without TensorFlow."""

from collections import OrderedDict
from typing import Any

import numpy as np
import tensorflow as tf

from pocketfed.runtime.manifest import OptimizerSlot
from pocketfed.tff_pipeline.fedavg import FedAvg


def optimizer_slots(fedavg: FedAvg) -> tuple[OptimizerSlot, ...]:
    state = fedavg.initial_optimizer
    return tuple(
        OptimizerSlot(name, np.size(value), float(np.ravel(value)[0])) for name, value in state.items()
    )


def compile_server(fedavg: FedAvg) -> bytes:
    """Every input is a float32 vector, because a scalar crashes LiteRT's signature runner on aarch64."""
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
