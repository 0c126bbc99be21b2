"""Text files -> the numbered words from which a model is estimated."""

import dataclasses
import itertools
import logging
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.scorer import ScorerOptions
from deepspeech_tf.console import count, log, progress
from deepspeech_tf.data import text
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.spelling import SAMPLE_LINES, TextRules
from deepspeech_tf.decoding import spacing
from deepspeech_tf.decoding.lm.ngrams import BEGIN, END, MARKERS, UNKNOWN, number_words
from deepspeech_tf.decoding.lm.scorer import require_space, sentence_hash, stored_form
from deepspeech_tf.decoding.lm.sentences import TextFile
from deepspeech_tf.errors import UserError

_COMMAS = {",", "\uff0c", "\u060c", "\u3001"}
_FIX = (
    "Check that text and alphabet are of one language, and write numbers as words. "
    "--merge_characters writes one letter as another."
)


@dataclass(frozen=True)
class Corpus:
    words: list[str]  # as `number_words` orders them
    tokens: np.ndarray  # sentence after sentence, each between <s> and </s>; left-out words are <unk>
    sentences: int
    sentence_hashes: np.ndarray  # distinct and sorted

    @property
    def running_words(self) -> int:
        return len(self.tokens) - 2 * self.sentences


@dataclass(frozen=True, eq=False)
class Transcripts:
    """Sentences that are already read and spelt, in the place of a TextFile."""

    path: str
    sentences: Sequence[str]
    lists_clips = True

    def __iter__(self) -> Iterator[str]:
        return iter(self.sentences)

    def notes(self) -> list[str]:
        return []


Source = TextFile | Transcripts


def _punctuation_of(alphabet: Alphabet) -> str:
    return "".join(label for label in alphabet.labels if unicodedata.category(label[0]) in ("Po", "Pd", "Pi", "Pf"))


def _is_punctuated(alphabet: Alphabet) -> bool:
    """Does the network write punctuation? In an alphabet without a comma, any mark is a letter."""
    return bool(_COMMAS.intersection(alphabet.labels))


class Speller:
    """The text rules that an alphabet needs. What it can spell stays as it is, unless --normalize_text is given."""

    def __init__(self, alphabet: Alphabet, options: TextOptions, sample: Sequence[str]) -> None:
        self._alphabet, self._asked = alphabet, TextRules(options, alphabet.labels, sample=sample)
        self._characters, self._normalized = set("".join(alphabet.labels)), 0
        keep = options.keep_characters
        if _is_punctuated(alphabet):
            keep += _punctuation_of(alphabet).replace("'", "")
        capitals, small = ("".join(filter(test, alphabet.labels)) for test in (str.isupper, str.islower))
        writes_both_cases = len(small) / 2 < len(capitals) <= 4 * len(small)
        self._shouts = writes_both_cases and "".join(sample).isupper()  # as LibriSpeech's text and models do
        if writes_both_cases and not self._shouts:
            keep += capitals
        needed = dataclasses.replace(options, normalize_text=True, keep_characters=keep, merge_characters="")
        self._needed = None if options.normalize_text else TextRules(needed, alphabet.labels, sample=sample)

    def apply(self, written: str) -> str:
        result = self._asked.apply(written)
        if self._needed and not self._alphabet.bytes_mode and (self._shouts or not self._characters.issuperset(result)):
            unspellable, result = result, self._needed.apply(result)
            self._normalized += result != unspellable
        return result

    def notes(self) -> list[str]:
        if not (self._needed and self._normalized):
            return self._asked.notes()
        changed = count(self._normalized, "sentence")
        summary = f"Normalised {changed}, to match their case and punctuation to {self._alphabet.origin}."
        return [summary, *self._asked.notes(), *self._needed.notes()]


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


def _tokenizer(
    samples: dict[Source, list[str]], alphabet: Alphabet, keep_spaces: bool, closed: bool
) -> Callable[[str], Sequence[str]]:
    """Sentence -> the model's words. In bytes mode each character, the space included, is one.

    Chinese or Thai text may be spaced in any way, and the network's transcripts in another. A model of their
    characters, without the space, suits both: beam search then leaves spaces to the network.
    """
    if alphabet.space is None:
        return lambda sentence: spacing.split_labels(sentence, alphabet)
    unspaced = [file for file, sample in samples.items() if spacing.is_mostly_unspaced("".join(sample))]
    if alphabet.bytes_mode:
        if keep_spaces or all(file.lists_clips for file in unspaced):
            return list
        log.info(
            "Spaces are optional in this script, so the scorer leaves them to the network. DeepSpeech's own clients "
            "will write none with it: if they must, add --keep_spaces."
        )
        return lambda sentence: sentence.replace(" ", "")
    if unsegmented := [file.path for file in unspaced if not spacing.has_spaced_words(samples[file])]:
        log.log(
            logging.WARNING if closed else logging.INFO,
            "%s has no spaces between its words, so the scorer models characters, and leaves spaces to the network. "
            "DeepSpeech's own clients cannot use it so: they need --bytes_output_mode.",
            unsegmented[0],
        )
        return spacing.split_characters
    if unspaced and not any(file.lists_clips for file in unspaced):
        log.info(
            "%s has spaces in a script that needs none. If the network's transcripts have none, add the training "
            "CSV to --text, and the scorer will follow it.",
            unspaced[0].path,
        )
    return str.split


def read_corpus(
    options: ScorerOptions,
    alphabet: Alphabet,
    text_options: TextOptions,
    transcripts: Transcripts | None = None,
    held_out: Iterable[str] = (),
) -> Corpus:
    """`transcripts` add to `options.text`, and `held_out` sentences to `options.exclude_files`."""
    if options.closed_vocabulary:
        require_space(alphabet)
    marks_that_spell = text_options.keep_characters + text_options.merge_characters.replace(",", "")
    if not _is_punctuated(alphabet):
        marks_that_spell += _punctuation_of(alphabet).replace(".", "")
    sources: list[Source] = [transcripts] if transcripts else []
    sources += [TextFile(path, marks_that_spell) for path in options.text]
    samples = {file: list(itertools.islice(file, 100 + SAMPLE_LINES // len(sources))) for file in sources}
    sample = [sentence for sentences in samples.values() for sentence in sentences]
    speller = Speller(alphabet, text_options, sample)
    tokenize = _tokenizer(samples, alphabet, options.keep_spaces, options.closed_vocabulary)
    uncounted = Speller(alphabet, text_options, sample)  # keeps the excluded files out of the notes
    excluded = set(map(sentence_hash, held_out)) | {
        sentence_hash(uncounted.apply(sentence))
        for path in options.exclude_files
        for sentence in TextFile(path, marks_that_spell)
    }

    # Numbers 0 and 1 open and close a sentence. The text cannot reach them, whatever it holds.
    numbers: dict[str, int] = defaultdict(itertools.count(2).__next__)
    stream, hashes, left_out = array("i"), array("Q"), 0
    for file in sources:
        before = len(hashes) + left_out
        for sentence in filter(None, map(speller.apply, progress(file, f"Reading {file.path}", unit="sentences"))):
            if (hashed := sentence_hash(sentence)) in excluded:
                left_out += 1
            else:
                hashes.append(hashed)
                stream.extend([0, *map(numbers.__getitem__, tokenize(sentence)), 1])
        if len(hashes) + left_out == before:
            raise UserError(f"{file.path} holds no text. Give a file with sentences in it.")
        # Among other files, one of another script would be only a few words left out.
        first_words = Counter(word for sentence in samples[file] for word in tokenize(uncounted.apply(sentence)))
        if len(sources) > 1 and not any(stored_form(word, alphabet) for word in first_words):
            report_unspellable(first_words, first_words.total(), alphabet, file.path, _FIX)
        for note in file.notes():
            log.info("%s", note)
    for note in speller.notes():
        log.info("%s", note)
    if options.exclude_files:
        log.info("Left out %s of --exclude_files.", count(left_out, "sentence"))
    elif left_out:
        log.info("The scorer's text leaves out %s of the dev and test sets.", count(left_out, "sentence"))
    if not hashes:
        raise UserError("Every sentence of --text is in --exclude_files. Give other text.")
    place = ", ".join(file.path for file in sources)
    words, tokens = _vocabulary(list(numbers), np.asarray(stream), alphabet, place, options.top_k)

    if alphabet.bytes_mode and not text_options.normalize_text:
        rules = TextRules(dataclasses.replace(text_options, normalize_text=True))
        if marked := [each for each in words if len(each) == 1 and rules.apply(f"a{each}a") != f"a{each}a"]:
            shown = " ".join(marked[:8])
            log.info("The text has capitals or punctuation (%s), which stay without --normalize_text.", shown)
    return Corpus(words, tokens, len(hashes), np.unique(hashes))


def _vocabulary(
    written: list[str], tokens: np.ndarray, alphabet: Alphabet, place: str, top_k: int
) -> tuple[list[str], np.ndarray]:
    """The words that are kept, and the tokens numbered by them. Token i + 2 stands for `written[i]`."""
    seen = Counter(dict(zip(written, np.bincount(tokens)[2:].tolist(), strict=True)))
    forms = {word: form for word in seen if word not in MARKERS and (form := stored_form(word, alphabet))}
    lost = Counter({word: times for word, times in seen.items() if word not in forms})
    report_unspellable(lost, seen.total(), alphabet, place, _FIX)
    if len(forms) > top_k:
        log.info("Keeping the %s most frequent of %s (--top_k).", f"{top_k:,}", count(len(forms), "word"))
        forms = {word: forms[word] for word in sorted(forms, key=lambda word: -seen[word])[:top_k]}
    words = number_words(list(forms.values()))
    final = {word: number for number, word in enumerate(words)}
    renumbered = [final[BEGIN], final[END], *(final[forms.get(word, UNKNOWN)] for word in seen)]
    return words, np.array(renumbered, np.int32)[tokens]
