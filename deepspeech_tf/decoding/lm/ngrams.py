"""A back-off n-gram model in memory, in the order in which KenLM's trie stores it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

UNKNOWN, BEGIN, END = "<unk>", "<s>", "</s>"
MARKERS = (UNKNOWN, BEGIN, END)
TELLING_ORDER = 5  # from this order on, an unpruned model's n-grams show which sentences it was built from
MAX_ORDER = 6  # KenLM's default limit, and so that of DeepSpeech's clients


@dataclass(frozen=True)
class Level:
    """The n-grams of one length, sorted by key. Weights are base-10 logarithms.

    A unigram's key is its word's number. A longer n-gram is a word put before a shorter one, and
    its key is (the shorter one's index in its level) x (the vocabulary's size) + (that word's number).
    """

    keys: np.ndarray
    log_probs: np.ndarray
    backoffs: np.ndarray


@dataclass(frozen=True)
class NgramModel:
    words: list[str]  # as `number_words` orders them
    levels: list[Level]


def word_hashes(words: Sequence[str]) -> np.ndarray:
    """MurmurHash64A with seed 0, which is all that a KenLM binary keeps of a word."""
    encoded = [word.encode() for word in words]
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    hashes = np.empty(len(encoded), np.uint64)
    factor, shift = np.uint64(0xC6A4A7935BD1E995), np.uint64(47)
    for length in np.unique(lengths).tolist():
        chosen = np.flatnonzero(lengths == length)
        whole_blocks, tail = divmod(length, 8)
        padded = np.array([encoded[index] for index in chosen.tolist()], f"S{8 * whole_blocks + 8}")
        blocks = padded.view("<u8").reshape(len(chosen), -1).T
        state = np.full(len(chosen), length, np.uint64) * factor
        for block in blocks[:-1] * factor:
            state = (state ^ (block ^ (block >> shift)) * factor) * factor
        if tail:
            state = (state ^ blocks[-1]) * factor
        state = (state ^ (state >> shift)) * factor
        hashes[chosen] = state ^ (state >> shift)
    return hashes


def number_words(words: Sequence[str]) -> list[str]:
    """The words and the markers as KenLM numbers them: <unk> is 0, and the rest follow by hash."""
    known = list({*words, BEGIN, END} - {UNKNOWN})
    return [UNKNOWN, *(known[index] for index in np.argsort(word_hashes(known)).tolist())]
