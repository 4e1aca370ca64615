"""A study of a federated run: its arms are what they say, and its probes see clients' updates."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from studied import at_zero, plane, sgd, skewed
from torch.nn.utils import parameters_to_vector

import hushgrad as hg
from hushgrad.analysis.study.arms import train
from hushgrad.analysis.study.design import ProbeOptions
from hushgrad.analysis.study.federated import federated_design
from hushgrad.analysis.study.held_out import HeldOut
from hushgrad.evaluation.exact import Scores
from hushgrad.tasks.federation import FederatedSettings, prepare

pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.UtilityWarning")

QUICK = {"compare": [], "tune": False, "progress": False, "seeds": 2}
FEDERATIONS = [
    {"protect": "client", "clients": 20, "cohort_size": 8},
    {"protect": "client", "clients": 20, "cohort_size": 8, "trust": "local"},
    {"protect": "client", "clients": 20, "cohort_size": 8, "trust": "local", "noise": "laplace"},
    {"protect": "record", "clients": 3, "batch_size": 20, "partition": "iid"},
]


def weights_of(setup):
    found = []
    train(setup, lambda model: found.append(parameters_to_vector(model.parameters())) or Scores(np.zeros(1)), 3, None)
    return found[0].detach()


@pytest.mark.parametrize("federation", FEDERATIONS)
def test_the_arms_differ_only_in_clipping_and_in_one_and_the_same_noise(federation):
    # The gradient does not depend on the weights, so the arms' differences are their noise or their clipping.
    torch.manual_seed(0)
    data = torch.randn(200, 30) + 1
    task = hg.Task(lambda: at_zero(30), sgd(0.1), data, lambda model, x: model(x)[:, 0], data)
    settings = FederatedSettings(**federation, epsilon=3, rounds=5, insecure_seed=3)
    private = federated_design(HeldOut(task, at_zero(30)), settings, task, [], ProbeOptions()).private
    ordinary, noise_only, clipping_only, probed = (
        weights_of(replace(private, clipped=clipped, noised=noised)) for clipped in (0, 1) for noised in (0, 1)
    )
    real = prepare(task, settings)
    real.training.fit(progress=False)
    assert torch.equal(probed, real.model.weight[0])
    noise = probed - clipping_only
    torch.testing.assert_close(noise_only - ordinary, noise, atol=0.01 * noise.std(), rtol=0)
    assert noise.std() > 0.005
    assert ordinary.norm() > 3 * clipping_only.norm() > 0


def test_clients_whose_updates_are_clipped_are_found_to_pay():
    task = skewed()
    homes = [f"{group} {row % 40 // 10}{row % 10}" for row, group in enumerate(task.groups)]
    settings = {"protect": "client", "partition": "column", "column": homes, "local_steps": 1, "clip": 0.15}
    study = hg.study(task, epsilon=50, rounds=25, probe_size=40, **settings, **QUICK)
    assert (study.lost.cause, study.protocol.size, study.protocol.unit) == ("clipping", 40, "client")
    rates = {group.name: group.arms["private"].clip_rate.value for group in study.groups}
    assert rates == {"common": 0, "rare": 1}
    first = study.arms["private"].course[0]
    # One step at rate 0.1 on gradients of 1 and of -20.
    assert (first.norms["p50"], first.norms["p99"], first.clip_rate) == pytest.approx((0.1, 2, 0.1))
    assert first.reversed
    assert "Clipping reverses the mean update" in str(study)


def test_few_clients_without_test_data_are_studied_without_probes(tmp_path):
    torch.manual_seed(0)
    task = replace(plane(rows=400, groups=torch.arange(400) % 4), test=None)
    settings = {"protect": "client", "trust": "local", "partition": "column", "clip": 10, "rounds": 5}
    study = hg.study(task, noise_multiplier=50, **settings, **QUICK | {"compare": [1, "adaptive"]})
    assert study.arms["clipping_only"].accuracy.value == study.arms["ordinary"].accuracy.value > 0.8
    assert study.lost.noise.value > 0.1
    assert study.errors == study.arms["private"].course == ()
    study.save_html(tmp_path / "study.html")
    assert "5 rounds on 4 clients" in (tmp_path / "study.html").read_text()


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"protect": None}, "protect must"),
        ({"compare": ["row"]}, "clipping norms and policies"),
        ({"steps": 5}, "name"),
    ],
)
def test_what_a_federated_study_cannot_do_is_refused(wrong, cause):
    with pytest.raises(hg.SettingError, match=cause):
        hg.study(plane(), **{"epsilon": 3, "clients": 4, "protect": "record", **wrong})
