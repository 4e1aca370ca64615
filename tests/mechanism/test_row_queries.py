"""Queries that count every row, of which one unit may have any number."""

import math

import numpy as np
import pytest
import torch

import hushgrad as hg
from hushgrad.accounting import Reserve
from hushgrad.data import Population
from hushgrad.mechanism import Queries

SHARE = 0.2


def queries(owners, *, noise=1e-7, seed=0):
    population = Population((torch.zeros(len(owners)),), hg.Units(owners, cap=8))
    return Queries(population, Reserve(purpose="finishing", share=SHARE, noise_multiplier=noise), 100, seed)


def totals(owners, rows, bound, **options):
    return queries(owners, **options).totals(rows.__getitem__, bound=bound, share=SHARE).numpy()


def test_totals_add_up_each_units_clipped_sum_whatever_the_order_of_the_rows():
    random = np.random.default_rng(0)
    owners = random.permutation(np.repeat(np.arange(300), [*random.integers(1, 20, 298), 2500, 1024]))
    rows = random.normal(0.3, 1, (len(owners), 3))
    sums = [rows[owners == unit].sum(0) for unit in range(300)]
    expected = sum(total * min(1, 6 / np.linalg.norm(total)) for total in sums)
    assert totals(owners, rows, 6) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("extra", [1, 1024, 3000])
@pytest.mark.parametrize(("value", "moves"), [(1e6, 1), (1e300, 0), (math.nan, 0), (math.inf, 0)])
def test_one_unit_moves_a_total_by_the_bound_at_most(extra, value, moves):
    owners = np.arange(2000) // 3 * 2
    rows = np.random.default_rng(0).normal(size=(len(owners), 2))
    within = totals(np.append(owners, [601] * extra), np.vstack([rows, np.full((extra, 2), value)]), 5)
    assert np.linalg.norm(within - totals(owners, rows, 5)) == pytest.approx(5 * moves, abs=1e-4)


def test_a_unit_counts_once_for_each_row_up_to_the_limit():
    owners = np.repeat([0, 1, 2], [1, 3, 500])
    assert queries(owners).counts(owners, 3, share=SHARE, max_rows=20).numpy() == pytest.approx([1, 3, 20], abs=1e-4)


def test_the_noise_grows_with_the_bound():
    owners = np.arange(4)
    counts = queries(owners, noise=2).counts(owners - 9, 5000, share=SHARE, max_rows=7)
    assert counts.std() == pytest.approx(14, rel=0.05)
    assert totals(owners, np.zeros((4, 5000)), 7, noise=2).std() == pytest.approx(14, rel=0.05)


@pytest.mark.parametrize(("heavy", "rows", "expected"), [(1, 5000, 1), (150, 60, 64)])
def test_a_bound_follows_a_group_of_units_but_not_one(heavy, rows, expected):
    owners = np.repeat(np.arange(2000 + heavy), [1] * 2000 + [rows] * heavy)
    ones = np.ones((len(owners), 1))
    asked = (queries(owners, noise=10, seed=seed) for seed in range(11))
    bounds = [each.bound_for_totals(ones.__getitem__, smallest=1, share=SHARE) for each in asked]
    assert np.median(bounds) == pytest.approx(expected, rel=0.3)
    assert 0.9 * expected < min(bounds) <= max(bounds) < 4 * expected


def test_rows_of_changing_length_are_refused():
    with pytest.raises(hg.DataError, match="fixed and public"):
        queries(np.arange(1500)).totals(lambda rows: np.ones((len(rows), 1 + (rows[0] > 0))), bound=1, share=SHARE)


def test_one_more_unit_does_not_change_how_the_totals_of_the_others_round():
    owners = np.repeat(np.arange(1, 4001), 3)
    rows = np.tile([1e18, -1e18, 1.0], 4000)[:, None]
    within = totals(np.append(owners, 0), np.vstack([rows, [[0.0]]]), 1)
    assert [within.item(), totals(owners, rows, 1).item()] == pytest.approx([4000, 4000], abs=1e-3)
