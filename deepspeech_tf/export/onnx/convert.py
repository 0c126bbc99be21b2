"""Trace a function of Keras layers and TensorFlow ops, and translate its graph to ONNX.

The weights are not copied, and whatever does not depend on the inputs is computed here, once.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.export.onnx import layers
from deepspeech_tf.export.onnx.graph import Graph, value_info
from deepspeech_tf.export.onnx.operators import RULES, Unsupported, identity
from deepspeech_tf.ops import native


def convert_network(network: keras.Model) -> Graph:
    """Of a float32 network: features [batch, frames, size], int64 lengths [batch] -> outputs, output_lengths."""
    inputs = [tf.TensorSpec(network.inputs[0].shape, name="features"), tf.TensorSpec([None], tf.int32, "lengths")]
    return convert(lambda *given: dict(zip(("outputs", "output_lengths"), network(given), strict=True)), inputs)


def convert(function: Callable[..., Mapping[str, tf.Tensor]], inputs: Sequence[tf.TensorSpec]) -> Graph:
    """`inputs` are named, and `function` returns the outputs by name. Raises `Unsupported`."""
    with tf.device("/CPU:0"), native.as_without_gpu(), native.plain_ops():
        with layers.fused():
            traced = tf.function(function, autograph=False).get_concrete_function(*inputs)
        return _translate(traced, inputs)


def _translate(traced: Any, inputs: Sequence[tf.TensorSpec]) -> Graph:
    graph, outputs = Graph(), traced.graph.structured_outputs
    # The name of each TensorFlow tensor -> its name in ONNX, or its value if it is constant.
    values: dict[str, Any] = {tensor.name: spec.name for tensor, spec in zip(traced.inputs, inputs, strict=False)}
    variables = {id(variable.handle): variable for variable in traced.variables}
    learnt = set()
    for captured, tensor in traced.graph.captures:
        if id(captured) in variables:
            learnt.add(tensor.name)
            captured = variables[id(captured)].value()
        values[tensor.name] = np.asarray(memoryview(captured))  # unlike numpy(), this makes no copy
    for op in _needed(traced.graph, outputs.values()):
        if op.type != "Placeholder":
            before = len(graph.nodes)
            results = _results(graph, op, [values[tensor.name] for tensor in op.inputs])
            values.update(zip((tensor.name for tensor in op.outputs), results, strict=True))
            if any(tensor.name in learnt for tensor in op.inputs):
                learnt.update(tensor.name for tensor in op.outputs if not isinstance(values[tensor.name], str))
                graph.weights.update(name for node in graph.nodes[before:] for name in node.input)
    graph.inputs = [value_info(spec.name, spec.dtype.as_numpy_dtype, spec.shape) for spec in inputs]
    for name, tensor in outputs.items():
        graph.nodes.append(helper.make_node("Identity", [values[tensor.name]], [name]))
        graph.outputs.append(value_info(name, tensor.dtype.as_numpy_dtype, tensor.shape))
    graph.prune()
    graph.weights &= graph.constants.keys()
    return graph


def _needed(graph: tf.Graph, outputs: Iterable[tf.Tensor]) -> list[tf.Operation]:
    """The ops that `outputs` depend on, in the order of their use."""
    needed = {tensor.op for tensor in outputs}
    for op in reversed(graph.get_operations()):
        if op in needed:
            needed.update(tensor.op for tensor in op.inputs)
    return [op for op in graph.get_operations() if op in needed]


def _results(graph: Graph, op: tf.Operation, inputs: list[Any]) -> list[Any]:
    if op.type == "Const":
        return [tf.make_ndarray(op.get_attr("value"))]
    if (size := _static_size(op)) is not None:
        return [np.array(size, op.outputs[0].dtype.as_numpy_dtype)]
    is_constant = not any(isinstance(each, str) for each in inputs)
    if is_constant and op.type != layers.PLACEHOLDER and RULES.get(op.type) is not identity:
        return _computed(op, inputs)
    if op.type not in RULES:
        raise Unsupported(f"TensorFlow's op {op.type} (in {op.name})")
    try:
        results = RULES[op.type](graph, op, *inputs)
    except Unsupported as error:
        raise Unsupported(f"TensorFlow's op {op.type} {error} (in {op.name})") from None
    return results if isinstance(results, list) else [results]


def _static_size(op: tf.Operation) -> Any:
    """If `op` takes sizes from a tensor's shape, and those are known."""
    if op.type != "StridedSlice" or op.inputs[0].op.type != "Shape" or op.inputs[0].op.inputs[0].shape.rank is None:
        return None
    bounds = [tf.get_static_value(each) for each in op.inputs[1:]]
    if any(each is None for each in bounds):
        return None
    shape = [-1 if size is None else size for size in op.inputs[0].op.inputs[0].shape]
    [sizes] = _computed(op, [np.array(shape), *bounds])
    return sizes if (sizes >= 0).all() else None


def _computed(op: tf.Operation, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Run the op. Its Python function takes the inputs first, and then the attributes that they do not imply."""
    function, rest = getattr(tf.raw_ops, op.type), iter(inputs)
    names = [name for name in inspect.signature(function).parameters if name != "name"]
    arguments: dict[str, Any] = {}
    for name, argument in zip(names, op.op_def.input_arg, strict=False):
        is_list = bool(argument.number_attr)
        arguments[name] = [next(rest) for _ in range(op.get_attr(argument.number_attr))] if is_list else next(rest)
    for name in names[len(arguments) :]:
        arguments[name] = op.get_attr("squeeze_dims" if op.type == "Squeeze" else name)
    return [np.asarray(each) for each in tf.nest.flatten(function(**arguments))]
