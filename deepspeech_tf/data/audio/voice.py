"""Where audio holds speech: sound that rises from its background and falls again, whatever the level of either."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

FRAME_S = 0.02
CONTEXT_S = 2.0  # on each side of a frame, which decides whether it is speech

_BAND_EDGES_HZ = (100, 400, 800, 1400, 2400, 4000, 6500)
_SILENCE = 1e-10  # the least power of a band, so that digital silence and dither are alike
_SMOOTHING_S = 0.1  # a whole number of periods of both 50 and 60 Hz
_STEADY_S = 0.8  # what keeps its level for this long is background
_RISE_DB = 4.5  # above the background, which steady noise seldom reaches by chance
_FRAME_RISE_DB = 10  # the same for one frame, without smoothing
_CONTRAST_DB = 6.5  # between the rises of two bands. Noise that swells and fades lifts them all alike
_HELD_S = 0.08  # a vowel keeps a band raised for this long, without smoothing, and clicks do not
_ECHO_DB, _ECHO_S = 40, 0.3  # what is so much fainter than a sound so near is its echo
_NEAR_S = 0.7  # a sound counts only if a voice is so near
_CLEAR_DB, _HIDDEN_S_PER_DB = 28, 0.012  # where speech rises by less, noise hides the faint ends of its words
_SHORTEST_S = 0.16  # a click is shorter, even once smoothed
_SHORTEST_GAP_S = 0.08  # a shorter one may be a consonant's closure
_LOUD_DB = 28  # below the peak

Span = tuple[int, int]  # a first frame, and the frame after the last


def frames_in(seconds: float) -> int:
    return round(seconds / FRAME_S)


def hop_samples(rate: int) -> int:
    return round(FRAME_S * rate)


def band_power(samples: np.ndarray, rate: int) -> np.ndarray:
    """samples [samples] -> [frames, bands]. A frame's window is two hops long."""
    hop = hop_samples(rate)
    edges = np.unique(np.minimum(np.array(_BAND_EDGES_HZ) * 2 * hop // rate, hop))
    if len(samples) < 2 * hop:
        return np.zeros((0, len(edges) - 1))
    windows = sliding_window_view(samples, 2 * hop)[::hop] * (2 * np.hanning(2 * hop)).astype(np.float32)
    spectra = np.fft.rfft(windows, norm="forward")  # the default would compute in float64, eight times as slowly
    parts = spectra.view(spectra.real.dtype)[:, : 2 * edges[-1]]  # the real and the imaginary one of each bin
    return np.add.reduceat(np.square(parts), 2 * edges[:-1], axis=1).astype(np.float64)


def _sliding(combine: np.ufunc, values: np.ndarray, frames: int) -> np.ndarray:
    """Combines so many frames around each. Importing SciPy's filters would take a tenth of a short command's time."""
    padded = np.pad(values, [(frames // 2, (frames - 1) // 2)] + [(0, 0)] * (values.ndim - 1), "symmetric")
    return functools.reduce(combine, (padded[start : start + len(values)] for start in range(frames)))


def speech_runs(power: np.ndarray) -> list[Span]:
    """`band_power` -> the runs of speech, in order."""
    if not len(power):
        return []

    def highest_within(seconds: float, values: np.ndarray) -> np.ndarray:
        return _sliding(np.maximum, values, 2 * frames_in(seconds) + 1)

    smoothed, steady = frames_in(_SMOOTHING_S), frames_in(_STEADY_S) + 1
    level_db = 10 * np.log10(_sliding(np.add, power + _SILENCE, smoothed) / smoothed)
    # An opening levels every peak that is narrower than its window, and follows steps and slopes exactly.
    background_db = _sliding(np.maximum, _sliding(np.minimum, level_db, steady), steady)
    rises_db = level_db - background_db
    rise_db, loudest_db = rises_db.max(axis=1), level_db.max(axis=1)
    is_voice = ((rises_db > _RISE_DB).sum(axis=1) > 1) & (np.ptp(rises_db, axis=1) > _CONTRAST_DB)
    frame_rises_db = 10 * np.log10(power + _SILENCE) - background_db
    is_voice &= _sliding(np.minimum, frame_rises_db, frames_in(_HELD_S)).max(axis=1) > _RISE_DB
    is_echo = loudest_db < highest_within(_ECHO_S, loudest_db) - _ECHO_DB
    is_speech = (rise_db > _RISE_DB) & ~is_echo & highest_within(_NEAR_S, is_voice)
    is_marked = frame_rises_db.max(axis=1) > _FRAME_RISE_DB
    hidden_s = np.maximum(0, _CLEAR_DB - highest_within(_NEAR_S, rise_db)) * _HIDDEN_S_PER_DB
    smear, runs = smoothed // 2, []
    for start, end in _merged(np.flatnonzero(np.diff(is_speech, prepend=False, append=False)).reshape(-1, 2).tolist()):
        if end - start >= frames_in(_SHORTEST_S):
            # Take back what smoothing has added to each end, and add what noise may hide.
            start += min(smear, int(is_marked[start:end].argmax())) - frames_in(hidden_s[start])
            end -= min(smear, int(is_marked[:end][::-1].argmax())) - frames_in(hidden_s[end - 1])
            runs.append((max(0, start), min(len(power), end)))
    return _merged(runs)


def loud_part(power: np.ndarray, start: int, end: int) -> Span:
    """Without the breaths, taps and faint sounds at its ends, which noise may or may not hide."""
    total = power[start:end].sum(axis=1)
    loud = np.flatnonzero(total >= total.max() * 10 ** (-_LOUD_DB / 10))
    return start + int(loud[0]), start + int(loud[-1]) + 1


def _merged(spans: Iterable[Sequence[int]]) -> list[Span]:
    runs: list[Span] = []
    for start, end in spans:
        if runs and start - runs[-1][1] < frames_in(_SHORTEST_GAP_S):
            start = runs.pop()[0]
        runs.append((start, end))
    return runs
