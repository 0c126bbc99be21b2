"""Where audio holds speech: sound that rises from its background and falls again, whatever the level of either."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

FRAME_S = 0.02
CONTEXT_S = 1.2  # on each side of a frame, which decides whether it is speech

_BAND_EDGES_HZ = (100, 400, 800, 1400, 2400, 4000, 6500)
_SILENCE = 1e-10  # the least power of a band, so that digital silence and dither are alike
_SMOOTHING_S = 0.1  # a whole number of periods of both 50 and 60 Hz
_STEADY_S = 0.8  # what keeps its level for this long is background
_EDGE_DB, _PEAK_DB = 4.5, 8  # above the background, in some band: all through a sound, and at its peak
_ECHO_DB, _ECHO_S = 40, 0.3  # what is so much fainter than a sound so near is its echo
_SHORTEST_S = 0.16  # a click is shorter, even once smoothed
_SHORTEST_GAP_S = 0.08  # a shorter one may be a consonant's closure


def frames_in(seconds: float) -> int:
    return round(seconds / FRAME_S)


def hop_samples(rate: int) -> int:
    return round(FRAME_S * rate)


def band_power(samples: np.ndarray, rate: int) -> np.ndarray:
    """samples [samples] -> [frames, bands]. A frame's window is two hops long."""
    from scipy import fft  # late, since it slows the start of commands that never need it

    hop = hop_samples(rate)
    edges = np.unique(np.minimum(np.array(_BAND_EDGES_HZ) * 2 * hop // rate, hop))
    if len(samples) < 2 * hop:
        return np.zeros((0, len(edges) - 1))
    windows = sliding_window_view(samples, 2 * hop)[::hop] * (np.hanning(2 * hop) / hop).astype(np.float32)
    power = np.square(np.abs(fft.rfft(windows)[:, : edges[-1]]))
    return np.add.reduceat(power, edges[:-1], axis=1).astype(np.float64)


def speech_runs(power: np.ndarray) -> list[tuple[int, int]]:
    """`band_power` -> the first frame of each run of speech, and the frame after its last."""
    from scipy import ndimage

    if not len(power):
        return []
    smoothed = ndimage.uniform_filter1d(power, frames_in(_SMOOTHING_S), axis=0)
    level_db = 10 * np.log10(smoothed + _SILENCE)
    # An opening levels every peak that is narrower than its window, and follows steps and slopes exactly.
    background_db = ndimage.grey_opening(level_db, (frames_in(_STEADY_S) + 1, 1))
    rise_db, loudest_db = (level_db - background_db).max(axis=1), level_db.max(axis=1)
    is_echo = loudest_db < ndimage.maximum_filter1d(loudest_db, 2 * frames_in(_ECHO_S) + 1) - _ECHO_DB
    changes = np.flatnonzero(np.diff((rise_db > _EDGE_DB) & ~is_echo, prepend=False, append=False))
    runs: list[tuple[int, int]] = []
    for start, end in changes.reshape(-1, 2).tolist():
        if runs and start - runs[-1][1] < frames_in(_SHORTEST_GAP_S):
            start = runs.pop()[0]
        runs.append((start, end))
    return [(a, b) for a, b in runs if b - a >= frames_in(_SHORTEST_S) and rise_db[a:b].max() > _PEAK_DB]
