"""The public constants of a run, which are fixed before any record is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

from hushgrad import checks
from hushgrad.accounting import analytic, correlation_design, limits
from hushgrad.accounting.calibration import SideQuery, joint_epsilon, least_noise
from hushgrad.accounting.correlation import (
    MAX_CORRELATED_STEPS,
    CorrelatedGaussian,
    Correlation,
    Pattern,
    Reduction,
    check_steps,
)
from hushgrad.accounting.events import ADJACENCIES, Gaussian, Poisson, Sampler, independent_steps, sampler_named
from hushgrad.accounting.formatting import as_html
from hushgrad.accounting.reserves import FAILURE_FRACTION, Reserve
from hushgrad.errors import DataError, SettingError

DEFAULT_SIDE_FRACTION = 0.05
# What `noise=` and `--noise` take in central training. Only a recipe, which also sets the learning rate, takes "auto".
NOISE_OPTIONS = ("gaussian", "correlated")
# "auto" takes correlated noise where that leaves at most this fraction of the predicted error.
WORTHWHILE_ERROR = 3 / 4
_DEFAULT_EPOCHS = 20
_DEFAULT_STEPS_PER_EPOCH = 30
_MIN_DEFAULT_BATCH = 64
_MAX_DEFAULT_BATCH = 4096


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The sizes, length and noise of a run. `Plan.resolve` makes one from a user's settings.

    Attributes:
        size: The public number of units.
        batch_size: The expected number of units in a step.
        steps: The number of steps.
        noise_multiplier: The standard deviation of each step's fresh noise, in multiples of the clipping norm.
        delta: The delta at which epsilon is stated.
        adjacency: "add-remove", "zero-out" or "replace".
        sampling: "poisson" or "fixed"; with correlated noise, "fixed-turns" or "cyclic-poisson".
        side_releases: The number of Gaussian releases on all the data, such as validation checks.
        side_noise_multiplier: The noise multiplier of each of those, or None if there are none.
        reserves: The parts of the budget for queries before and after the steps.
        correlation: How the noise is correlated across steps, or None if it is independent.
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
    correlation: Correlation | None = None

    @property
    def sample_rate(self) -> float:
        """The fraction of the units that a step takes, on average."""
        return self.batch_size / self.size

    @property
    def sampler(self) -> Sampler | Pattern:
        """The sampling of the steps, as the accountant describes it."""
        return sampler_named(self.sampling, self.sample_rate) if self.correlation is None else self.correlation.pattern

    @property
    def noise(self) -> Gaussian | CorrelatedGaussian:
        """The noise of the steps, as the accountant describes it."""
        if self.correlation is None:
            return Gaussian(noise_multiplier=self.noise_multiplier)
        return replace(self.correlation.matrix, noise_multiplier=self.noise_multiplier)

    @property
    def effective_multiplier(self) -> float:
        """The multiplier of independent noise that would disturb the running sum of the gradients as much."""
        return self.noise_multiplier * (1 if self.correlation is None else self.correlation.relative_error(self.steps))

    def with_correlation(self, correlation: Correlation | None) -> Self:
        """Return the plan with that correlation, or None for independent noise. The multiplier stays as it is."""
        if correlation is not None:
            return replace(self, correlation=correlation, sampling=correlation.pattern.kind)
        return self if self.correlation is None else replace(self, correlation=None, sampling=Poisson.kind)

    def _repr_html_(self) -> str:
        from hushgrad.accounting.render import plan_rows  # It needs `Search`, which needs this module.

        return as_html([plan_rows(self)])

    def reserve(self, purpose: str) -> Reserve:
        """Return the reserve for `purpose`, which the plan must have."""
        return next(reserve for reserve in self.reserves if reserve.purpose == purpose)

    def epsilon_after(self, steps: int) -> float:
        """Return the cost of the first `steps` steps, the side releases and the reserves.

        Short of the last step it is only a progress figure: the guarantee is for the whole plan.
        """
        (sampler, noise), steps = independent_steps(self.sampler, self.noise, limits.steps(steps))
        return joint_epsilon(sampler, noise.noise_multiplier, steps, self._sides, self.delta, self.adjacency, "pld")

    @property
    def _sides(self) -> tuple[SideQuery, ...]:
        sides = [(self.side_releases, self.side_noise_multiplier, 0.0)]
        sides += [(1, reserve.noise_multiplier, reserve.failure) for reserve in self.reserves]
        return tuple(
            SideQuery(count, multiplier, failure) for count, multiplier, failure in sides if multiplier is not None
        )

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
        noise: str | Correlation = "gaussian",
        side_releases: int = 0,
        side_share: float = DEFAULT_SIDE_FRACTION,
        reserves: Sequence[Reserve] = (),
    ) -> Self:
        """Check a run's settings, fill in the defaults, and calibrate the noise.

        Parts of the budget are measured in squared Gaussian shift. They come out of `epsilon`, or on top of what
        `noise_multiplier` costs.

        Args:
            size: The true number of units. With `dataset_size`, nothing depends on it.
            epsilon: The budget. Give this or `noise_multiplier`.
            noise_multiplier: The noise of each step, in multiples of the clipping norm.
            delta: Below 1/N for N units. By default the smaller of 1e-5 and 1/(10 N).
            epochs: The expected number of passes over the data; by default 20. Give this or `steps`.
            steps: The number of steps.
            batch_size: The expected number of units in a step. By default N/30, kept between 64 and 4,096, and at most
                N.
            dataset_size: A declared, public number of units.
            adjacency: By default "add-remove" with a `dataset_size`, and "zero-out" without. It may be "replace".
            sampling: "poisson" or "fixed".
            noise: "gaussian" for independent noise, or "correlated", which brings its own sampling. "auto" takes the
                latter where `epsilon` is given and it cuts the predicted error by a quarter. Another plan's
                `correlation` keeps that plan's matrix.
            side_releases: The number of Gaussian releases on all the data.
            side_share: About the fraction of the budget that those take together.
            reserves: Further parts of the budget to set aside.

        Returns:
            The plan, with the noise of its steps, side releases and reserves filled in.

        Raises:
            SettingError: A setting is out of range or contradicts another, or no noise reaches `epsilon`.
            DataError: `size` is 0 and no `dataset_size` is declared.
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
        sampler_named(sampling, batch_size / size)
        _check_noise(noise, sampling, steps)
        releases = limits.steps(side_releases, name="side_releases")
        fraction = checks.number("side_share", side_share, "above 0 and below 1", lambda x: 0 < x < 1)
        set_aside = (fraction if releases else 0.0) + sum(reserve.share for reserve in reserves)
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
        if isinstance(noise, Correlation):
            plan = plan.with_correlation(correlation_design.refitted(noise, size, batch_size, steps))
        if epsilon is None:
            if noise == "correlated":
                # With no budget to compare them at, the pattern is the one whose best matrix suits every budget.
                turns = correlation_design.turns_for(size, batch_size, steps)
                plan = plan.with_correlation(correlation_design.best_for(turns, steps))
            if not set_aside:
                return plan
            whole = whole_multiplier(plan.epsilon_after(steps), delta, adjacency) * math.sqrt(1 - set_aside)
            return plan._with_side_noise(whole, releases, fraction, reserves)
        target = limits.target(epsilon)
        delta = limits.delta(delta)
        steps = limits.steps(steps)
        if set_aside:
            plan = plan._with_side_noise(whole_multiplier(target, delta, adjacency), releases, fraction, reserves)
        if noise == "correlated":
            return plan._best_correlated(target)
        plan = plan._calibrated(target)
        if noise == "auto" and plan._may_gain_by_correlation(target):
            correlated = plan._best_correlated(target)
            if correlated.effective_multiplier <= WORTHWHILE_ERROR * plan.effective_multiplier:
                return correlated
        return plan

    def _calibrated(self, target: float) -> Self:
        """Return the plan with the least noise that keeps it within `target`."""
        if self.correlation is None:
            sampler = sampler_named(self.sampling, self.sample_rate)
            reduced = Reduction(self.sample_rate, self.steps, sensitivity=1)
        else:
            reduced = self.correlation.reduction(self.steps)
            sampler = Poisson(rate=reduced.rate)
        least = least_noise(
            target=target,
            delta=self.delta,
            sampler=sampler,
            steps=reduced.steps,
            adjacency=self.adjacency,
            method="pld",
            sides=self._sides,
        )
        return replace(self, noise_multiplier=_multiplier(least * reduced.sensitivity))

    def _best_correlated(self, target: float) -> Self:
        """Return the plan with the correlated noise that has the least predicted error within `target`."""

        def calibrate(correlation: Correlation) -> float:
            return self.with_correlation(correlation)._calibrated(target).noise_multiplier

        best = correlation_design.best_correlation(self.size, self.batch_size, self.steps, calibrate)
        return self.with_correlation(best)._calibrated(target)

    def _may_gain_by_correlation(self, target: float) -> bool:
        """Whether a search is worth its time: correlation does not beat putting every unit in every step."""
        in_full_batches = whole_multiplier(target, self.delta, self.adjacency) * math.sqrt(self.steps)
        is_possible = self.sampling == Poisson.kind and self.steps <= MAX_CORRELATED_STEPS
        return is_possible and in_full_batches * self.sample_rate <= WORTHWHILE_ERROR * self.noise_multiplier

    def _with_side_noise(self, whole: float, releases: int, fraction: float, reserves: Sequence[Reserve]) -> Self:
        """Return the plan with the noise of its side releases and reserves, given the `whole_multiplier`."""

        def calibrated(reserve: Reserve) -> Reserve:
            if reserve.noise_multiplier is not None:
                return reserve
            failure = min(reserve.most_failure, float(f"{FAILURE_FRACTION * self.delta:.3g}"))
            return replace(reserve, noise_multiplier=whole / math.sqrt(reserve.share), failure=failure)

        side = whole * math.sqrt(releases / fraction) if releases else None
        return replace(
            self, side_releases=releases, side_noise_multiplier=side, reserves=tuple(map(calibrated, reserves))
        )


def whole_multiplier(epsilon: float, delta: float, adjacency: str) -> float:
    """Return the noise multiplier of one Gaussian release that would take the whole budget."""
    return (2 if adjacency == "replace" else 1) / analytic.shift_for(min(epsilon, 1e6), delta)


def _check_noise(noise: str | Correlation, sampling: str, steps: int) -> None:
    if noise == "auto" or (
        not isinstance(noise, Correlation) and checks.choice("noise", noise, NOISE_OPTIONS) == "gaussian"
    ):
        return
    check_steps(steps)
    if sampling != Poisson.kind:
        raise SettingError(
            f"noise 'correlated' cannot go with sampling {sampling!r}: it needs units to take turns, and draws its "
            "batches accordingly. Leave out one of them."
        )


def _multiplier(value: object) -> float:
    return checks.number("noise_multiplier", value, "a number from 1e-100 to 1e12", lambda x: 1e-100 <= x <= 1e12)


def delta_for(size: int, delta: float | None) -> float:
    """Return `delta`, or the default if it is None. Raise SettingError unless it suits `size` units."""
    limit = f"above 0 and below 1/N = {1 / size:.3g}, at which a run could publish all of one unit's data"
    delta = min(1e-5, 1 / (10 * size)) if delta is None else delta
    return checks.number("delta", delta, limit, lambda x: 0 < x < 1 / size)


def steps_for(epochs: float, sample_rate: Fraction) -> int:
    """Return the number of steps that make `epochs` expected passes over the data, rounded up."""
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
        return min(size, _MAX_DEFAULT_BATCH, max(_MIN_DEFAULT_BATCH, size // _DEFAULT_STEPS_PER_EPOCH))
    if checks.count("batch_size", batch_size) > size:
        raise SettingError(f"batch_size must be at most the number of units in the data, {size}, but is {batch_size}.")
    return int(batch_size)


def _steps(epochs: float | None, steps: int | None, sample_rate: Fraction) -> int:
    if steps is None:
        return steps_for(_DEFAULT_EPOCHS if epochs is None else epochs, sample_rate)
    if epochs is not None:
        raise SettingError(f"Give epochs or steps, not both: epochs is {epochs!r} and steps is {steps!r}.")
    return checks.count("steps", steps)
