"""--speed_factors: a clip played faster or slower, which changes its pitch too."""

import re
from collections.abc import Iterable

import numpy as np
import soxr

from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.data.augment.ranges import Parameter
from deepspeech_tf.errors import UserError

_FACTOR = Parameter("1", 0.5, 2, fixed=True)
_MOST_FACTORS = 16  # each one is a copy of the corpus in the cache


def parse_factors(texts: Iterable[str]) -> tuple[float, ...]:
    """Slowest first. A factor that is named twice is drawn twice as often. Empty if none changes a clip."""
    words = [word for text in texts for word in re.split(r"[\s,\[\]]+", text) if word]
    try:
        factors = sorted(_FACTOR.parse(word).start for word in words)
    except ValueError as error:
        raise UserError(f"--speed_factors: each {error}. Write them as 0.9,1,1.1") from None
    if len(set(factors)) > _MOST_FACTORS:
        raise UserError(
            f"--speed_factors: {len(set(factors))} are too many, since each is cached. Give up to {_MOST_FACTORS}."
        )
    return () if set(factors) == {1} else tuple(factors)


def frames_at(frames: np.ndarray, factor: float | np.ndarray, options: FeatureOptions) -> np.ndarray:
    """The lengths of clips of so many frames, once played at this speed."""
    window, hop = options.extractor.window_samples, options.extractor.hop_samples
    samples = ((window + (frames.astype(np.int64) - 1) * hop) / factor).astype(np.int64)
    return np.maximum(0, 1 + (samples - window) // hop).astype(np.int32)


def played_at(samples: np.ndarray, factor: float, options: FeatureOptions) -> np.ndarray:
    """Gives exactly the frames that `frames_at` foretells, so that batches can be planned without the audio."""
    if factor == 1:
        return samples
    frames = frames_at(np.array([options.extractor.count_frames(len(samples))]), factor, options)[0]
    rate = options.audio_sample_rate
    return soxr.resample(samples, rate * factor, rate)[: options.extractor.samples_for(int(frames))]


def draw_factors(factors: tuple[float, ...], usable: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Each clip's factor: one of its `usable` slowest, picked by its chance from 0 up to 1. With none usable, 1."""
    return np.where(usable > 0, np.array(factors)[(chances * usable).astype(np.intp)], 1.0)
