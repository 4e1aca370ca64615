"""The noise-aware rule on synthetic rounds whose noise, as in a real run, is far longer than the signal."""

import pytest
import torch

from hushgrad.errors import DataError
from hushgrad.federated.aggregators import MultiKrum, NoiseAware
from hushgrad.federated.faults import Faults

CLIENTS = 12
SIZE = 2500
EQUAL = torch.ones(CLIENTS)
UNEQUAL = torch.logspace(-0.5, 0.5, CLIENTS)


def of_length(length, *shape):
    return length * torch.nn.functional.normalize(torch.randn(*shape, SIZE), dim=-1)


def rejections(rule, signals, noise_stds=EQUAL, *, rounds=40, send=None, present=None, noise=torch.randn):
    """(rounds, clients) booleans. `signals(round)` gives the updates without noise."""
    rejected = torch.zeros(rounds, CLIENTS, dtype=torch.bool)
    for index in range(rounds):
        updates = signals(index) + noise_stds[:, None] * noise(CLIENTS, SIZE)
        updates = updates if send is None else send(index, updates)
        rows = torch.arange(CLIENTS) if present is None else present(index)
        rejected[index, rows] = ~rule(updates[rows], noise_stds=noise_stds[rows], clients=rows).kept
    return rejected


def steady(common=8, own=0):
    signals = of_length(common) + of_length(own, CLIENTS)
    return lambda _: signals


def faulty(kind, since=0, **settings):
    faults = Faults(kind, clients=3, **settings)
    return lambda index, updates: faults.corrupt_updates(updates, range(CLIENTS)) if index >= since else updates


def laplace(*shape):
    return torch.distributions.Laplace(0, 0.5**0.5).sample(shape)


@pytest.mark.parametrize("noise_stds", [EQUAL, UNEQUAL, 0 * EQUAL], ids=["equal", "unequal", "none"])
@pytest.mark.parametrize("own", [0, 20])
@pytest.mark.parametrize("noise", [torch.randn, laplace])
def test_honest_clients_are_kept(noise_stds, own, noise):
    assert rejections(NoiseAware(), steady(own=own), noise_stds, noise=noise).float().mean() < 0.02


def test_a_classical_rule_rejects_the_noisiest_honest_clients():
    assert rejections(MultiKrum(), steady(), UNEQUAL, rounds=5)[:, -2:].all()


@pytest.mark.parametrize("size", [1, 3, 30])
def test_honest_clients_are_kept_in_few_dimensions(size):
    rule = NoiseAware()
    kept = [rule(torch.randn(8, size), noise_stds=torch.ones(8), clients=range(8)).kept for _ in range(60)]
    assert torch.stack(kept).float().mean() > 0.99


def test_missing_the_rounds_with_a_large_signal_is_no_fault():
    direction = of_length(1)

    def present(index):
        return torch.arange(4, CLIENTS) if index < 10 else torch.randperm(CLIENTS)[:8]

    assert not rejections(NoiseAware(), lambda index: direction * (200 if index < 10 else 3), present=present).any()


@pytest.mark.parametrize("factor", [0, 0.8, 1.3, 1e30])
def test_an_update_too_short_or_long_for_its_noise_is_rejected_at_once_and_then_forgiven(factor):
    def send(index, updates):
        updates[0] *= factor if index == 3 else 1
        return updates

    assert rejections(NoiseAware(), steady(3), rounds=8, send=send).nonzero().tolist() == [[3, 0]]


def test_a_client_that_sends_the_signal_at_the_length_of_noise_cannot_frame_the_others():
    direction = of_length(1)

    def send(_, updates):
        updates[:2] = direction * SIZE**0.5
        return updates

    rejected = rejections(NoiseAware(), lambda _: 15 * direction, rounds=1, send=send)
    assert rejected.nonzero().tolist() == [[0, 0], [0, 1]]


def test_a_quiet_client_cannot_hide_behind_the_noise_of_others():
    def send(_, updates):
        updates[0] *= 3
        return updates

    assert rejections(NoiseAware(), steady(1), UNEQUAL, rounds=1, send=send).nonzero().tolist() == [[0, 0]]


def test_colluders_of_an_honest_length_are_rejected_at_once():
    rejected = rejections(NoiseAware(), steady(), rounds=1, send=faulty("collude", strength=0.6))
    assert rejected[0].tolist() == [True] * 3 + [False] * 9


@pytest.mark.parametrize("since", [0, 60])
def test_a_shift_that_hides_in_one_round_is_found_over_many(since):
    settings = {"rounds": since + 40, "send": faulty("collude", since, strength=0.25)}
    rejected = rejections(NoiseAware(), steady(), **settings)
    assert rejected[-10:, :3].all()
    assert not rejected[:, 3:].any()
    assert rejections(NoiseAware(remembered=0), steady(), **settings)[since:, :3].float().mean() < 0.1


def test_flipped_signs_are_found_among_clients_who_differ_as_much():
    rejected = rejections(NoiseAware(), steady(common=15, own=15), send=faulty("sign-flip"))
    assert rejected[-20:, :3].all()
    assert not rejected[:, 3:].any()


def test_flipped_signs_stay_rejected_after_the_signal_fades():
    direction = of_length(25)
    rejected = rejections(NoiseAware(), lambda index: direction * (index < 5), rounds=100, send=faulty("sign-flip"))
    assert rejected[5:, :3].all()


def test_the_remembered_noise_is_what_the_sums_hold():
    rule = NoiseAware()
    size = 100_000
    noise_stds = torch.tensor([0.5, 1, 1, 2, 3])
    weights = torch.tensor([3.0, 1, 2, 1, 1])
    for _ in range(6):
        rows = torch.randperm(5)[:4]
        updates = noise_stds[rows, None] * torch.randn(4, size)
        rule(updates, noise_stds=noise_stds[rows], weights=weights[rows], clients=rows)
    state = rule.state_dict()
    measured = (state["sums"] @ state["sums"].mT / size).double()
    torch.testing.assert_close(measured, state["noise"], rtol=0.02, atol=0.15)


def test_memory_does_not_grow_with_the_population():
    rule = NoiseAware(remembered=10)
    for first in range(0, 60, 6):
        assert rule(torch.randn(6, 20), noise_stds=torch.ones(6), clients=range(first, first + 6)).kept.all()
    assert rule.state_dict()["sums"].shape == (2, 10, 20)


def test_the_memory_of_another_model_is_refused():
    rule = NoiseAware()
    rule(torch.randn(4, 20), clients=range(4))
    with pytest.raises(DataError, match="an aggregator of its own"):
        rule(torch.randn(4, 30), clients=range(4))


def descent(rule, shift, rounds=120):
    """Train on quadratic losses whose minima lie far apart. Returns the rejections, and the model.

    The first three clients add `shift`, which lies where the losses are flat and is shorter than honest differences.
    """
    minima = 12 * torch.randn(CLIENTS, 10)
    model = torch.zeros(SIZE)
    model[:10] = 3
    rejected = []
    for _ in range(rounds):
        updates = torch.randn(CLIENTS, SIZE)
        updates[:, :10] += model[:10] - minima
        updates[:3] += shift
        step, kept = rule(updates, noise_stds=EQUAL, clients=range(CLIENTS))
        model -= 0.5 * step
        rejected.append(~kept)
    return torch.stack(rejected), model


def test_a_lasting_shift_that_is_smaller_than_honest_differences_moves_the_model_little():
    direction = of_length(1)
    direction[:10] = 0
    rejected, model = descent(NoiseAware(), 25 * direction)
    _, unguarded = descent(NoiseAware(remembered=0), 25 * direction)
    assert rejected[:, 3:].float().mean() < 0.02
    assert abs(model @ direction) < abs(unguarded @ direction) / 3


def test_clients_whose_minima_lie_far_apart_are_kept():
    assert descent(NoiseAware(), 0)[0].float().mean() < 0.02


def classify(rule, positives, *, flipped=0, rounds=30):
    """Train a logistic regression with little noise, where each client has its fraction of `positives`.

    The first `flipped` clients train on flipped labels. Returns the rejections.
    """
    labels = (torch.rand(len(positives), 2000) < torch.tensor(positives)[:, None]).float()
    inputs = torch.randn(*labels.shape, 20) + 0.5 * (labels[..., None] - 0.5)
    inputs[..., 0] = 2
    labels[:flipped] = 1 - labels[:flipped]
    noise_stds = torch.full((len(positives),), 0.01)
    model = torch.zeros(20)
    rejected = []
    for _ in range(rounds):
        gradients = ((torch.sigmoid(inputs @ model) - labels)[..., None] * inputs).mean(1)
        updates = gradients + 0.01 * torch.randn_like(gradients)
        step, kept = rule(updates, noise_stds=noise_stds, clients=range(len(positives)))
        model -= step
        rejected.append(~kept)
    return torch.stack(rejected)


FEW_HOLD_THE_POSITIVES = [0.75, 1, 0.7, 0.01, 0.01, 0, 0.05, 0.17, 0.12, 0.09]


def test_the_few_clients_that_hold_one_class_are_kept():
    assert classify(NoiseAware(), FEW_HOLD_THE_POSITIVES).float().mean() < 0.02


def test_flipped_labels_are_found_among_clients_who_are_alike():
    rejected = classify(NoiseAware(), [0.25] * 10, flipped=2)
    assert rejected[10:, :2].all()
    assert not rejected[:, 2:].any()


def test_a_restored_rule_remembers_how_long_updates_have_been():
    rule = NoiseAware()
    classify(rule, FEW_HOLD_THE_POSITIVES, rounds=3)
    restored = NoiseAware()
    restored.load_state_dict(rule.state_dict())
    assert restored._history.longest == rule._history.longest > 0


def test_the_pull_of_pure_noise_is_zero_within_its_stated_error():
    pulls = []
    for _ in range(40):
        rule = NoiseAware()
        for _ in range(4):
            rows = torch.randperm(CLIENTS)[:10]
            rule(UNEQUAL[rows, None] * torch.randn(10, SIZE), noise_stds=UNEQUAL[rows], clients=rows)
        pull, variances = rule._history.pulls(list(range(CLIENTS)))
        pulls.append(pull / variances.sqrt())
    assert abs(torch.cat(pulls).mean()) < 0.15
    assert torch.cat(pulls).std() == pytest.approx(1, abs=0.15)
