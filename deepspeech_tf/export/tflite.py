"""The streaming `.tflite` that DeepSpeech's and Coqui's clients run.

The graph is written out operator by operator. TensorFlow's converter picks operator versions for its
own runtime, whereas the deployed clients embed TensorFlow 2.3 and 2.9, find tensors by their exact
names, and need an operator behind each metadata output.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from deepspeech_tf.checkpoints.original import contract
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.data.features import LOWEST_HZ, Mfcc
from deepspeech_tf.export.flatbuffer import GraphWriter, quantize
from deepspeech_tf.export.plan import STAMP
from deepspeech_tf.models.families.deepspeech1 import LAYER_NORM_EPSILON

_INT8_DEQUANTIZE_VERSION = 2


@dataclass(frozen=True)
class _Matrix:
    values: int
    scales: int | None
    num_outputs: int


class _Network:
    def __init__(self, graph: GraphWriter, spec: ModelSpec, weights: Mapping[str, np.ndarray], int8: bool) -> None:
        self.graph, self.settings, self.weights, self.int8 = graph, spec.settings, weights, int8

    def vector(self, name: str) -> int:
        return self.graph.constant(name, np.asarray(self.weights[name], np.float32))

    def matrix(self, name: str) -> _Matrix:
        kernel = np.asarray(self.weights[name], np.float32)
        if not self.int8:
            return _Matrix(self.graph.constant(name, kernel.T), None, kernel.shape[1])
        rounded, scales = quantize(kernel, axis=1)
        values = self.graph.constant(name, rounded.T)
        if name == "layer_1/kernel":
            # An int8 product rounds its inputs too. The first MFCC dwarfs the others, which would drown.
            (values,) = self.graph.apply("DEQUANTIZE", [values], version=_INT8_DEQUANTIZE_VERSION)
        return _Matrix(values, self.graph.constant(f"{name}_scales", scales), len(scales))

    def add(self, x: int, y: int) -> int:
        return self.graph.binary("ADD", x, y)

    def multiply(self, x: int, y: int) -> int:
        return self.graph.binary("MUL", x, y)

    def unary(self, operator: str, x: int) -> int:
        return self.graph.unary(operator, x)

    def product(self, x: int, matrix: _Matrix) -> int:
        """[rows, inputs] -> [rows, outputs]. Old runtimes know one scale a matrix, so ours are a MUL."""
        y = self.graph.product(x, matrix.values, matrix.num_outputs)
        return y if matrix.scales is None else self.multiply(y, matrix.scales)

    def dense(self, x: int, layer: str) -> int:
        return self.add(self.product(x, self.matrix(f"{layer}/kernel")), self.vector(f"{layer}/bias"))

    def hidden(self, x: int, layer: str) -> int:
        ceiling = self.graph.constant(f"{layer}/relu_clip", np.float32(self.settings["relu_clip"]))
        x = self.graph.binary("MINIMUM", self.unary("RELU", self.dense(x, layer)), ceiling)
        return self.normalized(x, layer) if self.settings["layer_norm"] else x

    def normalized(self, x: int, layer: str) -> int:
        graph = self.graph
        axis = graph.constant(f"{layer}/axis", np.array([1], np.int32))

        def mean(values: int) -> int:
            return graph.apply("MEAN", [values, axis], schema.ReducerOptionsT(True), shape=[graph.shape(x)[0], 1])[0]

        (centred,) = graph.apply("SUB", [x, mean(x)], schema.SubOptionsT())
        epsilon = graph.constant(f"{layer}/epsilon", np.float32(LAYER_NORM_EPSILON))
        inverse_deviation = self.unary("RSQRT", self.add(mean(self.multiply(centred, centred)), epsilon))
        scaled = self.multiply(self.multiply(centred, inverse_deviation), self.vector(f"{layer}/gamma"))
        return self.add(scaled, self.vector(f"{layer}/beta"))

    def lstm_cell(self, gates: int, c: int) -> tuple[int, int]:
        """The next h and c."""
        i, f, g, o = self.graph.split(gates, 4, axis=1)
        i, f, o = (self.unary("LOGISTIC", gate) for gate in (i, f, o))
        c = self.add(self.multiply(f, c), self.multiply(i, self.unary("TANH", g)))
        return self.multiply(o, self.unary("TANH", c)), c

    def lstm(self, x: int, h: int, c: int) -> tuple[int, int, int]:
        """Unrolled, with one input product for all steps. Returns the outputs, and the last h and c."""
        steps, width = self.graph.shape(x)
        projected = self.dense(x, "lstm")
        recurrent = self.matrix("lstm/recurrent_kernel")
        outputs = []
        for frame in self.graph.split(projected, steps, axis=0):
            h, c = self.lstm_cell(self.add(frame, self.product(h, recurrent)), c)
            outputs.append(h)
        joined = self.graph.apply("CONCATENATION", outputs, schema.ConcatenationOptionsT(0), shape=[steps, width])
        return joined[0], h, c


def _add_features(graph: GraphWriter, spec: ModelSpec) -> None:
    window, rate = spec.features.window_samples, spec.features.audio_sample_rate
    samples = graph.reshape(graph.input("input_samples", [window]), [window, 1])
    settings = {"window_size": window, "stride": spec.features.hop_samples, "magnitude_squared": True}
    (spectrogram,) = graph.apply("AudioSpectrogram", [samples], bytes(flexbuffers.Dumps(settings)), shape=[])
    mel = {
        "lower_frequency_limit": LOWEST_HZ,
        "upper_frequency_limit": rate / 2,
        "filterbank_channel_count": Mfcc.MEL_BANDS,
        "dct_coefficient_count": Mfcc.COEFFICIENTS,
    }
    inputs = [spectrogram, graph.constant("sample_rate", np.int32(rate))]
    (mfccs,) = graph.apply("Mfcc", inputs, bytes(flexbuffers.Dumps(mel)), shape=[])
    graph.output("mfccs", graph.reshape(mfccs, [1, Mfcc.COEFFICIENTS]))


def _add_network(network: _Network, steps: int) -> None:
    graph = network.graph
    x = graph.input("input_node", [1, steps, contract.WINDOW_FRAMES, Mfcc.COEFFICIENTS])
    c, h = (graph.input(f"previous_state_{name}", [1, network.settings["n_hidden"]]) for name in "ch")
    x = graph.reshape(x, [steps, contract.NUM_INPUTS])
    for layer in ("layer_1", "layer_2", "layer_3"):
        x = network.hidden(x, layer)
    x, h, c = network.lstm(x, h, c)
    x = network.dense(network.hidden(x, "layer_5"), "layer_6")
    # Despite the name, clients expect probabilities.
    graph.output("logits", graph.apply("SOFTMAX", [x], schema.SoftmaxOptionsT(1.0))[0])
    graph.output("new_state_c", c)
    graph.output("new_state_h", h)


def _add_metadata(graph: GraphWriter, spec: ModelSpec, options: ExportOptions) -> None:
    numbers = {
        "metadata_version": contract.GRAPH_VERSION,
        **{output: getattr(spec.features, name) for output, name in contract.FEATURE_METADATA.items()},
        "metadata_beam_width": options.export_beam_width,
    }
    strings = {
        "metadata_alphabet": contract.pack_alphabet(spec.alphabet),
        "metadata_language": options.export_language.encode(errors="replace") or b"und",  # undetermined
    }
    values = {name: graph.constant(f"{name}_value", np.array([each], np.int32)) for name, each in numbers.items()}
    values |= {name: graph.strings(f"{name}_value", [each]) for name, each in strings.items()}
    for name, value in values.items():
        graph.output(name, graph.reshape(value, [1]))  # a client runs this one operator to read it


def build_tflite(spec: ModelSpec, weights: Mapping[str, np.ndarray], options: ExportOptions) -> bytearray:
    graph = GraphWriter()
    _add_features(graph, spec)
    _add_network(_Network(graph, spec, weights, options.export_quantize), options.n_steps)
    _add_metadata(graph, spec, options)
    return graph.finish(STAMP)
