"""Which point to train next, and how far: keras-tuner's oracles.

They store nothing. Their own files are not written atomically, so a kill could tear them; instead they are seeded,
and told again what the ledger holds.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from deepspeech_tf import backend  # noqa: F401  # keras-tuner imports TensorFlow, which must be set up first
from deepspeech_tf.tools.tuning.space import Point, Space

# isort: split
import keras_tuner as kt

# A point, and the share of its run to train -> its score, or None if it failed.
Measure = Callable[[Point, float], float | None]

HYPERBAND_PARTS = 9  # it judges after a ninth, a third and the whole of a run
_FAILED = 1e30
_SEED_STRIDE = 100_000  # an oracle takes the next seed for each value that it draws
_MOST_DRAWS = 2000


def _oracle(kind: type, space: Space, seed: int, **settings: Any) -> Any:
    class InMemory(kind):
        told: list[Point] = []  # noqa: RUF012  # each oracle has a class of its own

        def populate_space(self, trial_id: str) -> dict[str, Any]:
            if self.told:
                return {"status": "RUNNING", "values": dict(self.told.pop())}
            return super().populate_space(trial_id)

        def save(self, *_: Any) -> None:
            pass

        _save_trial = save

    parameters = kt.HyperParameters()
    for each in space:
        if each.is_range:
            define = parameters.Int if each.is_whole else parameters.Float
            define(each.name, *each.values, sampling="log" if each.log else "linear")
        else:
            parameters.Choice(each.name, list(range(len(each.values))))
    # A seed of 0 would mean none.
    oracle = InMemory(kt.Objective("score", "min"), hyperparameters=parameters, seed=1 + seed % 2**31, **settings)
    oracle.verbose = 0
    oracle._max_collisions = _MOST_DRAWS  # at its own 20, it gives up on a small space with points left
    return oracle


def _ask(oracle: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # scikit-learn's, on fitting few points, and its own deprecations
        trial = oracle.create_trial("tune")
    return trial if trial.status == "RUNNING" else None


def _tell(oracle: Any, trial: Any, score: float) -> None:
    trial.status = "COMPLETED"
    with warnings.catch_warnings(action="ignore"):
        oracle.update_trial(trial.trial_id, {"score": score})
        oracle.end_trial(trial)


def _point(space: Space, trial: Any) -> Point:
    return {each.name: each.rounded(trial.hyperparameters.values[each.name]) for each in space}


def next_point(space: Space, history: Sequence[tuple[Point, float | None]], seed: int, bayesian: bool) -> Point | None:
    """A point that is not in `history`, or None if none is left. It depends on the arguments alone."""
    tried = [point for point, _ in history]
    # Ranks, so that a failure is only the worst, and a run that learnt nothing does not flatten the rest.
    scores = [_FAILED if score is None else score for _, score in history]
    ranks = [sum(other < score for other in scores) for score in scores]
    kinds = [kt.oracles.BayesianOptimizationOracle] * bayesian + [kt.oracles.RandomSearchOracle] * 3
    for attempt, kind in enumerate(kinds):  # the Bayesian one may want a point again, and rounding may repeat one
        settings = {"num_initial_points": random_start(space)} if bayesian and not attempt else {}
        draw = (seed + len(history)) * len(kinds) + attempt
        oracle = _oracle(kind, space, draw * _SEED_STRIDE, max_trials=None, **settings)
        for point, rank in zip(tried, ranks, strict=True):
            oracle.told.append(point)
            _tell(oracle, _ask(oracle), rank)
        if (trial := _ask(oracle)) and _point(space, trial) not in tried:
            return _point(space, trial)
    return None


def random_start(space: Space) -> int:
    """The trials that a Bayesian search draws at random, before it has enough to learn from."""
    return len(space) + 3


def hyperband(space: Space, sweeps: int, seed: int, measure: Measure) -> Iterator[list[Point]]:
    """Run it, and yield the points of each bracket once none of them will be trained further."""
    oracle = _oracle(
        kt.oracles.HyperbandOracle, space, seed * _SEED_STRIDE, max_epochs=HYPERBAND_PARTS, hyperband_iterations=sweeps
    )
    trials = iter(lambda: _ask(oracle), None)
    for _, bracket in itertools.groupby(trials, lambda trial: trial.hyperparameters.values["tuner/bracket"]):
        points = []
        for trial in bracket:
            points.append(_point(space, trial))
            score = measure(points[-1], trial.hyperparameters.values["tuner/epochs"] / HYPERBAND_PARTS)
            # A failure counts as a poor score: the oracle promotes nothing from a round that has a gap.
            _tell(oracle, trial, _FAILED if score is None else score)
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
