import numpy as np
import pytest

from corpora import demo_rows
from deepspeech_tf.backend import tf
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.data.audio.reading import read_audio

SPEECH = read_audio(demo_rows(1)[0][0], 16000).samples
TYPES = ("mfcc", "logmel", "spectrogram")


def options_for(feature_type, normalization="none", **more):
    timing = {"feature_win_len": 20, "feature_win_step": 10}
    return FeatureOptions(feature_type=feature_type, feature_normalization=normalization, **timing | more)


@pytest.mark.parametrize("n_mels", [64, 80])
def test_logmel_equals_tensorflows(n_mels):
    power = tf.abs(tf.signal.stft(SPEECH, 320, 160, 512)) ** 2
    expected = np.log(power @ tf.signal.linear_to_mel_weight_matrix(n_mels, 257, 16000, 20, 8000) + 2**-24)
    np.testing.assert_allclose(options_for("logmel", n_mels=n_mels).extractor(SPEECH), expected, atol=5e-3)


def test_spectrogram_equals_tensorflows():
    expected = np.log1p(tf.abs(tf.signal.stft(SPEECH, 320, 160, 320, tf.signal.hamming_window)))
    assert expected.shape[1] == 161
    np.testing.assert_allclose(options_for("spectrogram").extractor(SPEECH), expected, atol=1e-4)


@pytest.mark.parametrize("feature_type", TYPES)
def test_unaltered_power_gives_the_same_features(feature_type):
    options = options_for(feature_type)
    through = options.extractor(SPEECH, lambda power: power)
    np.testing.assert_allclose(through, options.extractor(SPEECH), atol=5e-3)


@pytest.mark.parametrize("feature_type", TYPES)
def test_normalization_is_by_band_or_of_all_together(feature_type):
    raw, band, whole = (options_for(feature_type, way).extractor(SPEECH) for way in ("none", "band", "all"))
    varied = raw.std(axis=0) > 0.01
    assert varied.mean() > 0.5
    np.testing.assert_allclose(band[:, varied], ((raw - raw.mean(axis=0)) / raw.std(axis=0))[:, varied], atol=1e-3)
    np.testing.assert_allclose(whole, (raw - raw.mean()) / raw.std(), atol=1e-3)


@pytest.mark.parametrize("feature_type", TYPES)
@pytest.mark.parametrize("level", [0, 0.3])
def test_constant_audio_normalizes_to_nothing(feature_type, level):
    values = options_for(feature_type, "band").extractor(np.full(8000, level, np.float32))
    assert np.abs(values).max() < 0.02


@pytest.mark.parametrize("feature_type", TYPES)
@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_shape_is_as_foretold_for_any_length(feature_type, rate):
    options = options_for(feature_type, "band", audio_sample_rate=rate)
    for length in (0, options.window_samples - 1, options.window_samples, 5000):
        values = options.extractor(SPEECH[:length])
        assert (values.shape, values.dtype) == ((options.extractor.count_frames(length), options.extractor.size), "f4")
        assert np.isfinite(values).all()


def test_every_band_hears_something_even_between_bins():
    noise = np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
    values = options_for("logmel", n_mels=256, feature_win_len=5).extractor(noise)
    assert values.std(axis=0).min() > 0.1
