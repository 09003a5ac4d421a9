"""Photos are kept as bytes, and become the floats that a model takes only a batch at a time.

So among encoded inputs, and nowhere else, uint8 means pixels: 0 to 255 stands for 0 to 1.
"""

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.computed_rows import ComputedRows, Rows


def are_pixels(x: Array) -> bool:
    return bool(x.dtype == np.uint8)


def unpacked(x: Array) -> Array:
    """Encoded inputs as the model takes them."""
    return np.divide(x, 255, dtype=np.float32) if are_pixels(x) else x


def unpacked_on_demand(x: Array) -> Rows:
    return ComputedRows(x.shape, lambda rows: unpacked(x[rows])) if are_pixels(x) else x
