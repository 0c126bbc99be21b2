"""Samples -> features: one class for each kind, in NumPy, and in TensorFlow's ops for exports."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

if TYPE_CHECKING:
    from deepspeech_tf.config.features import FeatureOptions

LOWEST_HZ = 20.0
LEAST_DEVIATION = 1e-3  # so that normalising does not magnify a constant band's rounding errors

EXTRACTORS: dict[str, type["FeatureExtractor"]] = {}


class FeatureExtractor:
    """Features of each window's magnitude spectrum. A subclass with a `name` is a value of --feature_type."""

    name: ClassVar[str]
    summary: ClassVar[str]  # for --help
    unit: ClassVar[str]  # what each number of a frame is
    flags: ClassVar[tuple[str, ...]] = ()  # those that only this kind heeds
    has_bands: ClassVar[bool] = True  # each number stands for a range of frequencies, so it can be masked or shifted
    has_spectrum: ClassVar[bool] = True  # there is a power spectrogram on the way, which augmentation can change
    is_original: ClassVar[bool] = False  # DeepSpeech's clients compute the same

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            EXTRACTORS[cls.name] = cls

    def __init__(self, options: "FeatureOptions") -> None:
        self.options = options
        self.window_samples, self.hop_samples = options.window_samples, options.hop_samples

    @property
    def size(self) -> int:
        """The numbers in one frame."""
        raise NotImplementedError

    def from_magnitudes(self, magnitudes: Any, ops: Any) -> Any:
        """[..., bins] -> [..., size]. `ops` is `numpy` or `keras.ops`, which name their functions alike."""
        raise NotImplementedError

    @property
    def band_centres_hz(self) -> np.ndarray | None:
        """None unless the bands are unevenly spaced."""
        return None

    @property
    def fft_size(self) -> int:
        return 1 << (self.window_samples - 1).bit_length()

    @functools.cached_property
    def window(self) -> np.ndarray:
        return cosine_window(self.window_samples, 0.5)  # Hann

    def describe(self) -> str:
        normalised = ", normalised over each clip" if self.options.feature_normalization != "none" else ""
        return f"{self.size} {self.unit}{normalised}"

    @property
    def step_ms(self) -> float:
        return 1000 * self.hop_samples / self.options.audio_sample_rate

    def count_frames(self, num_samples: int) -> int:
        """Samples past the last whole window are left out."""
        return max(0, 1 + (num_samples - self.window_samples) // self.hop_samples)

    def samples_for(self, num_frames: int) -> int:
        """The fewest samples that give so many frames."""
        return self.window_samples + (num_frames - 1) * self.hop_samples

    def magnitudes(self, samples: np.ndarray) -> np.ndarray:
        """samples [samples] -> [frames, bins], in the precision of `window`."""
        return magnitude_spectrogram(samples, self.window, self.hop_samples, self.fft_size)

    def __call__(
        self, samples: np.ndarray, alter_power: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> np.ndarray:
        """samples [samples] -> float32 [frames, size].

        `alter_power` may change the power spectrogram [frames, bins] on the way, even its number of frames.
        """
        magnitudes = self.magnitudes(samples)
        if alter_power:
            magnitudes = np.sqrt(np.maximum(alter_power(np.square(magnitudes, dtype=np.float32)), 0))
        values = self.from_magnitudes(magnitudes, np).astype(np.float32, copy=False)
        if self.options.feature_normalization == "none" or not len(values):
            return values
        axis = 0 if self.options.feature_normalization == "band" else None
        values -= values.mean(axis, np.float64).astype(np.float32)
        values /= np.maximum(np.sqrt(np.square(values).mean(axis)), LEAST_DEVIATION)
        return values

    def graph(self, samples: Any, lengths: Any) -> tuple[Any, Any]:
        """The same for tensors: samples [batch, samples] -> features [batch, frames, size], and each clip's frames.

        There is always a frame: less than a window is filled up with silence. TensorFlow Lite has every op used.
        """
        from deepspeech_tf.backend import keras, tf

        frames = tf.maximum(0, 1 + (lengths - self.window_samples) // self.hop_samples)
        samples = tf.pad(samples, [[0, 0], [0, tf.maximum(0, self.window_samples - tf.shape(samples)[1])]])
        windows = tf.signal.frame(samples, self.window_samples, self.hop_samples) * self.window.astype(np.float32)
        magnitudes = tf.sqrt(power_graph(windows, self.fft_size))
        values = self.from_magnitudes(magnitudes, keras.ops)
        if self.options.feature_normalization == "none":
            return values, frames

        counted = tf.maximum(frames, 1)
        weights = tf.sequence_mask(counted, tf.shape(values)[1], tf.float32) / tf.cast(counted, tf.float32)[:, None]

        def mean(x: Any) -> Any:
            of_bands = tf.reduce_sum(x * tf.expand_dims(weights, 2), axis=1, keepdims=True)
            by_band = self.options.feature_normalization == "band"
            return of_bands if by_band else tf.reduce_mean(of_bands, axis=2, keepdims=True)

        for _ in range(2):  # the second pass takes out the first's rounding error, which a constant band would magnify
            values -= mean(values)
        return values / tf.maximum(tf.sqrt(mean(tf.square(values))), LEAST_DEVIATION), frames


def magnitude_spectrogram(samples: np.ndarray, window: np.ndarray, hop_samples: int, fft_size: int) -> np.ndarray:
    from scipy import fft  # late, since it slows the start of commands that never need it

    frames = np.zeros((max(0, 1 + (len(samples) - len(window)) // hop_samples), fft_size), window.dtype)
    if len(frames):
        np.multiply(sliding_window_view(samples, len(window))[::hop_samples], window, out=frames[:, : len(window)])
    return np.abs(fft.rfft(frames))


def power_graph(windows: Any, fft_size: int) -> Any:
    """A tensor [..., window samples] -> its power spectrum [..., bins]."""
    from deepspeech_tf.backend import keras, tf

    if fft_size.bit_count() == 1:
        return tf.square(tf.abs(tf.signal.rfft(windows, [fft_size])))
    basis = np.fft.rfft(np.eye(windows.shape[-1], dtype=np.float32), fft_size)  # TensorFlow Lite has no such FFT
    return sum(tf.square(keras.ops.matmul(windows, part)) for part in (basis.real, basis.imag))


def cosine_window(length: int, middle: float, dtype: type = np.float32) -> np.ndarray:
    """Periodic, as for spectral analysis."""
    return (middle - (1 - middle) * np.cos(2 * np.pi * np.arange(length) / length)).astype(dtype)


def _mel(hz: np.ndarray | float) -> np.ndarray:
    return 1127 * np.log1p(np.asarray(hz) / 700)


def mel_distances(bands: int, fft_size: int, rate: int) -> np.ndarray:
    """[bins, bands]: how far each bin is from the centre of each mel band, in steps between bands."""
    edges, spacing = np.linspace(_mel(LOWEST_HZ), _mel(rate / 2), bands + 2, retstep=True)
    return np.abs(_mel(np.fft.rfftfreq(fft_size, 1 / rate))[:, None] - edges[1:-1]) / spacing


class Mfcc(FeatureExtractor):
    """The numbers of TensorFlow's `AudioSpectrogram` and `Mfcc` ops, which compute in float64."""

    name = "mfcc"
    summary = "DeepSpeech's 26 coefficients"
    unit = "MFCCs"
    has_bands = False
    is_original = True

    COEFFICIENTS, MEL_BANDS, FLOOR = 26, 40, 1e-12

    @property
    def size(self) -> int:
        return self.COEFFICIENTS

    @functools.cached_property
    def window(self) -> np.ndarray:
        return cosine_window(self.window_samples, 0.5, np.float64)

    @functools.cached_property
    def _matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """The mel triangles [bins, bands] and the DCT [bands, coefficients]."""
        rate = self.options.audio_sample_rate
        mel = np.maximum(0, 1 - mel_distances(self.MEL_BANDS, self.fft_size, rate))
        mel[: int(1.5 + LOWEST_HZ * self.fft_size / rate)] = 0
        angles = np.outer(np.arange(self.MEL_BANDS) + 0.5, np.arange(self.COEFFICIENTS)) / self.MEL_BANDS
        return mel, np.sqrt(2 / self.MEL_BANDS) * np.cos(np.pi * angles)

    def from_magnitudes(self, magnitudes: Any, ops: Any) -> Any:
        mel, dct = (ops.array(matrix, magnitudes.dtype) for matrix in self._matrices)
        return ops.matmul(ops.log(ops.maximum(ops.matmul(magnitudes, mel), self.FLOOR)), dct)


class LogMel(FeatureExtractor):
    name = "logmel"
    summary = "log mel bands"
    unit = "log-mel bands"
    flags = ("n_mels",)

    FLOOR = 2.0**-24  # added in place of dither: about the rounding noise of 16-bit audio

    @property
    def size(self) -> int:
        return self.options.n_mels

    @property
    def band_centres_hz(self) -> np.ndarray:
        edges = np.linspace(_mel(LOWEST_HZ), _mel(self.options.audio_sample_rate / 2), self.size + 2)
        return 700 * np.expm1(edges[1:-1] / 1127)

    @functools.cached_property
    def triangles(self) -> np.ndarray:
        """[bins, bands]"""
        distances = mel_distances(self.size, self.fft_size, self.options.audio_sample_rate)
        weights = np.maximum(0, 1 - distances)
        empty = np.flatnonzero(weights.sum(axis=0) < 1e-3)  # narrow bands that fall between two bins
        weights[distances[:, empty].argmin(axis=0), empty] = 1
        return weights.astype(np.float32)

    def from_magnitudes(self, magnitudes: Any, ops: Any) -> Any:
        return ops.log(ops.matmul(ops.square(magnitudes), self.triangles) + self.FLOOR)


class Spectrogram(FeatureExtractor):
    name = "spectrogram"
    summary = "log(1 + magnitude) of every bin"
    unit = "spectrogram bins"

    @property
    def size(self) -> int:
        return self.fft_size // 2 + 1

    @property
    def fft_size(self) -> int:
        return self.window_samples

    @functools.cached_property
    def window(self) -> np.ndarray:
        return cosine_window(self.window_samples, 0.54)  # Hamming

    def from_magnitudes(self, magnitudes: Any, ops: Any) -> Any:
        return ops.log1p(magnitudes)
