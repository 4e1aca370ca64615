"""Branches, randomness and whatever vmap cannot run are still exact."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import Model, assert_matches_loop, dot_product, engine_sum, uneven_loss
from torch import nn, randn

import hushgrad as hg


def two_layers(forward):
    return Model(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4))


def routed(self, x):
    return [self.a, self.b, torch.sin][int(x[0, :3].argmax())](x)


def repeated(self, x):
    while x.abs().sum() < 30:
        x = x * 2 + self.a(x).tanh() / 10
    return x / 10


BRANCHES = {
    "bool": lambda s, x: s.a(x) if x.sum() > 0 else s.b(x),
    "item": lambda s, x: s.a(x) / x.abs().max().item(),
    "tolist": lambda s, x: s.a(x) * sum((x > 0).tolist()[0]),
    "routing": routed,
    "loop": repeated,
    "on a parameter": lambda s, x: s.a(x) if s.a.bias.sum() > 0 else s.b(x),
    "on requires_grad": lambda s, x: s.b(h) if (h := s.a(x)).requires_grad and not x.requires_grad else h,
}


@pytest.mark.parametrize("case", BRANCHES)
def test_a_data_dependent_branch_stays_on_the_batched_path(case):
    assert_matches_loop(two_layers(BRANCHES[case]), uneven_loss, randn(12, 4))


def hooked(self, x):
    hidden = self.a(x)
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: -3 * gradient)
    return self.b(hidden)


def forgiving(self, x):
    try:
        return self.a(x)[:, (x[:, 0] > 0).long() * 9]
    except Exception:
        return self.b(x)


def forgiving_everything(self, x):
    try:
        return self.a(x) * x.numpy().sum()
    except BaseException:
        return self.b(x)


def with_module_hook():
    model = two_layers(lambda s, x: s.b(s.a(x)))
    model.b.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 5,))
    return model


def with_parameter_hook():
    model = two_layers(lambda s, x: s.b(s.a(x)))
    model.a.weight.register_hook(lambda gradient: gradient.tril())
    return model


def with_early_view():
    model = two_layers(lambda s, x: s.b(x @ s.transposed))
    model.transposed = model.a.weight.T
    return model


UNBATCHABLE = {
    "numpy": lambda: two_layers(lambda s, x: s.a(torch.from_numpy(np.sort(x.numpy())))),
    "tensor hook": lambda: two_layers(hooked),
    "module hook": with_module_hook,
    "parameter hook": with_parameter_hook,
    "view made beforehand": with_early_view,
    "TorchScript": lambda: nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Linear(4, 4))),
    "an error that the model handles": lambda: two_layers(forgiving),
    "a model that handles everything": lambda: two_layers(forgiving_everything),
    "strided view": lambda: two_layers(lambda s, x: s.a(x).as_strided((2,), (2,))),
    "gradient scaled by frequency": lambda: Model(
        lambda s, x: s.a((x > 0).long()), a=nn.Embedding(2, 3, scale_grad_by_freq=True)
    ),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("case", UNBATCHABLE)
def test_what_cannot_be_batched_is_exact_one_example_at_a_time(case):
    if case == "TorchScript" and not hasattr(torch.jit, "script"):
        pytest.skip("This PyTorch has no TorchScript.")
    assert_matches_loop(UNBATCHABLE[case](), uneven_loss, randn(8, 4), fast=False)


def test_the_slow_path_is_reported_once_with_the_line_to_blame():
    engine = hg.ClippedGradient(two_layers(lambda s, x: s.a(x) * x.numpy().sum()), uneven_loss, clip=1)
    with pytest.warns(hg.SlowPathWarning, match=r"line \d+ of .*test_fallbacks.py: .*x.numpy") as caught:
        engine(randn(5, 4)), engine(randn(5, 4))
    assert len(caught) == 1


def test_an_input_overwritten_after_use_fails_as_it_does_in_plain_pytorch():
    def forward(self, x):
        output = self.a(x)
        x.zero_()
        return output

    with pytest.warns(hg.SlowPathWarning), pytest.raises(RuntimeError, match="inplace"):
        engine_sum(two_layers(forward), uneven_loss, randn(4, 4))


def test_an_index_past_a_computed_table_cannot_reach_another_example():
    model = Model(lambda s, x: F.embedding(x, s.w * 2), w=randn(3, 2))
    with pytest.warns(hg.SlowPathWarning), pytest.raises(IndexError):
        engine_sum(model, uneven_loss, torch.tensor([[0], [4], [1]]), microbatch_size=3)


def taken_share(draw, count=2000, **settings):
    """The share of examples that took a branch, which multiplies a gradient of 1 by 2."""
    model, loss = dot_product(1)
    engine = hg.ClippedGradient(model, lambda m, x: loss(m, x) * (2 if draw() else 1), clip=9, **settings)
    return engine(torch.ones(count, 1)).norms.mean().item() - 1, engine


@pytest.mark.parametrize("microbatch_size", [2, 2000])
def test_a_random_branch_is_taken_at_its_own_rate(microbatch_size):
    share, engine = taken_share(lambda: torch.rand(()) < 0.3, microbatch_size=microbatch_size)
    assert share == pytest.approx(0.3, abs=0.04)
    assert engine.fallback is None


@pytest.mark.parametrize("use", ["combined", "written into", "followed by"])
def test_a_mask_does_not_hide_a_draw(use):
    def loss(model, batch):
        x, mask = batch
        drawn = torch.rand(()) < 0.3
        if use == "followed by":
            taken = bool(drawn)
            bool(mask.all())
        else:
            ones = mask | True
            taken = bool((ones & drawn if use == "combined" else ones.logical_and_(drawn)).all())
        return model(x)[:, 0] * (2 if taken else 1)

    engine = hg.ClippedGradient(dot_product(1)[0], loss, clip=9, microbatch_size=2)
    norms = engine((torch.ones(2000, 1), torch.arange(2000) % 2 == 0)).norms
    assert norms.mean().item() == pytest.approx(1.3, abs=0.035)
    assert engine.fallback is None


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, i: F.embedding(i, table),
        lambda table, i: table[i],
        lambda table, i: table.gather(0, i[:, None].expand(3, 2))[:1],
    ],
)
def test_an_example_that_left_a_branch_gives_no_kernel_an_index_out_of_range(look_up):
    def forward(self, indices):
        # As the branch may depend on a draw, the examples that go the other way are masked and not split off.
        low = indices + torch.rand(()) / 2 < 4
        return look_up(self.table, indices) if low else look_up(self.table, indices - 4) * 2

    assert_matches_loop(Model(forward, table=randn(4, 2)), uneven_loss, torch.tensor([5, 0, 7, 3, 1, 6, 2]))


def test_nested_random_branches_are_taken_at_their_own_rate():
    share, _ = taken_share(lambda: torch.rand(()) < 0.5 and torch.rand(()) < 0.6)
    assert share == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize("source", [random, np.random])
def test_randomness_that_vmap_cannot_see_is_not_shared_between_examples(source):
    random.seed(0), np.random.seed(0)
    with pytest.warns(hg.SlowPathWarning):
        share, _ = taken_share(lambda: source.random() < 0.3, count=500, microbatch_size=500)
    assert share == pytest.approx(0.3, abs=0.08)


class TorchRandom:
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def random(self):
        return torch.rand((), generator=self.generator)


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random, TorchRandom])
def test_a_generator_that_the_model_owns_is_not_shared_between_examples(kind):
    model = Model(lambda s, x: s.w * s.source.random(), w=torch.ones(1), source=kind(0))
    with pytest.warns(hg.SlowPathWarning):
        norms = hg.ClippedGradient(model, lambda m, x: m(x), clip=1)(torch.ones(9, 1)).norms
    assert len(norms.unique()) == 9


def test_the_draws_of_one_branch_are_not_used_again():
    def loss(model, x):
        return model(x)[:, 0] * (torch.rand(()) + torch.rand(()) * 0 if torch.rand(()) < 2 and x > 1 else 0)

    model = dot_product(1)[0]
    norms = hg.ClippedGradient(model, loss, clip=9, microbatch_size=2)(torch.tensor([[2.0], [1.0]])).norms
    assert norms[0] > 0
    assert norms[0] / 2 not in torch.rand(8)


def test_dropout_differs_between_examples_and_is_the_mask_that_the_gradient_uses():
    model = Model(lambda s, x: F.dropout(s.w, 0.25) * x + F.dropout(s.v * x, 0.25), w=torch.ones(8), v=torch.ones(8))
    result = hg.ClippedGradient(model, lambda m, x: m(x).sum(), clip=99)(torch.ones(1000, 8))
    for gradient in result.gradients.values():
        assert gradient.tolist() == pytest.approx([1000] * 8, rel=0.08)
    # The loss counts the kept elements, each worth 4/3, and so does the squared norm.
    torch.testing.assert_close(result.norms.square(), result.losses * 4 / 3)


def test_text_fields_cost_nothing_unless_the_loss_reads_them():
    model, batch = nn.Linear(4, 2), {"x": randn(3, 4), "note": ["a", "bbb", "cc"]}
    assert_matches_loop(model, lambda m, b: uneven_loss(m, b["x"]), batch)
    assert_matches_loop(model, lambda m, b: uneven_loss(m, b["x"]) * len(b["note"][0]), batch, fast=False)


def test_an_error_without_a_message_comes_back_to_the_user():
    def loss(model, x):
        if x.sum() > 5:
            raise ValueError
        return model(x).sum(1)

    with pytest.warns(hg.SlowPathWarning, match="ValueError"), pytest.raises(ValueError, match=r"^\nHushgrad runs"):
        hg.ClippedGradient(nn.Linear(1, 1), loss, clip=1)(torch.tensor([[0.0], [9.0]]))
