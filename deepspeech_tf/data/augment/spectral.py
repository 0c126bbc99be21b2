"""Augmentations that stretch, hide or disturb [frames, bands]. Masks work in place, and some on [samples] too."""

import numpy as np

from deepspeech_tf.data.augment.context import BANDS, Context


def _interpolated(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The rows at these fractional positions. Beyond either end, that end's row."""
    positions = np.clip(positions, 0, len(values) - 1)
    below = positions.astype(np.intp)
    share = (positions - below).astype(values.dtype)[:, None]
    return values[below] * (1 - share) + values[np.minimum(below + 1, len(values) - 1)] * share


def _resized(values: np.ndarray, rows: int) -> np.ndarray:
    return _interpolated(values, (np.arange(rows) + 0.5) * len(values) / rows - 0.5)


def tempo(values: np.ndarray, clip: Context, factor: float, max_time: float) -> np.ndarray:
    frames = int(len(values) / factor)
    if max_time > 0:
        frames = min(frames, int(max_time / clip.step_ms))
    return _resized(values, max(frames, clip.fewest_frames))


def pitch(values: np.ndarray, clip: Context, pitch: float) -> np.ndarray:
    bands = values.shape[1]
    centres = clip.options.extractor.band_centres_hz
    if clip.stage == BANDS and centres is not None:
        stretched = _interpolated(values.T, np.interp(centres / pitch, centres, np.arange(bands)))
    else:
        stretched = _resized(values.T, max(1, int(bands * pitch)))[:bands]
    # Zero is silence only to the power spectrogram.
    return np.pad(stretched, ((0, bands - len(stretched)), (0, 0)), "edge" if clip.stage == BANDS else "constant").T


def warp(values: np.ndarray, clip: Context, nt: int, nf: int, wt: float, wf: float) -> np.ndarray:
    from scipy import ndimage  # late, since it slows the start of commands that never need it

    # Each holds [frames or bands, grid lines]: cubic weights that spread the inner lines' shifts.
    in_time, in_frequency = (
        ndimage.zoom(np.eye(lines + 2), (size / (lines + 2), 1), order=3, mode="mirror")[:, 1:-1]
        for size, lines in zip(values.shape, (nt, nf), strict=True)
    )
    places = np.indices(values.shape, float)
    for place, size, lines, strength in zip(places, values.shape, (nt, nf), (wt, wf), strict=True):
        shifts = clip.random.normal(0, strength * size / (2 * (lines + 1)), (nt, nf))
        place -= in_time @ shifts @ in_frequency.T
    return ndimage.map_coordinates(values, places, order=1, mode="nearest")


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
        values = _interpolated(values, np.interp(np.arange(frames), (0, moved, frames - 1), (0, point, frames - 1)))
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
