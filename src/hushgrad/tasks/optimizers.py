"""Applying a task's recipe to its optimizer, in a central run or a federation."""

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from hushgrad.errors import SettingError
from hushgrad.feasibility import RATE_FACTOR
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.mechanism import AdaptiveClip
from hushgrad.tasks.recipes import Recipe

SHRINKAGE = "shrinkage"
"""A key of an SGD parameter group: by how much weight decay alone lowers the logarithm of a weight over the run."""


def clip_for_learning_rate(policy: ClipPolicy, default: float) -> float:
    """Return the clipping norm to choose a learning rate for. An adaptive one soon forgets where it started."""
    if isinstance(policy, AdaptiveClip):
        return 1.0 if policy.normalise else default
    return policy.sensitivity


def override(optimizer: Optimizer, key: str, value: float | None) -> None:
    """Set `key` in every parameter group, unless `value` is None. An optimizer without that setting is refused."""
    if value is None:
        return
    for group in optimizer.param_groups:
        if key not in group:
            raise SettingError(f"{type(optimizer).__name__} has no {key}. Leave it out of the recipe.")
        group[key] = value * group.get(RATE_FACTOR, 1) if key == "lr" else value


def linear_decay(optimizer: Optimizer, recipe: Recipe, steps: int) -> LambdaLR | None:
    """Return a scheduler that takes the learning rate to zero over `steps`, if the recipe asks for one.

    A group that has a `SHRINKAGE` gets the weight decay that adds up to it under that schedule.
    """
    if recipe.schedule != "linear":
        return None
    for group in optimizer.param_groups:
        if SHRINKAGE in group:
            summed_rates = group["lr"] / (1 - group["momentum"]) * (steps + 1) / 2
            group["weight_decay"] = group[SHRINKAGE] / summed_rates
    return LambdaLR(optimizer, lambda step: 1 - step / steps)


def check_resumed_rate(optimizer: Optimizer, wanted: float | None) -> None:
    """Refuse a checkpoint that has brought back another learning rate than the one that was asked for."""
    group = optimizer.param_groups[0]
    saved = group.get("initial_lr", group.get("lr"))
    if wanted is not None and saved != wanted:
        raise SettingError(
            f"learning_rate is {float(wanted)!r} here, but {saved!r} in the checkpoint. "
            "Resume with the settings that the run began with."
        )
