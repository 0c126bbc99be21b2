"""How far an error rate, or the difference between two, would move on another sample of speech.

The errors of one clip go together, and so do those of one speaker. So whole groups are resampled: speakers, or clips.
The usual percentile bootstrap is too narrow where groups are few or unequal, or errors rare. This one resamples the
groups' deviations from the mean while each keeps its size, and takes the quantile of a t statistic (a symmetric
bootstrap-t). benchmarks/interval_coverage.py measures both.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

MIN_GROUPS = 5
_MAX_GROUPS = 500  # more are merged at random, which keeps the variance and bounds the time
_RESAMPLES = 1999
_SEED = 0
_EXTRA_ERRORS = 2  # added to the variance, since a set without errors does not prove a rate of 0


@dataclass(frozen=True)
class Groups:
    by: str  # "speaker" or "clip"
    of_clip: list[int]  # the number of each clip's group


def grouped(speakers: Sequence[str]) -> Groups:
    """Takes each clip's speaker. The groups are speakers if every clip names one, and there are enough."""
    by_speaker = all(speakers) and len(set(speakers)) >= MIN_GROUPS
    numbers = np.unique(speakers, return_inverse=True)[1] if by_speaker else np.arange(len(speakers))
    if numbers.max() >= _MAX_GROUPS:
        numbers = np.random.default_rng(_SEED).permutation(numbers.max() + 1)[numbers] % _MAX_GROUPS
    return Groups("speaker" if by_speaker else "clip", numbers.tolist())


def _variance_between(errors: np.ndarray, lengths: np.ndarray, within: float) -> np.ndarray:
    """errors [..., groups] -> the variance of the groups' true rates [...], by DerSimonian and Laird's estimate."""
    length = lengths.sum()
    squares = (errors**2 / lengths).sum(-1) - errors.sum(-1) ** 2 / length
    return np.maximum(0, squares - (len(lengths) - 1) * within) / (length - lengths @ lengths / length)


def _standard_error(errors: np.ndarray, lengths: np.ndarray, within: float) -> np.ndarray:
    """Of the pooled rate: the larger of two estimates.

    The jackknife assumes least, but is far too small when a speaker with much of the text happens to be near the mean
    of the others. The estimate from the variances within and between groups is not.
    """
    length = lengths.sum()
    without_each = (errors.sum(-1, keepdims=True) - errors) / (length - lengths)
    jackknife = (len(lengths) - 1) * without_each.var(-1)
    modelled = within / length + _variance_between(errors, lengths, within) * (lengths @ lengths) / length**2
    return np.sqrt(np.maximum(jackknife, modelled))


@functools.cache
def _students_quantiles(degrees: int) -> np.ndarray:
    """Of the size of t: one for each resample, in ascending order."""
    from scipy.special import stdtrit  # late, since it takes a tenth of a second

    return stdtrit(degrees, 0.5 + 0.5 * (np.arange(_RESAMPLES) + 0.5) / _RESAMPLES)


def _bootstrap(clip_errors: ArrayLike, clip_lengths: ArrayLike, groups: ArrayLike) -> tuple[float, float, float] | None:
    """The pooled rate, its 95% margin, and the p-value of a true rate of 0. None for too few groups."""
    has_text = np.asarray(clip_lengths) > 0
    clip_errors, clip_lengths = np.asarray(clip_errors, float)[has_text], np.asarray(clip_lengths, float)[has_text]
    numbers = np.unique(np.asarray(groups)[has_text], return_inverse=True)[1]
    errors, lengths = np.bincount(numbers, clip_errors), np.bincount(numbers, clip_lengths)
    if (count := len(errors)) < MIN_GROUPS:
        return None
    rate = float(errors.sum() / lengths.sum())

    # The variance for one word within a group: as its clips show it, and no less than that of independent words.
    shown = ((clip_errors**2 / clip_lengths).sum() - (errors**2 / lengths).sum()) / max(1, len(numbers) - count)
    independent = (max(0, np.abs(clip_errors).sum() - rate * errors.sum()) + _EXTRA_ERRORS) / lengths.sum()
    within = max(shown, independent)

    spreads = np.sqrt(_variance_between(errors, lengths, within) + within / lengths)
    deviations = (errors / lengths - np.average(errors / lengths, weights=spreads**-2)) / spreads
    deviations = (deviations - deviations.mean()) * np.sqrt(count / (count - 1))
    drawn = lengths * (rate + spreads * np.random.default_rng(_SEED).choice(deviations, (_RESAMPLES, count)))
    statistics = np.abs(drawn.sum(-1) / lengths.sum() - rate) / _standard_error(drawn, lengths, within)

    # A few deviations show nothing of the tails, so the result is never bolder than Student's t.
    statistics = np.maximum(np.sort(statistics), _students_quantiles(count - 1))

    # How far the pooled rate may lie from the true one, judged in two ways. If one speaker says most, the second is
    # the sharper: the plain mean of the groups' rates is then surer, and its distance from the pooled rate is known.
    rates = errors / lengths
    of_mean = statistics * np.sqrt(max(rates.var(ddof=1), np.mean(within / lengths)) / count)
    distances = [
        statistics * _standard_error(errors, lengths, within),
        np.abs(rates.mean() - rate + np.concatenate([of_mean, -of_mean])),
    ]
    margin = min(np.quantile(each, 0.95) for each in distances)
    p_value = min(np.mean(each >= abs(rate)) for each in distances)
    return rate, float(margin), float(p_value)


def interval(errors: ArrayLike, lengths: ArrayLike, groups: ArrayLike) -> tuple[float, float] | None:
    """The 95% interval of sum(errors) / sum(lengths), from each clip's counts and group. None for too few groups."""
    if not (result := _bootstrap(errors, lengths, groups)):
        return None
    rate, margin, _ = result
    # A low rate that came out too low by chance also looks too certain. So the interval leans up, like Wilson's.
    lean = margin**2 * max(0, 1 - 2 * rate) / (2 * max(rate, _EXTRA_ERRORS / float(np.sum(lengths))))
    centre = rate + min(lean, margin / 2)
    return max(0.0, centre - margin), centre + margin


@dataclass(frozen=True)
class Difference:
    """The second model's error rate minus the first's."""

    value: float
    low: float
    high: float
    p_value: float  # two-sided

    @property
    def is_significant(self) -> bool:
        return not self.low <= 0 <= self.high

    def cells(self) -> tuple[str, str, str]:
        """For a table: the difference and its interval in percentage points, and the p-value."""
        p_value = "< 0.001" if self.p_value < 0.001 else f"{self.p_value:.3f}"
        return f"{100 * self.value:+.1f}", f"{100 * self.low:+.1f} to {100 * self.high:+.1f}", p_value

    def verdict(self, first: str, second: str) -> str:
        if not self.is_significant:
            return "could be chance"
        return f"{first if self.value > 0 else second} is better"


def difference(first: ArrayLike, second: ArrayLike, lengths: ArrayLike, groups: ArrayLike) -> Difference | None:
    """A paired test, from two models' errors in each of the same clips. None for too few groups."""
    if not (result := _bootstrap(np.subtract(second, first), lengths, groups)):
        return None
    value, margin, p_value = result
    return Difference(value, value - margin, value + margin, p_value)
