"""What a study will train: the private arm, the settings to compare with it, and the probes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch

from hushgrad.accounting import Guarantee, Plan
from hushgrad.analysis.experiments.output import describe_clipping
from hushgrad.analysis.experiments.probes import UNCLIPPED, ProbeSchedule, ProbeTarget, UnitGradients, clip_grid
from hushgrad.analysis.experiments.runs import RunSetup, autograd_microbatch_size, learning_rate_of
from hushgrad.analysis.study.held_out import MIN_UNITS, HeldOut
from hushgrad.analysis.study.results import ARMS
from hushgrad.data import Population, Units
from hushgrad.errors import DataError, SettingError
from hushgrad.gradients.bounds import ClipPolicy, FlatClip, as_policy
from hushgrad.mechanism import AdaptiveClip
from hushgrad.randomness import Keystream
from hushgrad.tasks import Settings
from hushgrad.tasks.central import ResolvedRun
from hushgrad.tasks.pipeline import prepare
from hushgrad.tasks.settings import POLICIES
from hushgrad.tasks.sources import EACH_ROW

Choice = float | str | ClipPolicy | Units
"""A setting to compare with the private arm."""
Compare = Choice | Iterable[Choice] | None


_COMBINATIONS = ("mean", "sum")

_CLIP_FACTOR = 4


class ProbeOptions(NamedTuple):
    """How often to probe a run, and on how many units. None leaves the choice to `ProbeSchedule.of`."""

    probes: int | None = None
    size: int | None = None


class TrainingFacts(TypedDict):
    """Those fields of `StudyProtocol` that central and federated runs fill in differently."""

    unit: str
    size: int
    batch_size: int
    steps: int
    sampling: str
    noise_multiplier: float
    contribution: NotRequired[str]
    federation: NotRequired[str]


@dataclass(frozen=True, kw_only=True)
class StudyDesign:
    """Everything that a study fixes before its first run.

    Attributes:
        private: The private arm, from which the other three arms follow.
        others: Each setting to compare, with the name of its unit.
        learning_rate: Where the search for each arm's learning rate starts.
        guarantee: What a real run of the private arm would have.
        owners: The unit of each training example, or None if each is its own.
    """

    private: RunSetup
    others: list[tuple[RunSetup, str]]
    learning_rate: float | None
    optimizer: type[torch.optim.Optimizer]
    guarantee: Guarantee
    owners: np.ndarray | None
    facts: TrainingFacts


def central_design(held: HeldOut, settings: Settings, compare: Compare, probing: ProbeOptions) -> StudyDesign:
    """Return the design of a study of central training."""
    sample = prepare(held.task, settings)
    plan = sample.plan
    population = sample.population
    # Every arm and comparison keeps the kind of noise that a recipe chose for this one.
    settings = replace(settings, noise="gaussian" if plan.correlation is None else "correlated")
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
            "batch_size": plan.batch_size,
            "steps": plan.steps,
            "sampling": plan.sampling,
            "noise_multiplier": plan.noise_multiplier,
        },
    )


def plan_probes(run: ResolvedRun, setup: RunSetup, probing: ProbeOptions) -> tuple[ProbeSchedule, int | None]:
    """Return the probes' schedule and `RunSetup.autograd_microbatch`, from one batch at the initial weights."""
    population = run.population
    loss = setup.task.loss
    size = setup.settings.microbatch_size
    if len(population) < MIN_UNITS:
        raise DataError(f"A study needs at least {MIN_UNITS} units to train on, but there are {len(population)}.")
    policy = setup.settings.policy(setup.task.recipe)
    schedule, units = schedule_for(
        UnitGradients(run.model, loss, population, size), run.plan, policy.sensitivity, probing
    )
    # An adaptive clipping norm follows the units' norms, which only the engine gives.
    adaptive = isinstance(policy, AdaptiveClip)
    return schedule, None if adaptive else autograd_microbatch_size(run.model, loss, population, units, size)


def schedule_for(
    target: ProbeTarget, plan: Plan, clip: float, probing: ProbeOptions
) -> tuple[ProbeSchedule, torch.Tensor]:
    """Draw one batch, and return a schedule whose clipping norms suit its gradients, with the batch's units."""
    units = torch.randperm(len(target))[: max(plan.batch_size, MIN_UNITS)]
    (total,) = target.sums(units, [UNCLIPPED], Keystream(0), lambda _: None)
    grid = clip_grid(clip, np.nan_to_num(total.norms.cpu().double().numpy()))
    return ProbeSchedule.of(plan, len(target), grid, probing.probes, probing.size), units


def comparison_setups(compare: Compare, private: RunSetup, plan: Plan, held: HeldOut) -> list[RunSetup]:
    """Return a setup for each entry of `compare`, at the private arm's epsilon and delta."""
    policy = private.settings.policy(private.task.recipe)
    if compare is None:
        compare = _default_comparisons(private, policy, plan)
    elif isinstance(compare, str) or not isinstance(compare, Iterable):
        compare = [compare]
    return [_comparison_setup(choice, private, policy, plan, held) for choice in compare]


def default_clips(policy: ClipPolicy, *, may_adapt: bool) -> list[Choice]:
    """Return a lower clipping norm, a higher one, and if the noise allows it the other way to choose one."""
    clip_norms = [policy.sensitivity / _CLIP_FACTOR, policy.sensitivity * _CLIP_FACTOR]
    return [*clip_norms, "adaptive" if isinstance(policy, FlatClip) else "flat"] if may_adapt else [*clip_norms]


def _default_comparisons(private: RunSetup, policy: ClipPolicy, plan: Plan) -> list[Choice]:
    population = private.settings.population(private.task)
    # The units' delta may be too large to mean anything for the more numerous examples.
    by_row = len(population) < len(population.records) and plan.delta * len(population.records) < 1
    clips = default_clips(policy, may_adapt=plan.correlation is None)
    return [*clips, EACH_ROW] if by_row else clips


def _comparison_setup(choice: Choice, private: RunSetup, policy: ClipPolicy, plan: Plan, held: HeldOut) -> RunSetup:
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
        raise SettingError(
            f"compare takes clipping norms, policies, hg.Units or one of {names}, but has {choice!r:.80}."
        )
    task = replace(task, units=held.kept(choice) if isinstance(choice, Units) else None)
    population = Population(task.data, task.units)
    # The same sampling rate and steps, as near as whole batches allow, so that only the unit differs.
    settings = replace(
        settings,
        delta=plan.delta,
        epochs=None,
        steps=plan.steps,
        batch_size=max(round(plan.sample_rate * len(population)), 1),
        dataset_size=None if settings.dataset_size is None else len(population),
        combine=None,
        cap=None,
    )
    if settings.epsilon is None:
        epsilon = plan.epsilon_after(plan.steps)
        settings = replace(settings, epsilon=epsilon, noise_multiplier=None)
    details = ""
    if isinstance(choice, Units):
        details = f", by {choice.combine}"
        if choice.cap:
            details += f" of at most {choice.cap}"
    return RunSetup(name=f"one {population.unit} as the unit{details}", task=task, settings=settings)
