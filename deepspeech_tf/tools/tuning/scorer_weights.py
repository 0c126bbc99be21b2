"""Choosing a scorer's alpha and beta on the dev set, from logits that are computed once.

On a small dev set the count of errors is a staircase: many pairs tie, and the lowest is often an accident of a clip or
two. So we take the middle of the region where it is low.
"""

import copy
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from scipy.stats import qmc

from deepspeech_tf.config.tune import WEIGHT_TRIALS, TuneOptions
from deepspeech_tf.console import count, duration, log, progress
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.beam import BeamDecoder
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.devices.machine import usable_cores
from deepspeech_tf.inference import scoring

SEARCH_BEAM_WIDTH = 128
_NEIGHBOURS = 4
_FEW_WORDS = 200
_EDGE = 0.1  # of a range

Weights = tuple[float, float]  # alpha, beta
Clips = Sequence[tuple[str, np.ndarray]]  # each clip's transcript, and its logits [frames, classes]


@dataclass(frozen=True)
class Choice:
    objective: str
    old: Weights
    new: Weights
    greedy: float  # error rates on the dev set
    before: float
    after: float


def choose(clips: Clips, decoder: BeamDecoder, options: TuneOptions, search_width: int) -> Choice:
    """Search with a beam of `search_width`, then judge the old and the new weights with the decoder's own."""
    objective = options.objective or ("cer" if decoder.alphabet.bytes_mode or decoder.lexicon.by_character else "wer")
    unit = "char" if objective == "cer" else "word"
    length = sum(len(text) if objective == "cer" else len(text.split()) for text, _ in clips)
    if length < _FEW_WORDS:
        log.warning("The dev set is so small that the choice will be a rough one. %d words would do.", _FEW_WORDS)
    low, high = np.array([0, options.lm_beta_min]), np.array([options.lm_alpha_max, options.lm_beta_max])
    trials, old = options.n_trials or WEIGHT_TRIALS, (decoder.model.alpha, decoder.model.beta)

    with ThreadPoolExecutor(usable_cores()) as pool:  # the search releases the GIL

        def errors(used: Decoder) -> int:
            results = pool.map(lambda clip: scoring.score_clip("", clip[0], used.decode(clip[1]), 0.0), clips)
            return sum(getattr(result, f"{unit}_distance") for result in results)

        def errors_at(alpha: float, beta: float, width: int = search_width) -> int:
            return errors(_variant(decoder, _rounded(alpha, beta), width))

        decoder.decode(clips[0][1][:1])  # compiles the search, which must not count as its pace
        started = time.monotonic()
        before = errors(decoder)
        expected = duration((time.monotonic() - started) * (1 + trials * search_width / decoder.width))
        job = f"{count(trials, 'pair')} of weights on {count(len(clips), 'clip')} at beam width {search_width}"
        log.info("Trying %s. That will take about %s.", job, expected)
        new = _rounded(*find_middle(errors_at, low, high, trials))
        after = errors_at(*new, decoder.width)
        greedy = errors(GreedyDecoder(decoder.alphabet))
    if after > before:
        log.info("The pair found, %g and %g, does worse than the present one: %.2f%%.", *new, 100 * after / length)
        new, after = old, before
    elif after < before:
        _warn_of_edges(new, low, high)
    if after >= greedy:
        log.warning("The scorer does no better than greedy decoding here. It needs more text, or a better model.")
    return Choice(objective, old, new, greedy / length, before / length, after / length)


def _rounded(alpha: float, beta: float) -> Weights:
    """So that what is printed, stored and measured is one and the same."""
    return round(float(alpha), 3), round(float(beta), 3)


def _variant(decoder: BeamDecoder, weights: Weights, width: int) -> BeamDecoder:
    """A copy that shares the lexicon, which takes long to build for a large scorer."""
    variant = copy.copy(decoder)
    variant.model, variant.width = decoder.model._replace(alpha=weights[0], beta=weights[1]), width
    return variant


def _warn_of_edges(weights: Weights, low: np.ndarray, high: np.ndarray) -> None:
    alpha, beta = (np.array(weights) - low) / (high - low)
    for flag, gap in {"lm_alpha_max": 1 - alpha, "lm_beta_max": 1 - beta, "lm_beta_min": beta}.items():
        if gap < _EDGE:
            log.warning("The choice lies near --%s, so a better one may lie beyond. Widen it and run again.", flag)


def find_middle(errors_at: Callable[[float, float], int], low: np.ndarray, high: np.ndarray, trials: int) -> np.ndarray:
    """The best point [2] to use between the corners `low` and `high`.

    Half of the trials cover the whole box evenly, and the rest the part of it that looks good.
    """
    spread = qmc.Halton(2, scramble=False).random(trials + 1)[1:]  # the first would be a corner
    survey = math.ceil(trials / 2)
    margin = 0.75 / math.sqrt(survey)  # the good region may reach almost to the next point tried
    start, end = np.zeros(2), np.ones(2)
    points, errors = np.zeros((trials, 2)), np.zeros(trials)  # in the unit square
    for trial in progress(range(trials), "Trying weights", trials, "pairs"):
        if trial == survey:
            good = points[:survey][_good(points[:survey], errors[:survey])]
            start, end = np.maximum(good.min(axis=0) - margin, 0), np.minimum(good.max(axis=0) + margin, 1)
        points[trial] = start + spread[trial] * (end - start)
        errors[trial] = errors_at(*(low + points[trial] * (high - low)))
    good = points[_good(points, errors)]
    # A point that was tried, since the centre of a curved region can lie outside it.
    middle = good[np.linalg.norm(good - good.mean(axis=0), axis=1).argmin()]
    return low + middle * (high - low)


def _good(points: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Which points are as good as the best, within half the chance variation of such a count."""
    distances = np.linalg.norm(points[:, None] - points[None], axis=2)
    around = np.median(errors[distances.argsort(axis=1)[:, : min(_NEIGHBOURS, len(points) // 4) + 1]], axis=1)
    # A point counts for no better than its surroundings, which takes the luck out.
    steady = np.maximum(errors, around)
    return steady <= steady.min() + math.sqrt(steady.min()) / 2
