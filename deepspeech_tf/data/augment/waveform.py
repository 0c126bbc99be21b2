"""Augmentations of [samples]. Each keeps the clip's length."""

import io

import numpy as np
import soundfile
import soxr

from deepspeech_tf.data.audio.reading import OPUS_RATES
from deepspeech_tf.data.augment.context import Context
from deepspeech_tf.data.augment.sounds import Sounds

FULL_SCALE_DB = 3.0103  # DeepSpeech's level of a peak of 1
# libsndfile spreads its compression levels, 1 to 0, over these bits per second.
LOWEST_BITRATE, HIGHEST_BITRATE = 6000, 256_000
_COMB_DELAYS = (17, 19, 23, 29, 31)  # primes, so that their echoes seldom coincide
_SHORTEST_DELAY_SAMPLES = 16
_INAUDIBLE = 1e-6


def _peak(samples: np.ndarray) -> float:
    return float(np.abs(samples).max())


def _with_peak(samples: np.ndarray, peak: float) -> np.ndarray:
    """Silence stays silent."""
    return samples * (peak / max(_peak(samples), 1e-16))


def _fitted(samples: np.ndarray, length: int) -> np.ndarray:
    return np.pad(samples[:length], (0, max(0, length - len(samples))))


def overlay(samples: np.ndarray, clip: Context, source: Sounds, snr: float, layers: int) -> np.ndarray:
    noise = np.zeros_like(samples)
    for _ in range(layers):
        noise += source.track(len(samples), clip.random)
    peak = _peak(samples)
    return _with_peak(samples + _with_peak(noise, peak * 10 ** (-snr / 20)), peak)


def reverb(samples: np.ndarray, clip: Context, delay: float, decay: float) -> np.ndarray:
    mixed = samples.copy()
    for prime in _COMB_DELAYS:
        comb, gain = samples.copy(), 10 ** (-decay / 20)
        shift = max(_SHORTEST_DELAY_SAMPLES, int(delay * prime / _COMB_DELAYS[0] / clip.step_ms))
        while shift < len(comb) and gain > _INAUDIBLE:  # each round doubles the number of echoes
            comb[shift:] += gain * comb[:-shift]
            shift, gain = 2 * shift, gain * gain
        mixed += comb
    return _with_peak(mixed, _peak(samples))


def resample(samples: np.ndarray, clip: Context, rate: int) -> np.ndarray:
    own_rate = clip.options.audio_sample_rate
    return _fitted(soxr.resample(soxr.resample(samples, own_rate, rate), rate, own_rate), len(samples))


def codec(samples: np.ndarray, clip: Context, bitrate: int) -> np.ndarray:
    own_rate = clip.options.audio_sample_rate
    rate = next((rate for rate in OPUS_RATES if rate >= own_rate), OPUS_RATES[-1])
    level = float(np.interp(bitrate, (LOWEST_BITRATE, HIGHEST_BITRATE), (1, 0)))
    file = io.BytesIO()
    sound = samples if rate == own_rate else soxr.resample(samples, own_rate, rate)
    soundfile.write(file, sound, rate, "OPUS", format="OGG", compression_level=level)
    file.seek(0)
    sound, rate = soundfile.read(file, dtype="float32")
    return _fitted(sound if rate == own_rate else soxr.resample(sound, rate, own_rate), len(samples))


def volume(samples: np.ndarray, clip: Context, dbfs: float) -> np.ndarray:
    return np.clip(_with_peak(samples, 10 ** ((dbfs - FULL_SCALE_DB) / 20)), -1, 1)
