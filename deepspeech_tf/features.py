"""DeepSpeech's MFCCs in NumPy: the same numbers as TensorFlow's `AudioSpectrogram` and `Mfcc` ops."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from deepspeech_tf.config.schema import FeatureOptions

NUM_COEFFICIENTS = 26
NUM_MEL_CHANNELS = 40
LOWEST_HZ = 20.0
CONTEXT_FRAMES = 9  # on each side of the frame that the network reads
_LOG_FLOOR = 1e-12


def count_frames(num_samples: int, options: FeatureOptions) -> int:
    return max(0, 1 + (num_samples - options.window_samples) // options.hop_samples)


def samples_for(num_frames: int, options: FeatureOptions) -> int:
    """The fewest samples that give so many frames."""
    return options.window_samples + (num_frames - 1) * options.hop_samples


def _mel(hz: np.ndarray | float) -> np.ndarray:
    return 1127 * np.log1p(np.asarray(hz) / 700)


@functools.cache
def _tables(rate: int, window_samples: int) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """FFT size, periodic Hann window, mel matrix [bins, channels], DCT matrix [channels, coefficients]."""
    fft_size = 1 << (window_samples - 1).bit_length()
    window = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(window_samples) / window_samples)
    bin_hz = rate / fft_size
    edges, spacing = np.linspace(_mel(LOWEST_HZ), _mel(rate / 2), NUM_MEL_CHANNELS + 2, retstep=True)
    bin_mels = _mel(np.arange(fft_size // 2 + 1) * bin_hz)
    mel = np.maximum(0, 1 - np.abs(bin_mels[:, None] - edges[1:-1]) / spacing)
    mel[: int(1.5 + LOWEST_HZ / bin_hz)] = 0
    angles = np.outer(np.arange(NUM_MEL_CHANNELS) + 0.5, np.arange(NUM_COEFFICIENTS)) / NUM_MEL_CHANNELS
    return fft_size, window, mel, np.sqrt(2 / NUM_MEL_CHANNELS) * np.cos(np.pi * angles)


def magnitude_spectrogram(samples: np.ndarray, options: FeatureOptions) -> np.ndarray:
    """samples [samples] -> [frames, bins]. Samples past the last whole window are left out."""
    fft_size, window, _, _ = _tables(options.audio_sample_rate, options.window_samples)
    if len(samples) < options.window_samples:
        return np.zeros((0, fft_size // 2 + 1))
    frames = sliding_window_view(samples, options.window_samples)[:: options.hop_samples]
    return np.abs(np.fft.rfft(frames * window, fft_size))


def mfcc(samples: np.ndarray, options: FeatureOptions) -> np.ndarray:
    """samples [samples] -> float32 [frames, coefficients]."""
    _, _, mel, dct = _tables(options.audio_sample_rate, options.window_samples)
    energies = magnitude_spectrogram(samples, options) @ mel
    return (np.log(np.maximum(energies, _LOG_FLOOR)) @ dct).astype(np.float32)
