"""Small private runs for tests."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from reference import dot_product
from torch import nn

import hushgrad as hg


class Killed(BaseException):
    """Stands for SIGKILL: no code under test catches it."""


def fail_at(monkeypatch, owner, name, error=Killed, *, call=1, after=False):
    """Make `owner.name` raise `error` once, before or after its call number `call`."""
    original = getattr(owner, name)
    calls = []

    def failing(*arguments, **keywords):
        calls.append(None)
        if len(calls) != call:
            return original(*arguments, **keywords)
        if after:
            original(*arguments, **keywords)
        raise error

    monkeypatch.setattr(owner, name, failing)


@contextmanager
def file_size_limit(size):
    """Stands for a full disk: within the block, the system refuses to let a file grow beyond `size` bytes."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def classification_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def separable(count=200):
    x = torch.randn(count, 4)
    return x, (x[:, 0] > 0).long()


def classifier_run(model=None, optimizer=None, data=None, loss=classification_loss, **settings):
    """A run on separable points. A setting of None is left out."""
    model = nn.Linear(4, 2) if model is None else model
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.5)
    settings = {"noise_multiplier": 1.0, "steps": 3, "batch_size": 50, **settings}
    given = {name: value for name, value in settings.items() if value is not None}
    return hg.PrivateTraining(model, optimizer, separable() if data is None else data, loss, **given)


def gradients_seen(data, width=None, **settings):
    """A run in which each example's gradient is the example itself, and what its optimizer saw at each step."""
    model, loss = dot_product(width or data.shape[1])
    run = hg.PrivateTraining(model, torch.optim.SGD(model.parameters(), 0), data, loss, **settings)
    return run, torch.stack([model.weight.grad[0].clone() for _ in run])
