"""Writing a TFLite file one operator at a time."""

import itertools
import struct
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

_SCHEMA_VERSION = 3
_NO_BIAS = -1
_INT8_PRODUCT_VERSION = 3  # FULLY_CONNECTED with int8 weights and float activations
_LAST_SHORT_CODE = 127  # stands for every operator from there on in the deprecated field
_BINARY_OPTIONS = {"ADD": schema.AddOptionsT, "SUB": schema.SubOptionsT, "MUL": schema.MulOptionsT}
_TYPES = {
    "float32": schema.TensorType.FLOAT32,
    "int32": schema.TensorType.INT32,
    "int8": schema.TensorType.INT8,
}


def quantize(kernel: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """int8 of the same shape, and a scale for each output, which `axis` counts.

    With one scale for the whole kernel, a few large weights would round most of the others to zero.
    """
    largest = np.abs(kernel).max(axis=tuple(other for other in range(kernel.ndim) if other != axis), keepdims=True)
    scales = np.maximum(largest / 127, np.finfo(np.float32).tiny).astype(np.float32)
    return np.rint(kernel / scales).astype(np.int8), scales.reshape(-1)


class GraphWriter:
    """Tensors are passed around as their indices. Operators run in the order in which they are added.

    The shape of a computed tensor is only a hint: the runtime works it out anew from those of the inputs.
    """

    def __init__(self) -> None:
        self._graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name="main")
        self._buffers = [schema.BufferT()]  # computed tensors point at this empty one
        self._codes: dict[tuple[str, int], int] = {}

    def shape(self, tensor: int) -> list[int]:
        return self._graph.tensors[tensor].shape

    def _tensor(self, name: str, shape: Sequence[int], kind: int, data: np.ndarray | None = None) -> int:
        if data is not None:
            self._buffers.append(schema.BufferT(data=data))
        buffer = 0 if data is None else len(self._buffers) - 1
        self._graph.tensors.append(schema.TensorT(shape=list(shape), type=kind, buffer=buffer, name=name))
        return len(self._graph.tensors) - 1

    def _kind(self, tensor: int) -> int:
        return self._graph.tensors[tensor].type

    def input(self, name: str, shape: Sequence[int]) -> int:
        self._graph.inputs.append(self._tensor(name, shape, schema.TensorType.FLOAT32))
        return self._graph.inputs[-1]

    def output(self, name: str, tensor: int) -> None:
        self._graph.tensors[tensor].name = name
        self._graph.outputs.append(tensor)

    def constant(self, name: str, value: np.ndarray | np.generic) -> int:
        """An int8 constant gets the scale 1."""
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        tensor = self._tensor(name, value.shape, _TYPES[value.dtype.name], data)
        if value.dtype == np.int8:
            self._graph.tensors[tensor].quantization = schema.QuantizationParametersT(scale=[1.0], zeroPoint=[0])
        return tensor

    def strings(self, name: str, values: Sequence[bytes]) -> int:
        """A tensor of strings is their count, the offset of each and of the end, then the bytes."""
        offsets = itertools.accumulate(map(len, values), initial=4 * (len(values) + 2))
        data = struct.pack(f"<{len(values) + 2}i", len(values), *offsets) + b"".join(values)
        return self._tensor(name, [len(values)], schema.TensorType.STRING, np.frombuffer(data, np.uint8))

    def apply(
        self,
        operator: str,
        inputs: Sequence[int],
        options: Any = None,
        *,
        shape: Sequence[int] | None = None,
        kind: int = schema.TensorType.FLOAT32,
        num_outputs: int = 1,
        version: int = 1,
    ) -> list[int]:
        """The outputs are float32 and have the first input's shape, unless told otherwise.

        A builtin operator takes an options object of the schema, a custom one a flexbuffer.
        """
        label = f"{operator.lower()}_{len(self._graph.operators)}"
        shape = self.shape(inputs[0]) if shape is None else shape
        outputs = [self._tensor(f"{label}:{number}", shape, kind) for number in range(num_outputs)]
        code = self._codes.setdefault((operator, version), len(self._codes))
        step = schema.OperatorT(opcodeIndex=code, inputs=list(inputs), outputs=outputs)
        if isinstance(options, bytes):
            step.customOptions = np.frombuffer(options, np.uint8)
        elif options is not None:
            step.builtinOptions = options
            step.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self._graph.operators.append(step)
        return outputs

    def is_int8(self, tensor: int) -> bool:
        return self._kind(tensor) == schema.TensorType.INT8

    def unary(self, operator: str, x: int) -> int:
        return self.apply(operator, [x])[0]

    def binary(self, operator: str, x: int, y: int) -> int:
        options = _BINARY_OPTIONS[operator]() if operator in _BINARY_OPTIONS else None
        return self.apply(operator, [x, y], options, kind=self._kind(x))[0]

    def product(self, x: int, matrix: int, num_outputs: int) -> int:
        """x [rows, inputs] and matrix [outputs, inputs] -> [rows, outputs]."""
        return self.apply(
            "FULLY_CONNECTED",
            [x, matrix, _NO_BIAS],
            schema.FullyConnectedOptionsT(),
            shape=[self.shape(x)[0], num_outputs],
            version=_INT8_PRODUCT_VERSION if self.is_int8(matrix) else 1,
        )[0]

    def reshape(self, tensor: int, shape: Sequence[int]) -> int:
        wanted = self.constant(f"shape_{len(self._graph.operators)}", np.array(shape, np.int32))
        options, hint = schema.ReshapeOptionsT(list(shape)), [abs(size) for size in shape]
        return self.apply("RESHAPE", [tensor, wanted], options, shape=hint, kind=self._kind(tensor))[0]

    def split(self, tensor: int, parts: int, axis: int) -> list[int]:
        along = self.constant(f"axis_{len(self._graph.operators)}", np.int32(axis))
        shape = [size // parts if index == axis else size for index, size in enumerate(self.shape(tensor))]
        return self.apply("SPLIT", [along, tensor], schema.SplitOptionsT(parts), shape=shape, num_outputs=parts)

    def finish(self, description: bytes) -> bytearray:
        codes = [operator_code(operator, version) for operator, version in self._codes]
        return pack(schema.ModelT(operatorCodes=codes, subgraphs=[self._graph], buffers=self._buffers), description)


def operator_code(operator: str, version: int) -> schema.OperatorCodeT:
    builtin = getattr(schema.BuiltinOperator, operator, schema.BuiltinOperator.CUSTOM)
    return schema.OperatorCodeT(
        deprecatedBuiltinCode=min(builtin, _LAST_SHORT_CODE),  # all that runtimes before TensorFlow 2.4 read
        builtinCode=builtin,
        customCode=operator if builtin == schema.BuiltinOperator.CUSTOM else None,
        version=version,
    )


def pack(model: schema.ModelT, description: bytes) -> bytearray:
    """The file, with `description` within its first few hundred bytes."""
    sizes = [0 if buffer.data is None else len(buffer.data) for buffer in model.buffers]
    builder = flatbuffers.Builder(sum(sizes) + 512 * sum(len(graph.tensors) for graph in model.subgraphs))
    # A flatbuffer is built from its end to its start.
    aligned = []
    for buffer, size in zip(model.buffers, sizes, strict=True):
        builder.Prep(16, size)  # the schema asks for this, which its generated Python code does not heed
        aligned.append(buffer.Pack(builder))
    buffers = _vector(builder, aligned)
    graphs, codes, signatures = (
        _vector(builder, [each.Pack(builder) for each in part or ()])
        for part in (model.subgraphs, model.operatorCodes, model.signatureDefs)
    )
    text = builder.CreateString(description)
    schema.ModelStart(builder)
    schema.ModelAddVersion(builder, _SCHEMA_VERSION)
    schema.ModelAddOperatorCodes(builder, codes)
    schema.ModelAddSubgraphs(builder, graphs)
    schema.ModelAddDescription(builder, text)
    schema.ModelAddBuffers(builder, buffers)
    if model.signatureDefs:
        schema.ModelAddSignatureDefs(builder, signatures)
    builder.Finish(schema.ModelEnd(builder), file_identifier=b"TFL3")
    return builder.Output()


def _vector(builder: flatbuffers.Builder, tables: list[int]) -> int:
    builder.StartVector(4, len(tables), 4)
    for table in reversed(tables):
        builder.PrependUOffsetTRelative(table)
    return builder.EndVector()
