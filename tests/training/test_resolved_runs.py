"""A run that is built from a resolved plan is the run that the public constructor would have built."""

import copy
import warnings

import pytest
import torch
from federations import LOCAL, classification_loss
from reference import assert_unchanged, snapshot
from runs import separable
from torch import nn

import hushgrad as hg
from hushgrad.accounting import Plan
from hushgrad.data import Population
from hushgrad.federated.training import FederatedOptions
from hushgrad.training.distributed import Ranks
from hushgrad.training.plan import RunPlan, TrainingOptions
from hushgrad.training.sharding import Shard

BUDGET = {"noise_multiplier": 1e4, "steps": 3, "batch_size": 10}


def test_a_plan_gives_the_same_run_and_a_verdict_in_place_of_a_warning():
    data = separable(40)
    model = nn.Linear(4, 2)
    other = copy.deepcopy(model)
    with pytest.warns(hg.UtilityWarning, match="hopeless"):
        public = hg.PrivateTraining(
            model, torch.optim.SGD(model.parameters(), 0.1), data, classification_loss, **BUDGET, insecure_seed=0
        )
    resolved = RunPlan(
        plan=Plan.resolve(40, **BUDGET),
        population=Population(data),
        ranks=Ranks(),
        shard=Shard(40),
        requested_epsilon=None,
        requested_noise_multiplier=BUDGET["noise_multiplier"],
    )
    optimizer = torch.optim.SGD(other.parameters(), 0.1)
    with warnings.catch_warnings(action="error"):
        run = hg.PrivateTraining.from_plan(
            other, optimizer, classification_loss, resolved, TrainingOptions(insecure_seed=0)
        )
    assert run.feasibility().verdict == "hopeless"
    assert run.fit(progress=False).guarantee == public.fit(progress=False).guarantee
    assert_unchanged(other, snapshot(model))


def test_terms_give_the_same_federation_and_only_for_as_many_clients():
    clients = [separable(20) for _ in range(6)]
    model = nn.Linear(4, 2)
    other = copy.deepcopy(model)
    public = hg.FederatedTraining(
        model, clients, classification_loss, **LOCAL, noise_multiplier=1.0, rounds=2, insecure_seed=0
    )
    options = FederatedOptions(insecure_seed=0)
    run = hg.FederatedTraining.from_terms(other, clients, classification_loss, public.terms, options)
    assert run.fit(progress=False).guarantee == public.fit(progress=False).guarantee
    assert_unchanged(other, snapshot(model))
    with pytest.raises(hg.SettingError, match="for 6 clients, but there are 5"):
        hg.FederatedTraining.from_terms(other, clients[:5], classification_loss, public.terms, options)
