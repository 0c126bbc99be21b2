"""DeepSpeech's .scorer file: a KenLM binary, a short trailer, and the words as an acceptor.

We may add a list of the sentences' hashes at the end. DeepSpeech's clients do not read that far.
"""

import hashlib
import math
import shutil
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deepspeech_tf import files
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.lm import fst, kenlm
from deepspeech_tf.decoding.lm.ngrams import MARKERS, NgramModel
from deepspeech_tf.errors import UserError

_TRAILER = struct.Struct("<4si?dd")  # magic, version, bytes mode, alpha, beta
_MAGIC, _VERSION = b"EIRT", 6
_HASHES_HEADER = struct.Struct("<8sQ")  # magic, and the number of 64-bit hashes that follow, in ascending order
_HASHES_MAGIC = b"SENTENC1"


@dataclass(frozen=True)
class Scorer:
    """In bytes mode each character is a "word". Otherwise each word's spelling ends with the space."""

    name: str  # for messages
    ngrams: kenlm.KenlmBinary
    words: fst.WordTree
    bytes_mode: bool
    alpha: float
    beta: float
    sentence_hashes: np.ndarray  # sorted; empty unless the file has them
    is_ours: bool  # made by build_scorer, of any release


def sentence_hash(sentence: str) -> int:
    """The same however the sentence is spaced."""
    return int.from_bytes(hashlib.blake2b(sentence.replace(" ", "").encode(), digest_size=8).digest(), "little")


def stored_form(word: str, alphabet: Alphabet) -> str | None:
    """A cleaned word as a decoder looks it up: its labels, joined. None if it cannot be spelt."""
    labels, unknown = alphabet.spell(word)
    if unknown or not 0 < len(labels) < fst.MAX_WORD_LABELS:
        return None
    return word if alphabet.bytes_mode else "".join([alphabet.labels[label] for label in labels])


def require_space(alphabet: Alphabet) -> None:
    if alphabet.space is None:
        raise UserError(
            f"A scorer needs the space to tell where words end, and {alphabet.origin} has none. Add a line "
            "with one space to it, or for a language written without spaces use --bytes_output_mode."
        )


def write_scorer(
    model: NgramModel, alphabet: Alphabet, alpha: float, beta: float, sentence_hashes: np.ndarray | None = None
) -> Iterator[bytes]:
    """The pieces of the file. Only words that are in their `stored_form` can be decoded."""
    position = 0
    for piece in kenlm.write_kenlm(model):
        position += len(piece)
        yield piece
    yield _TRAILER.pack(_MAGIC, _VERSION, alphabet.bytes_mode, alpha, beta)
    ending = "" if alphabet.bytes_mode else " "
    spellings = [
        alphabet.encode(word + ending)
        for word in model.words
        if word not in MARKERS and stored_form(word, alphabet) == word
    ]
    yield fst.write_fst(spellings, position + _TRAILER.size)
    if sentence_hashes is not None:
        yield _HASHES_HEADER.pack(_HASHES_MAGIC, len(sentence_hashes)) + sentence_hashes.astype("<u8").tobytes()


def read_scorer(data: np.ndarray, name: str) -> Scorer:
    """`data` is the file's bytes, which stay in use."""
    try:
        ngrams = kenlm.read_kenlm(data)
        if data[ngrams.end : ngrams.end + 5].tobytes() in (b"", b"<unk>"):
            raise UserError(
                f"{name} is a bare KenLM binary, without a scorer's word list. Give the ARPA file that it was "
                "made from, or make a scorer with build_scorer."
            )
        magic, version, bytes_mode, alpha, beta = kenlm.unpack(_TRAILER, data, ngrams.end)
        if magic != _MAGIC:
            raise kenlm.DamagedError("no word list follows its n-grams")
        if version != _VERSION:
            raise kenlm.DamagedError(f"it has format version {version}, not the {_VERSION} of DeepSpeech 0.7 on")
        if not (math.isfinite(alpha + beta) and alpha >= 0):
            raise kenlm.DamagedError(f"its alpha and beta are {alpha:g} and {beta:g}")
        # The list may hold words that the n-grams lack, but only in proportion to its size.
        most_arcs = 50 * len(ngrams.hashes) + min(5_000_000, 100_000 + 10 * (len(data) - ngrams.end))
        words = fst.read_fst(data, ngrams.end + _TRAILER.size, most_arcs)
        hashes, end = np.zeros(0, "<u8"), words.end
        if data[end : end + len(_HASHES_MAGIC)].tobytes() == _HASHES_MAGIC:
            _, sentences = kenlm.unpack(_HASHES_HEADER, data, end)
            hashes = kenlm.section(data, end + _HASHES_HEADER.size, sentences, "<u8")
            end += _HASHES_HEADER.size + hashes.nbytes
    except kenlm.DamagedError as error:
        raise UserError(
            f"{name} cannot be read as a scorer: {error}. Download it again, or make one with build_scorer."
        ) from None
    return Scorer(name, ngrams, words, bytes_mode, alpha, beta, hashes, words.is_ours and end == len(data))


def _is_our_scorer(path: Path) -> bool:
    try:
        return read_scorer(np.memmap(path, mode="r"), str(path)).is_ours
    except (UserError, OSError):
        return False


SCORER_FILE = files.Kind("scorer", is_unrecorded_ours=_is_our_scorer)


def store_weights(path: str, alpha: float, beta: float, output: str) -> None:
    """Write a copy of a .scorer file that differs only in alpha and beta. `output` may be the file itself."""
    writing = files.overwrite(path) if output == path else files.atomic_write(output, SCORER_FILE)
    with writing as copy, open(path, "rb") as original:
        scorer = read_scorer(np.memmap(original, mode="r"), path)
        original.seek(0)
        shutil.copyfileobj(original, copy, 1 << 20)
        copy.seek(scorer.ngrams.end)
        copy.write(_TRAILER.pack(_MAGIC, _VERSION, scorer.bytes_mode, alpha, beta))
