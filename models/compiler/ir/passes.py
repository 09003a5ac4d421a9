"""The optimisation passes, which need to see a whole graph. `PASSES` lists them in the order that they run.

Set the environment variable POCKETFED_PRINT_IR=1 to print each graph as it was built and after every pass.
"""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from pocketfed.models.compiler.ir import arithmetic
from pocketfed.models.compiler.ir.graph import Graph, Op, Value, emit, int32, toposort, zeros
from pocketfed.models.compiler.ir.shaping import concatenate, replace_axis, reshape, split, transpose

# The ops that take a constant kernel and a bias, each with the axis of its kernel that counts filters.
FILTER_AXES = {Op.CONV_2D: 0, Op.DEPTHWISE_CONV_2D: 3, Op.FULLY_CONNECTED: 0}
_MAX_PACKED_ELEMENTS = 2**20
_MIN_USES_IN_A_LOOP = 12


def merge_sums(graph: Graph) -> Graph:
    """Turns a gradient that is summed over time steps into one product, or one sum, over all their rows."""
    order = toposort(graph.roots)
    uses = Counter([*graph.roots, *(each for value in order for each in value.inputs)])
    inner = {each for value in order if _is_plain_add(value) for each in value.inputs if uses[each] == 1}

    def merge(old: Value, new: Mapping[Value, Value]) -> Value | None:
        if not _is_plain_add(old) or old in inner:
            return None
        products, row_sums, others, waiting = [], [], [], list(old.inputs)
        while waiting:
            term = waiting.pop()
            if term in inner and _is_plain_add(term):
                waiting += term.inputs
            elif term in inner and term.op is Op.LOW_RANK:
                products.append(new[term].inputs)
            elif term in inner and (rows := _summed_rows(new[term])) is not None:
                row_sums.append(rows)
            else:
                others.append(new[term])
        if len(products) < 2 and len(row_sums) < 2:
            return None
        if products:
            others.append(arithmetic.low_rank(*map(concatenate, zip(*products, strict=True))))
        if row_sums:
            others.append(reshape(arithmetic.reduce_sum(concatenate(row_sums), [0]), old.shape))
        return arithmetic.add_n(others)

    return graph.rewrite({Op.ADD: merge})


def merge_products(graph: Graph) -> Graph:
    """Merges independent products that have the same right operand, so that it is packed only once."""
    pieces: dict[Value, Value] = {}
    while group := _independent_products(toposort(graph.roots)):
        rows, first = concatenate([product.inputs[0] for product in group]), group[0]
        merged = emit(first.op, [rows, first.inputs[1]], (rows.shape[0], first.shape[1]), **first.options)
        pieces.update(zip(group, split(merged, 0, [product.shape[0] for product in group]), strict=True))
        graph = graph.rewrite({Op.BATCH_MATMUL: lambda old, _: pieces.pop(old, None)})
    return graph


def pack_constant_weights(graph: Graph) -> Graph:
    """Turns a product by a constant into FULLY_CONNECTED, which packs it once, when the model is loaded."""
    products = {
        value: (value.inputs[1], value.options["adjY"])
        for value in toposort(graph.roots)
        if value.op is Op.BATCH_MATMUL and value.rank == 2 and value.inputs[1].is_constant
    }
    uses = Counter(products.values())

    def pack(old: Value, new: Mapping[Value, Value]) -> Value | None:
        if old not in products:
            return None
        x, (matrix, is_transposed) = new[old.inputs[0]], products[old]
        if uses[matrix, is_transposed] * matrix.size > max(matrix.size, _MAX_PACKED_ELEMENTS):
            # Every step of a loop would keep a packed copy, so hide from XNNPACK that it is a constant.
            copy = emit(Op.GATHER, [matrix, int32(range(matrix.shape[0]))], matrix.shape, axis=0)
            return old.with_inputs([x, copy])
        kernel = matrix if is_transposed else transpose(matrix)
        return emit(Op.FULLY_CONNECTED, [x, kernel, zeros(old.shape[1:])], old.shape)

    return graph.rewrite({Op.BATCH_MATMUL: pack})


def hoist_transposes(graph: Graph) -> Graph:
    """Transposes a weight once if a loop multiplies by its transpose, because it then packs faster."""
    products = {value for value in toposort(graph.roots) if value.rank == 2 and value.options.get("adjY")}
    uses = Counter(value.inputs[1] for value in products)

    def hoist(old: Value, new: Mapping[Value, Value]) -> Value | None:
        x, weight = old.inputs
        is_in_loop = old in products and uses[weight] >= _MIN_USES_IN_A_LOOP
        return arithmetic.matmul(new[x], transpose(new[weight])) if is_in_loop else None

    return graph.rewrite({Op.BATCH_MATMUL: hoist})


def fuse_frozen_layers(graph: Graph) -> Graph:
    """Folds a frozen layer's bias, batch normalisation and ReLU into the op that applies its kernel."""

    def fuse(old: Value, new: Mapping[Value, Value]) -> Value | None:
        layer, operand = (new[each] for each in old.inputs)
        if layer.op not in FILTER_AXES or "fusedActivationFunction" in layer.options:
            return None
        x, kernel, bias = layer.inputs
        if not (kernel.is_constant and operand.is_constant and operand.shape == bias.shape):
            return None
        if old.op is Op.MUL:
            kernel *= reshape(operand, replace_axis((1,) * kernel.rank, FILTER_AXES[layer.op], -1))
        bias = arithmetic.binary(old.op, bias, operand)
        return emit(layer.op, [x, kernel, bias], layer.shape, **layer.options, **old.options)

    return graph.rewrite({Op.ADD: fuse, Op.SUB: fuse, Op.MUL: fuse})


def lower_to_builtins(graph: Graph) -> Graph:
    """Replaces LOW_RANK, which LiteRT lacks, and BROADCAST_TO, which is twenty times slower than ADD."""

    def expand(old: Value, new: Mapping[Value, Value]) -> Value:
        return arithmetic.expand_low_rank(*(new[each] for each in old.inputs))

    def add_zeros(old: Value, new: Mapping[Value, Value]) -> Value | None:
        x = new[old.inputs[0]]
        repeats = np.floor_divide(old.shape, (1,) * (old.rank - x.rank) + x.shape).tolist()
        return arithmetic.emit_binary(Op.ADD, x, zeros(repeats)) if old.dtype == np.float32 else None

    return graph.rewrite({Op.LOW_RANK: expand, Op.BROADCAST_TO: add_zeros})


PASSES = (
    merge_sums,
    merge_products,
    pack_constant_weights,
    hoist_transposes,
    fuse_frozen_layers,
    lower_to_builtins,
)


def optimise(graph: Graph, title: str = "graph") -> Graph:
    """Runs every pass, which leaves only built-in ops. `title` heads the graph if the IR is printed."""
    _print_ir(graph, f"{title}, as built")
    for run_pass in PASSES:
        graph = run_pass(graph)
        _print_ir(graph, f"{title}, after {run_pass.__name__}")
    return graph


def _print_ir(graph: Graph, heading: str) -> None:
    """Prints the graph to standard error, if POCKETFED_PRINT_IR asks for that."""
    if os.environ.get("POCKETFED_PRINT_IR", "") not in ("", "0"):
        print(f"# {heading}\n{graph}\n", file=sys.stderr)


def _is_plain_add(value: Value) -> bool:
    """Whether `value` adds two tensors of one shape, with no activation."""
    return value.op is Op.ADD and not value.options and value.inputs[0].shape == value.inputs[1].shape


def _summed_rows(value: Value) -> Value | None:
    """The matrix whose rows `value` sums, as a bias's gradient does. Otherwise None."""
    value = value.inputs[0] if value.op is Op.RESHAPE else value
    is_row_sum = value.op is Op.SUM and value.rank == 2 and value.inputs[1].ints() == [0]
    return value.inputs[0] if is_row_sum else None


def _independent_products(order: Sequence[Value]) -> list[Value]:
    """Finds products with the same right operand, none of which needs another's result. May be empty."""
    by_operand: dict[object, list[Value]] = defaultdict(list)
    for value in order:
        if value.op is Op.BATCH_MATMUL and value.rank == 2:
            left, right = value.inputs
            if left.size + value.size < right.size:  # Otherwise merging copies more than it saves.
                by_operand[right, value.options["adjY"]].append(value)
    groups = [group for group in by_operand.values() if len(group) > 1]
    bits = {product: 1 << index for index, group in enumerate(groups) for product in group}
    upstream = dict.fromkeys(order, 0)  # The groups that each value depends on, one bit for each.
    for value in order:
        for each in value.inputs:
            upstream[value] |= upstream[each] | bits.get(each, 0)
    independent = ([each for each in group if not upstream[each] & bits[each]] for group in groups)
    return next((group for group in independent if len(group) > 1), [])
