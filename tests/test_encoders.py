"""Each pretrained encoder against Transformers, on the tiny random models in encoders/ that Transformers wrote."""

import functools
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from deepspeech_tf import api
from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints import sources
from deepspeech_tf.checkpoints.pretrained import hub
from deepspeech_tf.checkpoints.pretrained.source import open_pretrained, without_top
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.alphabet import ENGLISH
from deepspeech_tf.models import transformer
from deepspeech_tf.models.build import build_model, load_weights, training_pass
from deepspeech_tf.ops import native
from deepspeech_tf.training.step import TrainStep
from test_gpu_graph import FLOATS, has_gpu_kernel, ordinary_operations

ENCODERS = Path(__file__).with_name("encoders")
SPEECH = np.load(ENCODERS / "speech.npy") / np.float32(32768)
MODELS = ("whisper", "w2v-bert", "w2v-bert-ctc", "wav2vec2-ctc", "xls-r", "hubert", "mms")


@functools.cache
def loaded(place, language="", hidden=False):
    """Its spec, and a network that ends where Transformers' does: in the logits, or else in the last hidden state."""
    model = open_pretrained(place, language)
    spec = sources.spec_of(model, Config.of(head="linear"), model.alphabet or ENGLISH)
    network = build_model(spec)
    load_weights(network, model.weights, leave=() if model.alphabet else ["output"])
    if hidden or not model.alphabet:
        network = keras.Model(network.input, network.get_layer(spec.family.pretrained_layers[-1]).output)
    return spec, network


def outputs(place, clips, language="", noise=0.0, hidden=False):
    """Of each clip, computed in one batch whose padding is `noise`."""
    spec, network = loaded(place, language, hidden)
    features = [spec.extractor(clip) for clip in clips]
    lengths = np.array([len(each) for each in features])
    batch = np.stack(
        [np.pad(each, [(0, max(lengths) + 3 - len(each)), (0, 0)], constant_values=noise) for each in features]
    )
    results, frames = network((batch, lengths))
    assert frames.numpy().tolist() == spec.output_frames(lengths).tolist()
    return [row[:count] for row, count in zip(results.numpy(), frames.numpy(), strict=True)]


def in_our_order(logits, name, language=""):
    """The columns that spell something, and then the blank's."""
    if not (ENCODERS / name / "vocab.json").exists():
        return logits
    tokens = json.loads((ENCODERS / name / "vocab.json").read_text())
    tokens = tokens.get(language or "eng", tokens)
    blank = tokens.get("<pad>", tokens.get("[PAD]"))
    return logits[:, [*(column for token, column in tokens.items() if len(token) == 1), blank]]


@pytest.mark.parametrize("name", MODELS)
def test_encoder_equals_transformers_alone_and_in_a_padded_batch(name):
    expected = in_our_order(np.load(ENCODERS / name / "expected.npy"), name)
    short = SPEECH[:17123]
    [alone] = outputs(ENCODERS / name, [short])
    beside_longer = outputs(ENCODERS / name, [np.tile(SPEECH, 2)[:35000], SPEECH, short], noise=7.0)
    assert len(expected) - len(beside_longer[1]) in (0, 1)  # an odd last frame, which Transformers pads and masks
    np.testing.assert_allclose(beside_longer[1], expected[: len(beside_longer[1])], atol=1e-3)
    np.testing.assert_allclose(beside_longer[2], alone, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h", "facebook/w2v-bert-2.0"])
def test_the_real_weights_give_what_transformers_gives(name):
    if "w2v-bert" in name and not hub.cached(f"hf://{name}"):
        pytest.skip("it is 2.3 GB: set HF_HUB_CACHE to a cache that holds it, such as ~/.cache/huggingface/hub")
    try:
        open_pretrained(f"hf://{name}")
    except api.UserError as error:
        pytest.skip(str(error))
    clip = np.pad(SPEECH, (0, 30 * 16000 - len(SPEECH))) if "whisper" in name else SPEECH
    found = outputs(f"hf://{name}", [clip, SPEECH[:9000]], hidden=True)[0]
    loaded.cache_clear()
    np.testing.assert_allclose(found[:99, :32], np.load(ENCODERS / "published.npz")[name], atol=2e-3)


@pytest.mark.slow
def test_recomputing_activations_changes_no_gradient(monkeypatch):
    spec, network = loaded(ENCODERS / "w2v-bert-ctc")
    features = spec.extractor(SPEECH[:6000])

    def gradients():
        with native.plain_ops(), tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(training_pass(network, features[None], np.array([len(features)]), [1, 2])[0]))
        return tape.gradient(loss, network.trainable_weights)

    kept, recompute = gradients(), mock.Mock(wraps=tf.recompute_grad)
    monkeypatch.setattr(transformer, "native", mock.Mock(has_gpu=lambda: True))
    monkeypatch.setattr(tf, "recompute_grad", recompute)
    for found, expected in zip(gradients(), kept, strict=True):
        np.testing.assert_allclose(tf.convert_to_tensor(found), tf.convert_to_tensor(expected), atol=1e-5)
    assert recompute.call_count == len(spec.family.pretrained_layers)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whisper", "w2v-bert", "xls-r"])
def test_fine_tuning_traced_for_a_gpu_has_its_head_on_cudnn_and_every_float_on_the_card(name):
    model = without_top(open_pretrained(ENCODERS / name), 3, "lstm")
    config = Config.of(head_layers=1, head_width=8)
    spec, strategy = sources.spec_of(model, config, ENGLISH), tf.distribute.OneDeviceStrategy("/CPU:0")
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    with mock.patch.object(tf.config, "list_logical_devices", lambda kind=None: [gpu]):
        with strategy.scope():
            network = build_model(spec, precision="float16")
        step = TrainStep(network, spec, strategy, config.optimizer, 0)
        operations = list(ordinary_operations(step.gradient_graph.get_concrete_function().graph))
    types = [operation.type for operation in operations]
    assert types.count("CudnnRNNV3") == types.count("CudnnRNNBackpropV3") == 2
    assert not [each for each in types if "While" in each or "PyFunc" in each]
    on_floats = [op for op in operations if any(tensor.dtype in FLOATS for tensor in (*op.inputs, *op.outputs))]
    assert not tf.test.is_built_with_cuda() or {op.type for op in on_floats if not has_gpu_kernel(op)} == set()


def test_mms_takes_the_adapters_and_alphabet_of_the_language_that_is_asked_for():
    [found] = outputs(ENCODERS / "mms", [SPEECH], "rus")
    np.testing.assert_allclose(found, in_our_order(np.load(ENCODERS / "mms/expected-rus.npy"), "mms", "rus"), atol=1e-3)
    assert loaded(ENCODERS / "mms", "rus")[0].alphabet.labels == tuple(" данет")
    assert set(loaded(ENCODERS / "mms")[0].alphabet.labels) == set(ENGLISH.labels)


@pytest.mark.parametrize("name", ["whisper", "w2v-bert", "xls-r"])
def test_an_export_computes_the_same_features(name):
    extractor, clips = loaded(ENCODERS / name)[0].extractor, [SPEECH, SPEECH[:17123], SPEECH[:900]]
    batch = np.stack([np.pad(clip, (0, len(SPEECH) - len(clip)), constant_values=0.5) for clip in clips])
    features, frames = extractor.graph(tf.constant(batch), tf.constant([len(clip) for clip in clips]))
    for clip, row, count in zip(clips, features.numpy(), frames.numpy(), strict=True):
        np.testing.assert_allclose(row[:count], extractor(clip), atol=5e-3)
        assert count == extractor.count_frames(len(clip))


def test_attention_stays_within_its_windows_whatever_the_padding(monkeypatch):
    place, long = ENCODERS / "w2v-bert", np.tile(SPEECH, 2)
    [unwindowed] = outputs(place, [SPEECH])
    monkeypatch.setattr(transformer, "WINDOW_FRAMES", 40)
    [alone], together = outputs(place, [SPEECH]), outputs(place, [long, SPEECH], noise=7.0)
    np.testing.assert_allclose(together[1], alone, atol=1e-4)
    assert np.abs(alone - unwindowed).max() > 0.01


@pytest.mark.parametrize("name", ["w2v-bert-ctc", "wav2vec2-ctc"])
@pytest.mark.slow
def test_a_published_recogniser_transcribes_as_it_is_and_is_a_keras_model(name, tmp_path):
    model = api.load_model(ENCODERS / name)
    best = in_our_order(np.load(ENCODERS / name / "expected.npy"), name).argmax(axis=1)
    labels = [*loaded(ENCODERS / name)[0].alphabet.labels, ""]
    inputs = model.features(SPEECH)[None], np.array([len(model.features(SPEECH))])
    assert model.network(inputs)[0][0].numpy().argmax(axis=1).tolist() == best.tolist()
    spelt = "".join(labels[label] for label, last in zip(best, [-1, *best], strict=False) if label != last)
    assert model.transcribe(SPEECH, sample_rate=16000).text == " ".join(spelt.split())
    model.network.save(tmp_path / "network.keras")
    assert np.array_equal(keras.saving.load_model(tmp_path / "network.keras")(inputs)[0], model.network(inputs)[0])
