"""Rewrites that need the whole graph. They turn many small products, as in a loop, into one large one."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from pocketfed.models.lowering.ir.arithmetic import sum_over, total
from pocketfed.models.lowering.ir.products import expand_outer, outer
from pocketfed.models.lowering.ir.shaping import concatenate, reshape, split
from pocketfed.models.lowering.ir.values import Value, in_order, node, rewritten


def optimised(outputs: Sequence[Value]) -> list[Value]:
    outputs = _share_right_operands(_join_sums(outputs))
    return rewritten(
        outputs,
        lambda old, new: expand_outer(*map(new.__getitem__, old.inputs)) if old.op == "outer" else None,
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
