"""Round a graph's weights to 8 bits, and multiply in 8 bits where that pays."""

from collections import Counter

import numpy as np
import onnx
from onnx import helper

from deepspeech_tf.export.onnx.graph import RUNTIME_DOMAIN, Graph

_FEWEST_WEIGHTS = 1024  # a smaller tensor stays as it is
# Rounding a small product's inputs saves little, and the first and last layers, which are small, suffer most from it.
_FEWEST_FOR_PRODUCT, _SHARE_OF_LARGEST = 256 * 256, 1 / 8
_OUTPUT_AXES = {"Conv": 0, "GRU": 1, "LSTM": 1}  # of an operator's weights, unless it is the last


def quantize(exact: Graph) -> Graph:
    """The inputs of a large product are rounded as it runs. Other weights are widened to float32 on loading."""
    graph, biases = exact.without_nodes(), _biases(exact)
    large = {
        name: array
        for name in exact.weights
        if (array := exact.constants[name]).size >= _FEWEST_WEIGHTS and array.squeeze().ndim > 1
    }
    fewest = max([_FEWEST_FOR_PRODUCT, *(_SHARE_OF_LARGEST * array.size for array in large.values())])
    done: set[str] = set()
    for node in exact.nodes:
        if node.output[0] in done:
            continue
        kernel = large.get(node.input[1], np.zeros(0)) if len(node.input) > 1 else np.zeros(0)
        pays = kernel.size >= fewest
        if pays and node.op_type == "MatMul" and kernel.ndim == 2:
            addition = biases.get(node.output[0])
            bias = ["", addition.input[1]] if addition else []
            inputs = [node.input[0], *_kernel(graph, kernel), *bias]
            done.update(_emit(graph, addition or node, "DynamicQuantizeMatMul", inputs, RUNTIME_DOMAIN).output)
        elif pays and node.op_type == "Conv" and _is_over_time(node):
            _convolution(graph, node, kernel)
        elif pays and node.op_type == "LSTM":
            _lstm(graph, node)
        else:
            axis = _OUTPUT_AXES.get(node.op_type, -1)
            inputs = [_widened(graph, large[name], axis) if name in large else name for name in node.input]
            _emit(graph, node, node.op_type, inputs, node.domain).attribute.extend(node.attribute)
    graph.prune()
    return graph


def _biases(graph: Graph) -> dict[str, onnx.NodeProto]:
    """The tensors that serve only to have a bias added -> that addition."""
    uses = Counter(name for node in graph.nodes for name in node.input)
    additions = (node for node in graph.nodes if node.op_type == "Add" and uses[node.input[0]] == 1)
    return {node.input[0]: node for node in additions if _is_vector(graph.constants.get(node.input[1]))}


def _is_vector(array: np.ndarray | None) -> bool:
    return array is not None and array.ndim == 1 and array.size > 1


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


def _kernel(graph: Graph, kernel: np.ndarray) -> list[str]:
    return [graph.constant(each) for each in rounded_kernel(kernel)]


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
    x, scale, zero = graph.add("DynamicQuantizeLinear", x, outputs=3)
    frames = graph.add("Gather", graph.add("Shape", x), 2)
    starts = graph.add("Range", 0, graph.add("Sub", frames, size - 1), given["strides"][1])
    windows = graph.add("Gather", x, graph.add("Add", graph.add("Unsqueeze", starts, [1]), np.arange(size)), axis=2)
    rows = graph.add("Reshape", windows, [0, 0, 0, kernel.size // outputs])
    values, scales = _kernel(graph, kernel.transpose(2, 3, 1, 0).reshape(-1, outputs))
    y = graph.add("MatMulIntegerToFloat", rows, values, scale, scales, zero, domain=RUNTIME_DOMAIN)
    graph.nodes.append(helper.make_node("Transpose", [y], node.output, perm=[0, 3, 1, 2]))


def _lstm(graph: Graph, node: onnx.NodeProto) -> None:
    kernels, scaling = [], []
    for name in node.input[1:3]:
        values, scales = rounded_kernel(graph.constants[name][0].T)
        kernels.append(graph.constant(values[None]))
        scaling += graph.constant(scales[None]), graph.constant(np.zeros((1, len(scales)), np.int8))
    optional = [*node.input[3:], *[""] * (8 - len(node.input))]
    inputs = [node.input[0], *kernels, *optional, *scaling]
    _emit(graph, node, "DynamicQuantizeLSTM", inputs, RUNTIME_DOMAIN).attribute.extend(node.attribute)
