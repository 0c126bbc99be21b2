"""How often the 95% intervals of `evaluate` hold the true rate, beside those of a percentile bootstrap.

    python benchmarks/interval_coverage.py [--trials 1000] [--seed 1]

Each trial draws a test set. A word is wrong with a probability whose log odds are the sum of a base, a normal effect of
its speaker and one of its clip. The true rate is that of all speakers where the interval is by speaker, and that of the
set's own speakers where it is by clip, as `evaluate` says. A second model, which shares the effects and has smaller
ones of its own, gives the paired difference; "false alarms" are significant differences between equally good models.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit, logit

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from deepspeech_tf import console, intervals
from deepspeech_tf.devices.machine import keep_freed_memory

SPEAKER_SPREAD, CLIP_SPREAD, MODEL_SPREAD = 0.5, 0.8, 0.25  # standard deviations of log odds
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(30)


@dataclass(frozen=True)
class Scenario:
    name: str
    clips: list[int]  # of each speaker
    typical_rate: float = 0.3


SCENARIOS = [
    Scenario("1 speaker, 10 clips", [10]),
    Scenario("1 speaker, 30 clips", [30]),
    Scenario("1 speaker, 50 clips, rare errors", [50], 0.015),
    Scenario("1 speaker, 30 clips, most words wrong", [30], 0.9),
    Scenario("3 unequal speakers, 100 clips", [70, 20, 10]),
    Scenario("5 speakers, 100 clips", [20] * 5),
    Scenario("5 speakers, one with 60% of 100 clips", [60, 20, 10, 5, 5]),
    Scenario("10 speakers, 130 clips, rare errors", [13] * 10, 0.03),
    Scenario("10 speakers, one with 50% of 200 clips", [100, 30, 20, 15, 10, 10, 5, 5, 3, 2]),
    Scenario("20 speakers, one with 80% of 500 clips", [405] + [5] * 19),
    Scenario("40 speakers, sizes by Zipf's law", [200 // rank for rank in range(1, 41)]),
    Scenario("40 speakers, 800 clips", [20] * 40),
]


def mean_rate(log_odds: np.ndarray, spread: float) -> np.ndarray:
    """The mean of expit(log_odds + spread * z) over a standard normal z."""
    return expit(np.add.outer(log_odds, spread * NODES)) @ WEIGHTS / WEIGHTS.sum()


def percentile_interval(errors: np.ndarray, lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """From each group's counts."""
    drawn = rng.integers(len(errors), size=(1000, len(errors)))
    return np.quantile(errors[drawn].sum(1) / lengths[drawn].sum(1), [0.025, 0.975])


def trial(scenario: Scenario, rng: np.random.Generator) -> tuple[str, list[bool]]:
    """Did ours cover, did the percentile interval, and did the paired test raise a false alarm?"""
    speakers = np.repeat(np.arange(len(scenario.clips)), scenario.clips)
    groups = intervals.grouped([f"speaker {each}" for each in speakers])
    words = 1 + rng.negative_binomial(4, 1 / 3, len(speakers))  # 9 on average
    base = logit(scenario.typical_rate)
    of_speaker = base + rng.normal(0, SPEAKER_SPREAD, len(scenario.clips))[speakers]
    of_clip = of_speaker + rng.normal(0, CLIP_SPREAD, len(speakers))

    def errors_of_a_model() -> np.ndarray:
        own = rng.normal(0, MODEL_SPREAD, max(groups.of_clip) + 1)[groups.of_clip]
        return rng.binomial(words, expit(of_clip + own))

    if groups.by == "speaker":
        truth = mean_rate(base, np.linalg.norm([SPEAKER_SPREAD, CLIP_SPREAD, MODEL_SPREAD]))
    else:
        truth = mean_rate(of_speaker, np.hypot(CLIP_SPREAD, MODEL_SPREAD)).mean()
    first, second = errors_of_a_model(), errors_of_a_model()
    plain = percentile_interval(np.bincount(groups.of_clip, first), np.bincount(groups.of_clip, words), rng)
    both = intervals.interval(first, words, groups.of_clip), plain
    covered = [low <= truth <= high for low, high in both]
    return groups.by, [*covered, intervals.difference(first, second, words, groups.of_clip).is_significant]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    keep_freed_memory()
    rng = np.random.default_rng(options.seed)
    rows = [("Test set", "By", "Coverage", "Percentile bootstrap", "False alarms")]
    for scenario in SCENARIOS:
        by, outcomes = zip(*(trial(scenario, rng) for _ in range(options.trials)), strict=True)
        rows.append((scenario.name, by[0], *(f"{share:.1%}" for share in np.mean(outcomes, axis=0))))
    print(console.table(rows, right=(2, 3, 4)))


if __name__ == "__main__":
    main()
