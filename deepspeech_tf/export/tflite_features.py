"""`features.extract` in TFLite's builtin operators."""

import numpy as np

from deepspeech_tf.checkpoints.original.schemas import tflite as schema
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.data import features
from deepspeech_tf.export.flatbuffer import GraphWriter


def add_features(graph: GraphWriter, samples: int, options: FeatureOptions) -> int:
    """samples [samples] -> [frames, options.feature_size]. Less than a window is filled up with silence."""
    x = _power_spectrogram(graph, samples, options)
    if options.feature_type == "logmel":
        x = graph.unary(
            "LOG",
            graph.binary("ADD", _times(graph, x, features.mel_matrix(options)), _number(graph, features.LOGMEL_FLOOR)),
        )
    elif options.feature_type == "spectrogram":
        x = graph.unary("LOG", graph.binary("ADD", graph.unary("SQRT", x), _number(graph, 1)))
    else:
        mel, dct = features.mfcc_matrices(options)
        x = graph.binary("MAXIMUM", _times(graph, graph.unary("SQRT", x), mel), _number(graph, features.MFCC_FLOOR))
        x = _times(graph, graph.unary("LOG", x), dct)
    if options.feature_normalization == "none":
        return x
    axes = [0] if options.feature_normalization == "band" else [0, 1]
    for _ in range(2):  # the second pass takes out the first's rounding error, which a constant band would magnify
        x = graph.binary("SUB", x, graph.mean(x, axes))
    deviation = graph.unary("SQRT", graph.mean(graph.binary("MUL", x, x), axes))
    return graph.binary("DIV", x, graph.binary("MAXIMUM", deviation, _number(graph, features.LEAST_DEVIATION)))


def _number(graph: GraphWriter, value: float) -> int:
    return graph.constant("number", np.float32(value))


def _times(graph: GraphWriter, x: int, matrix: np.ndarray) -> int:
    return graph.product(x, graph.constant("matrix", matrix.T.astype(np.float32)), matrix.shape[1])


def _power_spectrogram(graph: GraphWriter, samples: int, options: FeatureOptions) -> int:
    """[frames, bins], as a convolution with the Fourier basis, since the builtin FFT takes only powers of two."""
    window, hop, size = options.window_samples, options.hop_samples, features.fft_size(options)
    bins, spare_frames = size // 2 + 1, -(-window // hop)
    # A convolution refuses a clip shorter than its window, so frames are added here and dropped below.
    signal = graph.reshape(graph.pad(samples, [(0, spare_frames * hop)]), [1, 1, -1, 1])
    # The basis is looked up in one period of each wave. Stored, it would outweigh a small network.
    harmonics, times = graph.integers(np.arange(bins)[:, None]), graph.integers(np.arange(window)[None])
    phases = graph.binary("FLOOR_MOD", graph.binary("MUL", harmonics, times), graph.integers(size))
    taper = graph.constant("window", features.analysis_window(options))
    squares = []
    for wave in (np.cos, np.sin):
        period = graph.constant("period", wave(2 * np.pi * np.arange(size) / size).astype(np.float32))
        basis = graph.binary("MUL", graph.apply("GATHER", [period, phases], schema.GatherOptionsT())[0], taper)
        part = graph.convolve(signal, graph.reshape(basis, [bins, 1, window, 1]), bins, strides=(1, hop))
        squares.append(graph.binary("MUL", part, part))
    power = graph.reshape(graph.binary("ADD", *squares), [-1, bins])
    # The first frame always stays, since the runtime cannot convolve nothing.
    parts = [
        graph.apply("STRIDED_SLICE", [power, *map(graph.integers, bounds)], schema.StridedSliceOptionsT())[0]
        for bounds in (([0, 0], [1, bins], [1, 1]), ([1, 0], [-spare_frames, bins], [1, 1]))
    ]
    return graph.apply("CONCATENATION", parts, schema.ConcatenationOptionsT(0))[0]
