"""Choosing a scorer's alpha and beta on the dev set, from logits that are computed once."""

import copy
import os
import shlex
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from deepspeech_tf.config.tune import WEIGHT_TRIALS, TuneOptions
from deepspeech_tf.console import count, duration, log
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.beam import BeamDecoder
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.decoding.lm import kenlm
from deepspeech_tf.decoding.lm.lines import first_bytes
from deepspeech_tf.decoding.lm.scorer import store_weights
from deepspeech_tf.devices.machine import usable_cores
from deepspeech_tf.errors import explain_os_error
from deepspeech_tf.inference import scoring
from deepspeech_tf.tools.tuning.plateau import find_middle

SEARCH_BEAM_WIDTH = 128
_FEW_WORDS = 200
_EDGE = 0.1  # of a range

Weights = tuple[float, float]  # alpha, beta
Heard = Sequence[tuple[str, np.ndarray]]  # each clip's transcript, and its logits [frames, classes]


@dataclass(frozen=True)
class Choice:
    objective: str
    old: Weights
    new: Weights
    greedy: float  # error rates on the dev set
    before: float
    after: float


def choose(heard: Heard, decoder: BeamDecoder, options: TuneOptions, search_width: int) -> Choice:
    """Search with a beam of `search_width`, then judge the old and the new weights with the decoder's own."""
    objective = options.objective or ("cer" if decoder.alphabet.bytes_mode else "wer")
    unit = "char" if objective == "cer" else "word"
    length = sum(len(text) if objective == "cer" else len(text.split()) for text, _ in heard)
    if length < _FEW_WORDS:
        log.warning("The dev set is so small that the choice will be a rough one. %d words would do.", _FEW_WORDS)
    low, high = np.array([0, options.lm_beta_min]), np.array([options.lm_alpha_max, options.lm_beta_max])
    trials, old = options.n_trials or WEIGHT_TRIALS, (decoder.model.alpha, decoder.model.beta)

    with ThreadPoolExecutor(usable_cores()) as pool:  # the search releases the GIL

        def errors(used: Decoder) -> int:
            results = pool.map(lambda clip: scoring.score_clip("", clip[0], used.decode(clip[1]), 0.0), heard)
            return sum(getattr(result, f"{unit}_distance") for result in results)

        def errors_at(alpha: float, beta: float, width: int = search_width) -> int:
            return errors(_variant(decoder, _rounded(alpha, beta), width))

        decoder.decode(heard[0][1][:1])  # compiles the search, which must not count as its pace
        started = time.monotonic()
        before = errors(decoder)
        log.info(
            "Trying %s of weights on %s at beam width %d. That will take about %s.",
            *(count(trials, "pair"), count(len(heard), "clip"), search_width),
            duration((time.monotonic() - started) * (1 + trials * search_width / decoder.width)),
        )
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


def store(choice: Choice, path: str) -> str:
    """Put the choice into the scorer if it can take it. Returns the account for the user."""
    name = f"dev {choice.objective.upper()}"
    lines = [
        f"Greedy: {name} {choice.greedy:.2%}",
        f"Before: {name} {choice.before:.2%} with lm_alpha {choice.old[0]:g}, lm_beta {choice.old[1]:g}",
        f"After:  {name} {choice.after:.2%} with lm_alpha {choice.new[0]:g}, lm_beta {choice.new[1]:g}",
    ]
    typed = f"Type --scorer_path {shlex.quote(path)} --lm_alpha {choice.new[0]:g} --lm_beta {choice.new[1]:g}"
    if choice.new == choice.old:
        ending = f"{path} is left as it is."
    elif first_bytes(path, len(kenlm.MAGIC)) != kenlm.MAGIC:
        ending = f"An ARPA file cannot store them. {typed}"
    elif not os.access(path, os.W_OK):
        ending = f"{path} is read-only, so they are not stored. {typed}"
    else:
        try:
            store_weights(path, *choice.new)
            ending = f"Stored in {path}. They apply wherever --lm_alpha and --lm_beta are not given."
        except OSError as error:
            log.warning("%s", explain_os_error(error))
            ending = f"They could not be stored, and {path} is as it was. {typed}"
    return "\n".join([*lines, ending])
