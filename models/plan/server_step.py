"""The server optimizer's step, run from a plan's server.tflite."""

import numpy as np

from pocketfed.models.data.examples import Vector
from pocketfed.models.plan.litert import load_interpreter

OptimizerState = dict[str, Vector]


class ServerStep:
    def __init__(self, graph: bytes, trainable_size: int) -> None:
        self._interpreter = load_interpreter(graph)
        self._step = self._interpreter.get_signature_runner("step")
        self._trainable_size = trainable_size

    def apply(
        self, weights: Vector, optimizer: OptimizerState, mean: Vector
    ) -> tuple[Vector, OptimizerState]:
        cut = self._trainable_size
        results = self._step(weights=weights[:cut], delta=mean[:cut], **optimizer)
        statistics = weights[cut:] + mean[cut:]
        return np.concatenate([results["weights"], statistics]), {name: results[name] for name in optimizer}
