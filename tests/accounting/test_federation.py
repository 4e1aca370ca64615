"""Guarantees of federations: the costliest sites, the two audiences, calibration, files and ledgers."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as reference
from scipy import stats
from spending import event, guarantee, laplace, run_at, silos, words

from hushgrad import BudgetExceeded, DataError, Ledger, SettingError
from hushgrad.accounting import Federation, Guarantee, Site, central_noise, composition, local_noise, plan_sites
from hushgrad.cli.summaries import guarantee_summary

# The first costs most alone, by its heavy tail, but the next two cost most together.
UNEQUAL = [event(0.002, 0.62, 300), event(1, 2.2, 1), event(0.5, 6.8, 36), event(0.05, 3, 200)]


def central(*events, sites_per_person=1, **changes):
    federation = Federation(trust="central", rounds=50, sites_per_person=sites_per_person)
    return guarantee(*events, federation=federation, unit="client", **changes)


def worst_choice(events, most):
    return max(guarantee(*choice).epsilon for choice in itertools.combinations(events, most))


def test_a_person_at_one_site_pays_for_the_costliest():
    whole = silos(*reversed(UNEQUAL))
    assert whole.epsilon == worst_choice(UNEQUAL, 1) > guarantee(*whole.events).epsilon
    assert whole.federation.costliest(1e-6, "zero-out").events == (UNEQUAL[0],)


def test_a_person_at_several_sites_pays_for_the_costliest_choice_of_them():
    assert worst_choice(UNEQUAL, 2) > worst_choice([UNEQUAL[0]] * 2, 2)
    assert silos(*UNEQUAL, sites_per_person=2).epsilon == pytest.approx(worst_choice(UNEQUAL, 2), rel=1e-9)
    assert silos(*UNEQUAL, sites_per_person=9).epsilon == pytest.approx(guarantee(*UNEQUAL).epsilon, rel=1e-9)
    assert silos(event(1, 6, 4), count=10**6, sites_per_person=3).epsilon == guarantee(event(1, 6, 12)).epsilon


def test_among_many_sites_the_bound_covers_every_choice_and_beats_adding_epsilons():
    events = [event(0.02 * n, 1 + 0.35 * n, 100) for n in range(1, 8)]
    worst = worst_choice(events, 2)
    assert worst <= silos(*events, sites_per_person=2).epsilon <= 1.15 * worst < 2 * worst_choice(events, 1)
    pure = [laplace(10 + n, n) for n in range(1, 9)]
    assert silos(*pure, sites_per_person=2, delta=0).epsilon == pytest.approx(8 / 18 + 7 / 17)


def test_a_person_behind_several_clients_of_a_trusted_server_is_covered_as_a_group():
    chances = stats.binom.pmf(range(3), 2, 0.1)
    mixture = reference.from_mixture_gaussian_mechanism(3, [0, 1, 2], chances, value_discretization_interval=2e-3)
    exact = mixture.self_compose(50).get_epsilon_for_delta(1e-6)
    assert exact <= central(event(0.1, 3, 50), sites_per_person=2).epsilon <= 1.1 * exact
    assert central(event(1, 6, 5), sites_per_person=3).epsilon == pytest.approx(guarantee(event(1, 2, 5)).epsilon)


def test_a_trusted_server_gets_no_guarantee_and_the_reason():
    whole = central(event(0.1, 2, 50), adjacency="add-remove")
    readers, server = whole.against_readers, whole.against_server
    assert whole.epsilon == readers.epsilon == guarantee(event(0.1, 2, 50)).epsilon
    assert (readers.adjacency, server.adjacency, server.epsilon) == ("add-remove", "zero-out", math.inf)
    assert "before any noise is added" in server.trust
    assert words(server).startswith("THERE IS NO PRIVACY GUARANTEE AGAINST THE SERVER")
    for text in (words(whole), words(guarantee_summary(whole)[1])):
        assert "NO GUARANTEE" in text
        assert server.trust in text
        assert "at one site only" in text
    assert whole.to_dict()["against_server"]["epsilon"] is None


def test_under_local_trust_epsilon_binds_the_server_and_readers_fare_no_worse():
    whole = silos(event(1, 4, 5), count=100, sites_per_person=2)
    assert whole.epsilon == whole.against_server.epsilon == whole.against_readers.epsilon
    assert whole.against_readers.trust != whole.against_server.trust == whole.trust
    assert "That holds against the server" in words(whole)
    assert "up to 2 sites" in words(whole)
    assert "If an earlier release trusted this server" in words(silos(event(1, 4, 5)).after(run_at(1)))
    for summed, expected in [(40, guarantee(event(1, 20, 5)).epsilon), (1, whole.epsilon)]:
        noisier = replace(whole, federation=replace(whole.federation, reader_events=(event(1, summed, 5),)))
        assert noisier.against_readers.epsilon == pytest.approx(expected)
        assert noisier.epsilon == whole.epsilon
    with pytest.raises(SettingError, match="only the guarantee against readers"):
        _ = whole.against_readers.against_server


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: silos(event(0.1, 2, 5), adjacency="add-remove"), "sees who takes part"),
        (lambda: Site(name="a client", size=1, events=(event(0.1, 2, 5),)), "cap on participations"),
        (lambda: guarantee(event(0.1, 2, 5), federation=Federation(trust="distributed", rounds=5)), "rate must be 1"),
        (lambda: Federation(trust="local", rounds=5), "sites must say"),
        (lambda: replace(silos(event(1, 2, 5)).federation, trust="central"), "only the server adds noise"),
        (lambda: replace(silos(event(1, 2, 5)), events=(event(1, 2, 6),)), "one of the federation's sites"),
        (lambda: silos(event(1, 2, 5), sites_per_person=0), "sites_per_person must"),
        (lambda: silos(event(1, 2, 5), sites_per_person=2).after(run_at(1)), "covers a person at 1 site"),
        (lambda: plan_sites([100, 200], steps=[5], epsilon=1), "each of the 2 sites"),
        (lambda: plan_sites([100], steps=5), "exactly one of epsilon"),
    ],
)
def test_terms_that_cannot_hold_are_refused(build, cause):
    with pytest.raises(SettingError, match=cause):
        build()


@pytest.mark.parametrize("whole", [silos(*UNEQUAL, sites_per_person=2), central(event(0.1, 2, 50))])
def test_the_file_alone_gives_back_both_guarantees(whole):
    for part in (whole, whole.against_readers, whole.against_server):
        assert Guarantee.from_json(part.to_json()) == part


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data["against_server"].update(epsilon=0.1), "states epsilon 0.1"),
        (lambda data: data["against_readers"].update(delta=1e-9), "against_readers does not match"),
        (lambda data: data.pop("against_server"), "against_server does not match"),
        (lambda data: data.pop("federation"), "unknown field 'against_readers'"),
        (lambda data: data["federation"].update(sites_per_person=3), "altered or damaged"),
        (lambda data: data["federation"]["sites"][2]["events"][0].update(steps=999), "altered or damaged"),
        (lambda data: data["federation"]["sites"][1].pop("count"), "a site lacks 'count'"),
    ],
)
def test_a_file_that_misstates_its_federation_is_refused(change, cause):
    data = json.loads(silos(*UNEQUAL).to_json())
    change(data)
    with pytest.raises(DataError, match=cause):
        Guarantee.from_dict(data)


def planned(plans, most):
    events = [event(plan.sample_rate, plan.noise_multiplier, plan.steps) for plan in plans]
    return silos(*events, sites_per_person=most, delta=plans[0].delta)


@pytest.mark.parametrize("most", [1, 2])
def test_unequal_silos_get_their_own_noise_and_together_spend_the_target(most):
    plans = plan_sites([300, 2000, 9000], steps=[40, 100, 100], batch_size=100, epsilon=2, sites_per_person=most)
    assert plans[0].noise_multiplier > plans[1].noise_multiplier > plans[2].noise_multiplier
    assert {plan.delta for plan in plans} == {1 / 113_000}
    assert 1.98 <= planned(plans, most).epsilon <= 2


@pytest.mark.parametrize("most", [1, 3])
def test_hundreds_of_silos_need_only_dozens_of_evaluations(most, monkeypatch):
    calls, real = [], composition.plan_epsilon
    monkeypatch.setattr(composition, "plan_epsilon", lambda *given: calls.append(1) or real(*given))
    sizes = np.random.default_rng(0).integers(500, 1000, 400).tolist()
    plans = plan_sites(sizes, steps=100, batch_size=100, epsilon=3, sites_per_person=most)
    assert 2.97 <= planned(plans, most).epsilon <= 3
    assert len(calls) < 300
    assert all(0.88 * 3 / most**0.6 < plan.epsilon_after(100) <= 3 for plan in plans[:10])


def test_a_one_shot_release_at_epsilon_10_is_calibrated_analytically():
    sigma = local_noise(epsilon=10, delta=1e-5, participations=1).noise_multiplier
    delta = stats.norm.cdf(0.5 / sigma - 10 * sigma) - math.exp(10) * stats.norm.cdf(-0.5 / sigma - 10 * sigma)
    assert 0.999e-5 <= delta <= 1e-5
    assert sigma > math.sqrt(2 * math.log(1.25e5)) / 10
    capped = local_noise(epsilon=10, delta=1e-5, participations=8, sites_per_person=2, adjacency="replace")
    assert capped.noise_multiplier == pytest.approx(8 * sigma)


@pytest.mark.parametrize("most", [1, 2])
def test_the_servers_noise_spends_the_target(most):
    noise = central_noise(epsilon=3, delta=1e-6, sample_rate=0.1, rounds=50, sites_per_person=most)
    assert 2.98 <= central(event(0.1, noise.noise_multiplier, 50), sites_per_person=most).epsilon <= 3


@pytest.mark.parametrize("rule", ["renyi", "sum"])
def test_a_ledger_is_charged_for_the_costliest_sites_and_not_the_ones_shown(tmp_path, rule):
    ledger = Ledger(tmp_path / "ledger.json", epsilon=8, delta=1e-5, composition=rule)
    whole = silos(event(1, 50, 1), event(1, 4, 2), event(1, 4, 3), sites_per_person=2)
    ledger.charge(whole)
    ledger.charge(guarantee(event(1, 4, 5)))
    first, second = Ledger(ledger.path).entries
    assert (first.epsilon, *first.divergences) == pytest.approx((second.epsilon, *second.divergences))
    assert ledger.journal(whole.run_id, 50).claim(50) == range(50)
    with pytest.raises(SettingError, match="for other events"):
        ledger.charge(replace(whole, federation=replace(whole.federation, sites_per_person=3)))
    with pytest.raises(BudgetExceeded, match="would fit"):
        ledger.charge(silos(event(1, 50, 1), event(1, 1, 9)))


def test_a_silos_own_ledger_takes_its_own_part_once(tmp_path):
    ledger = Ledger(tmp_path / "ledger.json", epsilon=8, delta=1e-5)
    first, second = silos(*UNEQUAL), silos(*UNEQUAL)
    ledger.charge(first.at_site("silo 3"))
    ledger.charge(second.after(first).at_site("silo 3"))
    assert [(entry.epsilon, entry.dataset_size) for entry in ledger.entries] == [
        (guarantee(UNEQUAL[3]).epsilon, 1003)
    ] * 2
