"""Text files -> the numbered words from which a model is estimated."""

import itertools
import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deepspeech_tf.console import count, log, progress
from deepspeech_tf.data import text
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.manifests.csv import HEADER_SEARCH_LINES
from deepspeech_tf.data.manifests.read import iterate_manifest
from deepspeech_tf.decoding.lm import arpa
from deepspeech_tf.decoding.lm.lines import read_lines
from deepspeech_tf.decoding.lm.ngrams import BEGIN, END, MARKERS, UNKNOWN, number_words
from deepspeech_tf.decoding.lm.scorer import require_space, stored_form
from deepspeech_tf.errors import UserError


@dataclass(frozen=True)
class Corpus:
    words: list[str]  # as `number_words` orders them
    tokens: np.ndarray  # sentence after sentence, each between <s> and </s>; left-out words are <unk>
    sentences: int

    @property
    def running_words(self) -> int:
        return len(self.tokens) - 2 * self.sentences


def report_unspellable(lost: Counter[str], total: int, alphabet: Alphabet, place: str, fix: str) -> None:
    """Warn about the words that the alphabet cannot spell, or stop if they are the most of `total`."""
    if not lost:
        return
    characters = Counter[str]()
    for word, times in lost.most_common(10_000):
        characters.update(dict.fromkeys(alphabet.spell(word)[1], times))
    lacking = ", ".join(text.describe(character) for character, _ in characters.most_common(8))
    examples = ", ".join(f'"{word[:30]}"' for word, _ in lost.most_common(5))
    problem = (
        f"{place}: {lost.total():,} of {count(total, 'word')} cannot be spelt with {alphabet.origin}, such as "
        f"{examples}. " + (f"It lacks {lacking}." if lacking else "They are too long to be words.")
    )
    if lost.total() > total / 2:
        raise UserError(f"{problem} {fix}")
    log.warning("%s These words are left out. %s", problem, fix)


def _sentences(path: str) -> Iterator[str]:
    if arpa.is_arpa(path):
        raise UserError(f"{path} is an ARPA model, not text. Give it as --arpa.")
    # A table's header may lie below a title.
    top = [line[:10_000].lower() for line in itertools.islice(read_lines(path), HEADER_SEARCH_LINES)]
    if any(re.search("wav[_ -]filename", line) and "transcript" in line for line in top):
        log.info("%s lists clips, so its transcripts are the text.", path)
        return (sample.transcript for sample in iterate_manifest(path))
    if "\0" in next(filter(str.strip, top), ""):
        raise UserError(f"{path} is not plain text. Save it as UTF-8 text, one sentence a line.")
    if any({"client_id", "sentence"} <= set(line.split()) for line in top):
        raise UserError(f"{path} is a Common Voice table. Run import_cv2, and give the train.csv that it writes.")
    return read_lines(path)


def _warn_if_unsegmented(seen: Counter[str], place: str) -> None:
    """In Chinese or Thai text, what lies between two spaces is a phrase, which will hardly be said again."""
    once = [word for word, times in seen.items() if times == 1]
    phrases = [word for word in once if len(word) > (5 if unicodedata.east_asian_width(word[0]) == "W" else 20)]
    if len(phrases) > len(seen) / 2:
        log.warning(
            '%s seems to have no spaces between its words, so the scorer can only write whole phrases such as "%s". '
            "Put spaces between the words, or use --bytes_output_mode for both the network and the scorer.",
            *(place, phrases[0][:40]),
        )


def read_corpus(paths: Sequence[str], alphabet: Alphabet, normalize: bool, top_k: int) -> Corpus:
    """In bytes mode each character, the space included, is a word."""
    require_space(alphabet)
    prepare = text.normalize if normalize else text.clean
    # Numbers 0 and 1 open and close a sentence. The text cannot reach them, whatever it holds.
    numbers: dict[str, int] = defaultdict(itertools.count(2).__next__)
    stream = array("i")
    for path in paths:
        before = len(stream)
        for line in progress(_sentences(path), f"Reading {path}", unit="lines"):
            if "<" in line:  # text that was prepared for another toolkit
                line = line.replace(BEGIN, " ").replace(END, " ")
            if sentence := prepare(line):
                stream.extend([0, *map(numbers.__getitem__, sentence if alphabet.bytes_mode else sentence.split()), 1])
        if len(stream) == before:
            raise UserError(f"{path} holds no text. Give a file with one sentence a line.")
    tokens = np.asarray(stream)
    sentences, _, *counts = np.bincount(tokens).tolist()
    seen = Counter(dict(zip(numbers, counts, strict=True)))

    forms = {word: form for word in seen if word not in MARKERS and (form := stored_form(word, alphabet))}
    lost = Counter({word: times for word, times in seen.items() if word not in forms})
    fix = "Check that text and alphabet are of one language, and write numbers as words."
    if not normalize and any(text.normalize(word) != word for word, _ in lost.most_common(1000)):
        fix = "Add --normalize_text to lower-case the text and strip its punctuation."
    report_unspellable(lost, seen.total(), alphabet, ", ".join(paths), fix)
    _warn_if_unsegmented(seen, ", ".join(paths))
    if alphabet.bytes_mode and not normalize and (marked := [c for c in forms if text.normalize(c) != c.strip()]):
        log.info(
            "The text has capitals or punctuation (%s), which stay without --normalize_text.",
            " ".join(marked[:8]),
        )

    if len(forms) > top_k:
        log.info("Keeping the %s most frequent of %s (--top_k).", f"{top_k:,}", count(len(forms), "word"))
        forms = {word: forms[word] for word in sorted(forms, key=lambda word: -seen[word])[:top_k]}
    words = number_words(list(forms.values()))
    final = {word: number for number, word in enumerate(words)}
    renumbered = [final[BEGIN], final[END], *(final[forms.get(word, UNKNOWN)] for word in seen)]
    return Corpus(words, np.array(renumbered, np.int32)[tokens], sentences)
