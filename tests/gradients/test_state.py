"""Contract rule 2: nothing but the clipped sum carries data into the model."""

import collections
import contextlib
import functools
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import (
    Model,
    assert_matches_loop,
    assert_near,
    assert_unchanged,
    clipped_sum,
    engine_sum,
    examples_of,
    flat,
    gradients_by_loop,
    snapshot,
    uneven_loss,
)
from torch import nn, randn

import hushgrad as hg
from hushgrad.gradients.state import writes_undone

pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.SlowPathWarning")


def one_at_a_time(model, x):
    """The same loss, with an operation that vmap cannot run."""
    x.nonzero()
    return uneven_loss(model, x)


BOTH_PATHS = pytest.mark.parametrize("loss", [uneven_loss, one_at_a_time])


@pytest.mark.parametrize(
    ("layer", "remedy"),
    [
        (nn.BatchNorm1d(3), "replace_batch_norm"),
        (nn.BatchNorm1d(3).requires_grad_(False), "eval mode"),
        (nn.SyncBatchNorm(3), "GroupNorm"),
        (nn.BatchNorm1d(3, track_running_stats=False).eval(), "GroupNorm"),
        (nn.InstanceNorm1d(3, track_running_stats=True), "track_running_stats=False"),
        (nn.DataParallel(nn.Linear(3, 3)), "Pass its .module"),
        (nn.Embedding(3, 3, max_norm=1), "max_norm=None"),
        (nn.EmbeddingBag(3, 3, max_norm=1), "max_norm=None"),
    ],
)
def test_a_layer_that_learns_outside_the_sum_is_refused_with_its_remedy(layer, remedy):
    with pytest.raises(hg.ModelError, match=f"'1'.*{remedy}"):
        hg.ClippedGradient(nn.Sequential(nn.Linear(3, 3), layer), uneven_loss, clip=1)


def test_batch_norm_switched_to_training_later_is_refused():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    engine = hg.ClippedGradient(model, uneven_loss, clip=1)
    engine(randn(4, 3, 3))
    model.train()
    with pytest.raises(hg.ModelError, match="BatchNorm1d"):
        engine(randn(4, 3, 3))


def stateful(write, when=lambda x: True):
    def forward(self, x):
        if when(x):
            write(self, x)
        return self.a(x) + self.mean + self.plain + self.frozen

    model = Model(forward, a=nn.Linear(3, 3), frozen=nn.Parameter(torch.zeros(3), requires_grad=False))
    model.register_buffer("mean", torch.zeros(3))
    model.plain = torch.zeros(3)
    return model


WRITES = {
    "in place": lambda s, x: s.mean.add_(x.sum((0, 1))),
    "a constant": lambda s, x: s.mean.fill_(7),
    "through data": lambda s, x: s.mean.data.add_(x.sum((0, 1))),
    "through numpy": lambda s, x: s.mean.numpy().fill(7),
    "new data": lambda s, x: setattr(s.mean, "data", x.sum((0, 1))),
    "reassigned": lambda s, x: setattr(s, "mean", s.mean + x.sum((0, 1))),
    "functional batch norm": lambda s, x: F.batch_norm(x, s.mean, torch.ones(3), training=True),
    "trained parameter": lambda s, x: s.a.bias.data.add_(x.sum((0, 1))),
    "trained parameter, constant": lambda s, x: s.a.bias.detach().fill_(7),
    "trained parameter, masked": lambda s, x: torch.no_grad()(s.a.bias.masked_fill_)(x[0, 0] > -9, 7),
    "frozen parameter": lambda s, x: s.frozen.add_(x.sum((0, 1))),
    "functional max_norm": lambda s, x: F.embedding(x[0, 0, :1].long() * 0, s.a.weight, max_norm=0.01),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_model_that_always_writes_to_its_state_is_refused_and_restored(write):
    model = stateful(WRITES[write])
    before = snapshot(model)
    with pytest.raises(hg.ModelError, match="changes its buffer or parameter"):
        engine_sum(model, uneven_loss, randn(4, 3, 3))
    assert_unchanged(model, before)


@BOTH_PATHS
@pytest.mark.filterwarnings("ignore:Use of masked_fill_", "ignore:There is a performance drop")
@pytest.mark.parametrize("write", [*WRITES, "plain tensor"])
def test_a_write_on_a_rare_branch_is_undone_and_reaches_no_other_example(write, loss):
    model = stateful(WRITES.get(write, lambda s, x: s.plain.add_(x.sum((0, 1)))), when=lambda x: x.max() > 50)
    before, batch = snapshot(model), randn(7, 3, 3)
    without = engine_sum(model, loss, batch[[0, 1, 2, 4, 5, 6]])
    batch[3, 0, 0] = 100
    assert (engine_sum(model, loss, batch) - without).norm() <= 1 + 1e-4
    assert_unchanged(model, before)
    assert not model.plain.any()


class Slotted:
    __slots__ = ("peak",)


HOLDERS = {
    "attribute": (lambda: None, lambda s: s.held or 0, lambda s, v: setattr(s, "held", v)),
    "new attribute": (lambda: None, lambda s: getattr(s, "new", 0), lambda s, v: setattr(s, "new", v)),
    "list": (list, lambda s: max(s.held, default=0), lambda s, v: s.held.append(v)),
    "deque": (lambda: collections.deque([0]), lambda s: max(s.held), lambda s, v: s.held.append(v)),
    "set": (lambda: {0}, lambda s: max(s.held), lambda s, v: s.held.add(v)),
    "nested dict": (
        lambda: ({"a": [0]},),
        lambda s: s.held[0]["a"][0],
        lambda s, v: s.held[0]["a"].insert(0, v),
    ),
    "object": (
        lambda: types.SimpleNamespace(peak=0),
        lambda s: s.held.peak,
        lambda s, v: setattr(s.held, "peak", v),
    ),
    "slots": (Slotted, lambda s: getattr(s.held, "peak", 0), lambda s, v: setattr(s.held, "peak", v)),
    "array": (lambda: np.zeros(1), lambda s: float(s.held[0]), lambda s, v: s.held.fill(v)),
}


@BOTH_PATHS
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_running_maximum_in_python_state_is_forgotten_between_examples(holder, loss):
    make, read, write = HOLDERS[holder]

    def forward(self, x):
        write(self, max(read(self), x.abs().max().item()))
        return self.a(x / read(self))

    model, batch = Model(forward, a=nn.Linear(3, 2), held=make()), randn(5, 3)
    batch[0] *= 1000
    alone = gradients_by_loop(model.a, uneven_loss, examples_of(batch / batch.abs().amax(1, keepdim=True)))
    assert_near(engine_sum(model, loss, batch), clipped_sum(alone, 1.0))
    assert read(model) == 0


class Scaler:
    peak = 0.0

    def __call__(self, model, x, history=None):
        self.peak = max(self.peak, x.abs().max().item(), *(history or []))
        if history is not None:
            history.append(self.peak)
        return uneven_loss(model, x / self.peak)


@pytest.mark.parametrize(
    "form",
    [
        Scaler,
        lambda: Scaler().__call__,
        lambda: functools.partial(Scaler(), history=[]),
        lambda: functools.partial(Scaler.__call__, Scaler()),
        lambda: functools.partial(lambda model, x, by: by(model, x), by=Scaler().__call__),
    ],
)
def test_the_state_of_a_loss_is_forgotten_between_examples(form):
    model, batch = nn.Linear(3, 2), randn(5, 3)
    alone = gradients_by_loop(model, uneven_loss, examples_of(batch / batch.abs().amax(1, keepdim=True)))
    assert_near(engine_sum(model, form(), batch), clipped_sum(alone, 1.0))


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.peak, self.seen = 0.0, torch.zeros(3)
        self.register_buffer("last", torch.zeros(3))

    def forward(self, x):
        if x.max() > 50:
            self.peak, self.last = float(x.max()), x[0].detach()
            self.seen.add_(x[0].detach())
        return x


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This PyTorch has no TorchScript.")
def test_torchscript_state_is_guarded_too():
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.BatchNorm1d(3))), nn.Linear(3, 2))
    with pytest.raises(hg.ModelError, match="running_mean"):
        engine_sum(model, uneven_loss, randn(4, 3, 3))
    model = nn.Sequential(torch.jit.script(Remembers()), nn.Linear(3, 2))
    engine_sum(model, uneven_loss, torch.cat([randn(3, 3), torch.full((1, 3), 99.0)]))
    assert (model[0].peak, model[0].last.any(), model[0].seen.any()) == (0, False, False)


def test_a_subclass_of_parameter_is_guarded_too():
    model = stateful(WRITES["through data"])
    del model.mean
    model.mean = type("Special", (nn.Parameter,), {})(torch.zeros(3))
    with pytest.raises(hg.ModelError, match="'mean'"):
        engine_sum(model, uneven_loss, randn(4, 3, 3))


def test_the_sign_of_a_zero_is_restored():
    model = stateful(lambda s, x: s.plain.copy_(x[0, 0] * 0))
    engine_sum(model, uneven_loss, -torch.ones(2, 3, 3))
    assert not model.plain.signbit().any()


def test_an_observer_that_resizes_its_buffers_is_refused():
    model = stateful(lambda s, x: s.mean.resize_(3).copy_(x[0, 0]))
    model.mean = torch.zeros(0)
    with pytest.raises(hg.ModelError, match="'mean'"):
        engine_sum(model, uneven_loss, randn(4, 3, 3))
    assert model.mean.shape == (0,)
    assert model.plain.resize_(9).fill_(1).sum() == 9


def test_a_model_may_hold_its_own_engine():
    model = nn.Linear(3, 2)
    model.engine = hg.ClippedGradient(model, one_at_a_time, clip=1)
    assert model.engine(randn(4, 3)).norms.all()


def test_state_is_restored_when_the_loss_raises():
    def write_and_fail(self, x):
        self.mean.add_(5)
        raise KeyError("the user's own error")

    model = stateful(write_and_fail, when=lambda x: x.max() > 50)
    with pytest.raises(KeyError, match="own error"):
        engine_sum(model, uneven_loss, torch.cat([randn(3, 3, 3), torch.full((1, 3, 3), 99.0)]))
    assert not model.mean.any()


@BOTH_PATHS
def test_no_raw_gradient_is_left_on_any_tensor(loss):
    outside = torch.ones(3, requires_grad=True)
    model = Model(lambda s, x: s.a(x * outside), a=nn.Linear(3, 2))
    model.a.bias.grad = kept = torch.ones(2)
    batch = randn(4, 3, requires_grad=True)
    engine_sum(model, loss, batch)
    assert outside.grad is batch.grad is model.a.weight.grad is None
    assert model.a.bias.grad is kept
    assert kept.tolist() == [1, 1]


@BOTH_PATHS
def test_a_loss_may_overwrite_its_batch_without_harming_the_data(loss):
    model, batch = Model(lambda s, x: s.a(x.mul_(2)), a=nn.Linear(3, 2)), randn(4, 3)
    before = batch.clone()
    assert_matches_loop(model, loss, batch, fast=None)
    assert torch.equal(batch, before)


def test_a_buffer_that_holds_nan_or_is_a_cache_is_no_write():
    def forward(self, x):
        self.cache = torch.arange(3.0)
        return self.a(x + self.cache)

    model = Model(forward, a=nn.Linear(3, 2))
    model.register_buffer("unset", torch.from_numpy(np.full(2, np.nan)))
    model.register_buffer("cache", torch.zeros(0), persistent=False)
    model.register_buffer("graph", torch.eye(3).to_sparse())
    assert engine_sum(model, uneven_loss, randn(4, 3)).norm() > 0
    assert model.cache.numel() == 0


def test_parameters_are_not_moved_in_memory():
    model = nn.Linear(3, 2)
    place = model.weight.data_ptr()
    engine_sum(model, uneven_loss, randn(4, 3))
    model.weight.data.add_(1)
    assert model.weight.data_ptr() == place


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_advances_once_a_step_whatever_the_batch(wrap):
    def build():
        torch.manual_seed(1)
        model = wrap(nn.Linear(5, 4))
        for buffer in model.buffers():
            buffer.copy_(F.normalize(randn(len(buffer)), dim=0))
        return model

    model, expected, batch = build(), build(), randn(9, 5)
    expected(batch)
    found = hg.ClippedGradient(model, uneven_loss, clip=1, microbatch_size=2)(batch)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert all(module.training for module in model.modules())
    alone = gradients_by_loop(expected.eval(), uneven_loss, examples_of(batch))
    assert_near(flat(found.gradients), clipped_sum(alone, 1.0))


def test_replacing_batch_norm_lists_the_changes_and_keeps_the_parameters():
    model = nn.Sequential(
        nn.Conv2d(1, 64, 3),
        nn.BatchNorm2d(64),
        nn.Flatten(),
        nn.Sequential(nn.Linear(64, 7), nn.BatchNorm1d(7)),
    )
    parameters = list(model.parameters())
    assert hg.replace_batch_norm(model) == {
        "1": "BatchNorm2d(64) -> GroupNorm(16, 64)",
        "3.1": "BatchNorm1d(7) -> GroupNorm(1, 7)",
    }
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_matches_loop(model, uneven_loss, randn(4, 1, 3, 3))


@pytest.mark.parametrize("features", [1, 2, 3, 5, 32, 37, 200])
def test_a_replacement_never_normalises_a_single_value(features):
    model = nn.Sequential(nn.BatchNorm1d(features))
    with pytest.raises(hg.ModelError, match="single") if features == 1 else contextlib.nullcontext():
        hg.replace_batch_norm(model)
        assert features // model[0].num_groups > 1


def test_buffers_that_are_written_or_replaced_are_put_back():
    model = nn.Sequential(nn.BatchNorm1d(2))
    with writes_undone(model):
        model(torch.randn(5, 2))
        model[0].running_var = torch.zeros(2)
    assert [buffer.tolist() for buffer in model.buffers()] == [[0, 0], [1, 1], 0]
