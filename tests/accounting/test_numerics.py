"""The parts under epsilon, each against arithmetic of higher precision."""

import math

import mpmath
import numpy as np
import pytest

from hushgrad.accounting import epsilon
from hushgrad.accounting.pairs import GaussianPair
from hushgrad.accounting.pld import RepeatedDraws, convolve, discretise


def integrated_log_moment(pair, tilt):
    shift = mpmath.mpf(pair.shift)

    def integrand(x):
        p = 1 - mpmath.mpf(pair.up) + pair.up * mpmath.exp(shift * (x - shift / 2))
        q = 1 - mpmath.mpf(pair.down) + pair.down * mpmath.exp(shift * (-x - shift / 2))
        return mpmath.npdf(x) * p * (p / q) ** tilt

    with mpmath.workdps(25):
        pieces = mpmath.linspace(-15, 15 + shift * (1 + 2 * tilt), 25)
        return float(mpmath.log(mpmath.quad(integrand, pieces, method="gauss-legendre")))


@pytest.mark.parametrize(("up", "down"), [(1, 0), (0, 1), (1, 1)], ids=["remove", "add", "replace"])
@pytest.mark.parametrize(
    ("rate", "shift", "tilt"),
    [(0.01, 1, 7.3), (0.5, 4, 0.05), (1e-4, 0.1, 900.5), (0.9, 0.5, 30), (0.2, 9, 1.5)],
)
def test_renyi_moments_lie_just_above_numerical_integration(rate, shift, tilt, up, down):
    pair = GaussianPair(shift=shift, up=rate * up, down=rate * down)
    truth = integrated_log_moment(pair, tilt)
    assert truth <= pair.log_moment(tilt) <= truth * (1 + 1e-9) + 1e-11


@pytest.mark.parametrize("down", [0, 0.3])
def test_orders_too_high_to_integrate_are_still_bounded(down):
    pair, tilt = GaussianPair(shift=2, up=0.3, down=down), 10_000
    # P has the raised component at least, and Q is at most N(0, 1) for outcomes above -1.
    one_term = (tilt + 1) * math.log(0.3) + tilt * (tilt + 1) * 2**2 / 2
    assert one_term - 1 <= pair.log_moment(tilt) < math.inf


def test_renyi_orders_reach_high_enough_for_a_tiny_epsilon():
    plan = {"sample_rate": 0.01, "noise_multiplier": 5000, "steps": 100, "delta": 1e-9}
    assert epsilon(**plan) < epsilon(**plan, method="rdp") < 1.25 * epsilon(**plan) < 2e-4


@pytest.mark.parametrize(("up", "down"), [(0.1, 0), (0, 0.1), (0.1, 0.1), (1, 0)])
def test_a_grid_keeps_the_mass_of_both_distributions(up, down):
    grid = discretise(GaussianPair(shift=0.8, up=up, down=down), spacing=2**-5, tail=1e-15)
    assert math.exp(grid.log_moment(0)) + grid.infinite == pytest.approx(1, abs=1e-13)
    assert 1 - 1e-9 < math.exp(grid.log_moment(-1)) <= 1


def test_the_tail_cut_from_a_grid_counts_as_infinite_loss():
    grid = discretise(GaussianPair(shift=1, up=1, down=0), spacing=2**-8, tail=1e-3)
    # Here the loss is N(1/2, 1).
    assert grid.infinite == pytest.approx(float(mpmath.ncdf(0.5 - grid.losses[-1])), rel=1e-9)
    assert math.exp(grid.log_moment(0)) == pytest.approx(1 - grid.infinite, abs=1e-13)


@pytest.mark.parametrize("copies", [1, 1000, 10**6])
def test_round_off_in_a_convolution_is_within_its_bound(copies):
    size = 16 + 2 * round(6 * math.sqrt(copies))
    first = copies // 4 - size // 2
    found, bound = convolve([RepeatedDraws(0, np.array([0.75, 0.25]), copies)], first=first, size=size)
    with mpmath.workdps(30):
        binomial = [
            float(mpmath.binomial(copies, k) * mpmath.mpf(3) ** (copies - k) / mpmath.mpf(4) ** copies)
            for k in range(first, first + size)
        ]
    assert np.linalg.norm(found - binomial) <= bound < 1e-11


def test_mass_outside_the_window_wraps_into_it():
    masses = np.random.default_rng(0).dirichlet(np.ones(40))
    found, _ = convolve([RepeatedDraws(-7, masses, 2), RepeatedDraws(3, masses[::-1], 1)], first=10, size=32)
    direct = np.convolve(np.convolve(masses, masses), masses[::-1])
    np.testing.assert_allclose(found, np.bincount((np.arange(len(direct)) - 11 - 10) % 32, direct), atol=1e-14)


def test_the_renyi_bound_falls_steadily_as_noise_grows():
    found = [
        epsilon(sample_rate=1e-4, noise_multiplier=multiplier, steps=10, delta=1e-9, method="rdp")
        for multiplier in np.geomspace(10, 1e4, 16)
    ]
    assert (np.diff(found) < 0).all()
