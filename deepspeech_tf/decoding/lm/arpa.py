"""ARPA files, the text form of n-gram models that every toolkit writes."""

import itertools
import math
import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from deepspeech_tf.console import progress
from deepspeech_tf.decoding.lm.lines import is_gzip, read_lines
from deepspeech_tf.decoding.lm.ngrams import MAX_ORDER, UNKNOWN, Level, NgramModel, number_words
from deepspeech_tf.errors import UserError

_IMPOSSIBLE = -99.0  # ARPA's logarithm of zero


@dataclass
class _Section:
    words: array = field(default_factory=lambda: array("i"))
    log_probs: array = field(default_factory=lambda: array("f"))
    backoffs: array = field(default_factory=lambda: array("f"))


def is_arpa(path: str) -> bool:
    """Some toolkits write a preamble before the header."""
    try:
        return any(line.strip() == "\\data\\" for line in itertools.islice(read_lines(path), 200))
    except UserError:
        if is_gzip(path):  # whatever was expected in it, that is the cause
            raise
        return False


def _parse(path: str) -> tuple[list[str], list[_Section]]:
    numbers: dict[str, int] = {}
    declared: list[int] = []
    sections: list[_Section] = []
    length, finished = 0, False
    for number, line in enumerate(progress(read_lines(path), f"Reading {path}", unit="lines"), 1):
        # Not split(), which would also cut a word at a no-break space.
        fields = [piece for piece in line.rstrip("\n").replace("\t", " ").split(" ") if piece]
        if not fields:
            continue
        if fields[0] == f"\\{length + 1}-grams:":
            length += 1
            sections.append(section := _Section())
        elif fields[0] == "\\end\\":
            finished = True
            break
        elif length:
            try:
                log_prob, backoff = float(fields[0]), float(fields[-1]) if len(fields) > length + 1 else 0.0
                # KenLM's own files hold the odd probability that was rounded to just over 1.
                if not (0 < len(fields) - length < 3 and log_prob < 0.001 and backoff < -_IMPOSSIBLE):
                    raise ValueError
                if length == 1:
                    numbers.setdefault(fields[1], len(numbers))
                section.words.extend([numbers[word] for word in fields[1 : length + 1]])
            except ValueError:
                raise UserError(
                    f"{path}, line {number}: expected a log probability, {length} word(s) and perhaps a "
                    f'back-off weight, not "{line.strip()[:60]}". Write the file again.'
                ) from None
            except KeyError as error:
                raise UserError(
                    f'{path}, line {number}: "{error.args[0]}" is not among the 1-grams. Write the file again.'
                ) from None
            section.log_probs.append(log_prob if log_prob > -math.inf else _IMPOSSIBLE)
            section.backoffs.append(backoff if backoff > -math.inf else _IMPOSSIBLE)
        elif match := re.fullmatch(r"ngram\d+=(\d{1,18})", "".join(fields)):
            declared.append(int(match[1]))

    found = [len(section.log_probs) for section in sections]
    if not finished or not numbers or found != declared:
        raise UserError(
            f"{path} is not a whole ARPA file: its header promises {declared} n-grams and then \\end\\, "
            f"but it holds {found}. Download or write it again."
        )
    if length > MAX_ORDER:
        raise UserError(f"{path} is of order {length}. Make a model of order {MAX_ORDER} or less.")
    return list(numbers), sections


def _backoffs(levels: list[Level], rows: np.ndarray) -> np.ndarray:
    """The back-off weight of each row of word numbers; 0 where the model lacks that n-gram."""
    indices, found = rows[:, -1].astype(np.int64), np.ones(len(rows), bool)
    for level, words in zip(levels[1:], rows[:, -2::-1].T, strict=False):
        keys = indices * len(levels[0].keys) + words
        indices = np.searchsorted(level.keys, keys).clip(max=len(level.keys) - 1)
        found &= level.keys[indices] == keys
    return np.where(found, levels[rows.shape[1] - 1].backoffs[indices], 0)


def read_arpa(path: str, respell: Callable[[list[str]], list[str]] = list) -> NgramModel:
    """`respell` maps the file's vocabulary to the distinct words that are to stand for it."""
    listed, sections = _parse(path)
    listed = respell([UNKNOWN if word == "<UNK>" else word for word in listed])
    words = number_words(listed)
    size, numbers = len(words), {word: number for number, word in enumerate(words)}
    renumbered = np.array([numbers[word] for word in listed], np.int32)
    if len(sections) == 1:
        sections.append(_Section())  # KenLM's format has at least two levels
    rows = [renumbered[np.asarray(each.words)].reshape(-1, n) for n, each in enumerate(sections, 1)]

    levels: list[Level] = []
    # For the n-grams of each section: the index of their last `length` words in that level.
    tails = [np.zeros(len(each), np.int64) for each in rows]
    for length, section in enumerate(sections, 1):
        longer = range(length - 1, len(sections))
        for index in longer:
            tails[index] = tails[index] * size + rows[index][:, -length]
        keys = np.unique(np.concatenate(tails[length - 1 :])) if levels else np.arange(size)
        for index in longer:
            tails[index] = np.searchsorted(keys, tails[index])
        level = Level(keys, np.full(len(keys), _IMPOSSIBLE, np.float32), np.zeros(len(keys), np.float32))
        own = tails[length - 1]
        level.log_probs[own], level.backoffs[own] = np.minimum(section.log_probs, 0), section.backoffs

        # Pruning may drop an n-gram yet keep a longer one that ends with it. A trie needs both, so the
        # missing one is put back with the probability that backing off gives it.
        unlisted = np.ones(len(keys), bool)
        unlisted[own] = False
        for index in longer[1:] if levels else ():
            needy = unlisted[tails[index]]
            missing, contexts = tails[index][needy], rows[index][needy, -length:-1]
            backed_off = _backoffs(levels, contexts) + levels[-1].log_probs[keys[missing] // size]
            level.log_probs[missing] = np.minimum(backed_off, 0)
        levels.append(level)
    return NgramModel(words, levels)
