"""Intervals and the paired test. benchmarks/interval_coverage.py measures their coverage more widely."""

import numpy as np
import pytest
from scipy import stats

from deepspeech_tf import intervals


def test_with_many_equal_groups_they_agree_with_students_t():
    rng = np.random.default_rng(0)
    first = rng.binomial(50, rng.beta(3, 7, 200))
    second, lengths = np.maximum(0, first + rng.integers(-9, 11, 200)), [50] * 200
    expected = stats.ttest_1samp(first / 50, 0).confidence_interval()
    assert intervals.interval(first, lengths, range(200)) == pytest.approx(tuple(expected), abs=0.002)
    paired, difference = (
        stats.ttest_rel(second / 50, first / 50),
        intervals.difference(first, second, lengths, range(200)),
    )
    assert (difference.low, difference.high) == pytest.approx(tuple(paired.confidence_interval()), abs=0.002)
    assert difference.p_value == pytest.approx(paired.pvalue, abs=0.03)


@pytest.mark.parametrize("clips", [[4] * 5, [24, 6, 4, 2, 2, 2]])
def test_few_and_unequal_speakers_are_covered_95_times_in_100(clips):
    rng, speakers = np.random.default_rng(0), np.repeat(range(len(clips)), clips)
    drawn = (rng.binomial(20, rng.beta(6, 14, len(clips))[speakers]) for _ in range(400))
    found = [intervals.interval(errors, [20] * len(speakers), speakers) for errors in drawn]
    assert 0.92 <= np.mean([low <= 0.3 <= high for low, high in found]) <= 0.98


def test_a_speaker_who_says_most_widens_the_interval_no_further_than_the_others_call_for():
    errors, lengths = [1600, *[12, 18] * 10], [4000, *[50] * 20]  # 40% for the first, and 30% for the rest
    low, high = intervals.interval(errors, lengths, range(21))
    assert 0.25 < low < 0.3 and high > 0.4


def test_no_errors_is_no_proof_of_none_and_a_rate_may_exceed_1():
    assert intervals.interval([0] * 10, [10] * 10, range(10)) == pytest.approx((0, 0.04), abs=0.01)  # Wilson's is 0.037
    low, high = intervals.interval([12, 19, 15, 11, 18, 15], [10] * 6, range(6))
    assert 1 < low < 1.5 < high


def test_one_error_fewer_proves_nothing_and_equal_results_do_not_differ():
    errors, lengths = [3, 9, 0, 5, 7, 2], [10] * 6
    assert intervals.difference(errors, errors, lengths, range(6)).p_value == 1
    assert not intervals.difference(errors, [2, *errors[1:]], lengths, range(6)).is_significant
    assert intervals.interval(errors[:4], lengths[:4], range(4)) is None


def test_groups_are_speakers_only_if_there_are_enough_and_all_are_named():
    assert intervals.grouped(list("abcdea")).of_clip == [0, 1, 2, 3, 4, 0]
    assert [intervals.grouped(each).by for each in (list("abcda"), [*"abcde", ""])] == ["clip", "clip"]
    assert np.bincount(intervals.grouped([""] * 100_000).of_clip).tolist() == [200] * 500
