"""Finding the speech in a recording, and cutting it into pieces. No model is needed."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeech_tf.data.audio.pauses import LONGEST_S, ClipShape, speech_pieces
from deepspeech_tf.data.manifests.csv import read_csv
from helpers import DATA, SHARED, needs_shared

RATE = 16000
TIME = np.arange(24 * RATE) / RATE
DEFAULT = ClipShape()
CLICK = 3 * np.hanning(12)


@functools.cache
def sentences():
    return [sample.read(RATE).samples for sample in read_csv(str(DATA / "en" / "dev.csv"))[:12]]


def hiss(seconds=24, dbfs=0):
    return np.random.default_rng(0).normal(0, 10 ** (dbfs / 20), round(seconds * RATE))


def hum(hz, roll_off=1):
    return sum(np.cos(2 * np.pi * hz * number * TIME) / number**roll_off for number in range(1, 16))


def talk(pauses_s):
    """Sentences, each after a pause, and where each of them lies."""
    parts = [part for s, clip in zip(pauses_s, sentences(), strict=False) for part in (hiss(s, -80), clip)]
    return np.concatenate(parts), np.cumsum([len(part) for part in parts]).reshape(-1, 2) / RATE


def spans(audio, shape=DEFAULT, chunk=10**9, rate=RATE):
    audio = audio.astype(np.float32)
    pieces = list(speech_pieces(np.split(audio, range(chunk, len(audio), chunk)), rate, shape))
    assert all(np.array_equal(piece.samples, audio[piece.start : piece.end]) for piece in pieces)
    return [(piece.start / rate, piece.end / rate) for piece in pieces]


NOISES = {
    "silence": lambda: 0 * TIME,
    "hiss": hiss,
    "rumble": lambda: np.convolve(hiss(), np.hanning(200) / 9, "same"),
    "hum": lambda: hum(50) + hiss(dbfs=-30),
    "buzz": lambda: hum(59.9, roll_off=0) / 3,
    "steps": lambda: hiss() * 10 ** -(TIME // 1.5 % 3),
    "swell": lambda: hiss() * 10 ** (np.sin(2 * np.pi * TIME) / 3),
    "hum, then hiss": lambda: np.where(TIME % 6 < 3, hum(60), hiss() / 10),
    "switched on and off": lambda: hiss() * (abs(TIME - 10) < 4),
    "clicks": lambda: hiss(dbfs=-40) + 9 * (np.arange(len(TIME)) % 11111 == 0),
    "clicks in pairs": lambda: (
        hiss(dbfs=-40) + np.convolve(np.isin(np.arange(len(TIME)) % 20000, (0, 1500)), CLICK, "same")
    ),
}


@pytest.mark.parametrize("name", NOISES)
def test_noise_of_any_level_is_no_speech(name):
    noise = NOISES[name]()
    for dbfs in (-20, -50, -85):
        assert spans(np.round(noise * 10 ** (dbfs / 20) * 32768) / 32768) == []


@pytest.mark.parametrize(("name", "snr_db"), [("silence", 0), ("hiss", 5), ("hum", -5), ("steps", 10), ("rumble", 0)])
@pytest.mark.parametrize("gain", [1, 0.01])
def test_speech_is_kept_however_quiet_and_in_noise(name, snr_db, gain):
    audio, spoken = talk([2.5] * 5)
    noise = NOISES[name]()[: len(audio)] * np.std(sentences()[0]) * 10 ** (-snr_db / 20)
    found = np.array(spans(gain * (audio + noise)))
    assert found.shape == spoken.shape and np.abs(found - spoken).max() < 0.9
    assert (found[:, 0] < spoken[:, 0] + 0.1).all() and (found[:, 1] > spoken[:, 1] - 0.2).all()


def test_a_faint_speaker_is_kept_beside_a_loud_one():
    audio = np.concatenate([sentences()[0], sentences()[1] / 50, sentences()[2]])
    assert spans(audio) == [(0, len(audio) / RATE)]


def test_only_pauses_that_training_clips_lack_are_cut_and_pieces_get_their_margins():
    audio, spoken = talk([3, 0.3, 1.5, 0.3])
    assert len(spans(audio, ClipShape(pause_s=0.2))) == 4 and len(spans(audio, ClipShape(pause_s=1.9))) == 1
    tight, wide = (np.array(spans(audio, ClipShape(lead_s=each, tail_s=each))) for each in (0.06, 0.56))
    assert tight == pytest.approx(spoken.reshape(2, 4)[:, [0, 3]], abs=0.12)
    assert (wide - tight).ravel()[:3] == pytest.approx([-0.5, 0.5, -0.5], abs=0.05)


def test_speech_that_outlasts_a_training_clip_is_cut_at_its_widest_gap():
    audio, spoken = talk([0, 0.2, 0.5, 0.2, 0.2])
    first, second = spans(audio, ClipShape(longest_s=6))
    assert (first[1], second[0]) == pytest.approx((spoken[1, 1], spoken[2, 0]), abs=0.12)


def test_speech_without_a_pause_is_cut_where_it_is_quietest_and_none_is_lost():
    audio = np.resize(np.concatenate([clip[1200:-2400] for clip in sentences()]), 70 * RATE)
    audio[22 * RATE : round(22.16 * RATE)] = 0
    found = spans(audio, ClipShape(longest_s=LONGEST_S))
    assert found[0][0] == 0 and found[-1][1] == 70 and found[0][1] == pytest.approx(22.1, abs=0.1)
    assert all(before[1] == after[0] for before, after in itertools.pairwise(found))
    assert max(end - start for start, end in found) <= LONGEST_S


def test_the_shape_of_clips_is_measured_and_such_clips_stay_whole():
    first, *others = sentences()
    parts = [(hiss(0.5, -70), first, hiss(0.6, -70), clip, hiss(1, -70)) for clip in others]
    clips = [np.concatenate(each).astype(np.float32) for each in parts]
    shape = ClipShape.measure(clips, RATE)
    assert shape == pytest.approx((max(map(len, clips)) / RATE, 0.75, 1.1, 0.55, 1.1), abs=0.12)
    assert sum(spans(clip, shape) == [(0, len(clip) / RATE)] for clip in clips) >= len(clips) - 1
    assert ClipShape.measure([np.zeros(RATE, np.float32)], RATE) == ClipShape.of(np.zeros(0)) == DEFAULT


@settings(max_examples=15)
@given(st.lists(st.floats(0, 9), min_size=1, max_size=8), st.integers(2000, 200_000), st.floats(0, 1.9))
def test_chunks_change_nothing_and_pieces_hold_every_sentence_once(pauses_s, chunk, margin_s):
    (audio, spoken), shape = talk(pauses_s), ClipShape(4, 0.5, margin_s, margin_s, margin_s)
    found = spans(audio, shape, chunk)
    assert found == spans(audio, shape) and np.ravel(found).tolist() == sorted(np.ravel(found))
    assert all(any(start < a + 0.1 and b - 0.2 < end for start, end in found) for a, b in spoken)


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
def test_any_rate_and_any_short_length(rate):
    audio, spoken = talk([2, 2])
    resampled = np.interp(np.arange(len(audio) * rate // RATE) * RATE / rate, np.arange(len(audio)), audio)
    assert np.array(spans(resampled, rate=rate)) == pytest.approx(spoken, abs=0.15)
    assert all(spans(np.ones(length), rate=rate) == [] for length in (0, 1, rate // 25, rate // 10))


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("corpus", ["an4", "mdw_mboshi"])
def test_real_clips_reach_the_network_as_evaluate_gives_them(corpus):
    train, dev = (read_csv(str(SHARED / "corpora" / corpus / name)) for name in ("train.csv", "dev.csv"))
    shape = ClipShape.measure((each.read(RATE).samples for each in train[:: len(train) // 60]), RATE)
    clips = [each.read(RATE).samples for each in dev[:90]]
    assert np.mean([spans(clip, shape) == [(0, len(clip) / RATE)] for clip in clips]) > 0.88
