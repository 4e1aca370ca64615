"""Setting up one private training of a task."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from hushgrad import checks
from hushgrad.accounting import Plan
from hushgrad.accounting.ledger import as_ledger
from hushgrad.errors import HopelessWarning, SettingError
from hushgrad.gradients import Population
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.mechanism import AdaptiveClip, GradientMechanism
from hushgrad.mechanism.assumptions import unit_for
from hushgrad.mechanism.prospects import assess_run
from hushgrad.tasks.budgeting import budgeted, validation_for
from hushgrad.tasks.settings import Settings
from hushgrad.tasks.settling import check_borrowed, check_settled, paid_for, planned_guarantee, settle_under
from hushgrad.tasks.splits import on_same_split
from hushgrad.tasks.task import Task
from hushgrad.training import Checkpoints, PrivateTraining, checkpoint, sharding, terms
from hushgrad.training.autosave import Autosave
from hushgrad.training.averaging import MovingAverage
from hushgrad.training.divergence import check_optimizer
from hushgrad.training.finishing import Finish
from hushgrad.training.interrupts import stops_postponed
from hushgrad.training.overlap import refuse_overlap
from hushgrad.training.plan import RunPlan, TrainingOptions
from hushgrad.training.ranks import Ranks, join_ranks, launched_ranks

# A checkpoint may hold the weights, their moving average and two buffers of the optimizer.
_COPIES_OF_WEIGHTS = 4
# For what preprocessing learns, and a model that turns out larger than its stand-in.
_PREPROCESSED_BYTES = 4 << 20
_DRAFT = "the encoding that this analysis used, which is a draft: it was learned with noise, but never charged"


class Prepared(NamedTuple):
    model: nn.Module
    optimizer: Optimizer
    training: PrivateTraining
    task: Task
    """After its preprocessing."""

    @property
    def plan(self) -> Plan:
        return self.training.plan

    @property
    def population(self) -> Population:
        return self.training.population

    @property
    def scheduler(self) -> LambdaLR | None:
        return self.training.algorithm.optimizing.scheduler

    @property
    def mechanism(self) -> GradientMechanism:
        return self.training.algorithm.mechanism


class Configured(NamedTuple):
    """A run's public parts. Of the data, only the number of units went into them."""

    model: nn.Module
    optimizer: Optimizer
    plan: Plan
    policy: ClipPolicy
    scheduler: LambdaLR | None
    budget: dict[str, Any]
    share: sharding.Share


def configure(task: Task, settings: Settings, population: Population | None = None) -> Configured:
    """A new model and its plan, with what `settings` leaves open taken from the task's recipe.

    Of a task that is still to be preprocessed, the plan is final and the model a stand-in.
    """
    check_borrowed(task, settings.init_from)
    settings.seed_torch()
    model, optimizer = task.build(usable_device(settings.device))
    recipe, policy = task.recipe, settings.policy(task.recipe)
    ranks = _ranks(settings, model)
    population = settings.population(task) if population is None else population
    share = sharding.share_of(population, ranks, checks.choice("parallel", settings.parallel, sharding.MODES))
    if ranks.size > 1 and share.size != len(population) and (task.preprocessing or task.finishing):
        raise SettingError(
            "This task asks queries of all its data, which rank 0 must hold. Give every rank the same records."
        )
    plan, budget = budgeted(task, settings, share.size, ranks)

    rate = recipe.learning_rate_for(plan, usual_threshold(policy, recipe.clip))
    if settings.learning_rate is not None:
        rate = checks.positive("learning_rate", settings.learning_rate)
    override(optimizer, "lr", rate)
    override(optimizer, "momentum", recipe.momentum)
    check_optimizer(optimizer)
    decay = LambdaLR(optimizer, lambda step: 1 - step / plan.steps) if recipe.schedule == "linear" else None
    return Configured(model, optimizer, plan, policy, decay, budget, share)


def prepare(
    task: Task,
    settings: Settings,
    checkpoints: Checkpoints | None = None,
    keep: Callable[[Prepared], None] | None = None,
) -> Prepared:
    """Fit the task's preprocessing, charge it to the ledger, and return a run that is ready to fit.

    Args:
        keep: saves the run. Rank 0 calls it as soon as preprocessing has been paid for.
    """
    periodic = None if checkpoints is None else Autosave(checkpoints)
    task = on_same_split(task, periodic.path if periodic and periodic.resumes else None, settings.init_from)
    if task.preprocessing is None:
        return _prepared(task, settings, checkpoints)
    population = settings.population(task)
    stand_in = configure(task, settings, population)
    plan, ranks = stand_in.plan, _ranks(settings, stand_in.model)
    resumed = periodic.path if periodic and ranks.lead(lambda: periodic.resumes) else None
    if resumed is not None or settings.init_from is not None:
        with warnings.catch_warnings():
            if resumed is not None:  # It has been paid for, and was warned of when it began.
                warnings.simplefilter("ignore", HopelessWarning)
            return _prepared(settle_under(plan, task, settings, population, ranks, resumed), settings, checkpoints)

    if periodic is not None:
        ranks.lead(lambda: _check_checkpoint_path(periodic, stand_in.model))
    _refuse_while_free(task, settings, population, stand_in)
    ledger = as_ledger(settings.ledger) if settings.ledger is not None and ranks.leads else None
    settings = replace(settings, ledger=ledger or settings.ledger)
    unit = unit_for(population, ranks.lead(lambda: ledger and ledger.unit))
    with stops_postponed(), paid_for(planned_guarantee(plan, task, settings, unit), settings, ranks) as charge:
        ready = _prepared(settle_under(plan, task, settings, population, ranks), settings, checkpoints)
        charge(ready.training.guarantee)
        if keep is not None:
            ranks.lead(lambda: keep(ready))
    return ready


def _check_checkpoint_path(periodic: Autosave, stand_in: nn.Module) -> None:
    with periodic.locked(""):
        periodic.check_room(preprocessed_bytes(stand_in))


def preprocessed_bytes(stand_in: nn.Module) -> int:
    """The room to ask for before preprocessing, which decides the true size of the model and its checkpoints."""
    return _COPIES_OF_WEIGHTS * checkpoint.tensor_bytes(stand_in.state_dict()) + _PREPROCESSED_BYTES


def _refuse_while_free(task: Task, settings: Settings, population: Population, stand_in: Configured) -> None:
    """What the run would refuse whatever was learned. After the first query, a refusal costs that query's share."""
    terms.diagnostics_from(settings.diagnostics)
    if settings.microbatch_size is not None:
        checks.count("microbatch_size", settings.microbatch_size)
    if settings.moving_average is not None:
        MovingAverage(settings.moving_average)
    if settings.validate:
        refuse_overlap(Population(task.test, task.test_units), population)
    model, optimizer, plan, policy, decay, *_ = stand_in
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if (prospects := assess_run(plan, policy, trained, optimizer, decays=decay is not None)).verdict == "hopeless":
        prospects.warn()


def _prepared(task: Task, settings: Settings, checkpoints: Checkpoints | None) -> Prepared:
    population, provenance = settings.population(task), task.provenance
    model, optimizer, plan, policy, decay, budget, share = configure(task, settings, population)
    if task.settled is not None and task.settled.terms is None:
        provenance = replace(provenance, not_covered=(*provenance.not_covered, _DRAFT))
    ranks = _ranks(settings, model)
    check_settled(task, plan, settings, population, ranks)
    if settings.clip is not None:
        provenance = replace(provenance, threshold_choice="fixed before training: chosen by the user")
    resolved = RunPlan(
        plan=plan,
        population=population,
        ranks=ranks,
        shard=share,
        requested_epsilon=budget["epsilon"],
        requested_noise_multiplier=budget["noise_multiplier"],
        learned=task.settled.learned if task.settled else None,
        finish=finish_of(task),
    )
    options = TrainingOptions(
        clip=policy,
        scheduler=decay,
        moving_average=settings.moving_average,
        validation=validation_for(task, settings, model),
        diagnostics=terms.diagnostics_from(settings.diagnostics),
        ledger=settings.ledger,
        init_from=settings.init_from,
        checkpoints=checkpoints,
        microbatch_size=settings.microbatch_size,
        provenance=provenance,
        insecure_seed=settings.insecure_seed,
    )
    training = PrivateTraining.from_plan(model, optimizer, task.loss, resolved, options)
    training.warn_if_infeasible()
    check_resumed_rate(optimizer, settings.learning_rate)
    return Prepared(model, optimizer, training, task)


def finish_of(task: Task) -> Finish | None:
    finishing = task.finishing
    if finishing is None:
        return None
    blind = replace(task, test=None, test_units=None, test_groups=None)
    return lambda queries, model: finishing.finish(queries, blind, model)


def ranks_of(task: Task, settings: Settings) -> Ranks:
    """The processes that will train `task` together. Joining them takes a model, whose device picks the backend."""
    if launched_ranks() == 1:
        return Ranks()
    return _ranks(settings, task.build(usable_device(settings.device))[0])


def _ranks(settings: Settings, model: nn.Module) -> Ranks:
    return Ranks() if settings.parallel == "off" else join_ranks(next(model.parameters()).device)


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


def check_resumed_rate(optimizer: Optimizer, wanted: float | None) -> None:
    """A checkpoint brings back its own learning rate, which must not silently replace one that was asked for."""
    group = optimizer.param_groups[0]
    if wanted is not None and (saved := group.get("initial_lr", group["lr"])) != wanted:
        raise SettingError(
            f"learning_rate is {float(wanted)!r} here, but {saved!r} in the checkpoint. "
            "Resume with the settings that the run began with."
        )


def override(optimizer: Optimizer, key: str, value: float | None) -> None:
    if value is None:
        return
    for group in optimizer.param_groups:
        if key not in group:
            raise SettingError(f"{type(optimizer).__name__} has no {key}. Leave it out of the recipe.")
        group[key] = value
