"""The coordinator's running weighted mean. The simulator uses TFF's, against which this one is tested."""

import numpy as np
from numpy.typing import NDArray

from pocketfed.core.arrays import Vector

_BLOCK = 2**15


class RunningMean:
    """Sums in float64, so that the order in which updates arrive hardly ever shows in the result."""

    def __init__(self, size: int) -> None:
        self._sum = np.zeros(size, np.float64)
        self._loss_sum = 0.0
        self._weight = 0.0

    def add(self, update: Vector, *, loss: float, weight: float) -> None:
        for start in range(0, len(update), _BLOCK):  # A block's products stay in the cache.
            block = slice(start, start + _BLOCK)
            self._sum[block] += np.multiply(update[block], weight, dtype=np.float64)
        self._loss_sum += weight * loss
        self._weight += weight

    def total(self) -> NDArray[np.float64]:
        return self._sum

    def update(self) -> Vector:
        return (self._sum / self._weight).astype(np.float32)

    def loss(self) -> float:
        return self._loss_sum / self._weight
