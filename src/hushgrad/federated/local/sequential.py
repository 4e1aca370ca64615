"""Sequential local training: one client after another, with any optimizer and any model."""

from collections.abc import Callable

import torch
from torch import Tensor

from hushgrad.federated.local.clients import Client
from hushgrad.federated.local.schedule import Minibatch
from hushgrad.federated.local.sgd import Sgd
from hushgrad.gradients.clipping import Block
from hushgrad.gradients.factors import Dense, Gradients
from hushgrad.gradients.passes import Passes, averaging, gradients_set_aside
from hushgrad.gradients.state import ModelState
from hushgrad.training.optimizer import OptimizerStep


def train_sequentially(
    clients: list[Client],
    passes: Passes,
    state: ModelState,
    fresh_optimizer: Callable[[], OptimizerStep],
    rules: dict[str, Sgd] | None,
) -> tuple[dict[Block, Gradients], Tensor]:
    """Return the clients' updates and mean losses. With `rules`, they are rounded as vectorized training rounds."""
    start = {name: parameter.detach() for name, parameter in passes.parameters.items()}
    moved = {name: w.new_zeros(len(clients), *w.shape, dtype=passes.dtype) for name, w in start.items()}
    losses = torch.zeros(len(clients), dtype=passes.dtype, device=passes.device)
    with gradients_set_aside(list(passes.model.parameters())):
        for row, client in enumerate(clients):
            optimizer = fresh_optimizer()
            local = {name: weights.clone() for name, weights in start.items()}
            velocities = {
                name: w.new_zeros(w.shape if rules and rules[name].momentum else 0) for name, w in start.items()
            }
            for minibatch in client.minibatches:
                _swap(passes.parameters, local)
                gradients = _mean_gradient(client, minibatch, passes, losses[row])
                if rules is None:
                    optimizer.step({name: passes.parameters[name] for name in gradients}, gradients)
                local = _swap(passes.parameters, start)
                state.restore()
                for name, rule in (rules or {}).items():
                    if name in gradients:
                        rule.step(moved[name][row], velocities[name], gradients[name], start[name])
                    torch.add(start[name], moved[name][row], out=local[name])
            if rules is None:
                for name, weights in local.items():
                    torch.sub(weights, start[name].to(passes.dtype), out=moved[name][row])
    return {Block(name): Dense(values.neg_()) for name, values in moved.items() if values.numel()}, losses


def _mean_gradient(client: Client, minibatch: Minibatch, passes: Passes, loss: Tensor) -> dict[str, Tensor]:
    """Return the gradient of a minibatch's mean loss, and add the minibatch's part to the client's mean `loss`."""
    gradients: dict[str, Tensor] = {}
    for group in client.read(minibatch):
        result = averaging(passes, len(group)).sequential(group)
        loss.add_(result.losses[0], alpha=len(group) / client.seen)
        for (name, _), found in result.blocks.items():
            part = found.build()[0]
            part = part if len(group) == minibatch.size else part * (len(group) / minibatch.size)
            gradients[name] = gradients[name] + part if name in gradients else part
    return gradients


def _swap(parameters: dict[str, Tensor], values: dict[str, Tensor]) -> dict[str, Tensor]:
    """Point the parameters at other memory, so that the global weights are never written. Gives what they held."""
    held = {name: parameter.detach() for name, parameter in parameters.items()}
    for name, parameter in parameters.items():
        parameter.data = values[name]
    return held
