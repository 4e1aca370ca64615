"""Contract rule 1 at large batches, where the rounding of float32 alone would move a sum past the bound."""

import pytest
import torch
from reference import Model, assert_near, dot_product, flat, uneven_loss
from torch import nn

import hushgrad as hg


def aligned(count, size):
    return 3 * torch.randn(size) + 0.3 * torch.randn(count, size)


def one_coordinate(count, size):
    return torch.eye(1, size) * (0.5 + torch.rand(count, 1))


def equal_coordinates(count, size):
    return (0.5 + torch.rand(count, 1)).expand(count, size) / size**0.5


def cancelling_halves(count, size):
    return aligned(count, size) * torch.where(torch.arange(count) < count // 2, 1, -1)[:, None]


def overflowing(count, size):
    return aligned(count, size) * 1e25


def assert_neighbours_differ_by_one_contribution(engine, data, units=None):
    """The whole difference is compared with the unit's own sum, which is stricter than comparing its length."""

    def total(rows):
        return flat(engine(data[rows], None if units is None else units[rows]).gradients)

    first = torch.arange(len(data)) == 0 if units is None else units == units[0]
    assert (total(slice(None)) - total(~first) - total(first)).norm() <= 1e-4


@pytest.mark.parametrize(
    ("make", "count", "size", "microbatch_size"),
    [
        (aligned, 1_000_000, 4, None),
        (aligned, 4096, 20, None),
        (aligned, 4096, 20, 16),
        (cancelling_halves, 8192, 3, None),
        (one_coordinate, 1500, 10_000, None),
        (one_coordinate, 1500, 10_000, 50),
        (equal_coordinates, 1500, 10_000, None),
        (overflowing, 1000, 3, None),
    ],
)
def test_an_example_moves_a_large_sum_by_its_own_contribution(make, count, size, microbatch_size):
    engine = hg.ClippedGradient(*dot_product(size), clip=1, microbatch_size=microbatch_size)
    assert_neighbours_differ_by_one_contribution(engine, make(count, size))


@pytest.mark.parametrize("clip", [1, hg.PerLayerClip()])
@pytest.mark.parametrize("units", [None, torch.arange(3000) // 3])
def test_layers_that_read_one_input_are_summed_together_as_precisely(units, clip):
    layers = {name: nn.Linear(40, width, bias=False) for name, width in zip("abcd", (2, 6, 3, 50), strict=True)}
    model = Model(lambda s, x: torch.cat([s.a(x), s.b(x), s.c(x.tanh()), s.d(x)], 1), **layers)
    data = aligned(3000, 40)
    engine = hg.ClippedGradient(model, uneven_loss, clip=clip)
    assert_neighbours_differ_by_one_contribution(engine, data, units)
    few_at_a_time = [engine(part, None if units is None else units[:60]).flat.double() for part in data.split(60)]
    assert_near(engine(data, units).flat, sum(few_at_a_time), 1e-6)


def test_a_user_moves_a_large_sum_by_their_own_contribution():
    engine = hg.ClippedGradient(*dot_product(8), clip=1)
    assert_neighbours_differ_by_one_contribution(engine, aligned(12_000, 8), torch.arange(12_000) // 3)


@pytest.mark.parametrize(
    ("model", "make"),
    [
        (lambda: nn.Embedding(3, 4), lambda: torch.randint(3, (6000, 5))),
        (lambda: nn.Embedding(50_000, 4), lambda: torch.randint(3, (6000, 5))),
        (lambda: nn.Conv1d(2, 3, 2), lambda: torch.rand(6000, 2, 4)),
    ],
)
def test_lookups_and_convolutions_are_summed_as_precisely(model, make):
    engine = hg.ClippedGradient(model(), lambda model, x: model(x).flatten(1).sum(1), clip=1)
    assert_neighbours_differ_by_one_contribution(engine, make())


def test_a_step_on_a_large_batch_moves_by_one_contribution():
    def summed(x):
        model, loss = dot_product(4, torch.float32)
        # Gradients reach the optimizer in float32, so the two halves cancel, and only their partial sums are large.
        settings = {"noise_multiplier": 1e-9, "steps": 1, "batch_size": 40_000, "dataset_size": 40_000}
        hg.PrivateTraining(model, torch.optim.SGD(model.parameters(), lr=0), x, loss, **settings).fit(progress=False)
        return model.weight.grad.double() * 40_000

    x = cancelling_halves(40_000, 4)
    assert (summed(x) - summed(x[1:]) - x[0] / x[0].norm()).norm() <= 1e-4


def test_an_ordinary_sum_stays_in_float32():
    assert hg.ClippedGradient(*dot_product(5000), clip=1)(torch.randn(1024, 5000)).flat.dtype == torch.float32


@pytest.mark.parametrize("sizes", [(1,), (3,), (1, 2, 5), (1, 1, 1, 9)])
def test_thousands_of_units_in_one_microbatch_give_the_sum_of_small_microbatches(sizes):
    model = nn.Sequential(nn.Embedding(30, 6), nn.Flatten(), nn.Linear(12, 40), nn.LayerNorm(40), nn.Linear(40, 1))
    units = torch.arange(4400).repeat_interleave(torch.tensor(sizes).repeat(4400)[:4400])
    tokens = torch.randint(30, (len(units), 2))

    def total(microbatch_size):
        engine = hg.ClippedGradient(model, lambda model, x: model(x)[:, 0], clip=1, microbatch_size=microbatch_size)
        return flat(engine(tokens, units).gradients)

    assert (total(len(units)) - total(500)).norm() <= 1e-5 * total(500).norm()
