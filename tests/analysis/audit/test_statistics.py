import numpy as np
import pytest
from scipy.special import expit

from hushgrad.accounting import Plan, analytic
from hushgrad.analysis.audit.attacks import roc_of
from hushgrad.analysis.audit.canaries import best_guesses, epsilon_lower_bound, gaussian_shift
from hushgrad.analysis.audit.mechanism_checks import correlation_check, sizes_check, variance_check


@pytest.mark.parametrize(
    ("counts", "delta", "bound", "shift", "gaussian"),
    [
        ((100, 100, 75), 0, 0.702214, 0.404312, None),
        ((100, 100, 75), 1e-4, 0.699467, 0.404312, 1.33251),
        ((1000, 100, 75), 1e-4, 0.672985, 0.269495, 0.84172),
        ((1000, 100, 95), 1e-5, 2.165176, 0.786812, 3.32330),
    ],
)
def test_the_bounds_match_independently_computed_values(counts, delta, bound, shift, gaussian):
    assert epsilon_lower_bound(*counts, delta, 0.05) == pytest.approx(bound, abs=1e-6)
    assert (found := gaussian_shift(*counts, 0.05)) == pytest.approx(shift, abs=1e-6)
    assert gaussian is None or analytic.epsilon(found, delta) == pytest.approx(gaussian, abs=1e-5)


@pytest.mark.parametrize("right", [0, 1, 50])
def test_guesses_no_better_than_chance_show_nothing(right):
    assert epsilon_lower_bound(100, 100, right, 1e-5, 0.05) == gaussian_shift(100, 100, right, 0.05) == 0


def test_the_best_of_several_guesses_keeps_its_confidence_where_the_bound_is_tight():
    """Randomised response at epsilon 1. Without paying for the choice, the share would be near a half."""
    random, bounds = np.random.default_rng(0), []
    for _ in range(100):
        included = random.random(100) < 0.5
        told = included == (random.random(100) < expit(1))
        bounds.append(
            best_guesses(told + random.random(100) / 2, included, delta=1e-9, significance=0.4).epsilon_lower_bound
        )
    assert 0.1 < np.mean(np.array(bounds) > 1) <= 0.4


@pytest.mark.parametrize(("deviation", "passes"), [(0.98, False), (1, True), (1.02, False), (np.nan, False)])
def test_a_deviation_that_is_off_by_two_percent_is_seen(deviation, passes):
    noise = deviation * np.random.default_rng(0).normal(size=200_000)
    assert variance_check({"weight": np.array([noise @ noise, len(noise)])}).passed == passes


def test_noise_that_comes_again_is_seen_at_any_distance():
    random = np.random.default_rng(0)
    steps, stream = random.normal(size=(300, 1024)), random.normal(size=50_000)
    assert correlation_check(steps, stream).passed
    assert "49,000 apart" in correlation_check(steps, np.concatenate([stream[:49_000], stream[:1000]])).found
    steps[280] = 0.8 * steps[280] - 0.6 * steps[3]
    assert not correlation_check(steps, stream).passed


def test_the_curve_counts_pairs_and_splits_ties():
    members, others = np.array([0, 0, 1, 2, np.nan]), np.array([0.0, 2, 3, 4])
    roc = roc_of(members, others, (0.125, 0.25, 0.5, 1.0))
    assert roc.auc == pytest.approx((3.5 + 3.5 + 3 + 2.5 + 0) / 20)
    assert roc.true_positive_rates == pytest.approx((0.2, 0.6, 0.8, 1))


def test_batch_sizes_pass_only_under_the_stated_sampler():
    random = np.random.default_rng(0)
    poisson, fixed = (
        Plan.resolve(200, noise_multiplier=1, steps=30, batch_size=20, sampling=kind) for kind in ("poisson", "fixed")
    )
    assert all(sizes_check(poisson, sizes, 300).passed for sizes in random.binomial(300, 0.1, (200, 30)).tolist())
    assert all(
        sizes_check(fixed, sizes, 150).passed for sizes in random.hypergeometric(150, 50, 20, (200, 30)).tolist()
    )
    assert sizes_check(fixed, [20] * 30, 200).passed
    assert not sizes_check(fixed, [21] + [15] * 29, 150).passed
    assert not sizes_check(poisson, random.binomial(300, 0.13, 30).tolist(), 300).passed
    assert "exactly 30" in sizes_check(poisson, [30] * 30, 300).found
    assert "took 31 steps" in sizes_check(poisson, random.binomial(300, 0.1, 31).tolist(), 300).found
