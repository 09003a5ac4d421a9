"""Finds the frozen front of a model, and compiles it as a signature of its own, so that it can be cached.

The front is whatever depends only on `x` and on constants, and is computed alike in training and in scoring.
It is found in the traced graphs, so it does not matter how the model's layers are written or nested. The
tensors that the rest of the model, its head, takes from it are joined into one row of features.
"""

import copy
import dataclasses
import graphlib
import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from pocketfed.models.compiler.compile import compile_model
from pocketfed.models.compiler.ir.arithmetic import cast
from pocketfed.models.compiler.ir.graph import Graph, Op, UnsupportedError, Value, placeholder, toposort
from pocketfed.models.compiler.ir.passes import FILTER_AXES, optimise
from pocketfed.models.compiler.ir.shaping import concatenate, reshape
from pocketfed.models.compiler.translation import Translator
from pocketfed.models.training.learner import Learner
from pocketfed.models.training.pure_graph import PureGraph, Tensors
from pocketfed.runtime.features import FRONT

# A front is worth caching if an example takes this many multiplications: in all, for each number that has to
# be hashed or stored, and for each one in the head.
_LEAST_COST, _LEAST_COST_PER_NUMBER, _LEAST_COST_PER_HEAD = 1_000_000, 16, 0.25
_PROBE_ROWS = 101  # A prime, so that an axis of this length is the batch's.
_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")  # They read no values.
_X = "in_x"

_Key = bytes  # A hash of all that a node computes, whatever the nodes are called.
_Output = tuple[_Key, str]  # One of a node's outputs.


@dataclass(frozen=True)
class Front:
    """A model in two parts. `head` is the learner with `features` numbers in place of each input."""

    graph: Graph
    head: Learner
    features: int

    def compile(self) -> bytes:
        """Returns model.tflite, with the signature `front` beside the head's own."""
        return compile_model(self.head, {FRONT: self.graph})


def find_front(learner: Learner) -> Front | None:
    """Splits the model, unless it has no front that is worth caching."""
    try:
        return _split(learner)
    except UnsupportedError:  # Compiling the whole model reports it, with the layer's name.
        return None


def _split(learner: Learner) -> Front | None:
    spec, step, scoring = learner.spec, _Trace(learner.step), _Trace(learner.scoring)
    front = step.varying & scoring.varying
    outputs = scoring.outputs_of(front)
    translate = Translator(scoring.exposing(list(outputs.values())), trains=False)

    def front_values(x: Value) -> dict[_Output, Any]:
        return dict(zip(outputs, translate({"x": x}).values(), strict=True))

    # What cannot be stored as a row of floats is left to the head, which computes it from what can.
    probe = front_values(placeholder((_PROBE_ROWS, *spec.input_shape), spec.input_dtype))
    while True:
        cut = list(dict.fromkeys([*scoring.leaving(front), *step.leaving(front)]))
        if not (unfit := {each[0] for each in cut if not _is_storable(probe.get(each))}):
            break
        if scoring.keys[_X] in unfit:
            return None
        front -= unfit
    pieces = [probe[each] for each in cut]
    cost, features = _cost(pieces), sum(piece.size for piece in pieces) // _PROBE_ROWS
    if cost < max(_LEAST_COST, _LEAST_COST_PER_NUMBER * (math.prod(spec.input_shape) + features)):
        return None

    head, unpacking = copy.copy(learner), _unpacking(pieces, features, learner.scoring.inputs["x"])
    head.spec = dataclasses.replace(spec, input_shape=(features,), input_dtype="float32", vocabulary=None)
    head.step, head.scoring = step.head(cut, unpacking), scoring.head(cut, unpacking)
    if cost < _LEAST_COST_PER_HEAD * _cost(_probed(head.scoring)):
        return None
    x = placeholder((1, *spec.input_shape), spec.input_dtype)
    values = front_values(x)
    row = concatenate([reshape(cast(values[each], np.float32), (1, -1)) for each in cut], 1)
    return Front(optimise(Graph({"x": x}, {"features": row}), FRONT), head, features)


class _Trace:
    """A traced graph, with a key for each node that depends only on `x` and on constants."""

    def __init__(self, graph: PureGraph) -> None:
        self._graph = graph
        self._nodes = _in_order(graph.graph_def.node)
        self._library = {function.signature.name: function for function in graph.graph_def.library.function}
        self.keys = self._keys(self._nodes, {_X: b"x"})
        self.varying = {self.keys[_X]}  # Those that depend on the values of `x`, not only on its shape.
        for node in self._nodes:
            if node.name in self.keys and self._reads(node, self.varying):
                self.varying.add(self.keys[node.name])

    def outputs_of(self, keys: set[_Key]) -> dict[_Output, str]:
        """The tensors of these nodes that anything reads, with their names."""
        return {self._output(name): name for node in self._nodes for name in self._reads(node, keys)}

    def leaving(self, front: set[_Key]) -> list[_Output]:
        """The tensors that the head takes from `front`."""
        return [self._output(name) for node in self._head(front) for name in self._reads(node, front)]

    def exposing(self, tensors: Sequence[str]) -> PureGraph:
        """A graph for the translator, from `x` to `tensors`. The translator ignores the outputs' dtype."""
        nodes = [node for node in self._nodes if node.name in self.keys]
        graph_def = self._graph_def(nodes)
        for index, tensor in enumerate(tensors):
            output = graph_def.node.add(name=f"out_{index}", op="Identity", input=[tensor])
            output.attr["T"].type = tf.float32.as_datatype_enum
        return PureGraph(graph_def, self._graph.origin)

    def head(self, cut: Sequence[_Output], unpacking: PureGraph) -> PureGraph:
        """A graph for the translator, in which `x` holds the features that stand for the tensors of `cut`."""

        def moved(name: str) -> str:
            return name if name == _X else f"{FRONT}/{name}"

        sources = {(self.keys[_X], "0"): moved("out_x")}
        sources |= {each: moved(f"out_{index}") for index, each in enumerate(cut)}
        graph_def = self._graph_def(node for node in self._nodes if node.name != _X)
        for node in graph_def.node:
            node.input[:] = [sources.get(self._output(name), name) for name in node.input]
        for original in unpacking.graph_def.node:
            (node := graph_def.node.add()).CopyFrom(original)
            node.name, node.input[:] = moved(node.name), map(moved, original.input)
        return PureGraph(graph_def, self._graph.origin)

    def _head(self, front: set[_Key]) -> list[Any]:
        """The nodes outside `front` whose values the graph's outputs need."""
        needed, nodes = {f"out_{name}" for name in self._graph.outputs}, []
        for node in reversed(self._nodes):
            if node.name in needed and self.keys.get(node.name) not in front and node.op not in _SHAPE_OPS:
                needed.update(map(_node_name, node.input))
                nodes.append(node)
        return nodes[::-1]

    def _reads(self, node: Any, keys: set[_Key]) -> list[str]:
        """The inputs of `node` that come from one of `keys`, and whose values it uses."""
        return [name for name in node.input if node.op not in _SHAPE_OPS and self._output(name)[0] in keys]

    def _output(self, tensor: str) -> _Output:
        return _output(tensor, self.keys)

    def _graph_def(self, nodes: Iterable[Any]) -> Any:
        whole = self._graph.graph_def
        return tf.compat.v1.GraphDef(node=nodes, library=whole.library, versions=whole.versions)

    def _keys(self, nodes: Sequence[Any], inputs: Mapping[str, _Key]) -> dict[str, _Key]:
        keys, results = dict(inputs), {f"out_{name}" for name in self._graph.outputs}
        for node in nodes:
            sources = [_output(name, keys) for name in node.input if not name.startswith("^")]
            if node.op == "Placeholder" or node.name in results or not all(key for key, _ in sources):
                continue
            digest = hashlib.sha256(repr((node.op, sources)).encode())
            for name in sorted(name for name in node.attr if not name.startswith("_")):
                value = node.attr[name]
                is_function = value.WhichOneof("value") == "func"
                digest.update(name.encode())
                digest.update(
                    self._function_key(value.func.name) if is_function else value.SerializeToString()
                )
            keys[node.name] = digest.digest()
        return keys

    def _function_key(self, name: str) -> _Key:
        """Each trace gives the bodies of its loops other names."""
        function = self._library[name]
        inputs = {each.name: b"%d" % at for at, each in enumerate(function.signature.input_arg)}
        keys = self._keys(_in_order(function.node_def), inputs)
        results = [_output(function.ret[each.name], keys) for each in function.signature.output_arg]
        return repr(results if all(key for key, _ in results) else name).encode()


def _node_name(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]


def _output(tensor: str, keys: Mapping[str, _Key]) -> _Output:
    return keys.get(_node_name(tensor), b""), tensor.partition(":")[2] or "0"


def _in_order(nodes: Iterable[Any]) -> list[Any]:
    """Sorts each node after its inputs."""
    named = {node.name: node for node in nodes}
    sorter = graphlib.TopologicalSorter(
        {name: list(map(_node_name, node.input)) for name, node in named.items()}
    )
    return [named[name] for name in sorter.static_order() if name in named]


def _is_storable(value: object) -> bool:
    """Whether `value` has a row for each example, which float32 holds exactly."""
    return (
        isinstance(value, Value) and value.shape[:1] == (_PROBE_ROWS,) and value.dtype in (np.float32, bool)
    )


def _unpacking(pieces: Sequence[Value], features: int, x: tf.TensorSpec) -> PureGraph:
    """From rows of features to the tensors in them, and to a stand-in for `x` that has only its shape."""

    def unpack(inputs: Tensors) -> Tensors:
        rows = inputs["x"]
        stand_in = tf.reshape(tf.cast(rows[:, 0], x.dtype), [-1] + [1] * (len(x.shape) - 1))
        tensors = {"x": tf.broadcast_to(stand_in, [tf.shape(rows)[0], *x.shape[1:]])}
        parts = tf.split(rows, [piece.size // _PROBE_ROWS for piece in pieces], axis=1)
        for index, (piece, part) in enumerate(zip(pieces, parts, strict=True)):
            tensor = tf.reshape(part, [-1, *piece.shape[1:]])
            tensors[str(index)] = tensor > 0 if piece.dtype == bool else tensor
        return tensors

    return PureGraph.trace(unpack, {"x": tf.TensorSpec((None, features))})


def _probed(graph: PureGraph) -> Iterable[Value]:
    inputs = {
        name: placeholder([_PROBE_ROWS if size is None else size for size in spec.shape], spec.dtype.name)
        for name, spec in graph.inputs.items()
    }
    return Translator(graph, trains=False)(inputs).values()


def _cost(values: Iterable[Value]) -> int:
    """The multiplications that an example takes in products and convolutions."""
    total = 0
    for value in toposort(values):
        if value.op in FILTER_AXES:
            kernel = value.inputs[1]
            total += value.size * kernel.size // kernel.shape[FILTER_AXES[value.op]]
        elif value.op is Op.BATCH_MATMUL:
            total += value.size * value.inputs[0].shape[-2 if value.options.get("adjX") else -1]
    return total // _PROBE_ROWS
