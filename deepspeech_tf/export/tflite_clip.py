"""The `.tflite` of every model that the old clients cannot load: a whole clip's samples in, its logits out.

It holds only builtin operators. With one clip there is no padding to mask, and between layers a tensor is
[frames, channels].
"""

from collections.abc import Mapping

import numpy as np

from deepspeech_tf.checkpoints.original import contract
from deepspeech_tf.checkpoints.original.schemas import tflite as schema
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.export.flatbuffer import GraphWriter
from deepspeech_tf.export.plan import STAMP
from deepspeech_tf.export.tflite import INT8_DEQUANTIZE_VERSION, Network, quantize
from deepspeech_tf.export.tflite_features import add_features
from deepspeech_tf.models.jasper import Row, rows_of
from deepspeech_tf.ops.normalization import EPSILON


class _ClipNetwork(Network):
    def convolve(
        self,
        x: int,
        name: str,
        kernel: np.ndarray,
        strides: tuple[int, int] = (1, 1),
        dilation: int = 1,
        depthwise: bool = False,
    ) -> int:
        """x [1, frames, bands, inputs], padded already, and kernel [frames, bands, inputs, outputs]."""
        graph, channels = self.graph, kernel.shape[-1]
        axes = (2, 0, 1, 3) if depthwise else (3, 0, 1, 2)
        if not self.int8:
            values = graph.constant(name, kernel.transpose(axes))
            return graph.convolve(x, values, channels, strides, dilation, depthwise)
        # Widened on loading: an int8 convolution would round its inputs too, with one scale for the whole clip.
        rounded, scales = quantize(kernel.reshape(-1, channels))
        values = graph.constant(name, rounded.reshape(kernel.shape).transpose(axes))
        (values,) = graph.apply("DEQUANTIZE", [values], version=INT8_DEQUANTIZE_VERSION)
        y = graph.convolve(x, values, channels, strides, dilation, depthwise)
        return self.multiply(y, graph.constant(f"{name}_scales", scales))

    def over_time(
        self, x: int, name: str, kernel: np.ndarray, stride: int = 1, dilation: int = 1, centred: bool = True
    ) -> int:
        """kernel [size, inputs, outputs], or [size, channels] for a depthwise convolution."""
        graph, reach, depthwise = self.graph, (len(kernel) - 1) * dilation, kernel.ndim == 2
        if reach:
            x = graph.pad(x, [(reach // 2, reach // 2) if centred else (0, reach), (0, 0)])
        x = graph.reshape(x, [1, -1, 1, kernel.shape[1]])
        kernel = kernel.reshape(len(kernel), 1, -1, kernel.shape[-1])
        y = self.convolve(x, name, kernel, (stride, 1), dilation, depthwise)
        return graph.reshape(y, [-1, kernel.shape[-1]])

    def batch_norm(self, x: int, layer: str) -> int:
        gamma, beta, mean, variance = (
            self.weights[f"{layer}/{name}"] for name in ("gamma", "beta", "moving_mean", "moving_variance")
        )
        scale = gamma / np.sqrt(variance + np.float32(EPSILON))
        x = self.multiply(x, self.graph.constant(f"{layer}/scale", scale))
        return self.add(x, self.graph.constant(f"{layer}/shift", beta - mean * scale))

    def recurrent(self, x: int, layer: str, kind: str) -> int:
        """A loop over the frames, after one input product for all of them."""
        graph, width, bias = self.graph, self.options.n_hidden, self.weights[f"{layer}/bias"]
        input_bias = graph.constant(f"{layer}/bias", bias if kind == "lstm" else bias[0])
        projected = self.add(self.product(x, self.matrix(f"{layer}/kernel")), input_bias)

        def step(frame: int, h: int, c: int) -> tuple[int, int]:
            recurrent = self.product(h, self.matrix(f"{layer}/recurrent_kernel"))
            if kind == "lstm":
                return self.lstm_cell(self.add(frame, recurrent), c)
            recurrent = self.add(recurrent, graph.constant(f"{layer}/recurrent_bias", bias[1]))
            (x_z, x_r, x_n), (h_z, h_r, h_n) = (graph.split(each, 3, axis=1) for each in (frame, recurrent))
            update, reset = (self.unary("LOGISTIC", self.add(*pair)) for pair in ((x_z, h_z), (x_r, h_r)))
            candidate = self.unary("TANH", self.add(x_n, self.multiply(reset, h_n)))
            return self.add(candidate, self.multiply(update, graph.binary("SUB", h, candidate))), c

        def going_on(index: int, frames: int, *_: int) -> list[int]:
            return graph.apply("LESS", [index, frames], schema.LessOptionsT(), kind=schema.TensorType.BOOL)

        def body(index: int, frames: int, inputs: int, outputs: int, h: int, c: int) -> list[int]:
            (frame,) = graph.apply("GATHER", [inputs, index], schema.GatherOptionsT(), shape=[1, bias.shape[-1]])
            h, c = step(frame, h, c)
            corner = graph.pad(index, [(0, 1)])
            (outputs,) = graph.apply("DYNAMIC_UPDATE_SLICE", [outputs, h, corner])
            return [graph.binary("ADD", index, graph.integers([1])), frames, inputs, outputs, h, c]

        int32 = schema.TensorType.INT32
        (shape,) = graph.apply("SHAPE", [projected], schema.ShapeOptionsT(int32), shape=[2], kind=int32)
        (frames,) = graph.apply("GATHER", [shape, graph.integers([0])], schema.GatherOptionsT(), shape=[1], kind=int32)
        to_overwrite = graph.split(projected, bias.shape[-1] // width, axis=1)[0]  # it has the outputs' shape
        state = [graph.constant(f"{layer}/first_{name}", np.zeros((1, width), np.float32)) for name in "hc"]
        return graph.loop(going_on, body, [graph.integers([0]), frames, projected, to_overwrite, *state])[3]

    def reverse(self, x: int) -> int:
        return self.graph.apply("REVERSE_V2", [x, self.graph.integers([0])])[0]


def _deepspeech1(network: _ClipNetwork, x: int, spec: ModelSpec) -> int:
    kernel = network.weights["layer_1/kernel"].reshape(contract.WINDOW_FRAMES, spec.features.feature_size, -1)
    x = network.add(network.over_time(x, "layer_1/kernel", kernel), network.vector("layer_1/bias"))
    x = network.hidden(network.hidden(network.activated(x, "layer_1"), "layer_2"), "layer_3")
    return network.dense(network.hidden(network.recurrent(x, "lstm", "lstm"), "layer_5"), "layer_6")


def _deepspeech2(network: _ClipNetwork, x: int, spec: ModelSpec) -> int:
    graph, weights, options = network.graph, network.weights, spec.model
    x = graph.reshape(x, [1, -1, spec.features.feature_size, 1])
    for layer, stride in (("conv_1", options.stride), ("conv_2", 1)):
        kernel = weights[f"{layer}/kernel"]
        x = graph.pad(x, [(0, 0), *((size // 2, size // 2) for size in kernel.shape[:2]), (0, 0)])
        x = network.batch_norm(network.convolve(x, f"{layer}/kernel", kernel, (stride, 2)), layer)
        x = network.clipped_relu(x, layer)
    x = graph.reshape(x, [-1, len(weights["rnn_1/forward/kernel"])])
    for number in range(1, options.rnn_layers + 1):
        inputs = network.batch_norm(x, f"rnn_{number}/norm") if number > 1 else x
        x = network.recurrent(inputs, f"rnn_{number}/forward", options.rnn_type)
        if options.bidirectional:
            backward = network.recurrent(network.reverse(inputs), f"rnn_{number}/backward", options.rnn_type)
            x = network.add(x, network.reverse(backward))
    if not options.bidirectional:
        x = network.over_time(x, "lookahead/kernel", weights["lookahead/kernel"], centred=False)
        x = network.clipped_relu(x, "lookahead")
    return network.product(network.batch_norm(x, "output/norm"), network.matrix("output/linear/kernel"))


def _jasper(network: _ClipNetwork, x: int, spec: ModelSpec) -> int:
    weights, options = network.weights, spec.model

    def convolution(x: int, layer: str, row: Row) -> int:
        steps = row.stride, row.dilation
        for name in (f"{layer}/depthwise_kernel", f"{layer}/kernel"):
            if name in weights:
                x, steps = network.over_time(x, name, weights[name], *steps), (1, 1)
        return network.batch_norm(x, layer)

    first, *rows, wide, pointwise = rows_of(options)
    outputs = [network.unary("RELU", convolution(x, "prologue", first))]
    for number, row in enumerate(rows, 1):
        x = convolution(outputs[-1], f"block_{number}/conv_1", row)
        for repeat in range(2, options.sub_blocks + 1):
            x = convolution(network.unary("RELU", x), f"block_{number}/conv_{repeat}", row)
        for index, source in enumerate(outputs if options.dense_residuals else outputs[-1:], 1):
            x = network.add(x, convolution(source, f"block_{number}/residual_{index}", row))
        outputs.append(network.unary("RELU", x))
    x = network.unary("RELU", convolution(outputs[-1], "epilogue_1", wide))
    return network.dense(network.unary("RELU", convolution(x, "epilogue_2", pointwise)), "output")


_NETWORKS = {"deepspeech1": _deepspeech1, "deepspeech2": _deepspeech2, "jasper": _jasper, "quartznet": _jasper}


def build_clip_tflite(spec: ModelSpec, weights: Mapping[str, np.ndarray], options: ExportOptions) -> bytearray:
    graph, stride = GraphWriter(), spec.model.output_stride
    samples = graph.input("samples", [spec.features.audio_sample_rate], any_length=True)
    network = _ClipNetwork(graph, spec, weights, options.export_quantize)
    graph.output("logits", _NETWORKS[spec.model.model](network, add_features(graph, samples, spec.features), spec))
    metadata = {
        "alphabet": graph.strings("labels", contract.label_bytes(spec.alphabet)),
        "language": graph.strings("tag", [options.export_language.encode(errors="replace") or b"und"]),
        "sample_rate": graph.integers(spec.features.audio_sample_rate),
        "stride": graph.integers(stride),
        "frame_step_ms": graph.integers(spec.features.feature_win_step * stride),
    }
    for name, value in metadata.items():
        graph.output(name, graph.reshape(value, graph.shape(value)))
    return graph.finish(STAMP, signature="serving_default")
