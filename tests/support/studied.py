"""Small tasks whose studies have known answers."""

import torch
import torch.nn.functional as F
from torch import nn

import hushgrad as hg

QUICK = {"steps": 30, "compare": [], "tune": False, "progress": False}


def squared_error(model, batch):
    return (model(batch[0])[:, 0] - batch[1]) ** 2 / 2


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def sgd(rate, **more):
    return lambda parameters: torch.optim.SGD(parameters, lr=rate, **more)


def at_zero(width=1):
    model = nn.Linear(width, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def skewed(groups=("common", "rare")):
    """At weight 0, nine in ten gradients are +1 and the rest -20. Clipping gives up the tenth that make the mean."""
    rare = torch.arange(2000) % 10 == 0
    data, names = (torch.ones(2000, 1), torch.where(rare, 20.0, -1.0)), [groups[each] for each in rare.tolist()]
    return hg.Task(at_zero, sgd(0.1), data, squared_error, data, groups=names, test_groups=names)


def points(rows, width=4):
    inputs = torch.randn(rows, width)
    return inputs, (inputs[:, 0] > inputs[:, 1]).long()


def plane(model=lambda: nn.Linear(4, 2), optimizer=None, rows=200, width=4, **more):
    """Two classes that a plane separates."""
    return hg.Task(model, optimizer or sgd(0.5), points(rows, width), cross_entropy, points(600, width), **more)
