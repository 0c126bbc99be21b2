"""A path -> a scorer, from a .scorer or an ARPA file."""

import itertools
import mmap
import re
from collections import Counter

from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.config.scorer import DEFAULT_ALPHA, DEFAULT_BETA, Weights
from deepspeech_tf.console import count, log
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.spelling import SAMPLE_LINES
from deepspeech_tf.decoding.lm import arpa, kenlm
from deepspeech_tf.decoding.lm.corpus import Speller, report_unspellable
from deepspeech_tf.decoding.lm.ngrams import MARKERS, NgramModel
from deepspeech_tf.decoding.lm.scorer import Scorer, read_scorer, require_space, stored_form, write_scorer
from deepspeech_tf.decoding.spacing import is_mostly_unspaced
from deepspeech_tf.errors import UserError

# What SRILM, HTK, Kaldi and Sphinx put in a vocabulary besides words.
_NOT_A_WORD = re.compile(r"-pau-|![A-Z_]+|#\d+|<.+>|\[.+\]|\+\+.+\+\+")


def _respell(listed: list[str], alphabet: Alphabet, options: TextOptions, path: str) -> list[str]:
    """An ARPA file's vocabulary in the alphabet's spelling, as far as it has one."""
    words = [word for word in listed if word not in MARKERS and not _NOT_A_WORD.fullmatch(word)]
    if not words:
        raise UserError(f"{path} holds no words. Make a scorer from text with build_scorer.")
    longest = max(words, key=len)
    if alphabet.bytes_mode and len(longest) > 1:
        raise UserError(
            f'{path} is a model of words, such as "{longest[:40]}", but a bytes-mode network needs one of single '
            "characters. Make one with build_scorer --bytes_output_mode."
        )
    if not alphabet.bytes_mode and len(longest) == 1 and not is_mostly_unspaced("".join(words)):
        log.warning("%s is a model of single characters, so each will be written as a word.", path)

    speller = Speller(alphabet, options, words[:: 1 + len(words) // SAMPLE_LINES])
    spelt, unspellable = {}, Counter[str]()
    for word in words:
        form = stored_form(speller.apply(word), alphabet)
        if form is None or " " in form:
            unspellable[word] = 1
        elif form != word:
            spelt[word] = form
    report_unspellable(unspellable, len(words), alphabet, path, "Use a model of the network's language.")
    if spelt:
        examples = ", ".join(f'"{word[:30]}" as "{form[:30]}"' for word, form in itertools.islice(spelt.items(), 3))
        changed = count(len(spelt), "word")
        log.info("%s: matched the case and punctuation of %s to %s: %s.", path, changed, alphabet.origin, examples)
    return [spelt.get(word, word) for word in listed]


def arpa_for(path: str, alphabet: Alphabet, options: TextOptions) -> NgramModel:
    require_space(alphabet)
    return arpa.read_arpa(path, lambda listed: _respell(listed, alphabet, options, path))


def load_scorer(path: str, alphabet: Alphabet) -> Scorer:
    """The kind of file is told by its content. An ARPA file has no word list: `alphabet` spells one."""
    head = arpa.first_bytes(path, 64)
    if head.startswith(kenlm.MAGIC):
        with open(path, "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return read_scorer(mapped, path)
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the scorer itself. Fetch that with: git lfs pull")
    try:
        is_arpa, cause = arpa.is_arpa(path), ""
    except UserError as error:
        is_arpa, cause = False, f"\nRead as text: {error}"
    if not is_arpa:
        raise UserError(
            f"{path} is {'neither a .scorer nor an ARPA file in UTF-8' if head else 'empty'}. If it was downloaded, "
            f"download it again. To make a scorer from plain text, use build_scorer.{cause}"
        )
    model = arpa_for(path, alphabet, TextOptions())
    scorer = read_scorer(write_scorer(model, alphabet, Weights(DEFAULT_ALPHA, DEFAULT_BETA)), path)
    log.info(
        f"%s is an ARPA file, which stores no alpha and beta: they are {DEFAULT_ALPHA} and {DEFAULT_BETA} "
        "unless you set them.",
        path,
    )
    return scorer
