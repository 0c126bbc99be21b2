"""Exports in use, in processes that lack what the slim installation lacks, against their checkpoints."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from importlib import metadata
from unittest import mock

import numpy as np
import pytest
import soundfile
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from corpora import make_csv
from deepspeech_tf import api, job
from deepspeech_tf.checkpoints.sources import load_for_use
from deepspeech_tf.cli import caches
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.manifests.csv import read_csv
from deepspeech_tf.inference.with_onnx import ctc_loss
from deepspeech_tf.ops import ctc
from helpers import DATA, ROOT, Result

STORED_RUN = ROOT / "tests" / "released" / "format-1" / "run"
CLIP = DATA / "en" / "audio" / "test-000.opus"
ONLY_ONNX = {"export_tflite": False, "export_savedmodel": False, "export_quantize": False}


def absent_modules():
    """Those of every installed package that slim/setup.py does not ask for, directly or through another."""
    with mock.patch("setuptools.setup") as setup, mock.patch("os.chdir"):
        runpy.run_path(str(ROOT / "slim" / "setup.py"))
    present, pending = set(), [*map(Requirement, setup.call_args.kwargs["install_requires"])]
    while pending:
        each = pending.pop()
        if canonicalize_name(each.name) not in present and (not each.marker or each.marker.evaluate({"extra": ""})):
            present.add(canonicalize_name(each.name))
            pending += map(Requirement, metadata.requires(each.name) or ())
    owners = metadata.packages_distributions().items()
    absent = {module for module, names in owners if not present & set(map(canonicalize_name, names))}
    return sorted(absent - {"deepspeech_tf", *sys.stdlib_module_names})


@pytest.fixture(scope="module")
def slim():
    """Runs a command, or with `program` some Python."""
    absent = absent_modules()
    assert {"tensorflow", "keras", "onnx"} <= set(absent)

    def run(*words, program="from deepspeech_tf.cli.main import main; sys.exit(main())"):
        command = [sys.executable, "-c", f"import sys; sys.modules.update(dict.fromkeys({absent}))\n{program}"]
        done = subprocess.run([*command, *map(str, words)], capture_output=True, text=True, cwd=ROOT, timeout=600)
        return Result(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    api.train(checkpoint_dir=STORED_RUN, export_dir=folder, **ONLY_ONNX)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run that knows three clips by heart, its export, and a recording of them."""
    folder = tmp_path_factory.mktemp("slim")
    csv, run = make_csv(folder / "clips.csv", 3), folder / "run"
    options = {"n_hidden": 64, "layer_norm": True, "learning_rate": 0.004, "dropout_rate": 0, "epochs": 12}
    options["alphabet_config_path"] = DATA / "alphabet.txt"
    api.train(train_files=[csv] * 20, train_batch_size=3, checkpoint_dir=run, **options)
    clips = [(each.transcript, each.read(16000).samples) for each in read_csv(str(csv))]
    soundfile.write(folder / "talk.wav", np.concatenate([np.pad(each, 20000) for _, each in clips]), 16000)
    (folder / "talk.txt").write_text("\n".join(text for text, _ in clips))
    logits = api.load_model(run).runner.batch_logits([samples for _, samples in clips])
    dev = [(text, each) for (text, _), each in zip(clips, logits, strict=True)] * 8
    job.calibrate(run, *load_for_use(Config.of(checkpoint_dir=run)), dev)
    api.train(checkpoint_dir=run, export_dir=folder / "export", **ONLY_ONNX)
    return folder


def test_an_export_needs_no_tensorflow_and_a_checkpoint_says_how_to_install_it(export, slim, cli):
    flags = ("transcribe", "--output_format", "json", CLIP, "--checkpoint_dir")
    ours, theirs = (json.loads(each.out) for each in (slim(*flags, export), cli(*flags, STORED_RUN)))
    assert ours["text"] == theirs["text"] != ""
    result = slim(*flags, STORED_RUN)
    assert result.code == 2 and "pip install ." in result.err and "Traceback" not in result.err


@pytest.mark.slow
def test_an_export_transcribes_as_its_checkpoint_with_calibrated_confidences(folder, slim, cli):
    flags = ("transcribe", "--output_format", "json", folder / "talk.wav", "--checkpoint_dir")
    ours, theirs = (json.loads(each.out) for each in (slim(*flags, folder / "export"), cli(*flags, folder / "run")))
    assert ours["confidence_calibrated"] and len(ours["utterances"]) == 3 and ours["text"] == theirs["text"]
    assert ours["words"] == [pytest.approx(word, abs=0.002) for word in theirs["words"]]


@pytest.mark.slow
def test_an_export_is_scored_as_its_checkpoint_and_knows_its_training_clips(folder, slim, tmp_path):
    csv, output = make_csv(tmp_path / "test.csv", 6), tmp_path / "results.json"
    model = folder / "export" / "model.onnx"
    result = slim("evaluate", "--checkpoint_dir", model, "--test_files", csv, "--test_output_file", output)
    assert result.code == 0 and "95% interval" in result.out, result.err
    ours = {clip["wav_filename"]: clip for clip in json.loads(output.read_text())}
    [theirs] = api.evaluate(folder / "run", csv)
    assert sum(clip["trained_on"] for clip in ours.values()) == 3
    for clip in theirs.clips:
        found = ours[clip.wav_filename]
        assert (found["res"], found["loss"]) == (clip.res, pytest.approx(clip.loss, rel=1e-3, abs=1e-3))


@pytest.mark.slow
def test_an_export_aligns_as_its_checkpoint(folder, slim, cli, tmp_path):
    flags = ("align", "--text", folder / "talk.txt", "--output_format", "srt", folder / "talk.wav", "--output_dir")
    assert slim(*flags, tmp_path / "a", "--checkpoint_dir", folder / "export").code == 0
    assert cli(*flags, tmp_path / "b", "--checkpoint_dir", folder / "run").code == 0
    assert (tmp_path / "a" / "talk.srt").read_text() == (tmp_path / "b" / "talk.srt").read_text() != ""


@pytest.mark.slow
def test_the_other_commands_say_so_too_and_a_slip_is_not_blamed_on_the_installation(folder, slim, tmp_path):
    run, csv = ("--checkpoint_dir", folder / "run"), folder / "clips.csv"
    for words in (
        ("train", "--train_files", csv, "--checkpoint_dir", tmp_path),
        ("export", *run, "--export_dir", tmp_path / "export"),
        ("evaluate", *run, "--test_files", csv),
        ("audit", *run, "--train_files", csv, "--output", tmp_path / "suspects.csv"),
        ("speed", "--train_files", csv),
    ):
        result = slim(*words)
        assert result.code == 2 and "pip install ." in result.err, result.err
    assert "does not exist" in slim("transcribe", "--checkpoint_dir", tmp_path / "typo", folder / "talk.wav").err
    assert "transcribe" in slim("--help").out


@pytest.mark.slow
def test_the_api_the_scorer_and_the_drafts_need_no_tensorflow(folder, slim, cli, tmp_path):
    run, export, scorer = folder / "run", tmp_path / "export", tmp_path / "lm.scorer"
    text = ("--input_txt", folder / "talk.txt", "--alphabet_config_path", run / "alphabet.txt")
    assert slim("build_scorer", *text, "--package", scorer).code == 0
    api.train(checkpoint_dir=run, export_dir=export, scorer_path=scorer, **ONLY_ONNX)
    program = """from deepspeech_tf import api
model = api.load_model(sys.argv[1])
print(model.transcribe(sys.argv[2]).text, model.decoder.description, api.evaluate(sys.argv[1], sys.argv[3])[0].wer)"""
    result = slim(export, folder / "talk.wav", folder / "clips.csv", program=program)
    expected = api.load_model(run, scorer_path=scorer).transcribe(folder / "talk.wav").text
    assert result.out.startswith(expected) and "model.scorer" in result.out and result.out.endswith(" 0.0\n"), result
    flags = ("transcribe", folder / "talk.wav", "--checkpoint_dir", export)
    for kind in ("eaf", "textgrid", "csv", "vtt"):
        assert expected.split()[0] in slim(*flags, "--output_format", kind).out
    (export / "model.scorer").unlink()
    assert "model.scorer is missing" in cli(*flags).err
    assert cli(*flags, "--greedy").code == 0


@pytest.mark.parametrize("name", ["model.onnx", "export.json", "trained_on.npz"])
@pytest.mark.parametrize("kept_share", [None, 0, 0.5])
def test_a_damaged_or_incomplete_export_is_refused(export, cli, tmp_path, name, kept_share):
    path = shutil.copytree(export, tmp_path / "export") / name
    if kept_share is None:
        path.unlink()
    else:
        os.truncate(path, int(path.stat().st_size * kept_share))
    result = cli("transcribe", "--checkpoint_dir", path.parent, CLIP)
    assert (result.code, result.out) == (2, "") and "Copy " in result.err


def test_flags_that_an_export_cannot_heed_are_refused_or_named(export, cli, monkeypatch, tmp_path):
    flags = ("transcribe", "--checkpoint_dir", export, CLIP)
    assert cli(*flags, "--device", "gpu").code == cli(*flags, "--n_hidden", 7).code == 2
    monkeypatch.setenv("DEEPSPEECH_TF_DEVICE", "gpu")  # as in the image
    result = cli(*flags, "--precision", "bfloat16")
    assert result.code == 0 and "No effect on an export: --precision" in result.err
    assert "is an export" in cli("export", *flags[1:3], "--export_dir", tmp_path).err
    with pytest.raises(api.UserError, match="no Keras network"):
        _ = api.load_model(export).network


@pytest.mark.slow
def test_a_stream_of_an_export_ends_in_the_text_of_the_file(folder):
    model, (samples, _) = api.load_model(folder / "export"), soundfile.read(folder / "talk.wav", dtype="int16")
    stream, partials = model.stream(), set()
    for chunk in np.array_split(samples, 12):
        stream.feed(chunk)
        partials.add(stream.partial())
    assert stream.finish().text == model.transcribe(folder / "talk.wav").text and len(partials) > 2


@pytest.mark.parametrize("labels", [[0], [1, 1, 2], [0, 2, 0, 3], [1, 1, 1, 1]])
def test_the_loss_is_that_of_training(labels):
    logits = 20 * np.random.default_rng(0).normal(size=(6, 5)).astype(np.float32)
    [expected] = ctc.ctc_loss(logits[:, None], [6], [labels], [len(labels)]).numpy()
    assert ctc_loss(logits, labels) == pytest.approx(expected, rel=1e-4)


def test_with_no_home_the_caches_go_to_a_folder_that_is_the_users_alone(tmp_path, monkeypatch):
    (tmp_path / "home" / ".cache" / "huggingface").mkdir(parents=True)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home")})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    caches.move_if_unwritable()
    assert "XDG_CACHE_HOME" not in os.environ
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    spare = tmp_path / f"deepspeech-tf-{os.getuid()}"
    spare.mkdir()
    spare.chmod(0o777)
    caches.move_if_unwritable()
    assert "XDG_CACHE_HOME" not in os.environ
    spare.rmdir()
    caches.move_if_unwritable()
    assert os.environ["XDG_CACHE_HOME"] == str(spare)
    assert os.environ["HF_HOME"] == str(tmp_path / "home" / ".cache" / "huggingface")
