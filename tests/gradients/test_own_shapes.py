"""Examples whose shape no other in the batch has, which a small model runs by plain autograd."""

import pytest
import torch
from reference import Model, assert_near, by_unit, clipped_sum, flat, gradients_by_loop, uneven_loss
from torch import nn, randn

import hushgrad as hg
from hushgrad.data import Population
from hushgrad.gradients.passes import Passes
from hushgrad.randomness import Keystream

pytestmark = pytest.mark.filterwarnings("error::hushgrad.SlowPathWarning")


def summed(engine, records, ids=None):
    population = Population(records, ids)
    engine.expect(len(population), population)
    return flat(engine.of_batch(population.batch(torch.arange(len(population)), Keystream())).gradients)


@pytest.fixture
def passes(monkeypatch):
    """The number of examples in each vectorized pass."""
    sizes = []
    vectorized = Passes.vectorized
    monkeypatch.setattr(Passes, "vectorized", lambda *given: sizes.append(len(given[1])) or vectorized(*given))
    return sizes


@pytest.mark.parametrize("ids", [None, torch.tensor([0, 1, 1, 2, 0, 3, 3])])
@pytest.mark.parametrize(("width", "expected"), [(5, [2]), (100_000, [1, 1, 1, 1, 1, 2])])
def test_only_a_small_model_runs_them_alone_and_the_sum_is_that_of_the_loop(width, expected, ids, passes):
    model = nn.Linear(4, width)
    records = [randn(length, 4) for length in (3, 4, 5, 3, 6, 7, 8)]
    engine = hg.ClippedGradient(model, uneven_loss, clip=0.5)
    summed(engine, records, ids)
    passes.clear()
    found = summed(engine, records, ids)
    gradients = gradients_by_loop(model, uneven_loss, [record[None] for record in records])
    assert_near(found, clipped_sum(gradients if ids is None else by_unit(gradients, ids), 0.5))
    assert sorted(passes) == expected


def test_what_one_of_them_writes_to_the_model_reaches_no_other():
    def forward(self, x):
        scaled = self.a(x) * self.scale
        self.scale = 100.0 if x.shape[1] == 6 else self.scale
        return scaled

    model = Model(forward, a=nn.Linear(4, 3))
    model.scale = 1.0
    records = [randn(length, 4) for length in (3, 4, 5, 6, 7, 8)]
    found = summed(hg.ClippedGradient(model, uneven_loss, clip=1e6), records)
    assert model.scale == 1
    assert_near(found, gradients_by_loop(model.a, uneven_loss, [record[None] for record in records]).sum(0))


def test_one_that_alone_is_run_in_bfloat16_gets_the_padded_shape_of_all_like_it(passes):
    def loss(model, batch):
        (x,) = batch
        with torch.autocast("cpu", enabled=x.shape[1] == 9):
            return model(x).float().square().sum((1, 2))

    engine = hg.ClippedGradient(nn.Linear(4, 3), loss, clip=1, microbatch_size=4)
    summed(engine, [(randn(length, 4),) for length in (3, 4, 5)])
    passes.clear()
    summed(engine, [(randn(9, 4),)])
    assert passes == [4]
