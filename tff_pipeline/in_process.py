"""Running TFF computations in this process.

TFF's own execution context starts a worker that listens on every interface, runs whatever it is sent, and
outlives Python. Here TFF only compiles: a round becomes the TensorFlow graphs of its MapReduce form, and
those are called directly.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from pocketfed.tff_pipeline.tff_import import tff


class _Graph:
    """A computation that is a single TensorFlow graph. It takes and gives flat lists of tensors."""

    def __init__(self, computation: tff.Computation) -> None:
        proto = tff.framework.serialize_computation(computation).tensorflow
        graph_def = tf.compat.v1.GraphDef()
        proto.graph_def.Unpack(graph_def)
        imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph_def, name=""), [])
        feeds, fetches = (
            [imported.graph.get_tensor_by_name(name) for name in _tensor_names(binding)]
            for binding in (proto.parameter, proto.result)
        )
        self.inputs, self.outputs = (
            [tf.TensorSpec(t.shape, t.dtype) for t in part] for part in (feeds, fetches)
        )
        self._function: Any = imported.prune(feeds, fetches) if fetches else lambda *_: []

    def __call__(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        return list(self._function(*tensors))


class Round:
    """A computation from (state@SERVER, data@CLIENTS) to (state, output)@SERVER, one client at a time."""

    def __init__(self, computation: tff.Computation) -> None:
        form = tff.backends.mapreduce.get_map_reduce_form_for_computation(
            computation, grappler_config=_without_grappler()
        )
        prepare, work, zero, accumulate, report, update = (
            _Graph(part)
            for part in (form.prepare, form.work, form.zero, form.accumulate, form.report, form.update)
        )
        # Fused into three calls, since each one from Python costs about as much as adding an update.
        sums, broadcast = zero.outputs, prepare.outputs
        data = work.inputs[: len(work.inputs) - len(broadcast)]
        self._begin = _fused(lambda state: (prepare(*state), zero()), prepare.inputs)
        self._add = _fused(lambda s, d, b: accumulate(*s, *work(*d, *b)), sums, data, broadcast)
        self._finish = _fused(lambda state, s: update(*state, *report(*s)), prepare.inputs, sums)
        self._state_specs, self._data_specs = prepare.inputs, data

    def begin(self, state: Sequence[Any]) -> "Aggregation":
        return Aggregation(self, _tensors(state, self._state_specs))


class Aggregation:
    """A round under way. Each client is folded in and forgotten, so memory does not grow with the cohort."""

    def __init__(self, parts: Round, state: list[tf.Tensor]) -> None:
        self._parts, self._state = parts, state
        self._broadcast, self._sums = parts._begin(state)

    def add(self, *data: Any) -> None:
        self._sums = self._parts._add(self._sums, _tensors(data, self._parts._data_specs), self._broadcast)

    def finish(self) -> list[tf.Tensor]:
        return list(self._parts._finish(self._state, self._sums))


def local_round(computation: tff.Computation) -> tff.Computation:
    compiled = functools.cache(lambda: Round(computation))
    state_type, data_type = computation.type_signature.parameter

    def run(argument: Any) -> list[tf.Tensor]:
        state, clients = argument
        if len(clients) == 0:
            raise ValueError("a round needs at least one client")
        aggregation = compiled().begin(flatten(state, state_type))
        for data in clients:
            aggregation.add(*flatten(data, data_type))
        return aggregation.finish()

    return _InProcess(computation, run)


def flat_function(computation: tff.Computation) -> Callable[[Sequence[Any]], list[tf.Tensor]]:
    """A TensorFlow computation as a function from a flat list of values to a flat list of tensors."""
    graph = _Graph(computation)
    function = _fused(lambda tensors: graph(*tensors), graph.inputs)
    return lambda values: list(function(_tensors(values, graph.inputs)))


def local_function(computation: tff.Computation, graph: tff.Computation | None = None) -> tff.Computation:
    """`graph` is the TensorFlow computation behind `computation`, where that only gives it a placement."""
    function, parameter = flat_function(graph or computation), computation.type_signature.parameter
    return _InProcess(computation, lambda argument: function(flatten(argument, parameter)))


def flatten(value: Any, kind: tff.Type | None) -> list[Any]:
    if kind is None:
        return []
    if isinstance(kind, tff.FederatedType):
        return flatten(value, kind.member)
    if isinstance(kind, tff.SequenceType):
        if not kind.is_assignable_from(found := tff.SequenceType(_element_type(value.element_spec))):
            raise TypeError(f"a client's data must be {kind}, not {found}")
        return [tf.data.experimental.to_variant(value)]
    if not isinstance(kind, tff.StructType):
        return [value]
    members = value if isinstance(value, tff.structure.Struct) else tff.structure.from_container(value)
    return [
        leaf
        for at, (name, member) in enumerate(tff.structure.iter_elements(kind))
        for leaf in flatten(members[name] if name in dir(members) else members[at], member)
    ]


def unflatten(leaves: Iterator[tf.Tensor], kind: tff.Type) -> Any:
    if isinstance(kind, tff.FederatedType):
        return unflatten(leaves, kind.member)
    if not isinstance(kind, tff.StructType):
        return next(leaves).numpy()
    members = [(name, unflatten(leaves, member)) for name, member in tff.structure.iter_elements(kind)]
    container = kind.python_container or tuple
    return (
        container(**dict(members)) if all(name for name, _ in members) else container(v for _, v in members)
    )


class _InProcess(tff.framework.ConcreteComputation):
    """Runs here when called on values, and composes as usual when called inside a federated computation."""

    def __init__(self, computation: tff.Computation, run: Callable[[Any], list[tf.Tensor]]) -> None:
        super().__init__(
            computation_proto=tff.framework.serialize_computation(computation),
            context_stack=tff.framework.get_context_stack(),
            annotated_type=computation.type_signature,
        )
        self._run = run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stack = tff.framework.get_context_stack()
        if isinstance(
            stack.current, tff.framework.SyncExecutionContext | tff.framework.AsyncExecutionContext
        ):
            with stack.install(_Direct(self._run)):
                return super().__call__(*args, **kwargs)
        return super().__call__(*args, **kwargs)


class _Direct(tff.framework.SyncContext):
    def __init__(self, run: Callable[[Any], list[tf.Tensor]]) -> None:
        self._run = run

    def invoke(self, computation: tff.Computation, argument: Any) -> Any:
        return unflatten(iter(self._run(argument)), computation.type_signature.result)


def _fused(function: Callable[..., Any], *signature: list[tf.TensorSpec]) -> Callable[..., Any]:
    """`function` as one graph, called without checking its arguments again."""
    graph = tf.function(function, autograph=False).get_concrete_function(*signature)
    return lambda *groups: graph._call_flat(
        [tensor for group in groups for tensor in group], graph.captured_inputs
    )


def _tensors(values: Sequence[Any], specs: list[tf.TensorSpec]) -> list[tf.Tensor]:
    tensors = [
        v if isinstance(v, tf.Tensor) else tf.constant(v, s.dtype) for v, s in zip(values, specs, strict=True)
    ]
    for tensor, spec in zip(tensors, specs, strict=True):
        tensor.shape.assert_is_compatible_with(spec.shape)
    return tensors


def _element_type(spec: Any) -> tff.Type:
    return tff.to_type(
        tf.nest.map_structure(
            lambda leaf: tff.TensorType(leaf.dtype.as_numpy_dtype, leaf.shape.as_list()), spec
        )
    )


def _tensor_names(binding: Any) -> list[str]:
    kind = binding.WhichOneof("binding")
    if kind == "struct":
        return [name for element in binding.struct.element for name in _tensor_names(element)]
    if kind == "sequence":
        return [binding.sequence.variant_tensor_name]
    return [] if kind is None else [binding.tensor.tensor_name]


def _without_grappler() -> tf.compat.v1.ConfigProto:
    """TensorFlow optimises each graph when it first runs, so doing it while compiling only costs time."""
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config
