"""The spellings that a beam search may follow, and the check that a scorer's words fit an alphabet."""

from dataclasses import dataclass

import numpy as np

from deepspeech_tf.console import count, log
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.lm.fst import WordTree
from deepspeech_tf.decoding.lm.scorer import Scorer, letter_names, require_space
from deepspeech_tf.decoding.spacing import UNSPACED
from deepspeech_tf.errors import UserError

# `word` is the n-gram model's number for the word that the arc completes, or -1 if it completes none.
ARC = np.dtype([("label", np.int32), ("target", np.int32), ("word", np.int32)])

_REBUILD = "Use a scorer made for this alphabet: build_scorer makes one from plain text."


@dataclass(frozen=True)
class Lexicon:
    """The arcs that leave state s are `arcs[first_arcs[s] : first_arcs[s + 1]]`. Words start at state 0."""

    first_arcs: np.ndarray
    arcs: np.ndarray
    by_character: bool = False  # is each Chinese or Thai character a word, with no space after it?


def free_lexicon(alphabet: Alphabet) -> Lexicon:
    """Any label may follow any other."""
    arcs = np.array([(label, 0, -1) for label in range(alphabet.blank)], ARC)
    return Lexicon(np.array([0, len(arcs)], np.int32), arcs)


def _spell(tree: WordTree, alphabet: Alphabet) -> list[str]:
    """The tree's words, as the n-gram model must know them."""
    letters, prefixes = letter_names(alphabet), [""]
    for source, label in zip(tree.sources.tolist(), tree.labels.tolist(), strict=True):
        prefixes.append(prefixes[source] + letters[label])
    words = [prefixes[arc + 1] for arc in np.flatnonzero(tree.ends_word).tolist()]
    if alphabet.bytes_mode:
        return [word.encode("latin-1").decode(errors="replace") for word in words]
    if alphabet.space is None:
        return words
    # The last label must be the space. If it is a letter here, the word keeps it and a mark that none has.
    return [word[:-1] if word.endswith(" ") else f"{word}\t" for word in words]


def _label_counts(tree: WordTree, arcs: np.ndarray, classes: int) -> np.ndarray:
    """How often each label occurs in the words that end with these arcs."""
    counts = np.zeros(classes, np.int64)
    while len(arcs):
        counts += np.bincount(tree.labels[arcs], minlength=classes)
        arcs = tree.sources[arcs] - 1
        arcs = arcs[arcs >= 0]
    return counts


def _check_mode(scorer: Scorer, alphabet: Alphabet) -> None:
    if scorer.bytes_mode and not alphabet.bytes_mode:
        raise UserError(
            f"{scorer.name} is a bytes-mode scorer, but the model predicts the letters of {alphabet.origin}. "
            + _REBUILD
        )
    if alphabet.bytes_mode and not scorer.bytes_mode:
        raise UserError(
            f"{scorer.name} is a scorer of words, but the model predicts bytes (--bytes_output_mode). "
            "Make one for it with build_scorer --bytes_output_mode."
        )
    if not scorer.letters:
        require_space(alphabet)


def _word_numbers(scorer: Scorer, alphabet: Alphabet) -> np.ndarray:
    """Each word's number in the n-grams. A scorer stores no alphabet, so this is also the test of one."""
    tree, misfit = scorer.words, f"{scorer.name} does not fit {alphabet.origin}"
    if tree.labels.max() >= alphabet.blank:
        raise UserError(
            f"{misfit}: it needs {tree.labels.max() + 1} labels or more, and the alphabet has {alphabet.blank}. "
            + _REBUILD
        )
    words = _spell(tree, alphabet)
    numbers = scorer.ngrams.word_numbers(words)
    if not len(numbers):
        raise UserError(f"{scorer.name} holds no words. {_REBUILD}")
    lacking = np.flatnonzero(numbers == 0)
    if len(lacking):
        examples = ", ".join(f'"{words[index].strip()}"' for index in lacking[:: 1 + len(lacking) // 4])
        found = f"{len(lacking):,} of its {count(len(words), 'word')} are not in its own n-grams, such as {examples}"
        # Two swapped letters spoil few words, but nearly all that hold them.
        ends = np.flatnonzero(tree.ends_word)
        in_lacking, in_all = (_label_counts(tree, arcs, alphabet.blank) for arcs in (ends[lacking], ends))
        if len(lacking) > len(words) / 2 or (in_lacking > 0.9 * in_all).any():
            raise UserError(
                f"{misfit}: spelt with that alphabet, {found}. It was made for other letters, or for another "
                f"order of them. {_REBUILD}"
            )
        log.warning("%s: %s. They will not be written.", scorer.name, found)
    return numbers


def _end_words_at_characters(tree: WordTree, arcs: np.ndarray, alphabet: Alphabet) -> bool:
    """If the words are single Chinese or Thai characters, let them end without a space. Returns whether they are."""
    is_unspaced = np.array([bool(UNSPACED.match(label)) for label in alphabet.labels])
    unspaced_ends = np.flatnonzero(tree.ends_word & (tree.sources > 0) & is_unspaced[tree.labels[tree.sources - 1]])
    last_letters = tree.sources[unspaced_ends] - 1  # the arcs before the words' spaces
    is_single = tree.sources[last_letters] == 0
    if is_single.sum() <= 0.95 * len(is_single):
        return False
    arcs["word"][last_letters[is_single]] = arcs["word"][unspaced_ends[is_single]]
    arcs["target"][last_letters[is_single]] = 0
    return True


def scorer_lexicon(scorer: Scorer, alphabet: Alphabet) -> Lexicon:
    """Raises UserError if the scorer was not made for this alphabet."""
    _check_mode(scorer, alphabet)
    tree = scorer.words
    arcs = np.full(len(tree.labels), -1, ARC)
    arcs["label"] = tree.labels
    arcs["target"] = np.where(tree.ends_word, 0, np.arange(1, len(arcs) + 1))
    arcs["word"][tree.ends_word] = _word_numbers(scorer, alphabet)
    first_arcs = np.searchsorted(tree.sources, np.arange(len(arcs) + 2)).astype(np.int32)
    if alphabet.space is None:
        return Lexicon(first_arcs, arcs, by_character=True)
    by_character = not alphabet.bytes_mode and _end_words_at_characters(tree, arcs, alphabet)
    if (alphabet.bytes_mode or by_character) and alphabet.space not in tree.labels[: first_arcs[1]]:
        # A model of characters that lacks the space lets it pass unscored, so that the network decides.
        arcs = np.concatenate([np.array([(alphabet.space, 0, -1)], ARC), arcs])
        first_arcs[1:] += 1
    return Lexicon(first_arcs, arcs, by_character)


def word_shapes(alphabet: Alphabet, by_character: bool) -> np.ndarray:
    """Where any word ends, be it in the lexicon or not. See `kernels.Speller`."""
    if alphabet.bytes_mode:  # the shape is the number of bytes that the character still needs
        shapes = np.full((4, 256), -1, np.int32)
        shapes[0, :0x80], shapes[0, 0xC2:0xE0], shapes[0, 0xE0:0xF0], shapes[0, 0xF0:0xF5] = range(4)
        shapes[1:, 0x80:0xC0] = np.arange(3)[:, None]
        return shapes[:, 1:].copy()
    ends = [
        alphabet.space in (None, index) or (by_character and bool(UNSPACED.match(label)))
        for index, label in enumerate(alphabet.labels)
    ]
    return np.tile(np.logical_not(ends).astype(np.int32), (2, 1))
