"""The converter gives what TensorFlow does, in operators that onnxruntime runs fast, and 8 bits stay close to that."""

import io
from collections import Counter

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints import exported, sources
from deepspeech_tf.checkpoints.pretrained.source import open_pretrained
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.alphabet import ENGLISH
from deepspeech_tf.export import folder, verify
from deepspeech_tf.export.onnx.convert import convert, convert_network
from deepspeech_tf.export.onnx.operators import Unsupported
from deepspeech_tf.export.onnx.quantize import quantize, rounded_kernel
from deepspeech_tf.models import layers
from deepspeech_tf.models.build import build_model, load_weights
from deepspeech_tf.models.encoder import Encoder
from deepspeech_tf.ops import native
from helpers import ROOT

ENCODERS = ROOT / "tests" / "encoders"
SPEECH = np.load(ENCODERS / "speech.npy") / np.float32(32768)
HEADS = next(each for each in Encoder.__dataclass_fields__.values() if each.name == "head").metadata["choices"]
RECURRENT = {"model": "deepspeech2", "n_hidden": 16, "rnn_layers": 2, "conv_channels": 2}
BLOCKS = {"blocks": 1, "sub_blocks": 2, "channels": 16}
slow = pytest.mark.slow


def as_file(graph):
    file = io.BytesIO()
    graph.write(file)
    return file.getvalue()


def kinds(graph):
    return Counter(node.op_type for node in graph.nodes)


def check_from_waveform(network, spec, clips):
    graph = folder.waveform_graph(network, spec)
    onnx.checker.check_model(onnx.load_from_string(as_file(graph)))
    session = exported.open_session(as_file(graph), 1)
    for samples in clips:
        features = spec.extractor(samples)
        with native.plain_ops():
            expected = network((features[None], np.array([len(features)])))[0][0]
        np.testing.assert_allclose(exported.logits(session, samples), expected, atol=1e-3)
    for too_short in (SPEECH[:0], SPEECH[:10]):
        assert np.isfinite(exported.logits(session, too_short)).all()
    return graph


@pytest.mark.parametrize(
    ("options", "operator"),
    [
        ({"n_hidden": 16, "layer_norm": True}, "LSTM"),
        pytest.param(RECURRENT, "LSTM", marks=slow),
        pytest.param({**RECURRENT, "rnn_type": "gru", "bidirectional": False, "stride": 3}, "GRU", marks=slow),
        pytest.param({"model": "jasper", **BLOCKS, "feature_win_len": 200}, "DFT", marks=slow),
        pytest.param(
            {"model": "quartznet", **BLOCKS, "audio_sample_rate": 22050, "feature_win_step": 20}, "Conv", marks=slow
        ),
    ],
)
def test_a_network_from_scratch_converts_with_its_features(options, operator):
    config = Config.of(**options)
    spec = ModelSpec(config.model, config.features, ENGLISH)
    assert operator in kinds(check_from_waveform(build_model(spec), spec, [SPEECH[:9001], SPEECH[:4000]]))


@slow
@pytest.mark.parametrize(
    ("name", "head"),
    [*zip(("whisper", "w2v-bert", "hubert", "mms") * 2, HEADS), ("w2v-bert-ctc", "linear"), ("wav2vec2-ctc", "linear")],  # noqa: B905
)
def test_an_encoder_converts_with_each_head(name, head):
    model = open_pretrained(ENCODERS / name, "")
    model.settings.pop("head", None)
    spec = sources.spec_of(model, Config.of(head=head, head_width=16, head_layers=1), model.alphabet or ENGLISH)
    network = build_model(spec)
    load_weights(network, model.weights, leave=("head", "output"))
    longer_than_attention = [np.resize(SPEECH, 31 * 16000)] if name == "w2v-bert" else []
    graph = check_from_waveform(network, spec, [SPEECH[:17123], *longer_than_attention])
    assert "LayerNormalization" in kinds(graph) and not {"Erf", "Loop"} & kinds(graph).keys()


@slow
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_stock_layers_convert_for_a_padded_batch():
    features, lengths = layers.inputs(6)
    mask = layers.FrameMask()(features, lengths)
    x = keras.layers.Conv1D(8, 3, padding="causal", dilation_rate=2, activation="gelu")(features)
    x = keras.layers.Conv1D(8, 3, padding="same", groups=2, activation="elu")(x)
    x = keras.layers.SeparableConv1D(8, 4, padding="same", dilation_rate=3, depth_multiplier=2)(x)
    x = keras.layers.GroupNormalization(2)(keras.layers.MaxPooling1D(2, 1, "same")(x))
    x = keras.layers.Bidirectional(keras.layers.LSTM(4, return_sequences=True))(x, mask=mask)
    x = keras.layers.GRU(8, return_sequences=True, use_bias=False)(keras.layers.PReLU(shared_axes=[1])(x))
    x = keras.layers.RMSNormalization()(keras.layers.BatchNormalization()(x))
    x = keras.layers.MultiHeadAttention(2, 4)(x, x, attention_mask=keras.ops.expand_dims(mask, 1), use_causal_mask=True)
    network = keras.Model((features, lengths), (keras.layers.Dense(5, "hard_silu")(x), lengths))
    batch, counts = np.random.default_rng(0).normal(size=(2, 11, 6)).astype(np.float32), np.array([11, 7])
    found, frames = convert_network(network).runner(1)({"features": batch, "lengths": counts})
    expected = network((batch, counts))[0]
    assert frames.tolist() == [11, 7]
    for row, count in enumerate(counts):
        np.testing.assert_allclose(found[row, :count], expected[row, :count], atol=1e-5)


bounds = st.none() | st.integers(-5, 5)
entries = st.none() | st.integers(-3, 2) | st.builds(slice, bounds, bounds, st.sampled_from([1, 2, -1]))


@settings(max_examples=20)
@given(st.lists(entries, max_size=3), st.none() | st.integers(0, 3))
def test_indexing_is_pythons(index, ellipsis_at):
    if ellipsis_at is not None:
        index.insert(ellipsis_at, ...)
    x = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    graph = convert(lambda x: {"y": x[tuple(index)]}, [tf.TensorSpec([None] * 3, name="x")])
    np.testing.assert_array_equal(graph.runner(1)({"x": x})[0], x[tuple(index)], strict=True)


def test_whole_numbers_are_divided_as_in_python_and_an_unknown_op_is_named():
    n, spec = np.arange(-7, 8), [tf.TensorSpec([None], tf.int32, "n")]
    quotient, remainder = convert(lambda n: {"q": n // 3, "r": n % 3}, spec).runner(1)({"n": n})
    assert (quotient.tolist(), remainder.tolist()) == ((n // 3).tolist(), (n % 3).tolist())
    with pytest.raises(Unsupported, match="op Unique"):
        convert(lambda n: {"y": tf.unique(n)[0]}, spec)


def test_8_bits_take_a_quarter_and_change_little():
    features, lengths = layers.inputs(128)
    x = keras.layers.Conv1D(256, 3, strides=2)(keras.layers.Conv1D(128, 4, padding="same")(features))
    x = keras.layers.Dense(256, bias_initializer="random_normal")(keras.layers.DepthwiseConv1D(5)(x))
    x = layers.FastGRU(64)(layers.FastLSTM(128, reverse=True)(keras.ops.transpose(x, (1, 0, 2)))[0])[0]
    exact = convert_network(keras.Model((features, lengths), (x, lengths + 0)))
    rounded = quantize(exact)
    assert len(as_file(rounded)) < 0.27 * len(as_file(exact))
    products = {"DynamicQuantizeMatMul": 3, "DynamicQuantizeLSTM": 1, "MatMul": 0}
    assert {kind: kinds(rounded)[kind] for kind in products} == products
    inputs = {"features": np.random.default_rng(0).normal(size=(1, 40, 128)).astype(np.float32), "lengths": [40]}
    found, expected = (exported.open_session(as_file(each), 1).run(None, inputs)[0][:, 0] for each in (rounded, exact))
    assert 0 < verify.difference(found, expected) < 0.05


def test_a_loud_frame_costs_the_others_no_precision():
    dense, x = keras.layers.Dense(256), np.random.default_rng(0).normal(size=(9, 256)).astype(np.float32)
    x[0], x[1] = 1000 * x[0], 0
    expected = dense(x).numpy()
    [found] = quantize(convert(lambda x: {"y": dense(x)}, [tf.TensorSpec([None, 256], name="x")])).runner(1)({"x": x})
    assert ((found - expected).std(axis=1) <= 0.02 * expected.std(axis=1)).all() and (found != expected).any()


def test_no_pair_of_8_bit_products_can_saturate_16_bits():
    kernel = np.random.default_rng(0).normal(1, 1, (33, 500)).astype(np.float32)
    kernel[:, 0], kernel[:, 1], kernel[-1, 2] = 0, -3, 90
    values, scales = rounded_kernel(kernel)
    pairs = np.pad(values.astype(int), [(0, 1), (0, 0)]).reshape(-1, 2, 500)
    assert 255 * np.abs(pairs.sum(axis=1)).max() < 2**15
    assert (np.abs(values * scales - kernel) <= 0.501 * scales).all()


@slow
def test_weights_past_the_largest_file_go_beside_it(tmp_path, monkeypatch):
    config = Config.of(n_hidden=40)
    spec = ModelSpec(config.model, config.features, ENGLISH)
    graph = folder.waveform_graph(build_model(spec), spec)
    expected = folder.write_model(tmp_path, graph, "")(SPEECH)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    monkeypatch.setattr(folder, "LARGEST_FILE_BYTES", graph.size_bytes - 1)
    np.testing.assert_array_equal(folder.write_model(tmp_path, graph, "")(SPEECH), expected)
    assert (tmp_path / "model.onnx").stat().st_size < graph.size_bytes / 4
