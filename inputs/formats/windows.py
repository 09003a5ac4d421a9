"""Overlapping windows of readings, as an array that holds each reading once."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from pocketfed.core.arrays import Array
from pocketfed.inputs.formats.base import standardised
from pocketfed.runtime.schema import Scaling

_PLACE_BITS = 32  # A start is its block's number, followed by so many bits for its place in that block.


@dataclass(frozen=True, eq=False)
class Windows:
    """Stands in for a float32 array of shape (windows, length, channels).

    Indexing picks windows along the first axis and copies no readings. `np.asarray` gathers them, so call it
    on a batch at a time. With `scalings`, what is gathered is encoded: a missing value repeats the one before
    it in its window, or else counts as its channel's mean.
    """

    blocks: tuple[Array, ...]  # Each has a row for each reading. No window runs from one into the next.
    starts: Array
    length: int
    item_shape: tuple[int, ...]
    scalings: tuple[Scaling, ...] = ()

    dtype = np.dtype(np.float32)

    @classmethod
    def over(cls, readings: Array, starts: Array, length: int) -> "Windows":
        shape = length, readings.shape[1]
        return cls((readings.astype(np.float32, copy=False),), starts.astype(np.int64), length, shape)

    def as_array(self) -> Array:
        """Returns itself, for code that takes the inputs of any format."""
        return cast(Array, self)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.starts.shape, *self.item_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Array | slice | int) -> "Windows":
        return dataclasses.replace(self, starts=np.asarray(self.starts[rows]))

    def reshape(self, count: int, *item_shape: int) -> "Windows":
        assert count in (len(self), -1) and math.prod(item_shape) == math.prod(self.item_shape)
        return dataclasses.replace(self, item_shape=item_shape)

    def take(self, rows: Array, axis: int, out: Array, mode: str) -> None:
        """Gathers a batch into `out`, as `np.ndarray.take` does along the first axis."""
        out[...] = np.asarray(self[rows])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        numbers, places = np.divmod(self.starts.ravel(), 2**_PLACE_BITS)
        values = np.empty((len(places), self.length, self.blocks[0].shape[1]), np.float32)
        for number in np.unique(numbers).tolist():
            chosen = numbers == number
            rows = places[chosen, None].astype(np.intp) + np.arange(self.length)
            values[chosen] = self.blocks[number].take(rows, axis=0)
        if self.scalings:
            values = _filled(standardised(values, self.scalings))
        return values.reshape(self.shape).astype(dtype or self.dtype, copy=False)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, options: Any) -> Any:
        """`np.concatenate` copies no readings either. Other functions get the gathered array."""
        if function is np.concatenate:
            return _concatenated(*args)
        return function(*(np.asarray(arg) if isinstance(arg, Windows) else arg for arg in args), **options)


def stored_arrays(x: Array) -> list[Array]:
    """Returns the arrays that the inputs of any format are kept in."""
    return [*x.blocks, x.starts] if isinstance(x, Windows) else [x]


def _concatenated(parts: Sequence[Windows]) -> Windows:
    """Keeps only the blocks that are in use, so that a deleted file's readings are freed."""
    blocks: list[Array] = []
    starts = []
    for part in parts:
        numbers, places = np.divmod(part.starts, 2**_PLACE_BITS)
        is_used = np.bincount(numbers.astype(np.intp), minlength=len(part.blocks)) > 0
        renumbered = len(blocks) + np.cumsum(is_used, dtype=np.int64) - 1  # 64 bits on any machine.
        starts.append((renumbered << _PLACE_BITS)[numbers] + places)
        blocks += [part.blocks[number] for number in np.flatnonzero(is_used)]
    return dataclasses.replace(parts[0], blocks=(*blocks,) or parts[0].blocks, starts=np.concatenate(starts))


def _filled(windows: Array) -> Array:
    if not (is_missing := np.isnan(windows)).any():
        return windows
    latest = np.maximum.accumulate(np.where(is_missing, 0, np.arange(windows.shape[1])[:, None]), axis=1)
    filled: Array = np.nan_to_num(np.take_along_axis(windows, latest, axis=1), copy=False)
    return filled
