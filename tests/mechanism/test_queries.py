import math

import numpy as np
import pytest
import torch
from scipy.stats import binomtest, kstest

import hushgrad as hg
from hushgrad.accounting import Reserve
from hushgrad.data import Population
from hushgrad.mechanism import Queries, Tokens

SHARE = 0.2


def queries(owners, *, multiplier=1e-7, failure=1e-6, seed=0, cap=None):
    """`owners` is each row's unit, or a number of rows that are each a unit."""
    rows = owners if isinstance(owners, int) else len(owners)
    population = Population((torch.zeros(rows),), None if isinstance(owners, int) else hg.Units(owners, cap=cap))
    reserve = Reserve(purpose="preprocessing", share=SHARE, noise_multiplier=multiplier, failure=failure)
    return Queries(population, reserve, 100, seed)


def named(words, **more):
    names, codes = np.unique(words, return_inverse=True)
    return Tokens(codes, names.__getitem__, **more)


ASK = {
    "sum": lambda asked, rows: asked.sum(rows, bound=2, share=SHARE) / 2,
    "second moment": lambda asked, rows: asked.second_moment(rows, bound=2, share=SHARE) / 4,
    "blocks": lambda asked, rows: asked.second_moment(rows.view(-1, 3, 2), bound=2, share=SHARE) / 4 / math.sqrt(3),
    "counts": lambda asked, rows: asked.counts(rows[:, 0].nan_to_num().clamp(-9, 9).long(), 10, share=SHARE),
}


@pytest.mark.parametrize("kind", ASK)
@pytest.mark.parametrize(("extra", "cap"), [(1, None), (1500, None), (1500, 7)])
@pytest.mark.parametrize(("value", "moves"), [(1e6, 1), (math.nan, None), (math.inf, None), (3e38, None)])
def test_one_unit_moves_an_answer_by_its_bound_at_most(kind, extra, cap, value, moves):
    rows, owners = torch.randn(40, 6, generator=torch.Generator().manual_seed(0)), np.arange(40) // 4
    more = torch.cat([rows, torch.full((extra, 6), value)]), np.append(owners, [99] * extra)
    without, within = (ASK[kind](queries(ids, cap=cap), data) for data, ids in ((rows, owners), more))
    moved = (within - without).norm().item()
    assert moved <= 1 + 1e-4
    assert moves is None or moved == pytest.approx(moves, abs=1e-4)


@pytest.mark.parametrize("autocast", [False, True])
def test_round_off_among_many_rows_adds_nothing_to_what_one_can_do(autocast):
    rows = torch.rand(60_001, 2, generator=torch.Generator().manual_seed(0)) + 1
    with torch.autocast("cpu", enabled=autocast):
        within, without = (ASK["second moment"](queries(len(data)), 2 * data) for data in (rows, rows[1:]))
    assert (within - without).norm().item() == pytest.approx(1, abs=1e-5)


def test_a_row_is_clipped_even_if_its_square_underflows():
    found = queries(1).sum(np.array([[1e-165]]), bound=1e-170, share=SHARE)
    assert found.item() / 1e-170 == pytest.approx(1, abs=1e-5)


def test_sums_match_a_loop_over_units_however_they_are_chunked():
    rows = torch.randn(2500, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    owners = np.random.default_rng(0).integers(40, size=2500)
    clipped = torch.stack([row * min(1, 1.5 / row.norm()) for row in rows])
    units = [clipped[owners == unit] for unit in range(40)]
    for given in (lambda: rows, rows.numpy, lambda: iter(rows.split([0, 7, 1200, 1293]))):
        found = queries(owners).sum(given(), bound=1.5, share=SHARE)
        torch.testing.assert_close(found, sum(unit.mean(0) for unit in units), atol=1e-5, rtol=0)
        found = queries(owners).second_moment(given(), bound=1.5, share=SHARE)
        torch.testing.assert_close(found, sum(unit.T @ unit / len(unit) for unit in units), atol=1e-5, rtol=0)


def test_a_cap_limits_the_rows_that_are_used():
    found = queries([0] * 50, cap=4).counts(np.arange(50), 50, share=SHARE)
    assert sorted(found.round(decimals=3).tolist()) == [0] * 46 + [0.25] * 4


def test_the_noise_of_all_the_queries_adds_up_to_the_event():
    asked, many = queries(6000, multiplier=3, failure=1 - 1e-9), 20_000
    tokens = Tokens(np.arange(6000) // 3, None)
    crowd = queries(300_000, multiplier=3, failure=1e-3)
    heavy, light = crowd.histograms([Tokens(np.arange(300_000) // 150, None)] * 2, share=0.1, weights=[3, 1])
    assert len(heavy) == len(light) == 2000
    moment = asked.second_moment(torch.zeros(6000, 200), bound=2, share=0.02) / 4
    noises = {
        0.075: np.array(list(heavy.values())) - 150,
        0.025: np.array(list(light.values())) - 150,
        0.05: asked.counts(-1 - tokens.codes, many, share=0.05).numpy(),
        0.03: asked.sum(torch.zeros(1, 2000).expand(6000, -1), bound=5, share=0.03).numpy() / 5,
        0.02: moment[tuple(torch.triu_indices(200, 200, 1))].numpy() * math.sqrt(2),
    }
    assert torch.equal(moment, moment.T)
    assert sum(noise.var() ** -1 for noise in noises.values()) == pytest.approx(1 / 3**2, rel=0.05)
    for share, noise in noises.items():
        assert kstest(noise / asked.deviation(share), "norm").pvalue > 1e-3


@pytest.mark.parametrize("rows", [1, 1000])
def test_a_token_of_one_unit_never_passes(rows):
    """Even with a threshold so low that most other tokens do."""
    owners = np.append(np.arange(200).repeat(rows), np.arange(200, 600))
    codes = np.append(np.arange(200).repeat(rows), 1000 + np.arange(400) // 2)
    (found,) = queries(owners, multiplier=50, failure=0.9).histograms([Tokens(codes, None)], share=SHARE)
    assert len(found) > 150
    assert min(found) >= 1000


def test_a_unit_with_many_rows_adds_one_count_to_each_column():
    codes = np.arange(3000) % 300
    owners = np.append(np.arange(3000), [5000] * 300)
    without = queries(np.arange(3000)).histograms([Tokens(codes, None)] * 2, share=SHARE)
    within = queries(owners).histograms([Tokens(np.append(codes, np.arange(300)), None)] * 2, share=SHARE)
    for before, after in zip(without, within, strict=True):
        assert sorted(round(after[token] - before[token], 3) for token in range(300)) == [0] * 299 + [1]


def test_a_second_holder_shows_a_token_as_rarely_as_is_charged():
    """Each of the pairs stands for the one token a column that a neighbour can bring in."""
    pairs, asked = 50_000, queries(100_000, multiplier=4, failure=0.04)
    column = Tokens(np.arange(2 * pairs) // 2, None)
    found = [*asked.histograms([column] * 3, share=0.15, weights=[4, 1, 1]), *asked.histograms([column], share=0.05)]
    passed = sum(map(len, found))
    assert binomtest(passed, 4 * pairs, 0.04 / 4, alternative="greater").pvalue > 0.01
    assert passed > 0.9 * 0.04 * pairs


def test_an_answer_shows_nothing_of_the_codes_or_the_order_of_rows():
    words = np.array(["pear"] * 300 + ["fig"] * 200 + ["apple"] * 100)
    (plain,) = queries(600, multiplier=2).histograms([named(words)], share=SHARE)
    names, shuffled = np.array(["fig", "lone", "pear", "apple"]), np.random.default_rng(0).permutation([*words, "lone"])
    codes = np.array([names.tolist().index(word) for word in shuffled])
    (other,) = queries(601, multiplier=2).histograms([Tokens(codes, names.__getitem__)], share=SHARE)
    (secure,) = queries(601, multiplier=2, seed=None).histograms([Tokens(codes, names.__getitem__)], share=SHARE)
    assert list(plain.items()) == list(other.items())
    assert list(secure) == list(plain) == ["apple", "fig", "pear"]
    assert secure != plain


def test_rows_without_a_token_are_not_counted():
    (found,) = queries(90).histograms([named(["a", "b", "b"] * 30, where=np.arange(90) % 3 == 1)], share=SHARE)
    assert found == {"b": pytest.approx(30, abs=1e-3)}


def test_no_two_queries_share_their_noise_and_the_reserve_runs_out():
    asked = queries(4, multiplier=1)
    answers = {asked.sum(torch.zeros(4, 3), bound=1, share=SHARE / 7).sum().item() for _ in range(7)}
    assert len(answers) == 7
    with pytest.raises(hg.BudgetExceeded, match="set aside for preprocessing"):
        asked.counts([0] * 4, 1, share=1e-6)


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda q: q.histograms([np.zeros(4, int)], share=SHARE), "must be Tokens"),
        (lambda q: q.histograms([Tokens(np.zeros(4), None)], share=SHARE), "whole number"),
        (lambda q: q.histograms([Tokens([0, 0, 1, 1], lambda c: ["a"] * len(c))], share=SHARE), "token of its own"),
        (lambda q: q.histograms([Tokens([0] * 4, None)], share=SHARE, weights=[1, 1]), "weights must"),
        (lambda q: queries(4, failure=0).histograms([Tokens([0] * 4, None)], share=SHARE), "part of delta"),
        (lambda q: q.sum([torch.zeros(4, 2)] * 2, bound=1, share=SHARE), "one row for each"),
        (lambda q: q.sum(torch.zeros(3, 2), bound=1, share=SHARE), "one row for each"),
        (lambda q: q.sum([torch.zeros(3, 9), torch.ones(1, 1)], bound=1, share=SHARE), "same shape"),
        (lambda q: q.sum(torch.zeros(4, 2), bound=1, share=math.nan), "share must"),
    ],
)
def test_a_query_that_could_not_be_accounted_is_refused(ask, cause):
    with pytest.raises(hg.HushgradError, match=cause):
        ask(queries(4))
