"""The settings of one run of a task, as the user gave them."""

import os
from dataclasses import dataclass, replace
from typing import Self, TypedDict

import torch

from hushgrad import checks
from hushgrad.accounting import Ledger, Plan
from hushgrad.accounting.correlation import Correlation
from hushgrad.accounting.plan import NOISE_OPTIONS
from hushgrad.aliases import FilePath, KeywordArguments
from hushgrad.data import Population, Units
from hushgrad.errors import SettingError
from hushgrad.gradients.bounds import ClipPolicy, FlatClip, as_policy
from hushgrad.mechanism import AdaptiveClip, AutomaticClip, Diagnostics, PerLayerClip
from hushgrad.tasks.recipes import Recipe
from hushgrad.tasks.task import Task
from hushgrad.training import Provenance
from hushgrad.training.distributed import launched_ranks

POLICIES = {"flat": FlatClip, "per-layer": PerLayerClip, "adaptive": AdaptiveClip, "automatic": AutomaticClip}


class PlanArguments(TypedDict):
    """The arguments of `Plan.resolve` that follow from a run's settings and its task's recipe."""

    epsilon: float | None
    noise_multiplier: float | None
    delta: float | None
    epochs: float | None
    steps: int | None
    batch_size: int | None
    dataset_size: int | None
    adjacency: str | None
    sampling: str
    noise: str | Correlation


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a central run. What is None comes from the task and its recipe.

    Most are the arguments of `PrivateTraining` that have the same name. These are not:

    Attributes:
        clipping: The name of a clipping policy, which starts from the clipping norm `clip`.
        noise: Also a plan's `correlation`, by which an analysis keeps that plan's matrix.
        learning_rate: The learning rate at the first step.
        combine: As in `hg.Units`.
        cap: As in `hg.Units`.
        validate: Whether to use the task's test data as validation data.
        device: Where to train, such as "cuda".
        shard_model: Under torchrun, whether to split the model's weights among the ranks.
    """

    epsilon: float | None = None
    noise_multiplier: float | None = None
    delta: float | None = None
    epochs: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    clip: float | ClipPolicy | None = None
    clipping: str | None = None
    learning_rate: float | None = None
    dataset_size: int | None = None
    adjacency: str | None = None
    sampling: str | None = None
    noise: str | Correlation | None = None
    combine: str | None = None
    cap: int | None = None
    views: int | None = None
    moving_average: float | None = None
    validate: bool = False
    diagnostics: bool | Diagnostics = False
    ledger: Ledger | FilePath | None = None
    init_from: FilePath | None = None
    parallel: str = "off"
    shard_model: bool = False
    microbatch_size: int | None = None
    device: str | None = None
    insecure_seed: int | None = None

    def seed_torch(self) -> None:
        """Under `insecure_seed` only, make initial weights and torch's other draws repeatable."""
        if self.insecure_seed is not None:
            torch.manual_seed(checks.count("insecure_seed", self.insecure_seed, least=0) % 2**64)

    def policy(self, recipe: Recipe) -> ClipPolicy:
        """Return the clipping policy that `clip` and `clipping` ask for, by default at the recipe's norm."""
        policy = as_policy(recipe.clip if self.clip is None else self.clip)
        if self.clipping is None:
            return policy
        return POLICIES[checks.choice("clipping", self.clipping, POLICIES)](policy.sensitivity)

    def units(self, task: Task) -> Units | None:
        """Return the task's units with any `combine` and `cap`, or None if each example is a unit."""
        changes: KeywordArguments = {name: getattr(self, name) for name in ("combine", "cap") if getattr(self, name)}
        if task.units is None:
            if changes:
                raise SettingError(f"{next(iter(changes))} is for units of several examples. Name them with --unit.")
            return None
        return replace(task.units, **changes) if isinstance(task.units, Units) else Units(task.units, **changes)

    def population(self, task: Task) -> Population:
        """Return the task's training data, grouped into the units that the run protects."""
        return Population(task.data, self.units(task), self.views or 1)

    def provenance(self, task: Task) -> Provenance:
        """Return the task's provenance, which must say so if the user chose the clipping norm."""
        if self.clip is None:
            return task.provenance
        return replace(task.provenance, threshold_choice="fixed before training: chosen by the user")

    def plan_arguments(self, recipe: Recipe, size: int) -> PlanArguments:
        """Return what `Plan.resolve` takes for `size` units, completed from the recipe."""
        # Once a size is declared, the true one is private and no default may follow it.
        size = size if self.dataset_size is None else checks.count("dataset_size", self.dataset_size)
        batch_size = recipe.batch_size_for(size) if self.batch_size is None else self.batch_size
        epochs = self.epochs
        steps = self.steps
        if epochs is None and steps is None:
            epochs = recipe.epochs
            limit = recipe.most_steps
            if epochs and limit and batch_size and epochs * size > limit * checks.count("batch_size", batch_size):
                epochs = None
                steps = limit
        return {
            "epsilon": self.epsilon,
            "noise_multiplier": self.noise_multiplier,
            "delta": self.delta,
            "epochs": epochs,
            "steps": steps,
            "batch_size": batch_size,
            "dataset_size": self.dataset_size,
            "adjacency": self.adjacency,
            "sampling": self.sampling or "poisson",
            "noise": self._noise(recipe),
        }

    def with_noise_of(self, plan: Plan) -> Self:
        """Return the settings that repeat the noise of `plan`, with no budget to calibrate it to."""
        return replace(self, epsilon=None, noise_multiplier=plan.noise_multiplier, noise=plan.correlation or "gaussian")

    def _noise(self, recipe: Recipe) -> str | Correlation:
        if self.noise is not None:
            return (
                self.noise if isinstance(self.noise, Correlation) else checks.choice("noise", self.noise, NOISE_OPTIONS)
            )
        # The recipe chooses only where nothing else that was asked for stands in the way, and it sets the rate too.
        is_free = self.sampling is None and self.learning_rate is None and not self.diagnostics
        return recipe.noise if is_free and not isinstance(self.policy(recipe), AdaptiveClip) else "gaussian"


def usable_device(device: str | None) -> str | None:
    """Return the device that this process is to train on, or refuse one that cannot hold a tensor."""
    if device == "cuda" and launched_ranks() > 1:
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise SettingError(f"device {device!r} cannot be used: {reason:.200}. Try 'cpu'.") from error
    return device
