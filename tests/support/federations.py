"""Small federations for tests."""

import warnings
from functools import partial

import torch
from runs import classification_loss, separable
from torch import nn

import hushgrad as hg

CENTRAL = {"protect": "client", "trust": "central"}
LOCAL = {"protect": "client", "trust": "local"}
SILOS = {"protect": "record", "trust": "local"}
MODELS = {"central": CENTRAL, "local": LOCAL, "silos": SILOS}
NOISELESS = 1e-100


def sgd(rate, **settings):
    return partial(torch.optim.SGD, lr=rate, **settings)


def federation(model=None, clients=None, loss=classification_loss, **settings):
    """A run on separable points, built without its verdict on utility."""
    model = nn.Linear(4, 2) if model is None else model
    clients = [separable(20) for _ in range(6)] if clients is None else clients
    budget = {} if "epsilon" in settings else {"noise_multiplier": 1.0}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This run looks", hg.UtilityWarning)
        return hg.FederatedTraining(model, clients, loss, **{"rounds": 3, **budget, **settings})


def projection(width):
    """A model and loss under which each example's gradient is the example itself."""
    model = nn.Linear(width, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model, lambda model, x: model(x)[:, 0]


def updates_seen(clients, width=None, **settings):
    """A run in which a client's update is the mean of its rows, and what the server's optimizer saw in each round."""
    model, loss = projection(width or clients[0].shape[1])
    run = federation(model, clients, loss, **{"client_optimizer": sgd(1), "server_optimizer": sgd(0), **settings})
    return run, torch.stack([model.weight.grad[0].clone() for _ in run])
