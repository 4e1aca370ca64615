"""The epsilon of a plan that is fixed in advance: one repeated step, or a mixture of events."""

import math
from collections.abc import Sequence
from fractions import Fraction

from hushgrad import checks
from hushgrad.accounting import analytic, limits, pld, rdp
from hushgrad.accounting.events import ADJACENCIES, Event, Gaussian, Noise, Sampler, independent_steps, sampler_named
from hushgrad.accounting.numerics import decimal_sum, rounded_down, rounded_up
from hushgrad.accounting.pairs import Composition, NoiselessError, PurePair

METHODS = ("pld", "rdp")

# The number of steps that each distinct mechanism runs for.
StepCounts = dict[tuple[Sampler, Noise], int]


def epsilon(
    *,
    sample_rate: float,
    noise_multiplier: float,
    steps: int,
    delta: float,
    adjacency: str = "add-remove",
    sampling: str = "poisson",
    method: str = "pld",
) -> float:
    """Bound the epsilon of DP-SGD: repeated Gaussian releases, with amplification by subsampling.

    Args:
        sample_rate: The probability that a unit joins a step: above 0, up to 1. Below 1e-12 it is accounted as 1e-12.
        noise_multiplier: The noise's standard deviation over the clipping norm. Below 1e-4 epsilon is infinite, and
            above 1e9 it is accounted as 1e9.
        steps: The number of releases, up to 1e9. 0 gives 0.
        delta: The delta at which epsilon is stated: from 1e-30, below 1.
        adjacency: How neighbouring data sets differ: "add-remove", "zero-out" or "replace".
        sampling: "poisson", or "fixed" for batches of one size, which cost far more.
        method: "pld", the smaller of the privacy-loss-distribution and Renyi bounds; or "rdp", the latter.

    Returns:
        An upper bound on epsilon.

    Raises:
        SettingError: An argument is out of range.
    """
    sampler = sampler_named(sampling, limits.rate("sample_rate", sample_rate))
    plan: StepCounts = {(sampler, Gaussian(noise_multiplier=noise_multiplier)): limits.steps(steps)}
    return plan_epsilon(plan, limits.delta(delta), adjacency, method)


def composed_epsilon(events: Sequence[Event], *, delta: float, adjacency: str, method: str = "pld") -> float:
    """Bound the epsilon of several events together, whose settings were all fixed in advance.

    Args:
        events: The releases: up to 1e9 steps in all, and up to 256 events that differ in sampling or noise.
        delta: The delta at which epsilon is stated. The events' failure probabilities are taken out of it first.
        adjacency: "add-remove", "zero-out" or "replace".
        method: "pld" or "rdp", as for `epsilon`.

    Returns:
        An upper bound on epsilon, which is infinite if a step adds no noise or the failures exceed `delta`.

    Raises:
        SettingError: An argument is out of range, or there are more steps or mechanisms than can be accounted.
    """
    return plan_epsilon(plan_of(events), delta, adjacency, method, failure_of(events))


def failure_of(events: Sequence[Event]) -> float:
    """Return the total failure probability of `events`, rounded up."""
    return rounded_up(decimal_sum(event.failure for event in events))


def delta_after(failure: float, delta: float) -> float:
    """Return what a `failure` probability leaves of `delta`; negative if it does not fit."""
    left = rounded_down(decimal_sum([delta, -failure])) if failure else delta
    return 0.0 if 0 < left < limits.MIN_DELTA else left


def plan_of(events: Sequence[Event]) -> StepCounts:
    """Return independent steps, by mechanism, that cover `events`. Raise SettingError past the accountant's limits."""
    limits.instance("events", events, tuple, list)
    plan: StepCounts = {}
    for event in events:
        limits.instance("each of events", event, Event)
        mechanism, steps = independent_steps(event.sampling, event.noise, event.steps)
        plan[mechanism] = plan.get(mechanism, 0) + steps
    limits.steps(sum(plan.values()), name="the total of steps over events")
    limits.at_most("the number of events that differ in sampling or noise", len(plan), limits.MAX_MECHANISMS)
    return plan


def plan_epsilon(plan: StepCounts, delta: float, adjacency: str, method: str, failure: float = 0.0) -> float:
    """Return an upper bound on the epsilon of `plan`: the smallest that the accountants of `method` find."""
    delta = delta_after(failure, limits.delta(delta, pure=True))
    checks.choice("adjacency", adjacency, ADJACENCIES)
    checks.choice("method", method, METHODS)
    if delta < 0:
        return math.inf
    try:
        directions = _directions(plan, adjacency)
    except NoiselessError:
        return math.inf
    if not directions:
        return 0.0
    pure = _pure_epsilon(directions[0])
    if delta == 0:
        return pure
    renyi = min(pure, rdp.epsilon(directions, delta))
    if method == "rdp":
        return renyi
    shift = analytic.combined_shift(directions[0])
    return min(renyi, pld.epsilon(directions, delta) if shift is None else analytic.epsilon(shift, delta))


def log_moment(plan: StepCounts, adjacency: str, tilt: float) -> float:
    """Return `tilt` times the Renyi divergence of `plan` at order `tilt` + 1, in the worse direction."""
    try:
        return max((rdp.log_moment(composition, tilt) for composition in _directions(plan, adjacency)), default=0.0)
    except NoiselessError:
        return math.inf


def _pure_epsilon(composition: Composition) -> float:
    """The epsilon at delta 0: pure costs add up, and any other noise has none that is finite."""
    pure = [(pair.epsilon, steps) for pair, steps in composition if isinstance(pair, PurePair)]
    if len(pure) < len(composition):
        return math.inf
    return rounded_up(sum((steps * decimal_sum([each]) for each, steps in pure), Fraction()))


def _directions(plan: StepCounts, adjacency: str) -> list[Composition]:
    """The distinct compositions to bound. The same two neighbours face each other in every step."""
    both_ways = [
        [(pair, steps) for pair in sampling.pairs(noise, adjacency)]
        for (sampling, noise), steps in plan.items()
        if steps
    ]
    return list(dict.fromkeys(zip(*both_ways, strict=True)))
