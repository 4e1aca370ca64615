"""Other thresholds, policies and units to set beside the private arm, at the same epsilon and delta."""

from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

from hushgrad.accounting import Plan
from hushgrad.analysis.experiments.policies import describe
from hushgrad.analysis.experiments.runs import Setup
from hushgrad.analysis.study.held_out import HeldOut
from hushgrad.errors import SettingError
from hushgrad.gradients import Population, Units
from hushgrad.gradients.bounds import ClipPolicy, FlatClip, as_policy
from hushgrad.tasks.settings import POLICIES
from hushgrad.tasks.sources import EACH_ROW

_COMBINATIONS = ("mean", "sum")
_THRESHOLD_FACTOR = 4


def alternatives(compare: Any, private: Setup, plan: Plan, held: HeldOut) -> list[Setup]:
    policy = private.settings.policy(private.task.recipe)
    if compare is None:
        compare = _defaults(private, policy, plan)
    elif isinstance(compare, str) or not isinstance(compare, Iterable):
        compare = [compare]
    return [_alternative(choice, private, policy, plan, held) for choice in compare]


def other_thresholds(policy: ClipPolicy) -> list[Any]:
    """A lower one, a higher one, and the other way to choose one."""
    thresholds = [policy.sensitivity / _THRESHOLD_FACTOR, policy.sensitivity * _THRESHOLD_FACTOR]
    return [*thresholds, "adaptive" if isinstance(policy, FlatClip) else "flat"]


def _defaults(private: Setup, policy: ClipPolicy, plan: Plan) -> list[Any]:
    population = private.settings.population(private.task)
    # The units' delta may be too large to mean anything for the more numerous examples.
    by_row = len(population) < len(population.records) and plan.delta * len(population.records) < 1
    return [*other_thresholds(policy), *([EACH_ROW] if by_row else [])]


def _alternative(choice: Any, private: Setup, policy: ClipPolicy, plan: Plan, held: HeldOut) -> Setup:
    task, settings, name = private.task, private.settings, choice if isinstance(choice, str) else None
    if isinstance(choice, Real | ClipPolicy) or name in POLICIES:
        other = as_policy(choice if name is None else POLICIES[name](policy.sensitivity))
        return replace(private, name=describe(other), settings=replace(settings, clip=other, clipping=None))
    if name in _COMBINATIONS:
        return Setup(name=f"the {name} of a unit's gradients", task=task, settings=replace(settings, combine=name))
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
    return Setup(name=f"one {population.unit} as the unit{details}", task=task, settings=settings)
