"""The n-gram models of letters, with which the search spells words that the text lacks."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.lm.estimate import estimate
from deepspeech_tf.decoding.lm.ngrams import BEGIN, END, MARKERS, MAX_ORDER, NgramModel, number_words
from deepspeech_tf.decoding.lm.scorer import letter_names, stored_form, word_ending
from deepspeech_tf.decoding.spacing import UNSPACED

_MOST_WORDS = 300_000  # more text teaches little about spelling


class Models(NamedTuple):
    """Both are None for a closed vocabulary."""

    letters: NgramModel | None = None
    pairs: NgramModel | None = None  # see scorer.Pairs. None if the words are characters, which are never spelt


def of_text(words: list[str], tokens: np.ndarray, alphabet: Alphabet) -> Models:
    """`tokens` are indices into `words`, as in a Corpus. The model sees across the ends of words."""
    sentence_numbers = np.cumsum(tokens == words.index(BEGIN), dtype=np.int32) - 1
    tokens = tokens[sentence_numbers % math.ceil(len(tokens) / _MOST_WORDS) == 0]
    names, ending = letter_names(alphabet), word_ending(alphabet)
    by_character = all(len(word) == 1 for word in words if UNSPACED.match(word))

    def letters_of(word: str) -> list[str]:
        if word in MARKERS:  # a sentence starts as any word does, after a space
            return [word, *ending] if word == BEGIN else [word]
        return [
            names[label] for label in alphabet.encode(word if by_character and UNSPACED.match(word) else word + ending)
        ]

    spellings = {token: letters_of(words[token]) for token in np.unique(tokens).tolist()}
    stream = list(itertools.chain.from_iterable(map(spellings.__getitem__, tokens.tolist())))
    letters = number_words(stream)
    numbers = {letter: number for number, letter in enumerate(letters)}
    numbered = np.fromiter(map(numbers.__getitem__, stream), np.int32)
    has_words = ending and not (by_character and any(map(UNSPACED.match, words)))
    pairs = estimate(letters, numbered, 2, quiet=True) if has_words else None
    return Models(estimate(letters, numbered, MAX_ORDER, quiet=True), pairs)


def of_vocabulary(words: list[str], alphabet: Alphabet) -> Models:
    """For want of a text: each word is a sentence."""
    spelt = [index for index, word in enumerate(words) if word not in MARKERS and stored_form(word, alphabet) == word]
    tokens = np.stack(np.broadcast_arrays(words.index(BEGIN), spelt, words.index(END)), axis=1)
    return of_text(words, tokens.ravel(), alphabet)


def unknown_share(tokens: np.ndarray) -> float:
    """ln of the share of new words in more such text: that of the words that occur once here (Good-Turing)."""
    counts = np.bincount(tokens)
    return math.log(((counts[1:] == 1).sum() + counts[0] + 1) / len(tokens))
