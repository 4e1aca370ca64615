"""A trusted server with correlated noise, whose clients take public turns."""

import math

import numpy as np
import pytest
import torch
from federations import CENTRAL, federation, projection, sgd, updates_seen
from scipy.linalg import toeplitz

import hushgrad as hg

IN_TURNS = {**CENTRAL, "noise": "correlated"}


def own_weights(count):
    """Clients whose updates each fall on a weight of their own."""
    return list(torch.eye(count)[:, None])


@pytest.mark.parametrize(("clients", "cohort_size", "rounds"), [(12, 3, 9), (11, 4, 7), (5, 5, 3)])
def test_clients_keep_to_the_stated_turns(clients, cohort_size, rounds):
    settings = {"cohort_size": cohort_size, "rounds": rounds, "noise_multiplier": 1e-4, "clip": 1}
    run, seen = updates_seen(own_weights(clients), **IN_TURNS, **settings)
    stated = run.guarantee.events[0].sampling
    joined = (seen * cohort_size).round().numpy()
    assert joined.sum(1).tolist() == [cohort_size] * rounds
    assert joined.sum(0).max() == stated.participations
    assert min(np.diff(np.flatnonzero(own)).min() for own in joined.T) == stated.separation


@pytest.mark.parametrize("sites", [1, 2])
def test_epsilon_is_that_of_one_gaussian_release_of_the_worst_turns(sites):
    run = federation(**IN_TURNS, epsilon=3, delta=1e-5, cohort_size=2, rounds=8, sites_per_person=sites)
    guarantee = hg.Guarantee.from_json(run.guarantee.to_json())
    noise = guarantee.events[0].noise
    sensitivity = np.linalg.norm(np.tril(toeplitz(noise.coefficients(8)))[:, ::3].sum(1))
    # One release at epsilon 3 needs a multiplier of 1.3906, and calibration may leave a little unspent.
    assert 1.3905 < noise.noise_multiplier / sensitivity / sites < 1.3906 * 1.005
    assert 2.99 < guarantee.epsilon <= 3
    assert run.terms.epsilon_after(8) == pytest.approx(guarantee.epsilon)
    assert guarantee.against_server.epsilon == math.inf
    assert "may be public" in guarantee.trust


def test_a_resumed_run_knows_its_clients_in_another_order(tmp_path):
    def start(clients):
        model, loss = projection(6)
        settings = {"cohort_size": 2, "rounds": 3, "noise_multiplier": 1e-4, "clip": 1}
        return model, federation(model, clients, loss, **IN_TURNS, **settings, client_optimizer=sgd(1))

    _, first = start(own_weights(6))
    next(iter(first))
    first.save(tmp_path / "run")
    model, second = start(own_weights(6)[::-1])
    second.load(tmp_path / "run").fit(progress=False)
    assert model.weight[0].tolist() == pytest.approx([-0.5] * 6, abs=0.01)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"trust": "local"}, "trust 'central'"),
        ({"trust": "distributed"}, "trust 'central'"),
        ({"trust": "local", "protect": "record"}, "trust 'central'"),
        ({"dataset_size": 10}, "dataset_size"),
        ({"participations": 1}, "participations"),
        ({"clip": hg.AdaptiveClip()}, "adaptive clipping"),
    ],
)
def test_what_cannot_go_with_correlated_noise_is_refused_by_name(settings, words):
    with pytest.raises(hg.SettingError, match=f"(?s)'correlated'.*{words}|{words}.*'correlated'"):
        federation(**IN_TURNS | settings)
