"""What is learned of a numeric target: that it is a number, its spread, and the range that bounds its predictions."""

import numpy as np
import pytest
import torch

from hushgrad.accounting import Reserve
from hushgrad.data import Population
from hushgrad.mechanism.queries import Queries
from hushgrad.tables.cells import Cells
from hushgrad.tables.schema import Target
from hushgrad.tables.schema_inference import learn_target

RANDOM = np.random.default_rng(0)
VALUES = {"days": RANDOM.poisson(4, 1000) + 1, "temperature": RANDOM.normal(37, 0.5, 1000)}


@pytest.mark.parametrize("noise", [6, 20])
@pytest.mark.parametrize("name", VALUES)
def test_a_learned_range_holds_the_median(name, noise):
    values, population = VALUES[name], Population((torch.zeros(1000, 1),))
    cells, reserve = Cells.of(values.tolist()), Reserve(purpose="preprocessing", share=0.1, noise_multiplier=noise)
    for seed in range(40):
        queries = Queries(population, reserve, len(values), seed)
        low, high = learn_target(queries, cells, Target(name=name), "regression", reserve.share).range
        assert -1e19 < low < np.median(values) < high < 1e19


def learned_targets(values, runs):
    """What `runs` draws of the noise at epsilon 1 learn of a target, with the shares of a small table."""
    population = Population((torch.zeros(len(values), 1),))
    reserve = Reserve(purpose="preprocessing", share=0.4, noise_multiplier=3.73 / 0.4**0.5, failure=1e-6)
    cells = Cells.of(values.tolist())
    for seed in range(runs):
        yield learn_target(Queries(population, reserve, len(values), seed), cells, Target(name="y"), None, 0.1)


@pytest.mark.parametrize(("mean", "deviation", "digits"), [(140, 3, 0), (7.4, 0.04, 3), (101_325, 600, 0)])
def test_a_narrow_target_gets_about_its_own_spread(mean, deviation, digits):
    values = np.random.default_rng(0).normal(mean, deviation, 800).round(digits)
    for target in learned_targets(values, 50):
        assert 0.5 < target.deviation / deviation < 2.5
        assert abs(target.mean - mean) < 1.5 * deviation


@pytest.mark.parametrize("digits", [0, 2])
def test_an_amount_that_is_mostly_zero_is_not_taken_for_classes(digits):
    random = np.random.default_rng(0)
    values = (random.lognormal(7, 0.5, 500) * (random.random(500) < 0.3)).round(digits)
    assert not any(target.classes for target in learned_targets(values, 40))


@pytest.mark.parametrize(("values", "classes"), [([0] * 49 + [1], "01"), ([1, 2, 3, 4], "1234")])
def test_small_whole_numbers_stay_classes_on_a_small_table(values, classes):
    assert {target.classes for target in learned_targets(np.resize(values, 500), 40)} == {tuple(classes)}


def test_an_amount_and_a_rare_outcome_are_told_apart_by_few_units():
    amounts = np.concatenate([np.zeros(455), np.linspace(100, 900, 45).round(2)])
    assert sum(bool(target.classes) for target in learned_targets(amounts, 100)) <= 7
    outcomes = np.repeat([0, 1], [473, 27])
    assert sum(not target.classes for target in learned_targets(outcomes, 200)) <= 1
