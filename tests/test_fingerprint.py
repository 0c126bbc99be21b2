"""Finding known clips inside other audio."""

import numpy as np
import pytest
import soundfile

from corpora import demo_rows
from deepspeech_tf.data.audio import fingerprint, reading


def read(rows, rate=fingerprint.RATE):
    return [reading.read_audio(path, rate).samples for path, _ in rows]


@pytest.fixture(scope="module")
def known():
    return fingerprint.KnownClips(read(demo_rows(10)))


def test_a_clip_is_found_in_a_faint_noisy_and_lossy_recording(known, tmp_path):
    before, clip, after = read([*demo_rows(1, start=20), *demo_rows(1, start=4), *demo_rows(1, start=21)], 44100)
    joined = np.concatenate([before, 0.2 * clip, after])
    noise = np.random.default_rng(0).normal(0, 0.02 * clip.std(), len(joined))
    soundfile.write(tmp_path / "talk.mp3", joined + noise, 44100)
    places = list(known.find(reading.read_audio(tmp_path / "talk.mp3", fingerprint.RATE).samples))
    expected = (len(before) / 44100, (len(before) + len(clip)) / 44100)
    assert places and all(place == pytest.approx(expected, abs=0.1) for place in places)


def test_the_end_of_a_clip_tells_where_all_of_it_lies(known):
    [clip] = read(demo_rows(1, start=7))
    start_s, _ = next(known.find(clip[len(clip) // 3 :]))
    assert start_s == pytest.approx(-len(clip) / 3 / fingerprint.RATE, abs=0.05)


def test_other_speech_silence_and_scraps_match_nothing(known):
    others = [*read(demo_rows(30, start=10)), np.zeros(8000, np.float32), np.ones(5, np.float32)]
    assert [place for samples in others for place in known.find(samples)] == []
    assert list(fingerprint.KnownClips([others[-1]]).find(others[0])) == []
