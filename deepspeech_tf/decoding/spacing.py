"""Spaces in scripts that need none, such as Chinese and Thai, where a scorer's text and a network may disagree."""

from collections.abc import Iterable

import numpy as np
import regex

from deepspeech_tf.console import log
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.greedy import GreedyDecoder

_WIDE = r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}]&&[\p{L}\p{Nl}]&&\p{East_Asian_Width=W}]"
_SOUTHEAST_ASIAN = r"\p{Line_Break=SA}"
UNSPACED = regex.compile(f"(?V1)[{_WIDE}{_SOUTHEAST_ASIAN}]")  # one character of such a script
# In those scripts a word is taken to be two Chinese characters, or four Thai ones.
_WORD = regex.compile(rf"(?V1){_WIDE}{{1,2}}|{_SOUTHEAST_ASIAN}{{1,4}}|\p{{L}}[^\s{_WIDE}{_SOUTHEAST_ASIAN}]*")
_RUN = regex.compile(f"{UNSPACED.pattern}+")
SAMPLE_CHARACTERS = [chr(point) for point in (*range(0xE01, 0xE2F), *range(0x4E00, 0xA000))]  # Thai and Chinese
_JUDGED_WORDS, _JUDGED_FRAMES = 6, 3000


def count_words(text: str) -> int:
    """About how many words were said, in any script."""
    return len(_WORD.findall(text))


def is_mostly_unspaced(text: str) -> bool:
    """Are most of its letters from a script that needs no spaces?"""
    return len(UNSPACED.findall(text)) > sum(map(str.isalpha, text)) / 2


def has_spaced_words(sentences: Iterable[str]) -> bool:
    """In such a script: does a space follow each word, and not only a phrase?"""
    runs = [run for sentence in sentences for run in _RUN.findall(sentence)]
    return sum(map(count_words, runs)) <= 2 * len(runs)


def split_characters(text: str) -> list[str]:
    """The words of a text, with each character of an unspaced script as a word of its own."""
    return UNSPACED.sub(r" \g<0> ", text).split()


def split_labels(text: str, alphabet: Alphabet) -> list[str]:
    """The "words" of a text for an alphabet without the space: its labels, then the characters that it lacks."""
    labels, unknown = alphabet.spell(text.replace(" ", ""))
    return [*(alphabet.labels[label] for label in labels), *unknown]


class SpacingCheck:
    """For a scorer that needs spaces: warns once if the network, left to itself, writes none."""

    def __init__(self, alphabet: Alphabet, scorer_name: str) -> None:
        self._greedy, self._scorer_name = GreedyDecoder(alphabet), scorer_name
        self._search, self._frames_left = self._greedy.start(), _JUDGED_FRAMES

    def feed(self, logits: np.ndarray) -> None:
        if self._frames_left <= 0:
            return
        self._frames_left -= len(logits)
        self._search.feed(logits)
        written = self._greedy.text(self._search.best())
        if sum(map(count_words, _RUN.findall(written))) >= _JUDGED_WORDS and not has_spaced_words([written]):
            self._frames_left = 0
            log.warning(
                '%s needs spaces between words, but the model writes none, as in "%s". That will spoil the '
                "transcripts. Build the scorer again, with the training CSV among its --text files.",
                self._scorer_name,
                written[:30],
            )
