import math
import time
import tracemalloc

import mpmath
import numpy as np
import pytest
from calibration import PLAN, USUAL, random_settings

from hushgrad import SettingError
from hushgrad.accounting import calibrate, composition, epsilon
from hushgrad.accounting.calibration import least_noise


@pytest.mark.parametrize("method", ["pld", "rdp"])
def test_the_target_is_met_and_almost_all_spent(method):
    targets = np.geomspace(0.02, 200, 15)
    for target, plan in zip(targets, random_settings(len(targets), USUAL, seed=3), strict=True):
        del plan["noise_multiplier"]
        multiplier = calibrate(epsilon=target, method=method, **plan)
        assert 0.999 * target <= epsilon(noise_multiplier=multiplier, method=method, **plan) <= target, plan


@pytest.mark.parametrize("target", [0.01, 1000])
def test_extreme_targets_take_little_time_and_memory(target):
    tracemalloc.start()
    try:
        start = time.thread_time()
        multiplier = calibrate(epsilon=target, delta=1e-5, **PLAN)
        seconds, (_, peak) = time.thread_time() - start, tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.999 * target <= epsilon(noise_multiplier=multiplier, delta=1e-5, **PLAN) <= target
    assert seconds < 1
    assert peak < 100e6


@pytest.mark.parametrize("target", [1, 3, 8])
def test_a_usual_target_takes_few_evaluations(target, monkeypatch):
    calls = []
    account = composition.plan_epsilon
    monkeypatch.setattr(composition, "plan_epsilon", lambda *plan: calls.append(plan) or account(*plan))
    least_noise.cache_clear()
    for _ in range(6):
        calibrate(epsilon=target, delta=1e-5, **PLAN)
    assert 1 <= len(calls) <= 5


def test_one_gaussian_release_is_calibrated_exactly_where_the_classical_formula_fails():
    def delta(sigma):
        return mpmath.ncdf(0.5 / sigma - 10 * sigma) - mpmath.exp(10) * mpmath.ncdf(-0.5 / sigma - 10 * sigma)

    multiplier = calibrate(epsilon=10, delta=1e-5, sample_rate=1, steps=1)
    classical = math.sqrt(2 * math.log(1.25 / 1e-5)) / 10
    assert delta(multiplier) <= 1e-5 < delta(multiplier * 0.999) < delta(classical)


def test_a_target_that_no_noise_reaches_is_refused():
    with pytest.raises(SettingError, match="out of reach"):
        calibrate(epsilon=1e-6, delta=1e-30, sample_rate=1, steps=10**9)


def test_a_delta_that_would_need_no_noise_is_refused():
    with pytest.raises(SettingError, match=r"delta must be below 4e-06, the probability"):
        calibrate(epsilon=1, delta=1e-5, sample_rate=1e-6, steps=4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("epsilon", value) for value in (0, -1, math.nan, math.inf, 1e7, "3", None)],
        *[("delta", 0), ("sample_rate", 0), ("steps", 0), ("adjacency", "swap"), ("method", "clt")],
    ],
)
def test_nonsense_is_refused_by_name(name, value):
    with pytest.raises(SettingError, match=f"^{name} must"):
        calibrate(**{"epsilon": 3, "delta": 1e-5, **PLAN, name: value})
