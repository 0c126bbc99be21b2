"""A path -> a scorer, from a .scorer or an ARPA file."""

import mmap
from collections import Counter

import numpy as np

from deepspeech_tf.config.scorer import DEFAULT_ALPHA, DEFAULT_BETA
from deepspeech_tf.console import log
from deepspeech_tf.data import text
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.lm import arpa, kenlm
from deepspeech_tf.decoding.lm.corpus import report_unspellable
from deepspeech_tf.decoding.lm.lines import first_bytes
from deepspeech_tf.decoding.lm.ngrams import MARKERS, NgramModel
from deepspeech_tf.decoding.lm.scorer import Scorer, read_scorer, require_space, stored_form, write_scorer
from deepspeech_tf.errors import UserError


def _respell(listed: list[str], alphabet: Alphabet, path: str) -> list[str]:
    """An ARPA file's vocabulary in the alphabet's spelling, as far as it has one."""
    words = [word for word in listed if word not in MARKERS]
    if not words:
        raise UserError(f"{path} holds no words. Make a scorer from text with build_scorer.")
    longest = max(words, key=len)
    if alphabet.bytes_mode and len(longest) > 1:
        raise UserError(
            f'{path} is a model of words, such as "{longest[:40]}", but a bytes-mode network needs one of single '
            "characters. Make one with build_scorer --bytes_output_mode."
        )
    if not alphabet.bytes_mode and len(longest) == 1:
        log.warning("%s is a model of single characters, so each will be written as a word.", path)
    lower = all(word == word.upper() for word in words) and not any(map(str.isupper, alphabet.labels))
    lower = lower and not alphabet.bytes_mode and any(map(str.isupper, words))
    if lower:
        log.info("%s is in capitals and %s is not, so its words are lower-cased.", path, alphabet.origin)

    taken, spelt, unspellable = set(listed), {}, Counter[str]()
    for word in words:
        form = stored_form(text.clean(word.lower() if lower else word), alphabet)
        if form is None or " " in form:
            unspellable[word] = 1
        elif form not in taken:
            taken.add(form)
            spelt[word] = form
    report_unspellable(unspellable, len(words), alphabet, path, "Use a model of the network's language.")
    return [spelt.get(word, word) for word in listed]


def arpa_for(path: str, alphabet: Alphabet) -> NgramModel:
    require_space(alphabet)
    return arpa.read_arpa(path, lambda listed: _respell(listed, alphabet, path))


def load_scorer(path: str, alphabet: Alphabet) -> Scorer:
    """The kind of file is told by its content. An ARPA file has no word list: `alphabet` spells one."""
    head = first_bytes(path, 64)
    if head.startswith(kenlm.MAGIC):
        with open(path, "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return read_scorer(np.frombuffer(mapped, np.uint8), path)
    if arpa.is_arpa(path):
        pieces = write_scorer(arpa_for(path, alphabet), alphabet, DEFAULT_ALPHA, DEFAULT_BETA)
        scorer = read_scorer(np.frombuffer(b"".join(pieces), np.uint8), path)
        log.info(
            "%s is an ARPA file, which stores no alpha and beta: they are %g and %g unless you set them.",
            *(path, DEFAULT_ALPHA, DEFAULT_BETA),
        )
        return scorer
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the scorer itself. Fetch that with: git lfs pull")
    raise UserError(
        f"{path} is {'neither a .scorer nor an ARPA file in UTF-8' if head else 'empty'}. If it was downloaded, "
        "download it again. To make a scorer from plain text, use build_scorer."
    )
