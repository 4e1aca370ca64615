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

_UNSPENT = 1e-3  # the share of the target that may go unused
_MOST_PROBES = 60


class Side(NamedTuple):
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
    """A noise multiplier whose reported epsilon is at most `epsilon`, and within about 0.1% of it.

    The other arguments are those of `hushgrad.epsilon`.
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
    sampler: Sampler, multiplier: float, steps: int, sides: tuple[Side, ...], delta: float, adjacency: str, method: str
) -> float:
    plan: composition.Plan = {(sampler, Gaussian(noise_multiplier=multiplier)): steps}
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
    sides: tuple[Side, ...] = (),
) -> float:
    """`calibrate` for settings that have been checked, leaving room for the `sides`."""
    sample_rate = sampler.rate
    if sample_rate < 1 and delta >= (ever_drawn := -math.expm1(steps * math.log1p(-sample_rate))):
        raise SettingError(
            f"delta must be below {ever_drawn:.3g}, the chance that a unit is ever sampled, "
            f"but is {delta!r}: it would be met with no noise at all. Lower delta."
        )

    def cost(multiplier: float) -> float:
        return joint_epsilon(sampler, multiplier, steps, sides, delta, adjacency, method)

    guess = _first_guess(target, delta, sample_rate, steps) * (2 if isinstance(sampler, FixedSize) else 1)
    multiplier = least_multiplier(cost, target, guess)
    if multiplier == math.inf:
        raise SettingError(
            f"epsilon {target!r} at delta {delta!r} is out of reach for any noise multiplier up to "
            f"{limits.LARGEST_MULTIPLIER:g}. Raise epsilon or delta, or take fewer steps."
        )
    return multiplier


def _first_guess(target: float, delta: float, rate: float, steps: int) -> float:
    """Treats the total loss as normal. That only picks where the search starts."""
    deviations = 0.85 * math.sqrt(-2 * math.log(delta))
    shift = 2 * target / (math.sqrt(deviations**2 + 2 * target) + deviations)
    return 1 / math.sqrt(math.log1p((shift / max(rate, limits.SMALLEST_RATE)) ** 2 / steps))


def least_multiplier(
    cost: Callable[[float], float], target: float, multiplier: float, *, unspent: float = _UNSPENT
) -> float:
    """The smallest multiplier seen to cost at most `target`, or infinity.

    Log cost is nearly linear in log multiplier, so secant steps arrive in a few probes. Where one would leave
    the bracket, or the bracket is slow to close, it is halved instead.
    """
    aim = target * (1 - unspent / 2)
    too_small, sufficient = 0.0, math.inf
    previous: tuple[float, float] | None = None
    for probe in range(_MOST_PROBES):
        multiplier = min(max(multiplier, limits.SMALLEST_MULTIPLIER), limits.LARGEST_MULTIPLIER)
        if not too_small < multiplier < sufficient or sufficient < too_small * (1 + 1e-6):
            break
        spent = cost(multiplier)
        if target * (1 - unspent) <= spent <= target:
            return multiplier
        too_small, sufficient = (too_small, multiplier) if spent <= target else (multiplier, sufficient)

        position, miss = math.log(multiplier), math.log(max(spent / aim, 1e-6))
        slope = (miss - previous[1]) / (position - previous[0]) if previous else -2.0
        previous = position, miss
        multiplier *= math.exp(min(max(-miss / min(slope, -0.1), -2.0), 2.0))
        bracketed = too_small > 0 and sufficient < math.inf
        if bracketed and (not too_small < multiplier < sufficient or (probe > 5 and probe % 2 == 0)):
            multiplier = math.sqrt(too_small * sufficient)
    return sufficient
