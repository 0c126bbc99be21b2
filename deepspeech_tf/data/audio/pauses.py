"""Cut audio into utterances at its pauses, as it arrives. How it is chunked changes nothing."""

import itertools
from collections import deque
from typing import NamedTuple

import numpy as np

PAUSE_S = 0.8
SHORT_PAUSE_S = 0.4  # with --split_at_pauses
LONGEST_S = 60  # of what a model that cannot stream reads at once

_FRAME_S = 0.02
# Kept before and after speech, for soft consonants. More upsets a model that was trained on tightly cut clips.
_LEAD_FRAMES, _TAIL_FRAMES = 3, 5
_SHORTEST_SOUND_FRAMES = 5  # anything shorter between two pauses is a click, not a word
_SILENCE_DBFS = -90  # the lowest level, so that digital silence and dither are alike
_PEAK_DECAY_DB = 0.02  # for each frame, so that one bang does not silence what follows for long

_BACKGROUND_RANGE_DB = 10  # background is steady, while speech, however faint, rises and falls by more
_BACKGROUND_BELOW_PEAK_DB = 20
_BACKGROUND_DBFS = -40  # before any speech there is no peak to compare with
_FAINT_BELOW_PEAK_DB = 30


class Piece(NamedTuple):
    """Audio of one utterance. A piece that does not start where the last one ended starts a new utterance."""

    start: int
    samples: np.ndarray


class _Frame(NamedTuple):
    start: int
    samples: np.ndarray
    level_db: float


class PauseSplitter:
    """Leaves out pauses: `PAUSE_S` or more of quiet, steady background.

    With `short_pauses`, `SHORT_PAUSE_S` is enough, and faint sound counts even if it is not steady.
    """

    def __init__(self, rate: int, short_pauses: bool = False) -> None:
        self.in_pause = True  # also before the first sound
        self._frame_size = round(_FRAME_S * rate)
        self._short_pauses = short_pauses
        self._pause_frames = round((SHORT_PAUSE_S if short_pauses else PAUSE_S) / _FRAME_S)
        self._rest = np.zeros(0, np.float32)  # less than a frame
        self._position = 0  # of its first sample
        self._peak_db = self._background_limit_db = -np.inf
        self._background_db: deque[float] = deque(maxlen=self._pause_frames)  # the latest run of steady levels
        self._faint_frames = 0  # in a row, up to now
        self._held: list[_Frame] = []  # may yet turn out to be part of a pause
        self._pause_end: deque[_Frame] = deque(maxlen=_LEAD_FRAMES)

    def feed(self, samples: np.ndarray) -> list[Piece]:
        """The audio that is now known to lie outside a pause."""
        samples = np.concatenate([self._rest, samples])
        whole = len(samples) - len(samples) % self._frame_size
        frames, self._rest = samples[:whole].reshape(-1, self._frame_size), samples[whole:]
        levels_db = np.maximum(10 * np.log10(frames.var(axis=1) + 1e-20), _SILENCE_DBFS)
        kept = []
        for frame, level_db in zip(frames, levels_db.tolist(), strict=True):
            self._held.append(_Frame(self._position, frame, level_db))
            self._position += self._frame_size
            kept += self._release(self._count_quiet_frames(level_db))
        return _joined(kept)

    def finish(self) -> list[Piece]:
        if self._pause_end:
            return []
        return _joined([*self._held, _Frame(self._position, self._rest, -np.inf)])

    def _count_quiet_frames(self, level_db: float) -> int:
        """Take in the next frame's level. Returns how many of the latest frames could belong to one pause."""
        self._peak_db = max(level_db, self._peak_db - _PEAK_DECAY_DB)
        self._faint_frames = self._faint_frames + 1 if level_db < self._peak_db - _FAINT_BELOW_PEAK_DB else 0
        if self.in_pause or self._peak_db < _BACKGROUND_DBFS:
            self._background_limit_db = max(self._background_limit_db, _BACKGROUND_DBFS)
        else:
            self._background_limit_db = self._peak_db - _BACKGROUND_BELOW_PEAK_DB
        background = self._background_db
        background.append(level_db)
        if level_db > self._background_limit_db:
            background.clear()
        while background and max(background) - min(background) > _BACKGROUND_RANGE_DB:
            background.popleft()
        return max(len(background), self._faint_frames if self._short_pauses else 0)

    def _release(self, quiet_frames: int) -> list[_Frame]:
        """Remove from the held frames those that no pause can cover any more, and return them."""
        if quiet_frames >= self._pause_frames:
            self.in_pause = True
            self._pause_end += self._held
            self._held = []
            return []
        if self.in_pause:
            if self._count_sound_frames(quiet_frames) < _SHORTEST_SOUND_FRAMES:
                return []
            self._end_pause()
        # The tail is counted from where the sound grew faint, or else from where the quiet began.
        tail = max(0, _TAIL_FRAMES - max(0, self._faint_frames - quiet_frames))
        count = max(0, len(self._held) - max(0, quiet_frames - tail))
        released, self._held = self._held[:count], self._held[count:]
        return released

    def _count_sound_frames(self, quiet_frames: int) -> int:
        """How many held frames stand out from the background, apart from the latest `quiet_frames`."""
        floor_db = min(frame.level_db for frame in [*self._pause_end, *self._held])
        threshold_db = min(floor_db + _BACKGROUND_RANGE_DB, self._background_limit_db)
        return sum(frame.level_db > threshold_db for frame in self._held[: max(0, len(self._held) - quiet_frames)])

    def _end_pause(self) -> None:
        """Put the last of the pause back before the sound, unless the sound starts softly by itself."""
        soft = itertools.takewhile(lambda frame: frame.level_db < self._background_limit_db, self._held)
        self._held = list(self._pause_end)[len(list(soft)) :] + self._held
        self._pause_end.clear()
        self.in_pause = False


def quietest_cut(samples: np.ndarray, rate: int) -> int:
    """Where to end a part of at most `LONGEST_S`: amid the quietest `SHORT_PAUSE_S` of its second half."""
    frame_size, window = round(_FRAME_S * rate), round(SHORT_PAUSE_S / _FRAME_S)
    last = LONGEST_S * rate // frame_size
    first = last // 2
    power = samples[first * frame_size : last * frame_size].reshape(-1, frame_size).var(axis=1)
    quietest = int(np.convolve(power, np.ones(window), "valid").argmin())
    return (first + quietest + window // 2) * frame_size


def _joined(frames: list[_Frame]) -> list[Piece]:
    runs: list[list[_Frame]] = []
    for frame in frames:
        if runs and runs[-1][-1].start + len(runs[-1][-1].samples) == frame.start:
            runs[-1].append(frame)
        else:
            runs.append([frame])
    return [Piece(run[0].start, np.concatenate([frame.samples for frame in run])) for run in runs]
