"""--precision int8: an encoder's frozen layers in onnxruntime, with a cache of their own."""

import dataclasses

import numpy as np
import pytest

from corpora import make_csv
from deepspeech_tf.checkpoints import sources
from deepspeech_tf.checkpoints.pretrained.source import open_pretrained, without_top
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.alphabet import ENGLISH
from deepspeech_tf.devices.precision import Hardware, choose_precision
from deepspeech_tf.export.onnx import quantize
from deepspeech_tf.models.build import build_model, load_weights
from deepspeech_tf.training import choice
from deepspeech_tf.training.encoding import cache_for
from test_encoders import ENCODERS, SPEECH


@pytest.mark.parametrize(
    ("name", "frozen"),
    [("whisper", 2), *(pytest.param(name, None, marks=pytest.mark.slow) for name in ("w2v-bert", "xls-r"))],
)
def test_outputs_are_near_the_exact_ones_whatever_the_batch_and_are_kept_apart(name, frozen, tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "_FEWEST_WEIGHTS", 200)  # these encoders are tiny
    monkeypatch.setattr(quantize, "_FEWEST_FOR_PRODUCT", 200)
    model = without_top(open_pretrained(ENCODERS / name), 1, "conv")
    spec = sources.spec_of(model, Config.of(), ENGLISH)
    network = build_model(spec)
    load_weights(network, model.weights, leave=["head", "output"])
    part = spec.family.split(network, spec.family.pretrained_layers[:frozen])[0]
    exact, rounded = (cache_for(part, spec, str(tmp_path), precision) for precision in ("", "int8"))
    clips = [spec.extractor(SPEECH), spec.extractor(SPEECH[:5000])]

    found = rounded.encode(clips)
    for one, other in zip(map(np.float32, found), map(np.float32, exact.encode(clips)), strict=True):
        assert one.shape == other.shape
        assert 0.002 < np.linalg.norm(one - other) / np.linalg.norm(other) < 0.1
    assert np.array_equal(rounded.encode(clips[1:])[0], found[1])
    assert rounded.folder != exact.folder == cache_for(part, spec, str(tmp_path), "float32").folder


def test_the_rest_of_the_network_computes_in_float32():
    options = dataclasses.replace(DeviceOptions(automatic_mixed_precision=True), precision="int8")
    assert choose_precision(options, Hardware([], True), False) == ("float32", "")
    assert "GPU would be faster" in choose_precision(options, Hardware([(8, 6)], True), False)[1]


@pytest.mark.slow
def test_the_recipe_takes_8_bits_without_bfloat16_and_a_resumed_run_keeps_its_own(cli, tmp_path, monkeypatch):
    encoder = choice.CANDIDATES[0]._replace(address=str(ENCODERS / "whisper"))
    monkeypatch.setattr(choice, "CANDIDATES", [encoder])
    monkeypatch.setattr(choice.hub, "cached", lambda _: ENCODERS)
    command = (
        *("train", "--config", "pretrained", "--train_files", make_csv(tmp_path / "train/train.csv", 3)),
        *("--head_width", 8, "--head_layers", 1, "--epochs", 1, "--feature_cache", tmp_path / "cache"),
        *("--checkpoint_dir", tmp_path / "run"),
    )
    for has_bfloat16, more in ((False, ()), (True, ("--epochs", 2))):
        monkeypatch.setattr(choice.machine, "cpu_has_bfloat16", lambda found=has_bfloat16: found)
        result = cli(*command, *more)
        assert result.code == 0 and "in 8 bits" in result.err, result.err
    assert "frozen layers' outputs are in" in result.err and len(list((tmp_path / "cache").iterdir())) == 1
