"""Round a graph's weights to 8 bits, and multiply in 8 bits where that pays."""

import numpy as np
import onnx
from onnx import helper

from deepspeech_tf.export.onnx.graph import RUNTIME_DOMAIN, Graph

_FEWEST_WEIGHTS = 1024  # a smaller tensor stays as it is
# Rounding a small product's inputs saves little, and the first and last layers, which are small, suffer most from it.
_FEWEST_FOR_PRODUCT, _SHARE_OF_LARGEST = 256 * 256, 1 / 8
_FEWEST_CHANNELS = 128  # that a convolution gives. With fewer, laying out its windows takes longer than their product
_OUTPUT_AXES = {"Conv": 0, "GRU": 1, "LSTM": 1}  # of an operator's weights, unless it is the last


def quantize(exact: Graph) -> Graph:
    """The inputs of a large product are rounded as it runs. Other weights are widened to float32 on loading."""
    graph = exact.without_nodes()
    large = {
        name: array
        for name in exact.weights
        if (array := exact.constants[name]).size >= _FEWEST_WEIGHTS and array.squeeze().ndim > 1
    }
    fewest = max([_FEWEST_FOR_PRODUCT, *(_SHARE_OF_LARGEST * array.size for array in large.values())])
    for node in exact.nodes:
        kernel = large.get(node.input[1], np.zeros(0)) if len(node.input) > 1 else np.zeros(0)
        pays = kernel.size >= fewest
        if pays and node.op_type == "MatMul" and kernel.ndim == 2:
            _emit(graph, node, "Identity", [_product(graph, node.input[0], kernel)])
        elif pays and node.op_type == "Conv" and len(kernel) >= _FEWEST_CHANNELS and _is_over_time(node):
            _convolution(graph, node, kernel)
        elif pays and node.op_type == "LSTM":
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


def _rounded(weight: np.ndarray, reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """int8 values in which `reach` becomes 127, and the scales that multiply them."""
    scales = np.maximum(reach / 127, np.float32(1e-30))
    return np.rint(weight / scales).astype(np.int8, order="C"), scales


def _widened(graph: Graph, weight: np.ndarray, axis: int) -> str:
    """With a scale for each place on `axis`. Not by DequantizeLinear, which the runtime would run for each clip."""
    others = tuple(each for each in range(weight.ndim) if each != axis % weight.ndim)
    values, scales = _rounded(weight, np.abs(weight).max(others, keepdims=True))
    return graph.add("Mul", graph.add("Cast", values, to=onnx.TensorProto.FLOAT), scales)


def rounded_kernel(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """kernel [inputs, outputs] -> its int8 values, and a scale for each output.

    An x86 processor without VNNI adds the products of two neighbouring inputs in 16 bits, and saturates. Inputs go up
    to 255, so no such pair of weights may add up to more than 128. Then every processor gives the same sums.
    """
    pairs = np.abs(kernel[:-1:2] + kernel[1::2])
    return _rounded(kernel, np.maximum(np.abs(kernel).max(axis=0), pairs.max(axis=0, initial=0)))


def _product(graph: Graph, x: str, kernel: np.ndarray) -> str:
    """The runtime rounds all of x with one scale, so a few loud frames would leave the others no precision.

    So each frame is divided by its own peak first.
    """
    highest, lowest = (graph.add(kind, x, [-1]) for kind in ("ReduceMax", "ReduceMin"))
    peaks = graph.add("Max", highest, graph.add("Neg", lowest), 1e-20)
    level = graph.add("Mul", x, graph.add("Reciprocal", peaks))
    return graph.add(
        "Mul", graph.add("DynamicQuantizeMatMul", level, *rounded_kernel(kernel), domain=RUNTIME_DOMAIN), peaks
    )


def _attributes(node: onnx.NodeProto) -> dict:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _is_over_time(convolution: onnx.NodeProto) -> bool:
    """Whether it is dense and one row high, and its padding does not depend on the length."""
    given = _attributes(convolution)
    is_plain = given["group"] == given["kernel_shape"][0] == given["strides"][0] == max(given["dilations"]) == 1
    return is_plain and "pads" not in given and ("auto_pad" not in given or given["strides"][1] == 1)


def _convolution(graph: Graph, node: onnx.NodeProto, kernel: np.ndarray) -> None:
    """As a product of each window's frames side by side, since the runtime's own 8-bit convolution is slow."""
    given, (outputs, _, _, size) = _attributes(node), kernel.shape
    x = graph.add("Transpose", node.input[0], perm=[0, 2, 3, 1])  # which undoes the one before it
    if "auto_pad" in given:
        x = graph.add("Pad", x, [0, 0, (size - 1) // 2, 0, 0, 0, size // 2, 0])
    frames = graph.add("Gather", graph.add("Shape", x), 2)
    starts = graph.add("Range", 0, graph.add("Sub", frames, size - 1), given["strides"][1])
    windows = graph.add("Gather", x, graph.add("Add", graph.add("Unsqueeze", starts, [1]), np.arange(size)), axis=2)
    rows = graph.add("Reshape", windows, [0, 0, 0, kernel.size // outputs])
    y = _product(graph, rows, kernel.transpose(2, 3, 1, 0).reshape(-1, outputs))
    graph.nodes.append(helper.make_node("Transpose", [y], node.output, perm=[0, 3, 1, 2]))


def _lstm(graph: Graph, node: onnx.NodeProto) -> None:
    kernels: list[str] = []
    scaling: list[str] = []
    for name in node.input[1:3]:
        values, scales = rounded_kernel(graph.constants[name][0].T)
        kernels.append(graph.constant(values[None]))
        scaling += graph.constant(scales[None]), graph.constant(np.zeros((1, len(scales)), np.int8))
    optional = [*node.input[3:], *[""] * (8 - len(node.input))]
    inputs = [node.input[0], *kernels, *optional, *scaling]
    _emit(graph, node, "DynamicQuantizeLSTM", inputs, RUNTIME_DOMAIN).attribute.extend(node.attribute)
