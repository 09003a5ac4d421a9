"""Rewrites that need the whole graph. They turn many small products, as in a loop, into one large one."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from pocketfed.models.compiler.ir.arithmetic import binary, elementwise, multiply, sum_over, total
from pocketfed.models.compiler.ir.products import expand_outer, matmul, outer
from pocketfed.models.compiler.ir.shaping import concatenate, reshape, resized, split, transpose
from pocketfed.models.compiler.ir.values import Value, in_order, indices, node, rewritten, zeros

_MOST_PACKED = 2**20
_LOOP_USES = 12
KERNEL_OPS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}  # And the axis of their filters.


def optimised(outputs: Sequence[Value]) -> list[Value]:
    outputs = _pack_constants(_share_right_operands(_join_sums(outputs)))
    return rewritten(rewritten(_transpose_once(outputs), _fold_into_kernel), _finish)


def _transpose_once(outputs: Sequence[Value]) -> list[Value]:
    """A loop that multiplies by a weight's transpose packs it faster if it is transposed beforehand."""
    flipped = [value for value in in_order(outputs) if value.rank == 2 and value.options.get("adjY")]
    uses = Counter(value.inputs[1] for value in flipped)
    looped = {value for value in flipped if uses[value.inputs[1]] >= _LOOP_USES}

    def unflip(old: Value, new: Mapping[Value, Value]) -> Value | None:
        return matmul(new[old.inputs[0]], transpose(new[old.inputs[1]])) if old in looped else None

    return rewritten(outputs, unflip)


def _pack_constants(outputs: Sequence[Value]) -> list[Value]:
    """Each op with a constant operand keeps its own packed copy: a gain, unless a loop makes many of them."""
    products = {
        value: (value.inputs[1], value.options["adjY"])
        for value in in_order(outputs)
        if value.op == "BATCH_MATMUL" and value.rank == 2 and value.inputs[1].is_constant
    }
    uses = Counter(products.values())

    def pack(old: Value, new: Mapping[Value, Value]) -> Value | None:
        if old not in products:
            return None
        x, (matrix, flipped) = new[old.inputs[0]], products[old]
        if uses[matrix, flipped] * matrix.size > max(matrix.size, _MOST_PACKED):
            hidden = node("GATHER", [matrix, indices(range(matrix.shape[0]))], matrix.shape, axis=0)
            return old.with_inputs([x, hidden])
        rows = matrix if flipped else transpose(matrix)
        return node("FULLY_CONNECTED", [x, rows, zeros(old.shape[1:])], old.shape)

    return rewritten(outputs, pack)


def _finish(old: Value, new: Mapping[Value, Value]) -> Value | None:
    if old.op == "outer":
        return expand_outer(*(new[each] for each in old.inputs))
    if old.op == "BROADCAST_TO" and old.dtype == np.float32:  # That kernel is twenty times slower than ADD.
        x = new[old.inputs[0]]
        own = (1,) * (old.rank - x.rank) + x.shape
        return elementwise(
            "ADD", [x, zeros([size // part for size, part in zip(old.shape, own, strict=True)])]
        )
    return None


def _fold_into_kernel(old: Value, new: Mapping[Value, Value]) -> Value | None:
    """A frozen layer takes in its bias, its batch normalisation and its ReLU."""
    if old.op not in ("ADD", "SUB", "MUL"):
        return None
    layer, operand = (new[each] for each in old.inputs)
    if layer.op not in KERNEL_OPS or "fusedActivationFunction" in layer.options:
        return None
    x, kernel, bias = layer.inputs
    if not (kernel.is_constant and operand.is_constant and operand.shape == bias.shape):
        return None
    if old.op == "MUL":
        kernel = multiply(kernel, reshape(operand, resized((1,) * kernel.rank, KERNEL_OPS[layer.op], -1)))
    return node(
        layer.op, [x, kernel, binary(old.op, bias, operand)], layer.shape, **layer.options, **old.options
    )


def _join_sums(outputs: Sequence[Value]) -> list[Value]:
    """A gradient that is summed over time steps becomes one product, or one sum, over all of their rows."""
    order = in_order(outputs)
    uses = Counter([*outputs, *(each for value in order for each in value.inputs)])
    inner = {each for value in order if _is_plain_sum(value) for each in value.inputs if uses[each] == 1}

    def join(old: Value, new: Mapping[Value, Value]) -> Value | None:
        if not _is_plain_sum(old) or old in inner:
            return None
        products, row_sums, others, waiting = [], [], [], list(old.inputs)
        while waiting:
            term = waiting.pop()
            if term in inner and _is_plain_sum(term):
                waiting += term.inputs
            elif term in inner and term.op == "outer":
                products.append(new[term].inputs)
            elif term in inner and (rows := _summed_rows(new[term])) is not None:
                row_sums.append(rows)
            else:
                others.append(new[term])
        if len(products) < 2 and len(row_sums) < 2:
            return None
        if products:
            others.append(outer(*map(concatenate, zip(*products, strict=True))))
        if row_sums:
            others.append(reshape(sum_over(concatenate(row_sums), [0]), old.shape))
        return total(others)

    return rewritten(outputs, join)


def _is_plain_sum(value: Value) -> bool:
    return value.op == "ADD" and not value.options and value.inputs[0].shape == value.inputs[1].shape


def _summed_rows(value: Value) -> Value | None:
    value = value.inputs[0] if value.op == "RESHAPE" else value
    is_row_sum = value.op == "SUM" and value.rank == 2 and value.inputs[1].ints() == [0]
    return value.inputs[0] if is_row_sum else None


def _share_right_operands(outputs: list[Value]) -> list[Value]:
    """Products with the same right operand, none of which needs another's result, pack it only once."""
    while group := _independent_products(in_order(outputs)):
        rows = concatenate([product.inputs[0] for product in group])
        first = group[0]
        merged = node(first.op, [rows, *first.inputs[1:]], (rows.shape[0], first.shape[1]), **first.options)
        pieces = dict(zip(group, split(merged, 0, [product.shape[0] for product in group]), strict=True))
        outputs = rewritten(outputs, lambda old, _, pieces=pieces: pieces.get(old))  # type: ignore[misc]
    return outputs


def _independent_products(order: Sequence[Value]) -> list[Value]:
    families: dict[object, list[Value]] = defaultdict(list)
    for value in order:
        if value.op == "BATCH_MATMUL" and value.rank == 2:
            left, right = value.inputs
            if (
                left.size + value.size < right.size
            ):  # Otherwise joining and splitting copies more than it saves.
                families[right, value.options["adjY"]].append(value)
    candidates = [family for family in families.values() if len(family) > 1]
    bits = {member: 1 << place for place, family in enumerate(candidates) for member in family}
    upstream: dict[Value, int] = {}  # The families that a value waits for, one bit each.
    for value in order:
        upstream[value] = 0
        for each in value.inputs:
            upstream[value] |= upstream[each] | bits.get(each, 0)
    groups = ([member for member in family if not upstream[member] & bits[member]] for family in candidates)
    return next((group for group in groups if len(group) > 1), [])
