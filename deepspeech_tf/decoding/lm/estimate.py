"""Interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998), as KenLM's lmplz computes it."""

from dataclasses import dataclass

import numpy as np

from deepspeech_tf.console import log, progress
from deepspeech_tf.decoding.lm.ngrams import BEGIN, Level, NgramModel

# For counts of 0, 1, 2 and more. These are the values of lmplz --discount_fallback.
_FALLBACK_DISCOUNTS = np.array([0.0, 0.5, 1.0, 1.5])


@dataclass(frozen=True)
class _Counted:
    """The distinct n-grams of one length."""

    keys: np.ndarray  # see Level
    counts: np.ndarray
    contexts: np.ndarray  # the index, one level down, of the n-gram without its last word


def _count(tokens: np.ndarray, size: int, begin: int, order: int) -> list[_Counted]:
    levels = [_Counted(np.arange(size), np.bincount(tokens, minlength=size), np.zeros(size, np.int32))]
    ending = tokens  # at each position, the index of the n-gram that ends there
    ends = np.arange(len(tokens), dtype=np.int32)
    for length in progress(range(2, order + 1), "Counting n-grams", order - 1, "lengths"):
        ends = ends[tokens[ends - (length - 2)] != begin]  # no n-gram reaches back past <s>
        if not len(ends):
            break
        keys = ending[ends].astype(np.int64) * size + tokens[ends - (length - 1)]
        ranked = keys.argsort()
        keys, ranked = keys[ranked], ends[ranked]
        is_new = np.concatenate([[True], keys[1:] != keys[:-1]])
        firsts = np.flatnonzero(is_new)
        counts = np.diff(firsts, append=len(keys)).astype(np.int32)
        levels.append(_Counted(keys[firsts], counts, ending[ranked[firsts] - 1]))
        ending = np.empty_like(tokens)
        ending[ranked] = np.cumsum(is_new, dtype=np.int32) - 1
    return levels


def _discounts(counts: np.ndarray) -> np.ndarray | None:
    """What is taken from a count of 0, 1, 2 and more. None if the counts give no usable estimate."""
    seen = np.bincount(np.minimum(counts, 5), minlength=6)
    if not seen[1:4].all():
        return None
    times = np.arange(1, 4)
    discounts = times - (times + 1) * seen[1] / (seen[1] + 2 * seen[2]) * seen[2:5] / seen[1:4]
    return np.concatenate([[0.0], discounts]) if (discounts > 0).all() else None


def estimate(words: list[str], tokens: np.ndarray, order: int, prune_count: int = 0, quiet: bool = False) -> NgramModel:
    """`tokens` are int32 indices into `words`: sentence after sentence, each between <s> and </s>.

    Sequences that hold <unk> are left out, as are those of three words or more that occur at most
    `prune_count` times. Their probability goes to the shorter sequences, so each context still sums to 1.
    """
    size, begin = len(words), words.index(BEGIN)
    counted = _count(tokens, size, begin, order)
    levels: list[Level] = []
    fallbacks = []
    # Of the level below, which for unigrams is the uniform distribution over all but <s>:
    lower_probs, lower_kept = np.array([1 / (size - 1)]), np.array([True])
    for length in range(1, len(counted) + 1):
        grams = counted.pop(0)
        suffixes, first_words = np.divmod(grams.keys, size)

        counts = grams.counts
        if counted:  # below the top, what counts is how many different words come before
            left_words = np.bincount(counted[0].keys // size, minlength=len(counts))
            counts = np.where(first_words == begin, counts, left_words)
        if length == 1:
            counts[begin] = 0  # never predicted
        discounts = _discounts(counts)
        if discounts is None:
            fallbacks.append(f"{length}-grams")
            discounts = _FALLBACK_DISCOUNTS

        kept = np.ones(len(counts), bool)
        if length > 1:
            kept = lower_kept[suffixes] & lower_kept[grams.contexts]
        if length == 2:
            kept &= (suffixes != 0) & (first_words != 0)
        if length > 2:
            kept &= grams.counts > prune_count

        retained = (counts - discounts[np.minimum(counts, 3)]) * kept
        totals = np.maximum(np.bincount(grams.contexts, counts, len(lower_probs)), 1)
        backoffs = 1 - np.bincount(grams.contexts, retained, len(lower_probs)) / totals
        probs = retained / totals[grams.contexts] + backoffs[grams.contexts] * lower_probs[suffixes]
        if length == 1:
            probs[begin] = 1
        elif length > 2 and not kept.any():
            break
        else:
            levels[-1].backoffs[:] = np.log10(backoffs[lower_kept])

        keys = (np.cumsum(lower_kept) - 1)[suffixes[kept]] * size + first_words[kept]
        levels.append(Level(keys, np.log10(probs[kept]).astype(np.float32), np.zeros(len(keys), np.float32)))
        lower_probs, lower_kept = probs, kept
    if fallbacks and not quiet:
        log.info(
            "The text is too small or too repetitive to estimate the smoothing of %s, so it is the standard one.",
            ", ".join(fallbacks),
        )
    return NgramModel(words, levels)
