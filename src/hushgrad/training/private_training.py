"""`PrivateTraining`: resolves a user's settings into a plan, and builds the run of DP-SGD from it."""

import json
from typing import Self

from torch import nn
from torch.optim import LBFGS, Adafactor, Optimizer, SparseAdam

from hushgrad import checks
from hushgrad.accounting import Ledger, Plan
from hushgrad.accounting.plan import NOISE_OPTIONS
from hushgrad.accounting.reserves import FINISHING
from hushgrad.aliases import FilePath, JsonObject, UserData
from hushgrad.data import Population
from hushgrad.data.records import Columns
from hushgrad.data.units import UnitIds
from hushgrad.errors import SettingError
from hushgrad.evaluation.validation import Validation, as_validation
from hushgrad.gradients import ClippedGradient
from hushgrad.gradients.bounds import ClipPolicy, as_policy
from hushgrad.gradients.passes import Loss
from hushgrad.mechanism import Diagnostics, NoisedLoss
from hushgrad.mechanism.assumptions import Provenance, unit_for
from hushgrad.mechanism.queries import Queries
from hushgrad.training import sharding
from hushgrad.training.checkpoint import Checkpoints
from hushgrad.training.diagnostics import Findings
from hushgrad.training.distributed import Ranks, join_ranks
from hushgrad.training.dpsgd import DPSGD
from hushgrad.training.finishing import TaskQueries, ask_about
from hushgrad.training.layout import Layout, is_fully_sharded
from hushgrad.training.optimizer import OptimizerStep, Scheduler
from hushgrad.training.plan import OpenedLedger, RunPlan, TrainingOptions, diagnostics_from, open_ledger, side_releases
from hushgrad.training.resume_key import central_settings, digest, refuse_difference
from hushgrad.training.run import Run, tensors_of


class PrivateTraining(Run):
    """Trains `model` with `optimizer` by DP-SGD. Neither is wrapped, replaced or hooked.

    Call `fit`, or take the steps with `for step in run`. Below, N is the number of units.

    Args:
        model: The module to train, in place. Under `torchrun`, it may be sharded by `fully_shard`.
        optimizer: Built from the model's parameters. It is given only noised gradients.
        data: A tuple or dict of tensors with one row per example, or a map-style dataset. A `DataLoader` or a sampler
            is refused, since the guarantee holds only for batches that Hushgrad draws.
        loss: `loss(model, batch)`, ordinary batch code that returns one loss per example.
        epsilon: The budget of the whole run. Give this or `noise_multiplier`.
        noise_multiplier: The noise's standard deviation over the clipping norm. Give this or `epsilon`.
        delta: Below 1 / N. By default 1e-5, or 1 / (10 N) if that is smaller.
        epochs: The expected passes over the units, by default 20. Give this or `steps`.
        steps: The number of optimizer steps, by default `epochs * N / batch_size`, rounded up.
        batch_size: The expected units in a batch, by default N / 30 kept within 64 to 4096. Large batches dilute the
            noise, and cost no more memory.
        clip: The clipping norm, an L2 bound on each unit's gradient from 1e-12 to 1e12; or a policy such as
            `hg.AdaptiveClip()`.
        units: An id for each example, a field's name, or an `hg.Units`. By default each example is a unit.
        dataset_size: A public figure to use for N, which keeps the true size private.
        adjacency: "zero-out" by default, "add-remove" with `dataset_size`, or "replace".
        sampling: "poisson", or "fixed" for batches of exactly `batch_size` units, which cost far more.
        noise: "gaussian", or "correlated" for noise of which each step takes back a part. That helps runs with small
            batches or few epochs, at a higher learning rate. Units then take turns, and must keep their order.
        views: How many times to read each example, for augmentation. The gradients are averaged before clipping.
        scheduler: A learning-rate scheduler, stepped after every step.
        moving_average: The decay, such as 0.99, of a moving average of the weights, which the run then ends with.
        validation: Held-out data or an `hg.Validation`, to stop early and keep the best weights.
        diagnostics: True or an `hg.Diagnostics`, to release noised figures about the loss and the clipping; or an
            `hg.NoisedLoss` for the loss alone.
        ledger: An `hg.Ledger` or its path. The whole plan is charged before the first step.
        init_from: An earlier release on the same people, whose weights and spend this run takes over.
        checkpoints: A path or an `hg.Checkpoints`, to save the run as it goes.
        parallel: Under `torchrun`, whether the ranks hold the same data: "auto", "replicated", "sharded" or "off".
        microbatch_size: The most examples to run at once; by default chosen to bound memory. It affects only memory
            and speed.
        workers: Processes that read a map-style dataset ahead of time. Each holds up to two whole batches.
        provenance: What the guarantee should say of things that the library cannot see.
        insecure_seed: Makes sampling, noise and dropout repeatable, and the guarantee void.

    Attributes:
        population: The data, by unit.

    Raises:
        SettingError: A setting is out of range, or does not go with another.
        DataError: The data is empty, or of a kind that batches cannot be drawn from.
        ModelError: The model or the loss could carry data past the clipping.
        BudgetExceeded: The ledger has no room for the run.
    """

    algorithm: DPSGD

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        data: UserData,
        loss: Loss,
        *,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        delta: float | None = None,
        epochs: float | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        clip: float | ClipPolicy = 1.0,
        units: UnitIds = None,
        dataset_size: int | None = None,
        adjacency: str | None = None,
        sampling: str = "poisson",
        noise: str = "gaussian",
        views: int = 1,
        scheduler: Scheduler | None = None,
        moving_average: float | None = None,
        validation: Validation | UserData = None,
        diagnostics: bool | Diagnostics | NoisedLoss | None = None,
        ledger: Ledger | FilePath | None = None,
        init_from: FilePath | None = None,
        checkpoints: Checkpoints | FilePath | None = None,
        parallel: str = "auto",
        microbatch_size: int | None = None,
        workers: int = 0,
        provenance: Provenance = Provenance(),  # noqa: B008
        insecure_seed: int | None = None,
    ) -> None:
        options = TrainingOptions(
            clip=as_policy(clip),
            scheduler=scheduler,
            moving_average=moving_average,
            validation=None if validation is None else as_validation(validation),
            diagnostics=diagnostics_from(diagnostics),
            ledger=ledger,
            init_from=init_from,
            checkpoints=checkpoints,
            microbatch_size=microbatch_size,
            workers=workers,
            provenance=provenance,
            insecure_seed=insecure_seed,
        )
        population = Population(data, units, views)
        optimizing = OptimizerStep(optimizer, scheduler)
        alone = checks.choice("parallel", parallel, sharding.MODES) == "off"
        ranks = Ranks() if alone else join_ranks(optimizing.device())
        layout, engine = _engine_for(model, loss, optimizer, ranks, options)
        shard = sharding.shard_of(population, ranks, parallel)
        opened = open_ledger(ledger, ranks)
        plan = Plan.resolve(
            shard.size,
            epsilon=epsilon,
            noise_multiplier=noise_multiplier,
            delta=delta,
            epochs=epochs,
            steps=steps,
            batch_size=batch_size,
            dataset_size=dataset_size,
            adjacency=opened.adjacency if adjacency is None else adjacency,
            sampling=sampling,
            noise=checks.choice("noise", noise, NOISE_OPTIONS),
            **side_releases(options.validation),
        )
        resolved = RunPlan(
            plan=plan,
            population=population,
            ranks=ranks,
            shard=shard,
            requested_epsilon=epsilon,
            requested_noise_multiplier=noise_multiplier,
            requested_noise=noise,
        )
        self._build(model, layout, engine, optimizing, resolved, options, opened)
        self._warn_if_infeasible()

    @classmethod
    def from_plan(
        cls, model: nn.Module, optimizer: Optimizer, loss: Loss, resolved: RunPlan, options: TrainingOptions
    ) -> Self:
        """Return the run of a plan that is resolved already, as a task's is.

        It gives no warning of a run that is unlikely to learn: ask `feasibility`.
        """
        layout, engine = _engine_for(model, loss, optimizer, resolved.ranks, options)
        optimizing = OptimizerStep(optimizer, options.scheduler)
        run = cls.__new__(cls)
        run._build(model, layout, engine, optimizing, resolved, options, open_ledger(options.ledger, resolved.ranks))
        return run

    def _build(
        self,
        model: nn.Module,
        layout: Layout,
        engine: ClippedGradient,
        optimizing: OptimizerStep,
        resolved: RunPlan,
        options: TrainingOptions,
        opened: OpenedLedger,
    ) -> None:
        self.population = resolved.population
        ranks = resolved.ranks
        unit = unit_for(resolved.population, opened.unit)
        settings = central_settings(resolved, options, optimizing, unit)
        if ranks.size > 1:
            _refuse_unlike_ranks(resolved, settings, model, optimizing, options)
        algorithm = DPSGD(model, engine, optimizing, resolved, options, layout)
        validation_units = None if algorithm.validator is None else algorithm.validator.size
        settings["the number of validation units"] = ranks.on_rank_zero(lambda: validation_units)
        algorithm.dry_run()

        def ask() -> JsonObject:
            assert resolved.finish is not None
            plan = algorithm.plan
            queries = Queries(resolved.population, plan.reserve(FINISHING), plan.size, options.insecure_seed)
            return ask_about(model, resolved.finish, queries)

        seed = None if options.insecure_seed is None else digest([options.insecure_seed, settings])
        super().__init__(
            algorithm,
            algorithm.guarantee(unit, seed),
            settings,
            ranks=ranks,
            layout=layout,
            ledger=opened.ledger,
            checkpoints=options.checkpoints,
            init_from=options.init_from,
            queries=TaskQueries(resolved.learned, None if resolved.finish is None else ask),
        )

    @property
    def plan(self) -> Plan:
        """The run's public constants, with the noise that was calibrated."""
        return self.algorithm.plan

    @property
    def batch_size(self) -> int:
        """The expected number of units in a batch, which the noised sum is divided by."""
        return self.plan.batch_size

    @property
    def noise_multiplier(self) -> float:
        """The standard deviation of each step's fresh noise, over the clipping norm."""
        return self.plan.noise_multiplier

    @property
    def validation(self) -> list[JsonObject]:
        """Each validation check's `steps` and noised `score`, and whether it is the `best`. Only rank 0 has them."""
        return self.algorithm.validation_history()

    @property
    def diagnostics(self) -> Findings | None:
        """What the private diagnostics show so far, if there are any. The guarantee covers it."""
        return self.algorithm.diagnostics()


def _engine_for(
    model: nn.Module, loss: Loss, optimizer: Optimizer, ranks: Ranks, options: TrainingOptions
) -> tuple[Layout, ClippedGradient]:
    """Return how the ranks hold `model`, and its engine."""
    layout = Layout()
    if is_fully_sharded(model):
        from hushgrad.training.fsdp import ShardedLayout  # FSDP is slow to import.

        _refuse_what_needs_a_whole_model(optimizer, options)
        layout = ShardedLayout(model, ranks)
    with layout.gathering("check the model"):
        return layout, ClippedGradient(model, loss, clip=options.clip, microbatch_size=options.microbatch_size)


def _refuse_what_needs_a_whole_model(optimizer: Optimizer, options: TrainingOptions) -> None:
    refusals = {
        "validation": (options.validation is not None, "Score public data in `for step in run:`, on every rank"),
        "hg.Diagnostics": (isinstance(options.diagnostics, Diagnostics), "Use hg.NoisedLoss"),
        "init_from": (options.init_from is not None, "Load the weights before sharding, and use one ledger for both"),
        type(optimizer).__name__: (isinstance(optimizer, LBFGS | SparseAdam | Adafactor), "Use AdamW or SGD"),
    }
    for name, (is_used, remedy) in refusals.items():
        if is_used:
            raise SettingError(f"{name} does not work with a model that fully_shard has sharded. {remedy}.")


def _refuse_unlike_ranks(
    resolved: RunPlan, settings: JsonObject, model: nn.Module, optimizing: OptimizerStep, options: TrainingOptions
) -> None:
    """Refuse ranks that would not take the same steps."""
    layout = [[list(tensor.shape), str(tensor.dtype), tensor.requires_grad] for tensor in tensors_of(model)]
    own = {
        **settings,
        # Tensors are never read ahead, and ranks that read ahead unequally would come to draw different batches.
        "workers": 0 if isinstance(resolved.population.records, Columns) else options.workers,
        "the learning rate": [float(group.get("lr") or 0) for group in optimizing.optimizer.param_groups],
        "the model's layout": digest(layout),
        "insecure_seed": options.insecure_seed,
    }
    first, *others = map(json.loads, resolved.ranks.gather(json.dumps(own).encode()))
    remedy = "Give every rank the same settings, or parallel='off' for separate runs."
    for rank, theirs in enumerate(others, 1):
        refuse_difference(first, theirs, where=f"on rank {rank}", remedy=remedy)
