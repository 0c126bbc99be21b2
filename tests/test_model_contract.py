"""What every model promises, from padding to export, and the published sizes."""

import json
import textwrap
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
from ai_edge_litert import schema_py_generated as schema

from corpora import demo_rows, stored
from deepspeech_tf import api
from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.sources import load_for_use
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.checkpoints.transfer import shared_columns
from deepspeech_tf.cli.main import main
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.models import DropoutOptions
from deepspeech_tf.data.alphabet import ENGLISH
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.manifests.csv import write_csv
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.export import usage, verify
from deepspeech_tf.export.write import export_model
from deepspeech_tf.models.build import build_model, named_weights, training_pass, weight_sizes
from deepspeech_tf.ops.ctc import ctc_loss
from helpers import DATA

DEEPSPEECH1 = ["layer_1", "layer_2", "layer_3", "lstm", "layer_5", "layer_6"]
DEEPSPEECH2 = ["conv_1", "conv_2", "rnn_1", "rnn_2"]
BLOCKS = ["prologue", "block_1", "block_2", "epilogue_1", "epilogue_2", "output"]
RECURRENT = "--model deepspeech2 --n_hidden 12 --rnn_layers 2 --conv_channels 2"
TWO_BLOCKS = "--blocks 2 --sub_blocks 2 --channels 12"
# The flags, and the layers from the bottom to the top.
MODELS = {
    "deepspeech1": ("--n_hidden 12", DEEPSPEECH1),
    "deepspeech1-logmel": ("--n_hidden 12 --layer_norm --feature_type logmel --n_mels 20", DEEPSPEECH1),
    "deepspeech2-lstm": (RECURRENT, [*DEEPSPEECH2, "output"]),
    "deepspeech2-gru": (
        f"{RECURRENT} --rnn_type gru --bidirectional false --stride 3 --feature_type mfcc",
        [*DEEPSPEECH2, "lookahead", "output"],
    ),
    "jasper": (f"--model jasper {TWO_BLOCKS}", BLOCKS),
    "jasper-dense": (f"--model jasper {TWO_BLOCKS} --dense_residuals --kernel_size 5 --stride 1", BLOCKS),
    "quartznet": (f"--model quartznet {TWO_BLOCKS} --stride 3", BLOCKS),
}
QUICK = ("deepspeech1", "quartznet")


class Run(NamedTuple):
    folder: Path
    layers: list
    spec: ModelSpec
    weights: dict
    model: object

    def logits(self, samples):
        values = self.spec.extractor(samples)
        return self.model((values[None], np.array([len(values)])))[0][0].numpy()


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Two short clips of unequal length, and one of them under a Russian text."""
    folder, rows = tmp_path_factory.mktemp("clips"), []
    for number, (path, text) in enumerate(demo_rows(2)):
        samples = reading.read_audio(path, 16000).samples[4000 : 20000 + 3111 * number]
        soundfile.write(folder / f"{number}.wav", samples, 16000)
        rows.append((str(folder / f"{number}.wav"), text[:8].strip()))
    write_csv(folder / "en.csv", rows)
    write_csv(folder / "repeated.csv", rows * 70)
    write_csv(folder / "ru.csv", [(rows[0][0], "да нет")])
    return folder


def take_away_the_blanks_head_start(checkpoint):
    """With it, a barely trained Jasper writes nothing, and any two texts are equal."""
    with zipfile.ZipFile(checkpoint) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(checkpoint, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data[:-4] + bytes(4) if name == "weights/output/bias.npy" else data)


@pytest.fixture(
    scope="module", params=[name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def run(request, clips, tmp_path_factory):
    """Trained until batch norm's averages have settled, and so gently that it still writes letters."""
    flags, layers = MODELS[request.param]
    folder = tmp_path_factory.mktemp("run")
    words = (
        *("train", *flags.split(), "--train_files", clips / "repeated.csv", "--train_batch_size", 2),
        *("--alphabet_config_path", DATA / "alphabet.txt", "--epochs", 1, "--learning_rate", 0.0001),
        *("--checkpoint_dir", folder),
    )
    assert main([str(word) for word in words]) == 0
    take_away_the_blanks_head_start(*folder.glob("*.npz"))
    spec, weights = load_for_use(Config.of(checkpoint_dir=str(folder)))
    return Run(folder, layers, spec, weights, build_model(spec, weights))


def speech(clips, number=0):
    return reading.read_audio(clips / f"{number}.wav", 16000).samples


def padded(run, lengths, frames, noise):
    """Random clips, followed by `noise` times more of the same."""
    shape = (len(lengths), 100, run.spec.features.extractor.size)
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)[:, :frames]
    for row, length in enumerate(lengths):
        values[row, length:] *= noise
    return tf.constant(values), tf.constant(lengths)


def test_padding_changes_nothing_in_use(run):
    lengths = [31, 20, 1]
    values, _ = batch = padded(run, lengths, 44, noise=100)
    together, frames = run.model(batch)
    assert together.shape == (3, run.spec.output_frames(44), ENGLISH.num_classes)
    assert frames.numpy().tolist() == [run.spec.output_frames(length) for length in lengths]
    for row, length in enumerate(lengths):
        alone = run.model((values[row : row + 1, :length], tf.constant([length])))[0]
        np.testing.assert_allclose(together[row, : frames[row]], alone[0], atol=1e-4)


@pytest.mark.slow
def test_padding_changes_no_statistic_loss_or_gradient_in_training(run):
    model = build_model(run.spec, run.weights, DropoutOptions(dropout_rate=0.0))
    trainable = named_weights(model, trainable_only=True)

    def results(values, lengths):
        with tf.GradientTape() as tape:
            logits, frames, updates = training_pass(model, values, lengths, tf.constant([1, 2], tf.int64))
            labels = tf.constant([[1, 2, 2], [3, 4, 0]]), tf.constant([3, 2])
            losses = ctc_loss(tf.transpose(logits, [1, 0, 2]), frames, *labels)
        statistics = list(updates.values())
        assert len(statistics) == len(run.weights) - len(trainable)
        return [losses, *statistics, *tape.gradient(losses, list(trainable.values()))]

    tight, loose = results(*padded(run, [31, 20], 31, 0)), results(*padded(run, [31, 20], 44, 100))
    for one, other in zip(tight, loose, strict=True):
        assert np.isfinite(one).all() and np.any(one)
        np.testing.assert_allclose(other, one, atol=1e-3 * np.abs(one).max())


@pytest.mark.slow
def test_the_network_is_a_keras_model_that_saves_loads_and_trains_under_a_plain_tape(run, clips, tmp_path):
    model = api.load_model(run.folder)
    values = model.features(speech(clips))
    inputs = values[None], np.array([len(values)])
    model.network.save(tmp_path / "network.keras")
    loaded = keras.saving.load_model(tmp_path / "network.keras")
    for found, expected in zip(loaded(inputs, training=False), model.network(inputs, training=False), strict=True):
        assert np.array_equal(found, expected)

    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(loaded(inputs, training=True)[0]))
    assert all(np.any(gradient) for gradient in tape.gradient(loss, loaded.trainable_weights))
    for moved, before in zip(loaded.non_trainable_weights, model.network.non_trainable_weights, strict=True):
        assert not np.array_equal(moved, before)


def test_the_checkpoint_holds_every_weight_and_gives_them_back(run, cli, clips, tmp_path):
    fresh = named_weights(build_model(run.spec))
    assert list(dict.fromkeys(name.partition("/")[0] for name in fresh)) == run.layers
    folders = ("--load_checkpoint_dir", run.folder, "--save_checkpoint_dir", tmp_path)
    assert cli("train", "--train_files", clips / "en.csv", *folders, "--epochs", 0).code == 0
    spec, weights = load_for_use(Config.of(checkpoint_dir=str(tmp_path)))
    assert spec == run.spec and weights.keys() == fresh.keys()
    for name, value in weights.items():
        assert np.array_equal(value, run.weights[name]), name
        assert len(np.unique(value)) > 1, f"{name} is still as it began"


def test_layers_are_dropped_from_the_top_and_frozen_from_the_bottom(run, cli, clips, tmp_path):
    result = cli(
        *("train", "--train_files", clips / "ru.csv", "--alphabet_config_path", DATA / "ru" / "alphabet.txt"),
        *("--load_checkpoint_dir", run.folder, "--save_checkpoint_dir", tmp_path, "--epochs", 1),
        *("--drop_source_layers", 2, "--freeze_source_layers", 2, "--keep_shared_labels", "--learning_rate", 1e-4),
    )
    assert result.code == 0, result.err
    tuned = stored(tmp_path).model
    new, old = zip(*shared_columns(tuned.alphabet, ENGLISH), strict=True)
    for name, value in tuned.weights.items():
        layer, source = name.partition("/")[0], run.weights[name]
        if layer in run.layers[:2]:
            assert np.array_equal(value, source), name
        elif layer in run.layers[:-2]:
            assert not np.array_equal(value, source), name
            assert "moving" in name or np.abs(value - source).max() < 2e-4, name
        elif layer == run.layers[-2] and name.endswith("kernel"):
            assert np.abs(value - source).max() > 1e-3, name
        elif layer == run.layers[-1] and name.endswith(("kernel", "bias")):
            assert value.shape[-1] == tuned.alphabet.num_classes != ENGLISH.num_classes
            np.testing.assert_allclose(value[..., new], source[..., old], atol=2e-4)


def test_evaluate_transcribe_and_a_stream_give_the_same_text(run, cli, clips, tmp_path):
    flags = ("--test_files", clips / "en.csv", "--test_batch_size", 2, "--test_output_file", tmp_path / "o.json")
    assert cli("evaluate", "--checkpoint_dir", run.folder, *flags).code == 0
    evaluated = {clip["wav_filename"]: clip["res"] for clip in json.loads((tmp_path / "o.json").read_text())}
    result = cli("transcribe", "--checkpoint_dir", run.folder, "--output_format", "json", *sorted(evaluated))
    records = [json.loads(line) for line in result.out.splitlines()]
    assert {record["file"]: record["text"] for record in records} == evaluated and all(evaluated.values())

    samples, stream = speech(clips), api.load_model(run.folder).stream()
    for start in range(0, len(samples), 1234):
        stream.feed(samples[start : start + 1234])
    assert bool(stream.partial()) == (run.spec.model.model == "deepspeech1")
    assert [vars(word) for word in stream.finish().words] == records[0]["words"]

    path = run.logits(samples).argmax(axis=1)
    starts = [n for n, label in enumerate(path) if label not in (0, ENGLISH.blank) and (not n or label != path[n - 1])]
    step_s = run.spec.features.feature_win_step * run.spec.family.output_stride / 1000
    assert records[0]["words"][-1]["end_s"] == pytest.approx(min((starts[-1] + 1) * step_s, 1))


def tflite_log_probabilities(path, spec, all_samples):
    if usage.suits_old_clients(spec):
        return [np.log(verify.run_tflite(path, samples, spec)[1]) for samples in all_samples]
    signature = verify.load_clip_tflite(path)
    return [tf.nn.log_softmax(signature(samples=samples)["logits"]).numpy() for samples in all_samples]


def test_export_equals_the_checkpoint(run, cli, clips, tmp_path):
    result = cli("export", "--checkpoint_dir", run.folder, "--export_dir", tmp_path, "--export_quantize", "false")
    assert result.code == 0, result.err
    tflite, folder, card, *_ = map(Path, result.out.splitlines())
    silent_end = np.pad(speech(clips)[:4000], (0, 2000))
    sounds = [speech(clips, 1), silent_end, speech(clips)[: run.spec.features.window_samples], speech(clips)]
    expected = [run.logits(samples) for samples in sounds]
    for found, logits in zip(tflite_log_probabilities(tflite, run.spec, sounds), expected, strict=True):
        np.testing.assert_allclose(found, tf.nn.log_softmax(logits), atol=2e-3)

    saved, lengths = tf.saved_model.load(str(folder)), [*map(len, sounds), 10]
    rows = [np.pad(samples, (0, max(lengths) - len(samples)), constant_values=0.5) for samples in sounds]
    batch = saved.batch(np.stack([*rows, rows[0]]), lengths)
    assert batch["frames"].numpy().tolist() == [*map(len, expected), 0]
    for row, logits in enumerate(expected):
        np.testing.assert_allclose(batch["logits"][row, : len(logits)], logits, atol=2e-3)
    assert batch["text"][0].numpy().decode() == GreedyDecoder(ENGLISH).decode(expected[0])
    assert saved.metadata()["frame_step_ms"] == run.spec.features.feature_win_step * run.spec.family.output_stride
    for text in (result.err, card.read_text()):
        assert ("clients cannot load this model" in text) == (run.spec.features != Config.of().features)


@pytest.mark.slow
def test_int8_tflite_is_close_and_runs_as_its_card_says(run, clips, tmp_path, monkeypatch, capsys):
    options = ExportOptions(str(tmp_path), export_onnx=False, export_savedmodel=False)
    tflite, card = export_model(run.spec, run.weights, options)
    samples, _ = soundfile.read(clips / "0.wav", dtype="float32")  # to the last bit what the card reads
    expected = tf.nn.log_softmax(run.logits(samples)).numpy()
    [found] = tflite_log_probabilities(tflite, run.spec, [samples])
    assert (found - expected).std() < 0.1 * expected.std()
    model = schema.ModelT.InitFromPackedBuf(tflite.read_bytes(), 0)
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    rounded = sum(np.prod(tensor.shape) for tensor in tensors if tensor.type == schema.TensorType.INT8)
    assert rounded >= sum(value.size for name, value in run.weights.items() if name.endswith("kernel"))
    if usage.suits_old_clients(run.spec):
        return
    assert not any(code.customCode for code in model.operatorCodes)
    described = verify.load_clip_tflite(tflite)(samples=samples[:0])
    assert (described["stride"], len(described["logits"])) == (run.spec.family.output_stride, 1)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip.wav").write_bytes((clips / "0.wav").read_bytes())
    capsys.readouterr()
    exec(textwrap.dedent("\n".join(line for line in card.read_text().splitlines() if line.startswith("    "))), {})
    assert capsys.readouterr().out.split() == GreedyDecoder(ENGLISH).decode(found).split()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "blocks", "sub_blocks", "dense", "published"),
    [
        ("jasper", 5, 3, False, 107_681_053),
        ("jasper", 10, 4, False, 261_393_693),
        ("jasper", 10, 5, False, 322_286_877),
        ("jasper", 10, 5, True, 332_632_349),
        ("quartznet", 5, 5, False, 6_713_181),
        ("quartznet", 15, 5, False, 18_924_381),
    ],
)
def test_parameter_counts_are_the_published_ones(model, blocks, sub_blocks, dense, published):
    config = Config.of(model=model, blocks=blocks, sub_blocks=sub_blocks, dense_residuals=dense)
    assert sum(weight_sizes(ModelSpec(config.model, config.features, ENGLISH), True).values()) == published


def test_deepspeech_1_and_2_have_their_published_shapes():
    first, second = (Config.of(model=model) for model in ("deepspeech1", "deepspeech2"))
    assert round(sum(weight_sizes(ModelSpec(first.model, first.features, ENGLISH)).values()), -5) == 47_200_000
    sizes = weight_sizes(ModelSpec(second.model, second.features, ENGLISH))
    assert (sizes["conv_1/kernel"], sizes["conv_2/kernel"]) == (11 * 41 * 32, 11 * 21 * 32 * 32)
    assert (sizes["rnn_1/backward/kernel"], sizes["rnn_5/forward/kernel"]) == (1312 * 4096, 1024 * 4096)
