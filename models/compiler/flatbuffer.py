"""Writing graphs out as a .tflite file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from pocketfed.models.compiler.ir.values import Value, in_order, indices, node

_SCHEMA_VERSION = 3
_BUFFER_ALIGNMENT = 16
_TYPES = {"float32": "FLOAT32", "int32": "INT32", "bool": "BOOL", "int8": "INT8"}
_OLDEST_VERSIONS = {"BROADCAST_TO": 2, "DEQUANTIZE": 5}
_OPTION_TABLES = {
    "ADD": "AddOptions",
    "ARG_MAX": "ArgMaxOptions",
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "BATCH_MATMUL": "BatchMatMulOptions",
    "CONCATENATION": "ConcatenationOptions",
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "DIV": "DivOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "GATHER": "GatherOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "MUL": "MulOptions",
    "SOFTMAX": "SoftmaxOptions",
    "SUB": "SubOptions",
    **dict.fromkeys(("SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "ReducerOptions"),
}


@dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    milestones: Sequence[Value] = ()  # Values on the way to the outputs, in the order in which to reach them.

    def in_order(self) -> list[Value]:
        return in_order([*self.milestones, *self.outputs.values()])


def write_model(signatures: Mapping[str, Signature]) -> bytes:
    """One subgraph for each signature, in order. They share their constants."""
    writer = _Writer()
    for name, signature in signatures.items():
        writer.add(name, signature)
    builder = flatbuffers.Builder()
    builder.Finish(writer.model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


class _Writer:
    def __init__(self) -> None:
        self.model = _table("Model", version=_SCHEMA_VERSION, description="pocketfed")
        self.model.operatorCodes, self.model.subgraphs, self.model.signatureDefs = [], [], []
        self.model.buffers = [schema.BufferT()]  # By convention the first is empty.
        self._codes: dict[str, int] = {}
        self._buffers: dict[Value, int] = {}

    def add(self, name: str, signature: Signature) -> None:
        inputs = signature.inputs
        outputs: dict[str, Value] = {}
        for key, value in signature.outputs.items():
            # Each output needs a tensor of its own, which some op writes.
            while not value.inputs or value in outputs.values():
                value = node("RESHAPE", [value, indices(value.shape)], value.shape)
            outputs[key] = value
        names = {value: key for key, value in (*inputs.items(), *outputs.items())}
        places = {value: place for place, value in enumerate(in_order([*signature.milestones, *names]))}
        self.model.signatureDefs.append(
            _table(
                "SignatureDef",
                signatureKey=name,
                subgraphIndex=len(self.model.subgraphs),
                inputs=[_table("TensorMap", name=key, tensorIndex=places[inputs[key]]) for key in inputs],
                outputs=[_table("TensorMap", name=key, tensorIndex=places[outputs[key]]) for key in outputs],
            )
        )
        self.model.subgraphs.append(
            _table(
                "SubGraph",
                name=name,
                tensors=[self._tensor(value, names.get(value)) for value in places],
                operators=[self._operator(value, places) for value in places if value.inputs],
                inputs=[places[value] for value in inputs.values()],
                outputs=[places[value] for value in outputs.values()],
            )
        )

    def _tensor(self, value: Value, name: str | None) -> Any:
        if value.is_constant and value not in self._buffers:
            self._buffers[value] = len(self.model.buffers)
            self.model.buffers.append(_AlignedBuffer(value.data.tobytes()))
        tensor = _table(
            "Tensor",
            name=name,
            shape=value.shape or (1,),  # Some runtimes crash on a tensor without axes.
            type=getattr(schema.TensorType, _TYPES[value.dtype.name]),
            buffer=self._buffers.get(value, 0),
        )
        if (scales := value.options.get("scales")) is not None:
            tensor.quantization = _table(
                "QuantizationParameters",
                scale=scales,
                zeroPoint=np.zeros(len(scales), np.int64),
                quantizedDimension=value.options["axis"],
            )
        return tensor

    def _operator(self, value: Value, places: Mapping[Value, int]) -> Any:
        if value.op not in self._codes:
            self._codes[value.op] = len(self._codes)
            code = getattr(schema.BuiltinOperator, value.op)
            self.model.operatorCodes.append(
                _table(
                    "OperatorCode",
                    builtinCode=code,
                    deprecatedBuiltinCode=min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES),
                    version=_OLDEST_VERSIONS.get(value.op, 1),
                )
            )
        operator = _table(
            "Operator",
            opcodeIndex=self._codes[value.op],
            inputs=[places[each] for each in value.inputs],
            outputs=[places[value]],
        )
        if table := _OPTION_TABLES.get(value.op):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            operator.builtinOptions = _table(table, **value.options)
        return operator


@dataclass(frozen=True)
class _AlignedBuffer:
    """Kernels read constants where they lie in the file, and the generated class does not align them."""

    content: bytes

    def Pack(self, builder: Any) -> Any:
        builder.Prep(_BUFFER_ALIGNMENT, len(self.content))
        data = builder.CreateByteVector(self.content)
        schema.BufferStart(builder)
        schema.BufferAddData(builder, data)
        return schema.BufferEnd(builder)


def _table(kind: str, /, **fields: Any) -> Any:
    table = getattr(schema, f"{kind}T")()
    vars(table).update(fields)
    return table
