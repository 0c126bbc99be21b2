"""Writing a TFLite file one operator at a time."""

import struct
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np

from deepspeech_tf.checkpoints.schemas import tflite as schema

_SCHEMA_VERSION = 3
_TYPES = {
    "float32": schema.TensorType.FLOAT32,
    "int32": schema.TensorType.INT32,
    "int8": schema.TensorType.INT8,
}


class _AlignedBuffer(schema.BufferT):
    """The schema asks for data on 16-byte boundaries, which its generated Python code does not heed."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(16, len(self.data))
        return super().Pack(builder)


class GraphWriter:
    """Tensors are passed around as their indices. Operators run in the order in which they are added."""

    def __init__(self) -> None:
        self._graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name="main")
        self._buffers = [schema.BufferT()]  # computed tensors point at this empty one
        self._codes: dict[tuple[str, int], int] = {}

    def shape(self, tensor: int) -> list[int]:
        return self._graph.tensors[tensor].shape

    def _tensor(self, name: str, shape: Sequence[int], kind: int, data: np.ndarray | None = None) -> int:
        if data is not None:
            self._buffers.append(_AlignedBuffer(data=data))
        buffer = 0 if data is None else len(self._buffers) - 1
        self._graph.tensors.append(schema.TensorT(shape=list(shape), type=kind, buffer=buffer, name=name))
        return len(self._graph.tensors) - 1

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

    def string(self, name: str, value: bytes) -> int:
        """A tensor of strings is their count, the offset of each and of the end, then the bytes."""
        data = struct.pack("<3i", 1, 12, 12 + len(value)) + value
        return self._tensor(name, [1], schema.TensorType.STRING, np.frombuffer(data, np.uint8))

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
        return self._graph.tensors[tensor].type == schema.TensorType.INT8

    def reshape(self, tensor: int, shape: Sequence[int]) -> int:
        wanted = self.constant(f"shape_{len(self._graph.operators)}", np.array(shape, np.int32))
        kind = self._graph.tensors[tensor].type
        return self.apply("RESHAPE", [tensor, wanted], schema.ReshapeOptionsT(list(shape)), shape=shape, kind=kind)[0]

    def split(self, tensor: int, parts: int, axis: int) -> list[int]:
        along = self.constant(f"axis_{len(self._graph.operators)}", np.int32(axis))
        shape = [size // parts if index == axis else size for index, size in enumerate(self.shape(tensor))]
        return self.apply("SPLIT", [along, tensor], schema.SplitOptionsT(parts), shape=shape, num_outputs=parts)

    def finish(self, description: bytes) -> bytearray:
        """`description` ends up within the first few hundred bytes of the file."""
        codes = []
        for operator, version in self._codes:
            builtin = getattr(schema.BuiltinOperator, operator, schema.BuiltinOperator.CUSTOM)
            custom = operator if builtin == schema.BuiltinOperator.CUSTOM else None
            # Runtimes before TensorFlow 2.4 read only the deprecated field.
            codes.append(
                schema.OperatorCodeT(
                    deprecatedBuiltinCode=builtin, builtinCode=builtin, customCode=custom, version=version
                )
            )
        data_bytes = sum(len(buffer.data) + 64 for buffer in self._buffers[1:])
        builder = flatbuffers.Builder(data_bytes + 512 * len(self._graph.tensors))
        # A flatbuffer is built from its end to its start.
        parts = [self._buffers, [self._graph], codes]
        buffers, graphs, operator_codes = (_vector(builder, [each.Pack(builder) for each in part]) for part in parts)
        text = builder.CreateString(description)
        schema.ModelStart(builder)
        schema.ModelAddVersion(builder, _SCHEMA_VERSION)
        schema.ModelAddOperatorCodes(builder, operator_codes)
        schema.ModelAddSubgraphs(builder, graphs)
        schema.ModelAddDescription(builder, text)
        schema.ModelAddBuffers(builder, buffers)
        builder.Finish(schema.ModelEnd(builder), file_identifier=b"TFL3")
        return builder.Output()


def _vector(builder: flatbuffers.Builder, tables: list[int]) -> int:
    builder.StartVector(4, len(tables), 4)
    for table in reversed(tables):
        builder.PrependUOffsetTRelative(table)
    return builder.EndVector()
