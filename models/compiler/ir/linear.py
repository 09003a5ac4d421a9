"""Multiplies one axis of a tensor by a constant matrix, as resizing, mirroring and Fourier transforms do."""

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.models.compiler.ir.arithmetic import add_n, matmul
from pocketfed.models.compiler.ir.graph import Value, constant, int32
from pocketfed.models.compiler.ir.shaping import flatten_around, gather, replace_axis, reshape, transpose

_MAX_GATHERS = 4  # With more terms than this for each output, a matrix product is faster.


def apply_matrix(x: Value, matrix: Array, axis: int) -> Value:
    """Along `axis`, output `i` is the sum over `j` of `matrix[i, j]` times input `j`."""
    if np.count_nonzero(matrix, axis=1).max() <= _MAX_GATHERS:
        rows, columns = np.nonzero(matrix)
        return apply_sparse(x, rows, columns, matrix[rows, columns], len(matrix), axis)
    vectors = transpose(flatten_around(x, axis), (0, 2, 1))
    product = transpose(matmul(vectors, constant(matrix.T, np.float32)), (0, 2, 1))
    return reshape(product, replace_axis(x.shape, axis, len(matrix)))


def apply_sparse(x: Value, rows: Array, columns: Array, entries: Array, length: int, axis: int) -> Value:
    """The same for a matrix of `length` rows, given as its entries that are not zero, and their places."""
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    term = np.arange(len(rows)) - np.searchsorted(rows, rows)
    shape = (term.max(initial=0) + 1, length)
    sources, weights = np.zeros(shape, np.int32), np.zeros(shape)
    sources[term, rows], weights[term, rows] = columns[order], entries[order]
    flat = flatten_around(x, axis)
    pairs = zip(sources, weights[..., None], strict=True)
    total = add_n(gather(flat, int32(source), 1) * constant(weight, x.dtype) for source, weight in pairs)
    return reshape(total, replace_axis(x.shape, axis, length))
