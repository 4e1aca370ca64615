"""Secure sums under local and central noise, and robust rules across securely summed groups."""

import math
import warnings

import numpy as np
import pytest
import torch
from federations import CENTRAL, LOCAL, NOISELESS, SILOS, federation, projection, sgd, updates_seen
from runs import separable
from secure_rounds import play_the_masks

import hushgrad as hg
from hushgrad.federated.aggregators import Median

POOLED = {"protect": "record", "trust": "distributed"}
SHARED = {"protect": "client", "trust": "distributed"}
WHOLE = hg.LocalTraining(steps=1)


def steps_of(clients, level, **settings):
    own = {"client_optimizer": None} if level is POOLED else {}
    return updates_seen(clients, **{**level, **own, "clip": 1.0, "local": WHOLE, "insecure_seed": 0, **settings})


def leaving(monkeypatch, clients):
    monkeypatch.setattr(hg.Faults, "drops", lambda self, client, stream: client in clients)


@pytest.mark.parametrize(
    ("level", "settings"),
    [
        (CENTRAL, {"cohort_size": 3, "rounds": 12, "weight_cap": 6}),
        (LOCAL, {"weight_cap": 6}),
        (LOCAL, {"noise": "laplace"}),
        (SILOS, {"local": hg.LocalTraining(steps=2, batch_size=2)}),
    ],
)
def test_a_secure_sum_changes_neither_the_steps_nor_the_epsilon(level, settings, tmp_path):
    torch.manual_seed(0)
    clients = [torch.randn(size, 20) for size in (3, 9, 4, 0, 7, 5)]
    (plain, expected), (run, steps) = (steps_of(clients, level, **settings, secure_sum=each) for each in (False, True))
    assert torch.allclose(steps, expected, atol=2e-3)
    assert (run.guarantee.epsilon, run.guarantee.sites) == (plain.guarantee.epsilon, plain.guarantee.sites)
    run.release(tmp_path)
    assert hg.Guarantee.read(tmp_path) == run.guarantee
    assert run.terms.sites(hg.Provenance(), [None] * run.terms.size) == list(run.guarantee.sites)


@pytest.mark.parametrize("clip", [1.0, hg.PerLayerClip(1.0)])
def test_rounding_never_lengthens_a_clipped_update(clip):
    torch.manual_seed(0)
    model, loss = projection(5000)
    clients = [1e3 * torch.randn(1, 5000), torch.full((1, 5000), math.nan), 1e30 * torch.eye(5000)[:1]]
    sides = federation(
        model.double(), [c.double() for c in clients], loss, **CENTRAL, clip=clip, secure_sum=True
    )._simulation
    replies = sides.clients.answer(sides.server.invite()[0], [0, 1, 2])
    lengths = {
        int(reply.clients): reply.dense().double().norm() * sides.server.secagg.quantizer.step for reply in replies
    }
    assert lengths[1] == 0
    assert all(0.9999 < lengths[client] <= 1 for client in (0, 2))


def test_under_central_noise_no_cohort_is_too_small_and_no_sum_is_lost(monkeypatch):
    """Each client's part must not depend on who else was drawn, or sampling would amplify less than is accounted."""
    leaving(monkeypatch, {0, 1, 2})
    clients, settings = list(torch.eye(6)[:, None]), {"cohort_size": 3, "rounds": 25, "noise_multiplier": NOISELESS}
    _, expected = steps_of(clients, CENTRAL, **settings)
    run, steps = steps_of(clients, CENTRAL, **settings, secure_sum=True)
    assert torch.allclose(steps, expected, atol=1e-5)
    assert set((3 * steps).sum(1).round().tolist()) == {0, 1, 2, 3}
    assert run.guarantee.against_server.epsilon == math.inf
    assert "the sum of what they contribute before any noise" in run.guarantee.against_server.trust


def test_a_graph_that_cannot_be_built_is_refused_before_any_round_and_never_by_a_draw():
    settings = {"secure_sum": True, "tolerance": hg.Tolerance(corrupt=0.45, dropout=0.45)}
    clients = [separable(2)] * 600
    for level in (CENTRAL, LOCAL):
        with pytest.raises(hg.SettingError, match="neighbours"):
            federation(clients=clients, **level, **settings, cohort_size=600)
    summing = federation(clients=clients, **CENTRAL, **settings, cohort_size=500)._simulation.server.secagg
    assert sorted(sum((group.members for group in summing.groups(range(600), "any")), ())) == list(range(600))


def test_a_trusted_server_refuses_to_go_on_without_a_lost_sum():
    server = federation(**CENTRAL, cohort_size=6, secure_sum=True)._simulation.server
    groups = server.secagg.groups(server.invite()[1], "once")
    with pytest.raises(hg.DataError, match="lost sum"):
        server.conclude([(group, None) for group in groups])


@pytest.mark.parametrize("multiplier", [NOISELESS, 1e4])
@pytest.mark.parametrize("level", [LOCAL, SILOS])
def test_the_range_holds_the_largest_updates_and_their_noise(level, multiplier):
    clients = [1e6 * torch.eye(300)[:1].expand(8, -1)] * 3
    settings = {"noise_multiplier": multiplier, "local": hg.LocalTraining(steps=3), "rounds": 1}
    _, expected = steps_of(clients, level, **settings)
    _, steps = steps_of(clients, level, **settings, secure_sum=True)
    assert torch.allclose(steps, expected, atol=1e-5 * max(1, multiplier))


def test_an_update_beyond_the_range_is_clamped_with_a_warning_and_never_wraps():
    model, loss = projection(4)
    torch.nn.init.constant_(model.weight, 1e6)
    optimizers = {"client_optimizer": sgd(1, weight_decay=0.5), "server_optimizer": sgd(0)}
    run = federation(model, [torch.ones(4, 4)] * 3, loss, **SILOS, **optimizers, secure_sum=True, rounds=1)
    with pytest.warns(hg.UtilityWarning, match="clamped"):
        list(run)
    summing = run._simulation.server.secagg.quantizer
    assert model.weight.grad[0].tolist() == pytest.approx([summing.bound * summing.step] * 4)


@pytest.mark.parametrize("level", [POOLED, SHARED])
def test_the_honest_members_of_every_group_hold_all_the_accounted_noise(level, monkeypatch):
    found = play_the_masks(monkeypatch)
    settings = {"noise_multiplier": 2.0, "secure_sum": 4, "tolerance": hg.Tolerance(corrupt=0.25, dropout=0.25)}
    run, steps = steps_of([torch.zeros(4, 5000)] * 13, level, **settings, rounds=1)
    noise = run.guarantee.federation.shared_noise
    assert [(terms.clients, terms.least_honest) for terms, _ in found] == [(5, 3), (4, 2), (4, 2)]
    for _, vectors in found:
        assert np.sum(vectors[:2], 0).std() / noise.threshold == pytest.approx(2, rel=0.04)
    assert steps.std() * run.terms.divisor == pytest.approx(run.terms.central_plan.noise_multiplier, rel=0.04)


@pytest.mark.parametrize(
    ("level", "size", "phrases"),
    [
        (POOLED, 3, ["at most 1 of any one group's 3 or more clients", "for each of 2 groups the sum"]),
        (POOLED, 3, ["a group with more dropouts releases nothing"]),
        (LOCAL, True, ["and the sum of what they send", "even if the server saw all that they send"]),
        (CENTRAL, True, ["NO GUARANTEE AGAINST THE SERVER", "1 secure sum a round, each without noise"]),
    ],
)
def test_the_statement_says_what_the_server_sees(level, size, phrases):
    text = " ".join(str(federation(**level, secure_sum=size).guarantee).split())
    assert all(phrase in text for phrase in phrases)


def test_under_central_noise_the_guarantee_excepts_clients_who_learn_the_cohorts_size():
    guarantee = federation(**CENTRAL, secure_sum=True).guarantee
    for view in (guarantee, guarantee.against_readers):
        assert "readers of the model, but not against a client" in " ".join(str(view).split())
        assert "to keep secret how many were drawn" in view.trust


@pytest.mark.parametrize("level", [LOCAL, SILOS, POOLED, SHARED])
def test_a_rule_is_given_each_groups_mean_with_its_true_noise_and_weight(level):
    class Watching(Median):
        def combine(self, round):
            given.append(round)
            return super().combine(round)

    given, signal = [], torch.full((4000,), 0.01)
    clients = [signal.expand(size, -1) for size in (20, 40, 30, 20, 90, 20, 50, 20, 20, 60)]
    steps_of(clients, level, noise_multiplier=0.05, secure_sum=3, aggregator=Watching(), rounds=1)
    (round,) = given
    assert round.updates.mean(1).tolist() == pytest.approx([0.01] * 3, rel=0.25)
    assert round.updates.std(1).tolist() == pytest.approx(round.variances.sqrt().tolist(), rel=0.05)
    expected = torch.tensor([4.0, 3, 3] if level["protect"] == "client" else [150.0, 150, 70])
    assert torch.allclose((round.weights / round.weights.sum()).float(), expected / expected.sum())


@pytest.mark.parametrize("level", [SILOS, POOLED])
@pytest.mark.parametrize("fault", [hg.Faults("sign-flip", clients=[1], strength=20), hg.Faults("nan", clients=[1])])
def test_a_faulty_client_costs_its_group_and_no_more(level, fault):
    signal = torch.full((400,), 0.02)
    settings = {"noise_multiplier": 0.1, "secure_sum": 3, "faults": fault, "rounds": 2, "insecure_seed": None}
    _, spoilt = steps_of([signal.expand(20, -1)] * 15, level, **settings)
    run, steps = steps_of([signal.expand(20, -1)] * 15, level, **settings, aggregator="noise-aware")
    assert (spoilt - signal).norm() > 5 * (steps - signal).norm()
    assert [each["rejected"] for each in run.algorithm.history] == [[1, 6, 11]] * 2
    assert (run.guarantee.void is not None) == (level is POOLED)


def test_a_lost_group_is_left_out_and_too_few_groups_take_no_step(monkeypatch):
    leaving(monkeypatch, {0})
    clients, settings = list(torch.eye(9)[:, None]), {"noise_multiplier": NOISELESS, "secure_sum": 3, "rounds": 1}
    with pytest.warns(hg.UtilityWarning, match="lost 1 of its 3 sums"):
        _, steps = steps_of(clients, LOCAL, **settings)
    assert (9 * steps[0]).tolist() == pytest.approx([0, 1, 1] * 3, abs=1e-5)
    model, loss = projection(9)
    with warnings.catch_warnings(action="ignore"):
        list(federation(model, clients, loss, **LOCAL, **settings, aggregator="median"))
    assert not model.weight.any()


def test_a_resumed_run_keeps_its_groups_and_what_its_rule_remembers(tmp_path):
    settings = {"clients": [separable(20) for _ in range(9)], **SILOS, "aggregator": "noise-aware"}
    run = federation(**settings, secure_sum=3)
    next(iter(run))
    run.save(tmp_path / "run.ckpt")
    resumed = federation(**settings, secure_sum=3).load(tmp_path / "run.ckpt")
    assert resumed.algorithm.aggregator.state_dict()["clients"].tolist() == [0, 1, 2]
    assert len(list(resumed)) == 2
    with pytest.raises(hg.SettingError, match="in the checkpoint"):
        federation(**settings).load(tmp_path / "run.ckpt")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({**CENTRAL, "secure_sum": 3}, "size of group"),
        ({**CENTRAL, "aggregator": "median"}, "cannot go with trust 'central'"),
        ({**CENTRAL, "clip": hg.AdaptiveClip()}, "adaptive"),
        ({**CENTRAL, "faults": hg.Faults("scale", clients=1)}, "after its clipping"),
        ({**LOCAL, "aggregator": "median"}, "only the sum"),
        ({**LOCAL, "aggregator": "median", "secure_sum": 3}, "only 2 sums"),
        ({**LOCAL, "secure_sum": 7}, "at most the size of a cohort"),
        ({**LOCAL, "secure_sum": 2}, "fewer than 2"),
        ({**LOCAL, "secure_sum": 1}, "secure_sum"),
        ({**LOCAL, "secure_sum": "yes"}, "secure_sum"),
        ({**LOCAL, "participations": 1}, "participations"),
        ({**SILOS, "client_optimizer": torch.optim.Adam}, "range of a silo's update"),
    ],
)
def test_what_a_secure_sum_cannot_carry_is_refused(settings, cause):
    with pytest.raises(hg.SettingError, match=cause):
        federation(**{"secure_sum": True, **settings})
