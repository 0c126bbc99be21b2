"""Writing a TFLite file one operator at a time."""

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import flatbuffers
import numpy as np

from deepspeech_tf.checkpoints.original.schemas import tflite as schema

_SCHEMA_VERSION = 3
_NO_BIAS = -1
_INT8_PRODUCT_VERSION = 3  # FULLY_CONNECTED with int8 weights and float activations
_LAST_SHORT_CODE = 127  # stands for every operator from there on in the deprecated field
_BINARY_OPTIONS = {
    "ADD": schema.AddOptionsT,
    "SUB": schema.SubOptionsT,
    "MUL": schema.MulOptionsT,
    "DIV": schema.DivOptionsT,
}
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
    """Tensors are passed around as their indices. Operators run in the order in which they are added.

    The shape of a computed tensor is only a hint: the runtime works it out anew from those of the inputs.
    """

    def __init__(self) -> None:
        self._graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name="main")
        self._graphs = [self._graph]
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

    def _kind(self, tensor: int) -> int:
        return self._graph.tensors[tensor].type

    def input(self, name: str, shape: Sequence[int], any_length: bool = False) -> int:
        self._graph.inputs.append(self._tensor(name, shape, schema.TensorType.FLOAT32))
        if any_length:
            self._graph.tensors[-1].shapeSignature = [-1, *shape[1:]]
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

    def integers(self, values: Any) -> int:
        return self.constant("integers", np.array(values, np.int32))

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

    def mean(self, x: int, axes: Sequence[int]) -> int:
        return self.apply("MEAN", [x, self.integers(axes)], schema.ReducerOptionsT(True))[0]

    def pad(self, x: int, edges: Sequence[tuple[int, int]]) -> int:
        return self.apply("PAD", [x, self.integers(edges)], kind=self._kind(x))[0]

    def product(self, x: int, matrix: int, num_outputs: int) -> int:
        """x [rows, inputs] and matrix [outputs, inputs] -> [rows, outputs]."""
        return self.apply(
            "FULLY_CONNECTED",
            [x, matrix, _NO_BIAS],
            schema.FullyConnectedOptionsT(),
            shape=[self.shape(x)[0], num_outputs],
            version=_INT8_PRODUCT_VERSION if self.is_int8(matrix) else 1,
        )[0]

    def convolve(
        self, x: int, kernel: int, channels: int, strides: tuple[int, int], dilation: int = 1, depthwise: bool = False
    ) -> int:
        """x [1, rows, columns, inputs] and kernel [outputs, rows, columns, inputs], with no padding.

        A depthwise kernel is [1, rows, columns, channels]. The dilation is that of the rows.
        """
        options = schema.DepthwiseConv2DOptionsT(depthMultiplier=1) if depthwise else schema.Conv2DOptionsT()
        options.padding, options.dilationHFactor = schema.Padding.VALID, dilation
        options.strideH, options.strideW = strides
        inputs = [x, kernel, self.constant("no_bias", np.zeros(channels, np.float32))]
        operator, version = ("DEPTHWISE_CONV_2D", 2) if depthwise else ("CONV_2D", 1)
        return self.apply(operator, inputs, options, shape=[1, 1, 1, channels], version=version)[0]

    def loop(self, condition: Callable[..., list[int]], body: Callable[..., list[int]], start: list[int]) -> list[int]:
        """The last values. Each function fills a subgraph, so it can use no tensor but its arguments and its own."""
        outer, forms = self._graph, [(self.shape(tensor), self._kind(tensor)) for tensor in start]
        options = schema.WhileOptionsT(len(self._graphs), len(self._graphs) + 1)
        for function in (condition, body):
            self._graph = schema.SubGraphT(tensors=[], operators=[], name=f"loop_{len(self._graphs)}")
            self._graphs.append(self._graph)
            self._graph.inputs = [self._tensor(f"value_{number}", *form) for number, form in enumerate(forms)]
            self._graph.outputs = function(*self._graph.inputs)
        self._graph = outer
        outputs = self.apply("WHILE", start, options, num_outputs=len(start))
        for tensor, form in zip(outputs, forms, strict=True):
            outer.tensors[tensor].shape, outer.tensors[tensor].type = form
        return outputs

    def reshape(self, tensor: int, shape: Sequence[int]) -> int:
        wanted = self.constant(f"shape_{len(self._graph.operators)}", np.array(shape, np.int32))
        options, hint = schema.ReshapeOptionsT(list(shape)), [abs(size) for size in shape]
        return self.apply("RESHAPE", [tensor, wanted], options, shape=hint, kind=self._kind(tensor))[0]

    def split(self, tensor: int, parts: int, axis: int) -> list[int]:
        along = self.constant(f"axis_{len(self._graph.operators)}", np.int32(axis))
        shape = [size // parts if index == axis else size for index, size in enumerate(self.shape(tensor))]
        return self.apply("SPLIT", [along, tensor], schema.SplitOptionsT(parts), shape=shape, num_outputs=parts)

    def finish(self, description: bytes, signature: str = "") -> bytearray:
        """`description` ends up within the first few hundred bytes of the file. `signature` is one's name."""
        codes = []
        for operator, version in self._codes:
            builtin = getattr(schema.BuiltinOperator, operator, schema.BuiltinOperator.CUSTOM)
            custom = operator if builtin == schema.BuiltinOperator.CUSTOM else None
            # Runtimes before TensorFlow 2.4 read only the deprecated field.
            short = min(builtin, _LAST_SHORT_CODE)
            codes.append(
                schema.OperatorCodeT(
                    deprecatedBuiltinCode=short, builtinCode=builtin, customCode=custom, version=version
                )
            )
        data_bytes = sum(len(buffer.data) + 64 for buffer in self._buffers[1:])
        builder = flatbuffers.Builder(data_bytes + 512 * sum(len(graph.tensors) for graph in self._graphs))
        # A flatbuffer is built from its end to its start.
        parts = [self._buffers, self._graphs, codes]
        buffers, graphs, operator_codes = (_vector(builder, [each.Pack(builder) for each in part]) for part in parts)
        signatures = _vector(builder, [self._signature(signature).Pack(builder)]) if signature else None
        text = builder.CreateString(description)
        schema.ModelStart(builder)
        schema.ModelAddVersion(builder, _SCHEMA_VERSION)
        schema.ModelAddOperatorCodes(builder, operator_codes)
        schema.ModelAddSubgraphs(builder, graphs)
        schema.ModelAddDescription(builder, text)
        schema.ModelAddBuffers(builder, buffers)
        if signatures is not None:
            schema.ModelAddSignatureDefs(builder, signatures)
        builder.Finish(schema.ModelEnd(builder), file_identifier=b"TFL3")
        return builder.Output()

    def _signature(self, key: str) -> Any:
        inputs, outputs = (
            [schema.TensorMapT(self._graph.tensors[tensor].name, tensor) for tensor in tensors]
            for tensors in (self._graph.inputs, self._graph.outputs)
        )
        return schema.SignatureDefT(inputs, outputs, key)


def _vector(builder: flatbuffers.Builder, tables: list[int]) -> int:
    builder.StartVector(4, len(tables), 4)
    for table in reversed(tables):
        builder.PrependUOffsetTRelative(table)
    return builder.EndVector()
