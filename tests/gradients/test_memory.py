"""Memory follows the microbatch and the tokens used, not the batch or the vocabulary."""

import itertools

import numpy as np
import pytest
import safetensors.torch
import torch
from measuring import peak_bytes
from reference import Model, assert_matches_loop, engine_sum, uneven_loss
from torch import nn
from workloads import WORKLOADS, per_example_loss

import hushgrad as hg
from hushgrad.data import Population
from hushgrad.gradients import internals, microbatches
from hushgrad.gradients.factors import Product
from hushgrad.gradients.passes import Passes
from hushgrad.randomness import Keystream


@pytest.fixture(autouse=True)
def small_microbatches(monkeypatch):
    monkeypatch.setattr(microbatches, "_CPU_BYTES", 16 << 20)


def test_memory_is_flat_as_the_batch_grows_tenfold():
    model, (x, y) = WORKLOADS["cnn"]()
    engine = hg.ClippedGradient(model, per_example_loss, clip=1)
    usual, tenfold = (x.repeat(3, 1, 1, 1), y.repeat(3)), (x.repeat(30, 1, 1, 1), y.repeat(30))
    engine(usual)
    assert peak_bytes(lambda: engine(tenfold)) < 1.3 * peak_bytes(lambda: engine(usual))


def test_a_million_row_table_costs_only_the_tokens_used():
    model, batch = nn.Embedding(1_000_000, 5), torch.randint(1_000_000, (16_000, 3))
    engine = hg.ClippedGradient(model, uneven_loss, clip=1)
    assert peak_bytes(lambda: engine(batch)) < 2 * model.weight.nbytes


@pytest.mark.parametrize("use", [lambda s, x: x @ s.w.T, lambda s, x: torch.einsum("bi,oi->bo", x, s.w)])
def test_no_use_of_a_large_weight_holds_a_gradient_for_the_whole_batch(use):
    model = Model(use, w=torch.randn(1000, 1000))
    assert peak_bytes(lambda: engine_sum(model, uneven_loss, torch.randn(100, 1000))) < 30 * model.w.nbytes


def test_running_out_of_memory_halves_the_microbatch(monkeypatch):
    gradient = internals.gradients_of_sum

    def scarce(outputs, *args, **kwargs):
        if len(outputs) > 3:
            raise torch.OutOfMemoryError
        return gradient(outputs, *args, **kwargs)

    monkeypatch.setattr(internals, "gradients_of_sum", scarce)
    assert_matches_loop(nn.Linear(4, 2), uneven_loss, torch.randn(12, 4))


@pytest.mark.parametrize("units", [None, torch.arange(12) // 5])
@pytest.mark.parametrize("stored", [lambda x: x, list], ids=["columns", "records"])
def test_running_out_of_memory_in_the_middle_of_a_sum_counts_no_example_twice(monkeypatch, stored, units):
    model, x = nn.Sequential(nn.Linear(4, 30), nn.Linear(30, 20)), torch.randn(12, 4)
    engine = hg.ClippedGradient(model, uneven_loss, clip=0.1, microbatch_size=6)
    expected, add_to, calls = engine(x, units), Product.add_to, itertools.count()

    def scarce(*args):
        add_to(*args)
        if next(calls) == 2:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Product, "add_to", scarce)
    population = Population(stored(x), units)
    found = engine.of_batch(population.batch(torch.arange(len(population)), Keystream()))
    assert next(calls) > 3
    torch.testing.assert_close((found.flat, found.norms), (expected.flat, expected.norms))


def test_a_batch_that_cannot_be_read_again_is_not_started_again(monkeypatch):
    def scarce(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Product, "add_to", scarce)
    batch = Population(torch.randn(4, 4)).batch(torch.arange(4), Keystream())
    engine = hg.ClippedGradient(nn.Linear(4, 30), uneven_loss, clip=0.1)
    with pytest.raises(torch.OutOfMemoryError):
        engine.of_batch(batch._replace(groups=iter(batch.groups)))


def test_data_held_by_the_object_behind_a_loss_is_not_copied():
    class Experiment:
        def __init__(self):
            self.images = [torch.from_numpy(np.zeros(50_000)) for _ in range(20)]
            self.first, self.second = torch.zeros(1_000_000).split(10)[:2]

        def loss(self, model, x):
            return uneven_loss(model, x)

    engine = hg.ClippedGradient(nn.Linear(4, 2), Experiment().loss, clip=1)
    assert peak_bytes(lambda: engine(torch.randn(4, 4))) < 100_000


def test_weights_mapped_from_a_file_are_not_copied_at_every_step(tmp_path):
    model, batch = nn.Sequential(nn.Linear(1000, 1000), nn.Linear(1000, 1)), torch.randn(4, 1000)
    safetensors.torch.save_model(model, tmp_path / "weights")
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
    model[0].requires_grad_(False)
    engine = assert_matches_loop(model, uneven_loss, batch)
    assert peak_bytes(lambda: engine(batch)) < model[0].weight.nbytes / 4


@pytest.mark.parametrize(("as_list", "size"), [(False, 16), (True, 4)])
def test_tokens_that_may_have_many_lengths_are_padded_to_smaller_microbatches(as_list, size, monkeypatch):
    tokens = torch.randint(5, (64, 3))
    model = torch.nn.Embedding(5, 4).bfloat16()
    data = [{"tokens": row} for row in tokens] if as_list else {"tokens": tokens}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = hg.PrivateTraining(
        model, optimizer, data, lambda m, b: m(b["tokens"]).sum((1, 2)), noise_multiplier=1, steps=2, batch_size=64
    )
    steps = iter(run)
    next(steps)
    sizes = set()
    vectorized = Passes.vectorized
    monkeypatch.setattr(
        Passes, "vectorized", lambda self, group, *rest: sizes.add(len(group)) or vectorized(self, group, *rest)
    )
    next(steps)
    assert sizes == {size}
