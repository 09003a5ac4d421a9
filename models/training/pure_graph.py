"""Traces a function into a self-contained GraphDef, which TensorFlow runs and the compiler reads."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

Tensors = Mapping[str, tf.Tensor]


@dataclass(frozen=True, eq=False)
class PureGraph:
    """Each input is a placeholder called `in_NAME`, and each output a node called `out_NAME`."""

    graph_def: tf.compat.v1.GraphDef
    # TensorFlow can run the functions in the graph's library only as long as their first trace lives.
    origin: object = None

    @classmethod
    def trace(
        cls, function: Callable[[Tensors], Tensors], inputs: Mapping[str, tf.TensorSpec]
    ) -> "PureGraph":
        outputs: list[str] = []

        def named(*tensors: tf.Tensor) -> list[tf.Tensor]:
            results = function(dict(zip(inputs, tensors, strict=True)))
            outputs[:] = [f"out_{name}" for name in results]
            return [tf.identity(result, name) for name, result in zip(outputs, results.values(), strict=True)]

        specs = [tf.TensorSpec(spec.shape, spec.dtype, f"in_{name}") for name, spec in inputs.items()]
        traced = tf.function(named, autograph=False).get_concrete_function(*specs)
        graph = traced.graph
        graph_def = graph.as_graph_def()
        captured = {inner.op.name: outer for outer, inner in graph.captures if outer.dtype != tf.resource}
        for node in graph_def.node:
            # Control edges only order side effects, and nothing here may have one.
            node.input[:] = [name for name in node.input if not name.startswith("^")]
            node.attr.pop("_class", None)  # A wish to run beside another node, which may not be kept.
            if node.name in captured:
                _make_constant(node, captured[node.name])
        kept = _ancestors(graph_def, [*outputs, *(spec.name for spec in specs)])
        nodes = [node for node in graph_def.node if node.name in kept]
        pruned = tf.compat.v1.GraphDef(node=nodes, library=graph_def.library, versions=graph_def.versions)
        return cls(pruned, traced)

    @functools.cached_property
    def inputs(self) -> dict[str, tf.TensorSpec]:
        return {
            node.name.removeprefix("in_"): tf.TensorSpec(node.attr["shape"].shape, node.attr["dtype"].type)
            for node in self.graph_def.node
            if node.op == "Placeholder" and node.name.startswith("in_")
        }

    @functools.cached_property
    def outputs(self) -> list[str]:
        names = (node.name for node in self.graph_def.node if "/" not in node.name)
        return [name.removeprefix("out_") for name in names if name.startswith("out_")]

    def __call__(self, inputs: Tensors) -> dict[str, tf.Tensor]:
        tensors = [tf.convert_to_tensor(inputs[name], spec.dtype) for name, spec in self.inputs.items()]
        results = self._function.get_concrete_function()(*tensors)
        return dict(zip(self.outputs, results, strict=True))

    @functools.cached_property
    def _function(self) -> Any:
        def imported(*tensors: tf.Tensor) -> Any:
            feeds = {f"in_{name}": tensor for name, tensor in zip(self.inputs, tensors, strict=True)}
            return tf.import_graph_def(self.graph_def, feeds, [f"out_{name}:0" for name in self.outputs])

        return tf.function(imported, input_signature=list(self.inputs.values()), autograph=False)


def _make_constant(node: tf.compat.v1.NodeDef, value: tf.Tensor) -> None:
    node.op = "Const"
    node.ClearField("attr")
    node.attr["dtype"].type = value.dtype.as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.numpy()))


def _ancestors(graph_def: tf.compat.v1.GraphDef, names: Sequence[str]) -> set[str]:
    inputs = {node.name: node.input for node in graph_def.node}
    needed, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop().partition(":")[0]) not in needed:
            needed.add(name)
            waiting.extend(inputs[name])
    return needed
