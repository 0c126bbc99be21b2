"""Audio files as recorders, converters and broken downloads leave them."""

import contextlib
import io
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from deepspeech_tf import console, stalls
from deepspeech_tf.data.audio.reading import AudioError, read_audio, stream_audio

RATE = 16000
TONE = 0.5 * np.sin(np.arange(3 * RATE) / 9)
NOISE = np.random.default_rng(0).uniform(-0.9, 0.9, RATE // 2)


def encoded(samples=TONE, kind="WAV", subtype=None, **how):
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, subtype, format=kind, **how)
    return file.getvalue()


def samples_of(content):
    return read_audio(content, RATE, "clip").samples


WAV = encoded()


@pytest.mark.parametrize(
    ("kind", "subtype"),
    [("OGG", "OPUS"), ("OGG", "VORBIS"), ("MP3", None), ("WAVEX", None), ("RF64", None), ("AIFF", None)],
)
def test_a_cut_file_is_never_read_as_a_shorter_clip(kind, subtype):
    content = encoded(np.tile(NOISE, 6), kind, subtype)
    assert len(samples_of(content)) == 3 * RATE
    with pytest.raises(AudioError, match="cut short"):
        samples_of(content[: len(content) * 2 // 3])


def test_a_streamed_flac_has_no_length_and_is_read_whole(tmp_path):
    content = encoded(kind="FLAC")
    (tmp_path / "a.flac").write_bytes(content[:22] + bytes(4) + content[26:])
    np.testing.assert_array_equal(np.concatenate([*stream_audio(tmp_path / "a.flac", RATE)]), samples_of(content))


@pytest.mark.parametrize("start", [NOISE, 0 * NOISE], ids=["loud", "quiet"])
@pytest.mark.parametrize("tags", [(b"", b""), (b"ID3\3\0\0\0\0\1\0" + bytes(128), b"TAG" + bytes(125))], ids=range(2))
def test_a_streamed_mp3_of_variable_rate_is_read_whole(tmp_path, start, tags):
    sound = np.concatenate([start, TONE])
    content = encoded(sound, "MP3", bitrate_mode="VARIABLE", compression_level=0.3)
    (tmp_path / "a.mp3").write_bytes(tags[0] + content[content.index(b"\xff\xf3", 4) :] + tags[1])
    assert 0 <= len(read_audio(tmp_path / "a.mp3", RATE).samples) - len(sound) < 2000


@pytest.mark.parametrize(
    "tail",
    [b"id3 " + struct.pack("<I", 9000) + NOISE.tobytes()[:9000], b"ID3\3" + b"x" * 9000, bytes(9000)],
    ids=range(3),
)
def test_tags_and_padding_after_a_wavs_samples_are_passed_over(tail):
    np.testing.assert_array_equal(samples_of(WAV + tail), samples_of(WAV))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (WAV[:40] + struct.pack("<I", 8000) + WAV[44:], "counts only 8,000 of its 96,000 bytes.*ffmpeg"),
        (encoded(TONE * 32767, subtype="FLOAT"), "scale them to lie from -1 to 1"),
        (encoded(np.stack([TONE, -0.99 * TONE], axis=1)), "channels cancel out"),
    ],
    ids=range(3),
)
def test_audio_that_would_be_misread_is_refused(content, cause):
    with pytest.raises(AudioError, match=cause):
        samples_of(content)


def test_silence_and_a_dead_channel_are_read():
    assert not samples_of(encoded(np.zeros((800, 2)))).any()
    np.testing.assert_allclose(samples_of(encoded(np.stack([TONE, 0 * TONE], axis=1))), TONE / 2, atol=1e-4)


SEEDS = [encoded(TONE[:4000], *form) for form in (["WAV"], ["WAV", "FLOAT"], ["FLAC"], ["MP3"], ["OGG", "OPUS"])]


@given(st.sampled_from(SEEDS), st.integers(0, 120), st.binary(min_size=1, max_size=4))
def test_a_damaged_header_gives_a_message_or_finite_audio(content, position, damage):
    with contextlib.suppress(AudioError):
        assert np.isfinite(samples_of(content[:position] + damage + content[position + len(damage) :])).all()


def test_a_read_that_hangs_is_named_and_can_still_finish(tmp_path, monkeypatch, capsys):
    console.configure(log_level=1)
    monkeypatch.setattr(stalls, "PATIENCE_S", 0.1)
    os.mkfifo(path := tmp_path / "stuck.wav")
    with ThreadPoolExecutor(1) as pool:
        clip, notices, deadline = pool.submit(read_audio, path, RATE), "", time.monotonic() + 20
        while "stuck.wav" not in notices and time.monotonic() < deadline:
            time.sleep(0.05)
            notices += capsys.readouterr().err
        path.write_bytes(WAV)
        assert len(clip.result().samples) == len(TONE)
    assert f"Still reading {path} after" in notices
