import json
from dataclasses import replace

import dp_accounting as reference
import pytest
from dp_accounting.rdp.rdp_privacy_accountant import compute_delta

import hushgrad as hg
from hushgrad.accounting import Plan, Reserve, Search, composed_epsilon, trial_epsilon
from hushgrad.accounting.search import events_of

RESERVES = Reserve(purpose="preprocessing", share=0.2, most_failure=1), Reserve(purpose="finishing", share=0.05)
RELATIONS = {"zero-out": "ADD_OR_REMOVE_ONE", "replace": "REPLACE_ONE"}


def plan_for(reserves=RESERVES, **settings):
    return Plan.resolve(10_000, **{"steps": 100, "batch_size": 500, "reserves": reserves, **settings})


def guarantee_of(plan, **more):
    terms = {"unit": "example", "dataset_size": plan.size, "trust": "the trainer", "initial_weights": "random"}
    return hg.Guarantee(events=events_of(plan), delta=plan.delta, adjacency=plan.adjacency, **terms, **more)


def by_reference(plan, delta):
    relation = reference.NeighboringRelation[RELATIONS[plan.adjacency]]
    accountant = reference.pld.PLDAccountant(relation, value_discretization_interval=1e-3)
    for event in events_of(plan):
        noise = reference.GaussianDpEvent(event.noise.noise_multiplier)
        accountant.compose(reference.PoissonSampledDpEvent(event.sampling.rate, noise), event.steps)
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize("adjacency", RELATIONS)
def test_training_validation_and_queries_together_fill_the_budget(adjacency):
    plan = plan_for(epsilon=2, adjacency=adjacency, side_releases=3)
    assert [reserve.failure for reserve in plan.reserves] == [1e-6, 0]
    assert 1.997 < guarantee_of(plan).epsilon == plan.epsilon_after(100) <= 2
    assert plan.epsilon_after(100) == pytest.approx(by_reference(plan, 9e-6), abs=4e-3)
    assert plan.epsilon_after(100) > by_reference(plan, 1e-5) + 8e-3


def test_queries_come_on_top_of_a_given_multiplier_and_keep_their_noise_once_settled():
    plan = plan_for(noise_multiplier=2)
    assert plan.noise_multiplier == 2
    assert plan.epsilon_after(100) > 1.1 * plan_for((), noise_multiplier=2).epsilon_after(100)
    assert plan_for(plan.reserves, epsilon=5).reserves == plan.reserves


def test_a_failure_that_takes_all_of_delta_leaves_no_guarantee():
    events = events_of(plan_for(epsilon=2))
    assert composed_epsilon(events, delta=1e-6, adjacency="zero-out") == float("inf")
    with pytest.raises(hg.SettingError, match="add up to"):
        plan_for([*RESERVES, Reserve(purpose="more", share=0.75)], epsilon=1)


def test_every_guarantee_is_written_as_version_3_with_a_failure_only_if_it_has_one():
    plain, learned = (guarantee_of(plan_for(reserves, epsilon=2)) for reserves in (RESERVES[1:], RESERVES))
    assert "failure" not in plain.to_json()
    assert [each.to_dict()["format_version"] for each in (plain, learned, plain.after(learned))] == [4, 4, 4]
    assert hg.Guarantee.from_json(plain.after(learned).to_json()) == plain.after(learned)
    assert "Charged to delta  1e-06" in str(learned)
    data = json.loads(learned.to_json())
    data["events"][1]["failure"] = 9e-6
    with pytest.raises(hg.DataError, match="its events cost"):
        hg.Guarantee.from_dict(data)


def test_a_search_pays_once_for_what_is_beside_it():
    beside = tuple(reserve.event for reserve in plan_for(epsilon=3).reserves)
    each = trial_epsilon(10_000, [{"steps": 100, "batch_size": 500}], epsilon=3, mean_trials=5, beside=beside)
    plan = plan_for((), epsilon=each)
    alone, search = (Search.over([plan], mean_trials=5, beside=events) for events in ((), beside))
    gaussian = sum(21 / 2 / event.noise.noise_multiplier**2 for event in beside)
    assert (search.log_moment("zero-out", 20) - alone.log_moment("zero-out", 20)) / 20 == pytest.approx(gaussian)
    guarantee = replace(guarantee_of(plan), events=(*events_of(plan), *beside), search=search)
    assert 2.97 < guarantee.epsilon <= 3
    unfailing = replace(search, beside=tuple(replace(event, failure=0) for event in beside))
    assert guarantee.epsilon == pytest.approx(unfailing.epsilon(delta=9e-6, adjacency="zero-out"))
    assert hg.Guarantee.from_json(guarantee.to_json()) == guarantee
    with pytest.raises(hg.SettingError, match="one of the search's candidates"):
        replace(guarantee, search=alone)


def test_a_renyi_ledger_pays_for_failures_only_from_the_delta_that_it_has_spare(tmp_path):
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=4, delta=1e-5)
    epsilon = ledger.divide(3).epsilon
    modest = replace(RESERVES[0], most_failure=ledger.most_failure(epsilon))
    for _ in range(3):
        ledger.charge(guarantee_of(plan_for([modest], epsilon=epsilon)))
    with pytest.raises(hg.BudgetExceeded, match="threshold"):
        ledger.charge(guarantee_of(plan_for(epsilon=0.1)))
    order, spent = json.loads(ledger.path.read_text())["order"], sum(entry.divergences[0] for entry in ledger.entries)
    assert compute_delta([order], [spent], 4)[0] + 3 * modest.most_failure <= 1e-5
