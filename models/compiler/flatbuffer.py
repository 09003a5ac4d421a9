"""Writes graphs of built-in ops as a .tflite file. The same graphs always give the same bytes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from pocketfed.models.compiler.ir.graph import Graph, Op, Value, emit, int32, toposort

_SCHEMA_VERSION = 3
_BUFFER_ALIGNMENT = 16
_LARGEST_ONE_BYTE_CODE = schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES


def write_model(signatures: Mapping[str, Graph]) -> bytes:
    """Returns a .tflite file with one subgraph for each signature, in order. They share their constants."""
    writer = _Writer()
    for name, graph in signatures.items():
        writer.add(name, graph)
    builder = flatbuffers.Builder()
    builder.Finish(writer.model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


class _Writer:
    """Collects the schema's tables for one file, storing each constant and each op's code once."""

    def __init__(self) -> None:
        self.model = _table("Model", version=_SCHEMA_VERSION, description="pocketfed")
        self.model.operatorCodes, self.model.subgraphs, self.model.signatureDefs = [], [], []
        self.model.buffers = [schema.BufferT()]  # By convention the first is empty.
        self._codes: dict[Op, int] = {}
        self._buffers: dict[Value, int] = {}

    def add(self, name: str, graph: Graph) -> None:
        inputs = graph.inputs
        outputs: dict[str, Value] = {}
        for key, value in graph.outputs.items():
            # Each output needs a tensor of its own, which some op writes.
            while not value.inputs or value in outputs.values():
                value = emit(Op.RESHAPE, [value, int32(value.shape)], value.shape)
            outputs[key] = value
        names = {value: key for key, value in (*inputs.items(), *outputs.items())}
        indices = {value: index for index, value in enumerate(toposort([*graph.compute_first, *names]))}
        signature = _table("SignatureDef", signatureKey=name, subgraphIndex=len(self.model.subgraphs))
        signature.inputs = [_table("TensorMap", name=k, tensorIndex=indices[v]) for k, v in inputs.items()]
        signature.outputs = [_table("TensorMap", name=k, tensorIndex=indices[v]) for k, v in outputs.items()]
        self.model.signatureDefs.append(signature)
        subgraph = _table("SubGraph", name=name)
        subgraph.tensors = [self._tensor(value, names.get(value)) for value in indices]
        subgraph.operators = [self._operator(value, indices) for value in indices if value.inputs]
        subgraph.inputs = [indices[value] for value in inputs.values()]
        subgraph.outputs = [indices[value] for value in outputs.values()]
        self.model.subgraphs.append(subgraph)

    def _tensor(self, value: Value, name: str | None) -> Any:
        if value.is_constant and value not in self._buffers:
            self._buffers[value] = len(self.model.buffers)
            self.model.buffers.append(_AlignedBuffer(value.data.tobytes()))
        tensor = _table(
            "Tensor",
            name=name,
            shape=value.shape or (1,),  # Some runtimes crash on a tensor without axes.
            type=getattr(schema.TensorType, value.dtype.name.upper()),
            buffer=self._buffers.get(value, 0),
        )
        if (scales := value.options.get("scales")) is not None:
            tensor.quantization = _table("QuantizationParameters", quantizedDimension=value.options["axis"])
            tensor.quantization.scale, tensor.quantization.zeroPoint = scales, np.zeros(len(scales), np.int64)
        return tensor

    def _operator(self, value: Value, indices: Mapping[Value, int]) -> Any:
        if value.op not in self._codes:
            self._codes[value.op] = len(self._codes)
            code = _table("OperatorCode", builtinCode=value.op.code, version=value.op.version)
            code.deprecatedBuiltinCode = min(value.op.code, _LARGEST_ONE_BYTE_CODE)
            self.model.operatorCodes.append(code)
        operator = _table("Operator", opcodeIndex=self._codes[value.op], outputs=[indices[value]])
        operator.inputs = [indices[each] for each in value.inputs]
        if table := value.op.options_table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            operator.builtinOptions = _table(table, **value.options)
        return operator


@dataclass(frozen=True)
class _AlignedBuffer:
    """A constant's bytes, aligned because kernels read them in place. The schema's class does not align."""

    content: bytes

    def Pack(self, builder: Any) -> Any:
        builder.Prep(_BUFFER_ALIGNMENT, len(self.content))
        data = builder.CreateByteVector(self.content)
        schema.BufferStart(builder)
        schema.BufferAddData(builder, data)
        return schema.BufferEnd(builder)


def _table(kind: str, /, **fields: Any) -> Any:
    """Makes one of the schema's tables, such as a Tensor, with these fields set."""
    table = getattr(schema, f"{kind}T")()
    vars(table).update(fields)
    return table
