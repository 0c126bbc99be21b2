"""--hot_words: names that the search favours."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.inference import HOT_WORD_BOOST
from deepspeech_tf.data import text
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding import kernels
from deepspeech_tf.decoding.lm.corpus import Speller
from deepspeech_tf.decoding.spacing import UNSPACED
from deepspeech_tf.errors import UserError

_MOST_BOOST, _MOST_CHARACTERS = 100, 20_000
_SEPARATORS = ",;\t\r\n\uff0c\uff1b\u3001\u060c\u061b"  # with the commas and semicolons of Chinese and Arabic


def _entries(typed: str, alphabet: Alphabet) -> list[str]:
    if re.fullmatch(r"(?i)[^,\n]+\.(txt|csv|tsv)", typed) or (os.sep in typed and os.path.isfile(typed)):
        raise UserError(f'--hot_words takes names, not a file. For one with a name a line, pass "$(cat {typed})".')
    if decimal := re.search(r":\s*-?\d+,\d+(?!\w)", typed):
        raise UserError(f'--hot_words: a comma parts names, so write the boost in "{decimal[0]}" with a point.')
    separators = "".join(mark for mark in _SEPARATORS if mark != ";" or mark not in alphabet.labels)
    return [entry.strip() for entry in re.split(f"[{separators}]", typed) if entry.strip()]


def read_hot_words(typed: str, alphabet: Alphabet) -> dict[str, float]:
    """ "Name,two words:10" -> each one as the alphabet spells it, with its boost."""
    if len(typed) > _MOST_CHARACTERS:
        raise UserError(f"--hot_words takes {_MOST_CHARACTERS:,} characters. Put a longer list in the scorer's text.")
    speller, boosts = Speller(alphabet, TextOptions(), ()), {}
    for entry in _entries(typed, alphabet):
        name, colon, number = entry.replace("\uff1a", ":").rpartition(":")
        try:
            name, boost = (name, float(number.replace("\u2212", "-"))) if colon else (entry, HOT_WORD_BOOST)
        except ValueError:  # in some languages the colon is a letter
            name, boost = entry, HOT_WORD_BOOST if ":" in alphabet.labels or alphabet.bytes_mode else math.nan
        if not abs(boost) <= _MOST_BOOST:
            raise UserError(f'--hot_words: the boost in "{entry}" must be a number from -100 to 100, as in name:8.')
        name = speller.apply(name).replace(" ", "" if alphabet.space is None else " ")
        if (unknown := alphabet.spell(name)[1]) or not name:
            lacks = text.describe(unknown[0]) if unknown else "its characters"
            raise UserError(f'--hot_words: "{entry}" cannot be written, since {alphabet.origin} lacks {lacks}.')
        boosts[name] = boost
    return boosts


def automaton(boosts: Mapping[str, float], alphabet: Alphabet) -> kernels.HotWords:
    """Aho and Corasick's. A name counts only as whole words, unless its script has no spaces."""
    earned: dict[tuple[int, ...], float] = {}
    lent: dict[tuple[int, ...], float] = {(): 0.0}  # its keys are the states: every start of a name
    for name, boost in boosts.items():
        space = "" if alphabet.space is None or UNSPACED.search(name) else " "
        labels = tuple(alphabet.encode(space + name + space))
        earned[labels] = boost
        for end in range(1, len(labels) + 1):
            share = (end - len(space)) / len(labels) if end < len(labels) else 0.0
            lent[labels[:end]] = max(lent.get(labels[:end], 0.0), share * boost)
    used = sorted({label for labels in earned for label in labels})
    columns = np.zeros(alphabet.blank, np.int32)  # column 0 is for all other labels
    columns[used] = np.arange(1, len(used) + 1)
    states = {labels: state for state, labels in enumerate(sorted(lent, key=len))}
    targets, totals = np.zeros((len(states), len(used) + 1), np.int32), np.zeros(len(states))
    fallbacks = np.zeros(len(states), np.int32)  # the longest end of a state's labels that is a state too
    children = defaultdict(list)
    for labels in list(states)[1:]:
        children[labels[:-1]].append(labels)
    for labels, state in states.items():
        targets[state] = targets[fallbacks[state]]
        totals[state] = earned.get(labels, 0.0) + totals[fallbacks[state]]
        for child in children[labels]:
            column = columns[child[-1]]
            fallbacks[states[child]], targets[state, column] = targets[state, column], states[child]
    return kernels.HotWords(columns, targets, totals, np.array([lent[labels] for labels in states]))
