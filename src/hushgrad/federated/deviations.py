"""How much noise an honest client's update carries. It follows from the terms, so no client can overstate it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD

from hushgrad.federated.clients import OptimizerFactory
from hushgrad.federated.terms import Terms
from hushgrad.mechanism import AdaptiveClip
from hushgrad.mechanism.client_mechanisms import relative_noise
from hushgrad.mechanism.threshold import Threshold


def planned_deviations(terms: Terms, parameters: dict[str, Tensor], factory: OptimizerFactory) -> Tensor | None:
    """The deviation on a coordinate, for each of the terms' plans. None if a silo's does not follow from them.

    Where the server sets the threshold, it is for a threshold of 1.
    """
    policy = terms.policy
    adaptive = policy if isinstance(policy, AdaptiveClip) else None
    scale = policy.sensitivity if adaptive is None else 1.0
    if terms.protect == "client":
        spread = math.sqrt(2) if terms.noise == "laplace" else relative_noise(policy, terms.threshold(), parameters)
        return torch.tensor([terms.noise_multiplier * scale * spread], dtype=torch.float64)
    optimizer = factory(list(parameters.values()))
    if type(optimizer) is not SGD or (adaptive is not None and not adaptive.normalise):
        return None
    steps = [terms.local_steps(silo) for silo in range(terms.size)]
    gains = {count: _gain(optimizer.param_groups, count) for count in set(steps)}
    thresholds = (None if adaptive is None else Threshold(adaptive, plan) for plan in terms.plans)
    spreads = (relative_noise(policy, threshold, parameters) for threshold in thresholds)
    noises = zip(terms.plans, spreads, steps, strict=True)
    deviations = [plan.noise_multiplier * scale * spread / plan.batch_size * gains[n] for plan, spread, n in noises]
    return torch.tensor(deviations, dtype=torch.float64)


def _gain(groups: list[dict[str, Any]], steps: int) -> float:
    """How far `steps` steps of SGD move a weight under gradients of independent unit noise.

    SGD is linear, so each coordinate of a probe can take the impulse of one step and show what it comes to.
    """
    sizes = [sum(parameter.numel() for parameter in group["params"]) for group in groups]
    probes = [torch.zeros(steps, dtype=torch.float64) for _ in groups]
    optimizer = SGD([{**g, "params": [p], "lr": float(g["lr"])} for g, p in zip(groups, probes, strict=True)])
    for step in range(steps):
        for probe in probes:
            probe.grad = (torch.arange(steps) == step).double()
        optimizer.step()
    return math.sqrt(sum(size * float(p.square().sum()) for size, p in zip(sizes, probes, strict=True)) / sum(sizes))
