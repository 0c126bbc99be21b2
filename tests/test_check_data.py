import csv
import subprocess

import numpy as np
import pytest
import soundfile

from corpora import demo_rows, make_csv
from deepspeech_tf import api
from deepspeech_tf.data.manifests.check import frames_needed
from deepspeech_tf.data.manifests.csv import read_csv, write_csv
from helpers import DATA, script

ALPHABET = ("--alphabet_config_path", DATA / "alphabet.txt")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noise(path, frames):
    soundfile.write(path, np.random.default_rng(0).uniform(-0.1, 0.1, 512 + 320 * (frames - 1)), 16000)
    return path


def test_all_problems_are_reported_together(cli, tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "page.wav").write_text("<html>")
    (audio, _), *good = demo_rows(4)
    bad = [("gone.wav", "a"), ("empty.wav", "a"), ("page.wav", "a"), (noise("short.wav", 5), "hello"), (audio, "")]
    write_csv("train.csv", [*good, *bad, (audio, "café"), (audio, "é 7")])
    write_csv("dev.csv", [(audio, "naïve")])
    result = cli("check_data", "--train_files", "train.csv", "--dev_files", "dev.csv", *ALPHABET)
    assert result.code == 2
    for expected in (
        "Skipped 5 of 10 clips in train.csv: 1 missing, 1 empty, 1 broken, 1 too short, 1 without a transcript",
        "train.csv, line 8: short.wav: its 0.11 s give 5 frames, and its transcript needs 6",
        '"é" (U+00E9): 2 times, first in train.csv, line 10',
        '"ï" (U+00EF): 1 time, first in dev.csv, line 2',
        "Write numbers out",
        "--max_skipped_share 0.5",
    ):
        assert expected in result.err
    with open("skipped_clips.csv") as listed:
        assert [row["line"] for row in csv.DictReader(listed)] == ["5", "6", "7", "8", "9"]


def test_a_few_bad_clips_are_skipped_and_a_mended_one_is_seen(cli, tmp_path):
    write_csv("train.csv", [*demo_rows(19), (noise("short.wav", 5), "hello")])
    result = cli("check_data", "--train_files", "train.csv")
    assert (result.code, "19 clips" in result.out, "Skipped 1 of 20" in result.err) == (0, True, True)
    noise("short.wav", 6)
    assert "20 clips" in cli("check_data", "--train_files", "train.csv").out
    assert "short.wav" not in (tmp_path / "skipped_clips.csv").read_text()


def test_doubled_labels_need_a_frame_between_them():
    assert frames_needed([1, 2, 2, 2, 1]) == 7


def test_capitals_and_punctuation_suggest_the_flag_that_mends_them(cli):
    write_csv("train.csv", [(demo_rows(1)[0][0], "Hello, World!")])
    assert "Pass --normalize_text" in cli("check_data", "--train_files", "train.csv", *ALPHABET).err
    assert cli("check_data", "--train_files", "train.csv", *ALPHABET, "--normalize_text").code == 0


def write_words(*transcripts, name="train.csv"):
    write_csv(
        name, [(audio, words) for (audio, _), words in zip(demo_rows(len(transcripts)), transcripts, strict=True)]
    )


@pytest.mark.parametrize("flags", [(), ("--normalize_text",)])
def test_annotations_never_become_labels_or_words(cli, flags):
    write_words("ab [noise] ba", "a (xxx) b", "[music]", "b")
    result = cli("check_data", "--train_files", "train.csv", *flags)
    assert (result.code, "2 clips" in result.out) == (0, True)
    for notice in ("3 labels: (space) a b", "[noise] 1 time", "Left out 2 of 4 clips", "train.csv, line 3"):
        assert notice in result.err


def test_a_set_of_annotations_alone_is_refused(cli):
    write_words("[noise]")
    result = cli("check_data", "--train_files", "train.csv")
    assert (result.code, "hold no words" in result.err) == (2, True)


def test_marks_inside_words_are_counted_or_kept(cli):
    write_words("A:b !a")
    command = ("check_data", "--train_files", "train.csv", "--normalize_text")
    assert "--keep_characters=':!'" in cli(*command).err
    kept = cli(*command, "--keep_characters", ":", "--keep_characters", "!").err
    assert ("5 labels: (space) ! : a b" in kept, "Warning" in kept) == (True, False)


def test_lookalikes_are_named_with_or_without_an_alphabet(cli):
    write_words("rope rоpe pole")
    command = ("check_data", "--train_files", "train.csv")
    assert '"о" (U+043E), 1 time, and "o" (U+006F), 2 times' in cli(*command).err
    assert "--merge_characters='о=o'" in cli(*command, *ALPHABET).err
    assert cli(*command, *ALPHABET, "--merge_characters", "о=o").code == 0


@pytest.mark.slow
def test_a_model_is_tested_with_the_rules_that_its_alphabet_needs(tmp_path):
    write_words("Kı:z !al")
    rules = {"normalize_text": True, "show_progressbar": False}
    api.train(train_files="train.csv", checkpoint_dir="run", epochs=1, n_hidden=8, keep_characters=":!", **rules)
    write_words("KI:Z [cough] !AL.", name="test.csv")
    (result,) = api.evaluate("run", "test.csv", **rules)
    assert [clip.src for clip in result.clips] == ["kı:z !al"]


def test_alphabet_without_a_space_line_is_named(cli, tmp_path):
    (tmp_path / "a.txt").write_text("\na\nb\n")
    write_csv("train.csv", [(demo_rows(1)[0][0], "a b")])
    assert (
        "line that holds one space" in cli("check_data", "--train_files=train.csv", "--alphabet_config_path=a.txt").err
    )


def test_every_unreadable_file_is_named(cli):
    write_csv("header.csv", [])
    result = cli("check_data", "--train_files", "header.csv", "--dev_files", "nowhere.csv")
    assert (result.code, "lists no clips" in result.err, "nowhere.csv does not exist" in result.err) == (2, True, True)


def test_resampling_is_reported_only_when_it_happens(cli):
    write_csv("train.csv", [(noise("a.wav", 50), "a")])
    assert "resampled" not in cli("check_data", "--train_files", "train.csv").err
    assert "1 at 16000 Hz" in cli("check_data", "--train_files", "train.csv", "--audio_sample_rate", 8000).err


def test_test_clips_that_are_trained_on_are_pointed_out(cli):
    write_csv("train.csv", demo_rows(3))
    write_csv("test.csv", demo_rows(3, start=2))
    assert (
        "Left out 1 of the 3 clips" in cli("check_data", "--train_files", "train.csv", "--test_files", "test.csv").err
    )


def test_auto_split_is_disjoint_repeatable_and_overwrites_nothing(cli, tmp_path):
    source = make_csv(tmp_path / "corpus" / "all.csv", 20)
    assert cli("check_data", "--auto_input_dataset", source).code == 0
    parts = [{s.path for s in read_csv(str(source.with_name(f"{role}.csv")))} for role in ("train", "dev", "test")]
    assert [len(part) for part in parts] == [16, 2, 2]
    assert set.union(*parts) == {sample.path for sample in read_csv(str(source))}
    assert "Using the" in cli("check_data", "--auto_input_dataset", source.parent).err
    before = source.with_name("train.csv").read_bytes()
    make_csv(source, 30)
    assert cli("check_data", "--auto_input_dataset", source).code == 2
    assert source.with_name("train.csv").read_bytes() == before


def test_check_data_does_not_load_tensorflow():
    write_csv("train.csv", demo_rows(2))
    python, *rest = script("check_data", "--train_files", "train.csv")
    done = subprocess.run([python, "-X", "importtime", *rest], capture_output=True, text=True)
    assert (done.returncode, " numpy" in done.stderr, " tensorflow" in done.stderr) == (0, True, False)


@pytest.mark.parametrize(("stride", "fewest"), [(1, 6), (2, 11), (3, 16)])
def test_a_stride_needs_more_frames_and_is_named_as_the_cause(cli, stride, fewest):
    flags = ("--model", "quartznet", "--stride", stride, "--feature_win_len", 32, "--feature_win_step", 20)
    write_csv("train.csv", [(noise("fits.wav", fewest), "hello"), (noise("short.wav", fewest - 1), "hello")])
    result = cli("check_data", "--train_files", "train.csv", "--max_skipped_share", 0.5, *flags)
    assert (result.code, "1 clip of" in result.out, "No effect" in result.err) == (0, True, False)
    assert f"short.wav: its {0.012 + 0.02 * (fewest - 1):.2f} s give {fewest - 1} frames" in result.err
    assert ("A lower --stride" in result.err) == (stride > 1)


@pytest.mark.parametrize("cell", [r"C:\Users\me\clips\a.wav", "/home/me/clips/a.wav", "clips/A.WAV", "clips/a"])
def test_a_missing_clips_namesake_is_pointed_out_and_not_guessed(cli, tmp_path, cell):
    (tmp_path / "corpus" / "clips").mkdir(parents=True)
    noise("corpus/clips/a.wav", 50)
    (tmp_path / "corpus" / "train.csv").write_text(f"wav_filename,transcript\n{cell},a\n")
    result = cli("check_data", "--train_files", "corpus/train.csv")
    assert (result.code, "There is a file corpus/clips/a.wav" in result.err) == (2, True)


def test_a_silent_clip_is_skipped(cli):
    soundfile.write("silent.wav", np.zeros(16000), 16000)
    write_csv("train.csv", [("silent.wav", "a")])
    assert "silent.wav: every sample is zero" in cli("check_data", "--train_files", "train.csv").err


@pytest.mark.parametrize(("words", "notice"), [("don’t", "U+2019"), ("ni\ufffdo", "wrong encoding"), ("don't", "")])
def test_doubtful_labels_of_a_built_alphabet_are_pointed_out(cli, words, notice):
    write_csv("train.csv", [(noise("a.wav", 50), words)])
    warnings = cli("check_data", "--train_files", "train.csv").err.partition("Warning")[2]
    assert (notice in warnings, bool(warnings)) == (True, bool(notice))
