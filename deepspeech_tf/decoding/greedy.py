"""The likeliest label of each frame, with repeats and blanks removed."""

import numpy as np

from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.base import Decoder, Hypothesis, Search


class _GreedySearch(Search):
    def __init__(self, blank: int) -> None:
        self._blank = self._previous = blank
        self._frames_seen = 0
        self._labels: list[int] = []
        self._frames: list[int] = []

    def feed(self, logits: np.ndarray) -> None:
        path = np.concatenate([[self._previous], logits.argmax(axis=1)])
        emitted = np.flatnonzero((path[1:] != path[:-1]) & (path[1:] != self._blank))
        self._labels += path[1:][emitted].tolist()
        self._frames += (emitted + self._frames_seen).tolist()
        self._previous = int(path[-1])
        self._frames_seen += len(logits)

    def best(self) -> Hypothesis:
        return Hypothesis(tuple(self._labels), tuple(self._frames))


class GreedyDecoder(Decoder):
    description = "greedy decoding"

    def __init__(self, alphabet: Alphabet) -> None:
        self.alphabet = alphabet

    def start(self) -> Search:
        return _GreedySearch(self.alphabet.blank)
