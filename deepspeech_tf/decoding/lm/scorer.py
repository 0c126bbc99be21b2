"""DeepSpeech's .scorer file: a KenLM binary, a short trailer, and the words as an acceptor.

We may add a list of the sentences' hashes, and then a second KenLM binary, of letters, which lets the search spell new
words, and a third, of pairs of letters. DeepSpeech's clients do not read that far.
"""

import hashlib
import math
import shutil
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from deepspeech_tf import files
from deepspeech_tf.config.scorer import Weights
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.lm import fst, kenlm
from deepspeech_tf.decoding.lm.ngrams import MARKERS, NgramModel
from deepspeech_tf.errors import UserError

_TRAILER = struct.Struct("<4si?dd")  # magic, version, bytes mode, alpha, beta
_MAGIC, _VERSION = b"EIRT", 6
_HASHES_HEADER = struct.Struct("<8sQ")  # magic, and the number of 64-bit hashes that follow, in ascending order
_HASHES_MAGIC = b"SENTENC1"
# Magic, the last three weights, and the two fields of Tuning. The binary follows at the next multiple of 8 bytes.
_LETTERS_HEADER = struct.Struct("<8s3d64s?")
_LETTERS_MAGIC = b"LETTERS1"
_PAIRS_HEADER = struct.Struct("<8s2d")  # magic, and the two numbers of Pairs. The binary follows likewise
_PAIRS_MAGIC = b"LETPAIR1"
_PAIR_SHARE, _TEMPERATURE = 0.5, 2.0  # of a new scorer; every dev set that was tried did well with them


@dataclass(frozen=True)
class Tuning:
    """What the scorer of a run knows of it."""

    checkpoint: str = ""  # the fingerprint of the weights that it was tuned for
    helps_closed: bool = False  # does it also help DeepSpeech's clients, which write only its words?


@dataclass(frozen=True)
class Pairs:
    """Two corrections for a network that has learnt from little speech.

    It already knows which letters follow which, so a share of that is divided out of the scorer's probabilities, lest
    it count twice (Zheng et al., "An Empirical Study of Language Model Integration for Transducer based Speech
    Recognition", 2022). And it is too sure of its likeliest alignment, so alignments are summed at a temperature.
    """

    ngrams: kenlm.KenlmBinary
    share: float
    temperature: float


@dataclass(frozen=True)
class Scorer:
    """In bytes mode each character is a "word". So is each label of an alphabet without the space.

    Otherwise each word's spelling ends with the space.
    """

    name: str  # for messages
    ngrams: kenlm.KenlmBinary
    words: fst.WordTree
    bytes_mode: bool
    weights: Weights
    sentence_hashes: np.ndarray  # sorted; empty unless the file has them
    is_ours: bool  # made by build_scorer, of any release
    letters: kenlm.KenlmBinary | None  # None for a closed vocabulary
    letters_at: int  # the place of their header in the file
    tuning: Tuning
    pairs: Pairs | None  # None for a closed vocabulary, a scorer of characters, and one of an earlier release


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
            f"A closed vocabulary needs the space to tell where words end, and {alphabet.origin} has none. "
            "Make a scorer with build_scorer --text, and without --closed_vocabulary."
        )


def word_ending(alphabet: Alphabet) -> str:
    return "" if alphabet.bytes_mode or alphabet.space is None else " "


def letter_names(alphabet: Alphabet) -> Sequence[str]:
    """Each label as a word of the letters' model."""
    return [chr(label + 1) for label in range(alphabet.blank)] if alphabet.bytes_mode else alphabet.labels


def _letters_header(weights: Weights, tuning: Tuning) -> bytes:
    return _LETTERS_HEADER.pack(_LETTERS_MAGIC, *weights[2:], tuning.checkpoint.encode(), tuning.helps_closed)


def write_scorer(
    model: NgramModel,
    alphabet: Alphabet,
    weights: Weights,
    sentence_hashes: np.ndarray | None = None,
    letters: NgramModel | None = None,
    pairs: NgramModel | None = None,
) -> bytearray:
    """Only words that are in their `stored_form` can be decoded."""
    data = bytearray().join(kenlm.write_kenlm(model))
    data += _TRAILER.pack(_MAGIC, _VERSION, alphabet.bytes_mode, weights.alpha, weights.beta)
    spellings = [
        alphabet.encode(word + word_ending(alphabet))
        for word in model.words
        if word not in MARKERS and stored_form(word, alphabet) == word
    ]
    data += fst.write_fst(spellings, len(data))
    if sentence_hashes is not None:
        data += _HASHES_HEADER.pack(_HASHES_MAGIC, len(sentence_hashes)) + sentence_hashes.astype("<u8").tobytes()
    if letters is not None:
        data += _letters_header(weights, Tuning())
        data += bytes(-len(data) % 8) + b"".join(kenlm.write_kenlm(letters))
    if pairs is not None:
        data += _PAIRS_HEADER.pack(_PAIRS_MAGIC, _PAIR_SHARE, _TEMPERATURE)
        data += bytes(-len(data) % 8) + b"".join(kenlm.write_kenlm(pairs))
    return data


def _read_pairs(data: np.ndarray, start: int, letters: kenlm.KenlmBinary) -> tuple[Pairs | None, int]:
    """Also returns where they end."""
    if not (magic := data[start : start + len(_PAIRS_MAGIC)].tobytes()) or not _PAIRS_MAGIC.startswith(magic):
        return None, start
    _, share, temperature = kenlm.unpack(_PAIRS_HEADER, data, start)
    start += _PAIRS_HEADER.size
    start += -start % 8
    ngrams = kenlm.read_kenlm(data[start:])
    if not (0 <= share <= 1 and 1 <= temperature <= 10 and np.array_equal(ngrams.hashes, letters.hashes)):
        raise kenlm.DamagedError("its pairs of letters do not fit the rest")
    return Pairs(ngrams, share, temperature), start + ngrams.end


def read_scorer(content: Any, name: str) -> Scorer:
    """`content` is a buffer of the file's bytes, which stays in use."""
    data = np.frombuffer(memoryview(content).toreadonly(), np.uint8)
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
        weights, letters, letters_at, tuning, pairs = Weights(alpha, beta), None, end, Tuning(), None
        if data[end : end + len(_LETTERS_MAGIC)].tobytes() == _LETTERS_MAGIC:
            _, *more, checkpoint, helps_closed = kenlm.unpack(_LETTERS_HEADER, data, end)
            weights = Weights(alpha, beta, *more)
            if not math.isfinite(sum(weights)):
                raise kenlm.DamagedError("its weights are not numbers")
            tuning = Tuning(checkpoint.rstrip(b"\0").decode("latin-1"), helps_closed)
            end += _LETTERS_HEADER.size
            end += -end % 8
            letters = kenlm.read_kenlm(data[end:])
            pairs, end = _read_pairs(data, end + letters.end, letters)
    except kenlm.DamagedError as error:
        raise UserError(
            f"{name} cannot be read as a scorer: {error}. Download it again, or make one with build_scorer."
        ) from None
    is_ours = words.is_ours and end == len(data)
    return Scorer(name, ngrams, words, bytes_mode, weights, hashes, is_ours, letters, letters_at, tuning, pairs)


def _is_our_scorer(path: Path) -> bool:
    try:
        return read_scorer(np.memmap(path, mode="r"), str(path)).is_ours
    except (UserError, OSError):
        return False


SCORER_FILE = files.Kind("scorer", is_unrecorded_ours=_is_our_scorer)


def put_weights(file: BinaryIO, scorer: Scorer, weights: Weights, tuning: Tuning) -> None:
    """Into a file that holds a copy of the scorer."""
    file.seek(scorer.ngrams.end)
    file.write(_TRAILER.pack(_MAGIC, _VERSION, scorer.bytes_mode, weights.alpha, weights.beta))
    if scorer.letters:
        file.seek(scorer.letters_at)
        file.write(_letters_header(weights, tuning))


def store_weights(path: str, weights: Weights, output: str, tuning: Tuning | None = None) -> None:
    """Write a copy of a .scorer file that differs only in these. `output` may be the file itself."""
    writing = files.overwrite(path) if output == path else files.atomic_write(output, SCORER_FILE)
    with writing as copy, open(path, "rb") as original:
        scorer = read_scorer(np.memmap(original, mode="r"), path)
        original.seek(0)
        shutil.copyfileobj(original, copy, 1 << 20)
        put_weights(copy, scorer, weights, tuning or scorer.tuning)
