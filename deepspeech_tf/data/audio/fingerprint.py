"""Find known clips inside other audio, even after cutting, resampling, a change of level or lossy coding.

The method is Haitsma and Kalker's ("A Highly Robust Audio Fingerprinting System", 2002). Each frame gets 32 bits, which
say how the contrast between neighbouring bands changes. A copy keeps most of them. Other audio keeps about half, even
if the same person says the same words.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

RATE = 4000  # of the samples that this module takes
_WINDOW, _HOP = 1024, 64
_BAND_EDGES = np.round(np.geomspace(200, 1800, 34) * _WINDOW / RATE).astype(int)
_LOUD_BELOW_PEAK_DB = 25  # a known clip's fainter frames are left out, since noise decides their bits
_KEY_MASK = (1 << 20) - 1  # a copy is noticed if these bits of any one frame are unchanged
_MOST_HITS_OF_A_KEY = 8
_FEWEST_FRAMES = 12  # loud ones, that a copy must share with the clip
_MOST_CHANGED_BITS = 0.25


def _fingerprint(samples: np.ndarray, range_db: float = np.inf) -> np.ndarray:
    """uint32 [frames], with 0 for a frame that is more than `range_db` below the loudest."""
    if len(samples) < _WINDOW + 2 * _HOP:
        return np.zeros(0, np.uint32)
    frames = sliding_window_view(samples, _WINDOW)[::_HOP] * np.hanning(_WINDOW).astype(np.float32)
    bands = np.add.reduceat(np.abs(np.fft.rfft(frames)) ** 2, _BAND_EDGES, axis=1)[:, :-1]
    contrast = np.diff(np.log(bands + 1e-12), axis=1)
    words = np.packbits(contrast[2:] > contrast[:-2], axis=1, bitorder="little").view("<u4")[:, 0]
    power = bands.sum(axis=1)[1:-1]
    return words * (power > power.max() / 10 ** (range_db / 10))


class KnownClips:
    def __init__(self, clips: Iterable[np.ndarray]) -> None:
        prints = [np.zeros(0, np.uint32), *(_fingerprint(clip, _LOUD_BELOW_PEAK_DB) for clip in clips)]
        self._words, self._ends = np.concatenate(prints), np.cumsum([len(each) for each in prints])
        loud = np.flatnonzero(self._words)
        self._by_key = loud[np.argsort(self._words[loud] & _KEY_MASK, kind="stable")]
        self._keys = self._words[self._by_key] & _KEY_MASK

    def find(self, samples: np.ndarray) -> Iterator[tuple[float, float]]:
        """The start and end, in seconds, of each known clip that is heard. They may lie outside `samples`."""
        words = _fingerprint(samples)
        for clip, start in self._candidates(words):
            known = self._words[self._ends[clip - 1] : self._ends[clip]]
            theirs, ours = known[max(0, -start) : len(words) - start], words[max(0, start) : start + len(known)]
            changed = np.bitwise_count(theirs ^ ours)[(theirs > 0) & (ours > 0)]
            if len(changed) >= _FEWEST_FRAMES and changed.mean() < 32 * _MOST_CHANGED_BITS:
                yield start * _HOP / RATE, ((start + len(known)) * _HOP + _WINDOW) / RATE

    def _candidates(self, words: np.ndarray) -> set[tuple[int, int]]:
        """Each clip that shares a frame's key with `words`, and the frame of `words` at which it would then start."""
        frames = np.flatnonzero(words)
        first, last = (np.searchsorted(self._keys, words[frames] & _KEY_MASK, side) for side in ("left", "right"))
        hits = first[:, None] + np.arange(_MOST_HITS_OF_A_KEY)
        rows, columns = np.nonzero(hits < last[:, None])
        places = self._by_key[hits[rows, columns]]
        clips = np.searchsorted(self._ends, places, "right")
        starts = frames[rows] - (places - self._ends[clips - 1])
        return set(zip(clips.tolist(), starts.tolist(), strict=True))
