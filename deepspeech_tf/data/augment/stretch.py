"""Augmentations that stretch [frames, bands] in time or frequency."""

import numpy as np

from deepspeech_tf.data import features
from deepspeech_tf.data.augment.context import BANDS, Context


def interpolated(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The rows at these fractional positions. Beyond either end, that end's row."""
    positions = np.clip(positions, 0, len(values) - 1)
    below = positions.astype(np.intp)
    share = (positions - below).astype(values.dtype)[:, None]
    return values[below] * (1 - share) + values[np.minimum(below + 1, len(values) - 1)] * share


def _resized(values: np.ndarray, rows: int) -> np.ndarray:
    return interpolated(values, (np.arange(rows) + 0.5) * len(values) / rows - 0.5)


def tempo(values: np.ndarray, clip: Context, factor: float, max_time: float) -> np.ndarray:
    frames = int(len(values) / factor)
    if max_time > 0:
        frames = min(frames, int(max_time / clip.step_ms))
    return _resized(values, max(frames, clip.fewest_frames))


def pitch(values: np.ndarray, clip: Context, pitch: float) -> np.ndarray:
    bands = values.shape[1]
    if clip.stage == BANDS and clip.options.feature_type == "logmel":
        centres = features.band_centres_hz(clip.options)
        stretched = interpolated(values.T, np.interp(centres / pitch, centres, np.arange(bands)))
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
