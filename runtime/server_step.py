"""The server's update, run from a plan's server.tflite."""

from pocketfed.core.arrays import Vector
from pocketfed.runtime.litert import load_interpreter

OptimizerState = dict[str, Vector]


class ServerStep:
    def __init__(self, graph: bytes) -> None:
        self._interpreter = load_interpreter(graph)
        self._step = self._interpreter.get_signature_runner()

    def apply(
        self, weights: Vector, optimizer: OptimizerState, mean: Vector
    ) -> tuple[Vector, OptimizerState]:
        results = self._step(weights=weights, mean=mean, **optimizer)
        return results["weights"], {name: results[name] for name in optimizer}
