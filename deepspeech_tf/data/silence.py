"""--trim_silence, through tensorflow-io's pure-TensorFlow audio ops."""

import functools
import sys
import warnings
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.console import native_noise_hidden
from deepspeech_tf.errors import UserError

_THRESHOLD = 0.02  # of the clip's peak: 34 dB below it
_MARGIN_S = 0.1  # kept on each side, for soft consonants
_FADE_S = 0.01


@functools.cache
def tensorflow_io() -> Any:
    try:
        # It warns that its compiled ops do not load beside this TensorFlow. We use none of them.
        with native_noise_hidden(), warnings.catch_warnings(action="ignore"):
            import tensorflow_io
    except ImportError as error:
        fix = (
            "Its last release has no wheel for Python 3.13 and later: use Python 3.11 or 3.12"
            if sys.version_info >= (3, 13)
            else "Install it with `pip install tensorflow-io==0.37.1`"
        )
        raise UserError(
            f"--trim_silence needs tensorflow-io, which cannot be imported ({error}). {fix}, or leave the flag out."
        ) from None
    return tensorflow_io


class SilenceTrimmer:
    def __init__(self, rate: int) -> None:
        audio = tensorflow_io().audio
        self._margin, self._fade_samples = int(_MARGIN_S * rate), int(_FADE_S * rate)
        signature = [tf.TensorSpec([None], tf.float32)]

        def bounds(samples: tf.Tensor) -> tf.Tensor:
            level = tf.abs(samples)  # tensorflow-io compares signed values
            return audio.trim(level, axis=0, epsilon=_THRESHOLD * tf.reduce_max(level))

        def fade(samples: tf.Tensor) -> tf.Tensor:
            size = tf.minimum(self._fade_samples, tf.size(samples))
            return audio.fade(samples, size, size, mode="linear")

        with tf.device("/CPU:0"):
            self._bounds = tf.function(bounds, autograph=False).get_concrete_function(*signature)
            self._fade = tf.function(fade, autograph=False).get_concrete_function(*signature)

    def __call__(self, samples: np.ndarray, at_least: int) -> np.ndarray:
        """Never leaves fewer than `at_least` samples, so that the transcript still fits."""
        with tf.device("/CPU:0"):
            start, stop = self._bounds(tf.constant(samples)).numpy()
            start, stop = max(0, start - self._margin), min(len(samples), stop + self._margin)
            if stop - start < at_least:
                start = max(0, min((start + stop - at_least) // 2, len(samples) - at_least))
                stop = start + at_least
            return self._fade(tf.constant(samples[start:stop])).numpy()
