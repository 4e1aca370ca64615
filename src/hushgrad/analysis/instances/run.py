"""A whole per-instance analysis, from a task to its figures."""

import sys
import time
import warnings
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

import numpy as np

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.analysis.experiments.estimates import RISK
from hushgrad.analysis.experiments.policies import describe
from hushgrad.analysis.experiments.runs import NOT_STUDIED, seeded
from hushgrad.analysis.experiments.scores import MOST_GROUPS
from hushgrad.analysis.experiments.stepping import Diverged
from hushgrad.analysis.instances import statistics, update_rules
from hushgrad.analysis.instances.designing import checked_p, design_for
from hushgrad.analysis.instances.measurement import Design, Evidence, gather
from hushgrad.analysis.instances.one_step import DIRECTIONS
from hushgrad.analysis.instances.report import InstancePrivacy
from hushgrad.analysis.instances.results import Protocol
from hushgrad.analysis.instances.tracing import Trainer
from hushgrad.errors import DataError, SettingError, UtilityWarning
from hushgrad.gradients.units import labels_of
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.run import usable_device
from hushgrad.tasks.settling import steps_alone


def instance_privacy(
    task: Task,
    *,
    epsilon: float | None = None,
    records: int | Iterable[int | str] | None = None,
    runs: int = 10,
    order: float | None = None,
    p: float | None = None,
    every: int = 1,
    interpolate: bool = False,
    refreshes: int | None = None,
    forget: Iterable[int | str] = (),
    tolerance: float = 1.0,
    compare: bool = True,
    progress: bool = True,
    **settings: Any,
) -> InstancePrivacy:
    """Train `task` with and without some records, and measure how much each one leaks. The result is internal.

    A record is a unit, named by its id, or by its row where each example is a unit.

    Args:
        records: how many to study, drawn at random, or which. By default a tenth of the data, and at most 500.
        runs: trainings. Half are on all the data, for "add", and half without the studied records, for "remove".
        order: the Renyi order. By default the one that decides the worst case's epsilon.
        p: the composition theorem's free parameter, by default three times the steps.
        every: measure the studied records at one step in this many. The other steps are charged in full.
        interpolate: charge those steps as the nearest measured one instead, in the estimates only.
        refreshes: how often the first run measures every record. By default once an epoch, and more on small data.
        forget: records of deletion requests. Each adds half as many trainings as `runs`.
        tolerance: the epsilon within which a model counts as trained without such a record.
        compare: also train once each with half the noise, and with a quarter and four times the threshold.
        progress: name each run on standard error.
        settings: as for `hg.study`. `insecure_seed` is the first seed, by default 0.
    """
    if not isinstance(task, Task):
        raise SettingError(f"task must be an hg.Task, but is a {type(task).__name__}.")
    for name in settings:
        checks.choice("a setting's name", name, [f.name for f in fields(Settings) if f.name not in NOT_STUDIED])
    limits.instance("interpolate", interpolate, bool)
    limits.instance("compare", compare, bool)
    tolerance = checks.positive("tolerance", tolerance)
    first = checks.count("insecure_seed", settings.pop("insecure_seed", None) or 0, least=0)
    device = usable_device(settings.pop("device", None))
    chosen, started = Settings(epsilon=epsilon, insecure_seed=first, device=device, **settings), time.monotonic()

    def tell(what: str) -> None:
        if progress:
            print(f"Instances: {what}, {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)

    with warnings.catch_warnings(), seeded(chosen):
        warnings.simplefilter("ignore", UtilityWarning)
        task, chosen, caution = steps_alone(task, chosen)
        options = {"order": order, "every": every, "refreshes": refreshes, "forget": forget, "compare": compare}
        trainer, design = design_for(task, chosen, records=records, runs=runs, **options)  # type: ignore[arg-type]
        p, groups = checked_p(p, design.plan.steps), _groups(trainer)
        try:
            evidence = gather(trainer, design, tell)
        except Diverged:
            raise SettingError(
                "Training diverged, so its gradients say nothing about the records. Lower the learning rate, and "
                "bring the inputs to a scale near 1."
            ) from None
    tell("accounting")
    found = results_of(trainer, design, evidence, p=p, interpolate=interpolate, tolerance=tolerance, groups=groups)
    return replace(found, protocol=replace(found.protocol, caution=caution))


def results_of(
    trainer: Trainer,
    design: Design,
    evidence: Evidence,
    *,
    p: float,
    interpolate: bool = False,
    tolerance: float = 1.0,
    groups: np.ndarray | None = None,
) -> InstancePrivacy:
    task, population, plan, batches = trainer.task, trainer.population, design.plan, evidence.batches
    interpolate = interpolate and len(design.measured) < plan.steps
    tally = statistics.Tally(design, evidence, p=p, interpolate=interpolate)
    ids = np.arange(len(population)) if population.ids is None else population.ids
    everyone, labels = tally.everyone(ids), evidence.labels if groups is None else groups
    names = {-100: "(no label)", **dict(enumerate(task.description.get("class_names", ())))} if groups is None else {}
    protocol = Protocol(
        unit=population.unit,
        size=len(population),
        steps=plan.steps,
        batch_size=plan.batch_size,
        noise_multiplier=plan.noise_multiplier,
        clip=describe(trainer.settings.policy(task.recipe)),
        epsilon=tally.worst_epsilon,
        delta=plan.delta,
        order=design.order,
        p=p,
        confidence=1 - RISK,
        seeds=tuple(design.seeds),
        measured_steps=len(design.measured),
        interpolated=interpolate,
        refreshes=len(design.refreshed),
        random_gradients=evidence.random,
    )
    return InstancePrivacy(
        protocol=protocol,
        records=ids[design.studied],
        leakage={direction: tally.leakage(direction) for direction in evidence.studied},
        classified_correctly=tally.correct,
        steps=tally.steps(),
        rules=tuple(
            update_rules.rule_figures(batches, plan, update_rules.whole_order(design.order), rule, direction)
            for rule in update_rules.RULES
            for direction in DIRECTIONS
            if batches is not None
        ),
        everyone=everyone,
        group_kind="class" if groups is None else "group",
        groups=() if labels is None else statistics.groups(everyone, labels, population.unit_of_each, names),
        comparisons=tally.comparisons(),
        deletions=tally.deletions(ids[design.forgotten], tolerance),
    )


def _groups(trainer: Trainer) -> np.ndarray | None:
    if trainer.task.groups is None:
        return None
    groups = labels_of("groups", trainer.task.groups, trainer.population.records)
    if (count := len(np.unique(groups))) > MOST_GROUPS:
        raise DataError(f"The analysis takes at most {MOST_GROUPS} groups, but there are {count:,}. Merge some.")
    return groups
