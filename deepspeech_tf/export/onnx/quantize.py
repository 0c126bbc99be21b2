"""Round a graph's weights to 8 bits, and multiply in 8 bits where that pays."""

import numpy as np
import onnx
from onnx import helper

from deepspeech_tf.export.onnx.graph import RUNTIME_DOMAIN, Graph

_FEWEST_WEIGHTS = 1024  # a smaller tensor stays as it is
# Weights are unsigned. With signed ones, an x86 processor without VNNI adds pairs of products in 16 bits, which
# saturate. Where there is VNNI, onnxruntime takes the same kernel for both.
_ZERO = np.array(128, np.uint8)
_OUTPUT_AXES = {"Conv": 0, "GRU": 1}  # of an operator's weights, unless it is the last


def quantize(exact: Graph) -> Graph:
    """The inputs of a large product are rounded as it runs. Other weights are widened to float32 on loading."""
    graph = exact.without_nodes()
    large = {
        name: array
        for name in exact.weights
        if (array := exact.constants[name]).size >= _FEWEST_WEIGHTS and array.squeeze().ndim > 1
    }
    for node in exact.nodes:
        kernel = large.get(node.input[1]) if len(node.input) > 1 else None
        if node.op_type == "MatMul" and kernel is not None and kernel.ndim == 2:
            _emit(graph, node, "Identity", [_product(graph, node.input[0], kernel)])
        elif node.op_type == "LSTM" and kernel is not None:
            _lstm(graph, node)
        else:
            axis = _OUTPUT_AXES.get(node.op_type, -1)
            inputs = [_widened(graph, large[name], axis) if name in large else name for name in node.input]
            _emit(graph, node, node.op_type, inputs, node.domain).attribute.extend(node.attribute)
    graph.prune()
    return graph


def _emit(graph: Graph, node: onnx.NodeProto, kind: str, inputs: list[str], domain: str = "") -> onnx.NodeProto:
    """A node that takes the place of `node`."""
    graph.nodes.append(helper.make_node(kind, inputs, node.output, domain=domain))
    return graph.nodes[-1]


def _rounded(weight: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """uint8 values around _ZERO, and a scale for each place on `axis`, in the shape that multiplies them."""
    others = tuple(each for each in range(weight.ndim) if each != axis % weight.ndim)
    scales = np.maximum(np.abs(weight).max(others, keepdims=True) / 127, np.float32(1e-30))
    return (np.rint(weight / scales) + _ZERO).astype(np.uint8, order="C"), scales


def _widened(graph: Graph, weight: np.ndarray, axis: int) -> str:
    """Not DequantizeLinear, which the runtime would compute anew for each clip."""
    values, scales = _rounded(weight, axis)
    centred = graph.add("Sub", graph.add("Cast", values, to=onnx.TensorProto.FLOAT), float(_ZERO))
    return graph.add("Mul", centred, scales)


def _product(graph: Graph, x: str, kernel: np.ndarray) -> str:
    values, scales = _rounded(kernel, 1)
    return graph.add("DynamicQuantizeMatMul", x, values, scales.ravel(), _ZERO, domain=RUNTIME_DOMAIN)


def _lstm(graph: Graph, node: onnx.NodeProto) -> None:
    kernels, scaling = [], []
    for name in node.input[1:3]:
        values, scales = _rounded(graph.constants[name].transpose(0, 2, 1), 2)
        kernels.append(graph.constant(values))
        scaling += graph.constant(scales[0]), graph.constant(np.full(scales[0].shape, _ZERO))
    optional = [*node.input[3:], *[""] * (8 - len(node.input))]
    inputs = [node.input[0], *kernels, *optional, *scaling]
    _emit(graph, node, "DynamicQuantizeLSTM", inputs, RUNTIME_DOMAIN).attribute.extend(node.attribute)
