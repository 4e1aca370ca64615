"""Contract rules 1 and 4: one example moves the sum by at most the bound, however the batch is run."""

import math

import pytest
import torch
import torch.nn.functional as F
from reference import (
    Model,
    assert_matches_loop,
    assert_near,
    clipped_sum,
    dot_product,
    engine_sum,
    examples_of,
    gradients_by_loop,
    rows,
    uneven_loss,
)
from torch import nn, randn
from workloads import WORKLOADS, per_example_loss

import hushgrad as hg

SLACK = 1 + 1e-4


def summed(examples, clip=1.0, dtype=torch.float32, **settings):
    batch = torch.tensor(examples, dtype=dtype)
    result = hg.ClippedGradient(*dot_product(batch.shape[1], dtype), clip=clip, **settings)(batch)
    return result.gradients["weight"][0].tolist(), result.norms.tolist()


def assert_bounded_on_neighbours(model, loss, batch, clip=1.0):
    """Leave each example out in turn."""
    whole = engine_sum(model, loss, batch, clip)
    assert whole.isfinite().all()
    count = len(examples_of(batch))
    for left_out in range(count):
        others = rows(batch, [i for i in range(count) if i != left_out])
        assert (whole - engine_sum(model, loss, others, clip)).norm() <= clip * SLACK


def test_a_rare_large_contribution_is_scaled_to_the_bound():
    total, norms = summed([[0.1, 0.0]] * 9 + [[-300.0, 400.0]])
    assert total == pytest.approx([0.9 - 0.6, 0.8])
    assert norms == pytest.approx([0.1] * 9 + [500])


def test_zero_vectors_add_nothing():
    assert summed([[0.0, 0.0], [0.0, 0.5], [0.0, 0.0]]) == ([0, 0.5], [0, 0.5, 0])


def test_a_norm_exactly_at_the_bound_is_not_scaled():
    assert summed([[3.0, 4.0], [0.0, -5.0]], clip=5) == ([3, -1], [5, 5])


@pytest.mark.parametrize("microbatch_size", [None, 1, 2, 3])
def test_opposing_contributions_are_clipped_before_they_meet(microbatch_size):
    total, _ = summed([[100.0, 0.0], [-2.0, 0.0], [-3.0, 0.0], [0.0, 0.5]], microbatch_size=microbatch_size)
    assert total == pytest.approx([-1, 0.5])


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_non_finite_example_counts_as_zero(poison):
    total, norms = summed([[poison, 0.0], [1.0, 1.0]], microbatch_size=2)
    assert total == pytest.approx([0.5**0.5] * 2)
    assert math.isnan(norms[0])


def test_a_batch_of_only_non_finite_examples_sums_to_zero():
    assert summed([[math.nan, 1.0]] * 3)[0] == [0, 0]


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.float32, 7e37), (torch.float64, 1e300)])
def test_a_gradient_whose_square_overflows_is_still_clipped(dtype, size):
    total, _ = summed([[3 * size, 4 * size], [0.25, 0.0]], dtype=dtype)
    assert total == pytest.approx([0.85, 0.8])


@pytest.mark.parametrize("tokens", [1, 2])
def test_a_factor_whose_square_underflows_is_still_counted(tokens):
    model = nn.Linear(50, 50, bias=False)
    inputs = torch.full((2, tokens, 50), 1e-23)
    total = engine_sum(model, lambda model, x: model(x).sum() * 1e18, inputs, clip=1e-6)
    assert total.norm() == pytest.approx(2e-6, rel=1e-4)


def test_tokens_folded_into_the_batch_are_clipped_together():
    model = nn.Sequential(nn.Flatten(0, 1), nn.Linear(2, 1))
    assert engine_sum(model, lambda m, x: m(x).sum(), torch.ones(1, 16, 2)).norm() == pytest.approx(1)


def cancelling(size, remainder, count=3):
    """Examples of two tokens whose gradients, each about `size`, leave about `remainder`."""
    base = randn(count, 1, 64) * size
    return torch.cat([base, -base + randn(count, 1, 64) * remainder], 1)


def same_for_each_token(model, x):
    return (model(x) * torch.linspace(-1, 1, 64)).sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1e2, 1e4, 1e7, 1e12])
def test_terms_that_nearly_cancel_do_not_hide_a_large_gradient(size, dtype):
    batch = torch.cat([cancelling(size, size * 1e-5), randn(2, 2, 64)]).to(dtype)
    assert_bounded_on_neighbours(nn.Linear(64, 64, bias=False, dtype=dtype), same_for_each_token, batch, clip=0.01)


def test_huge_terms_that_cancel_exactly_do_not_erase_other_examples():
    model, ordinary = nn.Linear(64, 64, bias=False), randn(3, 2, 64)
    huge = torch.full((1, 2, 64), 2.0**40) * torch.tensor([[1.0], [-1.0]])
    together = engine_sum(model, same_for_each_token, torch.cat([ordinary, huge]), microbatch_size=4)
    assert_near(together, engine_sum(model, same_for_each_token, ordinary))


@pytest.mark.parametrize("size", [1e3, 1e6])
def test_tied_uses_that_nearly_cancel_do_not_hide_a_large_gradient(size):
    def forward(self, x):
        looked_up = (F.embedding(torch.tensor([3]), self.table) * x[:, 0]).sum()
        return looked_up + F.linear(x[:, 1], self.table)[:, 3]

    model, batch = Model(forward, table=randn(64, 64)), cancelling(size, size * 1e-5)
    assert_bounded_on_neighbours(model, lambda m, x: m(x), batch, clip=0.01)
    assert_matches_loop(model, lambda m, x: m(x), batch, as_units=False)


def test_repeated_rows_that_nearly_cancel_do_not_hide_a_large_gradient():
    model = Model(lambda s, x: (s.a(torch.tensor([[2, 2]])) * x).sum(), a=nn.Embedding(5, 64))
    assert_bounded_on_neighbours(model, lambda m, x: m(x), cancelling(1e6, 10), clip=0.01)


def test_patches_that_nearly_cancel_do_not_hide_a_large_gradient():
    def loss(model, x):
        return same_for_each_token(lambda x: model(x.mT).mT, x)

    assert_bounded_on_neighbours(nn.Conv1d(64, 64, 1, bias=False), loss, cancelling(1e6, 10), clip=0.01)


def test_the_norm_of_a_very_large_parameter_does_not_drift():
    size = 40_000_000
    model = Model(lambda s, x: (s.w * x).sum(), w=torch.zeros(size))
    norm = hg.ClippedGradient(model, lambda m, x: m(x), clip=1)(torch.tensor([0.3])).norms.item()
    assert norm == pytest.approx(0.3 * size**0.5, rel=1e-5)


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast", "autocast outside"])
@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_half_precision_keeps_the_bound(precision, tokens):
    dtype = torch.float32 if precision.startswith("autocast") else getattr(torch, precision)
    model = nn.Sequential(nn.Linear(48, 64), nn.LayerNorm(64), nn.Linear(64, 48)).to(dtype)

    def loss(model, x):
        with torch.autocast("cpu", enabled=precision.startswith("autocast")):
            return uneven_loss(model, x)

    for example in randn(8, 1, tokens, 48).to(dtype):
        with torch.autocast("cpu", enabled=precision == "autocast outside"):
            assert engine_sum(model, loss, example, clip=0.01).norm() == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet"])
def test_hostile_images_keep_the_bound_and_leave_the_others_alone(name):
    model, batch = WORKLOADS[name]()
    x, y = rows(batch, slice(7))
    x[0, 0, 3, 3], x[1, 0, 0, 0], x[2], x[3] = math.nan, math.inf, 0, x[3] * 1e15
    assert_bounded_on_neighbours(model, per_example_loss, (x, y))
    expected = clipped_sum(gradients_by_loop(model, per_example_loss, examples_of((x[2:], y[2:]))), 1.0)
    assert_near(engine_sum(model, per_example_loss, (x, y), microbatch_size=7), expected, 1e-3)


@pytest.mark.parametrize(("kernel", "multiplier"), [((3,), 1), ((7,), 2), ((3, 3), 1), ((3, 3), 3), ((5, 5), 1)])
def test_depthwise_channels_that_lie_side_by_side_do_not_spread_nan(kernel, multiplier):
    kind = nn.Conv1d if len(kernel) == 1 else nn.Conv2d
    model = nn.Sequential(kind(5, 5 * multiplier, kernel, padding=1, groups=5), nn.GroupNorm(5, 5 * multiplier))
    x = randn(7, 5, *[9] * len(kernel))
    x[1], x[4] = math.nan, math.inf
    expected = clipped_sum(gradients_by_loop(model, uneven_loss, examples_of(x[[0, 2, 3, 5, 6]])), 1.0)
    assert_near(engine_sum(model, uneven_loss, x, microbatch_size=7), expected)


@pytest.mark.parametrize("threads", [1, 2, 4])
@pytest.mark.parametrize(
    ("shape", "kernel", "outputs", "groups"),
    [((4, 32, 32), 3, 4, 4), ((4, 32, 32), 3, 8, 4), ((4, 16, 16), 7, 4, 4), ((8, 200), 3, 8, 8), ((8, 31), 1, 4, 1)],
)
def test_an_image_whose_terms_nearly_cancel_gets_one_gradient_in_any_batch(shape, kernel, outputs, groups, threads):
    kind = nn.Conv1d if len(shape) == 2 else nn.Conv2d
    model = kind(shape[0], outputs, kernel, padding=kernel // 2, padding_mode="circular", groups=groups, bias=False)
    image = randn(1, *shape) * 1e7
    image -= image.mean(tuple(range(2, image.ndim)), keepdim=True)
    engine = hg.ClippedGradient(model, lambda model, x: model(x).flatten(1).sum(1), clip=1)
    engine(torch.zeros(4, *shape))
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        alone, *others = (engine(torch.cat([torch.zeros(count, *shape), image])).flat for count in (0, 1, 3, 16))
    finally:
        torch.set_num_threads(usual)
    assert alone.norm() == pytest.approx(1)
    assert max((other - alone).norm() for other in others) <= 1e-4


def cancelled_by_the_first_layer(count, width=16):
    """Return a model, and huge inputs whose gradients are made of the first layer's rounding errors."""
    model = nn.Sequential(nn.Linear(512, width, bias=False).requires_grad_(False), nn.Linear(width, 2, bias=False))
    weight, huge = model[0].weight.double(), randn(count, 512).double() * 1e7
    return model, (huge - huge @ torch.linalg.pinv(weight) @ weight + randn(count, 512)).float()


@pytest.mark.parametrize("width", [1, 16, 256])
@pytest.mark.parametrize("value", [1.0, 1e7, torch.nan])
def test_zeroing_a_record_keeps_the_bound_among_huge_inputs_that_the_first_layer_cancels(width, value):
    model, x = cancelled_by_the_first_layer(150, width)

    def with_row(row, values):
        return engine_sum(model, lambda m, x: m(x).sum(1), x.index_copy(0, torch.tensor([row]), values))

    for row in (0, 70, 149):
        assert (with_row(row, randn(1, 512) * value) - with_row(row, torch.zeros(1, 512))).norm() <= 1 + 1e-4


def test_one_at_a_time_a_huge_input_that_the_first_layer_cancels_gets_one_gradient_in_any_batch():
    model, x = cancelled_by_the_first_layer(1)
    batches = (torch.cat([torch.zeros(count, 512), x]) for count in (0, 1, 5, 20))
    alone, *others = (engine_sum(model, lambda m, x: m(x).sum(1), batch, microbatch_size=1) for batch in batches)
    assert alone.norm() == pytest.approx(1)
    assert all(torch.equal(other, alone) for other in others)


def test_a_model_that_mixes_its_batch_cannot_mix_examples():
    model = Model(lambda s, x: s.a(x * x.sum(0) + x.flip(0)), a=nn.Linear(4, 3))
    assert_bounded_on_neighbours(model, uneven_loss, randn(6, 4) * 5)


@pytest.mark.parametrize("name", ["cnn", "embedding"])
def test_microbatch_size_and_thread_count_do_not_change_the_sum(name):
    model, batch = WORKLOADS[name]()
    batch, threads = rows(batch, slice(23)), torch.get_num_threads()
    expected = engine_sum(model, per_example_loss, batch)
    for size in (1, 5, 23, 1000):
        assert_near(engine_sum(model, per_example_loss, batch, microbatch_size=size), expected, 1e-5)
    torch.set_num_threads(threads + 1)
    try:
        assert_near(engine_sum(model, per_example_loss, batch), expected, 1e-5)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("factor", [1e-9, 3.0, 1e9])
def test_scaling_loss_and_bound_scales_the_sum(factor):
    model, batch = WORKLOADS["cnn"]()
    batch = rows(batch, slice(6))
    scaled = engine_sum(model, lambda m, b: per_example_loss(m, b) * factor, batch, clip=2 * factor)
    assert_near(scaled, factor * engine_sum(model, per_example_loss, batch, clip=2), 1e-5)


def test_an_empty_batch_sums_to_zero():
    result = hg.ClippedGradient(*dot_product(2), clip=1)(torch.zeros(0, 2))
    assert result.gradients["weight"].tolist() == [[0, 0]]
    assert result.norms.shape == (0,)
