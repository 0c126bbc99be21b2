"""The counts behind every word and character error rate."""

from typing import NamedTuple

from rapidfuzz.distance import Levenshtein


class Edits(NamedTuple):
    word_distance: int
    char_distance: int
    word_length: int  # of the reference
    char_length: int


def count_edits(reference: str, result: str) -> Edits:
    words = reference.split()
    return Edits(
        Levenshtein.distance(words, result.split()), Levenshtein.distance(reference, result), len(words), len(reference)
    )
