"""Matrix products.

With weights that change, BATCH_MATMUL is the only product that XNNPACK takes. It reads its left operand in
place, but copies its right one into a packed form on every call, and it cannot transpose the left one.
"""

import math

import numpy as np

from pocketfed.models.compiler.ir.arithmetic import add
from pocketfed.models.compiler.ir.shaping import broadcast, reshape, transpose
from pocketfed.models.compiler.ir.values import Value, node, zeros

# Writing out an updated weight costs about as much as this many multiply-adds.
_COST_OF_UPDATING = 40


def matmul(a: Value, b: Value, *, flip_a: bool = False, flip_b: bool = False) -> Value:
    """The product over the last two axes, either operand transposed first. Other axes broadcast."""
    if b.rank == 2 and a.rank > 2 and not flip_a:
        product = matmul(reshape(a, (-1, a.shape[-1])), b, flip_b=flip_b)
        return reshape(product, (*a.shape[:-1], -1))
    if a.rank > 2 or b.rank > 2:
        return _batched(_flipped(a) if flip_a else a, b, flip_b)
    shape = (a.shape[flip_a], b.shape[not flip_b])
    if 0 in (a.fill, b.fill):
        return zeros(shape)
    if flip_a:
        return outer(a, transpose(b) if flip_b else b)
    if b.op == "ADD" and b.inputs[1].op == "outer" and b.inputs[0].shape == b.shape and not b.options:
        base, (left, right) = b.inputs[0], b.inputs[1].inputs
        if worth_deferring(b.inputs[1], rows=shape[0]):
            near, far = (right, left) if flip_b else (left, right)
            return add(matmul(a, base, flip_b=flip_b), matmul(matmul(a, near, flip_b=True), far))
    return node("BATCH_MATMUL", [a, b], shape, adjY=flip_b)


def outer(left: Value, right: Value) -> Value:
    """The sum of their rows' outer products: a weight's gradient. It is factored until `expand_outer`."""
    return node("outer", [left, right], (left.shape[1], right.shape[1]))


def worth_deferring(update: Value, *, rows: int) -> bool:
    """Whether `rows` rows are multiplied by an `outer`'s factors faster than a weight is updated with it."""
    return rows * update.inputs[0].shape[0] * sum(update.shape) < _COST_OF_UPDATING * update.size


def expand_outer(left: Value, right: Value) -> Value:
    """One operand has to be transposed, so choose the way that moves fewer elements."""
    shape = (left.shape[1], right.shape[1])
    if left.op != "TRANSPOSE" and right.size + math.prod(shape) < left.size:
        return transpose(node("BATCH_MATMUL", [transpose(right), left], shape[::-1], adjY=False))
    return node("BATCH_MATMUL", [transpose(left), right], shape, adjY=False)


def _flipped(x: Value) -> Value:
    return transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _batched(a: Value, b: Value, flip_b: bool) -> Value:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (broadcast(each, (*batch, *each.shape[-2:])) for each in (a, b))
    if len(batch) > 2:
        a, b = (reshape(each, (-1, *each.shape[-2:])) for each in (a, b))
    matrix = (a.shape[-2], b.shape[-2 if flip_b else -1])
    return reshape(node("BATCH_MATMUL", [a, b], (*a.shape[:-2], *matrix), adjY=flip_b), (*batch, *matrix))
