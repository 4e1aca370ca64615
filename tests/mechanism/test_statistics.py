import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import hushgrad as hg
from hushgrad.data import Population
from hushgrad.mechanism.statistics import BoundedSum, NoisedSums, dry_run_model


def outputs(model, batch, tag):
    return model(batch)


def exact(model, data, units=None, vector=outputs, size=3, **settings):
    return BoundedSum(model, Population(data, units), vector, size, **settings).exact()


def noise(noise_multiplier=1.0, **settings):
    texts = {"purpose": "test", "contribution": "a vector", "normalisation": "none"}
    return NoisedSums(**texts, noise_multiplier=noise_multiplier, **settings)


@pytest.mark.parametrize("by_unit", [False, True])
def test_the_sum_equals_a_loop_that_averages_and_then_clips(by_unit):
    model, x = nn.Linear(4, 3), torch.randn(60, 4) * 2
    ids = torch.randint(12, (60,)) if by_unit else torch.arange(60)
    means = [model(x[ids == unit]).mean(0).detach().double() for unit in ids.unique()]
    expected = sum(mean / max(1, mean.norm()) for mean in means)
    units = hg.Units(ids, combine="sum") if by_unit else None
    torch.testing.assert_close(exact(model, x, units), expected, atol=1e-5, rtol=0)


class Mixing(nn.Module):
    def forward(self, x):
        return x.sum(0, keepdim=True).expand_as(x)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30, -7.0])
@pytest.mark.parametrize("examples", [1, 300])
def test_one_unit_moves_the_sum_by_at_most_one_even_if_the_model_mixes_its_batch(value, examples):
    x, ids = torch.randn(20, 3) / 4, torch.arange(20)
    more = torch.cat([x, torch.full((examples, 3), value)]), torch.cat([ids, torch.full((examples,), 20)])
    moved = (exact(Mixing(), *more) - exact(Mixing(), x, ids)).norm()
    assert moved == pytest.approx(1 if math.isfinite(value) else 0, abs=1e-6)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.largest = 0.0

    def forward(self, x):
        self.largest = max(self.largest, x.max().item())
        return x * 0 + self.largest


@pytest.mark.parametrize("holder", ["model", "metric"])
def test_what_is_remembered_of_one_example_reaches_neither_the_next_nor_the_caller(holder):
    x, memory = torch.tensor([[0.9], [0.1], [0.2]]), Remembering()
    if holder == "model":
        total = exact(memory, x, size=1)
    else:
        total = exact(nn.Identity(), x, vector=lambda _, batch, tag: memory(batch), size=1, functions=[memory.forward])
    assert (total.item(), memory.largest) == (pytest.approx(1.2), 0)


def test_the_model_is_scored_in_evaluation_mode_and_left_as_it_was():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Dropout().eval()), torch.randn(9, 3)
    before = torch.get_rng_state()
    with torch.inference_mode():
        total = exact(model, x / 100)
    assert [module.training for module in model.modules()] == [True, True, True, True, False]
    assert torch.equal(torch.get_rng_state(), before)
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(total.float(), model.eval()(x / 100).sum(0))


def test_the_mode_is_restored_after_an_error():
    model = nn.Linear(3, 3)
    with pytest.raises(ZeroDivisionError):
        dry_run_model(model, Population(torch.ones(2, 3)).records, lambda model, batch: 1 / 0)
    assert model.training


def test_a_global_seed_does_not_fix_the_draws_of_a_model():
    def drawn():
        torch.manual_seed(1)
        return exact(nn.Identity(), torch.ones(5, 1), vector=lambda _, x, tag: torch.rand_like(x), size=1)

    assert drawn() != drawn()


@pytest.mark.parametrize("kind", ["subset", "ragged"])
def test_each_example_meets_its_own_tag(kind):
    tags = torch.randperm(12)
    if kind == "subset":
        data = Subset(TensorDataset(torch.arange(30.0)[:, None] - 10), (tags + 10).tolist())
    else:
        data = [(torch.full((1 + place % 3,), float(tag)),) for place, tag in enumerate(tags)]
    matches = exact(nn.Identity(), data, torch.arange(12) % 4, lambda _, b, tag: b[0][:, 0] == tag, 1, tags=tags)
    assert matches.item() == pytest.approx(4)


def test_the_noise_is_what_the_event_says():
    sums = noise(3.0)
    statistic = BoundedSum(nn.Identity(), Population(torch.zeros(1, 40_000)), outputs, 40_000)
    event = sums.event
    assert (event.sampling.rate, event.steps, event.query.bound, event.noise.noise_multiplier) == (1, 1, 1, 3)
    assert sums.release(statistic).std().item() == pytest.approx(3, rel=0.03)


def test_no_more_is_released_than_was_accounted_for():
    sums, statistic = noise(releases=2), BoundedSum(nn.Identity(), Population(torch.zeros(1, 9)), outputs, 9)
    assert not torch.equal(sums.release(statistic), sums.release(statistic))
    with pytest.raises(hg.BudgetExceeded):
        sums.release(statistic)


@pytest.mark.parametrize("given", [lambda: SimpleNamespace(peak=[0.0]), lambda: [0.0], lambda: torch.zeros(1)])
def test_what_a_metric_writes_to_the_arguments_of_its_partial_is_undone(given):
    def running_peak(memory, model, batch):
        peak = getattr(memory, "peak", memory)
        peak[0] = max(float(peak[0]), batch.item())
        return batch * 0 + peak[0]

    metric, x = partial(running_peak, given()), torch.tensor([[0.9], [0.1], [0.2]])
    total = exact(nn.Identity(), x, vector=lambda model, batch, tag: metric(model, batch), size=1, functions=[metric])
    assert total.item() == pytest.approx(1.2)
