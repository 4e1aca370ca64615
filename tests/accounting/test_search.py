"""The cost of keeping the best of a random number of trials."""

import json
import math
from dataclasses import replace

import dp_accounting
import numpy as np
import pytest
from scipy import optimize, stats
from spending import event, guarantee, words

from hushgrad import DataError, SettingError
from hushgrad.accounting import Guarantee, Plan, Search, trial_epsilon

TRIAL = (event(0.02, 1.5, 500), event(1, 20, 1))
SEARCH = Search(mean_trials=8, candidates=(TRIAL,))


def test_a_gaussian_trial_has_the_closed_form():
    # A trial whose divergence is 0.1 times the order, a geometric number of them with mean 10, and order 8.
    search = Search(mean_trials=10, candidates=((event(1, math.sqrt(5), 1),),))
    selection = optimize.minimize_scalar(lambda b: 0.1 * (b - 1) + math.log(10) / b, bounds=(1, 64)).fun
    divergence = search.log_moment("add-remove", 7) / 7
    assert divergence == pytest.approx(0.8 + math.log(10) / 7 + 2 * selection, rel=1e-6)
    assert 2.848 < divergence <= 2.849975  # The same formula over whole orders only.


@pytest.mark.parametrize(("mean", "shape"), [(5, 0), (10, 1), (1.5, 0.5), (100, 4)])
def test_epsilon_matches_dp_accounting(mean, shape):
    step = dp_accounting.PoissonSampledDpEvent(0.02, dp_accounting.GaussianDpEvent(1.5))
    trial = dp_accounting.ComposedDpEvent(
        [dp_accounting.SelfComposedDpEvent(step, 500), dp_accounting.GaussianDpEvent(20)]
    )
    peer = dp_accounting.rdp.RdpAccountant(orders=np.arange(2, 40, 0.25))
    peer.compose(dp_accounting.dp_event.RepeatAndSelectDpEvent(trial, mean, shape))
    search = replace(SEARCH, mean_trials=mean, shape=shape)
    assert search.epsilon(delta=1e-6, adjacency="add-remove") == pytest.approx(peer.get_epsilon(1e-6), rel=1e-3)
    # At low orders the bound is that of a higher one.
    assert search.log_moment("add-remove", 1) == pytest.approx(peer.rdp[0], rel=1e-3)


@pytest.mark.parametrize(("shape", "law"), [(1, stats.geom(1 / 7)), (0, stats.logser(0.95)), (3, stats.nbinom(3, 0.4))])
def test_the_number_of_trials_follows_the_law_that_is_charged(shape, law):
    search = replace(SEARCH, mean_trials=law.mean() / law.sf(0), shape=shape)
    for trials in (1, 2, 5, 20):
        at_most = 1 - law.sf(trials) / law.sf(0)
        assert (search.trials(at_most - 1e-9), search.trials(at_most + 1e-9)) == (trials, trials + 1)
    assert search.trials(0.0) == 1
    assert 50 < search.trials(1 - 2**-53) < 2000


def test_every_order_is_charged_at_its_costliest_candidate():
    # The first costs more at low orders, and the second at high ones.
    candidates = (event(1, 4, 1),), (event(0.001, 0.9, 100),)
    first, second, both = (
        Search(mean_trials=5, candidates=some).epsilon(delta=1e-6, adjacency="zero-out")
        for some in (candidates[:1], candidates[1:], candidates)
    )
    assert both > 1.02 * max(first, second)


@pytest.mark.parametrize("shared", [{}, {"adjacency": "replace", "sampling": "fixed", "side_share": 0.2}])
def test_trials_at_the_found_epsilon_fill_the_total(shared):
    candidates, shared = [{"epochs": 5}, {"epochs": 10, "batch_size": 200}], {"side_releases": 1, **shared}
    each = trial_epsilon(20_000, candidates, epsilon=3, mean_trials=6, **shared)
    plans = [Plan.resolve(20_000, epsilon=each, **shared, **candidate) for candidate in candidates]
    search = Search.over(plans, mean_trials=6)
    assert 2.97 <= search.epsilon(delta=plans[0].delta, adjacency=plans[0].adjacency) <= 3
    assert [len(events) for events in search.candidates] == [2, 2]
    assert 1 < each < 2


def test_candidates_with_different_deltas_are_refused():
    with pytest.raises(SettingError, match="one delta"):
        trial_epsilon(1000, [{"delta": 1e-5}, {"delta": 1e-6}], epsilon=3, mean_trials=5)


def test_a_guarantee_charges_the_search_and_explains_it():
    winner = guarantee(*(replace(each, purpose="the winner") for each in TRIAL), search=SEARCH)
    assert winner.epsilon == SEARCH.epsilon(delta=1e-6, adjacency="zero-out") > 1.5 * guarantee(*TRIAL).epsilon
    assert Guarantee.from_json(winner.to_json()) == winner
    for term in ("cover the search", "geometric, with mean 8", "Papernot", "500 steps, poisson rate 0.02"):
        assert term in words(winner)


@pytest.mark.parametrize(("change", "cause"), [({"mean_trials": 20}, "states epsilon"), ({"cap": 3}, "unknown field")])
def test_a_file_with_an_altered_search_is_refused(change, cause):
    data = guarantee(*TRIAL, search=SEARCH).to_dict()
    data["search"] |= change
    with pytest.raises(DataError, match=cause):
        Guarantee.from_json(json.dumps(data))


@pytest.mark.parametrize("events", [TRIAL[:1], (*TRIAL, TRIAL[1]), (event(0.02, 1.4, 500), TRIAL[1])])
def test_a_winner_that_was_no_candidate_is_refused(events):
    with pytest.raises(SettingError, match="one of the search's candidates"):
        guarantee(*events, search=SEARCH)


def test_a_noiseless_candidate_makes_the_search_cost_infinity():
    assert guarantee(*TRIAL, search=replace(SEARCH, candidates=(TRIAL, (event(1, 0, 1),)))).epsilon == math.inf


@pytest.mark.parametrize(
    ("name", "value"),
    [("mean_trials", 1), ("mean_trials", math.inf), ("shape", -1), ("candidates", ()), ("candidates", ((),))],
)
def test_nonsense_is_refused_by_name(name, value):
    with pytest.raises(SettingError, match=f"{name} must"):
        replace(SEARCH, **{name: value})
