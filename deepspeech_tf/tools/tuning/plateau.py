"""Finding the middle of the region where a noisy count of errors is low.

On a small dev set the count is a staircase: many points tie, and the lowest is often an accident of a clip or two.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.stats import qmc

from deepspeech_tf import console

_NEIGHBOURS = 4


def find_middle(errors_at: Callable[[float, float], int], low: np.ndarray, high: np.ndarray, trials: int) -> np.ndarray:
    """The best point [2] to use between the corners `low` and `high`.

    Half of the trials cover the whole box evenly, and the rest the part of it that looks good.
    """
    spread = qmc.Halton(2, scramble=False).random(trials + 1)[1:]  # the first would be a corner
    survey = math.ceil(trials / 2)
    margin = 0.75 / math.sqrt(survey)  # the good region may reach almost to the next point tried
    start, end = np.zeros(2), np.ones(2)
    points, errors = np.zeros((trials, 2)), np.zeros(trials)  # in the unit square
    for trial in console.progress(range(trials), "Trying weights", trials, "pairs"):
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
