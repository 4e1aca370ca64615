"""SGD as a linear rule, which can step the coefficients of low-rank terms as well as the weights themselves."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from hushgrad.gradients import internals
from hushgrad.training.sgd import is_plain_sgd


@dataclass(frozen=True, slots=True)
class Sgd:
    """The settings of `torch.optim.SGD` for one parameter: learning rate, momentum, weight decay and Nesterov."""

    rate: float
    momentum: float
    decay: float
    nesterov: bool

    def step(self, weights: Tensor, velocity: Tensor, gradient: Tensor, start: Tensor | None = None) -> None:
        """Step `weights` and `velocity` in place. `velocity` starts at zero, and is not touched without momentum.

        With `start`, `weights` is only the distance from it. Kept inside the weights, a small update would be
        rounded to their precision on one path and not on another, and other clients can decide the path.
        """
        if self.decay:
            gradient = gradient.add(weights if start is None else weights + start, alpha=self.decay)
        if self.momentum:
            torch.add(gradient, velocity, alpha=self.momentum, out=velocity)
            gradient = gradient.add(velocity, alpha=self.momentum) if self.nesterov else velocity
        weights.sub_(gradient, alpha=self.rate)


def sgd_rules(optimizer: Optimizer, parameters: dict[str, Tensor]) -> dict[str, Sgd] | None:
    """Return each parameter's rule, or None unless `Sgd` does exactly what the optimizer would."""
    if (
        not is_plain_sgd(optimizer)
        or "step" in vars(optimizer)
        or optimizer.state
        or internals.has_step_hooks(optimizer)
    ):
        return None
    # Half-precision weights are rounded after every step, which factors cannot be.
    if {parameter.dtype for parameter in parameters.values()} not in ({torch.float32}, {torch.float64}):
        return None
    rules = {}
    for group in optimizer.param_groups:
        if group["dampening"] or group["maximize"] or group["differentiable"]:
            return None
        rule = Sgd(float(group["lr"]), float(group["momentum"]), float(group["weight_decay"]), group["nesterov"])
        for parameter in group["params"]:
            if id(parameter) in rules:
                return None
            rules[id(parameter)] = rule
    return {name: rules[id(parameter)] for name, parameter in parameters.items()}
