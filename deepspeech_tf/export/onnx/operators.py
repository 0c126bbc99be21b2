"""Each of TensorFlow's ops in ONNX's operators.

A rule takes the graph, the op, and for each input its name, or its array if it is constant. It returns the name of the
result, or a list of them. Integers are int64 throughout.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.export.onnx.graph import Graph, tensor_type
from deepspeech_tf.export.onnx.layers import PLACEHOLDER

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}

_SAME_NAME = "Abs Ceil Cos Elu Equal Erf Exp Floor Greater Less Log Neg Pow Reciprocal Relu Round Selu Sigmoid Sign"
_SAME_NAME += " Sin Softmax LogSoftmax Softplus Softsign Sqrt Sub Tanh Tile Range"
_RENAMED = {
    **{name: name for name in _SAME_NAME.split()},
    "AddV2": "Add",
    "Add": "Add",
    "BiasAdd": "Add",
    "AddN": "Sum",
    "RealDiv": "Div",
    "Maximum": "Max",
    "Minimum": "Min",
    "GreaterEqual": "GreaterOrEqual",
    "LessEqual": "LessOrEqual",
    "BroadcastTo": "Expand",
    "LogicalAnd": "And",
    "LogicalOr": "Or",
    "LogicalNot": "Not",
    "ClipByValue": "Clip",
    "Size": "Size",
}
_REDUCTIONS = {"Sum": "ReduceSum", "Mean": "ReduceMean", "Max": "ReduceMax", "Min": "ReduceMin", "Prod": "ReduceProd"}
_REDUCTIONS |= {"All": "ReduceMin", "Any": "ReduceMax"}
_END = 2**62  # of any axis
_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


class Unsupported(Exception):
    """An op, or a use of one, that has no rule."""


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def _known(value: Any) -> Any:
    """A constant input as Python's numbers."""
    if isinstance(value, str):
        raise Unsupported("with a computed axis or weight")
    return value.tolist()


def _like(op: tf.Operation, number: float) -> np.ndarray:
    return np.array(number, op.outputs[0].dtype.as_numpy_dtype)


def _is(value: Any, number: float) -> bool:
    return not isinstance(value, str) and value.ndim == 0 and value == number


def _swap_last_axes(graph: Graph, x: Any, rank: int) -> Any:
    return graph.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


@rule(*_RENAMED)
def _renamed(graph: Graph, op: tf.Operation, *inputs: Any) -> Any:
    return graph.add(_RENAMED[op.type], *inputs)


@rule(PLACEHOLDER)
def _fused(graph: Graph, op: tf.Operation, *inputs: Any) -> Any:
    attributes = json.loads(op.get_attr("token"))
    kind, operands = attributes.pop("kind"), list(inputs)
    if kind in ("LSTM", "GRU"):  # whose lengths are int32
        operands[4] = graph.add("Cast", operands[4], to=6)
    return graph.add(kind, *operands, outputs=len(op.outputs), **attributes)


@rule("Identity", "IdentityN", "StopGradient", "EnsureShape", "ReadVariableOp")
def identity(graph: Graph, op: tf.Operation, *inputs: Any) -> Any:
    return list(inputs)


# Arithmetic.

RULES |= {
    "Square": lambda graph, op, x: graph.add("Mul", x, x),
    "SquaredDifference": lambda graph, op, x, y: graph.add("Mul", *[graph.add("Sub", x, y)] * 2),
    "Rsqrt": lambda graph, op, x: graph.add("Reciprocal", graph.add("Sqrt", x)),
    "Log1p": lambda graph, op, x: graph.add("Log", graph.add("Add", x, _like(op, 1))),
    "Erfc": lambda graph, op, x: graph.add("Sub", _like(op, 1), graph.add("Erf", x)),
    "Relu6": lambda graph, op, x: graph.add("Clip", x, _like(op, 0), _like(op, 6)),
    "LeakyRelu": lambda graph, op, x: graph.add("LeakyRelu", x, alpha=op.get_attr("alpha")),
    "NotEqual": lambda graph, op, x, y: graph.add("Not", graph.add("Equal", x, y)),
    "Einsum": lambda graph, op, *inputs: graph.add("Einsum", *inputs, equation=op.get_attr("equation")),
    "Cumsum": lambda graph, op, x, axis: graph.add(
        "CumSum", x, axis, exclusive=int(op.get_attr("exclusive")), reverse=int(op.get_attr("reverse"))
    ),
}


@rule("Mul")
def _multiply(graph: Graph, op: tf.Operation, x: Any, y: Any) -> Any:
    return y if _is(x, 1) else graph.add("Mul", x, y)  # swish has such a factor, which hides it from the runtime


@rule("FloorMod")
def _remainder(graph: Graph, op: tf.Operation, x: Any, y: Any) -> Any:
    if op.outputs[0].dtype.is_integer:
        return graph.add("Mod", x, y)
    return graph.add("Sub", x, graph.add("Mul", y, _floor_divide(graph, op, x, y)))


@rule("FloorDiv")
def _floor_divide(graph: Graph, op: tf.Operation, x: Any, y: Any) -> Any:
    if op.outputs[0].dtype.is_integer:  # ONNX rounds towards zero
        return graph.add("Div", graph.add("Sub", x, graph.add("Mod", x, y)), y)
    return graph.add("Floor", graph.add("Div", x, y))


@rule("Cast")
def _cast(graph: Graph, op: tf.Operation, x: Any) -> Any:
    before, after = (tensor_type(each.dtype.as_numpy_dtype) for each in (op.inputs[0], op.outputs[0]))
    return x if before == after else graph.add("Cast", x, to=after)


@rule("SelectV2")
def _select(graph: Graph, op: tf.Operation, condition: Any, x: Any, y: Any) -> Any:
    if op.outputs[0].dtype == tf.bool:  # for which the runtime has no Where
        otherwise = graph.add("And", graph.add("Not", condition), y)
        return graph.add("Or", graph.add("And", condition, x), otherwise)
    return graph.add("Where", condition, x, y)


@rule(*_REDUCTIONS)
def _reduce(graph: Graph, op: tf.Operation, x: Any, axes: Any) -> Any:
    options = {"keepdims": int(op.get_attr("keep_dims")), "noop_with_empty_axes": 1}
    return graph.add(_REDUCTIONS[op.type], x, np.ravel(_known(axes)).astype(np.int64), **options)


@rule("MatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(graph: Graph, op: tf.Operation, *inputs: Any) -> Any:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    operands = [
        _swap_last_axes(graph, x, tensor.shape.rank) if op.get_attr(flag) else x
        for x, tensor, flag in zip(inputs, op.inputs, flags, strict=True)
    ]
    return graph.add("MatMul", *operands)


@rule("RFFT")
def _fourier(graph: Graph, op: tf.Operation, x: Any, size: Any) -> Any:
    """A complex number becomes a last axis of two, which only the next rule reads."""
    return graph.add("DFT", graph.add("Unsqueeze", x, [-1]), size[0], -2, onesided=1)


@rule("ComplexAbs")
def _magnitude(graph: Graph, op: tf.Operation, x: Any) -> Any:
    return graph.add("ReduceL2", x, [-1], keepdims=0)


# Convolution and pooling, which ONNX does with the channels first.


def _windowed(graph: Graph, op: tf.Operation, kind: str, x: Any, *kernel: Any, **attributes: Any) -> Any:
    if op.get_attr("data_format") != b"NHWC":
        raise Unsupported("with the channels first")
    padding = op.get_attr("padding")
    if padding == b"EXPLICIT":
        attributes["pads"] = [op.get_attr("explicit_paddings")[index] for index in (2, 4, 3, 5)]
    elif padding == b"SAME" and max(attributes.get("dilations", [1])) > 1:  # the runtime cannot work these out
        spans = (np.array(attributes["kernel_shape"]) - 1) * attributes["dilations"]
        attributes["pads"] = [*(spans // 2).tolist(), *(spans - spans // 2).tolist()]
    elif padding == b"SAME":
        attributes["auto_pad"] = "SAME_UPPER"
    x = graph.add("Transpose", x, perm=_TO_CHANNELS_FIRST)
    y = graph.add(kind, x, *kernel, strides=op.get_attr("strides")[1:3], **attributes)
    return graph.add("Transpose", y, perm=_TO_CHANNELS_LAST)


@rule("Conv2D", "DepthwiseConv2dNative")
def _convolve(graph: Graph, op: tf.Operation, x: Any, kernel: Any) -> Any:
    if isinstance(kernel, str):
        raise Unsupported("with a computed kernel")
    if op.type != "Conv2D":
        kernel = kernel.reshape(*kernel.shape[:2], 1, -1)
    return _windowed(
        *(graph, op, "Conv", x, np.ascontiguousarray(kernel.transpose(3, 2, 0, 1))),
        kernel_shape=kernel.shape[:2],
        dilations=op.get_attr("dilations")[1:3],
        group=op.inputs[0].shape[-1] // kernel.shape[2],
    )


@rule("MaxPool", "AvgPool")
def _pool(graph: Graph, op: tf.Operation, x: Any) -> Any:
    kind = "MaxPool" if op.type == "MaxPool" else "AveragePool"
    return _windowed(graph, op, kind, x, kernel_shape=op.get_attr("ksize")[1:3])


# Shapes and places.

RULES |= {
    "Shape": lambda graph, op, x: graph.add("Shape", x),
    "Reshape": lambda graph, op, x, shape: graph.add("Reshape", x, shape, allowzero=1),
    "Transpose": lambda graph, op, x, order: graph.add("Transpose", x, perm=_known(order)),
    "ExpandDims": lambda graph, op, x, axis: graph.add("Unsqueeze", x, np.ravel(_known(axis))),
    "ConcatV2": lambda graph, op, *inputs: graph.add("Concat", *inputs[:-1], axis=_known(inputs[-1])),
    "GatherV2": lambda graph, op, x, indices, axis: _gather(graph, op, x, indices, _known(axis)),
    "Fill": lambda graph, op, shape, value: graph.add("Expand", value, shape),
    "ZerosLike": lambda graph, op, x: graph.add("Expand", _like(op, 0), graph.add("Shape", x)),
    "OnesLike": lambda graph, op, x: graph.add("Expand", _like(op, 1), graph.add("Shape", x)),
    "Split": lambda graph, op, axis, x: graph.add(
        "Split", x, axis=_known(axis), num_outputs=len(op.outputs), outputs=len(op.outputs)
    ),
}


def _gather(graph: Graph, op: tf.Operation, x: Any, indices: Any, axis: int) -> Any:
    if op.get_attr("batch_dims"):
        raise Unsupported("with batch axes")
    return graph.add("Gather", x, indices, axis=axis)


@rule("Squeeze")
def _squeeze(graph: Graph, op: tf.Operation, x: Any) -> Any:
    axes = op.get_attr("squeeze_dims")
    return graph.add("Squeeze", x, axes) if axes else graph.add("Squeeze", x)


@rule("Pack")
def _stack(graph: Graph, op: tf.Operation, *inputs: Any) -> Any:
    axis = op.get_attr("axis")
    parts = [graph.add("Unsqueeze", x, [axis]) if isinstance(x, str) else np.expand_dims(x, axis) for x in inputs]
    return graph.add("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]


@rule("Unpack")
def _unstack(graph: Graph, op: tf.Operation, x: Any) -> Any:
    return [graph.add("Gather", x, index, axis=op.get_attr("axis")) for index in range(len(op.outputs))]


@rule("SplitV")
def _split(graph: Graph, op: tf.Operation, x: Any, sizes: Any, axis: Any) -> Any:
    sizes, axis = np.array(_known(sizes)), _known(axis)
    if sizes.min() < 0:
        sizes[sizes < 0] = op.inputs[0].shape[axis] - sizes[sizes >= 0].sum()
    return graph.add("Split", x, sizes, axis=axis, outputs=len(sizes))


@rule("Pad", "PadV2", "MirrorPad")
def _pad(graph: Graph, op: tf.Operation, x: Any, widths: Any, *value: Any) -> Any:
    if op.type == "MirrorPad" and op.get_attr("mode") != b"REFLECT":
        raise Unsupported("in its symmetric mode")
    if isinstance(widths, str):
        widths = graph.add("Reshape", graph.add("Transpose", widths), [-1])
    elif widths.any():
        widths = widths.T.ravel()
    else:
        return x
    return graph.add("Pad", x, widths, *value, mode="reflect" if op.type == "MirrorPad" else "constant")


@rule("ReverseV2")
def _reverse(graph: Graph, op: tf.Operation, x: Any, axes: Any) -> Any:
    count = len(_known(axes))
    return graph.add("Slice", x, [-1] * count, [-_END] * count, axes, [-1] * count)


@rule("Slice")
def _slice(graph: Graph, op: tf.Operation, x: Any, begin: Any, size: Any) -> Any:
    return graph.add(
        "Slice", x, begin, graph.add("Where", graph.add("Less", size, 0), _END, graph.add("Add", begin, size))
    )


@rule("StridedSlice")
def _index(graph: Graph, op: tf.Operation, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    """Python's indexing, an entry at a time. The last comes first, so that the earlier axes keep their numbers."""

    def marked(mask: str) -> list[bool]:
        return [bool(op.get_attr(f"{mask}_mask") >> place & 1) for place in range(len(strides))]

    def item(vector: Any, place: Any) -> Any:
        return graph.add("Gather", vector, place) if isinstance(vector, str) else vector[place]

    strides = _known(strides)
    from_start, to_end, is_ellipsis, is_new, is_index = map(
        marked, ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    rank, named_axes = op.inputs[0].shape.rank, len(strides) - sum(is_ellipsis) - sum(is_new)
    axis = rank if any(is_ellipsis) else named_axes
    for place, stride in reversed(list(enumerate(strides))):
        axis -= rank - named_axes if is_ellipsis[place] else not is_new[place]
        if is_new[place]:
            x = graph.add("Unsqueeze", x, [axis])
        elif is_index[place]:
            x = graph.add("Gather", x, item(begin, place), axis=axis)
        elif not (is_ellipsis[place] or (from_start[place] and to_end[place] and stride == 1)):
            first = [0 if stride > 0 else -1] if from_start[place] else item(begin, [place])
            last = [_END if stride > 0 else -_END] if to_end[place] else item(end, [place])
            x = graph.add("Slice", x, first, last, [axis], [stride])
    return x
