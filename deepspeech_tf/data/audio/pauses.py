"""Cut a recording at its pauses, as it arrives, into pieces that resemble a model's training clips."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from deepspeech_tf.data.audio import voice
from deepspeech_tf.data.audio.voice import FRAME_S, Span, frames_in

SHORT_PAUSE_S = 0.4  # with --split_at_pauses
LONGEST_S = 30  # of the speech in a piece, even if it has no pause

_SHORTEST_PAUSE_S = 0.16
_LONGEST_PAUSE_S = 2.0  # that a piece may hold, within it or at one end
_STEP_S = 10  # pieces are settled at multiples of this, so how the audio is chunked changes nothing
_QUIETEST_S = 0.2
_NEARLY_ALL = 0.98


class ClipShape(NamedTuple):
    """How speech and silence lie in a model's training clips. The defaults serve a model that has no record of it."""

    longest_s: float = 20.0  # nearly all clips are shorter
    pause_s: float = 0.8  # nearly all have only shorter pauses between their words
    edge_s: float = 0.8  # nearly all have less silence at each end
    lead_s: float = 0.06  # the usual time before the loud part of the speech
    tail_s: float = 0.14  # and after it

    @classmethod
    def of(cls, stored: np.ndarray) -> "ClipShape":
        """From an array of the fields, which is empty if they are unknown."""
        return cls(*stored.tolist())

    @classmethod
    def measure(cls, clips: Iterable[np.ndarray], rate: int) -> "ClipShape":
        rows = []
        for samples in clips:
            power = voice.band_power(samples, rate)
            if runs := voice.speech_runs(power):
                start, end = voice.loud_part(power, runs[0][0], runs[-1][1])
                rows.append((len(power), max(_gaps(runs), default=0), start, len(power) - end))
        if not rows:
            return cls()
        lengths, *silences = np.transpose(rows) * FRAME_S
        pauses, leads, tails = np.minimum(silences, _LONGEST_PAUSE_S - FRAME_S)
        edges = np.maximum(leads, tails)
        length, pause, edge = np.quantile([lengths, pauses, edges], _NEARLY_ALL, axis=1, method="higher")
        length, pause = min(length, LONGEST_S), max(pause + FRAME_S, _SHORTEST_PAUSE_S)
        return cls.of(np.round([length, pause, edge, np.median(leads), np.median(tails)], 2))


class Piece(NamedTuple):
    """Speech with its margins of silence, from sample `start` of the recording to sample `end`."""

    start: int
    end: int
    samples: np.ndarray


def speech_pieces(blocks: Iterable[np.ndarray], rate: int, shape: ClipShape) -> Iterator[Piece]:
    """The speech of a recording of any length, in order. Pieces never overlap."""
    splitter = Splitter(rate, shape)
    for block in blocks:
        yield from splitter.feed(block)
    yield from splitter.rest()


class Splitter:
    """Holds only the audio that is not yet settled, and a little before it."""

    def __init__(self, rate: int, shape: ClipShape) -> None:
        self.num_samples = 0  # fed so far
        self.in_pause = True  # at the latest call of `rest`
        self._rate, self._shape, self._hop = rate, shape, voice.hop_samples(rate)
        self._chunks = [np.zeros(0, np.float32)]
        self._power = voice.band_power(self._chunks[0], rate)  # of the chunks, as far as it was needed
        self._dropped = 0  # frames of the recording before the chunks
        self._settled = 0  # frames of the chunks that are kept only as context

    def feed(self, samples: np.ndarray) -> list[Piece]:
        """The pieces that no later audio can change."""
        step, pieces = _STEP_S * self._rate, []
        for chunk in np.split(samples, range(step - self.num_samples % step, len(samples), step)):
            self._chunks.append(chunk.copy())
            self.num_samples += len(chunk)
            if len(chunk) and self.num_samples % step == 0:
                pieces += self._settle()
        return pieces

    def rest(self) -> list[Piece]:
        """The other pieces, if the recording ended here. Feeding may go on afterwards."""
        return [self._piece(span) for span in self._spans()]

    def _settle(self) -> list[Piece]:
        spans = self._spans()
        horizon = len(self._power) - frames_in(_LONGEST_PAUSE_S + voice.CONTEXT_S)
        pieces = [self._piece(span) for span in spans if span[1] <= horizon]
        settled = min([horizon, *(start for start, end in spans if end > horizon)])
        drop = max(0, settled - frames_in(voice.CONTEXT_S))
        self._chunks, self._power = [self._chunks[0][drop * self._hop :]], self._power[drop:]
        self._dropped, self._settled = self._dropped + drop, settled - drop
        return pieces

    def _spans(self) -> list[Span]:
        self._chunks = [np.concatenate(self._chunks)]
        new_power = voice.band_power(self._chunks[0][len(self._power) * self._hop :], self._rate)
        self._power = np.concatenate([self._power, new_power])
        runs = [(max(start, self._settled), end) for start, end in voice.speech_runs(self._power)]
        runs = [part for start, end in runs if start < end for part in _within_limit(start, end, self._power)]
        speech = list(_grouped(runs, self._shape))
        self.in_pause = not speech or len(self._power) - speech[-1][1] >= frames_in(self._shape.pause_s)
        spans = _with_margins(speech, self._power, self._shape, self._settled)
        # Silence at an end of the recording stays if training clips have as much, so that a clip is read whole.
        edge = frames_in(self._shape.edge_s)
        if speech and not self._settled and speech[0][0] <= edge:
            spans[0] = (0, spans[0][1])
        if speech and len(self._power) - speech[-1][1] <= edge:
            spans[-1] = (spans[-1][0], len(self._power))
        return spans

    def _piece(self, span: Span) -> Piece:
        start, end = span
        samples = self._chunks[0][start * self._hop : end * self._hop if end < len(self._power) else None]
        first = (self._dropped + start) * self._hop
        return Piece(first, first + len(samples), samples.copy())


def _gaps(runs: list[Span]) -> list[int]:
    return [start - end for (_, end), (start, _) in itertools.pairwise(runs)]


def _within_limit(start: int, end: int, power: np.ndarray) -> Iterator[Span]:
    """A run that is too long is cut amid the quietest moment of the second half of each part."""
    longest, window = frames_in(LONGEST_S), frames_in(_QUIETEST_S)
    while end - start > longest:
        half = start + longest // 2
        loudness = np.convolve(np.log(power[half : start + longest].sum(axis=1) + 1e-10), np.ones(window), "valid")
        cut = half + int(loudness.argmin()) + window // 2
        yield start, cut
        start = cut
    yield start, end


def _grouped(runs: list[Span], shape: ClipShape) -> Iterator[Span]:
    """Runs stay together up to a pause that training clips lack. A group that grows too long ends at its widest gap."""
    gaps, first = _gaps(runs), 0
    while first < len(runs):
        last = first
        while last < len(gaps) and gaps[last] < frames_in(shape.pause_s):
            if runs[last + 1][1] - runs[first][0] > frames_in(shape.longest_s):
                last = max(range(first, last + 1), key=lambda index: (gaps[index], index))
                break
            last += 1
        yield runs[first][0], runs[last][1]
        first = last + 1


def _with_margins(speech: list[Span], power: np.ndarray, shape: ClipShape, lowest: int) -> list[Span]:
    """Neighbours meet midway if the gap between them is too short for both their margins."""
    spans: list[Span] = []
    for index, (start, end) in enumerate(speech):
        loud_start, loud_end = voice.loud_part(power, start, end)
        first = max(lowest, min(start, loud_start - frames_in(shape.lead_s)))
        if spans and first < spans[-1][1]:
            first = min(start, max(speech[index - 1][1], (first + spans[-1][1]) // 2))
            spans[-1] = (spans[-1][0], first)
        spans.append((first, min(len(power), max(end, loud_end + frames_in(shape.tail_s)))))
    return spans
