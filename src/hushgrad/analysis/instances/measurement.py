"""All the training that the analysis needs, kept as each record's level at each step."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from hushgrad.accounting import Plan
from hushgrad.analysis.experiments.measures import ACCURACY, measure_for
from hushgrad.analysis.experiments.policies import describe
from hushgrad.analysis.experiments.scores import MOST_GROUPS, Rows, score_examples
from hushgrad.analysis.experiments.stepping import Diverged
from hushgrad.analysis.instances import update_rules
from hushgrad.analysis.instances.meter import Meter
from hushgrad.analysis.instances.tracing import Trace, Trainer, Watcher
from hushgrad.gradients import Population
from hushgrad.gradients.bounds import FlatClip, as_policy
from hushgrad.mechanism import PerLayerClip

_THRESHOLD_FACTORS = 0.25, 4.0


@dataclass(frozen=True, kw_only=True)
class Design:
    """Units are places in the population. `measured` are the steps for the studied ones, and `refreshed` for all."""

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
    """One run on all the data with the first seed. `levels`, (measured, studied), is None if it diverged."""

    name: str
    noise_multiplier: float
    levels: np.ndarray | None
    test: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What the runs showed.

    Attributes:
        studied, forgotten: By direction, levels (runs, measured, records). A direction without runs is absent.
        everyone: Levels (refreshed, units) in the first run.
        right: For each studied record, the share of its examples that the runs with it classify correctly.
        labels: Each example's class.
        random: Whether measuring any unit in the first run rested on a draw, as with dropout or augmentation.
    """

    studied: dict[str, np.ndarray]
    forgotten: dict[str, np.ndarray]
    everyone: np.ndarray
    batches: update_rules.Batches | None
    variations: list[Variation]
    right: np.ndarray | None
    labels: np.ndarray | None
    random: bool


class _Extras:
    """What only the first run looks at. It comes after the traces, so as to learn of all their draws."""

    def __init__(self, design: Design, size: int) -> None:
        self._design, self._size = design, size
        self.batches: update_rules.Batches | None = None
        self.random = False

    def __call__(self, step: int, meter: Meter) -> None:
        design, units = self._design, torch.from_numpy(self._design.studied)
        if step in (0, design.plan.steps - 1):
            self.random = meter.drew or self.random or meter.varies(torch.arange(self._size))
        if step == design.plan.steps - 1:
            count, some = update_rules.batch_count(design.order), design.studied[: update_rules.RECORDS]
            if len(meter.summed(units[:1])) * (count + len(some)) <= update_rules.MOST_VALUES:
                others = np.setdiff1d(np.arange(self._size), design.studied)
                self.batches = update_rules.sample_batches(meter, others, some, design.plan.sample_rate, count)


def gather(trainer: Trainer, design: Design, tell: Callable[[str], None]) -> Evidence:
    population, task, count = trainer.population, trainer.task, len(design.studied)
    everyone, extras = Trace(np.arange(len(population)), design.refreshed), _Extras(design, len(population))
    once: list[Watcher] = [everyone, extras]
    traces: list[np.ndarray] = []
    rights, labels, variations = [], None, []
    for seed in design.seeds:
        tell(f"run {len(traces) + 1} of {len(design.seeds)} with the records")
        trace = Trace(np.concatenate([design.studied, design.forgotten]), design.measured)
        model = trainer.train(seed, trace, *([] if traces else once))
        if not traces:
            labels = score_examples(task, model, population.records).labels if task.groups is None else None
            variations.append(_variation("As given", trainer, trace.levels[:, :count], model))
        traces.append(trace.levels)
        rights.append(_right(trainer, model, design.studied))
    with_them = np.stack(traces)
    studied, forgotten = {"add": with_them[..., :count]}, {"add": with_them[..., count:]}

    if design.runs_without:
        studied["remove"] = _without(trainer, design, design.studied, "the records", tell)
    if len(design.forgotten):
        each = enumerate(design.forgotten[:, None], 1)
        alone = [_without(trainer, design, unit, f"request {number}", tell) for number, unit in each]
        forgotten["remove"] = np.concatenate(alone, 2)
    for name, other in _others(trainer, design).items() if design.compare else ():
        tell(name.lower())
        variations.append(_variation(name, other, None, None))
        # Too little noise or too large a threshold may diverge, which is itself a finding.
        with suppress(Diverged):
            model = other.train(design.seeds[0], trace := Trace(design.studied, design.measured))
            variations[-1] = _variation(name, other, trace.levels, model)
    return Evidence(
        studied=studied,
        forgotten=forgotten,
        everyone=everyone.levels,
        batches=extras.batches,
        variations=variations,
        right=None if rights[0] is None else np.mean(np.array(rights), 0),
        labels=labels if labels is not None and len(np.unique(labels)) <= MOST_GROUPS else None,
        random=extras.random,
    )


def _without(trainer: Trainer, design: Design, units: np.ndarray, name: str, tell: Callable[[str], None]) -> np.ndarray:
    trainer, traces = trainer.without(units), []
    for number, seed in enumerate(design.seeds[: design.runs_without], 1):
        tell(f"run {number} of {design.runs_without} without {name}")
        trainer.train(seed, trace := Trace(units, design.measured))
        traces.append(trace.levels)
    return np.stack(traces)


def _others(trainer: Trainer, design: Design) -> dict[str, Trainer]:
    settings, rate = trainer.settings, trainer.learning_rate
    quieter = replace(settings, noise_multiplier=design.plan.noise_multiplier / 2)
    others, policy = {"Half the noise": replace(trainer, settings=quieter)}, settings.policy(trainer.task.recipe)
    # An adaptive threshold forgets where it began, and an automatic one is only a learning rate.
    for factor in _THRESHOLD_FACTORS if isinstance(policy, FlatClip | PerLayerClip) else ():
        scaled = as_policy(policy.sensitivity * factor)
        if isinstance(policy, PerLayerClip):
            bounds = policy.bounds
            named = None if isinstance(bounds, float) else {name: factor * each for name, each in bounds.items()}
            scaled = replace(policy, bounds=named or scaled.sensitivity)
        # SGD's steps and their noise grow with the threshold, so this keeps both as they were.
        own_rate = rate / factor if rate is not None and design.plain_sgd else rate
        changed = replace(settings, clip=scaled, clipping=None)
        others[describe(scaled).capitalize()] = replace(trainer, settings=changed, learning_rate=own_rate)
    return others


def _variation(name: str, trainer: Trainer, levels: np.ndarray | None, model: nn.Module | None) -> Variation:
    task, test = trainer.task, {}
    if model is not None and task.test is not None:
        scores = score_examples(task, model, Population(task.test).records)
        if len((scores := scores.of(scores.labelled)).loss):
            measures = [measure_for(task, scores), *([] if scores.right is None else [ACCURACY])]
            test = {measure.key: measure.of(scores) for measure in measures}
    return Variation(name=name, noise_multiplier=trainer.plan.noise_multiplier, levels=levels, test=test)


def _right(trainer: Trainer, model: nn.Module, units: np.ndarray) -> np.ndarray | None:
    owners = trainer.population.unit_of_each
    rows = np.flatnonzero(np.isin(owners, units))
    right = score_examples(trainer.task, model, Rows(trainer.population.records, rows)).right
    return None if right is None else np.bincount(owners[rows], right)[units] / np.bincount(owners[rows])[units]
