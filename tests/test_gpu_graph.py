"""An audit of each model's training step, as it is traced when TensorFlow reports a GPU. Nothing here runs on one."""

import functools
from unittest import mock

import pytest
from tensorflow.python.framework import kernels

from deepspeech_tf.backend import tf
from deepspeech_tf.training.metrics import GpuTimer
from steps import make_step

SMALL_DS2 = {"model": "deepspeech2", "n_hidden": 16, "rnn_layers": 2, "conv_channels": 8}
SMALL_BLOCKS = {"blocks": 2, "sub_blocks": 2, "channels": 16, "dense_residuals": True}
# The options, and how many recurrent layers they make.
MODELS = {
    "deepspeech1": ({"n_hidden": 16, "precision": "float16"}, 1),
    "deepspeech1, float32": ({"n_hidden": 16, "layer_norm": True}, 1),
    "deepspeech2": ({**SMALL_DS2, "precision": "float16", "optimizer": "adamw"}, 4),
    "deepspeech2, gru": ({**SMALL_DS2, "rnn_type": "gru", "bidirectional": False, "precision": "float16"}, 2),
    "jasper": ({"model": "jasper", **SMALL_BLOCKS, "precision": "float16", "optimizer": "novograd"}, 0),
    "quartznet": ({"model": "quartznet", **SMALL_BLOCKS, "precision": "bfloat16", "optimizer": "muon"}, 0),
}
FLOATS = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
CALLS = ("PartitionedCall", "StatefulPartitionedCall", "If", "StatelessIf")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("model", MODELS),
    pytest.mark.filterwarnings("error::UserWarning"),
]


def ordinary_operations(graph):
    """Without the rare branch of an `If`: a batch that cuDNN's CTC cannot take, or a step that times the cards."""
    for operation in graph.get_operations():
        yield operation
        if operation.type in CALLS:
            name = operation.get_attr("f" if "Call" in operation.type else "then_branch").name
            outer = graph
            while name not in outer._functions:
                outer = outer.outer_graph
            yield from ordinary_operations(outer._functions[name].graph)


@functools.cache
def traced(model):
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    with mock.patch.object(tf.config, "list_logical_devices", lambda kind=None: [gpu]):
        step = make_step(dropout_rate=0.1, **MODELS[model][0])
        step.timer = GpuTimer(1)  # as it has on several cards
        graphs = [each.get_concrete_function().graph for each in (step.gradient_graph, step.update_graph)]
        return [operation for graph in graphs for operation in ordinary_operations(graph)]


def test_every_recurrent_layer_and_the_loss_are_on_cudnn(model):
    types = [operation.type for operation in traced(model)]
    assert types.count("CudnnRNNV3") == types.count("CudnnRNNBackpropV3") == MODELS[model][1]
    assert (types.count("CTCLossV2"), types.count("CTCLoss")) == (1, 0)


def test_there_is_no_loop_and_no_call_to_python(model):
    assert [op.name for op in traced(model) if "While" in op.type or "PyFunc" in op.type] == []


def has_gpu_kernel(operation):
    def fits(kernel):
        allowed = {each.name: each.allowed_values.list.type for each in kernel.constraint}
        return all(operation.get_attr(name).as_datatype_enum in types for name, types in allowed.items() if types)

    registered = kernels.get_registered_kernels_for_op(operation.type).kernel
    return any(kernel.device_type in ("GPU", "DEFAULT") and fits(kernel) for kernel in registered)


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow lists no GPU kernels")
def test_no_logits_or_other_floats_go_to_the_host(model):
    """TensorFlow silently moves an op to the CPU if it has no GPU kernel for its types."""
    on_floats = [op for op in traced(model) if any(tensor.dtype in FLOATS for tensor in (*op.inputs, *op.outputs))]
    assert {(op.type, op.outputs[0].dtype.name) for op in on_floats if not has_gpu_kernel(op)} == set()


def test_products_in_16_bits_have_sizes_that_suit_tensor_cores(model):
    products = [op for op in traced(model) if op.type == "MatMul" and op.outputs[0].dtype != tf.float32]
    sizes = {size for op in products for tensor in op.inputs for size in tensor.shape if size}
    assert bool(products) == (model not in ("deepspeech1, float32", "deepspeech2", "deepspeech2, gru"))
    assert {size for size in sizes if size % 8} <= {19 * 26}  # DeepSpeech's input window
