"""Audio files as recorders, converters and broken downloads leave them."""

import contextlib
import io
import os
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st

from corpora import demo_rows
from deepspeech_tf import console, stalls
from deepspeech_tf.data.audio.bandwidth import bandwidth_hz, narrow_band_notice
from deepspeech_tf.data.audio.decoding import blocks_of
from deepspeech_tf.data.audio.reading import AudioError, EndsEarly, from_array, read_audio, stream_audio
from deepspeech_tf.data.manifests.csv import write_csv
from recordings import KINDS, RATE, by_ffmpeg, recording, samples_of, warble
from recordings import by_libsndfile as encoded

TONE = 0.5 * np.sin(np.arange(3 * RATE) / 9)
NOISE = np.random.default_rng(0).uniform(-0.9, 0.9, RATE // 2)
WAV = encoded(TONE)
WITHOUT_A_LENGTH = {"mp3 bare", "aac", "webm from a browser", "ts video", "wma"}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_file_is_read_whole(kind):
    samples, expected = samples_of(recording(kind)), warble(7)
    assert -0.03 < len(samples) / RATE - 7 < 0.12  # some formats cannot say where their codec's delay ends
    piece = expected[5 * RATE : 5 * RATE + 2000]
    found = np.correlate(samples[round(4.9 * RATE) : round(5.3 * RATE)], piece).max()
    assert found / (piece @ piece) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("kind", ["wav", "flac"])
@given(position=st.integers(21, 60) | st.integers(0, 20_000), damage=st.binary(max_size=3))
def test_a_clip_and_a_stream_agree_even_on_a_damaged_file(kind, position, damage):
    """A clip may be read by libsndfile, and a stream is always read by FFmpeg. A FLAC's rate is spared."""
    content = encoded(warble(1), kind)
    content = content[:position] + damage + content[position + len(damage) :]
    try:
        streamed = np.concatenate(list(stream_audio(content, RATE)))
    except AudioError:
        with pytest.raises(AudioError):
            samples_of(content)
    else:
        assert np.array_equal(samples_of(content), streamed)


def test_amr_is_read():
    frame = b"\x3c" + bytes(range(31))  # 20 ms at 12.2 kbit/s
    clip = read_audio(b"#!AMR\n" + 50 * frame, RATE)
    assert (len(clip.samples), clip.file_rate) == (RATE, 8000)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"rf64", "aiff", "sphere", "wma"}))
def test_files_joined_with_cat_are_read_to_the_end(kind):
    content = recording(kind)
    assert len(samples_of(3 * content)) == pytest.approx(3 * len(samples_of(content)), abs=0.4 * RATE)


@pytest.mark.parametrize("form", [("mp3", "libmp3lame"), ("adts", "aac"), ("ogg", "libopus"), ("flac", "flac")])
def test_rate_and_channels_may_change_midway(form):
    samples = samples_of(by_ffmpeg(warble(1), *form) + by_ffmpeg(warble(2, 48000), *form, 48000, "stereo"))
    assert len(samples) / RATE == pytest.approx(3, abs=0.2)
    piece = warble(2)[RATE : RATE + 2000]
    assert np.correlate(samples[-round(1.3 * RATE) :], piece).max() > 0.9 * (piece @ piece)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - WITHOUT_A_LENGTH))
def test_a_cut_file_is_never_read_as_a_shorter_clip(kind):
    with pytest.raises(AudioError, match="cut short"):
        samples_of(recording(kind)[: len(recording(kind)) * 9 // 10])


@pytest.mark.parametrize("kind", ["wav", "flac", "opus speech", "mp3 cbr", "m4a fragmented", "webm"])
def test_a_stream_gives_all_that_a_cut_file_holds_and_then_says_so(kind):
    content, blocks = recording(kind), []
    with pytest.raises(EndsEarly, match=r"talk: it is cut short"):
        blocks.extend(stream_audio(io.BytesIO(content[: len(content) * 5 // 6]), RATE, "talk"))
    heard = np.concatenate(blocks)
    assert 4.5 < len(heard) / RATE < 6.2
    np.testing.assert_allclose(heard[:-1000], samples_of(content)[: len(heard) - 1000], atol=1e-4)


@pytest.mark.parametrize("kind", ["flac", "opus speech", "vorbis"])
def test_a_hole_in_the_middle_is_noticed(kind):
    content = bytearray(recording(kind))
    content[len(content) // 2 : len(content) // 2 + 100] = bytes(100)
    with pytest.raises(EndsEarly):
        samples_of(bytes(content))


def test_a_header_that_promises_some_ms_more_is_used_and_counted(cli, tmp_path):
    for name, lost_ms in ("a", 0), ("b", 23), ("c", 45), ("d", 300):
        (tmp_path / f"{name}.wav").write_bytes(WAV[: len(WAV) - 32 * lost_ms])
    write_csv(tmp_path / "set.csv", [(tmp_path / f"{name}.wav", name) for name in "abcd"])
    flags = ("--max_skipped_share", 0.3, "--skipped_clips_file", tmp_path / "skipped.csv")
    for _ in ("decoded", "from the cache"):
        result = cli("check_data", "--train_files", tmp_path / "set.csv", *flags)
        assert (result.code, "3 clips of" in result.out) == (0, True)
        assert "Used as they are: 2 clips" in result.err
        assert "up to 45 ms more" in result.err
        assert "d.wav: it is cut short, with 2.7 of the 3.0 s" in result.err


def test_a_wav_from_a_recorder_that_crashed_is_read_past_its_stale_header():
    np.testing.assert_array_equal(samples_of(WAV[:40] + struct.pack("<I", 8000) + WAV[44:]), samples_of(WAV))


def test_an_mp3_behind_zeros_is_read():
    assert len(samples_of(bytes(3000) + recording("mp3 bare"))) == len(samples_of(recording("mp3 bare")))


def test_a_streamed_flac_has_no_length_and_is_read_whole():
    content = encoded(TONE, "FLAC")
    np.testing.assert_array_equal(samples_of(content[:22] + bytes(4) + content[26:]), samples_of(content))


def test_a_video_without_sound_is_named():
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", rate=5, width=16, height=16)
        container.mux(stream.encode(av.VideoFrame(16, 16)) + stream.encode(None))
    with pytest.raises(AudioError, match="no sound track"):
        samples_of(file.getvalue())


@pytest.mark.parametrize(
    "text", ["ffconcat version 1.0\nfile {}\n", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"]
)
def test_a_playlist_leads_to_no_other_file_or_host(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(recording("mp3 bare"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for target in ("other.mp3", f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"):
            (tmp_path / "list.m3u8").write_text(text.format(target))
            with pytest.raises(AudioError, match="not audio"):
                read_audio("list.m3u8", RATE)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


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


def test_floats_on_a_16_bit_scale_are_refused():
    with pytest.raises(AudioError, match="scale them to lie from -1 to 1"):
        samples_of(encoded(TONE * 32767, subtype="FLOAT"))


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.75), (0.3, -1), (1, 1, -1, -1), (1,) * 16])
def test_channels_never_cancel(gains):
    channels = TONE[:, None] * gains + np.random.default_rng(0).normal(0, 1e-3, (len(TONE), len(gains)))
    for mono in (samples_of(encoded(channels)), from_array(channels)):
        np.testing.assert_allclose(mono, TONE * np.abs(gains).mean(), atol=5e-3)


def test_two_voices_on_two_channels_are_both_kept():
    np.testing.assert_allclose(from_array(np.stack([TONE, warble(3)], axis=1)), (TONE + warble(3)) / 2, atol=1e-4)


def test_lossless_copies_have_one_content_id_at_any_rate():
    sound = np.round(TONE * 32767).astype(np.int16)
    copies = [
        encoded(sound),
        encoded(sound, "FLAC"),
        encoded(sound, "AIFF", "PCM_24"),
        encoded(np.stack([sound] * 2, 1)),
    ]
    ids = {read_audio(copy, rate).content_id for copy in copies for rate in (8000, 16000)}
    assert len(ids) == 1
    assert read_audio(encoded(sound[1:]), RATE).content_id not in ids


@pytest.mark.parametrize("rate", [8000, 16000, 48000])
@pytest.mark.parametrize("form", [("WAV", "PCM_16"), ("MP3", None)])
def test_telephone_audio_is_told_by_its_content_whatever_its_rate(rate, form):
    phone = samples_of(encoded(read_audio(demo_rows(1)[0][0], 8000).samples, "WAV", "ULAW", 8000), 8000)
    hz = bandwidth_hz(samples_of(encoded(soxr.resample(phone, 8000, rate), *form, rate)), RATE)
    assert 3300 < hz < 4200
    assert "above about 4 kHz" in narrow_band_notice("call.wav", hz, 8000)
    assert "resample[p=0.5,rate=8000]" in narrow_band_notice("call.wav", hz, 8000)
    assert narrow_band_notice("call.wav", hz, 3700) == narrow_band_notice("call.wav", hz, None) == ""


def test_ordinary_compressed_speech_raises_no_alarm():
    clips = [read_audio(path, RATE).samples for path, _ in demo_rows(20)]
    clips += [samples_of(encoded(clip, "MP3")) for clip in clips[:5]] + [np.zeros(5000, np.float32), clips[0][:100]]
    assert narrow_band_notice("set.csv", np.array([bandwidth_hz(clip, RATE) for clip in clips]), 8000) == ""


def test_silence_and_a_dead_channel_are_read():
    assert not samples_of(encoded(np.zeros((800, 2)))).any()
    np.testing.assert_allclose(samples_of(encoded(np.stack([TONE, 0 * TONE], axis=1))), TONE / 2, atol=1e-4)


SEEDS = [encoded(TONE[:4000], *form) for form in (["WAV"], ["WAV", "FLOAT"], ["FLAC"], ["MP3"], ["OGG", "OPUS"])]
SEEDS += [by_ffmpeg(warble(0.3), *form) for form in [("ipod", "aac"), ("webm", "libopus")]]


@given(st.sampled_from(SEEDS), st.integers(0, 400), st.binary(min_size=1, max_size=4))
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


def test_a_burst_from_the_opus_decoder_is_muted_and_the_rest_is_kept():
    sound = warble(1, 48000)
    spoilt = sound.copy()
    spoilt[24000:26400] *= 20000
    frame = av.AudioFrame.from_ndarray(spoilt[None], "fltp", "mono")
    frame.sample_rate = 48000
    [block] = blocks_of([frame], opus_rate=16000)
    assert not block.samples[8000:8800].any() and (abs(block.samples - sound[::3]) > 1e-3).sum() < 1000
