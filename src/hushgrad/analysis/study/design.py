"""What a study settles before its first run: the private arm, its rivals, the probes and the facts of the protocol."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import torch

from hushgrad.accounting import Guarantee, Plan
from hushgrad.analysis.experiments.output import describe_clipping
from hushgrad.analysis.experiments.probes import UNCLIPPED, ProbeSchedule, ProbeTarget, UnitGradients, clip_grid
from hushgrad.analysis.experiments.runs import RunSetup, autograd_microbatch_size, learning_rate_of
from hushgrad.analysis.study.held_out import MIN_UNITS, HeldOut
from hushgrad.analysis.study.results import ARMS
from hushgrad.errors import DataError, SettingError
from hushgrad.gradients import Population, Units
from hushgrad.gradients.bounds import ClipPolicy, FlatClip, as_policy
from hushgrad.mechanism import AdaptiveClip
from hushgrad.randomness import Keystream
from hushgrad.tasks import Settings
from hushgrad.tasks.run import Prepared, prepare
from hushgrad.tasks.settings import POLICIES
from hushgrad.tasks.sources import EACH_ROW

# How often to probe, and on how many units.
Probing = tuple[int | None, int | None]

_COMBINATIONS = ("mean", "sum")

_CLIP_FACTOR = 4


@dataclass(frozen=True, kw_only=True)
class StudyDesign:
    """`others` pairs each comparison with its unit, and `owners` gives the unit of each training example.

    Attributes:
        facts: Those fields of `StudyProtocol` that depend on the kind of run.
    """

    private: RunSetup
    others: list[tuple[RunSetup, str]]
    learning_rate: float | None
    optimizer: type
    guarantee: Guarantee
    owners: np.ndarray | None
    facts: dict[str, Any]


def central_design(held: HeldOut, settings: Settings, compare: Any, probing: Probing) -> StudyDesign:
    sample = prepare(held.task, settings)
    plan = sample.plan
    population = sample.population
    private = RunSetup(name=ARMS["private"], task=held.task, settings=settings)
    # A setting that cannot run must fail now, not after the arms have been trained.
    others = comparison_setups(compare, private, plan, held)
    units = [prepare(other.task, other.settings).population.unit for other in others]
    schedule, autograd_microbatch = plan_probes(sample, private, probing)
    return StudyDesign(
        private=replace(private, schedule=schedule, autograd_microbatch=autograd_microbatch),
        others=list(zip(others, units, strict=True)),
        learning_rate=learning_rate_of(sample.optimizer),
        optimizer=type(sample.optimizer),
        guarantee=sample.training.guarantee,
        owners=population.owners,
        facts={
            "unit": population.unit,
            "size": len(population),
            **{name: getattr(plan, name) for name in ("batch_size", "steps", "sampling", "noise_multiplier")},
        },
    )


def plan_probes(run: Prepared, setup: RunSetup, probing: Probing = (None, None)) -> tuple[ProbeSchedule, int | None]:
    """From one batch at the initial weights: the probes' thresholds, and whether plain autograd will do."""
    population = run.population
    loss = setup.task.loss
    size = setup.settings.microbatch_size
    if len(population) < MIN_UNITS:
        raise DataError(f"A study needs at least {MIN_UNITS} units to train on, but there are {len(population)}.")
    policy = setup.settings.policy(setup.task.recipe)
    schedule, units = schedule_for(
        UnitGradients(run.model, loss, population, size), run.plan, policy.sensitivity, probing
    )
    # An adaptive threshold follows the units' norms, which only the engine gives.
    adaptive = isinstance(policy, AdaptiveClip)
    return schedule, None if adaptive else autograd_microbatch_size(run.model, loss, population, units, size)


def schedule_for(target: ProbeTarget, plan: Plan, clip: float, probing: Probing) -> tuple[ProbeSchedule, torch.Tensor]:
    """The probes, with thresholds that suit the norms of one batch; and that batch's units."""
    units = torch.randperm(len(target))[: max(plan.batch_size, MIN_UNITS)]
    (total,) = target.sums(units, [UNCLIPPED], Keystream(0), lambda _: None)
    grid = clip_grid(clip, np.nan_to_num(total.norms.cpu().double().numpy()))
    return ProbeSchedule.of(plan, len(target), grid, *probing), units


def comparison_setups(compare: Any, private: RunSetup, plan: Plan, held: HeldOut) -> list[RunSetup]:
    policy = private.settings.policy(private.task.recipe)
    if compare is None:
        compare = _default_comparisons(private, policy, plan)
    elif isinstance(compare, str) or not isinstance(compare, Iterable):
        compare = [compare]
    return [_comparison_setup(choice, private, policy, plan, held) for choice in compare]


def default_clips(policy: ClipPolicy) -> list[Any]:
    """A lower one, a higher one, and the other way to choose one."""
    clip_norms = [policy.sensitivity / _CLIP_FACTOR, policy.sensitivity * _CLIP_FACTOR]
    return [*clip_norms, "adaptive" if isinstance(policy, FlatClip) else "flat"]


def _default_comparisons(private: RunSetup, policy: ClipPolicy, plan: Plan) -> list[Any]:
    population = private.settings.population(private.task)
    # The units' delta may be too large to mean anything for the more numerous examples.
    by_row = len(population) < len(population.records) and plan.delta * len(population.records) < 1
    return [*default_clips(policy), *([EACH_ROW] if by_row else [])]


def _comparison_setup(choice: Any, private: RunSetup, policy: ClipPolicy, plan: Plan, held: HeldOut) -> RunSetup:
    task = private.task
    settings = private.settings
    name = choice if isinstance(choice, str) else None
    if isinstance(choice, Real | ClipPolicy) or name in POLICIES:
        other = as_policy(choice if name is None else POLICIES[name](policy.sensitivity))
        return replace(private, name=describe_clipping(other), settings=replace(settings, clip=other, clipping=None))
    if name in _COMBINATIONS:
        return RunSetup(name=f"the {name} of a unit's gradients", task=task, settings=replace(settings, combine=name))
    if name != EACH_ROW and not isinstance(choice, Units):
        names = ", ".join(map(repr, [*POLICIES, *_COMBINATIONS, EACH_ROW]))
        raise SettingError(f"compare takes thresholds, policies, hg.Units or one of {names}, but has {choice!r:.80}.")
    task = replace(task, units=None if name else held.kept(choice))
    population = Population(task.data, task.units)
    # The same sampling rate and steps, as near as whole batches allow, so that only the unit differs.
    settings = replace(
        settings,
        delta=plan.delta,
        epochs=None,
        steps=plan.steps,
        batch_size=max(round(plan.sample_rate * len(population)), 1),
        dataset_size=settings.dataset_size and len(population),
        combine=None,
        cap=None,
    )
    if settings.epsilon is None:
        epsilon = plan.epsilon_after(plan.steps)
        settings = replace(settings, epsilon=epsilon, noise_multiplier=None)
    details = "" if name else f", by {choice.combine}" + (f" of at most {choice.cap}" if choice.cap else "")
    return RunSetup(name=f"one {population.unit} as the unit{details}", task=task, settings=settings)
