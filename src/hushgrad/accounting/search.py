"""The cost of running a random number of trials and releasing only the best (Papernot and Steinke, 2022)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count
from typing import Any, Self

from hushgrad import checks
from hushgrad.accounting import composition, limits, rdp
from hushgrad.accounting.calibration import find_multiplier
from hushgrad.accounting.events import ADJACENCIES, ClippedSum, Event, Gaussian, Poisson
from hushgrad.accounting.numerics import ROUND_OFF, bisect, minimise
from hushgrad.accounting.plan import Plan
from hushgrad.aliases import KeywordArguments
from hushgrad.errors import SettingError

GEOMETRIC = 1.0
LOGARITHMIC = 0.0

_UNDESCRIBED = ClippedSum(
    contribution="each unit's contribution, in multiples of the candidate's threshold",
    bound=1.0,
    bound_choice="set by the candidate",
    normalisation="set by the candidate",
)


@dataclass(frozen=True, kw_only=True)
class Search:
    """A search in which each trial draws one of `candidates` at random, without regard to earlier trials.

    The bound holds only if the number of trials comes from `trials`, is never capped, and stays secret, as do
    all trials but the best.

    Attributes:
        mean_trials: The mean of the number of trials, which is truncated negative binomial: above 1, up to 1000.
        candidates: For each of up to 1000 settings that may be drawn, all that one trial releases, its score included.
        shape: 1 for a geometric number of trials; 0 for a logarithmic one, which is cheaper and more often 1. It may
            be from 0 to 10.
        beside: What is released once, and not by each trial: preprocessing before, or a query on the winner.

    Raises:
        SettingError: A field is out of range, a candidate is empty, or a trial has a failure probability.
    """

    mean_trials: float
    candidates: tuple[tuple[Event, ...], ...]
    shape: float = GEOMETRIC
    beside: tuple[Event, ...] = ()

    def __post_init__(self) -> None:
        limits.instance("candidates", self.candidates, tuple, list)
        limits.at_most("the number of candidates", len(self.candidates), limits.MAX_CANDIDATES)
        if not self.candidates or not all(map(composition.plan_of, self.candidates)):
            raise SettingError("candidates must hold at least one list of events, and no empty one.")
        if any(map(composition.failure_of, self.candidates)):
            raise SettingError("A trial cannot have a failure probability. Make that query once, beside the search.")
        composition.plan_of(self.beside)
        limits.set_fields(
            self,
            beside=tuple(self.beside),
            mean_trials=checks.number(
                "mean_trials", self.mean_trials, "above 1 and at most 1000", lambda x: 1 < x <= 1e3
            ),
            candidates=tuple(map(tuple, self.candidates)),
            shape=checks.number("shape", self.shape, "from 0 to 10", lambda x: 0 <= x <= 10),
        )

    @classmethod
    def over(
        cls, plans: Sequence[Plan], *, mean_trials: float, shape: float = GEOMETRIC, beside: tuple[Event, ...] = ()
    ) -> Self:
        """Describe the search whose trials each follow one of `plans`.

        Args:
            plans: The plan of each setting that may be drawn.
            mean_trials: The mean number of trials.
            shape: 1 for a geometric number of trials, and 0 for a logarithmic one.
            beside: What is released once, and not by each trial.

        Returns:
            The search, with a candidate for each distinct plan.
        """
        candidates = tuple(dict.fromkeys(map(events_of, plans)))
        return cls(mean_trials=mean_trials, candidates=candidates, shape=shape, beside=beside)

    @property
    def distribution(self) -> str:
        """The name of the distribution of the number of trials."""
        names = {GEOMETRIC: "geometric", LOGARITHMIC: "logarithmic"}
        return names.get(self.shape, f"truncated negative binomial of shape {self.shape!r}")

    def trials(self, uniform: float) -> int:
        """Return the number of trials to run, given a secret random draw that is uniform on [0, 1)."""
        left = checks.number("uniform", uniform, "at least 0 and below 1", lambda x: 0 <= x < 1)
        continuing = -math.expm1(-self._log_inverse_gamma)
        probability = continuing / _expm1_over(self.shape, self._log_inverse_gamma)
        for trials in count(1):
            left -= probability
            # Round-off can leave the probabilities a little short of 1 in all.
            if left < 0 or (trials > self.mean_trials and probability < 1e-25):
                break
            probability *= continuing * (trials + self.shape) / (trials + 1)
        return trials

    def includes(self, events: Sequence[Event]) -> bool:
        """Return whether a candidate has the sampling, noise and steps of `events`, apart from those `beside`."""
        own = list(events)
        for event in self.beside:
            if event in own:
                own.remove(event)
        return composition.plan_of(own) in self._plans and not composition.failure_of(own)

    def epsilon(self, *, delta: float, adjacency: str) -> float:
        """Bound the cost of the whole search.

        Args:
            delta: The delta at which epsilon is stated.
            adjacency: "add-remove", "zero-out" or "replace".

        Returns:
            An upper bound on epsilon.
        """
        checks.choice("adjacency", adjacency, ADJACENCIES)
        left = composition.delta_after(composition.failure_of(self.beside), limits.delta(delta))
        return _epsilon(self, left, adjacency) if left > 0 else math.inf

    def log_moment(self, adjacency: str, tilt: float) -> float:
        """Return `tilt` times a bound on the search's Renyi divergence of order `tilt` + 1."""
        # A divergence grows with its order, so the bound at any higher order holds too.
        order, divergence = _min_divergence(self, adjacency)
        return tilt * divergence if tilt < order else self._log_moment(adjacency, tilt)

    def _log_moment(self, adjacency: str, tilt: float) -> float:
        total = self._trial(adjacency, tilt) + tilt * _selection_cost(self, adjacency) + math.log(self.mean_trials)
        total += composition.log_moment(composition.plan_of(self.beside), adjacency, tilt)
        return total * (1 + 4 * ROUND_OFF)

    def _trial(self, adjacency: str, tilt: float) -> float:
        return max(composition.log_moment(plan, adjacency, tilt) for plan in self._plans)

    @cached_property
    def _plans(self) -> list[composition.StepCounts]:
        distinct = {frozenset(plan.items()): plan for plan in map(composition.plan_of, self.candidates)}
        return list(distinct.values())

    @cached_property
    def _log_inverse_gamma(self) -> float:
        """The distribution's parameter, such that its mean is `mean_trials` at most."""
        return bisect(lambda x: math.expm1(x) / -_expm1_over(self.shape, -x) <= self.mean_trials, good=1e-17, bad=12.0)


def trial_epsilon(
    size: int,
    candidates: Sequence[KeywordArguments],
    *,
    epsilon: float,
    mean_trials: float,
    shape: float = GEOMETRIC,
    beside: tuple[Event, ...] = (),
    **shared: Any,
) -> float:
    """Find the epsilon that each trial of a search may spend.

    A trial follows `Plan.resolve(size, epsilon=result, **shared, **candidate)`.

    Args:
        size: The number of units.
        candidates: For each setting that may be drawn, its own arguments of `Plan.resolve`.
        epsilon: The budget of the whole search.
        mean_trials: The mean number of trials.
        shape: 1 for a geometric number of trials, and 0 for a logarithmic one.
        beside: What is released once, and not by each trial.
        **shared: The arguments of `Plan.resolve` that all candidates have in common.

    Returns:
        The epsilon for one trial at which the search costs at most `epsilon`, and within about 1% of it.

    Raises:
        SettingError: The candidates differ in delta or adjacency, or the budget leaves nothing for the trials.
    """
    target = limits.target(epsilon)

    def cost(inverse: float) -> float:
        plans = [Plan.resolve(size, epsilon=1 / inverse, **(shared | dict(candidate))) for candidate in candidates]
        search = Search.over(plans, mean_trials=mean_trials, shape=shape, beside=beside)
        if len({(plan.delta, plan.adjacency) for plan in plans}) > 1:
            raise SettingError("The candidates of a search must share one delta and one adjacency.")
        return search.epsilon(delta=plans[0].delta, adjacency=plans[0].adjacency)

    inverse = find_multiplier(cost, target, 2 / target, unspent=0.01)
    if inverse == math.inf:
        raise SettingError(f"epsilon {target!r} leaves nothing for the trials of a search. Raise it.")
    return 1 / inverse


def events_of(plan: Plan) -> tuple[Event, ...]:
    """Return an event for everything that `plan` releases, with a generic description of the queries."""

    events = [Event(purpose="training", query=_UNDESCRIBED, sampling=plan.sampler, noise=plan.noise, steps=plan.steps)]
    if plan.side_noise_multiplier is not None:
        noise = Gaussian(noise_multiplier=plan.side_noise_multiplier)
        events.append(
            Event(
                purpose="scoring", query=_UNDESCRIBED, sampling=Poisson(rate=1), noise=noise, steps=plan.side_releases
            )
        )
    return *events, *(reserve.event for reserve in plan.reserves)


def _expm1_over(shape: float, x: float) -> float:
    """(exp(shape x) - 1) / shape, and its limit at shape 0."""
    return math.expm1(shape * x) / shape if shape > 1e-100 else x


def _minimise_over_tilts(bound: Callable[[float], float]) -> tuple[float, float]:
    return minimise(bound, rdp.MIN_TILT, rdp.MAX_TILT, precision=1e-3)


@lru_cache(maxsize=64)
def _selection_cost(search: Search, adjacency: str) -> float:
    """What choosing the best adds to the divergence at every order."""
    _, least = _minimise_over_tilts(
        lambda tilt: (search._trial(adjacency, tilt) + search._log_inverse_gamma) / (tilt + 1)
    )
    return (1 + search.shape) * least


@lru_cache(maxsize=64)
def _min_divergence(search: Search, adjacency: str) -> tuple[float, float]:
    return _minimise_over_tilts(lambda tilt: search._log_moment(adjacency, tilt) / tilt)


@lru_cache(maxsize=64)
def _epsilon(search: Search, delta: float, adjacency: str) -> float:
    return max(0.0, _minimise_over_tilts(lambda tilt: rdp.convert(search._log_moment(adjacency, tilt), tilt, delta))[1])
