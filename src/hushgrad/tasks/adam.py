"""Adam and its kind of recipe, with which pretrained models are fine-tuned."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from torch.optim import Adam

from hushgrad.accounting import Plan
from hushgrad.feasibility import RATE_FACTOR, Movement
from hushgrad.tasks.recipes import Recipe


def adam(parameters: Iterator[nn.Parameter]) -> Adam:
    """Return Adam over those of `parameters` that are trained.

    It has no momentum. A decaying rate averages the noise already, and in a short run momentum only lags. A parameter
    that has the attribute `RATE_FACTOR` gets a group of its own, with that factor.
    """
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    optimizer = Adam([parameter for parameter in trained if not hasattr(parameter, RATE_FACTOR)], betas=(0.0, 0.999))
    for parameter in trained:
        if factor := getattr(parameter, RATE_FACTOR, None):
            rate = optimizer.defaults["lr"] * factor
            optimizer.add_param_group({"params": [parameter], "lr": rate, RATE_FACTOR: factor})
    return optimizer


@dataclass(frozen=True, kw_only=True)
class AdamRecipe(Recipe):
    """A recipe for Adam, which divides by the gradient's size: noise of any size moves a weight by the learning rate.

    So the rate does not follow the clipping norm, and it serves a federation's server as it is.

    Attributes:
        movement: The limits that `drift` comes from, which lower the rate of a run with little noise.
    """

    movement: Movement

    def learning_rate_for(self, plan: Plan, clip: float) -> float | None:
        """Return the first step's learning rate, lowered so that a long run's noise stays within `drift`."""
        if self.learning_rate is None or self.drift is None:
            return self.learning_rate
        # The steps add in quadrature, and the square of a linear decay averages a third.
        walk = math.sqrt(plan.steps / 3 if self.schedule == "linear" else plan.steps)
        rate = min(self.learning_rate, self.drift / walk) * self.movement.fraction_for(plan)
        # Correlated noise is larger in each step, which Adam divides by, and less of it stays in the weights.
        return rate * plan.noise_multiplier / plan.effective_multiplier
