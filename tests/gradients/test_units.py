"""A user's examples are combined before the one clip, however they are spread over passes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from measuring import peak_bytes
from reference import (
    Model,
    assert_near,
    by_unit,
    clipped_sum,
    dot_product,
    examples_of,
    flat,
    gradients_by_loop,
    uneven_loss,
)
from torch import nn

import hushgrad as hg
from hushgrad.data import Population
from hushgrad.gradients import collectors, per_user
from hushgrad.gradients.factors import Dense, Product
from hushgrad.randomness import Keystream

SIZES = [1, 1, 2, 3, 3, 5, 9, 17, 40, 90]


def shuffled_ids(sizes=SIZES):
    ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return ids[torch.randperm(len(ids))]


def tied():
    model = nn.Sequential(nn.Embedding(300, 40), nn.Tanh(), nn.Linear(40, 300, bias=False))
    model[2].weight = model[0].weight
    return model


MODELS = {
    "mlp": lambda count: (nn.Sequential(nn.Linear(60, 50), nn.Tanh(), nn.Linear(50, 3)), torch.randn(count, 60)),
    "tokens": lambda count: (nn.Linear(64, 80), torch.randn(count, 3, 64)),
    "convolution": lambda count: (nn.Conv2d(16, 64, 3), torch.randn(count, 16, 4, 4)),
    "embedding": lambda count: (nn.Embedding(20, 6), torch.randint(20, (count, 5))),
    "tied": lambda count: (tied(), torch.randint(300, (count, 2))),
}


def whole_sum(engine, data, units, views=1):
    population = Population(data, units, views)
    return engine.of_batch(population.batch(torch.arange(len(population)), Keystream()))


@pytest.mark.parametrize("microbatch_size", [None, 1000, 7])
@pytest.mark.parametrize("combine", ["mean", "sum"])
@pytest.mark.parametrize("name", MODELS)
def test_users_of_many_sizes_equal_the_loop(name, combine, microbatch_size):
    ids = shuffled_ids()
    model, x = MODELS[name](len(ids))
    expected = by_unit(gradients_by_loop(model, uneven_loss, examples_of(x)), ids, combine)
    clip = expected.norm(dim=1).median().item()
    engine = hg.ClippedGradient(model, uneven_loss, clip=clip, microbatch_size=microbatch_size)
    for _ in range(2):
        result = engine(x, units=hg.Units(ids, combine=combine))
        assert_near(flat(result.gradients), clipped_sum(expected, clip))
        torch.testing.assert_close(result.norms.double(), expected.norm(dim=1), rtol=1e-4, atol=0)
    losses = torch.cat([uneven_loss(model, example) for example in examples_of(x)]).detach()
    torch.testing.assert_close(result.losses, by_unit(losses, ids), rtol=1e-4, atol=1e-4)
    assert engine.fallback is None


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("victim", [2, 6, 9])
@pytest.mark.parametrize("name", MODELS)
def test_one_users_extreme_example_leaves_the_others_alone(name, victim, poison):
    ids = shuffled_ids()
    model, x = MODELS[name](len(ids))
    weights = torch.ones(len(ids))
    weights[(ids == victim).nonzero()[0]] = poison

    def loss(model, batch):
        return uneven_loss(model, batch[0]) * batch[1]

    engine = hg.ClippedGradient(model, loss, clip=0.5, microbatch_size=1000)
    others = ids != victim
    moved = (engine((x, weights), ids).flat - engine((x[others], weights[others]), ids[others]).flat).norm()
    assert moved == pytest.approx(0.5 if poison == 1e30 else 0, abs=5e-5)


@pytest.mark.parametrize("microbatch_size", [None, 64])
@pytest.mark.parametrize("combine", ["mean", "sum"])
def test_a_user_with_a_thousand_examples_moves_the_sum_by_the_bound(combine, microbatch_size):
    model, x = MODELS["mlp"](1050)
    x[50:] = x[50] * 5
    ids = torch.arange(1050).clamp(max=50)
    engine = hg.ClippedGradient(model, uneven_loss, clip=0.1, microbatch_size=microbatch_size)
    with_user, without = (engine(x[:n], hg.Units(ids[:n], combine=combine)).flat for n in (1050, 50))
    assert (with_user - without).norm() == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("size", [1e3, 1e6, 1e9])
@pytest.mark.parametrize("name", MODELS)
def test_examples_of_one_user_that_nearly_cancel_hide_nothing_and_erase_nobody(name, size):
    model, x = MODELS[name](7)
    x[1], ids = x[0], torch.tensor([0, 0, 1, 1, 1, 2, 3])
    weights = torch.tensor([size, -size * (1 - 1e-4), 1, 1, 1, 1, 1])
    engine = hg.ClippedGradient(model, lambda m, b: uneven_loss(m, b[0]) * b[1], clip=0.01, microbatch_size=7)
    moved = engine((x, weights), ids).flat - engine((x[2:], weights[2:]), ids[2:]).flat
    assert moved.norm() == pytest.approx(0.01, rel=1e-4)


def test_small_users_stay_factored():
    layout = per_user.Layout(np.array([1, 2, 2, 5]), torch.device("cpu"))
    assert not isinstance(per_user.sum_by_unit(Product(torch.randn(10, 128), torch.randn(10, 784)), layout), Dense)


@pytest.mark.parametrize("open_bytes", [1, 1 << 30])
def test_a_user_whose_records_differ_in_length_is_clipped_once(open_bytes, monkeypatch):
    monkeypatch.setattr(collectors, "_OPEN_BYTES", open_bytes)
    monkeypatch.setattr("hushgrad.data.records._READ_BYTES", 2000)
    ids, model = shuffled_ids(SIZES[:8]), nn.Linear(5, 3)
    records = [{"x": torch.randn(1 + index % 3, 5), "who": f"p{name}"} for index, name in enumerate(ids.tolist())]

    def loss(model, batch):
        return uneven_loss(model, batch["x"])

    expected = by_unit(gradients_by_loop(model, loss, [{"x": record["x"][None]} for record in records]), ids)
    result = whole_sum(hg.ClippedGradient(model, loss, clip=0.3), records, "who")
    assert_near(flat(result.gradients), clipped_sum(expected, 0.3))
    torch.testing.assert_close(result.norms.double(), expected.norm(dim=1), rtol=1e-4, atol=0)


def test_users_spread_over_shapes_do_not_each_hold_a_gradient_at_once(monkeypatch):
    model = nn.Linear(500, 500)
    monkeypatch.setattr(collectors, "_OPEN_BYTES", 4 << 20)
    records = [torch.randn(1 + index % 2, 500) for index in range(120)]
    engine = hg.ClippedGradient(model, uneven_loss, clip=1)
    assert peak_bytes(lambda: whole_sum(engine, records, torch.arange(120) // 2)) < 12 << 20


def branching(self, x):
    return self.a(x) if x.sum() > 0 else self.b(x)


def unbatchable(self, x):
    return self.a(x) * float(x.numpy().sum())


def replayed(self, x):
    return self.a(x) if x.sum() + 0 * torch.rand(()) > 0 else self.b(x)


@pytest.mark.filterwarnings("ignore::hushgrad.SlowPathWarning")
@pytest.mark.parametrize("forward", [branching, replayed, unbatchable])
def test_a_user_whose_examples_take_different_paths_is_clipped_once(forward):
    ids = shuffled_ids(SIZES[:8])
    model, x = Model(forward, a=nn.Linear(5, 3), b=nn.Linear(5, 3)), torch.randn(len(ids), 5)
    expected = by_unit(gradients_by_loop(model, uneven_loss, examples_of(x)), ids)
    engine = hg.ClippedGradient(model, uneven_loss, clip=0.3, microbatch_size=16)
    assert_near(flat(engine(x, ids).gradients), clipped_sum(expected, 0.3))
    assert (engine.fallback is not None) == (forward is unbatchable)


def test_a_cap_takes_a_fresh_uniform_subset_of_each_user():
    model, loss = dot_product(9)
    units = hg.Units([0] * 6 + [1] * 2 + [2], combine="sum", cap=2)
    engine = hg.ClippedGradient(model, loss, clip=100)
    used = torch.stack([engine(torch.eye(9), units).flat for _ in range(300)])
    assert used[:, :6].sum(1).eq(2).all()
    assert used[:, 6:].eq(1).all()
    assert (used[:, :6].mean(0) - 1 / 3).abs().max() < 0.15


def test_a_user_far_over_the_cap_costs_only_the_rows_used():
    class Counting(Keystream):
        values = 0

        def read(self, count, *args):
            self.values += count
            return super().read(count, *args)

    ids = np.r_[np.zeros(50_000, int), 1, 1, 1, 2]
    population, stream = Population(torch.zeros(len(ids)), ids), Counting(0)
    rows = np.stack([population.drawn_rows(2, stream) for _ in range(200)])
    assert (ids[rows] == [2, 1, 1, 0, 0]).all()
    assert (rows[:, 3] != rows[:, 4]).all()
    assert rows[:, 3:].mean() == pytest.approx(25_000, rel=0.1)
    assert stream.values < 200 * 20


def test_views_are_drawn_apart_and_averaged_before_clipping():
    model, _ = dot_product(200)

    def loss(model, x):
        return model(F.dropout(x, 0.5)).sum(1)

    engine, x = hg.ClippedGradient(model, loss, clip=1), torch.ones(3, 200)
    alone, averaged = whole_sum(engine, x, None), whole_sum(engine, x, None, views=64)
    assert alone.norms.tolist() == pytest.approx([400**0.5] * 3, rel=0.15)
    assert averaged.norms.tolist() == pytest.approx([200**0.5] * 3, rel=0.04)
    assert averaged.flat.norm() == pytest.approx(3, rel=0.02)
    summed = whole_sum(engine, x, hg.Units([0, 0, 1], combine="sum"), views=64)
    assert summed.norms.tolist() == pytest.approx([2 * 200**0.5, 200**0.5], rel=0.04)


@pytest.mark.parametrize(
    "ids",
    [
        ["b", "a ", "b", " a"],
        np.array([7.0, 2.0, 7.0, 2.0]),
        torch.tensor([[7], [-2], [7], [-2]]),
        [2**70 + 1, 2**70, 2**70 + 1, 2**70],
        [2**63 + 1, -1, 2**63 + 1, -1],
        np.array(["b", "a", "b", "a"], dtype=object),
        list(torch.tensor([1, 0, 1, 0])),
    ],
)
def test_ids_as_people_hold_them_give_the_same_units(ids):
    assert Population(torch.zeros(4, 1), ids).owners.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 2, 3], "each of the 4 examples"),
        ([1, None, 2, 3], "example 1"),
        ([1.0, 2.0, float("nan"), 3.0], "example 2"),
        (["a", "b", "c", float("nan")], "example 3"),
        (["a", " ", "c", "d"], "example 1"),
        (["1", 1, "2", "2"], "example 1"),
        ([0.5, 1, 2, 3], "whole number"),
        ("patiemt", "Did you mean 'patient'"),
    ],
)
def test_ids_that_could_split_a_person_are_refused(ids, message):
    with pytest.raises(hg.DataError, match=message):
        Population({"x": torch.zeros(4, 1), "patient": torch.arange(4)}, ids)


def test_a_field_of_a_hugging_face_dataset_names_the_unit():
    import datasets

    data = datasets.Dataset.from_dict({"x": [[1.0], [2.0], [3.0]], "author": ["b", "a", "b"]}).with_format("torch")
    for held, owners in (
        (data, [1, 0, 1]),
        (data.select([1, 2]), [0, 1]),
        (torch.utils.data.Subset(data, [2, 0]), [0, 0]),
    ):
        population = Population(held, "author")
        assert (population.owners.tolist(), population.unit) == (owners, "author")
