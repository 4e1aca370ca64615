"""The least noise that keeps a plan within a target epsilon."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from hushgrad import checks
from hushgrad.accounting import composition, limits
from hushgrad.accounting.events import ADJACENCIES, FixedSize, Gaussian, Poisson, Sampler, sampler_named
from hushgrad.accounting.numerics import decimal_sum, rounded_up
from hushgrad.errors import SettingError

_UNSPENT = 1e-3  # the fraction of the target that may go unused
_MAX_PROBES = 60


class SideQuery(NamedTuple):
    """Gaussian releases on all the data, made beside the sampled steps."""

    releases: int
    noise_multiplier: float
    failure: float = 0.0


def calibrate(
    *,
    epsilon: float,
    delta: float,
    sample_rate: float,
    steps: int,
    adjacency: str = "add-remove",
    sampling: str = "poisson",
    method: str = "pld",
) -> float:
    """Find the noise multiplier that keeps DP-SGD within a target epsilon.

    Args:
        epsilon: The target, from 1e-6 to 1e6.
        delta: The delta at which it is stated: from 1e-30, and below the probability that a unit is ever sampled.
        sample_rate: The probability that a unit joins a step: above 0, up to 1.
        steps: The number of steps, from 1 to 1e9.
        adjacency: How neighbouring data sets differ: "add-remove", "zero-out" or "replace".
        sampling: "poisson", or "fixed" for batches of one size, which need far more noise.
        method: The accountant: "pld" or "rdp", as for `hushgrad.epsilon`.

    Returns:
        A noise multiplier whose reported epsilon is at most `epsilon`, and within about 0.1% of it.

    Raises:
        SettingError: An argument is out of range, no noise reaches the target, or `delta` is so large that it would be
            met with no noise at all.
    """
    return least_noise(
        target=limits.target(epsilon),
        delta=limits.delta(delta),
        sampler=sampler_named(sampling, limits.rate("sample_rate", sample_rate)),
        steps=limits.steps(steps, least=1),
        adjacency=checks.choice("adjacency", adjacency, ADJACENCIES),
        method=checks.choice("method", method, composition.METHODS),
    )


def joint_epsilon(
    sampler: Sampler,
    multiplier: float,
    steps: int,
    sides: tuple[SideQuery, ...],
    delta: float,
    adjacency: str,
    method: str,
) -> float:
    """Return an upper bound on the epsilon of the sampled steps together with the `sides`."""
    plan: composition.StepCounts = {(sampler, Gaussian(noise_multiplier=multiplier)): steps}
    for side in sides:
        mechanism = Poisson(rate=1), Gaussian(noise_multiplier=side.noise_multiplier)
        plan[mechanism] = plan.get(mechanism, 0) + side.releases
    failure = rounded_up(decimal_sum(side.failure for side in sides))
    return composition.plan_epsilon(plan, delta, adjacency, method, failure)


@lru_cache(maxsize=1024)
def least_noise(
    *,
    target: float,
    delta: float,
    sampler: Sampler,
    steps: int,
    adjacency: str,
    method: str,
    sides: tuple[SideQuery, ...] = (),
) -> float:
    """Return the multiplier as `calibrate` does, for settings already checked, leaving room for the `sides`."""
    sample_rate = sampler.rate
    ever_drawn = -math.expm1(steps * math.log1p(-sample_rate)) if sample_rate < 1 else 1.0
    if sample_rate < 1 and delta >= ever_drawn:
        raise SettingError(
            f"delta must be below {ever_drawn:.3g}, the probability that a unit is ever sampled, "
            f"but is {delta!r}: it would be met with no noise at all. Lower delta."
        )

    def cost(multiplier: float) -> float:
        return joint_epsilon(sampler, multiplier, steps, sides, delta, adjacency, method)

    guess = _first_guess(target, delta, sample_rate, steps) * (2 if isinstance(sampler, FixedSize) else 1)
    multiplier = find_multiplier(cost, target, guess)
    if multiplier == math.inf:
        raise SettingError(
            f"epsilon {target!r} at delta {delta!r} is out of reach for any noise multiplier up to "
            f"{limits.MAX_MULTIPLIER:g}. Raise epsilon or delta, or take fewer steps."
        )
    return multiplier


def _first_guess(target: float, delta: float, rate: float, steps: int) -> float:
    """Guess a multiplier by treating the total loss as normal. That only picks where the search starts."""
    stds = 0.85 * math.sqrt(-2 * math.log(delta))
    shift = 2 * target / (math.sqrt(stds**2 + 2 * target) + stds)
    return 1 / math.sqrt(math.log1p((shift / max(rate, limits.MIN_RATE)) ** 2 / steps))


def find_multiplier(
    cost: Callable[[float], float], target: float, multiplier: float, *, unspent: float = _UNSPENT
) -> float:
    """Search from `multiplier`, and return the smallest one seen to cost at most `target`, or infinity.

    Log cost is nearly linear in log multiplier, so secant steps arrive in a few probes. Where one would leave
    the bracket, or the bracket is slow to close, it is halved instead.
    """
    aim = target * (1 - unspent / 2)
    too_small = 0.0
    sufficient = math.inf
    previous: tuple[float, float] | None = None
    for probe in range(_MAX_PROBES):
        multiplier = min(max(multiplier, limits.MIN_MULTIPLIER), limits.MAX_MULTIPLIER)
        if not too_small < multiplier < sufficient or sufficient < too_small * (1 + 1e-6):
            break
        spent = cost(multiplier)
        if target * (1 - unspent) <= spent <= target:
            return multiplier
        if spent <= target:
            sufficient = multiplier
        else:
            too_small = multiplier

        position = math.log(multiplier)
        miss = math.log(max(spent / aim, 1e-6))
        slope = (miss - previous[1]) / (position - previous[0]) if previous else -2.0
        previous = position, miss
        multiplier *= math.exp(min(max(-miss / min(slope, -0.1), -2.0), 2.0))
        bracketed = too_small > 0 and sufficient < math.inf
        if bracketed and (not too_small < multiplier < sufficient or (probe > 5 and probe % 2 == 0)):
            multiplier = math.sqrt(too_small * sufficient)
    return sufficient
