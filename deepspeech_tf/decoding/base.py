"""What every decoder offers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from deepspeech_tf.data.alphabet import Alphabet

NBest = list[tuple[float, list[int]]]  # scores and labels, the best first


@dataclass(frozen=True)
class Hypothesis:
    """A label sequence, with the frame at which each label was emitted."""

    labels: tuple[int, ...]
    frames: tuple[int, ...]
    score: float | None = None  # of beam search: what DeepSpeech calls the confidence
    # The best few results, this one included. Call it before the search is fed again.
    n_best: Callable[[], NBest] = field(default=list, compare=False, repr=False)


class Stretch(NamedTuple):
    """A part of a hypothesis."""

    labels: slice
    frames: slice


class Opinion(NamedTuple):
    bonus: float  # what the scorer added for a stretch's labels
    rivals: NBest  # the best readings of its frames


class Search(ABC):
    """The decoding of one recording, fed a piece at a time. How it is cut up changes nothing."""

    @abstractmethod
    def feed(self, logits: np.ndarray) -> None:
        """logits [frames, classes], before softmax, with the blank last."""

    @abstractmethod
    def best(self) -> Hypothesis:
        """The result if the recording ended here. Feeding may go on afterwards."""


class Decoder(ABC):
    alphabet: Alphabet

    @property
    @abstractmethod
    def description(self) -> str:
        """Such as "greedy decoding"."""

    @property
    def identity(self) -> str:
        """The same for decoders that decode alike, hot words aside, wherever their files lie."""
        return self.description

    @abstractmethod
    def start(self) -> Search: ...

    def unknown_words(self, transcripts: Iterable[str]) -> Counter[str]:
        """The words of `transcripts` that this decoder can never write, with how often each occurs."""
        return Counter()

    def lacking_words(self, transcripts: Iterable[str]) -> Counter[str]:
        """Those that its scorer's text lacks, whether or not it can spell them."""
        return Counter()

    def seen_sentences(self, transcripts: Iterable[str]) -> int:
        """How many of `transcripts` were in the text that this decoder's scorer was built from.

        It is 0 if only short ones were, such as any text holds. So any other result is worth telling the user.
        """
        return 0

    def reconsider(self, logits: np.ndarray, labels: Sequence[int], stretches: Sequence[Stretch]) -> list[Opinion]:
        """The scorer's opinion of each of these parts of a result. Empty if there is no scorer."""
        return []

    def text(self, hypothesis: Hypothesis) -> str:
        return " ".join(self.alphabet.decode(hypothesis.labels).split())

    def decode(self, logits: np.ndarray) -> str:
        search = self.start()
        search.feed(logits)
        return self.text(search.best())
