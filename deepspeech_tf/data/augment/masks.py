"""Augmentations that hide or disturb values, in place, along [samples] or [frames, bands]."""

import numpy as np

from deepspeech_tf.data.augment.context import BANDS, Context
from deepspeech_tf.data.augment.stretch import interpolated


def _neutral(values: np.ndarray, clip: Context) -> np.ndarray:
    """[bands] that say nothing. Zero is a loud value to log features, unless they are normalised."""
    if clip.options.feature_normalization == "none":
        return values.mean(axis=0)
    return np.zeros(values.shape[1], values.dtype)


def _span(size: int, length: int, where: float) -> slice:
    """`size` of `length` steps, at a place from 0 up to 1."""
    start = int(where * (max(0, length - size) + 1))
    return slice(start, start + size)


def frequency_mask(values: np.ndarray, clip: Context, n: int, size: int) -> np.ndarray:
    fill = _neutral(values, clip) if clip.stage == BANDS else np.zeros(values.shape[1])
    for where in clip.random.random(n):
        span = _span(size, values.shape[1], where)
        values[:, span] = fill[span]
    return values


def time_mask(values: np.ndarray, clip: Context, n: int, size: float) -> np.ndarray:
    fill = _neutral(values, clip) if clip.stage == BANDS else 0
    steps = min(max(1, int(size / clip.step_ms)), len(values) - 1)
    for where in clip.random.random(n):
        values[_span(steps, len(values), where)] = fill
    return values


def dropout(values: np.ndarray, clip: Context, rate: float) -> np.ndarray:
    values *= clip.random.random(values.shape, np.float32) >= rate
    return values


def add(values: np.ndarray, clip: Context, stddev: float) -> np.ndarray:
    values += stddev * clip.random.standard_normal(values.shape, np.float32)
    return values


def multiply(values: np.ndarray, clip: Context, stddev: float) -> np.ndarray:
    values *= 1 + stddev * clip.random.standard_normal(values.shape, np.float32)
    return values


def spec_augment(
    values: np.ndarray,
    clip: Context,
    *,
    freq_masks: int,
    freq_width: int,
    time_masks: int,
    time_width: float,
    time_share: float,
    time_masks_per_second: float,
    warp: float,
) -> np.ndarray:
    """SpecAugment (arXiv:1904.08779): a time warp, then masks whose widths are uniform from 0 to a limit."""
    frames, bands = values.shape
    random, fill = clip.random, _neutral(values, clip)
    if (reach := min(warp / clip.step_ms, (frames - 1) / 4)) >= 1:
        point = random.uniform(reach, frames - 1 - reach)
        moved = point + random.uniform(-reach, reach)
        values = interpolated(values, np.interp(np.arange(frames), (0, moved, frames - 1), (0, point, frames - 1)))
    widest = min(freq_width, bands - 1)
    for width, where in random.random((freq_masks, 2)).tolist():
        span = _span(int(width * (widest + 1)), bands, where)
        values[:, span] = fill[span]
    # Rounding at random keeps the rate true for short clips.
    time_masks += int(time_masks_per_second * frames * clip.step_ms / 1000 + random.random())
    widest = int(min(time_width / clip.step_ms, time_share * frames))
    for width, where in random.random((time_masks, 2)).tolist():
        values[_span(int(width * (widest + 1)), frames, where)] = fill
    return values
