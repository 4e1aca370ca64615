"""A federation's queries have the noise that is accounted, and name no value that few of a site's units hold."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from scipy.stats import norm

from hushgrad.accounting import Reserve
from hushgrad.data import Population
from hushgrad.errors import BudgetExceeded
from hushgrad.federated.terms import FederationSettings
from hushgrad.federated.trust.distributed import DistributedRecordDP
from hushgrad.mechanism import heavy_hitters
from hushgrad.mechanism.federated_queries import DeployedQueries, NoiseSource, Party, QueryNoise, SimulatedQueries
from hushgrad.mechanism.queries import Bins, Tokens

MULTIPLIER = 3.0
RESERVE = Reserve(purpose="preprocessing", share=0.5, noise_multiplier=MULTIPLIER, failure=1e-6)
SITES = range(4)
BINS = 20_000


def noise_from(source, protects_clients=False):
    return QueryNoise(source=source, multipliers=(MULTIPLIER,), protects_clients=protects_clients, corrupt=1)


@dataclass
class Alone:
    """An exchange whose answer is one site's own part, or whatever `names` a coordinator makes up."""

    names: list = field(default_factory=list)
    shown: list = field(default_factory=list)

    def sum(self, request):
        return request.release(request.own())

    def union(self, columns, own):
        self.shown = own()
        return self.names


def at_site(source, rows, exchange=None, units=None):
    party = Party(noise_from(source), SITES, 0, exchange or Alone())
    return DeployedQueries(Population((torch.zeros(rows),), units), RESERVE, rows, party)


def tokens_of(values):
    names, codes = np.unique(values, return_inverse=True)
    return Tokens(codes, names.__getitem__)


@pytest.mark.parametrize(
    ("source", "own_part"),
    [(NoiseSource.SERVER, 1), (NoiseSource.EACH_SITE, 1), (NoiseSource.SHARES, 1 / math.sqrt(3))],
)
def test_each_of_several_counts_gets_the_noise_that_its_share_pays_for(source, own_part):
    queries = at_site(source, 1000)
    columns = [Bins(np.zeros(1000, int), BINS), Bins(np.ones(1000, int), BINS)]
    for code, counts in enumerate(queries.counts_of_each(columns, share=0.125, max_rows=2)):
        # A quarter of the reserve doubles the noise, and so does the bound.
        assert counts[2:].std() == pytest.approx(4 * MULTIPLIER * own_part, rel=0.03)
        assert counts[code] == pytest.approx(1000, abs=80)
    with pytest.raises(BudgetExceeded):
        queries.counts_of_each(columns, share=0.13)


@pytest.mark.parametrize(
    ("source", "growth"), [(NoiseSource.SERVER, 1), (NoiseSource.EACH_SITE, 2), (NoiseSource.SHARES, math.sqrt(4 / 3))]
)
def test_a_simulated_answer_has_all_the_sites_noise(source, growth):
    population = Population((torch.zeros(8),))
    queries = SimulatedQueries(population, np.arange(8) % 4, RESERVE, 8, noise_from(source), SITES, insecure_seed=0)
    assert queries.deviation(0.5) == pytest.approx(growth * MULTIPLIER)
    assert queries.counts(np.zeros(8, int), BINS, share=0.5)[1:].std() == pytest.approx(growth * MULTIPLIER, rel=0.03)


def test_one_unit_moves_a_site_s_integers_no_further_than_is_accounted(monkeypatch):
    monkeypatch.setattr("hushgrad.mechanism.federated_queries.DiscreteGaussians.take", lambda _, count: 0)
    sent = []

    class Recording(Alone):
        def sum(self, request):
            sent.append(request.own())
            return sent[-1]

    rows = torch.randn(50, 64)
    for last in (0.0, 1e30, math.nan):
        rows[-10:] = last
        units = np.minimum(np.arange(50), 40)
        at_site(NoiseSource.SHARES, 50, Recording(), units).totals(rows.__getitem__, bound=7, share=0.5)
    shares = noise_from(NoiseSource.SHARES).shares(SITES, 64, 1.0)
    assert 0.99 * shares.threshold < np.linalg.norm(sent[1] - sent[0]) <= shares.sensitivity
    assert (sent[2] == sent[0]).all()
    assert shares.noise_multiplier >= MULTIPLIER


def test_a_site_names_only_what_many_of_its_own_units_hold():
    values = ["common"] * 100 + ["few"] * 3 + ["one person's"] * 500
    units = np.minimum(np.arange(len(values)), 103)
    exchange = Alone(names=[["common"]])
    (found,) = at_site(NoiseSource.SHARES, len(values), exchange, units).histograms([tokens_of(values)], share=0.5)
    assert exchange.shown == [["common"]]
    assert found["common"] == pytest.approx(100, abs=6 * MULTIPLIER)


def test_a_value_that_the_coordinator_names_is_answered_with_all_of_the_site_s_noise():
    """Whether none, one or two of its units hold the value, the answer is the same noise."""
    held = [f"once {n}" for n in range(3000)] + [f"twice {n}" for n in range(3000)] * 2
    asked = [f"{kind} {n}" for kind in ("never", "once", "twice") for n in range(3000)]
    sent = []

    class Recording(Alone):
        def sum(self, request):
            sent.append(request.own())
            return sent[-1]

    at_site(NoiseSource.SHARES, len(held), Recording(names=[asked])).histograms([tokens_of(held)], share=0.5)
    for answers in sent[0].reshape(3, -1):
        assert (answers.mean(), answers.std()) == pytest.approx((0, MULTIPLIER), abs=0.3)


def test_a_value_that_is_common_at_one_site_is_counted_at_all_and_one_spread_thin_is_not_found():
    # At each site the threshold is about 16.
    values = ["local"] * 200 + ["local", "spread"] * 24
    homes = np.array([0] * 200 + [site for site in (1, 2, 3) for _ in range(16)])
    population = Population((torch.zeros(len(values)),))
    queries = SimulatedQueries(population, homes, RESERVE, len(values), noise_from(NoiseSource.SHARES), SITES, 0)
    (found,) = queries.histograms([tokens_of(values)], share=0.5)
    assert found == {"local": pytest.approx(218, abs=15)}


def test_a_public_candidate_is_found_by_its_count_over_all_the_sites():
    values = ["spread"] * 48
    population = Population((torch.zeros(48),))
    queries = SimulatedQueries(population, np.arange(48) % 4, RESERVE, 48, noise_from(NoiseSource.SHARES), SITES, 0)
    (found,) = queries.histograms([tokens_of(values)._replace(candidates=["spread", "absent"])], share=0.5)
    assert found == {"spread": pytest.approx(42, abs=15)}


def test_clients_spell_their_common_tokens_and_no_others():
    holders = {"no": 400, "Zürich, ward 3": 200, 7: 200, "rare": 3, "x" * 33: 500}
    vectors = [heavy_hitters.spell([(token, 1)]) for token in holders]
    assert [np.linalg.norm(vector) for vector in vectors] == pytest.approx([1, 1, 1, 1, 0])
    table = heavy_hitters.spell(holders.items())
    found = heavy_hitters.read_spelt(table + np.random.default_rng(0).normal(0, 4, table.shape), 4)
    assert found == pytest.approx({"no": 400, "Zürich, ward 3": 200, 7: 200}, abs=15)


@pytest.mark.parametrize("holders", [1, 2])
def test_a_site_answers_alike_whether_or_not_rare_values_share_a_name(holders):
    codes = np.array([0] * 100 + [1] * 2 + [2] * holders)
    column = Tokens(codes, np.array(["common", "10:00:00", "10:00:00"]).__getitem__)
    exchange = Alone(names=[["common"]])
    at_site(NoiseSource.SHARES, len(codes), exchange).histograms([column], share=0.5)
    assert exchange.shown == [["common"]]


@pytest.mark.parametrize(("adjacency", "tokens_at_risk"), [("zero-out", 1), ("replace", 2)])
def test_the_failure_that_is_charged_covers_every_token_that_one_unit_can_move(adjacency, tokens_at_risk):
    settings = FederationSettings(protect="record", trust="distributed", epsilon=8, rounds=2, adjacency=adjacency)
    noise = DistributedRecordDP.resolve(settings, 4, [100] * 4).query_noise([MULTIPLIER])
    queries = DeployedQueries(Population((torch.zeros(9),)), RESERVE, 9, Party(noise, SITES, 0, Alone()))
    failure = tokens_at_risk * norm.sf(queries.threshold(0.5), loc=2, scale=MULTIPLIER)
    assert 0.9 * RESERVE.failure < failure <= RESERVE.failure


def test_a_site_that_is_asked_again_for_its_names_draws_no_second_noise():
    class Retrying(Alone):
        def union(self, columns, own):
            self.shown = [own(), own()]
            return self.names

    # At the threshold, about half of them pass.
    values = [f"value {n}" for n in range(100)] * 16
    exchange = Retrying(names=[[]])
    at_site(NoiseSource.SHARES, len(values), exchange).histograms([tokens_of(values)], share=0.5)
    first, second = exchange.shown
    assert first == second != [[]]


@pytest.mark.parametrize("source", [NoiseSource.EACH_SITE, NoiseSource.SHARES])
def test_the_noise_of_a_token_s_count_is_what_the_queries_say(source):
    values = np.arange(2000).repeat(200)
    population = Population((torch.zeros(len(values)),))
    queries = SimulatedQueries(
        population, np.arange(len(values)) % 4, RESERVE, len(values), noise_from(source), SITES, 0
    )
    (found,) = queries.histograms([tokens_of(values)], share=0.5)
    stated = math.hypot(queries.deviation(0.5), queries.extra_deviation(0.5))
    assert np.std(list(found.values())) == pytest.approx(stated, rel=0.05)
