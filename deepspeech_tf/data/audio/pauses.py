"""Cut audio into utterances at its pauses, as it arrives. How it is chunked changes nothing."""

from typing import NamedTuple

import numpy as np

_BLOCK_S = 0.02
_PAUSE_BLOCKS = 20  # 0.4 s
_MARGIN_BLOCKS = 5  # of a pause, kept on each side
_QUIET_DB = 30  # below the recent peak
_PEAK_DECAY_DB = 0.02  # for each block, so that one bang does not silence what follows for long
LONGEST_S = 60  # of what a model that cannot stream reads at once


class Piece(NamedTuple):
    """Audio of one utterance. A piece that does not start where the last one ended starts a new utterance."""

    start: int
    samples: np.ndarray


class PauseSplitter:
    def __init__(self, rate: int) -> None:
        self._size = round(_BLOCK_S * rate)
        self._rest = np.zeros(0, np.float32)  # less than a block
        self._position = 0  # of its first sample
        self._peak_db = -np.inf
        self._quiet_blocks = 0
        self._held: list[Piece] = []  # quiet blocks that may yet turn out to be part of a pause

    def feed(self, samples: np.ndarray) -> list[Piece]:
        samples = np.concatenate([self._rest, samples])
        whole = len(samples) - len(samples) % self._size
        blocks, self._rest = samples[:whole].reshape(-1, self._size), samples[whole:]
        kept = []
        for block, level_db in zip(blocks, 10 * np.log10(blocks.var(axis=1) + 1e-12), strict=True):
            self._peak_db = max(level_db, self._peak_db - _PEAK_DECAY_DB)
            self._quiet_blocks = self._quiet_blocks + 1 if level_db < self._peak_db - _QUIET_DB else 0
            self._held.append(Piece(self._position, block))
            self._position += self._size
            if self._quiet_blocks <= _MARGIN_BLOCKS:
                kept += self._held
                self._held = []
            elif self._quiet_blocks >= _PAUSE_BLOCKS:
                self._held = self._held[-_MARGIN_BLOCKS:]
        return _joined(kept)

    @property
    def in_pause(self) -> bool:
        """Whether the last utterance is over."""
        return self._quiet_blocks >= _PAUSE_BLOCKS

    def finish(self) -> list[Piece]:
        return [] if self.in_pause else _joined([*self._held, Piece(self._position, self._rest)])


def quietest_cut(samples: np.ndarray, rate: int) -> int:
    """Where to end a part of at most `LONGEST_S`: amid the quietest pause-long stretch of its second half."""
    size = round(_BLOCK_S * rate)
    blocks = LONGEST_S * rate // size
    first = blocks // 2
    power = samples[first * size : blocks * size].reshape(-1, size).var(axis=1)
    quietest = int(np.convolve(power, np.ones(_PAUSE_BLOCKS), "valid").argmin())
    return (first + quietest + _PAUSE_BLOCKS // 2) * size


def _joined(pieces: list[Piece]) -> list[Piece]:
    runs: list[list[Piece]] = []
    for piece in pieces:
        if runs and runs[-1][-1].start + len(runs[-1][-1].samples) == piece.start:
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return [Piece(run[0].start, np.concatenate([piece.samples for piece in run])) for run in runs]
