"""Samples -> features, in NumPy. The MFCCs are the numbers of TensorFlow's `AudioSpectrogram` and `Mfcc` ops."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from deepspeech_tf.config.features import FeatureOptions

NUM_COEFFICIENTS = 26
NUM_MEL_CHANNELS = 40
LOWEST_HZ = 20.0
CONTEXT_FRAMES = 9  # on each side of the frame that the network reads
MFCC_FLOOR = 1e-12
# Added to each band's power in place of dither. It is about the rounding noise of 16-bit audio.
LOGMEL_FLOOR = 2.0**-24
LEAST_DEVIATION = 1e-3  # so that normalising does not magnify a constant band's rounding errors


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
    size = 1 << (window_samples - 1).bit_length()
    window = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(window_samples) / window_samples)
    bin_hz = rate / size
    edges, spacing = np.linspace(_mel(LOWEST_HZ), _mel(rate / 2), NUM_MEL_CHANNELS + 2, retstep=True)
    bin_mels = _mel(np.arange(size // 2 + 1) * bin_hz)
    mel = np.maximum(0, 1 - np.abs(bin_mels[:, None] - edges[1:-1]) / spacing)
    mel[: int(1.5 + LOWEST_HZ / bin_hz)] = 0
    angles = np.outer(np.arange(NUM_MEL_CHANNELS) + 0.5, np.arange(NUM_COEFFICIENTS)) / NUM_MEL_CHANNELS
    return size, window, mel, np.sqrt(2 / NUM_MEL_CHANNELS) * np.cos(np.pi * angles)


def magnitude_spectrogram(samples: np.ndarray, options: FeatureOptions) -> np.ndarray:
    """samples [samples] -> [frames, bins]. Samples past the last whole window are left out."""
    size, window, _, _ = _tables(options.audio_sample_rate, options.window_samples)
    if len(samples) < options.window_samples:
        return np.zeros((0, size // 2 + 1))
    frames = sliding_window_view(samples, options.window_samples)[:: options.hop_samples]
    return np.abs(np.fft.rfft(frames * window, size))


def mfcc(samples: np.ndarray, options: FeatureOptions) -> np.ndarray:
    """samples [samples] -> float32 [frames, coefficients]."""
    return _cepstra(magnitude_spectrogram(samples, options), options)


def mfcc_matrices(options: FeatureOptions) -> tuple[np.ndarray, np.ndarray]:
    """The mel matrix [bins, channels] and the DCT matrix [channels, coefficients]."""
    return _tables(options.audio_sample_rate, options.window_samples)[2:]


def _cepstra(magnitudes: np.ndarray, options: FeatureOptions) -> np.ndarray:
    mel, dct = mfcc_matrices(options)
    return (np.log(np.maximum(magnitudes @ mel, MFCC_FLOOR)) @ dct).astype(np.float32)


def fft_size(options: FeatureOptions) -> int:
    if options.feature_type == "spectrogram":
        return options.window_samples
    return 1 << (options.window_samples - 1).bit_length()


@functools.cache
def analysis_window(options: FeatureOptions) -> np.ndarray:
    """float32 [window samples], periodic: Hamming for spectrogram features, else Hann."""
    middle = 0.54 if options.feature_type == "spectrogram" else 0.5
    angles = 2 * np.pi * np.arange(options.window_samples) / options.window_samples
    return (middle - (1 - middle) * np.cos(angles)).astype(np.float32)


def _band_mels(options: FeatureOptions) -> tuple[np.ndarray, float]:
    """The centres of the logmel bands, and their spacing."""
    edges = np.linspace(_mel(LOWEST_HZ), _mel(options.audio_sample_rate / 2), options.n_mels + 2)
    return edges[1:-1], edges[1] - edges[0]


def band_centres_hz(options: FeatureOptions) -> np.ndarray:
    return 700 * np.expm1(_band_mels(options)[0] / 1127)


@functools.cache
def mel_matrix(options: FeatureOptions) -> np.ndarray:
    """float32 [bins, bands]: the triangles of logmel features."""
    centres, spacing = _band_mels(options)
    distances = np.abs(_mel(np.fft.rfftfreq(fft_size(options), 1 / options.audio_sample_rate))[:, None] - centres)
    weights = np.maximum(0, 1 - distances / spacing)
    empty = np.flatnonzero(weights.sum(axis=0) < 1e-3)  # narrow bands that fall between two bins
    weights[distances[:, empty].argmin(axis=0), empty] = 1
    return weights.astype(np.float32)


def _magnitudes(samples: np.ndarray, options: FeatureOptions) -> np.ndarray:
    """samples [samples] -> float32 [frames, bins]."""
    from scipy import fft  # late, since it slows the start of commands that never need it

    frames = np.zeros((count_frames(len(samples), options), fft_size(options)), np.float32)
    if len(frames):
        windows = sliding_window_view(samples, options.window_samples)[:: options.hop_samples]
        np.multiply(windows, analysis_window(options), out=frames[:, : options.window_samples])
    return np.abs(fft.rfft(frames))


def _normalized(values: np.ndarray, options: FeatureOptions) -> np.ndarray:
    if options.feature_normalization == "none" or not len(values):
        return values
    axis = 0 if options.feature_normalization == "band" else None
    values -= values.mean(axis, np.float64).astype(np.float32)
    values /= np.maximum(np.sqrt(np.square(values).mean(axis)), LEAST_DEVIATION)
    return values


def extract(
    samples: np.ndarray, options: FeatureOptions, alter_power: Callable[[np.ndarray], np.ndarray] | None = None
) -> np.ndarray:
    """samples [samples] -> float32 [frames, options.feature_size].

    `alter_power` may change the power spectrogram [frames, bins] on the way, even its number of frames.
    """
    if options.feature_type == "mfcc" and not alter_power:
        return _normalized(mfcc(samples, options), options)
    magnitudes = _magnitudes(samples, options)
    if alter_power:
        magnitudes = np.sqrt(np.maximum(alter_power(np.square(magnitudes)), 0))
    if options.feature_type == "mfcc":
        values = _cepstra(magnitudes, options)
    elif options.feature_type == "logmel":
        values = np.log(np.square(magnitudes, out=magnitudes) @ mel_matrix(options) + LOGMEL_FLOOR)
    else:
        values = np.log1p(magnitudes, out=magnitudes)
    return _normalized(values, options)
