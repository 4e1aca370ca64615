import itertools
import math

import numpy as np
import pytest
from scipy import stats

from hushgrad.analysis.experiments.estimates import over_seeds, over_seeds_and_units, over_units, product_of_means
from hushgrad.analysis.study.arms import MAX_RATE_STEPS, search_learning_rate


def test_a_group_of_a_few_units_has_no_interval_however_many_examples_agree():
    owners = np.arange(400) // 10
    few = over_seeds_and_units(np.ones((3, 400)), owners, owners < 9)
    assert (few.value, few.low, few.high) == (1, None, None)
    assert over_seeds_and_units(np.ones((3, 400)), owners, owners < 10).low == 1


def test_intervals_of_one_source_are_students():
    values = np.array([0.3, 0.9, 0.4, 0.7, 0.1, 0.5, 0.2, 0.8, 0.6, 0.9])
    expected = tuple(stats.ttest_1samp(values, 0).confidence_interval())
    for estimate in (over_seeds(values), over_units(values, np.arange(10))):
        assert (estimate.low, estimate.high) == pytest.approx(expected)


@pytest.mark.parametrize(("by_seed", "by_unit"), [(1, 0), (0, 1), (0.15, 1)])
@pytest.mark.parametrize("minus_rest", [False, True])
def test_intervals_cover_the_truth_when_seeds_and_whole_units_vary(by_seed, by_unit, minus_rest):
    random, covered = np.random.default_rng(0), []
    owners = np.arange(60).repeat(random.integers(1, 12, 60))
    among = owners < 25
    for _ in range(600):
        values = by_seed * random.normal(size=(3, 1)) * among + by_unit * random.normal(size=60)[owners] + 2 * among
        estimate = over_seeds_and_units(values, owners, among, minus_rest=minus_rest)
        covered.append(estimate.low < 2 < estimate.high)
    assert 0.91 < np.mean(covered) < 0.985


def test_one_seed_or_one_unit_gives_no_interval_and_no_run_no_estimate():
    values, owners = np.random.default_rng(0).normal(size=(3, 5)), np.arange(5)
    assert over_seeds_and_units(values[:1], owners).low is None
    assert over_seeds_and_units(values, owners * 0).low is None
    assert over_seeds_and_units(values[:0], owners) is None


@pytest.mark.parametrize("count", [2, 4, 6])
def test_the_product_of_means_is_unbiased_over_every_sample(count):
    first, second = np.random.default_rng(0).normal(size=(2, 6, 3))
    samples = [(first[list(rows)], second[list(rows)]) for rows in itertools.combinations(range(6), count)]
    estimates = [product_of_means(a.mean(0) @ b.mean(0), (a * b).sum(1).mean(), count, count / 6) for a, b in samples]
    assert np.mean(estimates) == pytest.approx(first.mean(0) @ second.mean(0))


@pytest.mark.parametrize(
    ("peak", "fails_above", "best", "runs"),
    [
        (0, math.inf, 0, 3),
        (-3, math.inf, -3, 5),
        (2, math.inf, 2, 5),
        (4, 1, 1, 4),
        (0, -2, -2, 4),
        (-9, 9, -MAX_RATE_STEPS, 7),
    ],
)
def test_the_search_finds_the_best_rate_that_survives(peak, fails_above, best, runs):
    tried = []

    def attempt(power):
        tried.append(power)
        return None if power > fails_above else -abs(power - peak)

    assert search_learning_rate(attempt, lambda one, other: one > other) == best
    assert len(tried) == len(set(tried)) == runs
