"""Real private runs, with and without some units, in which each unit's contribution to each step is measured.

A unit is measured whether or not the step draws it. What is kept is its level, as `levels` defines it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.accounting import Plan
from hushgrad.analysis.experiments.internals import NormEngine, count_fraction, optimizer_filter, seeded
from hushgrad.analysis.experiments.measures import ACCURACY, MAX_GROUPS, RecordSubset, measure_for
from hushgrad.analysis.experiments.output import Progress, describe_clipping
from hushgrad.analysis.experiments.parallel_runs import run_all
from hushgrad.analysis.experiments.runs import RunSetup, StartedRun, is_finite, set_learning_rate
from hushgrad.analysis.instances import update_rules
from hushgrad.analysis.instances.levels import to_levels
from hushgrad.analysis.instances.one_step import Direction
from hushgrad.data import Population
from hushgrad.data.units import UnitBatch
from hushgrad.devices import in_float64
from hushgrad.errors import DivergedError
from hushgrad.evaluation.exact import score_examples
from hushgrad.gradients.bounds import Bound, FlatClip, as_policy
from hushgrad.mechanism import PerLayerClip
from hushgrad.randomness import Keystream
from hushgrad.tasks import Settings, Task

_CLIP_FACTORS = 0.25, 4.0


class ContributionMeter:
    """Measures the units of `population` at the present weights and clipping norm of `run`, without disturbing it.

    Everything that a step releases is divided by the sensitivity that its noise is scaled to. Whatever the policy, the
    noise is then the multiplier in every coordinate, and a unit's contribution has a size of at most 1.

    Attributes:
        used_randomness: Whether any measurement so far rested on a random draw, as with dropout, augmentation or a cap.
    """

    def __init__(self, run: StartedRun, task: Task, settings: Settings, population: Population, plan: Plan) -> None:
        policy = settings.policy(task.recipe)
        self._run = run
        self._population = population
        self._engine = NormEngine(run.model, task.loss, clip=policy, microbatch_size=settings.microbatch_size)
        self._engine.expect(plan.batch_size, population)
        self._held = optimizer_filter(run.optimizer)
        self._stream = Keystream(settings.insecure_seed, "instances")
        self.used_randomness = population.units is not None and population.units.cap is not None
        # Adaptive clipping's count takes this fraction of each step, and even the smallest gradient votes in it.
        self._count_fraction = count_fraction(policy, plan)

    def levels(self, units: Tensor) -> np.ndarray:
        """Return the level of each unit's contribution to the coming step."""
        return to_levels(self.sizes(units))

    def sizes(self, units: Tensor) -> np.ndarray:
        """Return the length of each unit's contribution to the coming step, from 0 to 1."""
        norms, bound = self._norms(units)
        clipped = norms * bound.scales(norms) / norms.new_tensor(self._sensitivities(bound))
        return (clipped.square().sum(1) * (1 - self._count_fraction) + self._count_fraction).sqrt().numpy()

    def varies(self, units: Tensor) -> bool:
        """Return whether two measurements differ, which shows randomness from a generator that is not known."""
        return not torch.allclose(self._norms(units)[0], self._norms(units)[0], rtol=1e-3)

    def summed(self, units: Tensor) -> Tensor:
        """Return the sum of the units' contributions, as one vector."""
        with self._batch_of(units) as batch:
            total = self._engine.of_batch(batch, self._held)
        sensitivities = self._sensitivities(total.bound)
        for name, part in total.gradients.items():
            part.mul_(math.sqrt(1 - self._count_fraction) / sensitivities[total.bound.column(name)])
        votes = (self._engine.sensitivity - total.norms).sign().nansum(0, keepdim=True)
        return torch.cat([total.flat, votes * math.sqrt(self._count_fraction)]).cpu()

    def _norms(self, units: Tensor) -> tuple[Tensor, Bound]:
        with self._batch_of(units) as batch:
            parameters = self._engine.trained(self._held)
            # A rare augmentation seldom changes a gradient, but always moves its generator.
            detector = self._engine.draw_detector(self._population.records, next(iter(parameters.values())).device)
            norms, bound = self._engine.norms(batch, parameters)
            self.used_randomness |= detector.drew()
        # As in training, a gradient that is not finite counts as zero.
        return norms.cpu().double().nan_to_num(nan=0.0, posinf=1e100), bound

    def _sensitivities(self, bound: Bound) -> list[float]:
        policy = self._run.clip()
        return policy.noise_sensitivities(bound) or [policy.sensitivity] * len(bound.limits)

    @contextmanager
    def _batch_of(self, units: Tensor) -> Iterator[UnitBatch]:
        self._engine.clip = self._run.clip()
        # A pass advances spectral norm's vectors, which must move only with the run's own steps.
        kept = [(buffer, buffer.clone()) for buffer in self._run.model.buffers() if self._engine.has_spectral_norm]
        yield self._population.batch(units, self._stream)
        for buffer, value in kept:
            buffer.copy_(value)


Watcher = Callable[[int, ContributionMeter], None]
"""Called before each step, with its index and the run's meter."""


class Trace:
    """A `Watcher` that keeps the levels of `units` at the steps `measured`, as `levels` (measured, units)."""

    def __init__(self, units: np.ndarray, measured: np.ndarray) -> None:
        self._units = torch.from_numpy(units)
        self._row_of_step = {step: at for at, step in enumerate(measured.tolist())}
        self.levels = np.empty((len(measured), len(units)), dtype=np.uint8)

    def __call__(self, step: int, meter: ContributionMeter) -> None:
        if step in self._row_of_step:
            self.levels[self._row_of_step[step]] = meter.levels(self._units)


@dataclass(frozen=True)
class MeasuredTrainer:
    """Trains a task privately, and lets watchers measure units before each step.

    `population` is all the data, which can be measured whether or not `task` trains on all of it.
    """

    task: Task
    settings: Settings
    population: Population
    learning_rate: float | None

    @property
    def plan(self) -> Plan:
        """The sampling rate, steps and noise of these settings."""
        size = len(self.population)
        return Plan.resolve(size, **self.settings.plan_arguments(self.task.recipe, size))

    @classmethod
    def pinned(
        cls, task: Task, settings: Settings, population: Population, plan: Plan, rate: float | None
    ) -> "MeasuredTrainer":
        """Return a trainer whose sampling rate, steps and noise stay those of `plan`, whatever data is left out."""
        fixed = replace(
            settings,
            epsilon=None,
            noise_multiplier=plan.noise_multiplier,
            delta=plan.delta,
            epochs=None,
            steps=plan.steps,
            batch_size=plan.batch_size,
            dataset_size=plan.size,
        )
        return cls(task, fixed, population, rate)

    def without(self, units: np.ndarray) -> "MeasuredTrainer":
        """Return a trainer that leaves `units` out of training, and can still measure them."""
        whole = self.population
        owners = self.population.unit_of_each
        rows = np.flatnonzero(~np.isin(owners, units))
        kept = None if whole.units is None else replace(whole.units, ids=owners[rows], name=whole.unit)
        return replace(self, task=replace(self.task, data=RecordSubset(whole.records, rows), units=kept, groups=None))

    def start(self, seed: int) -> tuple[StartedRun, ContributionMeter]:
        """Return a run before its first step, and a meter for it."""
        run = RunSetup(name="", task=self.task, settings=self.settings).start(seed)
        set_learning_rate(run, self.learning_rate)
        return run, ContributionMeter(
            run, self.task, replace(self.settings, insecure_seed=seed), self.population, self.plan
        )

    def train(self, seed: int, *watchers: Watcher) -> nn.Module:
        """Train one run, calling each watcher before each step, and return the model.

        Raises:
            DivergedError: If training diverges. Weights that are not finite give no gradient, and would seem to leak
                nothing.
        """
        with seeded(replace(self.settings, insecure_seed=seed)):
            run, meter = self.start(seed)
            for step in range(run.length):
                for watcher in watchers:
                    watcher(step, meter)
                next(run.steps)
            next(run.steps, None)
        if not is_finite(run.model):
            raise DivergedError("Training diverged: the weights are not finite.")
        return run.model


@dataclass(frozen=True, kw_only=True)
class InstanceDesign:
    """What the analysis trains and measures. A unit is an index into the population.

    Attributes:
        studied: The units whose leakage is measured in every run.
        forgotten: The units of deletion requests.
        seeds: The seeds of the runs on all the data.
        runs_without: How many of those seeds are also trained without the units.
        measured: The steps at which the studied and forgotten units are measured.
        refreshed: The steps at which the first run measures every unit.
        order: The Renyi order.
        compare: Whether to train with less noise and other clipping norms as well.
        plain_sgd: Whether the optimizer's steps are proportional to the gradient.
    """

    plan: Plan
    studied: np.ndarray
    forgotten: np.ndarray
    seeds: range
    runs_without: int
    measured: np.ndarray
    refreshed: np.ndarray
    order: float
    compare: bool
    plain_sgd: bool


@dataclass(frozen=True, kw_only=True)
class Variation:
    """One setting's run on all the data, first seed. `levels` is (measured, studied), or None if it diverged."""

    name: str
    noise_multiplier: float
    levels: np.ndarray | None
    test: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """What the runs showed.

    Attributes:
        studied: The studied units' levels (runs, measured, units), by direction. A direction without runs is absent.
        forgotten: The same for the units of deletion requests.
        everyone: The levels (refreshed, units) of all the units in the first run.
        batches: Sums of sampled batches at the first run's last step, or None if the model is too large.
        right: For each studied unit, the fraction of its examples that the runs with it classify correctly.
        labels: Each example's class.
        random: Whether measuring any unit in the first run rested on a draw, as with dropout or augmentation.
    """

    studied: dict[Direction, np.ndarray]
    forgotten: dict[Direction, np.ndarray]
    everyone: np.ndarray
    batches: update_rules.BatchSums | None
    variations: list[Variation]
    right: np.ndarray | None
    labels: np.ndarray | None
    random: bool


class _FirstRunWatcher:
    """Takes the measurements that only the first run makes. It comes after the traces, to learn of all their draws."""

    def __init__(self, design: InstanceDesign, size: int) -> None:
        self._design = design
        self._size = size
        self.batches: update_rules.BatchSums | None = None
        self.random = False

    def __call__(self, step: int, meter: ContributionMeter) -> None:
        design = self._design
        units = torch.from_numpy(self._design.studied)
        if step in (0, design.plan.steps - 1):
            self.random = meter.used_randomness or self.random or meter.varies(torch.arange(self._size))
        if step == design.plan.steps - 1:
            count = update_rules.batch_count(design.order)
            some = design.studied[: update_rules.MAX_RECORDS]
            if len(meter.summed(units[:1])) * (count + len(some)) <= update_rules.MAX_VALUES:
                others = np.setdiff1d(np.arange(self._size), design.studied)
                self.batches = _sample_batches(meter, others, some, design.plan.sample_rate, count)


class _RunWith(NamedTuple):
    """What a run on all the data showed. `levels` is (measured, studied and forgotten units)."""

    levels: np.ndarray
    right: np.ndarray | None


class _FirstRun(NamedTuple):
    """What the first run on all the data showed. The fields after `variation` are those of `Measurements`."""

    run: _RunWith
    variation: Variation
    everyone: np.ndarray
    batches: update_rules.BatchSums | None
    labels: np.ndarray | None
    random: bool


def measure_runs(trainer: MeasuredTrainer, design: InstanceDesign, tell: Progress) -> Measurements:
    """Train every run of `design`, and return what was measured in them."""
    runs = _Runs(trainer, design, tell)
    left_out = {"the records": design.studied}
    left_out |= {f"request {number}": unit for number, unit in enumerate(design.forgotten[:, None], 1)}
    others = _comparison_trainers(trainer, design) if design.compare else {}
    jobs: list[Callable[[], Any]] = [runs.first]
    jobs += [partial(runs.with_all, index) for index in range(1, len(design.seeds))]
    for name, units in left_out.items():
        jobs += [partial(runs.without, units, name, index) for index in range(design.runs_without)]
    jobs += [partial(runs.varied, name, other) for name, other in others.items()]
    results = iter(run_all(jobs, trainer.task))

    first: _FirstRun = next(results)
    with_all: list[_RunWith] = [first.run, *islice(results, len(design.seeds) - 1)]
    levels = np.stack([run.levels for run in with_all])
    count = len(design.studied)
    studied: dict[Direction, np.ndarray] = {"add": levels[..., :count]}
    forgotten: dict[Direction, np.ndarray] = {"add": levels[..., count:]}
    if design.runs_without:
        studied["remove"], *requests = (np.stack(list(islice(results, design.runs_without))) for _ in left_out)
        if requests:
            forgotten["remove"] = np.concatenate(requests, 2)
    return Measurements(
        studied=studied,
        forgotten=forgotten,
        everyone=first.everyone,
        batches=first.batches,
        variations=[first.variation, *results],
        right=None if first.run.right is None else np.mean(np.array([run.right for run in with_all]), 0),
        labels=first.labels,
        random=first.random,
    )


@dataclass(frozen=True)
class _Runs:
    """The kinds of run in a design. An `index` is that of a seed."""

    trainer: MeasuredTrainer
    design: InstanceDesign
    tell: Progress

    def first(self) -> _FirstRun:
        trainer = self.trainer
        population = trainer.population
        everyone = Trace(np.arange(len(population)), self.design.refreshed)
        watcher = _FirstRunWatcher(self.design, len(population))
        run, model = self._train_with_all(0, everyone, watcher)
        labels = score_examples(trainer.task, model, population.records).labels if trainer.task.groups is None else None
        if labels is not None and len(np.unique(labels)) > MAX_GROUPS:
            labels = None
        variation = _variation("As given", trainer, run.levels[:, : len(self.design.studied)], model)
        return _FirstRun(run, variation, everyone.levels, watcher.batches, labels, watcher.random)

    def with_all(self, index: int) -> _RunWith:
        return self._train_with_all(index)[0]

    def without(self, units: np.ndarray, name: str, index: int) -> np.ndarray:
        self.tell(f"run {index + 1} of {self.design.runs_without} without {name}")
        trace = Trace(units, self.design.measured)
        self.trainer.without(units).train(self.design.seeds[index], trace)
        return trace.levels

    def varied(self, name: str, other: MeasuredTrainer) -> Variation:
        self.tell(name.lower())
        trace = Trace(self.design.studied, self.design.measured)
        try:
            model = other.train(self.design.seeds[0], trace)
        except DivergedError:  # Too little noise or too large a clipping norm may, which is itself a finding.
            return _variation(name, other, None, None)
        return _variation(name, other, trace.levels, model)

    def _train_with_all(self, index: int, *watchers: Watcher) -> tuple[_RunWith, nn.Module]:
        design = self.design
        self.tell(f"run {index + 1} of {len(design.seeds)} with the records")
        trace = Trace(np.concatenate([design.studied, design.forgotten]), design.measured)
        model = self.trainer.train(design.seeds[index], trace, *watchers)
        return _RunWith(trace.levels, _fraction_correct(self.trainer, model, design.studied)), model


def _comparison_trainers(trainer: MeasuredTrainer, design: InstanceDesign) -> dict[str, MeasuredTrainer]:
    settings = trainer.settings
    rate = trainer.learning_rate
    quieter = replace(settings, noise_multiplier=design.plan.noise_multiplier / 2)
    others = {"Half the noise": replace(trainer, settings=quieter)}
    policy = settings.policy(trainer.task.recipe)
    # An adaptive clipping norm forgets where it began, and an automatic one is only a learning rate.
    if not isinstance(policy, FlatClip | PerLayerClip):
        return others
    for factor in _CLIP_FACTORS:
        scaled = as_policy(policy.sensitivity * factor)
        if isinstance(policy, PerLayerClip):
            bounds = policy.bounds
            named = None if isinstance(bounds, float) else {name: factor * each for name, each in bounds.items()}
            scaled = replace(policy, bounds=named or scaled.sensitivity)
        # SGD's steps and their noise grow with the clipping norm, so this keeps both as they were.
        own_rate = rate / factor if rate is not None and design.plain_sgd else rate
        changed = replace(settings, clip=scaled, clipping=None)
        others[describe_clipping(scaled).capitalize()] = replace(trainer, settings=changed, learning_rate=own_rate)
    return others


def _variation(name: str, trainer: MeasuredTrainer, levels: np.ndarray | None, model: nn.Module | None) -> Variation:
    task = trainer.task
    test = {}
    if model is not None and task.test is not None:
        scores = score_examples(task, model, Population(task.test).records)
        scores = scores.of(scores.labelled)
        if len(scores.loss):
            measures = [measure_for(task, scores)]
            if scores.right is not None:
                measures.append(ACCURACY)
            test = {measure.key: measure.of(scores) for measure in measures}
    return Variation(name=name, noise_multiplier=trainer.plan.noise_multiplier, levels=levels, test=test)


def _fraction_correct(trainer: MeasuredTrainer, model: nn.Module, units: np.ndarray) -> np.ndarray | None:
    owners = trainer.population.unit_of_each
    rows = np.flatnonzero(np.isin(owners, units))
    right = score_examples(trainer.task, model, RecordSubset(trainer.population.records, rows)).right
    return None if right is None else np.bincount(owners[rows], right)[units] / np.bincount(owners[rows])[units]


def _sample_batches(
    meter: ContributionMeter, others: np.ndarray, records: np.ndarray, rate: float, count: int
) -> update_rules.BatchSums:
    """Draw `count` Poisson batches from `others`, and return the inner products of their sums and of `records`."""
    batches = [torch.from_numpy(others)[torch.rand(len(others), dtype=torch.float64) < rate] for _ in range(count)]
    sums = torch.stack([meter.summed(units) for units in (*batches, *torch.from_numpy(records)[:, None])])
    # Updates that look alike cancel in the exponents, so their products need double precision.
    gram = sum(part @ part.T for part in map(in_float64, sums.split(1 << 16, 1)))
    return update_rules.BatchSums(torch.as_tensor(gram).cpu().numpy(), np.array([len(batch) for batch in batches]))
