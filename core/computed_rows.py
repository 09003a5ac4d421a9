"""An array that is too large to keep, and whose rows are therefore computed when they are asked for."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pocketfed.core.arrays import Array


@dataclass(frozen=True, eq=False)
class ComputedRows:
    """Stands in for a float32 array of `shape`. `compute` returns the rows for a vector of row numbers."""

    shape: tuple[int, ...]
    compute: Callable[[Array], Array]

    dtype = np.dtype(np.float32)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array | slice) -> Array:
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return self.compute(numbers.ravel()).reshape(*numbers.shape, *self.shape[1:])


Rows = Array | ComputedRows
