"""Choosing a scorer's weights on the dev set, from logits that are computed once.

On a small dev set the count of errors is a staircase: many settings tie, and the lowest is often an accident of a
clip or two. So we take the middle of the region where it is low. Five weights can also fit the accidents of a whole
dev set, so those move only as far as the evidence carries them.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deepspeech_tf.config.scorer import CHARACTER_WEIGHTS, OPEN_WEIGHTS, Weights
from deepspeech_tf.config.tune import WEIGHT_TRIALS, TuneOptions
from deepspeech_tf.console import log, progress
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.beam import BeamDecoder
from deepspeech_tf.decoding.edits import count_edits
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.devices.machine import usable_cores

FEW_WORDS = 200
_CLOSED_SEARCH_WIDTH, _OPEN_SEARCH_WIDTH = 128, 16
_NEIGHBOURS = 4
_EDGE = 0.1  # of a range
# Each row is a direction in which `descend` looks, over the fields of Weights. A stronger model charges each letter
# more, so the bonus for a letter rises with it.
_DIRECTIONS = np.array(
    [[0.2, 0, 0, 0.3, 0], [0, 1.0, 0, 0, 0], [0, 0, 0.15, 0.25, 0], [0, 0, 0, 0.5, 0], [0, 0, 0, 0, 1.5]]
)
_ROUND, _NARROWING = 12, 0.8
_HALFWAY_EVIDENCE = 3.0  # a gain of so many standard errors moves the weights half of the way

Clips = Sequence[tuple[str, np.ndarray]]  # each clip's transcript, and its logits [frames, classes]


class Rates(NamedTuple):
    wer: float
    cer: float

    def __str__(self) -> str:
        return f"WER {self.wer:.2%}, CER {self.cer:.2%}"


@dataclass(frozen=True)
class Choice:
    objective: str  # "wer", "cer", or "" for both
    old: Weights
    new: Weights
    greedy: Rates  # on the dev set
    before: Rates
    after: Rates

    @property
    def helps(self) -> bool:
        return improves(self.after, self.greedy, self.objective)


def improves(rates: Rates, greedy: Rates, objective: str) -> bool:
    """Fewer errors than greedy decoding, and never at the price of more wrong characters."""
    return rates.cer < greedy.cer if objective == "cer" else rates.wer < greedy.wer and rates.cer <= greedy.cer


def _edits(clips: Clips, decoder: Decoder) -> np.ndarray:
    """[clips, the four fields of Edits]"""
    with ThreadPoolExecutor(usable_cores()) as pool:  # the search releases the GIL
        return np.array(list(pool.map(lambda clip: count_edits(clip[0], decoder.decode(clip[1])), clips)))


def _shares(edits: np.ndarray) -> np.ndarray:
    """[clips, 2]: what each clip adds to the WER and to the CER."""
    return edits[:, :2] / np.maximum(edits[:, 2:].sum(axis=0), 1)


def error_rates(clips: Clips, decoder: Decoder) -> Rates:
    edits = _edits(clips, decoder).sum(axis=0, keepdims=True)
    return Rates(*_shares(edits)[0].tolist())


def default_objective(decoder: BeamDecoder) -> str:
    if decoder.alphabet.bytes_mode or decoder.lexicon.by_character:
        return "cer"
    return "" if decoder.can_spell else "wer"


def choose(clips: Clips, decoder: BeamDecoder, options: TuneOptions, search_width: int | None = None) -> Choice:
    """Search with a narrow beam, then judge the old and the new weights with the decoder's own."""
    objective, old = options.objective or default_objective(decoder), decoder.weights
    low, high = np.array([0, options.lm_beta_min]), np.array([options.lm_alpha_max, options.lm_beta_max])
    trials = options.n_trials or WEIGHT_TRIALS
    search_width = search_width or (_OPEN_SEARCH_WIDTH if decoder.can_spell else _CLOSED_SEARCH_WIDTH)
    greedy = error_rates(clips, GreedyDecoder(decoder.alphabet))
    # For both rates together, a tenth off one is worth as much as a tenth off the other.
    prices = 1 / np.maximum(greedy, 1e-3)
    if objective:  # the cost is then a count of errors
        lengths = np.sum([count_edits(text, text)[2:] for text, _ in clips], axis=0)
        prices = lengths * [objective == "wer", objective == "cer"]
    clips = [(text, decoder.shortened(logits)) for text, logits in clips]

    def clip_costs(*weights: float) -> np.ndarray:
        return _shares(_edits(clips, decoder.variant(_rounded(*weights), search_width))) @ prices

    def cost_at(*weights: float) -> float:
        return round(float(clip_costs(*weights).sum()), 9)  # so that equal counts tie

    if decoder.can_spell:
        default = OPEN_WEIGHTS if decoder.scorer and decoder.scorer.pairs else CHARACTER_WEIGHTS
        limits = np.array([*low, 0, -np.inf, -np.inf]), np.array([*high, np.inf, np.inf, np.inf])
        start = np.clip(min(old, default._replace(unknown=old.unknown), key=lambda each: cost_at(*each)), *limits)
        found = descend(cost_at, start, *limits, trials)
        new = _rounded(*start + trust(clip_costs(*start) - clip_costs(*found)) * (found - start))
    else:
        new = _rounded(*find_middle(cost_at, low, high, trials))
    before, after = (error_rates(clips, decoder.variant(weights, decoder.width)) for weights in (old, new))
    if prices @ after > prices @ before:
        new, after = old, before
    elif prices @ after < prices @ before:
        _warn_of_edges(new, low, high)
    return Choice(objective, old, new, greedy, before, after)


def _rounded(*weights: float) -> Weights:
    """So that what is printed, stored and measured is one and the same."""
    return Weights(*(round(float(weight), 3) for weight in weights))


def descend(
    cost_at: Callable[..., float], start: np.ndarray, low: np.ndarray, high: np.ndarray, trials: int
) -> np.ndarray:
    """The cross-entropy method: try points around a centre, move it to the mean of the best third, and look closer."""
    random, centre, reach = np.random.default_rng(0), start.clip(low, high), 1.0
    rounds = np.array_split(np.arange(trials), math.ceil(trials / _ROUND))
    for size in progress(map(len, rounds), "Trying weights", len(rounds), "rounds"):
        steps = reach * random.standard_normal((math.ceil(size / 2), len(start))) @ _DIRECTIONS
        points = (centre + np.concatenate([steps, -steps])[:size]).clip(low, high)  # mirrored, so that luck cancels
        costs = np.array([cost_at(*point) for point in points])
        centre = points[costs <= np.quantile(costs, 1 / 3)].mean(axis=0)
        reach *= _NARROWING
    return centre


def trust(gains: np.ndarray) -> float:
    """From 0 to 1: how far to follow a change that gained this much on each clip."""
    gain, variance = max(gains.sum(), 0), len(gains) * gains.var()
    return float(gain**2 / (gain**2 + _HALFWAY_EVIDENCE**2 * variance)) if gain else 0.0


def _warn_of_edges(weights: Weights, low: np.ndarray, high: np.ndarray) -> None:
    alpha, beta = (np.array(weights[:2]) - low) / (high - low)
    for flag, gap in {"lm_alpha_max": 1 - alpha, "lm_beta_max": 1 - beta, "lm_beta_min": beta}.items():
        if gap < _EDGE:
            log.warning("The choice lies near --%s, so a better one may lie beyond. Widen it and run again.", flag)


def find_middle(
    errors_at: Callable[[float, float], float], low: np.ndarray, high: np.ndarray, trials: int
) -> np.ndarray:
    """The best point [2] to use between the corners `low` and `high`.

    Half of the trials cover the whole box evenly, and the rest the part of it that looks good.
    """
    from scipy.stats import qmc  # slow to import, and `train` has no use for it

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
