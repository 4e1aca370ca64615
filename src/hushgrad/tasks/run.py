"""Setting up one private training of a task."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from hushgrad import checks
from hushgrad.accounting import Plan
from hushgrad.accounting.ledger import as_ledger
from hushgrad.errors import SettingError
from hushgrad.gradients import Population
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.mechanism import AdaptiveClip, GradientMechanism
from hushgrad.tasks.settings import Settings
from hushgrad.tasks.task import Task
from hushgrad.training import Checkpoints, PrivateTraining, sharding, terms
from hushgrad.training.metrics import Metric, accuracy
from hushgrad.training.ranks import Ranks, join_ranks, launched_ranks
from hushgrad.training.validation import Validation

MODEL_FORMAT = {"format": "hushgrad-model", "format_version": 1}


class Prepared(NamedTuple):
    model: nn.Module
    optimizer: Optimizer
    training: PrivateTraining

    @property
    def plan(self) -> Plan:
        return self.training.plan

    @property
    def population(self) -> Population:
        return self.training.population

    @property
    def scheduler(self) -> LambdaLR | None:
        return self.training._optimizing.scheduler

    @property
    def mechanism(self) -> GradientMechanism:
        return self.training._mechanism


class Configured(NamedTuple):
    """A run's public parts. Of the data, only the number of units went into them."""

    model: nn.Module
    optimizer: Optimizer
    plan: Plan
    policy: ClipPolicy
    scheduler: LambdaLR | None
    budget: dict[str, Any]


def configure(task: Task, settings: Settings, population: Population | None = None) -> Configured:
    """A new model and its plan, with what `settings` leaves open taken from the task's recipe."""
    settings.seed_torch()
    model, optimizer = task.build(usable_device(settings.device))
    recipe, policy = task.recipe, settings.policy(task.recipe)
    ranks = Ranks() if settings.parallel == "off" else join_ranks(next(model.parameters()).device)
    population = settings.population(task) if population is None else population
    size = sharding.share_of(population, ranks, settings.parallel).size
    budget = settings.budget(recipe, size)
    if settings.ledger is not None and settings.adjacency is None:
        ledger = settings.ledger
        budget["adjacency"] = ranks.lead(lambda: as_ledger(ledger).adjacency)
    plan = Plan.resolve(size, **budget, **terms.side_releases(_validation(task, settings)))

    rate = recipe.learning_rate_for(plan, usual_threshold(policy, recipe.clip))
    if settings.learning_rate is not None:
        rate = checks.positive("learning_rate", settings.learning_rate)
    override(optimizer, "lr", rate)
    override(optimizer, "momentum", recipe.momentum)
    decay = LambdaLR(optimizer, lambda step: 1 - step / plan.steps) if recipe.schedule == "linear" else None
    return Configured(model, optimizer, plan, policy, decay, budget)


def prepare(task: Task, settings: Settings, checkpoints: Checkpoints | None = None) -> Prepared:
    """The same, with its run."""
    population, provenance = settings.population(task), task.provenance
    model, optimizer, _, policy, decay, budget = configure(task, settings, population)
    if settings.clip is not None:
        provenance = replace(provenance, threshold_choice="fixed before training: chosen by the user")
    first_rate = first_rate_of(optimizer)
    training = PrivateTraining(
        model,
        optimizer,
        population.records,
        task.loss,
        **budget,
        clip=policy,
        units=population.units,
        views=population.views,
        scheduler=decay,
        moving_average=settings.moving_average,
        validation=_validation(task, settings),
        diagnostics=settings.diagnostics,
        ledger=settings.ledger,
        init_from=settings.init_from,
        checkpoints=checkpoints,
        parallel=settings.parallel,
        microbatch_size=settings.microbatch_size,
        provenance=provenance,
        insecure_seed=settings.insecure_seed,
    )
    if settings.learning_rate is not None and first_rate_of(optimizer) != first_rate:
        raise SettingError(
            f"learning_rate is {first_rate!r} here, but {first_rate_of(optimizer)!r} in the checkpoint. "
            "Resume with the settings that the run began with."
        )
    return Prepared(model, optimizer, training)


def usual_threshold(policy: ClipPolicy, default: float) -> float:
    """The threshold to choose a learning rate for. An adaptive one soon forgets where it started."""
    if isinstance(policy, AdaptiveClip):
        return 1.0 if policy.normalise else default
    return policy.sensitivity


def usable_device(device: str | None) -> str | None:
    if device == "cuda" and launched_ranks() > 1:
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise SettingError(f"device {device!r} cannot be used: {reason:.200}. Try 'cpu'.") from error
    return device


def _validation(task: Task, settings: Settings) -> Validation | None:
    if not settings.validate:
        return None
    if task.test is None:
        raise SettingError("--validate scores the source's test data, but it has none.")
    metric: Metric | None = None if task.scores is None else accuracy(task.scores)
    return Validation(task.test, units=task.test_units, metric=metric)


def first_rate_of(optimizer: Optimizer) -> float | None:
    group = optimizer.param_groups[0]
    return group.get("initial_lr", group.get("lr"))


def override(optimizer: Optimizer, key: str, value: float | None) -> None:
    if value is None:
        return
    for group in optimizer.param_groups:
        if key not in group:
            raise SettingError(f"{type(optimizer).__name__} has no {key}. Leave it out of the recipe.")
        group[key] = value
