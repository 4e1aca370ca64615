"""What a round computes, and how far one client or record can move it."""

import copy
import math
from collections import Counter

import pytest
import torch
from drawing import drawn
from federations import CENTRAL, LOCAL, MODELS, NOISELESS, SILOS, federation, sgd, updates_seen
from runs import classification_loss, separable
from scipy import stats
from torch import nn

import hushgrad as hg
from hushgrad.gradients import GradientSum
from hushgrad.randomness import Keystream, Laplaces

every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
client_level = pytest.mark.parametrize("model", [CENTRAL, LOCAL], ids=["central", "local"])


def exact(clients, **settings):
    """The server's gradient in one round without noise."""
    return updates_seen(clients, rounds=1, noise_multiplier=NOISELESS, **settings)[1][0]


@every_model
@pytest.mark.parametrize("server", [sgd(1), sgd(0.5, momentum=0.9), lambda p: torch.optim.Adam(p, 0.01)])
def test_without_noise_or_clipping_rounds_are_central_gradient_steps(model, server):
    network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    reference, clients = copy.deepcopy(network), [(x.double(), y) for x, y in (separable(12) for _ in range(5))]
    plain = {"noise_multiplier": NOISELESS, "clip": 1e3, "local": hg.LocalTraining(steps=1), "client_optimizer": sgd(1)}
    federation(network, clients, **model, **plain, server_optimizer=server).fit(progress=False)
    optimizer, pooled = server(reference.parameters()), [torch.cat(column) for column in zip(*clients, strict=True)]
    for _ in range(3):
        optimizer.zero_grad()
        classification_loss(reference, pooled).mean().backward()
        optimizer.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), rtol=0, atol=1e-9)


@client_level
def test_the_update_is_clipped_and_not_the_weights(model):
    network, before = nn.Linear(4, 2), torch.full((2, 4), 100.0)
    network.weight.data.copy_(before)
    federation(network, **model, noise_multiplier=NOISELESS, clip=0.01, rounds=1).fit(progress=False)
    assert 0 < (network.weight - before).norm() <= 0.0101


@client_level
@pytest.mark.parametrize("weight_cap", [None, 5, 200])
@pytest.mark.parametrize(
    "clip", [0.5, hg.PerLayerClip(0.5), hg.AutomaticClip(0.5), hg.AdaptiveClip(0.5, normalise=False)]
)
def test_a_client_with_most_of_the_data_moves_the_sum_by_the_threshold_at_most(model, weight_cap, clip):
    others, giant = list(torch.randn(9, 1, 6) * 9), torch.full((91, 6), 1e6)
    settings = {**model, "clip": clip, "weight_cap": weight_cap, "local": hg.LocalTraining(epochs=2, batch_size=10)}
    moved = 10 * (exact([*others, giant], **settings) - exact([*others, giant * 0], **settings)).norm()
    assert moved == pytest.approx(0.5 * min(1, 91 / (weight_cap or 1)), rel=1e-4)


@client_level
@pytest.mark.parametrize("rows", [[[math.nan, 0]], [[math.inf, 1]], [[0.0, 0]], torch.empty(0, 2)])
def test_an_update_that_is_zero_or_not_finite_counts_as_zero(model, rows):
    seen = exact([torch.as_tensor(rows), torch.tensor([[3.0, 4]])], **model, clip=1)
    torch.testing.assert_close(seen, torch.tensor([0.3, 0.4]))


@every_model
def test_a_faulty_client_that_sends_nan_does_the_mean_no_harm(model):
    clients = [torch.tensor([[0.0, 0.5]]), torch.tensor([[0.5, 0]])]
    seen = exact(clients, **model, clip=1, faults=hg.Faults("nan", clients=1))
    torch.testing.assert_close(seen, torch.tensor([0.25, 0]))


def test_a_trusted_server_clips_what_a_faulty_client_sends():
    faults = hg.Faults("scale", clients=1, strength=1e6)
    assert exact([torch.ones(1, 9)], **CENTRAL, clip=0.5, faults=faults).norm() == pytest.approx(0.5)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("calls", torch.tensor(7))
        self.register_buffer("largest", torch.tensor(0.0))

    def forward(self, x):
        if x.abs().max() > 50:
            self.calls += 1
            self.largest.copy_(x.max())
        return super().forward(x)


@every_model
@pytest.mark.filterwarnings("ignore::hushgrad.SlowPathWarning")
def test_buffers_carry_no_data(model):
    network, clients = Counting(), [separable(3) for _ in range(3)]
    clients[2][0][1, 0] = 99
    federation(network, clients, **model).fit(progress=False)
    assert (network.calls.item(), network.calls.dtype, network.largest.item()) == (7, torch.int64, 0)


@every_model
def test_batch_norm_is_refused_before_any_round(model):
    with pytest.raises(hg.ModelError, match="BatchNorm"):
        federation(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)), **model)


@pytest.mark.parametrize("dropout", [0, 0.9])
def test_dropouts_change_neither_the_servers_noise_nor_its_divisor(dropout):
    clients, faults = list(torch.zeros(40, 1, 20_000)), hg.Faults(dropout=dropout)
    _, seen = updates_seen(clients, **CENTRAL, cohort_size=8, clip=0.5, noise_multiplier=2, faults=faults)
    assert seen.std(1).tolist() == pytest.approx([2 * 0.5 / 8] * 3, rel=0.03)


@client_level
def test_a_dropout_only_takes_its_contribution_away(model):
    settings = {"noise_multiplier": NOISELESS, "clip": 1, "faults": hg.Faults(dropout=0.5), "insecure_seed": 0}
    _, seen = updates_seen(list(torch.eye(40)[:, None]), **model, **settings)
    assert set((seen * 40).round(decimals=3).flatten().tolist()) == {0, 1}


def test_a_trusted_server_draws_poisson_cohorts():
    settings = {"noise_multiplier": NOISELESS, "clip": 1, "cohort_size": 10, "rounds": 150, "insecure_seed": 0}
    run, seen = updates_seen(list(torch.eye(40)[:, None]), **CENTRAL, **settings)
    sizes = (seen * 10).round().sum(1)
    assert (sizes.mean(), sizes.var()) == (pytest.approx(10, abs=0.8), pytest.approx(7.5, rel=0.4))
    assert run.guarantee.events[0].sampling.rate == 0.25


def test_without_trust_clients_take_equal_turns():
    run = federation(clients=[separable(2)] * 14, **LOCAL, cohort_size=4, rounds=7)
    assert Counter(client for index in range(7) for client in run.terms.turn(index)) == dict.fromkeys(range(14), 2)
    assert run.guarantee.events[0].steps == 2


@pytest.mark.parametrize("noise", ["gaussian", "laplace"])
def test_a_clients_noise_has_the_accounted_shape_and_scale(noise):
    settings = {"noise": noise, "clip": 0.5, "noise_multiplier": 3, "rounds": 1, "insecure_seed": 0}
    _, seen = updates_seen([torch.zeros(1, 50_000)], **LOCAL, **settings)
    assert stats.kstest(seen[0] / 1.5, {"gaussian": "norm", "laplace": "laplace"}[noise]).pvalue > 0.01


def test_laplace_noise_goes_with_an_l1_bound():
    assert exact([torch.ones(1, 400)], **LOCAL, noise="laplace", clip=0.5).abs().sum() == pytest.approx(0.5)


def test_the_laplace_tail_has_no_cut_off_and_no_kink():
    values = torch.cat([drawn(Laplaces(Keystream(seed), 1), 1 << 18) for seed in range(8)]).abs()
    assert stats.kstest(values[values > 5] - 5, "expon").pvalue > 0.01

    class Unlucky(Keystream):
        zeros = 20

        def read(self, count, dtype="uint8"):
            self.zeros -= 1
            return super().read(count, dtype) * (self.zeros < 0)

    assert drawn(Laplaces(Unlucky(0), 1), 1).abs() > 100


@client_level
@pytest.mark.parametrize("norm", [0.01, 1.0])
def test_an_adaptive_threshold_finds_the_updates_norm(model, norm):
    clip = hg.AdaptiveClip(0.1, quantile=0.5)
    clients = list(norm * torch.linspace(0.9, 1.1, 12).view(-1, 1, 1))
    run, _ = updates_seen(clients, **model, clip=clip, noise_multiplier=0.05, rounds=30, insecure_seed=0)
    assert run.clip.sensitivity == pytest.approx(norm, rel=0.25)


@pytest.mark.parametrize("units", ["patient", "ids"])
def test_a_silo_protects_a_patient_and_not_a_visit(units):
    model = nn.Linear(3, 1, bias=False)

    def step(value):
        silos = [{"x": torch.zeros(10, 3), "patient": torch.tensor([0] * 7 + [1, 2, 3])} for _ in range(2)]
        silos[0]["x"][:7] = value
        given = "patient" if units == "patient" else [silo["patient"] for silo in silos]
        settings = {"units": given, "noise_multiplier": NOISELESS, "rounds": 1, "client_optimizer": sgd(1)}
        run = federation(model, silos, lambda model, batch: model(batch["x"])[:, 0], **SILOS, **settings)
        assert run.fit(progress=False).guarantee.dataset_size == 8
        return model.weight.grad.clone()

    assert (step(1e4) - step(0)).norm() * 8 == pytest.approx(1, rel=1e-4)


def test_silos_weigh_by_their_sizes_up_to_the_cap():
    silos = [torch.eye(3)[silo].repeat(size, 1) for silo, size in enumerate([10, 30, 900])]
    seen = exact(silos, **SILOS, weight_cap=60, local=hg.LocalTraining(steps=1))
    torch.testing.assert_close(seen, torch.tensor([0.1, 0.3, 0.6]))


@pytest.mark.parametrize(
    "settings",
    [
        {**SILOS, "local": hg.LocalTraining(steps=4, batch_size=5), "client_optimizer": sgd(0.3, momentum=0.9)},
        {**SILOS, "local": hg.LocalTraining(epochs=1, batch_size=4), "clip": hg.AdaptiveClip(3), "noise_multiplier": 9},
        {**SILOS, "local": hg.LocalTraining(steps=3), "client_optimizer": sgd(1, momentum=0.5, nesterov=True)},
        {**LOCAL, "clip": hg.AdaptiveClip(3)},
        {**LOCAL, "clip": 0.3, "noise": "laplace"},
    ],
)
def test_the_aggregator_is_told_the_noise_that_updates_really_carry(settings):
    class Measuring(hg.NoiseAware):
        def combine(self, round):
            ratios.extend((round.updates.std(1) / round.variances.sqrt()).tolist())
            return super().combine(round)

    ratios = []
    updates_seen([torch.zeros(size, 20_000) for size in (6, 10, 20)], rounds=2, aggregator=Measuring(), **settings)
    assert ratios == pytest.approx([1] * 6, rel=0.04)


def test_a_round_with_too_few_replies_for_its_rule_leaves_the_model_alone():
    model = nn.Linear(4, 2)
    before, faults = model.weight.clone(), hg.Faults(dropout=0.95)
    run = federation(model, **LOCAL, aggregator="krum", faults=faults, insecure_seed=0)
    assert all(step.internal["answered"] < 5 for step in run)
    assert run.finished
    assert torch.equal(model.weight, before)


class Million:
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 1_000_000

    def __getitem__(self, client):
        self.reads += 1
        return torch.ones(2, 1000)


@client_level
def test_of_a_million_clients_only_the_cohort_is_read(model):
    clients = Million()
    updates_seen(clients, 1000, **model, cohort_size=50, rounds=2)
    assert 50 < clients.reads < 170


@client_level
def test_the_mean_takes_updates_as_they_come(model, monkeypatch):
    """Clients are read in windows of bounded size, and each window is added up before the next is read."""
    clients, backlog, add = Million(), [], GradientSum.add

    def adding(total, blocks, losses, *others, **named):
        backlog.append(clients.reads - done[0])
        done[0] += len(losses)
        add(total, blocks, losses, *others, **named)

    done = [0]
    monkeypatch.setattr("hushgrad.federated.local.clients.WINDOW_BYTES", 200_000)
    monkeypatch.setattr(GradientSum, "add", adding)
    updates_seen(clients, 1000, **model, cohort_size=500, rounds=1)
    assert done[0] > 400
    assert max(backlog) < 100


@every_model
def test_it_learns_at_its_defaults(model):
    network, (x, y) = nn.Linear(4, 2), separable(2000)
    clients = [separable(400) for _ in range(3)] if model is SILOS else [separable(4) for _ in range(600)]
    federation(network, clients, **model, epsilon=8, rounds=30, insecure_seed=0).fit(progress=False)
    assert (network(x).argmax(1) == y).float().mean() > 0.9
