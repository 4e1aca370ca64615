"""The cost of running a random number of trials and releasing only the best (Papernot and Steinke, 2022)."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count
from typing import Any, Self

from hushgrad import checks
from hushgrad.accounting import composition, limits, rdp
from hushgrad.accounting.calibration import least_multiplier
from hushgrad.accounting.events import ADJACENCIES, ClippedSum, Event, Gaussian, Poisson
from hushgrad.accounting.numerics import ROUND_OFF, bisect, minimise
from hushgrad.accounting.plan import Plan
from hushgrad.errors import SettingError

GEOMETRIC, LOGARITHMIC = 1.0, 0.0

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
        mean_trials: The mean of the number of trials, which is truncated negative binomial.
        candidates: For each setting that may be drawn, all that one trial releases, its score included.
        shape: 1 for a geometric number of trials; 0 for a logarithmic one, which is cheaper and more often 1.
        beside: What is released once, and not by each trial: preprocessing before, or a query on the winner.
    """

    mean_trials: float
    candidates: tuple[tuple[Event, ...], ...]
    shape: float = GEOMETRIC
    beside: tuple[Event, ...] = ()

    def __post_init__(self) -> None:
        limits.instance("candidates", self.candidates, tuple, list)
        limits.at_most("the number of candidates", len(self.candidates), limits.MOST_CANDIDATES)
        if not self.candidates or not all(map(composition.plan_of, self.candidates)):
            raise SettingError("candidates must hold at least one list of events, and no empty one.")
        if any(map(composition.failure_of, self.candidates)):
            raise SettingError("A trial cannot have a chance of failure. Make that query once, beside the search.")
        composition.plan_of(self.beside)
        limits.settle(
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
        """The search whose trials each follow one of `plans`."""
        candidates = tuple(dict.fromkeys(map(events_of, plans)))
        return cls(mean_trials=mean_trials, candidates=candidates, shape=shape, beside=beside)

    @property
    def distribution(self) -> str:
        names = {GEOMETRIC: "geometric", LOGARITHMIC: "logarithmic"}
        return names.get(self.shape, f"truncated negative binomial of shape {self.shape!r}")

    def trials(self, uniform: float) -> int:
        """The number of trials, from a secret draw that is uniform on [0, 1)."""
        left = checks.number("uniform", uniform, "at least 0 and below 1", lambda x: 0 <= x < 1)
        going_on = -math.expm1(-self._log_inverse_gamma)
        chance = going_on / _expm1_over(self.shape, self._log_inverse_gamma)
        for trials in count(1):
            left -= chance
            # Round-off can leave the chances a little short of 1 in all.
            if left < 0 or (trials > self.mean_trials and chance < 1e-25):
                break
            chance *= going_on * (trials + self.shape) / (trials + 1)
        return trials

    def includes(self, events: Sequence[Event]) -> bool:
        """Whether some candidate has the sampling, noise and steps of `events`, leaving out those that are `beside`."""
        own = list(events)
        for event in filter(own.__contains__, self.beside):
            own.remove(event)
        return composition.plan_of(own) in self._plans and not composition.failure_of(own)

    def epsilon(self, *, delta: float, adjacency: str) -> float:
        """An upper bound on the cost of the whole search."""
        checks.choice("adjacency", adjacency, ADJACENCIES)
        left = composition.delta_after(composition.failure_of(self.beside), limits.delta(delta))
        return _epsilon(self, left, adjacency) if left > 0 else math.inf

    def log_moment(self, adjacency: str, tilt: float) -> float:
        """`tilt` times a bound on the search's Renyi divergence of order `tilt` + 1."""
        # A divergence grows with its order, so the bound at any higher order holds too.
        order, divergence = _least_divergence(self, adjacency)
        return tilt * divergence if tilt < order else self._log_moment(adjacency, tilt)

    def _log_moment(self, adjacency: str, tilt: float) -> float:
        total = self._trial(adjacency, tilt) + tilt * _selection_cost(self, adjacency) + math.log(self.mean_trials)
        total += composition.log_moment(composition.plan_of(self.beside), adjacency, tilt)
        return total * (1 + 4 * ROUND_OFF)

    def _trial(self, adjacency: str, tilt: float) -> float:
        return max(composition.log_moment(plan, adjacency, tilt) for plan in self._plans)

    @cached_property
    def _plans(self) -> list[composition.Plan]:
        distinct = {frozenset(plan.items()): plan for plan in map(composition.plan_of, self.candidates)}
        return list(distinct.values())

    @cached_property
    def _log_inverse_gamma(self) -> float:
        """The distribution's parameter, such that its mean is `mean_trials` at most."""
        return bisect(lambda x: math.expm1(x) / -_expm1_over(self.shape, -x) <= self.mean_trials, good=1e-17, bad=12.0)


def trial_epsilon(
    size: int,
    candidates: Sequence[Mapping[str, Any]],
    *,
    epsilon: float,
    mean_trials: float,
    shape: float = GEOMETRIC,
    beside: tuple[Event, ...] = (),
    **shared: Any,
) -> float:
    """The epsilon that each trial may spend, so that the whole search costs at most `epsilon`, and within about 1%.

    A trial follows `Plan.resolve(size, epsilon=result, **shared, **candidate)`. All must have one delta and
    adjacency, which are also those of the search.
    """
    target = limits.target(epsilon)

    def cost(inverse: float) -> float:
        plans = [Plan.resolve(size, epsilon=1 / inverse, **(shared | dict(candidate))) for candidate in candidates]
        search = Search.over(plans, mean_trials=mean_trials, shape=shape, beside=beside)
        if len({(plan.delta, plan.adjacency) for plan in plans}) > 1:
            raise SettingError("The candidates of a search must share one delta and one adjacency.")
        return search.epsilon(delta=plans[0].delta, adjacency=plans[0].adjacency)

    if (inverse := least_multiplier(cost, target, 2 / target, unspent=0.01)) == math.inf:
        raise SettingError(f"epsilon {target!r} leaves nothing for the trials of a search. Raise it.")
    return 1 / inverse


def events_of(plan: Plan) -> tuple[Event, ...]:
    """All that `plan` releases, for when no more is known of it."""

    def event(purpose: str, sampling: Any, multiplier: float, steps: int) -> Event:
        noise = Gaussian(noise_multiplier=multiplier)
        return Event(purpose=purpose, query=_UNDESCRIBED, sampling=sampling, noise=noise, steps=steps)

    training = event("training", plan.sampler, plan.noise_multiplier, plan.steps)
    side = plan.side_noise_multiplier
    scoring = [] if side is None else [event("scoring", Poisson(rate=1), side, plan.side_releases)]
    return training, *scoring, *(reserve.event for reserve in plan.reserves)


def _expm1_over(shape: float, x: float) -> float:
    """(exp(shape x) - 1) / shape, and its limit at shape 0."""
    return math.expm1(shape * x) / shape if shape > 1e-100 else x


def _least(bound: Callable[[float], float]) -> tuple[float, float]:
    return minimise(bound, rdp.SMALLEST_TILT, rdp.LARGEST_TILT, precision=1e-3)


@lru_cache(maxsize=64)
def _selection_cost(search: Search, adjacency: str) -> float:
    """What choosing the best adds to the divergence at every order."""
    _, least = _least(lambda tilt: (search._trial(adjacency, tilt) + search._log_inverse_gamma) / (tilt + 1))
    return (1 + search.shape) * least


@lru_cache(maxsize=64)
def _least_divergence(search: Search, adjacency: str) -> tuple[float, float]:
    return _least(lambda tilt: search._log_moment(adjacency, tilt) / tilt)


@lru_cache(maxsize=64)
def _epsilon(search: Search, delta: float, adjacency: str) -> float:
    return max(0.0, _least(lambda tilt: rdp.convert(search._log_moment(adjacency, tilt), tilt, delta))[1])
