import csv
import dataclasses
import random
import runpy
import shutil

import numpy as np
import pytest

from deepspeech_tf.data.alphabet import ENGLISH, read_alphabet
from deepspeech_tf.data.audio.reading import read_audio
from helpers import DATA

MAKER = runpy.run_path(str(DATA / "make_demo_data.py"))
SETS = ("train", "dev", "test")
each_language = pytest.mark.parametrize("language", MAKER["LANGUAGES"], ids=lambda language: language.name)


def rows(folder, name):
    with (folder / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def sentences(language, name):
    return [row["transcript"] for row in rows(DATA / language.name, name)]


def test_demo_data_is_under_five_megabytes():
    assert sum(path.stat().st_size for path in DATA.rglob("*") if path.is_file()) < 5_000_000


def test_english_alphabet_is_in_deepspeechs_order():
    assert read_alphabet(DATA / "alphabet.txt") == ENGLISH


@pytest.mark.parametrize(("name", "alphabet"), [("en", "alphabet.txt"), ("ru", "ru/alphabet.txt")])
def test_every_clip_passes_the_corpus_check(cli, name, alphabet):
    sets = [word for role in SETS for word in (f"--{role}_files", DATA / name / f"{role}.csv")]
    result = cli("check_data", *sets, "--alphabet_config_path", DATA / alphabet, "--max_skipped_share", 0)
    assert result.code == 0, result.err


@each_language
def test_held_out_sentences_are_unheard_but_their_words_are_not(language):
    train, dev, test = (sentences(language, name) for name in SETS)
    assert len(set(dev + test)) == len(dev + test)
    assert not set(train) & set(dev + test)
    assert set(" ".join(dev + test).split()) <= set(" ".join(train).split())


@each_language
def test_committed_sentences_are_those_that_the_script_picks(language):
    picked = MAKER["choose_sentences"](language, random.Random(f"{MAKER['SEED']} {language.name}"))
    assert picked == {name: sentences(language, name) for name in SETS}


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
@each_language
def test_script_makes_the_same_speech_twice(language, tmp_path):
    small = dataclasses.replace(language, clip_counts=dict.fromkeys(SETS, len(language.patterns)))
    speech = []
    for output in (tmp_path / "first", tmp_path / "second"):
        MAKER["write_language"](small, output)
        folder = output / language.name
        clips = [read_audio(folder / row["wav_filename"], 16000).samples for row in rows(folder, "test")]
        speech.append(np.concatenate(clips))
    assert np.abs(speech[0]).max() > 0.1
    np.testing.assert_array_equal(*speech)
