"""One private training of a task, from settings to a written release."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from hushgrad import checks
from hushgrad.accounting import Guarantee, Plan
from hushgrad.errors import ModelError, SettingError
from hushgrad.files import check_run_folder
from hushgrad.gradients.records import as_records
from hushgrad.tasks.evaluation import Metrics, evaluate
from hushgrad.tasks.recipes import Recipe
from hushgrad.tasks.task import Task
from hushgrad.training import PrivateTraining

MODEL_FORMAT = {"format": "hushgrad-model", "format_version": 1}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """As for `PrivateTraining`. What is None comes from the task's recipe."""

    epsilon: float | None = None
    noise_multiplier: float | None = None
    delta: float | None = None
    epochs: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    clip: float | None = None
    learning_rate: float | None = None
    dataset_size: int | None = None
    adjacency: str | None = None
    microbatch_size: int | None = None
    device: str | None = None
    insecure_seed: int | None = None

    def seed_torch(self) -> None:
        """Under `insecure_seed` only, make initial weights and torch's other draws repeatable."""
        if self.insecure_seed is not None:
            torch.manual_seed(checks.count("insecure_seed", self.insecure_seed, least=0) % 2**64)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The guarantee as released, and the exact test metrics, which it does not cover."""

    guarantee: Guarantee
    test: Metrics | None


def train_task(task: Task, settings: Settings, out: Path, *, overwrite: bool = False, progress: bool = True) -> Outcome:
    """Train, and write `release/` and `internal/` under `out`."""
    check_run_folder(out, overwrite=overwrite)
    if settings.device is not None:
        _check_device(settings.device)
    settings.seed_torch()
    model, optimizer = task.build(settings.device)
    training = _prepare(task, settings, model, optimizer)

    # Test data only ever meets a copy, so that a module which remembers its inputs cannot release them.
    twin = None if task.test is None else _copy_of(model)
    if twin is not None:
        evaluate(task, twin)  # Test data that cannot be scored must fail now, not after the training.
    training.fit(progress=progress)
    test = None
    if twin is not None:
        twin.load_state_dict(model.state_dict())
        test = evaluate(task, twin)

    training.release(
        out,
        overwrite=overwrite,
        public={"model.json": {**task.description, **MODEL_FORMAT}},
        internal={} if test is None else {"test.json": test},
    )
    return Outcome(guarantee=training.guarantee, test=test)


def _prepare(task: Task, settings: Settings, model: torch.nn.Module, optimizer: Optimizer) -> PrivateTraining:
    recipe, provenance, clip = task.recipe, task.provenance, task.recipe.clip
    if settings.clip is not None:
        clip = checks.positive("clip", settings.clip)
        provenance = replace(provenance, threshold_choice="fixed before training: chosen by the user")
    rows = len(as_records(task.data))
    budget = _budget(settings, recipe, rows)
    plan = Plan.resolve(rows, **budget)

    rate = recipe.learning_rate_for(plan, clip)
    if settings.learning_rate is not None:
        rate = checks.positive("learning_rate", settings.learning_rate)
    _override(optimizer, "lr", rate)
    _override(optimizer, "momentum", recipe.momentum)
    decay = LambdaLR(optimizer, lambda step: 1 - step / plan.steps) if recipe.schedule == "linear" else None
    return PrivateTraining(
        model,
        optimizer,
        task.data,
        task.loss,
        **budget,
        clip=clip,
        scheduler=decay,
        microbatch_size=settings.microbatch_size,
        provenance=provenance,
        insecure_seed=settings.insecure_seed,
    )


def _budget(settings: Settings, recipe: Recipe, rows: int) -> dict[str, Any]:
    """The settings that the privacy cost depends on, completed from the recipe."""
    # Once a size is declared, the true one is private and no default may follow it.
    size = rows if settings.dataset_size is None else checks.count("dataset_size", settings.dataset_size)
    no_length = settings.epochs is None and settings.steps is None
    return {
        "epsilon": settings.epsilon,
        "noise_multiplier": settings.noise_multiplier,
        "delta": settings.delta,
        "epochs": recipe.epochs if no_length else settings.epochs,
        "steps": settings.steps,
        "batch_size": recipe.batch_size_for(size) if settings.batch_size is None else settings.batch_size,
        "dataset_size": settings.dataset_size,
        "adjacency": settings.adjacency,
    }


def _override(optimizer: Optimizer, key: str, value: float | None) -> None:
    if value is None:
        return
    for group in optimizer.param_groups:
        if key not in group:
            raise SettingError(f"{type(optimizer).__name__} has no {key}. Leave it out of the recipe.")
        group[key] = value


def _copy_of(model: torch.nn.Module) -> torch.nn.Module:
    try:
        return copy.deepcopy(model)
    except (RuntimeError, TypeError) as error:
        raise ModelError(
            f"Test data is scored on a copy of the model, but copy.deepcopy fails: {error}. "
            "Make the model copyable, or give the task no test data."
        ) from error


def _check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise SettingError(f"device {device!r} cannot be used: {reason:.200}. Try 'cpu'.") from error
