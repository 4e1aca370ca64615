"""The public constants of a run, settled before any record is read."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

from hushgrad import checks
from hushgrad.accounting import analytic, limits
from hushgrad.accounting.calibration import Side, least_noise, with_side_releases
from hushgrad.accounting.composition import plan_epsilon
from hushgrad.accounting.events import ADJACENCIES, Sampler, sampler_named
from hushgrad.errors import DataError, SettingError

SIDE_SHARE = 0.05
_DEFAULT_EPOCHS = 20
_DEFAULT_STEPS_PER_EPOCH = 30
_DEFAULT_BATCH_RANGE = 64, 4096


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`size` and `batch_size` count units.

    The `side_releases` are Gaussian releases on all the data (Poisson sampling at rate 1), such as validation
    checks, each with `side_noise_multiplier`.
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

    @property
    def sample_rate(self) -> float:
        return self.batch_size / self.size

    @property
    def sampler(self) -> Sampler:
        return sampler_named(self.sampling, self.sample_rate)

    def epsilon_after(self, steps: int) -> float:
        """The cost of the first `steps` steps and all the side releases. Short of the end, a progress figure."""
        multiplier = self.side_noise_multiplier
        side = None if multiplier is None else Side(self.side_releases, multiplier)
        taken = with_side_releases(self.sampler, self.noise_multiplier, limits.steps(steps), side)
        return plan_epsilon(taken, self.delta, self.adjacency, "pld")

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
    ) -> Self:
        """Check the settings and fill in the rest. With `dataset_size`, nothing depends on the true `size`.

        The side releases take about `side_share` of the budget, measured in squared Gaussian shift: out of
        `epsilon`, or on top of what `noise_multiplier` costs.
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
        side = None
        if epsilon is not None:
            target, delta, steps = limits.target(epsilon), limits.delta(delta), limits.steps(steps)
            side = _side(releases, share, target, delta, adjacency) if releases else None
            noise_multiplier = least_noise(
                target=target, delta=delta, sampler=sampler, steps=steps, adjacency=adjacency, method="pld", side=side
            )
        noise_multiplier = checks.number(
            "noise_multiplier",
            noise_multiplier,
            "a number from 1e-100 to 1e12",
            lambda x: 1e-100 <= x <= 1e12,
        )
        plan = cls(
            size=size,
            batch_size=batch_size,
            steps=steps,
            noise_multiplier=noise_multiplier,
            delta=delta,
            adjacency=adjacency,
            sampling=sampling,
        )
        if not releases:
            return plan
        side = side or _side(releases, share / (1 - share), plan.epsilon_after(steps), delta, adjacency)
        return replace(plan, side_releases=releases, side_noise_multiplier=side.noise_multiplier)


def _side(releases: int, share: float, epsilon: float, delta: float, adjacency: str) -> Side:
    """Releases that have `share` of the squared shift of one Gaussian release at `epsilon`."""
    shift = analytic.shift_for(min(epsilon, 1e6), delta) * math.sqrt(share / releases)
    return Side(releases, (2 if adjacency == "replace" else 1) / shift)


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
            "Declare a public dataset_size, or leave adjacency out for 'zero-out', which costs the same."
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
