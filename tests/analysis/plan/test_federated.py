"""The quick check and the plan for federations, against what real federated runs do."""

import warnings
from dataclasses import replace

import pytest
import torch
from studied import cross_entropy, plane, sgd
from torch import nn
from torch.nn.utils import parameters_to_vector

import hushgrad as hg
from hushgrad.tasks.evaluation import evaluate
from hushgrad.tasks.federation import FederatedSettings, prepare

NOISY = {"clients": 10, "protect": "client", "trust": "local", "clip": 10.0, "noise_multiplier": 0.5, "rounds": 10}


def wide():
    return nn.Sequential(nn.Linear(40, 256), nn.ReLU(), nn.Linear(256, 2))


def run_of(task, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hg.UtilityWarning)
        return prepare(task, FederatedSettings(**settings, insecure_seed=0))


def accuracy(task, **settings):
    run = run_of(task, **settings)
    run.training.fit(progress=False)
    return evaluate(task, run.model)["accuracy"]


def test_noise_of_five_on_each_clients_update_is_flagged_and_the_advice_mends_it():
    torch.manual_seed(0)
    task = plane(wide, sgd(0.3), rows=1000, width=40)
    with pytest.warns(hg.UtilityWarning, match="looks hopeless.*each adds all the noise itself"):
        prepare(task, FederatedSettings(**NOISY))
    assert accuracy(task, **NOISY) < 0.65
    assert accuracy(task, **NOISY | {"noise_multiplier": 1e-100}) > 0.85
    forecast = hg.plan(task, **NOISY)
    advised = forecast.changes[0].outlook
    assert (forecast.verdict, advised.verdict) == ("hopeless", "plausible")
    assert advised.epsilon <= forecast.epsilon
    assert accuracy(task, **advised.settings | {"rounds": 80}) > 0.85


@pytest.mark.parametrize(
    "settings",
    [
        {"protect": "client", "clients": 40, "cohort_size": 10},
        {"protect": "client", "clients": 40, "cohort_size": 10, "trust": "local"},
        {"protect": "client", "clients": 40, "cohort_size": 10, "trust": "local", "noise": "laplace"},
        {"protect": "record", "clients": 4, "partition": "dirichlet:2", "batch_size": 20},
        {"protect": "record", "clients": 4, "local_steps": 4, "batch_size": 20, "client_learning_rate": 0.2},
    ],
)
def test_the_drift_is_how_far_real_noise_moves_the_weights(settings):
    torch.manual_seed(0)
    task = replace(plane(wide, sgd(0.3), width=40), loss=lambda model, batch: 0 * cross_entropy(model, batch))
    settings = {**settings, "epsilon": 2, "rounds": 4, "learning_rate": 0.7}
    figures, run = hg.plan(task, **settings).to_dict(), run_of(task, **settings)
    before = parameters_to_vector(run.model.parameters()).detach()
    run.training.fit(progress=False)
    moved = (parameters_to_vector(run.model.parameters()).detach() - before).std().item()
    assert figures["checks"]["drift"]["value"] * figures["weight_scale"] == pytest.approx(moved, rel=0.04)
    assert figures["epsilon"] == pytest.approx(run.training.guarantee.epsilon)


def test_an_empty_silo_does_not_upset_the_check():
    forecast = hg.plan(plane(), clients=30, protect="record", partition="dirichlet:0.01", noise_multiplier=0.5)
    assert 0 in [plan.size for plan in forecast.outlooks[0].terms.plans]
    assert forecast.outlooks[0].signal > 0


def test_an_l1_bound_leaves_far_less_signal():
    numbers = {"parameters": 90_000, "clients": 10**6, "protect": "client", "trust": "local", "epsilon": 8}
    gaussian, laplace = (hg.plan(**numbers, noise=noise).to_dict() for noise in ("gaussian", "laplace"))
    assert laplace["largest_signal"] == pytest.approx(gaussian["largest_signal"] / 200)
    assert laplace["checks"]["signal"]["value"] < gaussian["checks"]["signal"]["value"] / 20
    assert (laplace["delta"], laplace["epsilon_replace"]) == (0, pytest.approx(16))


@pytest.mark.parametrize("trust", ["central", "local"])
def test_every_change_can_be_planned_from_its_settings(trust):
    numbers = {"parameters": 60_000, "clients": 30, "dataset_size": 9000, "protect": "client", "trust": trust}
    changes = hg.plan(**numbers, epsilon=1, clip=5, rounds=20).changes
    assert changes[0].outlook.verdict == "plausible"
    for change in changes:
        again = hg.plan(**change.outlook.settings)
        assert again.outlooks[0].signal == pytest.approx(change.outlook.signal)
        assert again.verdict == change.outlook.verdict


def test_a_comparison_says_why_a_model_is_missing_and_a_named_one_is_refused():
    numbers = {"parameters": 100, "clients": 5000, "dataset_size": 10**6, "epsilon": 3}
    forecast = hg.plan(**numbers)
    assert [outlook.terms.protect for outlook in forecast.outlooks] == ["client"] * 3
    assert "record level with local trust is left out" in forecast.basis
    for wrong, cause in [
        ({"protect": "record"}, "at most 1,000"),
        ({"protect": "record", "clients": 5, "trust": "central"}, "cannot go with"),
        ({"protect": "record", "clients": 5, "dataset_size": None}, "needs dataset_size"),
        ({"clients": None, "rounds": 5}, "clients must"),
        ({"trust": "nobody"}, "trust must"),
        ({"cohorts": 5}, "a setting's name"),
    ]:
        with pytest.raises(hg.SettingError, match=cause):
            hg.plan(**numbers | wrong)


def test_a_level_is_compared_under_all_three_trusts_at_one_epsilon():
    task, settings = plane(rows=2000), {"clients": 4, "protect": "record", "rounds": 5}
    local, shared, pooled = hg.plan(task, **settings, epsilon=3).to_dict()["outlooks"]
    found = [(each["trust"], each["exchanges"], each["epsilon_against_server"]) for each in (local, shared, pooled)]
    assert found == [
        ("local", 1, pytest.approx(3, rel=0.01)),
        ("distributed", 2, pytest.approx(3, rel=0.01)),
        ("central", 0, None),
    ]
    assert shared["noise_per_coordinate"] < 0.7 * local["noise_per_coordinate"]
    assert pooled["noise_multiplier"] == hg.plan(task, epsilon=3).noise_multiplier
    assert [each.terms.trust for each in hg.plan(task, **settings, epsilon=[1, 3]).outlooks] == ["local"] * 2


def test_a_dry_run_gives_smaller_silos_the_planned_noise():
    torch.manual_seed(0)
    task, public = plane(rows=4000), plane(rows=200)
    settings = {"clients": 2, "protect": "record", "partition": "equal", "rounds": 5, "batch_size": 1000}
    forecast = hg.plan(task, stand_in=public, epsilon=[0.0005, 3], **settings, progress=False)
    noisy, quiet, clean = forecast.to_dict()["rehearsal"]["levels"]
    assert quiet["multiplier_used"] / 100 == pytest.approx(quiet["noise_multiplier"] / 1000)
    assert noisy["loss"] > quiet["loss"] == pytest.approx(clean["loss"], rel=0.02)
