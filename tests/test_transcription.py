"""evaluate, transcribe and the Python API, on a model that has learnt three clips by heart."""

import dataclasses
import io
import json
import shutil
import textwrap
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr
import yaml

from corpora import make_csv
from deepspeech_tf import api, console
from deepspeech_tf.checkpoints.sources import load_for_use
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.alphabet import BYTES, ENGLISH, Alphabet
from deepspeech_tf.data.manifests.csv import read_csv
from deepspeech_tf.decoding.base import Hypothesis
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.export import usage
from deepspeech_tf.inference import logits, scoring, transcript
from deepspeech_tf.inference.transcript import Transcript, Word
from deepspeech_tf.inference.transcription import Transcriber
from deepspeech_tf.inference.with_keras import KerasRunner, one_device
from deepspeech_tf.models.build import build_model, named_weights
from helpers import DATA, ORIGINAL, needs_shared, run_script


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


def test_evaluate_needs_only_the_folder_and_batching_changes_nothing(folder, cli, tmp_path):
    [single] = api.evaluate(folder / "run", folder / "clips.csv")
    flags = ("--test_files", folder / "clips.csv", "--test_batch_size", 3, "--test_output_file", tmp_path / "o.json")
    result = cli("evaluate", "--checkpoint_dir", folder / "run", *flags)
    batched = json.loads((tmp_path / "o.json").read_text())
    assert (single.wer, single.cer) == (0, 0)
    assert all(title in result.out for title in ("WER: 0.000000", "Best WER:", "Median WER:", "Worst WER:"))
    assert [clip["loss"] for clip in batched] == pytest.approx([clip.loss for clip in single.clips], abs=1e-4)


@pytest.mark.slow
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
    ours = {clip["wav_filename"]: clip for clip in json.loads((tmp_path / "o.json").read_text())}
    assert len(ours) == len(golden)
    for clip in golden:
        assert {key: ours[clip["wav_filename"]][key] for key in clip} == pytest.approx(clip, abs=1e-3)


def test_transcribe_prints_one_line_a_file_even_for_a_bad_one(folder, samples, cli):
    paths = (samples[0].path, folder / "gone.wav", samples[1].path)
    result = cli("transcribe", "--checkpoint_dir", folder / "run", *paths)
    assert result.out.split("\n") == [samples[0].transcript, "", samples[1].transcript, ""]
    assert (result.code, "gone.wav: there is no such file" in result.err) == (2, True)


def test_json_has_utterances_and_confidences(folder, samples, cli, tmp_path):
    soundfile.write(tmp_path / "talk.wav", talk(samples, 1), 16000, "FLOAT")
    result = cli("transcribe", tmp_path / "talk.wav", "--checkpoint_dir", folder / "run", "--output_format", "json")
    record = json.loads(result.out)
    assert len(record["utterances"]) == 3 and " ".join(each["text"] for each in record["utterances"]) == record["text"]
    assert [word for each in record["utterances"] for word in each["words"]] == record["words"]
    confidences = {word["confidence"] for word in record["words"]}
    assert len(confidences) > 1 and all(0 <= each <= 1 for each in confidences)
    assert record["confidence_calibrated"] is False and "not calibrated" in result.err


@pytest.mark.parametrize("name", ["talk.eaf", "talk.TextGrid", "talk.csv"])
def test_a_draft_holds_each_utterance_and_is_marked(folder, model, samples, cli, tmp_path, name):
    soundfile.write(tmp_path / "talk.wav", talk(samples, 1), 16000, "FLOAT")
    flags = ("--output_format", name[5:].lower(), "--output_dir", tmp_path / "drafts", tmp_path / "talk.wav")
    assert cli("transcribe", "--checkpoint_dir", folder / "run", *flags).code == 0
    draft, utterances = (tmp_path / "drafts" / name).read_text(), model.transcribe(tmp_path / "talk.wav").utterances
    assert all(each.text in draft for each in utterances) and draft.count("draft-") == len(utterances) == 3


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
    assert samples[0].transcript in min((tmp_path / "subs").glob("*.srt")).read_text()


def subtitles(result, output_format="srt"):
    return transcript.subtitles(transcript.cues(result), output_format)


def test_subtitle_formats_keep_text_as_text():
    result = Transcript("", (Word("a", 0.5, 0.6), Word("<b>&", 0.7, 1), Word("late", 3661.25, 3662)), 4000)
    assert subtitles(result, "vtt") == (
        "WEBVTT\n\n00:00:00.500 --> 00:00:01.000\na &lt;b&gt;&amp;\n\n01:01:01.250 --> 01:01:02.000\nlate\n\n"
    )
    assert subtitles(result).endswith("\n\n2\n01:01:01,250 --> 01:01:02,000\nlate\n\n")
    assert "<b>" not in subtitles(result)


def words_of(text, alphabet, frames=None, frame_s=0.1):
    labels = tuple(alphabet.encode(text))
    hypothesis = Hypothesis(labels, tuple(frames or range(len(labels))))
    return transcript.group_into_words(
        transcript.timed_characters(hypothesis, [1] * len(labels), alphabet, frame_s), alphabet
    )


def subtitle_lines(text, alphabet, frames=None, frame_s=0.02):
    result = Transcript(text, words_of(text, alphabet, frames, frame_s), 60)
    return subtitles(result).split("\n")[2::4]


def letters_of(text):
    return Alphabet(tuple(sorted(set(text))))


def test_bytes_are_timed_as_whole_characters_and_chinese_by_the_character():
    assert [(word.text, word.end_s) for word in words_of("да 你好", BYTES)] == [("да", 0.4), ("你", 0.8), ("好", 1.1)]


def test_a_letter_emitted_far_from_its_word_does_not_stretch_it():
    words = words_of("open doors", ENGLISH, [0, 50, 51, 52, 53, 54, 55, 56, 57, 90])
    assert words == (Word("open", 5.0, 5.3), Word("doors", 5.4, 5.8))


@pytest.mark.parametrize("phrases", [("เปิดไฟ", "ปิดประตู"), ("打开灯", "关门"), ("བཀྲ་ཤིས", "བདེ་ལེགས"), ("yes", "no")])
def test_without_a_space_in_the_alphabet_a_cue_ends_at_a_pause(phrases):
    text, first = "".join(phrases), len(phrases[0])
    frames = [number + (75 if number >= first else 0) for number in range(len(text))]
    assert subtitle_lines(text, letters_of(text), frames) == list(phrases)


@pytest.mark.parametrize(
    ("unit", "units_in_a_line"), [("灯", 21), ("ที่", 42), ("เกี่", 21), ("q\u0323\u0301", 42), ("한", 21)]
)
def test_lines_are_measured_in_columns_and_marks_stay_with_their_letters(unit, units_in_a_line):
    lines = subtitle_lines(unit * 50, letters_of(unit))
    assert lines[0] == unit * units_in_a_line
    assert "".join(lines) == unit * 50 and all(line == unit * (len(line) // len(unit)) for line in lines)


def test_slow_text_without_spaces_is_cut_into_cues_of_six_seconds():
    assert subtitle_lines("ก" * 30, letters_of("ก"), range(0, 90, 3), frame_s=0.1) == ["ก" * 20, "ก" * 10]


def test_subtitles_have_the_spaces_of_the_text_and_no_others():
    text = "我 用iphone 打开"
    assert subtitle_lines(text, BYTES) == subtitle_lines(text, letters_of(text)) == [text]
    joints = [("你好", "再见"), ("你 好", "再见"), ("да", "нет"), ("", "да")]
    assert [transcript.joined(joint, BYTES) for joint in joints] == ["你好再见", "你 好 再见", "да нет", "да"]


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


def peak_bytes_of_transcribing(model, path):
    tracemalloc.start()
    model.transcribe(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.slow
def test_a_long_file_is_not_held_in_memory_and_its_progress_is_shown(model, samples, tmp_path, monkeypatch, capsys):
    console.configure(log_level=1)
    monkeypatch.setattr(logits, "_SORTED_S", 20)
    monkeypatch.setattr(console, "PLAIN_LINE_INTERVAL_S", 0)
    soundfile.write(tmp_path / "long.wav", np.resize(talk(samples, 1), 600 * 16000), 16000)
    model.transcribe(samples[0].path)
    assert peak_bytes_of_transcribing(model, tmp_path / "long.wav") < 0.3 * 600 * 16000 * 4
    assert "long.wav: 300 of 600 s" in capsys.readouterr().err


@pytest.mark.parametrize(("rate", "dtype", "channels"), [(16000, "int16", 1), (48000, "float64", 2)])
def test_an_array_and_an_open_file_give_what_the_path_gives(model, samples, tmp_path, rate, dtype, channels):
    speech = soxr.resample(samples[0].read(16000).samples, 16000, rate)
    soundfile.write(tmp_path / "a.wav", np.stack([speech] * channels, axis=1), rate)
    expected = model.transcribe(tmp_path / "a.wav")
    assert model.transcribe(*soundfile.read(tmp_path / "a.wav", dtype=dtype)) == expected and expected.words
    with open(tmp_path / "a.wav", "rb") as file:
        assert model.transcribe(file) == expected and not file.closed
    assert model.transcribe(io.BytesIO((tmp_path / "a.wav").read_bytes())) == expected


def test_features_and_network_give_the_logits_of_the_transcript(model, samples):
    features = model.features(samples[0].read(16000).samples)
    logits, lengths = model.network((features[None], np.int32([len(features)])), training=False)
    assert logits.shape[:2] == (1, len(features)) == (1, lengths[0])
    labels = sorted(set("".join(sample.transcript for sample in samples)))
    assert GreedyDecoder(Alphabet(tuple(labels))).decode(logits.numpy()[0]) == samples[0].transcript


def test_transcribe_names_what_is_wrong_with_its_argument(model, samples):
    speech = samples[0].read(16000).samples
    with open(samples[0].path, encoding="latin-1") as as_text, open(samples[0].path, "rb") as closed:
        closed.close()
        for arguments, cause in [
            ((as_text,), "open as text"),
            ((closed,), "is closed"),
            (((speech, 16000),), "not tuple"),
            ((speech.tobytes(),), "io.BytesIO"),
            ((np.stack([speech, speech]),), "Transpose"),
            ((speech * 32768,), "from -1 to 1"),
            ((speech, 16), "must be in Hz"),
            ((speech, "16000"), "must be in Hz"),
            ((samples[0].path, 8000), "is for arrays"),
            ((io.BytesIO(b"not audio at all"),), "The audio file"),
        ]:
            with pytest.raises(api.UserError, match=cause):
                model.transcribe(*arguments)


def test_a_cut_file_is_transcribed_with_a_warning(folder, samples, cli, tmp_path):
    speech = samples[0].read(16000).samples
    soundfile.write(tmp_path / "cut.wav", np.concatenate([speech, speech]), 16000, "FLOAT")
    (tmp_path / "cut.wav").write_bytes((tmp_path / "cut.wav").read_bytes()[: -speech.nbytes])
    result = cli("transcribe", "--checkpoint_dir", folder / "run", tmp_path / "cut.wav")
    assert (result.code, result.out) == (0, samples[0].transcript + "\n")
    assert f"Warning: {tmp_path / 'cut.wav'}" in result.err and f"Only the {len(speech) / 16000:.1f} s" in result.err


def test_telephone_audio_is_named_with_the_fix_even_if_resampled(folder, model, samples, cli, tmp_path, capsys):
    narrow = soxr.resample(samples[0].read(16000).samples, 16000, 8000)
    soundfile.write(tmp_path / "phone.wav", narrow, 8000, "ULAW")
    soundfile.write(tmp_path / "raised.wav", soxr.resample(narrow, 8000, 44100), 44100)
    paths = (tmp_path / "phone.wav", tmp_path / "raised.wav", samples[0].path)
    said = cli("transcribe", "--checkpoint_dir", folder / "run", *paths).err
    assert [f"{path} holds no sound above" in said for path in paths] == [True, True, False]
    assert "--augment 'resample" in said and "is assumed" not in said
    model.transcribe(narrow, 8000)
    stream = model.stream(8000)
    for start in range(0, len(narrow), 80):
        stream.feed(narrow[start : start + 80])
    stream.finish()
    said = capsys.readouterr().err
    assert "The array holds no sound above" in said and "The stream holds no sound above" in said


@pytest.mark.parametrize(("trained_hz", "notices"), [(4000.0, 0), (None, 1)])
def test_telephone_audio_suits_a_telephone_model_and_an_unknown_model_is_assumed_wide(capsys, trained_hz, notices):
    whole_clip_model(trained_hz=trained_hz).transcribe(soxr.resample(speech(1), 16000, 8000), 8000)
    assert capsys.readouterr().err.count("full band of its rate is assumed") == notices


def test_api_checks_options_as_the_command_does():
    with pytest.raises(api.UserError, match="Did you mean epochs"):
        api.train(epoch=3)


def quiet(seconds, dbfs=-70):
    return np.random.default_rng(1).normal(0, 10 ** (dbfs / 20), round(16000 * seconds)).astype(np.float32)


@pytest.mark.parametrize("dbfs", [-200, -70, -50])
def test_quiet_before_between_and_after_speech_holds_no_letter_and_no_cue(model, samples, dbfs):
    first, second = (sample.read(16000).samples for sample in samples[:2])
    audio = np.concatenate([quiet(5, dbfs), first, quiet(1, dbfs), second, quiet(2, dbfs)])
    first_end = 5 + len(first) / 16000
    spoken = [(5, first_end), (first_end + 1, len(audio) / 16000 - 2)]
    result, stream = model.transcribe(audio), model.stream()
    within = [[w for w in result.words if start - 0.1 <= w.start_s and w.end_s <= end + 0.1] for start, end in spoken]
    assert all(within) and (*within[0], *within[1]) == result.words
    assert subtitles(result).split("\n")[2::4] == [" ".join(word.text for word in each) for each in within]
    for start in range(0, len(audio), 2777):
        stream.feed(audio[start : start + 2777])
    assert stream.partial() == result.text and stream.finish() == result


def test_more_quiet_changes_no_letter_and_quiet_alone_gives_none(model, samples):
    speech = samples[0].read(16000).samples
    short, long = (model.transcribe(np.concatenate([quiet(each)[::-1], speech, quiet(each)])) for each in (1, 7))
    assert short.text == long.text and len(short.words) >= len(samples[0].transcript.split()) - 1
    assert [word.start_s + 6 for word in short.words] == pytest.approx([word.start_s for word in long.words])
    assert model.transcribe(quiet(3)) == Transcript("", (), 3)


def talk(samples, pause_s):
    return np.concatenate([part for each in samples for part in (each.read(16000).samples, quiet(pause_s))])


@pytest.mark.parametrize("dbfs", [-50, -15])
def test_hiss_gives_no_word_and_that_is_said(folder, cli, tmp_path, dbfs):
    soundfile.write(tmp_path / "hiss.wav", quiet(10, dbfs), 16000)
    result = cli("transcribe", "--checkpoint_dir", folder / "run", tmp_path / "hiss.wav")
    assert (result.code, result.out) == (0, "\n") and "hiss.wav holds no speech" in result.err


@pytest.mark.slow
def test_several_sentences_are_as_good_as_their_clips_with_no_flag(tmp_path):
    options = {"dev_files": (), "test_files": (), "export_dir": "", "feature_cache": tmp_path / "features"}
    api.train(config=DATA / "en" / "demo.yaml", checkpoint_dir=tmp_path / "run", epochs=8, **options)
    model, clips = api.load_model(tmp_path / "run"), read_csv(str(DATA / "en" / "dev.csv"))
    [as_clips] = api.evaluate(tmp_path / "run", DATA / "en" / "dev.csv")
    result = model.transcribe(talk(clips, 0.25))
    assert len(result.utterances) == len(clips) and as_clips.cer < 0.3
    reference = " ".join(clip.transcript for clip in clips)
    assert scoring.score_clip("", reference, result.text, 0).cer < as_clips.cer + 0.015


def test_a_checkpoint_without_the_shape_of_its_clips_gets_it_from_its_runs_files(tmp_path):
    run = shutil.copytree(DATA.parent / "tests" / "released" / "format-2" / "run", tmp_path / "run")
    options = yaml.safe_load((run / "config.yaml").read_text())
    for train_csv, is_known in ((make_csv(tmp_path / "train.csv", 8), True), (tmp_path / "gone.csv", False)):
        (run / "config.yaml").write_text(yaml.safe_dump({**options, "train_files": [str(train_csv)]}))
        assert (api.load_model(run).shape.longest_s < 2) == is_known


def test_logits_come_in_order_and_batching_changes_none(model, samples):
    audio = talk(samples * 4, 1)
    pieces, batched = list(model.pieces(audio)), list(model.logits(audio))
    assert [each.start_s for each in batched] == [piece.start / 16000 for piece in pieces] and len(pieces) == 12
    for piece, each in zip(pieces, batched, strict=True):
        [alone] = model.runner.logits([piece])
        np.testing.assert_allclose(each.logits, alone.logits, atol=1e-3)
        assert len(each.logits) * model.frame_s == pytest.approx(each.end_s - each.start_s, abs=0.04)


@pytest.mark.parametrize("split_at_pauses", [False, True])
def test_no_space_is_put_at_a_pause_if_the_alphabet_has_none(split_at_pauses):
    model = whole_clip_model(letters_of("กขคงจฉชซ"), split_at_pauses=split_at_pauses)
    result = model.transcribe(np.concatenate([speech(1), quiet(1.5), speech(1)]))
    lines = subtitles(result, "vtt").split("\n")[3::3]
    assert "".join(lines) == result.text and " " not in result.text
    assert {word.end_s < 1.2 for word in result.words} == {True, False}
    assert all(word.end_s < 1.2 or word.start_s > 2.4 for word in result.words)


def whole_clip_model(alphabet=ENGLISH, trained_hz=None, precision="float32", **options):
    """Untrained, so that it writes letters wherever there is sound."""
    console.configure(log_level=1)
    config = Config.of(model="jasper", blocks=1, sub_blocks=1, channels=8, kernel_size=3, n_mels=16, stride=3)
    spec = ModelSpec(config.model, config.features, alphabet)
    spec = dataclasses.replace(spec, trained_on=dataclasses.replace(spec.trained_on, bandwidth_hz=trained_hz))
    weights = {name: weight.numpy() for name, weight in named_weights(build_model(spec)).items()}
    weights["output/bias"][:] = 0  # the blank would win every frame
    devices = one_device(DeviceOptions(device="cpu", precision=precision))
    return Transcriber(KerasRunner(spec, weights, devices), GreedyDecoder(alphabet), **options)


def speech(seconds):
    """One sentence, over and over, with no pause."""
    return np.resize(read_csv(str(DATA / "en" / "train.csv"))[0].read(16000).samples[800:-1600], 16000 * seconds)


def text_of(model, samples):
    return model.transcribe(samples).text


def test_a_model_that_cannot_stream_says_so_once_and_gives_text_at_each_pause(capsys):
    model = whole_clip_model(split_at_pauses=True)
    stream, chunk = model.stream(), speech(1)
    stream.feed(chunk)
    assert stream.partial() == ""
    chunk[:] = 0  # as a sound card's buffer is filled again
    stream.feed(chunk)
    assert stream.partial() == text_of(model, np.concatenate([speech(1), chunk])) != ""
    assert stream.partial() == stream.finish().text
    assert capsys.readouterr().err.count("text comes only at pauses or at the end") == 1
    assert model.stream().finish() == Transcript("", (), 0) and text_of(model, speech(1)[:100]) == ""


def test_a_long_stream_ends_as_its_file_does_whether_or_not_it_is_watched(samples, tmp_path):
    model, audio = whole_clip_model(), np.concatenate([talk(samples, 1), speech(35), talk(samples, 3)])
    soundfile.write(tmp_path / "long.wav", audio, 16000, "FLOAT")
    whole, watched, unwatched = model.transcribe(tmp_path / "long.wav"), model.stream(), model.stream()
    for start in range(0, len(audio), 17777):
        watched.feed(audio[start : start + 17777])
        unwatched.feed(audio[start : start + 17777])
        latest = watched.partial()
    assert watched.finish() == unwatched.finish() == whole
    assert latest == whole.text and len(whole.utterances) > 5


@pytest.mark.slow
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
    exact, rounded = (text_of(whole_clip_model(precision=each), speech(20)) for each in ("float32", "bfloat16"))
    assert 0 < scoring.score_clip("", exact, rounded, 0).cer < 0.2


@pytest.mark.parametrize("output_format", ["text", "json", "srt", "vtt"])
def test_a_corrected_file_is_kept_and_the_others_are_still_written(folder, samples, cli, tmp_path, output_format):
    clips = [shutil.copy(sample.path, tmp_path / f"{name}.opus") for sample, name in zip(samples, "ab", strict=False)]
    out = tmp_path if output_format in ("text", "srt") else tmp_path / "out"
    flags = ("transcribe", "--output_format", output_format, "--output_dir", out, "--checkpoint_dir")
    assert cli(*flags, folder / "run", *clips).code == 0
    corrected, untouched = (out / f"{name}.{output_format.replace('text', 'txt')}" for name in "ab")
    corrected.write_text(correction := corrected.read_text().replace("e", "é"))
    shutil.copy(samples[2].path, clips[1])
    result = cli(*flags, folder / "run", *clips)
    assert result.code == 2 and f"{corrected} was changed" in result.err.partition("Transcribing with")[0]
    assert corrected.read_text() == correction and samples[2].transcript in untouched.read_text()


def test_a_typed_transcript_is_refused_before_any_model_is_looked_for(samples, cli, tmp_path):
    clip = shutil.copy(samples[0].path, tmp_path / "a.opus")
    (tmp_path / "a.txt").write_text("typed")
    result = cli("transcribe", "--checkpoint_dir", tmp_path / "no model", "--output_dir", tmp_path, clip)
    assert result.code == 2 and "a.txt exists" in result.err and "no model" not in result.err
    assert {path.name for path in tmp_path.iterdir()} == {"a.opus", "a.txt"}
    assert (tmp_path / "a.txt").read_text() == "typed"


@pytest.mark.slow
def test_the_printed_examples_read_a_stereo_clip_at_48_khz(folder, samples, cli, tmp_path, monkeypatch, capsys):
    train = ("train", "--train_files", folder / "clips.csv", "--checkpoint_dir", tmp_path / "run", "--epochs", 0)
    trained = cli(*train, "--n_hidden", 16, "--feature_type", "logmel", "--n_mels", 16)
    assert trained.code == 0 and "clients cannot load" not in trained.err
    out = tmp_path / 'it\'s a "model"'
    exported = cli("export", "--checkpoint_dir", tmp_path / "run", "--export_dir", out, "--export_quantize", "false")
    assert "clients cannot load" in exported.err
    speech = samples[0].read(16000).samples
    raised = soxr.resample(speech, 16000, 48000)
    soundfile.write(tmp_path / "clip.wav", np.stack([raised * 1.5, raised * 0.5], axis=1), 48000)
    monkeypatch.chdir(tmp_path)
    printed = "\n".join(line for line in exported.err.splitlines() if line.startswith("    "))
    texts = []
    for program in (printed, usage.example(str(out / "output_graph_saved_model"), tflite=False)):
        exec(textwrap.dedent(program), variables := {})
        texts.append(capsys.readouterr().out.split())
        assert np.std(variables["samples"] - speech) < 0.05 * np.std(speech)
    assert "ai_edge_litert" in printed and texts[0] == texts[1] != []


def test_outputs_that_are_not_numbers_give_an_error_and_not_an_empty_line(folder, samples):
    spec, weights = load_for_use(Config.of(checkpoint_dir=folder / "run"))
    weights = {**weights, "layer_6/bias": weights["layer_6/bias"] * np.nan}
    with pytest.raises(api.UserError, match="not numbers"):
        Transcriber(KerasRunner(spec, weights), GreedyDecoder(spec.alphabet)).transcribe(samples[0].path)


def test_a_zip_gets_no_damaged_scorer_and_build_scorer_replaces_no_bare_kenlm_model(folder, cli, tmp_path):
    scorer, alphabet = tmp_path / "lm.binary", folder / "run" / "alphabet.txt"
    build = ("build_scorer", "--text", folder / "clips.csv", "--alphabet_config_path", alphabet, "--output", scorer)
    assert cli(*build).code == 0
    scorer.write_bytes(scorer.read_bytes().partition(b"EIRT")[0])
    assert "so it is kept" in cli(*build).err
    flags = ("--export_dir", tmp_path / "out", "--export_zip", "--scorer_path", scorer)
    assert "bare KenLM binary" in cli("export", "--checkpoint_dir", folder / "run", *flags).err
