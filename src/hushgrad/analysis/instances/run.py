"""`hg.instance_privacy`: checks the options, decides what to train and measure, and assembles the results."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch

from hushgrad import checks
from hushgrad.accounting import Guarantee, Plan, limits, rdp
from hushgrad.accounting.numerics import minimise
from hushgrad.analysis.experiments.estimates import SIGNIFICANCE
from hushgrad.analysis.experiments.input_checks import check_setting_names, check_task, refuse_shared_weights
from hushgrad.analysis.experiments.internals import seeded
from hushgrad.analysis.experiments.measures import MAX_GROUPS
from hushgrad.analysis.experiments.output import describe_clipping, progress_printer
from hushgrad.analysis.experiments.release_guarantee import release_guarantee
from hushgrad.analysis.experiments.runs import learning_rate_of
from hushgrad.analysis.instances import update_rules
from hushgrad.analysis.instances.measurement import InstanceDesign, MeasuredTrainer, Measurements, measure_runs
from hushgrad.analysis.instances.one_step import DIRECTIONS, divergence
from hushgrad.analysis.instances.report import InstancePrivacy
from hushgrad.analysis.instances.results import InstanceProtocol
from hushgrad.analysis.instances.statistics import LeakageStatistics, group_leakage
from hushgrad.data import Population
from hushgrad.data.units import labels_of
from hushgrad.errors import DataError, DivergedError, SettingError, UtilityWarning
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.central import ResolvedRun
from hushgrad.tasks.fitting import steps_alone
from hushgrad.tasks.settings import usable_device

RecordId = int | str
"""A unit's id, or a row where each example is a unit."""

MAX_RUNS = 100_000
MAX_REQUESTS = 20
MAX_STEPS = 200_000
MAX_VALUES = 2**30

MIN_ORDER = 1.25
MAX_ORDER = 256.0

_DEFAULT_MAX_RECORDS = 500
_DEFAULT_ONE_IN = 10

# Measuring this many examples takes seconds on a small model, so small data is measured at every step.
_FREE_READS = 3_000_000


def instance_privacy(
    task: Task,
    *,
    epsilon: float | None = None,
    records: int | Iterable[RecordId] | None = None,
    runs: int = 10,
    order: float | None = None,
    p: float | None = None,
    every: int = 1,
    interpolate: bool = False,
    refreshes: int | None = None,
    forget: Iterable[RecordId] = (),
    tolerance: float = 1.0,
    compare: bool = True,
    progress: bool = True,
    **settings: Any,
) -> InstancePrivacy:
    """Train `task` with and without some records, and measure how much each one leaks.

    A record is a unit, named by its id, or by its row where each example is a unit.

    Args:
        task: What to train.
        epsilon: The budget of each training. Give this or `noise_multiplier`.
        records: How many to study, drawn at random, or which. By default a tenth of the data, and at most 500.
        runs: The number of trainings. Half are on all the data, for "add", and half without the studied records, for
            "remove".
        order: The Renyi order. By default the one that decides the worst case's epsilon.
        p: The composition theorem's free parameter, by default three times the steps.
        every: Measure the studied records at one step in this many. The other steps are charged in full.
        interpolate: Charge those steps as the nearest measured one instead, in the estimates only.
        refreshes: How often the first run measures every record. By default once an epoch, and more on small data.
        forget: The records of deletion requests. Each adds half as many trainings as `runs`.
        tolerance: The epsilon within which a model counts as trained without such a record.
        compare: Also train once each with half the noise, and with a quarter and four times the clipping norm.
        progress: Name each run on standard error.
        **settings: As for `hg.study`. `insecure_seed` is the first seed, by default 0.

    Returns:
        The figures and their report. They are as private as the records, and none is a guarantee.

    Raises:
        SettingError: If an option is out of range, the bounds do not cover the sampling or the adjacency, or
            training diverges.
        DataError: If there are fewer than two units, or too many groups.
    """
    check_task(task)
    check_setting_names(settings, Settings)
    limits.instance("interpolate", interpolate, bool)
    limits.instance("compare", compare, bool)
    tolerance = checks.positive("tolerance", tolerance)
    first = checks.count("insecure_seed", settings.pop("insecure_seed", None) or 0, least=0)
    device = usable_device(settings.pop("device", None))
    if settings.pop("noise", None) not in (None, "gaussian"):
        raise SettingError(
            "Per-instance bounds hold only for independent Gaussian noise, not 'correlated'. Leave noise out."
        )
    chosen = Settings(epsilon=epsilon, insecure_seed=first, device=device, noise="gaussian", **settings)
    tell = progress_printer("Instances", enabled=progress)

    with warnings.catch_warnings(), seeded(chosen):
        warnings.simplefilter("ignore", UtilityWarning)
        release = release_guarantee(task, chosen)
        task, chosen, caution = steps_alone(task, chosen)
        trainer, design = design_for(
            task,
            chosen,
            records=records,
            runs=runs,
            order=order,
            every=every,
            refreshes=refreshes,
            forget=forget,
            compare=compare,
        )
        p = checked_p(p, design.plan.steps)
        groups = _group_labels(trainer)
        try:
            measurements = measure_runs(trainer, design, tell)
        except DivergedError:
            raise SettingError(
                "Training diverged, so its gradients say nothing about the records. Lower the learning rate, and "
                "bring the inputs to a scale near 1."
            ) from None
    tell("accounting")
    found = results_of(
        trainer, design, measurements, p=p, interpolate=interpolate, tolerance=tolerance, groups=groups, release=release
    )
    return replace(found, protocol=replace(found.protocol, caution=caution))


def results_of(
    trainer: MeasuredTrainer,
    design: InstanceDesign,
    measurements: Measurements,
    *,
    p: float,
    interpolate: bool = False,
    tolerance: float = 1.0,
    groups: np.ndarray | None = None,
    release: Guarantee | None = None,
) -> InstancePrivacy:
    """Return every figure that follows from `measurements`.

    `groups` has each example's group, if the task has any. `release` is a real run's guarantee, if it has queries.
    """
    task = trainer.task
    population = trainer.population
    plan = design.plan
    batches = measurements.batches
    interpolate = interpolate and len(design.measured) < plan.steps
    figures = LeakageStatistics(design, measurements, p=p, interpolate=interpolate)
    ids = np.arange(len(population)) if population.ids is None else population.ids
    everyone = figures.everyone(ids, release)
    labels = measurements.labels if groups is None else groups
    names = {}
    if groups is None:
        names = {-100: "(no label)", **dict(enumerate(task.description.get("class_names", ())))}
    protocol = InstanceProtocol(
        unit=population.unit,
        size=len(population),
        steps=plan.steps,
        batch_size=plan.batch_size,
        noise_multiplier=plan.noise_multiplier,
        clip=describe_clipping(trainer.settings.policy(task.recipe)),
        epsilon=figures.worst_epsilon,
        release_epsilon=figures.worst_epsilon if release is None else release.epsilon,
        delta=plan.delta,
        order=design.order,
        p=p,
        confidence=1 - SIGNIFICANCE,
        seeds=tuple(design.seeds),
        measured_steps=len(design.measured),
        interpolated=interpolate,
        refreshes=len(design.refreshed),
        random_gradients=measurements.random,
    )
    return InstancePrivacy(
        protocol=protocol,
        records=ids[design.studied],
        leakage={direction: figures.leakage(direction) for direction in measurements.studied},
        classified_correctly=figures.correct,
        steps=figures.steps(),
        rules=tuple(
            update_rules.rule_figures(batches, plan, update_rules.whole_order(design.order), rule, direction)
            for rule in update_rules.RULES
            for direction in DIRECTIONS
            if batches is not None
        ),
        everyone=everyone,
        group_kind="class" if groups is None else "group",
        groups=() if labels is None else group_leakage(everyone, labels, population.unit_of_each, names),
        comparisons=figures.comparisons(),
        deletions=figures.deletions(ids[design.forgotten], tolerance),
    )


def _group_labels(trainer: MeasuredTrainer) -> np.ndarray | None:
    if trainer.task.groups is None:
        return None
    groups = labels_of("groups", trainer.task.groups, trainer.population.records)
    count = len(np.unique(groups))
    if count > MAX_GROUPS:
        raise DataError(f"The analysis takes at most {MAX_GROUPS} groups, but there are {count:,}. Merge some.")
    return groups


def design_for(
    task: Task,
    settings: Settings,
    *,
    records: int | Iterable[RecordId] | None,
    runs: int,
    order: float | None,
    every: int,
    refreshes: int | None,
    forget: Iterable[RecordId],
    compare: bool,
) -> tuple[MeasuredTrainer, InstanceDesign]:
    """Check the options of `instance_privacy`, and return the trainer and what it will train and measure.

    Whatever must be refused is refused here, before any training.
    """
    population = settings.population(task)
    run = ResolvedRun(task, settings, population)
    plan = run.plan
    refuse_shared_weights(run.model, task.build()[0])
    _refuse_uncovered(plan)
    size = len(population)
    steps = plan.steps
    first = settings.insecure_seed or 0
    studied = _studied_units(records, population, first)
    forgotten = _unit_indices("forget", () if forget is None else forget, population)
    _check_at_most("runs", checks.count("runs", runs), MAX_RUNS, "Use fewer.")
    _check_at_most("The number of steps", steps, MAX_STEPS, "Use larger batches or fewer epochs.")
    _check_at_most("The number of records to forget", len(forgotten), MAX_REQUESTS, "Each needs runs of its own.")
    if len(forgotten) and runs < 2:
        raise SettingError("A deletion request needs runs with the record and without it. Give runs of at least 2.")
    if refreshes is None:
        free_units = _FREE_READS * size // len(population.records)
        refreshes = max(2, min(max(free_units, steps * plan.batch_size), MAX_VALUES) // size)
    refreshed = np.linspace(0, steps - 1, min(checks.count("refreshes", refreshes), steps)).round().astype(np.int64)
    _check_at_most("runs times steps times records", runs * steps * len(studied), MAX_VALUES, "Lower runs or records.")
    _check_at_most("refreshes times the number of units", len(refreshed) * size, MAX_VALUES, "Lower refreshes.")
    design = InstanceDesign(
        plan=plan,
        studied=studied,
        forgotten=forgotten,
        seeds=range(first, first + math.ceil(runs / 2)),
        runs_without=runs // 2,
        measured=np.arange(0, steps, checks.count("every", every)),
        refreshed=refreshed,
        order=deciding_order(plan) if order is None else _checked_order(order),
        compare=compare,
        plain_sgd=isinstance(run.optimizer, torch.optim.SGD),
    )
    return MeasuredTrainer.pinned(task, settings, population, plan, learning_rate_of(run.optimizer)), design


def deciding_order(plan: Plan) -> float:
    """Return the Renyi order that gives the worst case its least epsilon. Far above it, every saving looks enormous."""

    def epsilon(tilt: float) -> float:
        step = divergence(1 / plan.noise_multiplier, plan.sample_rate, tilt + 1, "add")
        return rdp.convert(plan.steps * tilt * step, tilt, plan.delta)

    best = minimise(epsilon, MIN_ORDER - 1, MAX_ORDER - 7, precision=1e-2)[0]
    return 1 + float(f"{best:.2g}")


def checked_p(p: float | None, steps: int) -> float:
    """Return the composition theorem's parameter: `p` if it is in range, and by default three times the steps."""
    if p is None:
        return 3.0 * steps
    # At a quarter, the first step's order is already about e^4 times the last one's.
    lowest = 1 + steps / 4
    constraint = f"from {lowest:g}, which is 1 and a quarter of the steps, to 1e12"
    return checks.number("p", p, constraint, lambda x: lowest <= x <= 1e12)


def _checked_order(order: float) -> float:
    constraint = f"from {MIN_ORDER:g} to {MAX_ORDER:g}"
    return checks.number("order", order, constraint, lambda x: MIN_ORDER <= x <= MAX_ORDER)


def _refuse_uncovered(plan: Plan) -> None:
    if plan.sampling != "poisson":
        raise SettingError(
            f"sampling is {plan.sampling!r}, but per-instance bounds hold only for Poisson sampling: in a batch of "
            "fixed size a record pushes another out, so its own gradient does not limit its effect. Leave sampling out."
        )
    if plan.adjacency == "replace":
        raise SettingError(
            "adjacency is 'replace', but per-instance bounds compare training with a record and without it. Leave "
            f"adjacency out, and give noise_multiplier={plan.noise_multiplier!r} to study the same training."
        )
    constraint = "from 0.05 to 1,000 for per-instance bounds"
    checks.number("The noise multiplier", plan.noise_multiplier, constraint, lambda x: 0.05 <= x <= 1000)


def _studied_units(records: int | Iterable[RecordId] | None, population: Population, seed: int) -> np.ndarray:
    size = len(population)
    if size < 2:
        raise DataError(f"Per-instance analysis needs at least 2 units, but the data has {size}.")
    if isinstance(records, Iterable):
        units = _unit_indices("records", records, population)
    else:
        count = (
            min(_DEFAULT_MAX_RECORDS, math.ceil(size / _DEFAULT_ONE_IN))
            if records is None
            else checks.count("records", records)
        )
        units = np.random.default_rng(seed).permutation(size)[:count]
    if not 1 <= len(units) <= size // 2:
        raise SettingError(
            f"records must be from 1 to half of the {size:,} units, as some runs train without them all, "
            f"but is {records if isinstance(records, Integral) else len(units)}."
        )
    return units


def _unit_indices(setting: str, names: RecordId | Iterable[RecordId], population: Population) -> np.ndarray:
    """Return the indices of the units that `names` gives by id, or by row where each example is a unit."""
    given = names.tolist() if hasattr(names, "tolist") else names
    listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    ids = range(len(population)) if population.ids is None else population.ids.tolist()
    known = {str(name): index for index, name in enumerate(ids)} if listed else {}
    indices = [known.get(str(name).strip()) for name in listed]
    if None in indices:
        kind = f"a row from 0 to {len(population) - 1:,}" if population.ids is None else "a unit's id in the data"
        # The entry is counted but never quoted, since messages end up in logs.
        raise SettingError(f"Each entry of {setting} must be {kind}, but entry {indices.index(None) + 1} is not.")
    if setting == "forget" and len(set(indices)) < len(indices):
        raise SettingError("forget names a record twice, but requests are answered by their position. Name each once.")
    return np.array(list(dict.fromkeys(indices)), dtype=np.int64)


def _check_at_most(name: str, value: int, limit: int, remedy: str) -> None:
    if value > limit:
        raise SettingError(f"{name} must be at most {limit:,}, but is {value:,}. {remedy}")
