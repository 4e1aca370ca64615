"""The per-instance bounds against numerical integration. The tabulated values were derived apart from this code."""

import itertools
import math

import numpy as np
import pytest
from integrated import (
    excess,
    one_step_laws,
    renyi,
    rho,
    true_epsilon,
    two_step_law,
    updates,
    weights_after_one_step,
)
from scipy.special import logsumexp

from hushgrad.accounting import Plan, analytic
from hushgrad.analysis.instances import one_step, output_specific, update_rules
from hushgrad.analysis.instances.composition import Composer, raised_orders, terms, upper_terms
from hushgrad.analysis.instances.levels import FULL, SIZES, StepDivergences, at_every_step, to_levels
from hushgrad.analysis.instances.one_step import DIRECTIONS

PAIR = [0.5, -0.3]


def shifts_of(gradients, added, rate, noise, rule):
    both, _ = updates([*gradients, added], rate, rule)
    return np.abs(both[1::2] - both[::2]) / noise, updates(gradients, rate, rule)[1]


def any_rule(first, second, rate, noise, order, rule):
    """Theorem 3.6 over every tuple of batches."""
    (own, probabilities), (others, other_chances) = updates(first, rate, rule), updates(second, rate, rule)
    values, tuples = (
        np.concatenate([own, others]) / noise,
        np.array([*itertools.product(range(len(own)), repeat=order)]),
    )
    exponents = one_step.exponents(np.outer(values, values), tuples, np.arange(len(own), len(values)))
    return one_step.any_rule(exponents, np.log(probabilities)[tuples].sum(1), other_chances, order)


@pytest.mark.parametrize(
    ("case", "true", "sum_rule", "coupled", "distribution"),
    [
        (("sum", [], 1, 0.25, 1, 4), (0.447540833, 0.0868888605), 0.447540833, 0.447540833, (0.447540833, 0.5)),
        (
            ("sum", PAIR, 0.8, 0.25, 1, 4),
            (0.144593491, 0.0591868362),
            0.16485662,
            0.16485662,
            (0.598163419, 0.540471478),
        ),
        (("sum", PAIR, 0.1, 0.25, 1, 8), (0.00238220289, 0.00232463578), 0.00254056521, 0.00254056521, None),
        (
            ("mean", PAIR, 0.8, 0.25, 1, 4),
            (0.0547662272, 0.0364349261),
            0.16485662,
            0.110625889,
            (0.293239938, 0.359335915),
        ),
        (
            ("mean", [0.5, 0.6], 0.55, 0.9, 0.5, 3),
            (0.000269377876, 0.000313583864),
            1.67205843,
            0.12125843,
            (0.0208722555, 0.00311635441),
        ),
    ],
)
def test_one_step_has_its_reference_values(case, true, sum_rule, coupled, distribution):
    rule, gradients, added, rate, noise, order = case
    laws, (shifts, probabilities) = (
        one_step_laws(gradients, added, rate, noise, rule),
        shifts_of(gradients, added, rate, noise, rule),
    )
    assert (renyi(*laws, order), renyi(*laws[::-1], order)) == pytest.approx(true, rel=1e-7)
    assert one_step.divergence(shifts.max(), rate, order, "add") == pytest.approx(sum_rule, rel=1e-7)
    assert one_step.coupled(shifts, probabilities, rate, order, "add") == pytest.approx(coupled, rel=1e-7)
    if distribution:
        sets = [*gradients, added], gradients
        found = [any_rule(*pair, rate, noise, order, rule) for pair in (sets, sets[::-1])]
        assert found == pytest.approx(distribution, rel=1e-7)


def test_the_sensitivity_distribution_is_not_zero_for_equal_data():
    assert any_rule(PAIR, PAIR, 0.25, 1, 4, "mean") == pytest.approx(0.157027239, rel=1e-7)


@pytest.mark.parametrize("order", [1.3, 2.5, 7.75])
@pytest.mark.parametrize("rate", [0.02, 0.6, 1.0])
def test_fractional_orders_are_exact_for_a_lone_record_in_both_directions(order, rate):
    laws = one_step_laws([], 0.9, rate, 0.8)
    found = [one_step.divergence(0.9 / 0.8, rate, order, direction) for direction in DIRECTIONS]
    assert found == pytest.approx([renyi(*laws, order), renyi(*laws[::-1], order)], rel=1e-8)


@pytest.mark.parametrize(
    ("rule", "p", "bound", "true"),
    [
        ("sum", 1e4, 0.329801339, (0.20673, 0.12337)),
        ("mean", 1e4, 0.329774829, (0.13761, 0.09636)),
        ("mean", 10, 1.08915422, (0.13761, 0.09636)),
    ],
)
def test_one_steps_epsilon_has_its_reference_values(rule, p, bound, true):
    shifts, probabilities = shifts_of(PAIR, 0.8, 0.25, 4, rule)
    classical = math.sqrt(2 * math.log(1.25 / 2e-5)) * shifts
    assert one_step.amplified(classical, probabilities, 0.25, 5e-6, p) == pytest.approx(bound, rel=1e-7)
    laws = one_step_laws(PAIR, 0.8, 0.25, 4, rule, points=20001)
    assert (true_epsilon(*laws, 1e-5), true_epsilon(*laws[::-1], 1e-5)) == pytest.approx(true, abs=1e-5)
    assert true[0] < one_step.step_epsilon(shifts, probabilities, 0.25, 1e-5, "add") < bound
    assert true[1] < one_step.step_epsilon(shifts, probabilities, 0.25, 1e-5, "remove") < -math.log(1 - 0.25)


@pytest.mark.parametrize(("delta", "crossing"), [(1e-2, 6.77), (1e-3, 7.46), (1e-5, 8.42)])
def test_the_classical_gaussian_epsilon_is_too_low_for_large_shifts(delta, crossing):
    factor = math.sqrt(2 * math.log(1.25 / delta))
    assert analytic.epsilon((crossing - 0.01) / factor, delta) < crossing - 0.01
    assert analytic.epsilon((crossing + 0.01) / factor, delta) > crossing + 0.01


def test_no_bound_on_one_step_falls_below_the_truth():
    generator = np.random.default_rng(0)
    for case in range(60):
        gradients, added = generator.uniform(-1, 1, case % 3).tolist(), generator.uniform(-1, 1)
        rate, noise, rule = min(1, generator.uniform(0.02, 1.1)), generator.uniform(0.3, 2), ("sum", "mean")[case % 2]
        order, delta, sets = (
            generator.uniform(1.1, 4),
            10 ** generator.uniform(-7, -1),
            ([*gradients, added], gradients),
        )
        laws, moved = (
            one_step_laws(gradients, added, rate, noise, rule, 1501),
            shifts_of(gradients, added, rate, noise, rule),
        )
        for direction, way in zip(DIRECTIONS, (1, -1), strict=True):
            whole = math.ceil(order)
            assert one_step.coupled(*moved, rate, order, direction) >= renyi(*laws[::way], order) - 1e-10
            assert any_rule(*sets[::way], rate, noise, whole, rule) >= renyi(*laws[::way], whole) - 1e-10
            assert excess(*laws[::way], one_step.step_epsilon(*moved, rate, delta, direction)) <= delta


@pytest.mark.parametrize("rule", update_rules.RULES)
def test_sampled_batches_give_the_exact_bounds_where_all_batches_are_alike(rule):
    """With both other records always drawn, each exponent has a closed form, and only the record's draws are random."""
    plan = Plan(size=10, batch_size=3, steps=1, noise_multiplier=1.5, delta=1e-5, adjacency="zero-out")
    count = update_rules.batch_count(4)
    sums = np.array([*[1.1] * count, -0.4])
    batches = update_rules.BatchSums(np.outer(sums, sums), np.full(count, 2))
    shift = (0.4 if rule == "sum" else 3 * (1.1 / 2 - 0.7 / 3)) / 1.5
    add, remove = (update_rules.rule_figures(batches, plan, 4, rule, direction) for direction in DIRECTIONS)
    assert [*add.any_rule, *add.coupled] == pytest.approx([rho(4, shift, 0.3)] * 2)
    assert remove.any_rule == pytest.approx([0.3 * 4 * shift**2 / 2])
    assert add.shift_quantiles == pytest.approx(shift)
    assert (remove.exponent_quantiles[0], remove.exponent_quantiles[-1]) == pytest.approx((0, 6 * shift**2))


def sharp(shifts, rate, order, p):
    """`shifts` is (runs, steps). The references round each order up, and use the "add" formula in both directions."""
    orders = raised_orders(order, p, shifts.shape[1])
    each = [rho(math.ceil(a - 1e-9), column, rate) for a, column in zip(orders, shifts.T[::-1], strict=True)]
    return terms(np.array(each).T[..., None], orders, p)[::-1, 0]


def published(shifts, rate, order, p):
    """The theorem as published, with orders rounded up as its authors do. The sharp form never exceeds it."""
    total, raised = 0.0, order
    for back, column in enumerate(shifts.T[::-1]):
        moments = (math.ceil(raised) - 1) * rho(math.ceil(raised), column, rate)
        total += ((p - 1) / p) ** back * (logsumexp(p * moments) - math.log(len(column))) / p
        raised = raised * p / (p - 1) - 1 / p
    return total / (order - 1)


def two_step_sizes(values, record, rate, noise, learning_rate, count):
    weights = weights_after_one_step(values, rate, noise, learning_rate, count)
    return np.abs(np.stack([0 * weights, weights], 1) - record).clip(max=1)


@pytest.mark.parametrize(
    ("case", "true", "sharp_form", "published_form", "worst"),
    [
        ((PAIR, 0.4, 0.25, 1, 0.2, 6, 6), (0.0951, 0.0618), (1.18829, 1.19507), (1.20618, 1.21296), 2.72634),
        (([], 0.6, 0.5, 1, 0.3, 3, 3), (0.2931, 0.2666), (0.60816, 0.66203), (0.823, 0.87686), 1.39378),
        (([], 0, 0.7, 1.5, 1, 4, 6), (0.4361, 0.2376), (0.53313, 0.53313), (0.53313, 0.53313), 1.13812),
    ],
)
def test_two_steps_have_their_reference_values(case, true, sharp_form, published_form, worst):
    values, record, rate, noise, learning_rate, order, p = case
    sets = [*values, record], values
    laws = [two_step_law(each, rate, noise, learning_rate, 401)[0] for each in sets]
    assert (renyi(*laws, order), renyi(*laws[::-1], order)) == pytest.approx(true, abs=1e-3)
    shifts = [two_step_sizes(each, record, rate, noise, learning_rate, 40_000) / noise for each in sets]
    assert [sharp(each, rate, order, p).sum() for each in shifts] == pytest.approx(sharp_form, abs=1e-4)
    assert [published(each, rate, order, p) for each in shifts] == pytest.approx(published_form, abs=1e-4)
    assert 2 * one_step.divergence(1 / noise, rate, order, "add") == pytest.approx(worst, abs=1e-4)
    if record == 0:  # Summing plain means falls below the truth here.
        assert rho(order, shifts[0], rate).mean(0).sum() == pytest.approx(0.36729, abs=1e-4)


def test_the_first_step_has_the_highest_order():
    sizes = np.array([[1, 0.6, 0.2], [1, 0.4, 0.3], [1, 0.5, 0.9]])
    assert raised_orders(4, 9, 3)[::-1] == pytest.approx([4.796875, 4.375, 4])
    found = sharp(sizes / 1.5, 0.1, 4, 9)
    assert [*found, found.sum()] == pytest.approx([0.0169831459, 0.00317676696, 0.00379482285, 0.0239547357], rel=1e-7)
    assert published(sizes / 1.5, 0.1, 4, 9) == pytest.approx(0.0254556158, rel=1e-7)

    levels = to_levels(sizes)
    composed = Composer(levels[..., None], StepDivergences(0.1, 1.5, "add"), 4, 9).compose(0.05)
    expected = 0
    for order, column in zip([4.796875, 4.375, 4], SIZES[levels].T, strict=True):
        true = np.array([renyi(*one_step_laws([], size, 0.1, 1.5), order) for size in column])
        expected += math.log(np.exp(9 * (order - 1) * true).mean()) / (9 * (order - 1))
    assert (*composed.estimate, composed.worst) == pytest.approx((expected, 0.0378679698), rel=1e-7)


def test_the_raised_order_stays_near_the_order_but_can_pass_a_cliff():
    assert raised_orders(8, 3000, 1000)[-1] == pytest.approx(10.8, abs=0.05)
    found = [one_step.divergence(1 / 0.8, 128 / 60000, order, "add") for order in (8, 9, 10)]
    assert found == pytest.approx([7.39e-4, 0.157, 0.98], rel=5e-3)
    composed = Composer(np.full((2, 50, 1), FULL, np.uint8), StepDivergences(128 / 60000, 0.8, "add"), 8, 150).compose(
        0.05
    )
    assert [*composed.estimate, *composed.limit] == [composed.worst] * 2


def test_no_bound_on_two_steps_falls_below_the_truth():
    generator = np.random.default_rng(1)
    for case in range(12):
        values, record = generator.uniform(-1, 1, case % 2).tolist(), generator.uniform(-0.6, 0.6)
        setting = rate, noise, _ = generator.uniform([0.05, 0.8, 0.05], [0.95, 2, 0.8])
        order, p, sets = generator.uniform(1.2, 4), generator.uniform(1.5, 12), ([*values, record], values)
        laws = [two_step_law(each, *setting, 161)[0] for each in sets]
        for direction, way in zip(DIRECTIONS, (1, -1), strict=True):
            levels = to_levels(two_step_sizes(sets[::way][0], record, *setting, 2000))
            composed = Composer(levels[..., None], StepDivergences(rate, noise, direction), order, p).compose(0.05)
            assert renyi(*laws[::way], order) <= composed.estimate[0] <= composed.limit[0] <= composed.worst


def test_the_upper_limit_is_hoeffdings_and_covers_what_the_estimate_misses():
    orders, full = np.array([3.0]), np.array([0.2])
    assert upper_terms(np.array([[0.05]]), full, orders, 4, 0.1).item() == pytest.approx(
        math.log(math.exp(8 * 0.05) + 0.1 * math.expm1(8 * 0.2)) / 8
    )
    # Each column is an experiment of 30 runs, in which a step is full once in 20 times and otherwise nothing.
    levels, costs = (
        FULL * (np.random.default_rng(0).random((30, 1, 400)) < 0.05).astype(np.uint8),
        StepDivergences(0.3, 1, "add"),
    )
    true = math.log(0.95 + 0.05 * math.exp(8 * costs.at(3.0, FULL))) / 8
    composed = Composer(levels, costs, 3.0, 4).compose(0.05)
    assert (composed.estimate < true).mean() > 0.4
    assert (composed.limit >= true).all()
    assert composed.limit.max() < composed.worst


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_tabulating_only_ever_rounds_up(direction):
    sizes = np.concatenate([[0, 1e-12, 1], np.random.default_rng(0).random(500)])
    rounded = SIZES[to_levels(sizes)]
    assert (sizes <= rounded).all()
    assert (rounded[:3] == [0, SIZES[1], 1]).all()
    assert (rounded - sizes).max() < 0.012
    costs, orders, used = StepDivergences(0.01, 0.9, direction), raised_orders(6, 120, 40), np.array([30, 200, FULL])
    ratios = costs.rising_table(orders, used)[:, used] / costs.table(orders, used)[:, used]
    assert ratios.min() > 1 - 1e-6
    assert np.median(ratios) < 1.001


def test_unmeasured_steps_are_charged_in_full_unless_interpolated():
    levels, measured = np.array([[10], [40]], np.uint8), np.array([0, 3])
    assert at_every_step(levels, measured, 5, interpolate=False)[:, 0].tolist() == [10, FULL, FULL, 40, FULL]
    assert at_every_step(levels, measured, 5, interpolate=True)[:, 0].tolist() == [10, 10, 40, 40, 40]
    sums = output_specific.path_sums(levels, measured, 5, StepDivergences(0.1, 2, "add"), np.array([3.0]))
    low, high, full = rho(3, SIZES[[10, 40, FULL]] / 2, 0.1)
    assert (sums.bound.item(), sums.estimate.item()) == pytest.approx((low + high + 3 * full, 2 * low + 3 * high))


def test_every_records_path_is_summed_apart():
    levels = np.random.default_rng(0).integers(0, FULL + 1, (7, 600), np.uint8)
    sums = output_specific.path_sums(levels, np.arange(7), 7, StepDivergences(0.1, 2, "add"), np.array([2.0, 5.0]))
    assert pytest.approx(np.array([rho(order, SIZES[levels] / 2, 0.1).sum(0) for order in (2, 5)])) == sums.bound.T


@pytest.mark.parametrize("delta", [1e-2, 1e-5])
def test_a_paths_own_epsilon_is_exceeded_by_no_more_than_delta(delta):
    (first, weights), (second, _) = (two_step_law(values, 0.5, 1, 0.3) for values in ([0.4], []))
    levels = to_levels(np.abs(np.stack([0 * weights, weights]) - 0.4))
    sums = output_specific.path_sums(levels, np.arange(2), 2, StepDivergences(0.5, 1, "add"), output_specific.TILTS + 1)
    epsilons = output_specific.epsilons(sums.bound, output_specific.TILTS, delta)
    assert epsilons.min() < epsilons.max() / 2
    assert excess(first, second, epsilons[:, None]) <= delta < excess(first, second, epsilons[:, None] / 3)
