"""The `.tflite` of every model that the old clients cannot load: a whole clip's samples in, its logits out."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.original.contract import label_bytes
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.console import native_noise_hidden
from deepspeech_tf.export.flatbuffer import operator_code, pack, quantize
from deepspeech_tf.export.plan import STAMP
from deepspeech_tf.models.build import named_weights

_OUTPUTS = ("logits", "alphabet", "language", "sample_rate", "stride", "frame_step_ms")
_FEATURES_SCOPE = "feature_extractor"
# The operators whose second input is a kernel, and its axis of outputs.
_OUTPUT_AXES = {
    schema.BuiltinOperator.FULLY_CONNECTED: 0,
    schema.BuiltinOperator.CONV_2D: 0,
    schema.BuiltinOperator.DEPTHWISE_CONV_2D: 3,
}
# The versions of these operators that take a scale for each output.
_DEQUANTIZE_VERSION, _FULLY_CONNECTED_VERSION = 5, 12


def build_clip_tflite(network: keras.Model, spec: ModelSpec, options: ExportOptions) -> bytearray:
    """Call it under `native.plain_ops`. The file holds only builtin operators."""
    stride = spec.family.output_stride

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float32, "samples")], autograph=False)
    def run(samples: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.name_scope(_FEATURES_SCOPE):
            features, frames = spec.extractor.graph(tf.expand_dims(samples, 0), tf.shape(samples))
        logits, _ = network((tf.reshape(features, [1, -1, spec.extractor.size]), tf.maximum(frames, 1)))
        return {
            "logits": tf.reshape(logits, [-1, spec.alphabet.num_classes]),
            "alphabet": tf.constant(label_bytes(spec.alphabet)),
            "language": tf.constant([options.export_language.encode(errors="replace") or b"und"]),  # undetermined
            "sample_rate": tf.constant(spec.features.audio_sample_rate),
            "stride": tf.constant(stride),
            "frame_step_ms": tf.constant(spec.frame_step_ms),
        }

    owner = tf.Module()
    owner.weights = named_weights(network)
    with native_noise_hidden():
        converted = tf.lite.TFLiteConverter.from_concrete_functions([run.get_concrete_function()], owner).convert()
    model = schema.ModelT.InitFromPackedBuf(converted, 0)
    _name_as_in_signature(model)
    if options.export_quantize:
        _round_kernels(model)
    return pack(model, STAMP)


def _name_as_in_signature(model: schema.ModelT) -> None:
    """For runtimes without signatures, which find a tensor by its name or its place."""
    graph, signature = model.subgraphs[0], model.signatureDefs[0]
    places = {each.name.decode(): each.tensorIndex for each in (*signature.inputs, *signature.outputs)}
    for name, index in places.items():
        graph.tensors[index].name = name.encode()
    graph.outputs = [places[name] for name in _OUTPUTS]


def _round_kernels(model: schema.ModelT) -> None:
    """Store the network's kernels as int8, and widen them on loading.

    The converter's own int8 would also round the features' matrices, and each convolution's input with one scale for
    the whole clip. Only a recurrent product stays int8 when it runs, since reading its kernel is most of its time.
    """
    dequantize, int8_product = len(model.operatorCodes), len(model.operatorCodes) + 1
    model.operatorCodes += [
        operator_code("DEQUANTIZE", _DEQUANTIZE_VERSION),
        operator_code("FULLY_CONNECTED", _FULLY_CONNECTED_VERSION),
    ]
    for graph in model.subgraphs:
        in_loop, widening = graph is not model.subgraphs[0], []
        for operator in graph.operators:
            kind = model.operatorCodes[operator.opcodeIndex].builtinCode
            if kind not in _OUTPUT_AXES or _FEATURES_SCOPE.encode() in graph.tensors[operator.outputs[0]].name:
                continue
            kernel = graph.tensors[operator.inputs[1]]
            if model.buffers[kernel.buffer].data is None:  # computed, as in attention
                continue
            graph.tensors.append(_rounded(model, kernel, _OUTPUT_AXES[kind]))
            rounded = len(graph.tensors) - 1
            if in_loop and kind == schema.BuiltinOperator.FULLY_CONNECTED:
                operator.opcodeIndex, replacement = int8_product, rounded
            else:
                graph.tensors.append(schema.TensorT(shape=kernel.shape, type=kernel.type, name=b"widened"))
                replacement = rounded + 1
                widening.append(schema.OperatorT(opcodeIndex=dequantize, inputs=[rounded], outputs=[replacement]))
            operator.inputs = [operator.inputs[0], replacement, *operator.inputs[2:]]
        graph.operators = widening + graph.operators
    _empty_unused_buffers(model)


def _rounded(model: schema.ModelT, kernel: schema.TensorT, axis: int) -> schema.TensorT:
    values, scales = quantize(model.buffers[kernel.buffer].data.view(np.float32).reshape(kernel.shape), axis)
    model.buffers.append(schema.BufferT(data=values.reshape(-1).view(np.uint8)))
    zeros = np.zeros(len(scales), np.int64)
    return schema.TensorT(
        shape=kernel.shape,
        type=schema.TensorType.INT8,
        buffer=len(model.buffers) - 1,
        name=kernel.name,
        quantization=schema.QuantizationParametersT(scale=scales, zeroPoint=zeros, quantizedDimension=axis),
    )


def _empty_unused_buffers(model: schema.ModelT) -> None:
    used = set()
    for graph in model.subgraphs:
        read = {index for operator in graph.operators for index in operator.inputs} | set(graph.outputs)
        for index, tensor in enumerate(graph.tensors):
            if index in read:
                used.add(tensor.buffer)
            else:
                tensor.buffer = 0  # the empty one
    model.buffers = [buffer if index in used else schema.BufferT() for index, buffer in enumerate(model.buffers)]
