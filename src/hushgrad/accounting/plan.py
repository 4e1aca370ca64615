"""The public constants of a run, settled before any record is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

from hushgrad import checks
from hushgrad.accounting import analytic, limits
from hushgrad.accounting.calibration import Side, joint_epsilon, least_noise
from hushgrad.accounting.events import ADJACENCIES, Sampler, sampler_named
from hushgrad.accounting.reserves import FAILURE_SHARE, Reserve
from hushgrad.errors import DataError, SettingError

SIDE_SHARE = 0.05
_DEFAULT_EPOCHS = 20
_DEFAULT_STEPS_PER_EPOCH = 30
_DEFAULT_BATCH_RANGE = 64, 4096


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`size` and `batch_size` count units.

    The `side_releases` are Gaussian releases on all the data (Poisson sampling at rate 1), such as validation
    checks, each with `side_noise_multiplier`. The `reserves` are for queries before and after the steps.
    """

    size: int
    batch_size: int
    steps: int
    noise_multiplier: float
    delta: float
    adjacency: str
    sampling: str = "poisson"
    side_releases: int = 0
    side_noise_multiplier: float | None = None
    reserves: tuple[Reserve, ...] = ()

    @property
    def sample_rate(self) -> float:
        return self.batch_size / self.size

    @property
    def sampler(self) -> Sampler:
        return sampler_named(self.sampling, self.sample_rate)

    def reserve(self, purpose: str) -> Reserve:
        return next(reserve for reserve in self.reserves if reserve.purpose == purpose)

    def epsilon_after(self, steps: int) -> float:
        """The cost of the first `steps` steps and all that is beside them. Short of the end, a progress figure."""
        taken = self.sampler, self.noise_multiplier, limits.steps(steps)
        return joint_epsilon(*taken, self._sides, self.delta, self.adjacency, "pld")

    @property
    def _sides(self) -> tuple[Side, ...]:
        sides = [(self.side_releases, self.side_noise_multiplier, 0.0)]
        sides += [(1, reserve.noise_multiplier, reserve.failure) for reserve in self.reserves]
        return tuple(Side(count, multiplier, failure) for count, multiplier, failure in sides if multiplier is not None)

    @classmethod
    def resolve(
        cls,
        size: int,
        *,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        delta: float | None = None,
        epochs: float | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        dataset_size: int | None = None,
        adjacency: str | None = None,
        sampling: str = "poisson",
        side_releases: int = 0,
        side_share: float = SIDE_SHARE,
        reserves: Sequence[Reserve] = (),
    ) -> Self:
        """Check the settings and fill in the rest. With `dataset_size`, nothing depends on the true `size`.

        The side releases take about `side_share` of the budget, measured in squared Gaussian shift: out of
        `epsilon`, or on top of what `noise_multiplier` costs. So does each of `reserves` take its share.
        """
        if (epsilon is None) == (noise_multiplier is None):
            raise SettingError(
                "Give exactly one of epsilon and noise_multiplier. Epsilon 1 is strong protection, "
                "3 a common balance, and 8 weak but still meaningful."
            )
        adjacency = _adjacency(adjacency, declared=dataset_size is not None)
        if dataset_size is not None:
            size = checks.count("dataset_size", dataset_size)
        elif size == 0:
            raise DataError("data is empty. Give at least one record.")
        batch_size = _batch_size(batch_size, size)
        steps = _steps(epochs, steps, Fraction(batch_size, size))
        delta = delta_for(size, delta)
        sampler = sampler_named(sampling, batch_size / size)
        releases = limits.steps(side_releases, name="side_releases")
        share = checks.number("side_share", side_share, "above 0 and below 1", lambda x: 0 < x < 1)
        set_aside = share * bool(releases) + sum(reserve.share for reserve in reserves)
        if set_aside >= 1:
            raise SettingError(
                f"The shares of validation and of other queries add up to {set_aside:.3g}. Keep below 1."
            )
        plan = cls(
            size=size,
            batch_size=batch_size,
            steps=steps,
            noise_multiplier=math.inf if noise_multiplier is None else _multiplier(noise_multiplier),
            delta=delta,
            adjacency=adjacency,
            sampling=sampling,
        )
        if epsilon is None:
            if not set_aside:
                return plan
            whole = whole_multiplier(plan.epsilon_after(steps), delta, adjacency) * math.sqrt(1 - set_aside)
            return plan._setting_aside(whole, releases, share, reserves)
        target, delta, steps = limits.target(epsilon), limits.delta(delta), limits.steps(steps)
        if set_aside:
            plan = plan._setting_aside(whole_multiplier(target, delta, adjacency), releases, share, reserves)
        least = least_noise(
            target=target,
            delta=delta,
            sampler=sampler,
            steps=steps,
            adjacency=adjacency,
            method="pld",
            sides=plan._sides,
        )
        return replace(plan, noise_multiplier=_multiplier(least))

    def _setting_aside(self, whole: float, releases: int, share: float, reserves: Sequence[Reserve]) -> Self:
        def settled(reserve: Reserve) -> Reserve:
            if reserve.noise_multiplier is not None:
                return reserve
            failure = min(reserve.most_failure, float(f"{FAILURE_SHARE * self.delta:.3g}"))
            return replace(reserve, noise_multiplier=whole / math.sqrt(reserve.share), failure=failure)

        side = whole * math.sqrt(releases / share) if releases else None
        return replace(self, side_releases=releases, side_noise_multiplier=side, reserves=tuple(map(settled, reserves)))


def whole_multiplier(epsilon: float, delta: float, adjacency: str) -> float:
    """The noise multiplier of one Gaussian release that would take the whole budget."""
    return (2 if adjacency == "replace" else 1) / analytic.shift_for(min(epsilon, 1e6), delta)


def _multiplier(value: object) -> float:
    return checks.number("noise_multiplier", value, "a number from 1e-100 to 1e12", lambda x: 1e-100 <= x <= 1e12)


def delta_for(size: int, delta: float | None) -> float:
    """`delta` if it suits `size` units, or the default if it is None."""
    limit = f"above 0 and below 1/N = {1 / size:.3g}, at which a run could publish all of one unit's data"
    delta = min(1e-5, 1 / (10 * size)) if delta is None else delta
    return checks.number("delta", delta, limit, lambda x: 0 < x < 1 / size)


def steps_for(epochs: float, sample_rate: Fraction) -> int:
    # Through text, so that 0.1 means a tenth and not the float just above it, which could add a step.
    return math.ceil(Fraction(str(checks.positive("epochs", epochs))) / sample_rate)


def _adjacency(adjacency: str | None, *, declared: bool) -> str:
    if adjacency is None:
        return "add-remove" if declared else "zero-out"
    if adjacency == "add-remove" and not declared:
        raise SettingError(
            "adjacency 'add-remove' hides the number of units, so the sample rate cannot be taken from it. "
            "Declare a public dataset_size (--dataset-size). Or, unless a ledger has fixed the adjacency, leave it out "
            "for 'zero-out', which costs the same."
        )
    return checks.choice("adjacency", adjacency, ADJACENCIES)


def _batch_size(batch_size: int | None, size: int) -> int:
    if batch_size is None:
        least, most = _DEFAULT_BATCH_RANGE
        return min(size, most, max(least, size // _DEFAULT_STEPS_PER_EPOCH))
    if checks.count("batch_size", batch_size) > size:
        raise SettingError(f"batch_size must be at most the number of units in the data, {size}, but is {batch_size}.")
    return int(batch_size)


def _steps(epochs: float | None, steps: int | None, sample_rate: Fraction) -> int:
    if steps is None:
        return steps_for(_DEFAULT_EPOCHS if epochs is None else epochs, sample_rate)
    if epochs is not None:
        raise SettingError(f"Give epochs or steps, not both: epochs is {epochs!r} and steps is {steps!r}.")
    return checks.count("steps", steps)
