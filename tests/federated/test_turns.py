"""Rounds and cohorts that follow from an allowance of traffic."""

import math

import numpy as np
import pytest
import torch
from federations import federation, sgd
from runs import classification_loss, separable
from secure_rounds import Round, terms_for

import hushgrad as hg
from hushgrad.federated.secagg import PROTOCOL
from hushgrad.federated.terms import FederationSettings, TrafficAllowance
from hushgrad.federated.trust import resolve_terms
from hushgrad.federated.turns import megabytes_per_turn
from hushgrad.tasks import federation as tasks

CLIENTS = {"protect": "client", "trust": "distributed"}
WEIGHTS = 100_000


def terms_within(megabytes, clients=3000, weights=WEIGHTS, **changes):
    settings = {**CLIENTS, "epsilon": 3, "traffic": TrafficAllowance(weights, megabytes), **changes}
    return resolve_terms(FederationSettings(**settings), clients)


def traffic_of(terms, weights=WEIGHTS):
    """From the rotation itself: the turns of the client that has most."""
    turns = np.bincount(np.concatenate([terms.turn(index) for index in range(terms.rounds)])).max()
    return turns * megabytes_per_turn(terms.settings, weights, terms.cohort_size)


@pytest.mark.parametrize("changes", [{}, {"rounds": 50}, {"cohort_size": 700}, {"secure_sum": "homomorphic"}])
def test_more_traffic_buys_less_noise_at_one_epsilon_and_is_never_exceeded(changes):
    runs = [terms_within(megabytes, **changes) for megabytes in (10, 40)]
    for terms, megabytes in zip(runs, (10, 40), strict=True):
        assert 0.7 * megabytes < traffic_of(terms) <= megabytes
        assert 2.99 < terms.epsilon_after(terms.rounds) <= 3
        assert all(getattr(terms, name) == changes[name] for name in changes.keys() - {"secure_sum"})
    before, after = (terms.central_plan.noise_multiplier / terms.cohort_size / terms.rounds**0.5 for terms in runs)
    if "cohort_size" in changes:
        assert runs[1].rounds > 3 * runs[0].rounds
    else:
        assert after < 0.8 * before


def test_noisier_runs_get_larger_cohorts_and_fewer_rounds():
    quiet, noisy = (terms_within(20, epsilon=epsilon) for epsilon in (8, 1))
    assert noisy.cohort_size > 2 * quiet.cohort_size
    assert noisy.rounds < quiet.rounds / 2


def test_traffic_that_would_not_help_is_not_spent():
    assert terms_within(1000, weights=200).participations[0] < 20


@pytest.mark.parametrize(
    "changes",
    [{"weights": 10**7}, {"participations": 1}, {"secure_sum": 50}, {"epsilon": None, "noise_multiplier": 2.0}],
    ids=["large model", "one turn asked", "groups", "more turns would cost more"],
)
def test_the_default_allowance_can_leave_one_turn_each(changes):
    terms = terms_within(None, **changes)
    assert terms.turns_in(terms.rounds) == 1


@pytest.mark.parametrize(
    ("megabytes", "changes", "cause"),
    [
        (0.5, {}, "at least 0.9"),
        (-1, {}, "traffic"),
        (math.nan, {}, "traffic"),
        (5, {"trust": "local"}, "under trust 'distributed'"),
        (5, {"rounds": 10, "cohort_size": 100}, "one of the two"),
        (5, {"epsilon": None, "noise_multiplier": 1.0}, "an epsilon"),
    ],
)
def test_an_allowance_that_cannot_be_met_or_used_is_refused(megabytes, changes, cause):
    with pytest.raises(hg.SettingError, match=cause):
        terms_within(megabytes, **changes)


def test_the_estimate_of_traffic_is_close_to_the_protocols_bytes():
    played = Round(
        terms=terms_for(150, length=20_000, bound=10**7, corrupt=0.1, dropout=0.1, privacy_failure=2.0**-128)
    )
    assert played.ends_exactly()
    messages = [data for sent in (played.asked, played.answered) for (_, client), data in sent.items() if client == 0]
    measured = sum(map(len, filter(None, messages)))
    assert measured <= PROTOCOL.client_bytes(20_000, 150) <= 1.25 * measured


def test_in_python_clients_take_more_turns_only_when_traffic_is_given():
    clients = [separable(2)] * 1000
    turns = [federation(None, clients, **CLIENTS, epsilon=3, rounds=None, traffic=given) for given in (None, 1)]
    assert turns[0].terms.participations == (1,)
    assert turns[1].terms.participations[0] > 10


def test_a_task_that_began_with_one_turn_each_resumes_so(tmp_path, monkeypatch):
    task = hg.Task(
        model=lambda: torch.nn.Linear(4, 2), optimizer=sgd(0.1), data=separable(240), loss=classification_loss
    )
    settings = tasks.FederatedSettings(**CLIENTS, clients=12, epsilon=8, ledger=tmp_path / "ledger.json")
    ledger = hg.Ledger(settings.ledger, epsilon=9, delta=1e-5)
    assert tasks.SimulatedFederation(task, settings).terms.rounds > 10
    with monkeypatch.context() as earlier:
        earlier.setattr(TrafficAllowance, "for_model", lambda *_: None)
        taken = iter(range(4, -1, -1))
        earlier.setattr(type(PROTOCOL), "simulate", stopping_after(taken, type(PROTOCOL).simulate))
        stopped = tasks.federate_task(task, settings, tmp_path / "run", force=True, progress=False)
    assert stopped.state == "interrupted"
    with pytest.warns(hg.UtilityWarning, match="are skipped"):
        resumed = tasks.federate_task(task, settings, tmp_path / "run", resume=True, force=True, progress=False)
    assert (resumed.state, resumed.guarantee.federation.rounds) == ("trained", 10)
    assert [entry.run_id for entry in ledger.entries] == [stopped.guarantee.run_id]


def stopping_after(countdown, method):
    def counted(*arguments):
        if not next(countdown):
            raise KeyboardInterrupt
        return method(*arguments)

    return counted


def test_a_plan_names_the_traffic_and_an_allowance_that_does_better():
    forecast = hg.plan(parameters=WEIGHTS, clients=3000, epsilon=3, traffic=20, **CLIENTS)
    assert 15 < forecast.to_dict()["traffic"] <= 20
    better = next(change for change in forecast.changes if "MB of traffic" in change.action)
    assert better.free
    assert better.outlook.signal > 1.25 * forecast.outlooks[0].signal
    assert hg.plan(**better.outlook.settings).to_dict()["rounds"] == better.outlook.terms.rounds
