"""Fixed-size batches: the bound holds whichever way each step leans."""

import math

import mpmath
import numpy as np
import pytest
from dp_accounting.pld import pld_pmf
from scipy import integrate, special
from spending import event, guarantee, words

from hushgrad import SettingError
from hushgrad.accounting import FixedSize, Guarantee, calibrate, epsilon
from hushgrad.accounting.pairs import GaussianPair, SymmetricPair
from hushgrad.accounting.pld import discretise

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:hushgrad")


def mixture_delta(rate, shift, at):
    """Delta of (1 - rate) N(0) + rate N(shift) against N(0), at any real epsilon."""
    excess = math.expm1(at) + rate
    if excess <= 0:
        return -math.expm1(at)
    cut = math.log(excess / rate) / shift + shift / 2
    return rate * special.ndtr(shift - cut) - excess * special.ndtr(-cut)


def reversed_delta(rate, shift, at):
    return -math.expm1(at) + math.exp(at) * mixture_delta(rate, shift, -at)


def worse_delta(rate, shift, at):
    return max(mixture_delta(rate, shift, at), reversed_delta(rate, shift, at))


def test_a_record_that_changes_sides_exceeds_poisson_at_half_the_noise_but_not_the_bound():
    # Every other gradient is -1. The replaced record gives +1 in one data set and -1 in the other, so one sum is
    # a mixture and the other is not. Which is which may depend on the model, and so on the first step's result.
    rate, multiplier, delta = 0.1, 2.0, 0.01
    shift = 2 / multiplier

    def true_delta(at):
        def integrand(x):
            ratio = 1 - rate + rate * math.exp(shift * (x - shift / 2))
            return (
                math.exp(-x * x / 2) / math.sqrt(2 * math.pi) * ratio * worse_delta(rate, shift, at - math.log(ratio))
            )

        return integrate.quad(integrand, -10, 12, epsabs=0, epsrel=1e-8, limit=400)[0]

    plan = {"sample_rate": rate, "steps": 2, "delta": delta}
    assert true_delta(epsilon(noise_multiplier=multiplier / 2, **plan)) > 1.002 * delta
    assert true_delta(epsilon(noise_multiplier=multiplier, sampling="fixed", adjacency="replace", **plan)) <= delta


@pytest.mark.parametrize(("rate", "shift"), [(0.3, 1.0), (0.01, 3.0), (0.9, 0.2)])
def test_one_step_is_the_worse_direction_at_every_epsilon(rate, shift):
    grid = discretise(SymmetricPair(GaussianPair(shift=shift, up=rate, down=0)), spacing=2**-8, tail=1e-14)
    masses = np.exp(grid.log_masses)
    assert masses.sum() == pytest.approx(1, abs=1e-12)
    for at in (-2, -0.5, -(2**-7), 0, 2**-7, 0.25, 1):
        on_grid = masses @ np.maximum(0, -np.expm1(at - grid.losses)) + grid.infinite
        assert on_grid == pytest.approx(worse_delta(rate, shift, at), rel=1e-7, abs=1e-13)


@pytest.mark.parametrize(("rate", "multiplier", "steps"), [(0.03, 3, 600), (0.2, 2, 30), (0.005, 1.8, 2000)])
def test_many_steps_match_dp_accounting_given_the_worse_direction(rate, multiplier, steps):
    spacing, reach = 2e-4, 30_000
    deltas = [worse_delta(rate, 2 / multiplier, index * spacing) for index in range(-reach, reach + 1)]
    step = pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(spacing, -reach, reach, deltas)
    ours = epsilon(sample_rate=rate, noise_multiplier=multiplier, steps=steps, delta=1e-5, sampling="fixed")
    assert ours == pytest.approx(step.self_compose(steps).get_epsilon_for_delta(1e-5), rel=1e-3)


@pytest.mark.parametrize(
    ("rate", "shift", "tilt"), [(0.01, 1, 7.3), (0.5, 4, 0.05), (1e-4, 0.1, 900.5), (0.9, 0.5, 30), (1e-9, 9, 1.5)]
)
def test_renyi_moments_lie_just_above_numerical_integration(rate, shift, tilt):
    with mpmath.workdps(30):
        q, s, t = map(mpmath.mpf, (rate, shift, tilt))

        def both_signs(x):
            ratio = 1 - q + q * mpmath.exp(s * (x - s / 2))
            return mpmath.npdf(x) * (ratio ** (t + 1) + ratio**-t)

        pieces = mpmath.linspace(s / 2, 15 + s * (1 + t), 30)
        at_zero = (1 - q) * (mpmath.ncdf(s / 2) - mpmath.ncdf(-s / 2))
        truth = float(mpmath.log(at_zero + mpmath.quad(both_signs, pieces, method="gauss-legendre")))
    assert truth <= SymmetricPair(GaussianPair(shift=shift, up=rate, down=0)).log_moment(tilt) <= truth * (1 + 1e-8)


def test_it_never_costs_less_than_poisson_at_half_the_noise_nor_more_than_no_sampling():
    random = np.random.default_rng(0)
    for _ in range(25):
        rate, multiplier, steps, delta = 10 ** random.uniform([-5, -0.3, 0, -10], [0, 2, 4, -3])
        plan = {"steps": int(steps), "delta": delta}
        fixed = epsilon(sample_rate=rate, noise_multiplier=multiplier, sampling="fixed", **plan)
        at_half, unsampled = (epsilon(sample_rate=q, noise_multiplier=multiplier / 2, **plan) for q in (rate, 1))
        assert at_half * 0.999 - 1e-6 <= fixed <= unsampled


@pytest.mark.parametrize("rate", [1e-300, 1e-6, 1 - 1e-12, 1])
@pytest.mark.parametrize("multiplier", [0, 1e-3, 1, 1e12])
def test_extreme_settings_get_an_answer(rate, multiplier):
    answer = epsilon(sample_rate=rate, noise_multiplier=multiplier, steps=3, delta=1e-5, sampling="fixed")
    assert answer == math.inf if multiplier == 0 else 0 <= answer < math.inf


def test_a_calibrated_guarantee_keeps_its_sampler_in_text_and_file():
    multiplier = calibrate(epsilon=3, delta=1e-6, sample_rate=0.03, steps=600, sampling="fixed")
    fixed = guarantee(event(0.03, multiplier, 600, FixedSize))
    assert 2.99 <= Guarantee.from_json(fixed.to_json()).epsilon <= 3
    assert "Sampling fixed size" in words(fixed)


@pytest.mark.parametrize("sampling", ["shuffle", None, [0, 1], FixedSize(rate=0.5)])
def test_a_foreign_sampler_is_refused_with_the_reason(sampling):
    with pytest.raises(SettingError, match="batches that Hushgrad draws itself"):
        epsilon(sample_rate=0.1, noise_multiplier=1, steps=1, delta=1e-5, sampling=sampling)
