"""Mistakes from public reports against DeepSpeech and its kin, made on the whole product.

Each must end in the right result, or in a message with cause and fix. Those that one part decides alone, such as a
mistyped flag or a broken driver, are tested with that part.
"""

import math
import re
import threading

import numpy as np
import pytest
import soundfile
import soxr

from corpora import demo_rows, events, stored
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.checkpoints.sources import open_model
from deepspeech_tf.data.alphabet import ENGLISH, Alphabet
from deepspeech_tf.data.audio.reading import read_audio
from deepspeech_tf.data.manifests.csv import write_csv
from deepspeech_tf.training.step import TrainStep
from original_models import random_variables, write_checkpoint

((AUDIO, WORDS),) = demo_rows(1)
SPEECH = read_audio(AUDIO, 16000).samples


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(cli):
    def run(rows, *flags):
        write_csv("train.csv", rows)
        tiny = ("--n_hidden", 16, "--epochs", 1, "--train_batch_size", 16)
        return cli("train", "--train_files", "train.csv", "--checkpoint_dir", "run", *tiny, *flags)

    return run


def wav(name, samples=SPEECH, rate=16000, subtype="PCM_16"):
    soundfile.write(name, soxr.resample(samples, 16000, rate), rate, subtype)
    return name


def alphabet_file(name, labels):
    with open(name, "w", encoding="utf-8") as file:
        file.write(Alphabet(tuple(labels)).to_text())
    return name


def test_a_batch_larger_than_the_set_still_trains_and_16_khz_raises_no_alarm(train, tmp_path):
    result = train([(wav(f"{name}.wav"), WORDS) for name in "abc"])
    (epoch,) = events(tmp_path / "run")
    assert (result.code, epoch["step"], epoch["clips"], epoch["train_loss"] > 0) == (0, 1, 3, True)
    assert not re.search(r"\bk?Hz", result.err)  # a processor's name may hold "GHz"


def test_a_corpus_of_mixed_and_spoilt_clips_trains_on_the_sound_ones(train, tmp_path):
    (tmp_path / "half.wav").write_bytes((tmp_path / wav("whole.wav")).read_bytes()[:20_000])
    stereo = np.stack([SPEECH, SPEECH], axis=1)
    sound = [wav("float.wav", subtype="FLOAT"), wav("phone.wav", rate=8000), wav("cd.wav", stereo, 44100)]
    spoilt = [("half.wav", WORDS), ("gone.wav", WORDS), (wav("blip.wav", SPEECH[4000:5600]), "ab" * 20)]
    spoilt.append((wav("doubled.wav", SPEECH[4000:6000]), "aaaa"))
    write_csv("dev.csv", [(AUDIO, WORDS), ("whole.wav", "")])
    rows = [*((name, WORDS) for name in sound), *spoilt]
    result = train(rows, "--dev_files", "dev.csv", "--max_skipped_share", 0.6, "--audio_sample_rate", 48000)
    (epoch,) = events(tmp_path / "run")
    assert (result.code, epoch["clips"]) == (0, 3)
    assert epoch["audio_seconds"] == pytest.approx(3 * len(SPEECH) / 16000, rel=1e-3)
    assert all(math.isfinite(epoch[key]) for key in ("train_loss", "dev_loss", "dev_wer"))
    for expected in (*(name for name, _ in spoilt), "its transcript is empty", "1 at 8000 Hz", "mixed to mono"):
        assert expected in result.err


def test_another_script_lists_every_unknown_character_and_offers_an_alphabet(train):
    result = train([(AUDIO, "你好你")], "--alphabet_config_path", alphabet_file("english.txt", ENGLISH.labels))
    assert result.code == 2
    for expected in ('"你" (U+4F60): 2 times', '"好" (U+597D): 1 time', "built from the data"):
        assert expected in result.err


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (("--alphabet_config_path", "alfabet.txt"), "alfabet.txt: No such file"),
        (("--load_checkpoint_dir", "train.csv"), "train.csv is not a model"),
        (("--load_checkpoint_dir", "nowhere", "--drop_source_layers", 1), "nowhere, which does not exist"),
        (("--checkpoint_dir", "model.pbmm"), "pass it as --load_checkpoint_dir"),
    ],
)
def test_a_wrong_path_stops_the_run_before_step_1(train, tmp_path, flags, advice):
    (tmp_path / "model.pbmm").write_bytes(b"weights")
    result = train([(AUDIO, WORDS)], *flags)
    assert (result.code, advice in result.err, list(tmp_path.rglob("*.npz"))) == (2, True, [])


@pytest.mark.slow
def test_a_dropped_layer_is_not_dropped_again_for_the_test_or_the_export(train, tmp_path):
    write_checkpoint(tmp_path / "release" / "best_dev-1", random_variables(width=16, classes=29))
    greek = ("--alphabet_config_path", alphabet_file("greek.txt", " αβγ"), "--drop_source_layers", 1)
    learn = ("--train_batch_size", 1, "--learning_rate", 0.02, "--dropout_rate", 0)
    use = ("--test_files", "train.csv", "--export_dir", "out", "--export_tflite")
    rows = [(wav("word.wav", SPEECH[4000:10_000]), "αβ")] * 80
    result = train(rows, "--load_checkpoint_dir", "release", *greek, *learn, *use, "--limit_test", 1)
    assert (result.code, "CER: 0.000000" in result.out) == (0, True)
    exported = open_model(tmp_path / "out" / "output_graph.tflite", "auto")
    trained = stored(tmp_path / "run").model
    np.testing.assert_allclose(exported.weights["layer_6/bias"], trained.weights["layer_6/bias"], atol=1e-5)


def test_an_alphabet_that_lost_a_line_is_shown_beside_the_models(train, cli):
    train([(AUDIO, "abc")], "--epochs", 0)
    short = alphabet_file("short.txt", "ac")
    result = cli("evaluate", "--checkpoint_dir", "run", "--test_files", "train.csv", "--alphabet_config_path", short)
    assert result.code == 2
    for expected in ("has 3 labels", "short.txt has 2 labels", "leave out --alphabet_config_path"):
        assert expected in result.err


@pytest.mark.slow
def test_a_bytes_model_is_exported_by_train_with_only_its_folder(train, cli, tmp_path):
    train([(AUDIO, "你好")], "--bytes_output_mode", "--epochs", 0)
    assert cli("train", "--checkpoint_dir", "run", "--export_dir", "out", "--export_tflite").code == 0
    assert open_model(tmp_path / "out" / "output_graph.tflite", "auto").alphabet.bytes_mode


@pytest.mark.parametrize(("flags", "batch"), [((), "Even one clip"), (("--skip_batch_test",), "a batch of 2 clips")])
def test_an_opaque_cudnn_failure_names_the_batch_and_the_likely_causes(train, monkeypatch, flags, batch):
    def fail(*_, **__):
        raise tf.errors.InternalError(None, None, "Failed to call ThenRnnForward with model config: [rnn_mode]")

    monkeypatch.setattr(TrainStep, "__call__", fail)
    result = train([(wav("short.wav", SPEECH[:8000]), "a"), (wav("long.wav"), "a")], *flags)
    assert result.code == 2
    for expected in ("ThenRnnForward", "memory", "fault of cuDNN", "long.wav", batch):
        assert expected in result.err


@pytest.mark.slow
def test_two_noise_files_last_three_epochs_and_no_thread_outlives_the_run(train, tmp_path):
    (tmp_path / "noise.csv").write_text(f"wav_filename\n{wav('a.wav')}\n{wav('b.wav', SPEECH[::-1])}\n")
    before = set(threading.enumerate())
    result = train(demo_rows(20), "--epochs", 3, "--augment", "overlay[source=noise.csv,snr=10]")
    assert (result.code, [epoch["clips"] for epoch in events(tmp_path / "run")]) == (0, [20] * 3)
    assert not [thread for thread in set(threading.enumerate()) - before if not thread.daemon]


@pytest.mark.slow
def test_a_run_goes_on_after_a_clip_vanished_from_it(train, tmp_path, monkeypatch):
    def append_and_remove(folder, event, **fields):
        append(folder, event, **fields)
        if event == "epoch":
            (tmp_path / "b.wav").unlink(missing_ok=True)

    append = runlog.append
    monkeypatch.setattr(runlog, "append", append_and_remove)
    rows, flags = [(wav(f"{name}.wav"), WORDS) for name in "ab"], ("--epochs", 4, "--max_skipped_share", 0.5)
    result = train(rows, *flags)
    assert (result.code, "line 3: b.wav: there is no such file" in result.err) == (2, True)
    assert "Skipped 1 of 2" in train(rows, *flags).err
    assert [epoch["epoch"] for epoch in events(tmp_path / "run")] == [1, 2, 3, 4]
