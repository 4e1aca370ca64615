"""The independent reference for clipped sums: plain autograd, one example at a time, clipped in float64."""

import copy
import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

import hushgrad as hg
from hushgrad.data import Population
from hushgrad.gradients import microbatches, replay
from hushgrad.randomness import Keystream


def rows(batch, which):
    if isinstance(batch, dict):
        return {name: rows(field, which) for name, field in batch.items()}
    if isinstance(batch, tuple):
        return tuple(rows(field, which) for field in batch)
    return batch[which].clone() if isinstance(batch, torch.Tensor) else batch[which]


def examples_of(batch):
    first = batch
    while isinstance(first, dict | tuple):
        first = next(iter(first.values() if isinstance(first, dict) else first))
    return [rows(batch, slice(i, i + 1)) for i in range(len(first))]


def gradients_by_loop(model, loss, examples):
    """One float64 row per example: its gradient over the trainable parameters."""
    trainable = [p for p in model.parameters() if p.requires_grad]
    found = []
    for example in examples:
        model.zero_grad()
        value = loss(model, example).sum()
        if value.requires_grad:
            value.backward()
        parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trainable]
        found.append(torch.cat([part.reshape(-1).double() for part in parts]))
    model.zero_grad()
    return torch.stack(found)


def clipped_sum(gradients, clip):
    finite = gradients[gradients.isfinite().all(1)]
    return (clip / finite.norm(dim=1)).clamp(max=1) @ finite


def flat(gradients):
    return torch.cat([gradient.reshape(-1).double() for gradient in gradients.values()])


def engine_sum(model, loss, batch, clip=1.0, **settings):
    return flat(hg.ClippedGradient(model, loss, clip=clip, **settings)(batch).gradients)


def assert_near(found, expected, tolerance=1e-4):
    assert expected.norm() > 0
    assert (found - expected).norm() <= tolerance * expected.norm()


@contextmanager
def replaying():
    """Engines here record their first batch. Yields a list that says of each pass whether it was replayed."""
    tries = []
    run = replay.Replays.run

    def noted(*args):
        result = run(*args)
        tries.append(result is not None)
        return result

    eager = {"_FIRST_BATCH": 1, "_MAX_DELAY": 0}
    whole_batches = mock.patch.object(microbatches, "_TRIAL_SIZE", 1000)
    with mock.patch.multiple(replay, **eager), mock.patch.object(replay.Replays, "run", noted), whole_batches:
        yield tries


def assert_matches_loop(model, loss, batch, *, fast=True, cautious=False, as_units=True, tolerance=1e-4, **settings):
    """Compare sum and norms, with a bound that clips half the examples.

    `fast` is whether the batched path must have done the work; None accepts either. `cautious` is
    whether it must have needed its second attempt, which would otherwise hide a fault in the first.
    `as_units` also compares the examples joined into units, replayed wherever the model allows it.
    """
    expected = gradients_by_loop(model, loss, examples_of(batch))
    norms = expected.norm(dim=1)
    clip = norms[norms > 0].median().item()
    engine = hg.ClippedGradient(model, loss, clip=clip, **settings)
    with warnings.catch_warnings():
        warnings.simplefilter("error" if fast else "ignore", hg.SlowPathWarning)
        # The second call runs at the microbatch size that the first one learned.
        for _ in range(2):
            result = engine(batch)
            assert list(result.gradients) == [name for name, p in model.named_parameters() if p.requires_grad]
            assert_near(flat(result.gradients), clipped_sum(expected, clip), tolerance)
            torch.testing.assert_close(result.norms.double(), norms, rtol=tolerance, atol=tolerance * clip)
        if fast and as_units:
            with replaying():
                _assert_units_match(model, loss, batch, expected, tolerance, settings)
    assert fast is None or fast == (engine.fallback is None)
    assert not fast or cautious is None or (engine._tier > 0) == cautious
    return engine


def by_unit(gradients, ids, combine="mean"):
    return torch.stack([getattr(gradients[ids == name], combine)(0) for name in ids.unique()])


def _assert_units_match(model, loss, batch, gradients, tolerance, settings):
    """The same examples as units of unequal and of equal sizes, and their projections on a direction."""
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(gradients.shape[1], generator=generator).to(gradients)
    order = torch.randperm(len(gradients), generator=generator)
    engine = hg.ClippedGradient(model, loss, clip=1, **settings)
    engine(batch)
    for ids in (order // 2, ((8 * order + 1).sqrt() - 1).long() // 2):
        expected = by_unit(gradients, ids.to(gradients.device))
        norms = expected.norm(dim=1)
        engine.clip = norms[norms > 0].median().item()
        population = Population(batch, ids)
        result = engine.of_batch(population.batch(torch.arange(len(population)), Keystream()), direction=direction)
        assert_near(flat(result.gradients), clipped_sum(expected, engine.clip), tolerance)
        torch.testing.assert_close(result.norms.double(), norms, rtol=tolerance, atol=tolerance * engine.clip)
        assert ((result.projections - expected @ direction).abs() <= 10 * tolerance * norms.max()).all()


class Model(nn.Module):
    """A model from a function `forward(self, x)` and its parts. Tensors become parameters."""

    def __init__(self, forward, **parts):
        super().__init__()
        self._forward = forward
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if type(part) is torch.Tensor else part)

    def forward(self, *inputs):
        return self._forward(self, *inputs)


def uneven_loss(model, x):
    """A loss under which every output element has a gradient of its own."""
    output = model(*x) if isinstance(x, tuple) else model(x)
    output = output.reshape(1, -1).float()
    return (output + torch.arange(output.shape[1], device=output.device)).sin().sum(1)


def dot_product(size, dtype=torch.float32):
    """A model and loss under which each example's gradient is the example itself."""
    model = nn.Linear(size, 1, bias=False, dtype=dtype)
    nn.init.zeros_(model.weight)
    return model, lambda model, x: model(x).reshape(1, -1).sum(1)


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_unchanged(model, before):
    torch.testing.assert_close(dict(model.state_dict()), dict(before), rtol=0, atol=0, equal_nan=True)
