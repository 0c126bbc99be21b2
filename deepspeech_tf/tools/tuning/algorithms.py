"""Which point to train next, and how far: keras-tuner's samplers and oracles.

An oracle saves its state with writes that a kill could tear. So we never let one create a trial: it is seeded, given
the finished trials, and only asked what to try next.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from deepspeech_tf import backend  # noqa: F401  # keras-tuner imports TensorFlow, which must be set up first
from deepspeech_tf.tools.tuning.space import Point, Space

# isort: split
import keras_tuner as kt

# A point, and the share of its run to train -> its score, or None if it failed.
Measure = Callable[[Point, float], float | None]

HYPERBAND_PARTS = 9  # it judges after a ninth, a third and the whole of a run
_FAILED = 1e30
_SEED_STRIDE = 100_000  # each value that is drawn takes the next seed
_MOST_REPEATS = 6000  # draws in a row of points that were drawn before, after which a space counts as used up


def _parameters(space: Space) -> Any:
    parameters = kt.HyperParameters()
    for each in space:
        if each.is_range:
            define = parameters.Int if each.is_whole else parameters.Float
            define(each.name, *each.values, sampling="log" if each.log else "linear")
        else:
            parameters.Choice(each.name, list(range(len(each.values))))
    return parameters


def _first_seed(seed: int) -> int:
    return 1 + seed * _SEED_STRIDE % 2**31  # to keras-tuner, 0 means no seed


def _point(space: Space, values: Mapping[str, float]) -> Point:
    return {each.name: each.rounded(values[each.name]) for each in space}


def _random_points(space: Space, seed: int) -> Iterator[Point]:
    parameters, seeds = _parameters(space).space, itertools.count(_first_seed(seed))
    drawn, repeats = [], 0
    while repeats < _MOST_REPEATS:
        values = {each.name: each.random_sample(next(seeds)) for each in parameters}
        repeats = repeats + 1 if values in drawn else 0
        if not repeats:
            drawn.append(values)
            yield _point(space, values)


def _oracle(kind: type, space: Space, seed: int, **settings: Any) -> Any:
    return kind(kt.Objective("score", "min"), hyperparameters=_parameters(space), seed=_first_seed(seed), **settings)


def _add_trial(oracle: Any, values: Mapping[str, Any], score: float) -> None:
    trial = kt.engine.trial.Trial(oracle.get_space(), str(len(oracle.trials)), status="COMPLETED")
    trial.hyperparameters.values, trial.score = dict(values), score
    oracle.trials[trial.trial_id] = trial


def _next_values(oracle: Any) -> dict[str, Any] | None:
    with warnings.catch_warnings(action="ignore"):  # scikit-learn's, on fitting few points
        return oracle.populate_space(str(len(oracle.trials))).get("values")


def random_start(space: Space) -> int:
    """The trials that a Bayesian search draws at random, before it has enough to learn from."""
    return len(space) + 3


def next_point(space: Space, history: Sequence[tuple[Point, float | None]], seed: int, bayesian: bool) -> Point | None:
    """A point that is not in `history`, or None if none is left. It depends on the arguments alone."""
    tried = [point for point, _ in history]
    seed = (seed + len(history)) * (4 if bayesian else 3)  # a stored search goes on with the points that its seed gave
    if bayesian and len(history) >= random_start(space):
        oracle = _oracle(kt.oracles.BayesianOptimizationOracle, space, seed, num_initial_points=random_start(space))
        scores = [_FAILED if score is None else score for _, score in history]
        for point, score in zip(tried, scores, strict=True):
            # Ranks, so that a failure is only the worst, and a run that learnt nothing does not flatten the rest.
            _add_trial(oracle, point, sum(other < score for other in scores))
        if (values := _next_values(oracle)) and _point(space, values) not in tried:
            return _point(space, values)
        seed += 1
    candidates = itertools.islice(_random_points(space, seed), len(tried) + _MOST_REPEATS)
    return next((point for point in candidates if point not in tried), None)


def hyperband(space: Space, sweeps: int, seed: int, measure: Measure) -> Iterator[list[Point]]:
    """Run it, and yield the points of each bracket once none of them will be trained further."""
    oracle = _oracle(kt.oracles.HyperbandOracle, space, seed, max_epochs=HYPERBAND_PARTS, hyperband_iterations=sweeps)
    new_points = _random_points(space, seed)  # in place of the oracle's own, which may repeat
    for _, bracket in itertools.groupby(iter(lambda: _next_values(oracle), None), lambda each: each["tuner/bracket"]):
        points: list[Point] = []
        for values in bracket:
            point = _point(space, values) if values["tuner/round"] else next(new_points, None)
            if point is None:
                yield points
                return
            points.append(point)
            score = measure(point, values["tuner/epochs"] / HYPERBAND_PARTS)
            # A failure counts as a poor score: the oracle promotes nothing from a round that has a gap.
            _add_trial(oracle, values | point, _FAILED if score is None else score)
        yield points


def hyperband_size(space: Space, sweeps: int, seed: int) -> tuple[int, float, int]:
    """The points that it will try, the whole runs that their training adds up to, and how often it will start one."""
    asked: list[tuple[str, float]] = []

    def note(point: Point, share: float) -> float:
        asked.append((str(point), share))
        return 0.0

    list(hyperband(space, sweeps, seed, note))
    shares = dict(asked)
    return len(shares), math.fsum(shares.values()), len(asked)
