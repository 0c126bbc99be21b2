"""evaluate, transcribe and the Python API, on a model that has learnt three clips by heart."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from corpora import make_csv
from deepspeech_tf import api, console
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.sources import load_for_use
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.alphabet import BYTES, ENGLISH
from deepspeech_tf.data.audio import pauses
from deepspeech_tf.data.audio.pauses import PauseSplitter
from deepspeech_tf.data.manifests.csv import read_csv
from deepspeech_tf.decoding.base import Hypothesis
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.inference import scoring, transcript
from deepspeech_tf.inference.transcript import Transcript, Word
from deepspeech_tf.inference.transcription import Transcriber
from deepspeech_tf.models.build import build_model, named_weights
from helpers import ORIGINAL, needs_shared, run_script


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("by_heart")
    csv = make_csv(folder / "clips.csv", 3)
    options = {"n_hidden": 64, "layer_norm": True, "learning_rate": 0.004, "dropout_rate": 0, "epochs": 12}
    api.train(train_files=[csv] * 20, train_batch_size=3, checkpoint_dir=folder / "run", **options)
    return folder


@pytest.fixture(scope="module")
def samples(folder):
    return read_csv(str(folder / "clips.csv"))


@pytest.fixture(scope="module")
def model(folder):
    return api.load_model(folder / "run")


def test_errors_are_pooled_and_capped_as_in_deepspeech():
    clips = [
        scoring.score_clip("a", "one two three", "one too three", 1.0),
        scoring.score_clip("b", "no", "a b c", 3.0),
    ]
    assert (clips[1].wer, clips[0].cer) == (3.0, 1 / 13)
    report = scoring.format_report(scoring.Evaluation("t.csv", clips), 0)
    assert report == "Test on t.csv - WER: 1.000000, CER: 0.400000, loss: 2.000000"


def test_evaluate_needs_only_the_folder_and_batching_changes_nothing(folder, cli, tmp_path):
    [single] = api.evaluate(folder / "run", folder / "clips.csv")
    flags = ("--test_files", folder / "clips.csv", "--test_batch_size", 3, "--test_output_file", tmp_path / "o.json")
    result = cli("evaluate", "--checkpoint_dir", folder / "run", *flags)
    batched = json.loads((tmp_path / "o.json").read_text())
    assert (single.wer, single.cer) == (0, 0)
    assert all(title in result.out for title in ("WER: 0.000000", "Best WER:", "Median WER:", "Worst WER:"))
    assert [clip["loss"] for clip in batched] == pytest.approx([clip.loss for clip in single.clips], abs=1e-4)


@needs_shared
def test_test_output_file_equals_deepspeechs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(ORIGINAL)
    result = cli(
        *("evaluate", "--checkpoint_dir", "checkpoint_plain", "--test_files", "en.csv,en_unseen.csv"),
        *("--scorer", "lm/en.scorer", "--lm_alpha", 0.931289039105002, "--lm_beta", 1.1834137581510284),
        *("--test_output_file", tmp_path / "o.json"),
    )
    assert "Test on en_unseen.csv - WER: 0.285714, CER: 0.208333, loss: 28.33" in result.out
    golden = json.loads((ORIGINAL / "golden" / "plain_test_output.json").read_text())
    assert json.loads((tmp_path / "o.json").read_text()) == [pytest.approx(clip, abs=1e-3) for clip in golden]


def test_transcribe_prints_one_line_a_file_even_for_a_bad_one(folder, samples, cli):
    paths = (samples[0].path, folder / "gone.wav", samples[1].path)
    result = cli("transcribe", "--checkpoint_dir", folder / "run", *paths)
    assert result.out.split("\n") == [samples[0].transcript, "", samples[1].transcript, ""]
    assert (result.code, "gone.wav: there is no such file" in result.err) == (2, True)


def test_word_timings_follow_the_audio(folder, samples, cli):
    result = cli("transcribe", samples[0].path, "--checkpoint_dir", folder / "run", "--output_format", "json")
    record = json.loads(result.out)
    times = [time for word in record["words"] for time in (word["start_s"], word["end_s"])]
    assert [word["text"] for word in record["words"]] == samples[0].transcript.split()
    assert times == sorted(times)
    assert record["duration_s"] / 2 < times[-1] <= record["duration_s"]


def test_subtitles_go_to_a_file_each_and_never_overwrite_one_another(folder, samples, cli, tmp_path):
    flags = ("transcribe", "--checkpoint_dir", folder / "run", "--output_format", "srt", samples[0].path)
    assert "--output_dir" in cli(*flags, samples[1].path).err
    assert "both be written" in cli(*flags, shutil.copy(samples[0].path, tmp_path), "--output_dir", tmp_path).err
    assert cli(*flags, samples[1].path, "--output_dir", tmp_path / "subs").code == 0
    assert samples[0].transcript in min((tmp_path / "subs").iterdir()).read_text()


def test_subtitle_formats_keep_text_as_text():
    result = Transcript("", (Word("a", 0.5, 0.6), Word("<b>&", 0.7, 1), Word("late", 3661.25, 3662)), 4000)
    assert transcript.to_vtt(result) == (
        "WEBVTT\n\n00:00:00.500 --> 00:00:01.000\na &lt;b&gt;&amp;\n\n01:01:01.250 --> 01:01:02.000\nlate\n\n"
    )
    assert transcript.to_srt(result).endswith("\n\n2\n01:01:01,250 --> 01:01:02,000\nlate\n\n")
    assert "<b>" not in transcript.to_srt(result)


def test_bytes_are_timed_as_whole_characters_and_chinese_by_the_character():
    labels = BYTES.encode("да 你好")
    words = transcript.timed_words(Hypothesis(tuple(labels), tuple(range(len(labels)))), BYTES, 1.0)
    assert [(word.text, word.end_s) for word in words] == [("да", 4), ("你", 8), ("好", 11)]


@pytest.mark.parametrize(("size", "rate"), [(97, 16000), (5000, 16000), (1234, 44100)])
def test_stream_gives_partial_text_and_ends_as_the_whole_file(model, samples, tmp_path, size, rate):
    soundfile.write(tmp_path / "a.wav", soxr.resample(samples[0].read(16000).samples, 16000, rate), rate)
    audio, _ = soundfile.read(tmp_path / "a.wav", dtype="int16")
    stream, partials = model.stream(rate), []
    for start in range(0, len(audio), size):
        stream.feed(audio[start : start + size])
        partials.append(stream.partial())
    whole = model.transcribe(tmp_path / "a.wav")
    assert stream.finish() == whole
    assert len(set(partials)) > 3
    assert all(whole.text.startswith(partial) for partial in partials)


def test_stream_refuses_audio_that_it_would_misread(model):
    for chunk in (b"raw", np.int32([1, 2]), np.float32([20000.0]), np.zeros((2, 500), np.int16)):
        with pytest.raises(api.UserError):
            model.stream().feed(chunk)
    assert model.stream().finish() == Transcript("", (), 0)


def test_long_file_is_not_held_in_memory(model, tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(16000 * 660, np.int16), 16000)
    tracemalloc.start()
    result = model.transcribe(tmp_path / "long.wav")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.duration_s == 660
    assert peak < (tmp_path / "long.wav").stat().st_size * 0.6


def test_api_checks_options_as_the_command_does():
    with pytest.raises(api.UserError, match="Did you mean epochs"):
        api.train(epoch=3)


def test_recording_of_several_sentences_is_split_at_its_pauses(folder, samples, tmp_path):
    model, pause = api.load_model(folder / "run", split_at_pauses=True), np.zeros(16000)
    clips = [sample.read(16000).samples for sample in samples]
    audio = np.concatenate([part for clip in clips for part in (clip, pause)])
    soundfile.write(tmp_path / "three.wav", audio, 16000, "FLOAT")
    whole, stream = model.transcribe(tmp_path / "three.wav"), model.stream()
    for start in range(0, len(audio), 777):
        stream.feed(audio[start : start + 777])
    assert stream.finish() == whole
    assert whole.words[-1].end_s > (len(clips[0]) + len(clips[1])) / 16000 + 2


def test_pauses_are_cut_and_shorter_gaps_are_kept():
    speech = np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
    audio = np.concatenate([speech, speech[:4800] / 1000, speech, speech / 1000, speech[:5000]])
    splitter = PauseSplitter(16000)
    pieces = splitter.feed(audio) + splitter.finish()
    assert [(piece.start, piece.start + len(piece.samples)) for piece in pieces] == [
        (0, 20800 + 1600),
        (28800 - 1600, 33600),
        (33600, len(audio)),
    ]


def whole_clip_model(**options):
    """Untrained, so that it writes letters wherever there is sound."""
    console.configure(log_level=1)
    config = Config.of(model="jasper", blocks=1, sub_blocks=1, channels=8, kernel_size=3, n_mels=16, stride=3)
    spec = ModelSpec(config.model, config.features, ENGLISH)
    weights = {name: weight.numpy() for name, weight in named_weights(build_model(spec)).items()}
    weights["output/bias"][:] = 0  # the blank would win every frame
    strategy = tf.distribute.OneDeviceStrategy("/CPU:0")
    return Transcriber(spec, weights, GreedyDecoder(ENGLISH), strategy, **options)


def hiss(seconds):
    return np.random.default_rng(0).normal(0, 0.1, 16000 * seconds).astype(np.float32)


def text_of(model, samples):
    stream = model.stream()
    stream.feed(samples)
    return stream.finish().text


def test_a_model_that_cannot_stream_says_so_once_and_gives_text_at_each_pause(capsys):
    model = whole_clip_model(split_at_pauses=True)
    stream, chunk = model.stream(), hiss(1)
    stream.feed(chunk)
    assert stream.partial() == ""
    chunk[:] = 0  # as a sound card's buffer is filled again
    stream.feed(chunk)
    assert stream.partial() == text_of(model, np.concatenate([hiss(1), chunk])) != ""
    assert stream.partial() == stream.finish().text
    assert capsys.readouterr().err.count("text comes only at pauses or at the end") == 1
    assert model.stream().finish() == Transcript("", (), 0) and text_of(model, hiss(1)[:100]) == ""


def test_a_long_recording_is_cut_at_its_pauses_for_a_model_that_cannot_stream(tmp_path, capsys):
    model, audio = whole_clip_model(), hiss(125)
    for second in (10, 40, 95):  # the first would leave too short a part
        audio[second * 16000 : second * 16000 + 6400] = 0
    soundfile.write(tmp_path / "long.wav", audio, 16000, "FLOAT")
    whole, stream = model.transcribe(tmp_path / "long.wav"), model.stream()
    for start in range(0, len(audio), 77777):
        stream.feed(audio[start : start + 77777])
    assert stream.finish() == whole
    parts = np.split(audio, [40 * 16000 + 3200, 95 * 16000 + 3200])
    assert whole.text == " ".join(text_of(model, part) for part in parts)
    assert 124.5 < whole.words[-1].end_s <= whole.duration_s == 125
    said = capsys.readouterr().err
    assert (said.count("long.wav is long"), said.count("The stream is long")) == (1, 1)


def test_a_model_that_cannot_stream_holds_only_a_part_of_a_long_file(tmp_path, monkeypatch):
    monkeypatch.setattr(pauses, "LONGEST_S", 12)
    model = whole_clip_model()
    text_of(model, hiss(1))
    soundfile.write(tmp_path / "long.wav", np.zeros(16000 * 300, np.int16), 16000)
    tracemalloc.start()
    assert model.transcribe(tmp_path / "long.wav").duration_s == 300
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * 300 * 16000 * 4


def test_a_strategy_of_several_devices_is_used_as_one(tmp_path):
    csv = make_csv(tmp_path / "clips.csv", 2)
    result = run_script(
        *("train", "--train_files", csv, "--test_files", csv, "--checkpoint_dir", tmp_path / "run", "--epochs", 0),
        *("--n_hidden", 16, "--feature_normalization", "band", "--cpu_replicas", 2),
        *("--one_shot_infer", read_csv(str(csv))[0].path, "--test_output_file", tmp_path / "o.json"),
        *("--export_dir", tmp_path / "out", "--export_savedmodel", "false", "--n_steps", 4),
    )
    assert result.code == 0, result.err
    first = min(json.loads((tmp_path / "o.json").read_text()), key=lambda clip: clip["wav_filename"])
    assert result.out.splitlines()[-1] == first["res"] != ""
    before_training = result.err.partition("Saving in")[0]
    assert "clients cannot load this model" in before_training and "--n_steps has no effect" in before_training
    assert result.err.count("clients cannot load") == 1


def test_precision_applies_unless_the_model_streams_and_then_that_is_said(folder, samples, cli):
    result = cli("transcribe", "--checkpoint_dir", folder / "run", "--precision", "bfloat16", samples[0].path)
    assert result.out == samples[0].transcript + "\n" and "--precision has no effect" in result.err
    exact, rounded = (text_of(whole_clip_model(precision=each), hiss(20)) for each in ("float32", "bfloat16"))
    assert 0 < scoring.score_clip("hiss", exact, rounded, 0).cer < 0.2


def test_a_reference_transcript_beside_the_audio_is_not_lost(folder, samples, cli, tmp_path):
    clip = Path(shutil.copy(samples[0].path, tmp_path / "a.opus"))
    (tmp_path / "a.txt").write_text("typed")
    for _ in range(2):
        assert cli("transcribe", "--checkpoint_dir", folder / "run", "--output_dir", tmp_path, clip).code == 0
    assert [(tmp_path / name).read_text().strip() for name in ("a.txt.original", "a.txt")] == [
        "typed",
        samples[0].transcript,
    ]


def test_outputs_that_are_not_numbers_give_an_error_and_not_an_empty_line(folder, samples):
    spec, weights = load_for_use(Config.of(checkpoint_dir=folder / "run"))
    weights = {**weights, "layer_6/bias": weights["layer_6/bias"] * np.nan}
    with pytest.raises(api.UserError, match="not numbers"):
        Transcriber(spec, weights, GreedyDecoder(spec.alphabet), tf.distribute.OneDeviceStrategy("/CPU:0")).transcribe(
            samples[0].path
        )


def test_a_zip_gets_no_damaged_scorer_and_build_scorer_replaces_no_bare_kenlm_model(folder, cli, tmp_path):
    scorer, alphabet = tmp_path / "lm.binary", folder / "run" / "alphabet.txt"
    build = ("build_scorer", "--text", folder / "clips.csv", "--alphabet_config_path", alphabet, "--output", scorer)
    assert cli(*build).code == 0
    scorer.write_bytes(scorer.read_bytes().partition(b"EIRT")[0])
    assert "exists and is not a scorer" in cli(*build).err
    flags = ("--export_dir", tmp_path / "out", "--export_zip", "--scorer_path", scorer)
    assert "bare KenLM binary" in cli("export", "--checkpoint_dir", folder / "run", *flags).err
