"""ARPA files, the text form of n-gram models that every toolkit writes."""

import itertools
import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from deepspeech_tf import files
from deepspeech_tf.console import count, log, progress
from deepspeech_tf.decoding.lm.ngrams import MARKERS, MAX_ORDER, Level, NgramModel, number_words
from deepspeech_tf.errors import UserError, explain_os_error

MAX_LINE = 20_000_000  # characters: a whole book may lie on one line
_MAX_PREAMBLE_LINES = 1000
_COUNT = re.compile(r"\s*ngram\s*\d+\s*=\s*(\d{1,18})\s*")
_IMPOSSIBLE = -99.0  # ARPA's logarithm of zero


@dataclass
class _Section:
    words: array = field(default_factory=lambda: array("i"))
    log_probs: array = field(default_factory=lambda: array("f"))
    backoffs: array = field(default_factory=lambda: array("f"))


def first_bytes(path: str, size: int) -> bytes:
    try:
        with open(path, "rb") as file:
            if not file.seekable():
                raise UserError(f"{path} is a pipe, which cannot be read twice. Save its content as a file.")
            return file.read(size)
    except OSError as error:
        raise UserError(explain_os_error(error)) from None


def _header_line(path: str) -> int:
    """The number of the line that opens the model, or 0. A preamble before it may show the format's own marks."""
    first_bytes(path, 1)
    data_line = 0
    for number, line in enumerate(itertools.islice(files.read_lines(path, longest=MAX_LINE), _MAX_PREAMBLE_LINES), 1):
        if number == 1 and line.startswith(("iARPA", "qARPA")):
            raise UserError(f"{path} is in IRSTLM's own format. Turn it into ARPA with: compile-lm --text=yes IN OUT")
        if data_line and _COUNT.fullmatch(line):
            return data_line
        if line.strip():
            data_line = number if line.strip() == "\\data\\" else 0
    return 0


def is_arpa(path: str) -> bool:
    """Raises UserError if the file is not text at all."""
    return _header_line(path) > 0


def _parse(path: str) -> tuple[list[str], list[_Section]]:
    numbers: dict[str, int] = {}
    declared: list[int] = []
    sections: list[_Section] = []
    length, finished = 0, False
    lines = enumerate(progress(files.read_lines(path, longest=MAX_LINE), f"Reading {path}", unit="lines"), 1)
    for number, line in itertools.islice(lines, _header_line(path), None):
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
                if not (0 < len(fields) - length < 3 and log_prob <= 1 and backoff <= 100):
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
            section.log_probs.append(max(log_prob, _IMPOSSIBLE))
            # A weight of 99 or so stands for a division by zero: the context has no probability left to share.
            section.backoffs.append(0 if backoff >= -_IMPOSSIBLE else max(backoff, _IMPOSSIBLE))
        elif match := _COUNT.fullmatch(line):
            declared.append(int(match[1]))

    found = [len(section.log_probs) for section in sections]
    if not finished or not numbers or found != declared:
        raise UserError(
            f"{path} is not a whole ARPA file: its header promises {declared} n-grams and then \\end\\, "
            f"but it holds {found}. Download or write it again."
        )
    # IRSTLM writes the odd probability of over 1, and KenLM rounds a few to just over it.
    if too_likely := sum(int((np.asarray(section.log_probs) > 0.001).sum()) for section in sections):
        if too_likely > sum(found) / 4:
            raise UserError(f"{path} holds probabilities where ARPA has their logarithms. Write the file again.")
        log.info("%s gives %s a probability of over 1, which is taken as 1.", path, count(too_likely, "n-gram"))
    while len(sections) > 2 and not sections[-1].log_probs:  # pruning may leave the longest n-grams empty
        sections.pop()
    if len(sections) > MAX_ORDER:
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


def _sort_by_likelihood(sections: list[_Section]) -> None:
    """Put the likeliest n-grams last, where they overwrite others. A context's words count as independent."""
    unigrams = np.zeros(len(sections[0].words))
    unigrams[sections[0].words] = sections[0].log_probs
    for length, section in enumerate(sections, 1):
        words, log_probs, backoffs = map(np.asarray, (section.words, section.log_probs, section.backoffs))
        rows = words.reshape(-1, length)
        order = np.argsort(unigrams[rows[:, :-1]].sum(axis=1) + log_probs)
        rows[:], log_probs[:], backoffs[:] = rows[order], log_probs[order], backoffs[order]


def read_arpa(path: str, respell: Callable[[list[str]], list[str]] = list) -> NgramModel:
    """`respell` maps the file's vocabulary to the words that are to stand for it.

    Where that makes one n-gram of several, such as "The cat" and "the cat", the likeliest of them gives its weights.
    """
    listed, sections = _parse(path)
    listed = respell([word.lower() if word.lower() in MARKERS else word for word in listed])
    if len(set(listed)) < len(listed):
        _sort_by_likelihood(sections)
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
