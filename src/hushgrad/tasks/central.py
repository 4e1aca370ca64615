"""A central run of a task, resolved: its data, its plan, and the model and optimizer that will follow the plan."""

import warnings
from dataclasses import replace

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from hushgrad import checks
from hushgrad.accounting import Plan
from hushgrad.data import Population
from hushgrad.errors import SettingError, UtilityWarning
from hushgrad.evaluation.overlap import refuse_overlap
from hushgrad.feasibility import Assessment, assess_run
from hushgrad.mechanism import GradientMechanism
from hushgrad.mechanism.events import check_noise_suits
from hushgrad.tasks.calibration.calibrator import ArrayCalibrator
from hushgrad.tasks.fitting import check_borrowed, check_fitted
from hushgrad.tasks.optimizers import check_resumed_rate, clip_for_learning_rate, linear_decay, override
from hushgrad.tasks.plan import check_finishing_reserve, resolve_plan, validation_for
from hushgrad.tasks.settings import Settings, usable_device
from hushgrad.tasks.task import MapsWeights, Task
from hushgrad.training import Checkpoints, PrivateTraining, sharding
from hushgrad.training.averaging import MovingAverage
from hushgrad.training.distributed import Ranks, join_ranks, launched_ranks
from hushgrad.training.divergence import check_optimizer, trained_weights
from hushgrad.training.finishing import Finish
from hushgrad.training.layout import is_fully_sharded
from hushgrad.training.plan import RunPlan, TrainingOptions, diagnostics_from

_DRAFT = "the encoding that this analysis used, which is a draft: it was learned with noise, but never charged"
_SHARDS_UNCALIBRATED = (
    "No rank holds all the data, so the model will not be calibrated, and its probabilities may be far off. To "
    "calibrate it, give every rank the same records."
)


class ResolvedRun:
    """A central run of `task`, with all that `settings` leaves open taken from the task's recipe.

    Of the data, only the number of units goes into it, so making one costs no privacy. If the task is still raw, the
    plan is final and the model is a placeholder.

    Args:
        task: What to train.
        settings: What the user asked for.
        population: The task's units, if the caller has them already.
        plan: The plan, if it is resolved already, as it is once the task has been preprocessed.

    Attributes:
        model: A new model.
        optimizer: Its optimizer, with the run's learning rate.
        scheduler: The recipe's decay of that rate, if it has one.
        policy: The clipping policy.
        ranks: The processes that train together.
        shard: This rank's part of all the units.
        training: The run itself, from `build_training` on.
    """

    training: PrivateTraining
    scheduler: LambdaLR | None

    def __init__(
        self, task: Task, settings: Settings, population: Population | None = None, plan: Plan | None = None
    ) -> None:
        self.task = task
        self.settings = settings
        self.population = settings.population(task) if population is None else population
        check_borrowed(task, settings.init_from)
        settings.seed_torch()
        self.model, self.optimizer = _build(task, settings)
        self.policy = settings.policy(task.recipe)

        self.ranks = _join_ranks(settings, self.model)
        mode = checks.choice("parallel", settings.parallel, sharding.MODES)
        self.shard = sharding.shard_of(self.population, self.ranks, mode)
        is_sharded = self.shard.size != len(self.population)
        if is_sharded and task.preprocessing is None and isinstance(task.finishing, ArrayCalibrator):
            warnings.warn(_SHARDS_UNCALIBRATED, UtilityWarning, stacklevel=2)
            task = replace(task, finishing=None)
            self.task = task
        if is_sharded and (task.preprocessing is not None or task.finishing is not None):
            raise SettingError(
                "This task asks queries of all its data, which rank 0 must hold. Give every rank the same records."
            )
        self.plan = resolve_plan(task, settings, self.shard.size, self.ranks) if plan is None else plan
        check_noise_suits(self.plan, self.policy, diagnostics_from(settings.diagnostics))

        rate = task.recipe.learning_rate_for(self.plan, clip_for_learning_rate(self.policy, task.recipe.clip))
        if settings.learning_rate is not None:
            rate = checks.positive("learning_rate", settings.learning_rate)
        override(self.optimizer, "lr", rate)
        override(self.optimizer, "momentum", task.recipe.momentum)
        check_optimizer(self.optimizer)
        self.scheduler = linear_decay(self.optimizer, task.recipe, self.plan.steps)

    @property
    def mechanism(self) -> GradientMechanism:
        """What samples the batches of `training`, and adds its noise."""
        return self.training.algorithm.mechanism

    def after_preprocessing(self, fitted: Task, settings: Settings) -> "ResolvedRun":
        """Return the run of `fitted`, which is this run's task after its preprocessing, under the same plan."""
        check_finishing_reserve(fitted, self.plan.reserves)
        run = ResolvedRun(fitted, settings, plan=self.plan)
        if run.shard.size != self.shard.size:
            raise SettingError("apply must keep the task's rows and units, and give every rank the same records.")
        return run

    def feasibility(self) -> Assessment:
        """Return whether the run is likely to learn, without building it."""
        trained = trained_weights(self.model)
        return assess_run(
            self.plan, self.policy, trained, self.optimizer, decays=self.scheduler is not None, model=self.model
        )

    def check_options(self) -> None:
        """Refuse whatever `build_training` would, no matter what preprocessing learns."""
        settings = self.settings
        if settings.microbatch_size is not None:
            checks.count("microbatch_size", settings.microbatch_size)
        if settings.moving_average is not None:
            MovingAverage(settings.moving_average)
        if settings.validate:
            refuse_overlap(Population(self.task.test, self.task.test_units), self.population)

    def build_training(self, checkpoints: Checkpoints | None = None) -> PrivateTraining:
        """Build and return `training`, which resumes from `checkpoints` if they say so. Nothing is charged yet."""
        task = self.task
        settings = self.settings
        check_fitted(task, self.plan, settings, self.population, self.ranks)
        provenance = settings.provenance(task)
        if task.state == "draft":
            provenance = replace(provenance, not_covered=(*provenance.not_covered, _DRAFT))
        plan = RunPlan(
            plan=self.plan,
            population=self.population,
            ranks=self.ranks,
            shard=self.shard,
            requested_epsilon=settings.epsilon,
            requested_noise_multiplier=settings.noise_multiplier,
            requested_noise=settings.noise if isinstance(settings.noise, str) else None,
            learned=None if task.fitted is None else task.fitted.learned,
            finish=finishing_query(task),
        )
        options = TrainingOptions(
            clip=self.policy,
            scheduler=self.scheduler,
            moving_average=settings.moving_average,
            validation=validation_for(task, settings, self.model),
            diagnostics=diagnostics_from(settings.diagnostics),
            ledger=settings.ledger,
            init_from=settings.init_from,
            checkpoints=checkpoints,
            microbatch_size=settings.microbatch_size,
            provenance=provenance,
            insecure_seed=settings.insecure_seed,
        )
        self.training = PrivateTraining.from_plan(self.model, self.optimizer, task.loss, plan, options)
        check_resumed_rate(self.optimizer, settings.learning_rate)
        return self.training


def finishing_query(task: Task) -> Finish | None:
    """Return the task's query about the trained model, if it has one. It never sees the test data."""
    finisher = task.finishing
    if finisher is None:
        return None
    without_test = replace(task, test=None, test_units=None, test_groups=None)
    return lambda queries, model: finisher.finish(queries, without_test, model)


def ranks_of(task: Task, settings: Settings) -> Ranks:
    """Return the processes that will train `task`. Joining several takes a model, whose device picks the backend."""
    if launched_ranks() == 1:
        return Ranks()
    if settings.shard_model:
        return join_ranks(_device_for_shards(task, settings))
    model, _ = task.build(usable_device(settings.device))
    return _join_ranks(settings, model)


def _build(task: Task, settings: Settings) -> tuple[nn.Module, Optimizer]:
    """Return a new model of `task` and its optimizer. It is sharded if `settings` asks, and there are several ranks."""
    if not settings.shard_model or launched_ranks() == 1:
        model, optimizer = task.build(usable_device(settings.device))
        if is_fully_sharded(model) and not settings.shard_model:
            raise SettingError("The task's model is sharded by fully_shard. Train it with --shard-model.")
        return model, optimizer
    from hushgrad.training.fsdp_wrapping import sharded_model  # FSDP is slow to import.

    device = _device_for_shards(task, settings)
    if isinstance(task.model, MapsWeights):
        model = sharded_model(task.model.mapped, join_ranks(device), device).float()
    else:
        model = sharded_model(task.new_model, join_ranks(device), device)
    return model, task.new_optimizer(model)


def _device_for_shards(task: Task, settings: Settings) -> torch.device:
    """Return this rank's device, or refuse a run that cannot be sharded, before any model is made."""
    if task.asks_queries:
        raise SettingError(
            "--shard-model is for language models and task files. This source's preprocessing or calibration needs "
            "the whole model on one rank, so leave the option out."
        )
    others = {"--validate": settings.validate, "--diagnostics": settings.diagnostics, "--init-from": settings.init_from}
    for option, is_given in {**others, "--parallel off": settings.parallel == "off"}.items():
        if is_given:
            raise SettingError(f"--shard-model does not work with {option}. Leave one of them out.")
    return torch.device(usable_device(settings.device or task.device) or "cpu")


def _join_ranks(settings: Settings, model: nn.Module) -> Ranks:
    return Ranks() if settings.parallel == "off" else join_ranks(next(model.parameters()).device)
