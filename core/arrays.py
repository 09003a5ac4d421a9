"""The kinds of array that everything passes around, and labelled examples held in memory."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Vector = NDArray[np.float32]  # A model's weights, or a change to them.
Words = NDArray[np.uint32]  # A vector in fixed point, for secure aggregation.


def is_float32(number: float) -> bool:
    """Whether it is finite even in single precision, so that no sum of such numbers overflows a double."""
    return abs(number) < 3.4e38


def norm(vector: Vector) -> float:
    # einsum keeps off the BLAS thread pool, and sums in float64 so that a finite vector has a finite norm.
    return math.sqrt(np.einsum("i,i", vector, vector, dtype=np.float64))


@dataclass(frozen=True, eq=False)
class Examples:
    """Inputs `x` and labels `y`, one example along the first axis of each."""

    x: Array
    y: Array

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Array | slice) -> "Examples":
        return Examples(self.x[rows], self.y[rows])
