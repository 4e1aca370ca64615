"""Laplace noise: a pure epsilon, and what it costs at a delta above 0 and in a ledger."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, optimize, stats
from spending import event, guarantee, laplace, run_at, words

from hushgrad import BudgetExceeded, Ledger, SettingError
from hushgrad.accounting import Guarantee, Poisson, local_noise
from hushgrad.accounting.pairs import PurePair


def test_releases_add_up_and_cost_double_under_replacement():
    assert guarantee(laplace(10, 30), laplace(4, 2), delta=0).epsilon == 3.5
    assert guarantee(laplace(10, 30), delta=0, adjacency="replace").epsilon == 6


@pytest.mark.parametrize(
    ("multiplier", "steps", "delta"), [(10, 100, 1e-6), (2, 3, 1e-5), (50, 2000, 1e-9), (1, 1, 0.1)]
)
def test_with_a_delta_the_cost_is_that_of_optimal_composition(multiplier, steps, delta):
    each, ups = 1 / multiplier, np.arange(steps + 1)
    chances, losses = stats.binom.pmf(ups, steps, 1 / (1 + math.exp(-each))), each * (2 * ups - steps)
    exact = optimize.brentq(lambda x: chances @ np.maximum(0, -np.expm1(x - losses)) - delta, 0, steps * each)
    assert exact - 1e-9 <= guarantee(laplace(multiplier, steps), delta=delta).epsilon <= exact * 1.002


@pytest.mark.parametrize(("epsilon", "tilt"), [(0.1, 1), (0.1, 40), (2, 0.3), (2, 6)])
def test_the_moment_bounds_that_of_real_laplace_noise(epsilon, tilt):
    def integrand(x):
        return math.exp(-(tilt + 1) * abs(x) + tilt * abs(x - epsilon)) / 2

    real = math.log(integrate.quad(integrand, -60, 60, points=[0, epsilon])[0])
    assert real <= PurePair(epsilon).log_moment(tilt) <= tilt * epsilon * (1 + 1e-12)


def test_a_pure_guarantee_prints_and_round_trips():
    pure = guarantee(laplace(2, 4), delta=0)
    assert Guarantee.from_json(pure.to_json()) == pure
    text = words(pure)
    assert "epsilon 2 and delta 0." in text
    assert "a factor of 7.39, whatever" in text
    assert "L1 norm" in text
    assert "Laplace, scale 2.0" in text
    assert "pure epsilon" in text
    assert (chain := pure.after(guarantee(laplace(1, 1), delta=0))).epsilon == 3
    assert chain.delta == 0
    assert pure.after(run_at(1)).delta == 1e-6


def test_laplace_noise_needs_an_l1_bound_and_no_sampling_and_delta_0_needs_it():
    with pytest.raises(SettingError, match="L1 norm"):
        replace(laplace(1, 1), query=event(1, 1, 1).query)
    with pytest.raises(SettingError, match="without sampling"):
        replace(laplace(1, 1), sampling=Poisson(rate=0.5))
    with pytest.raises(SettingError, match="delta must be at least"):
        guarantee(laplace(1, 1), event(1, 5, 1), delta=0)


@pytest.mark.parametrize("adjacency", ["zero-out", "replace"])
@pytest.mark.parametrize(("epsilon", "participations"), [(3, 7), (0.1, 3), (10, 1), (0.7, 49)])
def test_calibrated_laplace_noise_spends_its_epsilon_and_no_more(epsilon, participations, adjacency):
    noise = local_noise(epsilon=epsilon, delta=0, participations=participations, kind="laplace", adjacency=adjacency)
    spent = guarantee(laplace(noise.noise_multiplier, participations), delta=0, adjacency=adjacency).epsilon
    assert epsilon * (1 - 1e-9) <= spent <= epsilon


def test_a_pure_ledger_adds_epsilons_and_admits_no_delta(tmp_path):
    ledger = Ledger(tmp_path / "ledger.json", epsilon=3, delta=0)
    ledger.charge(guarantee(laplace(1, 2), delta=0))
    with pytest.raises(BudgetExceeded):
        ledger.charge(run_at(0.1))
    with pytest.raises(BudgetExceeded, match="epsilon 1 at delta 0 would fit"):
        ledger.charge(guarantee(laplace(1, 2), delta=0))
    assert ledger.divide(2) == (0.5, 0)
    ledger.charge(guarantee(laplace(1, 1), delta=0))
    assert Ledger(ledger.path).remaining == 0
    assert "epsilon 3 and delta 0" in words(ledger)
    with pytest.raises(SettingError, match="delta must be at least"):
        Ledger(tmp_path / "other.json", epsilon=3, delta=0, composition="renyi")


def test_what_a_renyi_ledger_admits_of_laplace_noise_is_within_its_budget(tmp_path):
    ledger = Ledger(tmp_path / "ledger.json", epsilon=3, delta=1e-6)
    with suppress(BudgetExceeded):
        for _ in range(100):
            ledger.charge(guarantee(laplace(20, 10), delta=0))
    admitted = len(ledger.entries)
    assert admitted > 3 / 0.5
    assert 2.5 < guarantee(laplace(20, 10 * admitted)).epsilon <= 3
