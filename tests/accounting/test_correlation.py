"""The cost of correlated noise, against dense matrices and a search over every pattern."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import toeplitz

import hushgrad as hg
from hushgrad.accounting import Gaussian, Plan, Poisson, composed_epsilon
from hushgrad.accounting.correlation import Banded, BufferedToeplitz, Correlation, CyclicPoisson, FixedTurns
from hushgrad.accounting.correlation_design import best_for
from hushgrad.accounting.search import events_of
from hushgrad.mechanism.assumptions import Provenance, build_guarantee, central_assumptions


def buffered(weights, decays):
    return BufferedToeplitz(noise_multiplier=1, weights=weights, decays=decays)


BLT = buffered((0.3, 0.2), (0.9, 0.5))
BAND = Banded(noise_multiplier=1, bands=(0.5, 0.375, 0.3125))
MATRICES = [BLT, BAND, buffered((0.1, 0.2, 0.7), (1.0, 0.8, 0.0))]


def dense(noise, steps):
    """C, from the formula that a guarantee states."""
    if isinstance(noise, Banded):
        column = [1, *noise.bands, *[0] * steps][:steps]
    else:
        column = [1, *(np.dot(noise.weights, np.power(noise.decays, j)) for j in range(steps - 1))]
    return np.tril(toeplitz(column))


def running_sum_error(correlation, steps):
    return correlation.relative_error(steps) * math.sqrt((steps + 1) / 2)


def guarantee_of(plan):
    assumptions = central_assumptions("example", 1)
    return build_guarantee(events_of(plan), plan, Provenance(), assumptions, unit="example", seed=None)


@pytest.mark.parametrize(
    ("matrix", "sensitivity", "error"),
    [
        (buffered((0,), (0,)), 1.732051, 2.549510),
        (buffered((0.5,), (0.5,)), 2.082745, 1.541104),
        (BAND, 2.113018, 1.454246),
        (BLT, 2.726235, 1.285944),
    ],
    ids=["independent", "one decay", "banded square root", "BLT"],
)
def test_reference_values_for_three_turns_in_twelve_steps(matrix, sensitivity, error):
    correlation = Correlation(matrix=matrix, pattern=FixedTurns(participations=3, separation=4))
    assert correlation.reduction(12).sensitivity == pytest.approx(sensitivity, abs=1e-6)
    assert running_sum_error(correlation, 12) == pytest.approx(error, abs=1e-6)


def test_reference_sensitivity_of_the_banded_inverse_square_root():
    inverse = np.tril(toeplitz([1, -1 / 2, -1 / 8, -1 / 16, *[0] * 8]))
    found = FixedTurns(participations=3, separation=4).reduction(np.linalg.inv(inverse)[:, 0])
    assert found.sensitivity == pytest.approx(2.592451, abs=1e-6)


def test_the_best_band_and_its_noise_are_the_reference_ones():
    best = best_for(CyclicPoisson(groups=4, rate=0.4), 100)
    norm = np.linalg.norm(best.matrix.coefficients(4))
    assert best.matrix.coefficients(4) / norm == pytest.approx([0.6830, 0.4828, 0.4145, 0.3587], abs=2e-3)
    assert running_sum_error(best, 100) * norm == pytest.approx(3.9161, abs=1e-3)
    plan = Plan.resolve(1000, epsilon=3, steps=100, batch_size=100, noise=best)
    assert plan.noise_multiplier / norm == pytest.approx(3.02, abs=0.01)


@pytest.mark.parametrize("matrix", MATRICES)
def test_sensitivity_in_turns_is_that_of_the_worst_pattern(matrix):
    for steps, separation, participations in itertools.product((1, 5, 9), (1, 2, 4, 11), (1, 2, 3, 9)):
        columns = dense(matrix, steps)
        worst = max(
            np.linalg.norm(columns[:, joined].sum(1))
            for count in range(1, participations + 1)
            for joined in itertools.combinations(range(steps), count)
            if all(np.diff(joined) >= separation)
        )
        turns = FixedTurns(participations=participations, separation=separation)
        assert worst <= turns.reduction(matrix.coefficients(steps)).sensitivity <= worst * (1 + 1e-8)


@pytest.mark.parametrize("matrix", MATRICES)
def test_cyclic_sensitivity_bounds_the_spectral_norm_of_every_group_also_after_a_restart(matrix):
    for steps, groups in itertools.product((1, 7, 40), (1, 2, 4, 9)):
        whole = dense(matrix, steps)
        restarted = whole.copy()
        restarted[steps // 2 :, : steps // 2] = 0
        found = CyclicPoisson(groups=groups, rate=0.5).reduction(matrix.coefficients(steps))
        for columns, group in itertools.product((whole, restarted), range(min(groups, steps))):
            assert np.linalg.norm(columns[:, group::groups], 2) <= found.sensitivity
            assert columns[:, group::groups].shape[1] <= found.steps


@pytest.mark.parametrize("adjacency", ["zero-out", "replace"])
def test_epsilon_is_that_of_the_equivalent_independent_steps(adjacency):
    (event,) = events_of(Plan.resolve(100, noise_multiplier=1, steps=12))
    in_turns = replace(
        event, sampling=FixedTurns(participations=3, separation=4), noise=replace(BLT, noise_multiplier=5)
    )
    cyclic = replace(event, sampling=CyclicPoisson(groups=5, rate=0.2), noise=replace(BAND, noise_multiplier=2))
    for correlated, rate, multiplier, steps in (
        (in_turns, 1, 5 / 2.726235, 1),
        (cyclic, 0.2, 2 / math.hypot(1, *BAND.bands), 3),
    ):
        expected = hg.epsilon(
            sample_rate=rate, noise_multiplier=multiplier, steps=steps, delta=1e-5, adjacency=adjacency
        )
        assert composed_epsilon([correlated], delta=1e-5, adjacency=adjacency) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("batch_size", "steps", "epsilon", "best_band"), [(512, 1170, 3, 12.8), (30, 2000, 3, 3.8), (30, 2000, 8, 2.0)]
)
def test_three_buffers_come_within_a_tenth_of_the_best_band_of_any_width(batch_size, steps, epsilon, best_band):
    plan = Plan.resolve(60_000, epsilon=epsilon, delta=1e-5, batch_size=batch_size, steps=steps, noise="correlated")
    assert plan.noise_multiplier * running_sum_error(plan.correlation, steps) < 1.1 * best_band
    assert 0.99 * epsilon < plan.epsilon_after(steps) <= epsilon


@pytest.mark.parametrize(
    ("batch_size", "steps", "is_chosen"), [(30, 2000, True), (512, 1170, True), (2048, 1160, False)]
)
def test_a_recipe_takes_correlated_noise_only_where_it_cuts_the_error_by_a_quarter(batch_size, steps, is_chosen):
    plan = Plan.resolve(60_000, epsilon=3, delta=1e-5, batch_size=batch_size, steps=steps, noise="auto")
    assert (plan.correlation is not None) == is_chosen


def test_a_guarantee_states_its_matrix_and_pattern_and_is_recomputed_from_them():
    guarantee = guarantee_of(Plan.resolve(1000, noise_multiplier=4, batch_size=10, epochs=3, noise="correlated"))
    text = " ".join(str(guarantee).split())
    assert f"{guarantee.events[0].noise.decays[0]:.6g}^(j - 1)" in text
    assert "at most 3 steps, at least 100 apart" in text
    assert hg.Guarantee.from_json(guarantee.to_json()) == guarantee
    assert json.loads(guarantee.to_json()) == guarantee.to_dict()
    for part, name, value in (("sampling", "separation", 1), ("noise", "noise_multiplier", 3)):
        data = guarantee.to_dict()
        data["events"][0][part][name] = value
        with pytest.raises(hg.DataError, match="altered"):
            hg.Guarantee.from_dict(data)


def test_what_no_reduction_covers_is_refused():
    (event,) = events_of(Plan.resolve(100, noise_multiplier=1, steps=12))
    turns = FixedTurns(participations=1, separation=1)
    for make, words in (
        (lambda: replace(event, sampling=Poisson(rate=0.1), noise=BLT), "cannot be accounted"),
        (lambda: replace(event, sampling=turns, noise=Gaussian(noise_multiplier=1)), "cannot be accounted"),
        (lambda: replace(event, sampling=turns, noise=BLT, steps=10**9), "at most 100,000"),
        (lambda: Banded(noise_multiplier=1, bands=(0.2, 0.3)), "must not increase"),
        (lambda: Banded(noise_multiplier=1, bands=(-0.2,)), "from 0 to 1"),
        (lambda: buffered((0.6, 0.6), (0.5, 0.5)), "add up to 1"),
        (lambda: buffered((0.6,), (1.01,)), "from 0 to 1"),
        (lambda: Plan.resolve(100, epsilon=1, noise="correlated", sampling="fixed"), "sampling 'fixed'"),
    ):
        with pytest.raises(hg.SettingError, match=words):
            make()
