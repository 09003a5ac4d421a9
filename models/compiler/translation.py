"""Translates a TensorFlow graph into the IR, by running it on the IR's values instead of on numbers.

All shapes are fixed, so TensorFlow computes at once whatever depends only on shapes. That gives every loop's
length, so loops are unrolled and calls are inlined. Each op that remains is translated by its rule.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from pocketfed.models.compiler.ir.graph import UnsupportedError, Value, constant
from pocketfed.models.compiler.rules import RULES, arrays, images, indexing, maths, networks, signals  # noqa: F401
from pocketfed.models.training.pure_graph import PureGraph

_MAX_LOOP_STEPS = 2000
_GRADIENT_SCOPES = ("gradient_tape/", "gradients/")
_ADVICE = {
    "Conv3D": "use Conv2D inside TimeDistributed",
    "MaxPool3D": "use MaxPooling2D inside TimeDistributed",
    "AvgPool3D": "use AveragePooling2D inside TimeDistributed",
    "RandomUniform": "draw random numbers only when `training` is true",
    "RandomStandardNormal": "draw random numbers only when `training` is true",
    "EagerPyFunc": "write it in TensorFlow ops",
    "PyFunc": "write it in TensorFlow ops",
}


@dataclass(frozen=True, eq=False)
class _TfNode:
    """One op of a TensorFlow graph. Each input is a node's name and the index of one of its outputs."""

    name: str
    op: str
    inputs: list[tuple[str, int]]
    attributes: dict[str, Any]
    folded: dict[tuple[Value, ...], Any] = field(default_factory=dict)  # Results for constant inputs.


@dataclass(frozen=True)
class _TfFunction:
    """A TensorFlow graph, or a function that it calls, with its nodes in the order in which to run them."""

    parameters: list[str]
    nodes: list[_TfNode]
    results: list[tuple[str, int]]


class Translator:
    """A TensorFlow graph as a function of IR values. `trains` says whether the graph takes gradients."""

    def __init__(self, graph: PureGraph, *, trains: bool) -> None:
        self._graph, self._trains = graph, trains
        self._library = {function.signature.name: function for function in graph.graph_def.library.function}
        self._functions: dict[str, _TfFunction] = {}
        inputs, outputs = [f"in_{name}" for name in graph.inputs], [f"out_{name}" for name in graph.outputs]
        self._main = _parse(graph.graph_def.node, inputs, outputs)

    def __call__(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        results = self._run(self._main, [inputs[name] for name in self._graph.inputs])
        return dict(zip(self._graph.outputs, results, strict=True))

    def _run(self, function: _TfFunction, arguments: Sequence[Any]) -> list[Any]:
        known = {name: [argument] for name, argument in zip(function.parameters, arguments, strict=True)}
        for node in function.nodes:
            try:
                result = self._apply(node, [known[name][index] for name, index in node.inputs])
            except UnsupportedError as error:
                error.path = f"{node.name}/{error.path}"
                raise
            known[node.name] = list(result) if isinstance(result, list | tuple) else [result]
        return [known[name][index] for name, index in function.results]

    def _apply(self, node: _TfNode, inputs: list[Any]) -> Any:
        """Translates one node: as control flow, by constant folding, or by its rule."""
        attributes = node.attributes
        match node.op:
            case "Const":
                return attributes["value"]
            case "Placeholder":  # Any variable but a weight.
                raise UnsupportedError("keeps state, or draws random numbers outside training; remove that")
            case "PartitionedCall" | "StatefulPartitionedCall":
                return self._call(attributes["f"], inputs)
            case "While" | "StatelessWhile":
                return self._loop(attributes["cond"], attributes["body"], inputs)
            case "If" | "StatelessIf":
                return self._branch(attributes["then_branch"], attributes["else_branch"], *inputs)
        if _can_fold(node.op) and all(isinstance(each, Value) and each.is_constant for each in inputs):
            if (key := tuple(inputs)) not in node.folded:
                node.folded[key] = _fold(node, inputs)
            return node.folded[key]
        if signals.has_complex(inputs):
            return signals.apply_complex(node.op, inputs, functools.partial(self._apply_rule, node))
        return self._apply_rule(node, inputs)

    def _apply_rule(self, node: _TfNode, inputs: list[Any]) -> Any:
        if (rule := RULES.get(node.op)) is None:
            advice = _ADVICE.get(node.op, "build it from the layers and ops listed in docs/layers.md")
            raise UnsupportedError(f"uses the op {node.op}, which devices cannot train; {advice}")
        # Gradients jump where activations tie or are zero, so the forward pass must preserve both.
        attributes = node.attributes | {"exact": self._trains and not node.name.startswith(_GRADIENT_SCOPES)}
        wanted = _attributes_wanted_by(rule)
        keywords = attributes if wanted is None else {name: attributes[name] for name in wanted}
        return rule(*inputs, **keywords)

    def _call(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        if name not in self._functions:
            function = self._library[name]
            parameters = [argument.name for argument in function.signature.input_arg]
            results = [function.ret[result.name] for result in function.signature.output_arg]
            self._functions[name] = _parse(function.node_def, parameters, results)
        return self._run(self._functions[name], arguments)

    def _loop(self, condition: str, body: str, state: list[Any]) -> list[Any]:
        for _ in range(_MAX_LOOP_STEPS + 1):
            if not self._call(condition, state)[0].data:
                return state
            state = self._call(body, state)
        raise UnsupportedError(
            f"loops more than {_MAX_LOOP_STEPS:,} times; cut the sequences into shorter ones"
        )

    def _branch(self, then: str, otherwise: str, condition: Value, *arguments: Any) -> list[Any]:
        if not condition.is_constant:
            raise UnsupportedError("branches on the data; use tf.where")
        return self._call(then if condition.data else otherwise, arguments)


def _parse(node_defs: Iterable[Any], parameters: list[str], results: list[str]) -> _TfFunction:
    """Reads the nodes that `results` need, and sorts each after its inputs."""
    definitions = {definition.name: definition for definition in node_defs}
    nodes: dict[str, _TfNode] = {}
    sources = [_source(name, definitions) for name in results]
    waiting = [name for name, _ in sources if name not in parameters]
    while waiting:
        definition = definitions[waiting[-1]]
        inputs = [_source(name, definitions) for name in definition.input if not name.startswith("^")]
        if missing := [name for name, _ in inputs if name not in nodes and name not in parameters]:
            waiting += reversed(missing)
        elif waiting.pop() not in nodes:
            nodes[definition.name] = _TfNode(definition.name, definition.op, inputs, _attributes(definition))
    return _TfFunction(parameters, list(nodes.values()), sources)


def _source(tensor: str, definitions: Mapping[str, Any]) -> tuple[str, int]:
    """Finds the node and output that "node", "node:2" or, in a function, "node:result:2" names."""
    name, *rest = tensor.split(":")
    index = int(rest[-1]) if rest else 0
    if len(rest) == 2:
        # An op that returns a list returns nothing else, so only single results can come before this one.
        index += [each.name for each in op_def_registry.get(definitions[name].op).output_arg].index(rest[0])
    return name, index


def _attributes(definition: Any) -> dict[str, Any]:
    declared = op_def_registry.get(definition.op).attr
    return {each.name: _to_python(definition.attr.get(each.name) or each.default_value) for each in declared}


def _to_python(attribute: Any) -> Any:
    match kind := attribute.WhichOneof("value"):
        case "s":
            return attribute.s.decode("latin-1")  # Some hold a serialised message.
        case "type":
            return tf.as_dtype(attribute.type)
        case "tensor":
            return constant(tf.make_ndarray(attribute.tensor))
        case "func":
            return attribute.func.name
        case "list":
            return list(attribute.list.i or attribute.list.f)
    return getattr(attribute, kind)


@functools.cache
def _attributes_wanted_by(rule: Callable[..., Any]) -> list[str] | None:
    """The attributes that a rule names, or None if it takes them all."""
    parameters = inspect.signature(rule).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


@functools.cache
def _can_fold(op: str) -> bool:
    """Whether TensorFlow can run this op on constants while compiling."""
    definition = op_def_registry.get(op)
    opaque = any(result.type in (tf.variant, tf.resource) for result in definition.output_arg)
    return not (definition.is_stateful or opaque or op in ("Identity", "IdentityN"))


def _fold(node: _TfNode, inputs: Sequence[Value]) -> list[Value]:
    """Runs a node with constant inputs in TensorFlow, and returns its results as constants."""
    kernel = getattr(tf.raw_ops, node.op)
    data, arguments = [each.data for each in inputs], []
    for declared in op_def_registry.get(node.op).input_arg:
        dtype = node.attributes.get(declared.type_attr) or declared.type or None
        count = node.attributes.get(declared.number_attr, 1)
        tensors, data = [tf.constant(array, dtype) for array in data[:count]], data[count:]
        arguments.append(tensors if declared.number_attr else tensors[0])
    names = list(inspect.signature(kernel).parameters)
    attributes = {name: node.attributes[name] for name in names if name in node.attributes}
    with tf.init_scope():
        results = kernel(**dict(zip(names, arguments, strict=False)), **attributes)
    return [constant(result.numpy()) for result in tf.nest.flatten(results)]
