"""An ONNX graph whose constants stay NumPy arrays, so that a large model is never copied into a protocol buffer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from deepspeech_tf import __version__
from deepspeech_tf.checkpoints.exported import open_session

OPSET, IR_VERSION = 20, 9  # those of onnxruntime 1.17
RUNTIME_DOMAIN = "com.microsoft"  # of onnxruntime's own operators
LARGEST_FILE_BYTES = 2**31 - 2**24  # a protocol buffer ends at 2 GiB. This leaves room for the nodes

_LARGE = 1024  # elements. A smaller constant may be a shape, which the runtime must see while it loads the graph
_ALIGNMENT = 2**16  # the runtime maps a weight that starts on a page, in place of copying it
_GRAPH_TAG = b"\x3a"  # of ModelProto.graph


@dataclass
class Graph:
    inputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    outputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    nodes: list[onnx.NodeProto] = field(default_factory=list)  # in the order of their use
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    weights: set[str] = field(default_factory=set)  # the constants that were learnt, unlike a filter bank or a shape
    _known: dict[Any, str] = field(default_factory=dict)  # the name of each constant and node, so that none is repeated

    def constant(self, value: Any) -> str:
        """Every integer becomes int64 and every Python float float32, as ONNX's operators take them."""
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        if array.dtype == np.int32:
            array = array.astype(np.int64)
        key = (array.dtype, array.shape, array.tobytes()) if array.size < _LARGE else id(array)
        name = self._known.setdefault(key, f"c{len(self._known)}")
        self.constants.setdefault(name, array)
        return name

    def add(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """An input is a name, or else a constant. Returns the name of the result, or a list if there are several."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        key = (kind, *names, repr(attributes))
        is_new, name = key not in self._known, self._known.setdefault(key, f"{kind}{len(self._known)}")
        results = [name, *(f"{name}.{number}" for number in range(1, outputs))]
        if is_new:
            self.nodes.append(helper.make_node(kind, names, results, **attributes))
        return name if outputs == 1 else results

    def without_nodes(self) -> "Graph":
        """A copy to rewrite the nodes into. The names that it gives out are new."""
        used = dict(enumerate(self._known.values()))
        return Graph(self.inputs, self.outputs, [], dict(self.constants), set(self.weights), used)

    def prune(self) -> None:
        """Drop what no output depends on."""
        needed, kept = {each.name for each in self.outputs}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {name: array for name, array in self.constants.items() if name in needed}

    @property
    def size_bytes(self) -> int:
        """Of the constants."""
        return sum(array.nbytes for array in self.constants.values())

    def runner(self, threads: int = 0) -> Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]:
        """Runs the graph on its arrays where they lie. That takes no more memory, but a file of it runs faster."""
        large = self._large_constants()
        graph = self._proto(large)
        for name, array in large.items():
            graph.input.append(helper.make_tensor_value_info(name, tensor_type(array.dtype), array.shape))
        session = open_session(_model(graph, {}).SerializeToString(), threads)
        return lambda inputs: session.run(None, {**inputs, **large})

    def write(
        self, file: BinaryIO, metadata: Mapping[str, str] | None = None, beside: tuple[str, BinaryIO] | None = None
    ) -> None:
        """Past LARGEST_FILE_BYTES, the weights need a file `beside` this one: its name, and the open file.

        The fields of a protocol buffer simply follow each other, so the weights are written one at a time.
        """
        large = self._large_constants()
        file.write(_model(None, metadata or {}).SerializeToString() + _GRAPH_TAG + _length(0))
        start = file.tell()
        file.write(self._proto(large).SerializeToString())
        for name, array in large.items():
            tensor = _external(name, array, *beside) if beside else numpy_helper.from_array(array, name)
            file.write(onnx.GraphProto(initializer=[tensor]).SerializeToString())
        length = _length(file.tell() - start)
        file.seek(start - len(length))
        file.write(length)

    def _large_constants(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in self.constants.items() if array.size >= _LARGE}

    def _proto(self, leave: Mapping[str, np.ndarray]) -> onnx.GraphProto:
        small = [numpy_helper.from_array(array, name) for name, array in self.constants.items() if name not in leave]
        return helper.make_graph(self.nodes, "model", self.inputs, self.outputs, small)


def tensor_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(np.int64 if dtype == np.int32 else dtype))


def value_info(name: str, dtype: Any, shape: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, tensor_type(dtype), shape)


def _model(graph: onnx.GraphProto | None, metadata: Mapping[str, str]) -> onnx.ModelProto:
    model = onnx.ModelProto(
        ir_version=IR_VERSION,
        opset_import=[helper.make_opsetid("", OPSET), helper.make_opsetid(RUNTIME_DOMAIN, 1)],
        producer_name="deepspeech-tf",
        producer_version=__version__,
        graph=graph,
    )
    helper.set_model_props(model, dict(metadata))
    return model


def _length(value: int) -> bytes:
    """A varint of five bytes whatever its value, so that it can be filled in afterwards."""
    return bytes([*(value >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)), value >> 28])


def _external(name: str, array: np.ndarray, file_name: str, file: BinaryIO) -> onnx.TensorProto:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    place = {"location": file_name, "offset": file.tell(), "length": array.nbytes}
    file.write(np.ascontiguousarray(array).data)
    return onnx.TensorProto(
        name=name,
        dims=array.shape,
        data_type=tensor_type(array.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()],
    )
