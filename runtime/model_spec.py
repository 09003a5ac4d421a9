"""What a device must know about a model in order to train it without seeing its code."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pocketfed.core.arrays import Array, Vector
from pocketfed.core.errors import PocketfedError
from pocketfed.core.records import Count, Whole, since
from pocketfed.core.settings import BatchSize, Task

Role = Literal["trainable", "frozen", "statistic"]

PADDING_TOKEN = 0


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[Whole, ...]
    role: Role

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class ExtraOutput:
    """An output beside the main one. Its labels are the column or the array of the same name."""

    name: str
    task: Task
    loss: str | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model's tensors in the order of Keras's `get_weights()`, and the form of one example.

    Weights travel as one float32 vector: the trainable tensors, then the statistics. Frozen tensors are
    constants inside the graphs.
    """

    tensors: tuple[TensorSpec, ...]
    task: Task
    input_shape: tuple[Count, ...]
    label_shape: tuple[Count, ...]
    input_dtype: Literal["float32", "int32"] = "float32"
    classes: Count | None = None
    vocabulary: Count | None = None
    batch_size: BatchSize = 10
    loss: str | None = since(2, None)  # The name of the loss from `compile()`, unless it is the task's own.
    has_constraints: bool = since(2, False)  # Then the graph takes `ends_batch`, even under plain SGD.
    extra_outputs: tuple[ExtraOutput, ...] = since(2, ())

    @property
    def label_dtype(self) -> Literal["float32", "int32"]:
        return "float32" if self.task == "regression" else "int32"

    @property
    def trainable_size(self) -> int:
        return sum(tensor.size for tensor in self.tensors if tensor.role == "trainable")

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors if tensor.role != "frozen")

    def layout(self) -> dict[int, slice]:
        """Where each tensor lies in the vector, keyed by its index in `tensors`, in the vector's order."""
        places, start = {}, 0
        for role in ("trainable", "statistic"):
            for index, tensor in enumerate(self.tensors):
                if tensor.role == role:
                    places[index] = slice(start, start + tensor.size)
                    start += tensor.size
        return places

    def flatten(self, weights: Sequence[Array]) -> Vector:
        """The vector for a full `get_weights()` list."""
        self._check_tensors(weights)
        return np.concatenate([np.ravel(weights[index]) for index in self.layout()], dtype=np.float32)

    def unflatten(self, vector: Vector, like: Sequence[Array]) -> list[Array]:
        """A full `get_weights()` list, with the frozen tensors taken from `like`."""
        tensors = self.unpack(vector)
        self._check_tensors(like)
        return [tensors[index].copy() if index in tensors else frozen for index, frozen in enumerate(like)]

    def unpack(self, vector: Vector) -> dict[int, Array]:
        """Views of the tensors in `vector`, keyed like `layout`."""
        self.check_vector(vector)
        return {
            index: vector[place].reshape(self.tensors[index].shape) for index, place in self.layout().items()
        }

    def check_vector(self, vector: Vector) -> None:
        if vector.shape != (self.size,):
            raise PocketfedError(
                f"the model takes {self.size:,} weights, not an array of shape {vector.shape}"
            )

    def labels_per_example(self, y: Array) -> Array:
        """How many of each example's labels count towards the loss: all of them, padding tokens aside."""
        if self.task == "tokens":
            return np.asarray(np.count_nonzero(y != PADDING_TOKEN, axis=tuple(range(1, y.ndim))))
        return np.full(len(y), math.prod(self.label_shape))

    def _check_tensors(self, weights: Sequence[Array]) -> None:
        if len(weights) != len(self.tensors):
            raise PocketfedError(f"the model has {len(self.tensors)} weight tensors, not {len(weights)}")
        for tensor, values in zip(self.tensors, weights, strict=True):
            if np.shape(values) != tensor.shape:
                raise PocketfedError(f"{tensor.name} must have shape {tensor.shape}, not {np.shape(values)}")
