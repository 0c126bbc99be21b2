"""An export's folder is the whole model: the real sherpa-onnx runs it, and its card tells the truth and no secret."""

import dataclasses
import json
import re
import shutil
import unicodedata

import numpy as np
import pytest
import sherpa_onnx
import soundfile
import soxr
import yaml

from corpora import TINY, demo_rows, make_csv
from deepspeech_tf import console
from deepspeech_tf.checkpoints import exported
from deepspeech_tf.checkpoints.sources import load_for_use
from deepspeech_tf.checkpoints.stored import Base, ModelSpec
from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet
from deepspeech_tf.data.manifests.read import read_manifest
from deepspeech_tf.decoding import run_scorer
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.decoding.lm.scorer import Tuning, put_weights, read_scorer
from deepspeech_tf.decoding.run import fingerprint
from deepspeech_tf.errors import UserError
from deepspeech_tf.export import folder, plan, readme, sherpa, verify, write
from deepspeech_tf.export.onnx.graph import Graph, value_info
from deepspeech_tf.export.origin import Origin
from deepspeech_tf.export.write import export_model
from deepspeech_tf.models.build import build_model, named_weights
from helpers import DATA, ROOT

CLIPS = read_manifest(str(DATA / "en" / "test.csv"))[:3]
ONLY_ONNX = {"export_tflite": False, "export_savedmodel": False}
CYRILLIC = Alphabet(tuple(" абвгдеёжзийклмнопрстуфхцчшщъыьэюя"))
MBOSHI = Alphabet((*" 'abdefghiklmnoprstuvwyzáéíóúεέωώ", "mb", "ng", "\u0301"))
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _notices_on_stderr():
    console.configure(log_level=1)


def random_model(alphabet=ENGLISH, seed=0, **options):
    """On MFCCs, which depend on a clip's level."""
    config = Config.of(n_hidden=48, **options)
    spec = ModelSpec(config.model, config.features, alphabet)
    network = build_model(spec, seed=seed)
    return spec, {name: weight.numpy() for name, weight in named_weights(network).items()}, network


def checkpoint_logits(spec, network, samples):
    features = spec.extractor(samples)
    return network((features[None], np.array([len(features)])))[0][0].numpy()


def in_sherpa(path, samples, rate=16000):
    recognizer = sherpa_onnx.OfflineRecognizer.from_omnilingual_asr_ctc(f"{path}/model.onnx", f"{path}/tokens.txt")
    stream = recognizer.create_stream()
    stream.accept_waveform(rate, samples)
    recognizer.decode_stream(stream)
    return " ".join(unicodedata.normalize("NFC", stream.result.text).split())


@pytest.mark.parametrize(
    ("alphabet", "text"),
    [
        (ENGLISH, "it's a hall"),
        (CYRILLIC, "ещё её съел"),
        (MBOSHI, "mbώngέ a'ω\u0301 n\u0301ga"),
        (Alphabet(tuple(" ahktuƙơư")), "ƙa thư ơ"),  # sherpa-onnx would take these for codes of bytes
        (Alphabet((" ", "1", "22", "SIL", "</s>", "<blk>", "<eps>", "tɕʰ", "#")), "SIL 122 </s><blk><eps> tɕʰ#"),
        (BYTES, "naïve ещё ơ 語 à"),
    ],
)
def test_sherpa_spells_every_label(tmp_path, alphabet, text):
    path = [each for label in alphabet.encode(text) for each in (label, label, alphabet.blank)]
    graph = Graph([value_info("samples", np.float32, [1, None])])
    logits = graph.add(
        "Add", np.eye(alphabet.num_classes, dtype=np.float32)[None, path], graph.add("ReduceMax", "samples")
    )
    graph.outputs = [value_info(logits, np.float32, [1, None, alphabet.num_classes])]
    with (tmp_path / "model.onnx").open("wb") as file:
        graph.write(file)
    (tmp_path / "tokens.txt").write_bytes(sherpa.tokens(alphabet))
    assert in_sherpa(tmp_path, np.zeros(1000, np.float32)) == unicodedata.normalize("NFC", text)


@pytest.mark.parametrize("alphabet", [MBOSHI, pytest.param(CYRILLIC, marks=slow), pytest.param(ENGLISH, marks=slow)])
def test_sherpa_gives_the_checkpoints_text_at_any_level(tmp_path, monkeypatch, capsys, alphabet):
    spec, weights, network = random_model(alphabet)
    export_model(spec, weights, ExportOptions(str(tmp_path), export_quantize=False, **ONLY_ONNX))
    speech = CLIPS[0].read(16000).samples[4000:24000]
    speech = (speech - speech.mean()) / np.abs(speech).max()
    expected = [GreedyDecoder(alphabet).decode(checkpoint_logits(spec, network, speech * peak)) for peak in (0.5, 0.01)]
    assert [in_sherpa(tmp_path, speech * peak) for peak in (0.5, 0.01)] == expected and len(set(expected)) == 2

    monkeypatch.chdir(tmp_path)
    soundfile.write("clip.wav", speech * 0.5, 16000, "FLOAT")
    exec(re.search("```python(.*)```", (tmp_path / "README.md").read_text(), re.DOTALL)[1], {})
    assert unicodedata.normalize("NFC", capsys.readouterr().out).split() == expected[0].split()


@slow
@pytest.mark.parametrize("rate", [8000, 11025])
def test_a_model_of_another_rate_resamples_what_sherpa_hands_it(tmp_path, rate):
    spec, weights, network = random_model(audio_sample_rate=rate, feature_win_len=40, feature_win_step=40)
    export_model(spec, weights, ExportOptions(str(tmp_path), export_quantize=False, **ONLY_ONNX))
    wide = CLIPS[0].read(16000).samples[4000:24100]
    wide -= wide.mean()
    own = soxr.resample(wide, 16000, rate)
    expected, session = checkpoint_logits(spec, network, own), exported.read_export(tmp_path).session(1)
    assert verify.difference(exported.logits(session, own), expected) < 1e-3
    assert in_sherpa(tmp_path, wide) == GreedyDecoder(ENGLISH).decode(expected)
    assert "multiply them by 2." in (tmp_path / "README.md").read_text()
    high = dataclasses.replace(spec, features=dataclasses.replace(spec.features, audio_sample_rate=48000))
    assert "hears nothing above 8,000 Hz" in next(sherpa.limits(high))


@slow
def test_8_bits_that_are_worse_on_the_dev_set_give_way_to_the_exact_model(tmp_path, capsys):
    spec, weights, _ = random_model()
    # One weight to each unit, from an input that is always zero, leaves the others no precision.
    weights["layer_1/kernel"][:, 0], weights["layer_1/bias"][0], weights["layer_2/kernel"][0] = 0, -1, 100
    network = build_model(spec, weights)
    said = GreedyDecoder(ENGLISH).decode(checkpoint_logits(spec, network, CLIPS[0].read(16000).samples))
    origin = Origin(dev=[dataclasses.replace(CLIPS[0], transcript=said)])
    export_model(spec, weights, ExportOptions(str(tmp_path), **ONLY_ONNX), origin=origin)
    told = "and 0.00% with float32 ones. That is worse by more than --export_max_cer_rise 0.5"
    assert told in capsys.readouterr().err and told in (tmp_path / "README.md").read_text()
    assert not exported.read_export(tmp_path).int8 and (tmp_path / "model.onnx").stat().st_size > 4 * 47000
    export_model(spec, weights, ExportOptions(str(tmp_path), export_max_cer_rise=1000, **ONLY_ONNX), origin=origin)
    assert exported.read_export(tmp_path).int8
    export_model(spec, weights, ExportOptions(str(tmp_path), **ONLY_ONNX))
    assert "would change the outputs on a test sound" in capsys.readouterr().err
    assert not exported.read_export(tmp_path).int8


@slow
def test_a_wrong_conversion_is_caught_and_leaves_nothing(tmp_path, monkeypatch):
    (spec, weights, _), other = random_model(), random_model(seed=1)[2]
    convert = folder.waveform_graph
    monkeypatch.setattr(folder, "waveform_graph", lambda _, spec: convert(other, spec))
    with pytest.raises(UserError, match="ONNX model failed its check"):
        export_model(spec, weights, ExportOptions(str(tmp_path), **ONLY_ONNX))
    assert not list(tmp_path.iterdir())


@slow
def test_a_format_that_nobody_asked_for_cannot_stop_the_export(tmp_path, monkeypatch, capsys):
    spec, weights, _ = random_model(feature_type="logmel")
    monkeypatch.setattr(write, "build_clip_tflite", lambda *_: b"no model")
    with pytest.raises(ValueError):
        export_model(spec, weights, ExportOptions(str(tmp_path), export_tflite=True))
    assert tmp_path / "model.onnx" in export_model(spec, weights, ExportOptions(str(tmp_path)))
    assert "both are left out" in capsys.readouterr().err and not list(tmp_path.glob("output_graph*"))


@slow
def test_exporting_again_leaves_no_stale_file_and_keeps_the_users_own(tmp_path, capsys):
    out, scorer = tmp_path / "out", ROOT / "tests/released/format-3/run/lm.scorer"
    out.mkdir()
    for name in ("README.md", "tokens.txt"):
        (out / name).write_text("mine")
    first, second, options = random_model()[:2], random_model(seed=1)[:2], ExportOptions(str(out), **ONLY_ONNX)
    with pytest.raises(UserError, match=r"tokens.txt exists, and deepspeech-tf did not write it"):
        export_model(*first, options)
    export_model(*first, dataclasses.replace(options, remove_export=True), origin=Origin(scorer=scorer))
    assert (out / "README.md").read_text() == "mine" and "holds your own text" in capsys.readouterr().err
    export_model(*second, options)
    assert not (out / "model.scorer").exists() and exported.read_export(out).scorer_path is None
    earlier = exported.read_export(out / "earlier-export-1")
    assert earlier.scorer_path.read_bytes() == scorer.read_bytes() and earlier.session(1)


def test_the_card_inherits_the_licence_and_keeps_text_as_text():
    base = Base("hf://facebook/mms-1b", "abcdef012", "", "cc-by-nc-4.0", "", {}, ())
    config = Config.of()
    spec = ModelSpec(config.model, config.features, Alphabet(("`", "|", "<b>")), base=base)
    hostile = "x\n\n# <script>`"
    options = ExportOptions(export_language="no-NO", export_license="MIT", export_model_name=hostile)
    rates = {"wer": {"interval": [0.1, 0.3]}, "cer": {"interval": None}}
    test = {"file": "/home/ada/a|b.csv", "clips": 9, "wer": 0.2, "cer": 0.05, "details": {"rates": rates}}
    test |= {"decoder": "beam search of width 8 with /home/ada/x.scorer", "trained_on": 2}
    origin = Origin(tests=[test], start={"train_clips": 7, "train_audio_seconds": 600, "model_labelled_clips": 3})
    text = readme.readme_text(exported.Export(ROOT, spec, "", origin.text, True, False), origin, options, None, [], [])
    keys = next(yaml.safe_load_all(text))
    assert (keys["language"], keys["language_bcp47"]) == (["no"], ["no-NO"])
    assert (keys["license"], keys["base_model"]) == ("cc-by-nc-4.0", "facebook/mms-1b")
    assert "| ` a\\|b.csv ` | 9 | the checkpoint | with a scorer | 20.0 (10.0 to 30.0) | 5.0 |" in text
    assert "trained on 2 of these 9 clips" in text and "of which 3 are model-labelled" in text
    assert "ada" not in text and "`` x # <script>` ``" in text


@slow
def test_only_a_large_encoder_goes_without_tensorflows_formats_unless_asked(tmp_path):
    config = Config.of(model="whisper")
    sizes = {"depth": 2, "width": 2048, "heads": 2, "inner_width": 2048}
    large = ModelSpec(config.model, config.features, ENGLISH, base=Base("x", "", "", "", "", sizes, ()))
    small = dataclasses.replace(large, base=dataclasses.replace(large.base, sizes={}))

    def formats(spec, **typed):
        options = plan.check_possible(ExportOptions(str(tmp_path), **typed), spec, "")
        return options.export_tflite, options.export_savedmodel

    assert [formats(small), formats(large)] == [(True, True), (False, False)]
    assert [formats(large, export_zip=True), formats(large, export_savedmodel=True)] == [(True, False), (False, True)]


@slow
def test_train_exports_a_folder_that_needs_nothing_else_and_names_no_path(cli, tmp_path):
    home, out = tmp_path / "ada", tmp_path / "out"
    encoder = shutil.copytree(ROOT / "tests/encoders/whisper", home / "whisper")
    sets = [make_csv(home / f"{name}/{name}.csv", 6, start=6 * n) for n, name in enumerate(("train", "dev", "test"))]
    result = cli(
        *("train", "--config", "pretrained", "--load_checkpoint_dir", encoder, "--checkpoint_dir", home / "run"),
        *("--train_files", sets[0], "--dev_files", sets[1], "--test_files", sets[2], "--epochs", 1, "--head_width", 8),
        *("--alphabet_config_path", DATA / "alphabet.txt", "--precision", "float32", "--speed_factors", 1),
        *("--export_dir", out, "--noexport_tflite", "--noexport_savedmodel", "--noexport_quantize"),
    )
    assert result.code == 0, result.err
    recorded = [json.loads(line) for line in (home / "run/metrics.jsonl").read_text().splitlines()][-1]
    low, high = recorded["details"]["rates"]["cer"]["interval"]
    card = (out / "README.md").read_text()
    assert f"{100 * recorded['cer']:.1f} ({100 * low:.1f} to {100 * high:.1f}) |\n| dev | 6 | this file" in card
    assert not [path for path in out.iterdir() if str(home).encode() in path.read_bytes()]

    again = ("export", "--checkpoint_dir", home / "run", "--export_dir", tmp_path / "8", "--noexport_tflite")
    result = cli(*again, "--noexport_savedmodel", "--dev_files", f"{sets[0]},{sets[2]}")
    assert result.code == 0 and "The CER on 6 dev clips" in result.err, result.err  # none of the training clips
    assert "does not exist" in cli(*again, "--dev_files", "nowhere.csv").err
    shutil.move(home / "test", tmp_path / "test")
    shutil.rmtree(home)
    result = cli("evaluate", "--checkpoint_dir", out, "--test_files", tmp_path / "test/test.csv")
    assert f"CER: {recorded['cer']:f}" in result.out, result.err


@slow
def test_the_runs_scorer_goes_along_only_if_it_is_of_this_checkpoint(cli, tmp_path):
    run = tmp_path / "run"
    assert (
        cli(
            "train", "--train_files", make_csv(tmp_path / "t.csv", 4), *TINY, "--epochs", 0, "--checkpoint_dir", run
        ).code
        == 0
    )
    spec, weights = load_for_use(Config.of(checkpoint_dir=run))
    content = run_scorer.build([text for _, text in demo_rows(4)], (), [], spec.alphabet, TextOptions())

    def exported_scorer(tuned_for, *flags):
        scorer = read_scorer(content, "")
        with (run / "run.scorer").open("wb") as file:
            file.write(content)
            put_weights(file, scorer, scorer.weights, Tuning(tuned_for))
        result = cli(
            "export", "--checkpoint_dir", run, "--export_dir", run, "--noexport_tflite", "--noexport_savedmodel", *flags
        )
        assert result.code == 0 and (run / "run.scorer").exists(), result.err
        return exported.read_export(run).scorer_path

    assert exported_scorer(fingerprint(spec, weights)).read_bytes() == (run / "run.scorer").read_bytes()
    assert exported_scorer(fingerprint(spec, weights), "--greedy") is None and not (run / "model.scorer").exists()
    assert exported_scorer("0" * 64) is None
