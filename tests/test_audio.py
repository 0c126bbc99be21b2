import io
import struct

import numpy as np
import pytest
import soundfile

from corpora import demo_rows
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.data.audio.reading import AudioError, read_audio
from helpers import ORIGINAL, needs_shared


def tone(rate=16000):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


def encoded(samples, rate=16000, kind="WAV", subtype="PCM_16"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_U8", 8000, 1),
        ("WAV", "PCM_24", 44100, 2),
        ("WAV", "PCM_32", 16000, 1),
        ("WAV", "FLOAT", 22050, 1),
        ("FLAC", "PCM_16", 48000, 6),
        ("MP3", "MPEG_LAYER_III", 48000, 2),
        ("OGG", "VORBIS", 32000, 1),
        ("OGG", "OPUS", 48000, 1),
    ],
)
def test_any_format_rate_and_channels_under_a_wrong_extension(tmp_path, kind, subtype, rate, channels):
    path = tmp_path / "clip.raw"
    path.write_bytes(encoded(np.tile(tone(rate)[:, None], channels), rate, kind, subtype))
    clip = read_audio(path, 16000)
    assert (clip.file_rate, clip.file_channels) == (rate, channels)
    assert len(clip.samples) == pytest.approx(16000, abs=100 if subtype == "VORBIS" else 0)
    assert np.abs(clip.samples[1000:15000] - tone()[1000:15000]).mean() < 0.02


@pytest.mark.parametrize("declared", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_wav_with_an_extra_chunk_and_a_streamed_header(tmp_path, declared):
    clean = encoded(tone())
    extra = b"LIST" + struct.pack("<I", 5) + b"INFOx\0"
    (tmp_path / "a.wav").write_bytes(clean[:36] + extra + b"data" + struct.pack("<I", declared) + clean[44:])
    assert np.array_equal(read_audio(tmp_path / "a.wav", 16000).samples, read_audio(clean, 16000, "clean").samples)


@pytest.mark.parametrize(
    ("content", "kind", "cause"),
    [
        (None, "missing", "no such file"),
        (b"", "empty", "empty"),
        (encoded(np.zeros(0)), "empty", "no samples"),
        (b"<!DOCTYPE html><html></html>", "broken", "web page"),
        (encoded(tone())[:16000], "broken", "cut short"),
        (encoded(tone(), kind="FLAC")[:4000], "broken", ""),
        (encoded(np.full(100, np.nan), subtype="FLOAT"), "broken", "not numbers"),
    ],
    ids=range(7),
)
def test_unusable_audio_is_named(tmp_path, content, kind, cause):
    if content is not None:
        (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(AudioError, match=f"a.wav: .*{cause}") as error:
        read_audio(tmp_path / "a.wav", 16000)
    assert error.value.kind == kind


@pytest.mark.parametrize("options", [FeatureOptions(), FeatureOptions(8000, 25, 10), FeatureOptions(48000, 32, 20)])
def test_mfccs_equal_tensorflows_ops(options):
    from deepspeech_tf.backend import tf

    samples = read_audio(demo_rows(1)[0][0], options.audio_sample_rate).samples
    power = tf.raw_ops.AudioSpectrogram(
        input=samples[:, None], window_size=options.window_samples, stride=options.hop_samples, magnitude_squared=True
    )
    rate = options.audio_sample_rate
    expected = tf.raw_ops.Mfcc(
        spectrogram=power, sample_rate=rate, upper_frequency_limit=rate / 2, dct_coefficient_count=26
    )[0]
    assert options.extractor.count_frames(len(samples)) == len(expected)
    np.testing.assert_allclose(options.extractor(samples), expected, atol=1e-4)


def test_spectrogram_equals_tensorflow_ios():
    pytest.importorskip("tensorflow_io")
    from deepspeech_tf.data.silence import tensorflow_io

    samples = read_audio(demo_rows(1)[0][0], 16000).samples
    ours = FeatureOptions().extractor.magnitudes(samples)
    theirs = tensorflow_io().audio.spectrogram(samples, nfft=512, window=512, stride=320)
    np.testing.assert_allclose(ours, theirs[: len(ours)], atol=1e-4)


@needs_shared
@pytest.mark.parametrize("clip", ["en_00", "en_09", "en_unseen_00"])
def test_mfccs_equal_deepspeechs(clip):
    samples = read_audio(ORIGINAL / "wav" / f"{clip}.wav", 16000).samples
    golden = np.load(ORIGINAL / "golden" / "plain.npz")[f"{clip}.mfcc"]
    np.testing.assert_allclose(FeatureOptions().extractor(samples), golden, atol=1e-4, rtol=0)
