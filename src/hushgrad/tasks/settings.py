"""The settings of one run of a task."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch

from hushgrad import checks
from hushgrad.accounting import Ledger
from hushgrad.errors import SettingError
from hushgrad.gradients import Population, Units
from hushgrad.gradients.bounds import ClipPolicy, FlatClip, as_policy
from hushgrad.mechanism import AdaptiveClip, AutomaticClip, Diagnostics, PerLayerClip
from hushgrad.tasks.recipes import Recipe
from hushgrad.tasks.task import Task

POLICIES = {"flat": FlatClip, "per-layer": PerLayerClip, "adaptive": AdaptiveClip, "automatic": AutomaticClip}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """As for `PrivateTraining`. What is None comes from the task and its recipe.

    Attributes:
        clipping: names a policy, which `clip` then gives its threshold.
        combine, cap: as in `hg.Units`.
        validate: use the task's test data as validation data.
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
    combine: str | None = None
    cap: int | None = None
    views: int | None = None
    moving_average: float | None = None
    validate: bool = False
    diagnostics: bool | Diagnostics = False
    ledger: Ledger | str | os.PathLike[str] | None = None
    init_from: str | os.PathLike[str] | None = None
    parallel: str = "off"
    microbatch_size: int | None = None
    device: str | None = None
    insecure_seed: int | None = None

    def seed_torch(self) -> None:
        """Under `insecure_seed` only, make initial weights and torch's other draws repeatable."""
        if self.insecure_seed is not None:
            torch.manual_seed(checks.count("insecure_seed", self.insecure_seed, least=0) % 2**64)

    def policy(self, recipe: Recipe) -> ClipPolicy:
        policy = as_policy(recipe.clip if self.clip is None else self.clip)
        if self.clipping is None:
            return policy
        return POLICIES[checks.choice("clipping", self.clipping, POLICIES)](policy.sensitivity)

    def units(self, task: Task) -> Units | None:
        changes: dict[str, Any] = {name: getattr(self, name) for name in ("combine", "cap") if getattr(self, name)}
        if task.units is None:
            if changes:
                raise SettingError(f"{next(iter(changes))} is for units of several examples. Name them with --unit.")
            return None
        return replace(task.units, **changes) if isinstance(task.units, Units) else Units(task.units, **changes)

    def population(self, task: Task) -> Population:
        return Population(task.data, self.units(task), self.views or 1)

    def budget(self, recipe: Recipe, size: int) -> dict[str, Any]:
        """What `Plan.resolve` takes for `size` units, completed from the recipe."""
        # Once a size is declared, the true one is private and no default may follow it.
        size = size if self.dataset_size is None else checks.count("dataset_size", self.dataset_size)
        batch_size = recipe.batch_size_for(size) if self.batch_size is None else self.batch_size
        epochs, steps = self.epochs, self.steps
        if epochs is None and steps is None:
            epochs, most = recipe.epochs, recipe.most_steps
            if epochs and most and batch_size and epochs * size > most * checks.count("batch_size", batch_size):
                epochs, steps = None, most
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
        }
