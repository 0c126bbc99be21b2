"""How much better a clip's audio fits another transcript than its own, and in what way.

A weak model mishears letters all over a clip, so the loss alone says little. A wrong transcript differs by whole words
in one place. So the score is the most that the best alignment gains from one edit: dropping some of the words, or
leaving a stretch of speech between two words unwritten. It is in nats. Only a text that is wrong throughout is
found by the misfit of the whole.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.inference.confidence import softmax, word_spans

OTHER_TEXT, MISSING, ADDED, CUT = "another clip's text", "words missing", "words added", "audio cut short"

_WORST_FRAME = -12.0  # the most that one frame can count against a label, however sure the model is
_EDGE_S = 0.25  # speech this close to an end of the audio may go on beyond it
_OTHER_TEXT_CER = 0.6


class Mismatch(NamedTuple):
    score: float
    reason: str
    detail: str
    heard: str
    misfit: float  # of the whole transcript, against what is heard


class _Edit(NamedTuple):
    gain: float
    start: int
    stop: int


def _best_paths(scores: np.ndarray, labels: Sequence[int], places: np.ndarray) -> np.ndarray:
    """Viterbi. [frames + 1, places]: the best score with which the first so many frames spell `labels[:place]`."""
    states = np.full(2 * len(labels) + 1, scores.shape[1] - 1)
    states[1::2] = labels
    jump = np.where(states != np.roll(states, 2), 0, -np.inf)  # over the blank between two different labels
    best = np.full(len(states) + 2, -np.inf)  # with two impossible states in front
    best[2] = 0
    result = np.empty((len(scores) + 1, len(places)), np.float32)
    result[0] = best[2 * places + 2]
    for frame, row in enumerate(scores, 1):
        best[2:] = np.maximum(np.maximum(best[2:], best[1:-1]), best[:-2] + jump) + row[states]
        result[frame] = np.maximum(best[2 * places + 1], best[2 * places + 2])
    return result


def _best_gap(before: np.ndarray, after: np.ndarray, fit: float) -> _Edit:
    """The best of before[row, start] + after[row, stop], where start <= stop."""
    totals = np.maximum.accumulate(before, axis=1) + after
    row, stop = np.unravel_index(totals.argmax(), totals.shape)
    start = stop - before[row, stop::-1].argmax()  # the shortest of equal gaps
    return _Edit(float(totals[row, stop]) - fit, int(start), int(stop))


def judge(logits: np.ndarray, transcript: str, alphabet: Alphabet, frame_s: float) -> Mismatch:
    """logits [frames, classes] must have room for the transcript, and come from a model that never learnt the clip."""
    spelt = alphabet.encode(transcript)
    words = word_spans(spelt, alphabet)
    labels = [label for word in words for label in spelt[word.start : word.stop]]
    places = np.cumsum([0, *(word.stop - word.start for word in words)])
    probs = softmax(logits)
    if alphabet.space is not None:  # where words part is a matter of spelling, so a space counts as a blank
        probs[:, -1] += probs[:, alphabet.space]
        probs[:, alphabet.space] = 0
    # Against each frame's likeliest label, so that frames which are left to the model cost nothing.
    scores = np.log(np.maximum(probs / probs.max(axis=1, keepdims=True), np.exp(_WORST_FRAME)))
    before = _best_paths(scores, labels, places)
    after = _best_paths(scores[::-1], labels[::-1], len(labels) - places)[::-1]
    fit = float(before[-1, -1])
    dropped, unwritten = _best_gap(before, after, fit), _best_gap(before.T, after.T, fit)

    greedy = GreedyDecoder(alphabet)
    heard = greedy.decode(logits)
    found = functools.partial(Mismatch, max(dropped.gain, unwritten.gain, 0.0), heard=heard, misfit=-fit)
    if _differs_throughout(transcript, heard):
        return found(OTHER_TEXT, "little of the transcript is heard")
    if unwritten.gain > dropped.gain:
        spoken = np.flatnonzero(scores[unwritten.start : unwritten.stop, -1] < 0) + unwritten.start
        first, last = (spoken[0], spoken[-1] + 1) if len(spoken) else unwritten[1:]
        detail = f'"{greedy.decode(logits[first:last])}" is heard at {first * frame_s:.1f} s, but not written'
        return found(MISSING, detail)
    if dropped.start == dropped.stop:
        return found("", "")
    unheard = alphabet.decode(spelt[words[dropped.start].start : words[dropped.stop - 1].stop])
    speech, edge = scores[:, -1] < 0, max(1, round(_EDGE_S / frame_s))
    is_cut = (dropped.stop == len(words) and speech[-edge:].any()) or (dropped.start == 0 and speech[:edge].any())
    return found(CUT if is_cut else ADDED, f'"{unheard}" is written, but not heard')


def against_usual(found: Mismatch, usual_misfit: float) -> Mismatch:
    """With the higher of two scores: its own, and half of the misfit beyond what a clip of its length usually has."""
    excess = (found.misfit - usual_misfit) / 2
    if excess <= found.score:
        return found
    if found.reason == OTHER_TEXT:
        return found._replace(score=excess)
    return found._replace(score=excess, reason="words differ", detail="")


def _differs_throughout(transcript: str, heard: str) -> bool:
    """Even if the longer text is granted its extra letters."""
    shorter, longer = sorted([len(transcript), len(heard)])
    return Levenshtein.distance(transcript, heard) - (longer - shorter) > _OTHER_TEXT_CER * shorter
