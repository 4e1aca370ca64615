"""The least noise that keeps a federation within a target epsilon, under each trust model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from hushgrad import checks
from hushgrad.accounting import analytic, limits
from hushgrad.accounting.calibration import calibrate, find_multiplier, least_noise
from hushgrad.accounting.composition import plan_epsilon
from hushgrad.accounting.events import ADJACENCIES, NOISES, Gaussian, Laplace, Noise, Poisson, independent_steps
from hushgrad.accounting.federation import Spend, group_epsilon, rivals, worst_sites_epsilon
from hushgrad.accounting.plan import Plan, delta_for
from hushgrad.aliases import KeywordArguments
from hushgrad.errors import SettingError

# Beyond this many distinct plans, sites that are within a factor of `_ALIKE` all get the noise of the costliest.
_MAX_CALIBRATIONS = 32
_ALIKE = 1.04


def central_noise(
    *,
    epsilon: float,
    delta: float,
    sample_rate: float,
    rounds: int,
    adjacency: str = "zero-out",
    sites_per_person: int = 1,
) -> Gaussian:
    """Calibrate the noise that a trusted server adds to the sum over a Poisson-sampled cohort.

    Args:
        epsilon: The budget against readers of the model.
        delta: The delta at which it is stated.
        sample_rate: The probability that a client joins a round.
        rounds: The number of rounds.
        adjacency: "add-remove", "zero-out" or "replace".
        sites_per_person: The most clients at which one person may appear.

    Returns:
        The noise for each round.

    Raises:
        SettingError: An argument is out of range, or no noise reaches `epsilon`.
    """
    members = limits.sites_per_person(sites_per_person)
    epsilon_each = limits.target(epsilon) / members
    multiplier = calibrate(
        epsilon=epsilon_each, delta=delta, sample_rate=sample_rate, steps=rounds, adjacency=adjacency
    )
    if members > 1:

        def cost(candidate: float) -> float:
            mechanism = Poisson(rate=sample_rate), Gaussian(noise_multiplier=candidate)
            return group_epsilon(((mechanism, rounds),), members, delta, adjacency)

        multiplier = multiplier_within(cost, epsilon, multiplier)
    return Gaussian(noise_multiplier=multiplier)


def local_noise(
    *,
    epsilon: float,
    delta: float,
    participations: int,
    kind: str = "gaussian",
    adjacency: str = "zero-out",
    sites_per_person: int = 1,
) -> Noise:
    """Calibrate the noise that a client adds to its own update, with no amplification by subsampling.

    Args:
        epsilon: The budget against the server.
        delta: The delta at which it is stated. Laplace noise is calibrated to a pure epsilon, whatever this is.
        participations: The most rounds that a client joins.
        kind: "gaussian" or "laplace".
        adjacency: "zero-out" or "replace".
        sites_per_person: The most clients at which one person may appear.

    Returns:
        The noise for each update, a `Gaussian` or a `Laplace`.

    Raises:
        SettingError: An argument is out of range, or no noise reaches `epsilon`.
    """
    target = limits.target(epsilon)
    releases = limits.steps(participations, name="participations", least=1) * limits.sites_per_person(sites_per_person)
    sensitivity = 2 if checks.choice("adjacency", adjacency, ADJACENCIES) == "replace" else 1
    noise: Noise
    if checks.choice("kind", kind, NOISES) == Laplace.kind:
        noise = Laplace(noise_multiplier=sensitivity * releases / target)
        delta = 0.0
    else:
        noise = Gaussian(
            noise_multiplier=sensitivity * math.sqrt(releases) / analytic.shift_for(target, limits.delta(delta))
        )
    # The accountant rounds against us, and has the last word.
    for excess in (0, 1e-15, 1e-12, 1e-9, 1e-6, 1e-3):
        raised = replace(noise, noise_multiplier=noise.noise_multiplier * (1 + excess))
        if plan_epsilon({(Poisson(rate=1), raised): releases}, delta, adjacency, "pld") <= target:
            return raised
    raise _out_of_reach(target)


def plan_sites(
    sizes: Sequence[int],
    *,
    steps: int | Sequence[int],
    batch_size: int | Sequence[int] | None = None,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    delta: float | None = None,
    adjacency: str | None = None,
    sampling: str = "poisson",
    sites_per_person: int = 1,
) -> list[Plan]:
    """Plan DP-SGD at each silo, such that any `sites_per_person` of them together cost at most `epsilon`.

    Beyond 32 distinct plans, silos within 4% in sample rate and steps all get the multiplier of the costliest.

    Args:
        sizes: The number of units at each of up to 10,000 silos.
        steps: A silo's local steps over all rounds: one number, or one for each silo.
        batch_size: The expected batch: one number, or one for each silo. The default is that of `Plan.resolve`.
        epsilon: The budget. Give this or `noise_multiplier`.
        noise_multiplier: The noise of every silo's steps.
        delta: Below 1/N for the N units of all the silos. By default the smaller of 1e-5 and 1/(10 N).
        adjacency: "zero-out", the default, or "replace".
        sampling: "poisson" or "fixed".
        sites_per_person: The most silos at which one person may appear.

    Returns:
        A plan for each silo, in the order of `sizes`.

    Raises:
        SettingError: An argument is out of range, or no noise reaches `epsilon`.
    """
    sizes = [checks.count("a site's size", size) for size in sizes]
    limits.at_most("the number of sites", checks.count("the number of sites", len(sizes)), limits.MAX_SITES)
    most = min(limits.sites_per_person(sites_per_person), len(sizes))
    # Any multiplier will do until it is calibrated. Giving both or neither is left for `resolve` to refuse.
    calibrated = epsilon is not None and noise_multiplier is None
    shared: KeywordArguments = {
        "epsilon": None if calibrated else epsilon,
        "noise_multiplier": 1.0 if calibrated else noise_multiplier,
        "delta": delta_for(sum(sizes), delta),
        "adjacency": adjacency,
        "sampling": sampling,
    }
    each = zip(
        sizes,
        _for_each_site("steps", steps, len(sizes)),
        _for_each_site("batch_size", batch_size, len(sizes)),
        strict=True,
    )
    plans = [Plan.resolve(size, steps=length, batch_size=batch, **shared) for size, length, batch in each]
    return list(_calibrated(tuple(plans), limits.target(epsilon), most)) if calibrated else plans


@lru_cache(maxsize=64)
def _calibrated(plans: tuple[Plan, ...], target: float, most: int) -> tuple[Plan, ...]:
    delta = plans[0].delta
    adjacency = plans[0].adjacency
    crowded = len({(plan.sample_rate, plan.steps) for plan in plans}) > _MAX_CALIBRATIONS

    def kind(plan: Plan) -> tuple[float, ...]:
        figures = plan.sample_rate, plan.steps
        return tuple(math.ceil(math.log(figure, _ALIKE)) for figure in figures) if crowded else figures

    alike: dict[tuple[float, ...], list[Plan]] = {}
    for plan in plans:
        alike.setdefault(kind(plan), []).append(plan)
    multipliers = {
        key: least_noise(
            target=target,
            delta=delta,
            sampler=max(group, key=lambda plan: plan.sample_rate).sampler,
            steps=limits.steps(most * max(plan.steps for plan in group)),
            adjacency=adjacency,
            method="pld",
        )
        for key, group in alike.items()
    }

    def scaled(factor: float) -> tuple[Plan, ...]:
        return tuple(replace(plan, noise_multiplier=factor * multipliers[kind(plan)]) for plan in plans)

    def cost(factor: float) -> float:
        spends = rivals(((_spend(plan), 1) for plan in scaled(factor)), most)
        return worst_sites_epsilon(spends, most, delta, adjacency)

    # Each silo now fits when composed with copies of itself, which does not yet prove it for a mixture.
    return scaled(1.0 if cost(1.0) <= target else multiplier_within(cost, target, 1.0))


def _spend(plan: Plan) -> Spend:
    return (independent_steps(plan.sampler, plan.noise, plan.steps),)


def _for_each_site(name: str, value: int | Sequence[int] | None, sites: int) -> Sequence[int | None]:
    if not isinstance(value, Sequence):
        return [value] * sites
    if len(value) != sites:
        raise SettingError(f"{name} must be one number, or one for each of the {sites} sites, but has {len(value)}.")
    return value


def multiplier_within(cost: Callable[[float], float], target: float, guess: float, unspent: float = 5e-3) -> float:
    """Return a multiplier whose `cost` is at most `target`, and leaves about the fraction `unspent` of it or less."""
    found = find_multiplier(cost, target, guess, unspent=unspent)
    if found == math.inf:
        raise _out_of_reach(target)
    return found


def _out_of_reach(target: float) -> SettingError:
    return SettingError(
        f"epsilon {target!r} is out of reach for any noise multiplier from {limits.MIN_MULTIPLIER:g} to "
        f"{limits.MAX_MULTIPLIER:g}. Change epsilon, or the number of rounds."
    )
