import math
from dataclasses import replace

import pytest
from scipy.stats import laplace, norm

from hushgrad import SettingError
from hushgrad.accounting import ClippedSum, Event, Federation, Gaussian, Guarantee, Laplace, Poisson, Site
from hushgrad.accounting.search import Search
from hushgrad.accounting.tradeoff import true_positive_rate

RATES = (0.001, 0.01, 0.3)


def event(noise, rate=1.0, steps=1):
    kind = "l1" if isinstance(noise, Laplace) else "l2"
    query = ClippedSum(contribution="a vector", bound=1.0, bound_choice="fixed", normalisation="none", norm=kind)
    return Event(purpose="training", query=query, sampling=Poisson(rate=rate), noise=noise, steps=steps)


def gaussian(multiplier, **more):
    return event(Gaussian(noise_multiplier=multiplier), **more)


def guarantee(first, **more):
    words = {"unit": "example", "trust": "the trainer", "initial_weights": "random"}
    return Guarantee(events=(first,), dataset_size=100, **{"delta": 1e-5, "adjacency": "zero-out", **words, **more})


def exact(shift, rate):
    return norm.sf(norm.isf(rate) - shift)


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize(("multiplier", "steps"), [(0.4, 1), (1, 1), (8, 16), (30, 1)])
def test_it_lies_just_above_the_exact_gaussian_curve(multiplier, steps, rate):
    truth = exact(math.sqrt(steps) / multiplier, rate)
    assert truth <= true_positive_rate(guarantee(gaussian(multiplier, steps=steps)), rate) <= 1.025 * truth


def test_sampling_is_bounded_in_the_worse_direction():
    sampled = guarantee(gaussian(0.7, rate=0.2))
    for rate in RATES:
        truth = 0.8 * rate + 0.2 * exact(1 / 0.7, rate)
        assert truth <= true_positive_rate(sampled, rate) <= 1.05 * truth


def test_laplace_noise_at_delta_zero_is_bounded_tightly():
    pure = guarantee(event(Laplace(noise_multiplier=0.5)), delta=0)
    for rate in RATES:
        truth = laplace.sf(laplace.isf(rate) - 2)
        assert truth <= true_positive_rate(pure, rate) <= 1.05 * truth


def test_a_person_at_two_sites_faces_the_two_costliest():
    sites = tuple(Site(name=str(z), size=50, events=(gaussian(z),)) for z in (2, 3, 9))
    federation = Federation(trust="local", rounds=1, sites=sites, sites_per_person=2)
    found = true_positive_rate(guarantee(gaussian(2), federation=federation), 0.01)
    assert exact(math.hypot(1 / 2, 1 / 3), 0.01) <= found < 0.1


def test_inherited_spend_counts_only_as_stated():
    both = guarantee(gaussian(8)).after(guarantee(gaussian(8)))
    assert true_positive_rate(both, 0.01) == pytest.approx(2e-5 + 0.01 * math.exp(both.epsilon))


def test_a_search_costs_more_than_its_winner():
    winner = guarantee(gaussian(5))
    searched = replace(winner, search=Search(mean_trials=8, candidates=(winner.events,)))
    stated = searched.delta + 0.01 * math.exp(searched.epsilon)
    assert true_positive_rate(winner, 0.01) < true_positive_rate(searched, 0.01) < stated


def test_no_guarantee_bounds_nothing():
    assert true_positive_rate(guarantee(gaussian(5), void="seeded"), 0.001) == 1
    assert true_positive_rate(guarantee(gaussian(0)), 0) == 1


@pytest.mark.parametrize("rate", [-0.1, 1.5, math.nan, "1%"])
def test_a_rate_that_is_no_share_is_refused(rate):
    with pytest.raises(SettingError, match="false_positive_rate"):
        true_positive_rate(guarantee(gaussian(5)), rate)
