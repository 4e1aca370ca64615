"""Epsilon is never below the truth, and never far above it."""

import itertools
import math
import subprocess
import sys

import mpmath
import numpy as np
import pytest
from calibration import EXTREME, USUAL, inverted_epsilon, peer_distribution, peer_epsilon, random_settings
from scipy import integrate, optimize, special

from hushgrad import SettingError
from hushgrad.accounting import ClippedSum, Event, Gaussian, Poisson, composed_epsilon, epsilon, pld
from hushgrad.accounting.pld import convolve, discretise

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:hushgrad")

SETTINGS = {"sample_rate": 0.01, "noise_multiplier": 1.0, "steps": 1000, "delta": 1e-5}


def event(rate, multiplier, steps):
    query = ClippedSum(contribution="gradient", bound=1, bound_choice="fixed", normalisation="none")
    noise = Gaussian(noise_multiplier=multiplier)
    return Event(purpose="training", query=query, sampling=Poisson(rate=rate), noise=noise, steps=steps)


def gaussian_delta(shift, at):
    with mpmath.workdps(60):
        shift, at = mpmath.mpf(shift), mpmath.mpf(at)
        return mpmath.ncdf(shift / 2 - at / shift) - mpmath.exp(at) * mpmath.ncdf(-shift / 2 - at / shift)


class OneStep:
    """A step's two output distributions, straight from their definition."""

    def __init__(self, rate, multiplier, direction):
        self.sigma = multiplier
        absent = [(1.0, 0.0)]
        raised, lowered = ([(1 - rate, 0.0), (rate, mean)] for mean in (1.0, -1.0))
        self.p, self.q = {"remove": (raised, absent), "add": (absent, lowered), "replace": (raised, lowered)}[direction]
        self.span = -14 * multiplier, 1 + 14 * multiplier

    def density(self, mixture, x):
        total = sum(weight * math.exp(-(((x - mean) / self.sigma) ** 2) / 2) for weight, mean in mixture)
        return total / (self.sigma * math.sqrt(2 * math.pi))

    def loss(self, x):
        return math.log(self.density(self.p, x) / self.density(self.q, x))

    def delta(self, at):
        low, high = self.span
        if self.loss(high) <= at:
            return 0.0
        cut = low if self.loss(low) >= at else optimize.brentq(lambda x: self.loss(x) - at, low, high)
        p, q = (sum(w * special.ndtr((mean - cut) / self.sigma) for w, mean in m) for m in (self.p, self.q))
        return p - math.exp(at) * q

    def delta_after(self, other, at):
        def integrand(x):
            return other.density(other.p, x) * self.delta(at - other.loss(x))

        return integrate.quad(integrand, *other.span, epsabs=0, epsrel=1e-7, limit=200)[0]


def pld_of_direction(plan, direction, delta):
    adjacency = "replace" if direction == "replace" else "add-remove"
    composition = [
        (Poisson(rate=rate).pairs(Gaussian(noise_multiplier=sigma), adjacency)[direction == "add"], steps)
        for rate, sigma, steps in plan
    ]
    return pld.epsilon([composition], delta)


@pytest.mark.parametrize("delta", [1e-3, 1e-6, 1e-12, 1e-30])
@pytest.mark.parametrize(("multiplier", "steps"), [(0.05, 1), (0.5, 1), (3, 7), (40, 5000), (1000, 100_000)])
def test_the_grid_and_the_formula_both_bound_the_plain_gaussian(multiplier, steps, delta):
    shift = mpmath.sqrt(steps) / multiplier
    by_grid = pld_of_direction([(1, multiplier, steps)], "remove", delta)
    by_formula = epsilon(sample_rate=1, noise_multiplier=multiplier, steps=steps, delta=delta)
    assert gaussian_delta(shift, by_grid) <= delta < gaussian_delta(shift, by_grid * (1 - 5e-4))
    assert gaussian_delta(shift, by_formula) <= delta < gaussian_delta(shift, by_formula * (1 - 1e-9))


def cut_tails_early(pair, *, spacing, tail):
    return discretise(pair, spacing=spacing, tail=5e-8)


def convolve_badly(summands, **window):
    masses, error = convolve(summands, **window)
    # From three deviations above the mean, which is short of epsilon.
    indices = np.arange(len(masses))
    mean = masses @ indices
    lost = np.where(indices > mean + 3 * math.sqrt(masses @ (indices - mean) ** 2), 1e-10, 0)
    return masses - lost, error + np.linalg.norm(lost)


@pytest.mark.parametrize(
    ("name", "cruder", "true_delta"),
    [
        ("discretise", cut_tails_early, 1e-5),
        ("convolve", convolve_badly, 1e-5),
        # What wraps round from below hides what is lost above, so here the charge itself must show.
        ("_MIN_OUTSIDE_WINDOW", 5e-6, 1e-5 - 4e-6),
    ],
)
def test_each_numerical_shortcut_is_charged_to_delta(monkeypatch, name, cruder, true_delta):
    """The real errors are too small to see, so each is magnified in turn."""
    tight = pld_of_direction([(1, 10, 100)], "remove", 1e-5)
    monkeypatch.setattr(pld, name, cruder)
    found = pld_of_direction([(1, 10, 100)], "remove", 1e-5)
    assert gaussian_delta(1, found) <= true_delta
    assert tight < found < 1.05 * tight


def test_replacing_without_sampling_doubles_the_sensitivity():
    found = epsilon(sample_rate=1, noise_multiplier=4, steps=9, delta=1e-6, adjacency="replace")
    assert gaussian_delta(2 * 3 / 4, found) == pytest.approx(1e-6, rel=1e-8)


@pytest.mark.parametrize("direction", ["remove", "add", "replace"])
@pytest.mark.parametrize("delta", [1e-4, 1e-11])
@pytest.mark.parametrize(("rate", "multiplier"), [(0.002, 0.6), (0.05, 2), (0.5, 0.4), (0.95, 1)])
def test_one_step_is_bounded_in_each_direction(rate, multiplier, delta, direction):
    found = pld_of_direction([(rate, multiplier, 1)], direction, delta)
    step = OneStep(rate, multiplier, direction)
    assert step.delta(found) <= delta < step.delta(found * (1 - 2e-3) - 1e-4)


@pytest.mark.parametrize("direction", ["remove", "add", "replace"])
@pytest.mark.parametrize(("first", "second"), [((0.1, 0.8), (0.1, 0.8)), ((0.6, 2), (0.02, 0.7))])
@pytest.mark.parametrize("delta", [1e-4, 1e-9])
def test_two_steps_are_bounded_in_each_direction(first, second, delta, direction):
    plan = [(*first, 2)] if first == second else [(*first, 1), (*second, 1)]
    found = pld_of_direction(plan, direction, delta)
    one, other = OneStep(*first, direction), OneStep(*second, direction)
    assert one.delta_after(other, found) <= delta < one.delta_after(other, found * (1 - 2e-3))


def test_the_costlier_direction_decides_whichever_comes_first():
    remove, add = ([(pair, 50)] for pair in Poisson(rate=0.1).pairs(Gaussian(noise_multiplier=1), "zero-out"))
    assert pld.epsilon([add, remove], 1e-5) == pld.epsilon([remove, add], 1e-5) > pld.epsilon([add], 1e-5)


def test_many_steps_lie_just_above_the_inverse_laplace_transform():
    compared = 0
    for settings in random_settings(30, EXTREME | {"steps": (100, 1e6)}, seed=1):
        found = epsilon(**settings)
        truth = inverted_epsilon(found, **settings) if found else None
        if truth is not None:
            compared += 1
            assert truth <= found <= truth * 1.002 + 1e-5, settings
    assert compared >= 18


@pytest.mark.parametrize(("rate", "multiplier", "steps"), [(1e-5, 0.5, 1000), (1e-4, 0.8, 30), (1e-6, 0.3, 10)])
@pytest.mark.parametrize("delta", [1e-7, 1e-12])
def test_a_heavy_tail_is_not_lost(rate, multiplier, steps, delta):
    """Asking whether any one output passed a threshold already tells this much."""
    thresholds = np.linspace(0, 1 + 10 * multiplier, 5000)
    absent = special.ndtr(-thresholds / multiplier)
    present = (1 - rate) * absent + rate * special.ndtr((1 - thresholds) / multiplier)
    p, q = (-np.expm1(steps * np.log1p(-once)) for once in (present, absent))
    attack = math.log(((p - delta) / q).max())
    found = epsilon(sample_rate=rate, noise_multiplier=multiplier, steps=steps, delta=delta)
    assert attack <= found <= attack + 0.01


@pytest.mark.parametrize("settings", list(random_settings(24, USUAL, seed=2)))
def test_agrees_with_dp_accounting_on_a_fine_grid(settings):
    found = epsilon(**settings)
    peer = peer_epsilon(found, **settings)
    assert found - peer <= max(0.01, 0.002 * peer)
    assert found >= 0.998 * peer


@pytest.mark.parametrize("adjacency", ["add-remove", "replace"])
@pytest.mark.parametrize(
    "plan",
    [
        [(0.02, 1.1, 60), (1, 12, 3)],
        [(0.3, 4, 20), (0.004, 0.9, 50), (0.05, 2, 1)],
        [(1, 3, 2), (1, 5, 10)],
    ],
)
def test_mixed_events_lie_between_dp_accountings_two_estimates(plan, adjacency):
    def peer(**grid):
        total, *rest = (
            peer_distribution(sample_rate=q, noise_multiplier=z, steps=n, adjacency=adjacency, **grid)
            for q, z, n in plan
        )
        for part in rest:
            total = total.compose(part)
        return total.get_epsilon_for_delta(1e-6)

    found = composed_epsilon([event(*part) for part in plan], delta=1e-6, adjacency=adjacency)
    assert peer(spacing=2e-3, optimistic=True) <= found
    assert found == pytest.approx(peer(spacing=5e-4), rel=1e-3)


def test_splitting_an_event_changes_nothing():
    parts = [event(0.01, 1, 400), event(0.5, 0, 0), event(0.01, 1, 600)]
    assert composed_epsilon(parts, delta=1e-5, adjacency="add-remove") == epsilon(**SETTINGS)


def test_zero_out_costs_the_same_as_add_remove_and_replace_costs_more():
    assert epsilon(**SETTINGS) == epsilon(**SETTINGS, adjacency="zero-out")
    assert epsilon(**SETTINGS, adjacency="replace") > 1.3 * epsilon(**SETTINGS)


def test_settings_that_other_accountants_have_got_wrong():
    # Both figures are dp-accounting's, to the digits shown.
    large = epsilon(sample_rate=0.2, noise_multiplier=1, steps=500, delta=1e-5)
    assert 38.17 <= large < 38.18
    small = {"sample_rate": 0.2, "noise_multiplier": 3, "steps": 50, "delta": 1 / 48_000}
    assert epsilon(**small) == pytest.approx(1.961, abs=5e-4)
    assert epsilon(**small, method="rdp") == pytest.approx(2.17, abs=5e-3)


def test_tiny_deltas_give_tight_bounds_that_are_monotone():
    plan = {"sample_rate": 0.00033, "noise_multiplier": 4, "steps": 10_000, "adjacency": "add-remove"}
    deltas = [1e-20, 1e-19, 9e-19, 1e-18, 1.1e-18, 2e-18, 1e-17, 1e-15, 1e-12, 4e-7, 6e-7]
    found = [epsilon(**plan, delta=delta) for delta in deltas]
    assert all(larger > smaller for larger, smaller in itertools.pairwise(found))
    for delta, bound in zip(deltas[::3], found[::3], strict=True):
        truth = inverted_epsilon(bound, **plan, delta=delta)
        assert truth <= bound <= truth * 1.001


@pytest.mark.parametrize("method", ["pld", "rdp"])
def test_no_noise_costs_infinity_and_no_steps_cost_nothing(method):
    assert epsilon(**SETTINGS | {"noise_multiplier": 0}, method=method) == math.inf
    assert epsilon(**SETTINGS | {"noise_multiplier": 0, "steps": 0}, method=method) == 0
    assert composed_epsilon([], delta=1e-5, adjacency="replace", method=method) == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"sample_rate": 5e-324},
        {"sample_rate": 1 - 1e-16, "adjacency": "replace"},
        {"noise_multiplier": 1e-4},
        {"noise_multiplier": 1e300, "delta": 1e-30},
        {"steps": 10**9},
        {"delta": 1 - 1e-16},
    ],
)
def test_the_ends_of_each_range_give_a_finite_answer_no_larger_than_renyis(changes):
    found = epsilon(**SETTINGS | changes)
    assert type(found) is float
    assert 0 <= found <= epsilon(**SETTINGS | changes, method="rdp") < math.inf


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *itertools.product(SETTINGS, [math.nan, math.inf, -1, "1", None, True]),
        *[
            ("sample_rate", 0),
            ("sample_rate", 1.01),
            ("steps", 2.5),
            ("steps", 10**9 + 1),
            ("steps", 10**400),
        ],
        *[("delta", 0), ("delta", 1), ("delta", 1e-31), ("adjacency", "swap"), ("method", "clt")],
    ],
    ids=lambda value: str(value)[:20],
)
def test_nonsense_is_refused_by_name(name, value):
    with pytest.raises(SettingError, match=f"^{name} must"):
        epsilon(**SETTINGS | {name: value})


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (None, "events must"),
        ([1], "each of events must"),
        ([event(0.1, 1, 10**9)] * 2, "total of steps"),
        ([event(0.1, 1 + index, 1) for index in range(257)], "at most 256"),
    ],
)
def test_bad_or_too_many_events_are_refused(events, message):
    with pytest.raises(SettingError, match=message):
        composed_epsilon(events, delta=1e-5, adjacency="add-remove")


def test_importing_the_accountant_loads_nothing_heavy():
    heavy = {"torch", "scipy.stats", "scipy.signal", "scipy.optimize", "scipy.integrate"}
    script = f"import sys, hushgrad.accounting; print(sorted({heavy!r} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
