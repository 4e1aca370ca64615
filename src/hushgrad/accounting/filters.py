"""Privacy filters: rules for when to stop, which hold even if each run is chosen after seeing earlier results.

"renyi" is the filter of Feldman and Zrnic (2021): divergences of one order, fixed beforehand, may add up to a
fixed capacity. "sum" is that of Rogers, Roth, Ullman and Vadhan (2016): epsilons add, and so do deltas.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_FLOOR, Context
from typing import NamedTuple, Protocol, Self

from hushgrad import checks
from hushgrad.accounting import composition, rdp
from hushgrad.accounting.calibration import find_multiplier
from hushgrad.accounting.events import Event, Gaussian, Poisson
from hushgrad.accounting.guarantee import Guarantee
from hushgrad.accounting.numerics import decimal_sum, minimise, rounded_down, rounded_up
from hushgrad.accounting.shared_noise import fraction_for_failure

COMPOSITIONS = ("renyi", "sum")

# The filter uses only the first order. The others make the progress figure meaningful early on.
_ORDERS_KEPT = 16
# The corners of what counts as an ordinary run, as (sample rate, steps). At a given epsilon, the filter charges
# most for rare sampling and few steps.
_ORDINARY_RUNS = ((1.0, 1), (0.2, 25), (0.03, 167), (0.004, 1250))
_MARGIN = 0.98
# The fraction of a filter's capacity that is held back: half for round-off, and half for secure aggregation that fails.
_HELD_BACK = 1e-9
# About how much a run's count thresholds may add to its cost under the filter. It is well within `_MARGIN`.
_THRESHOLD_SURCHARGE = 0.005
# A surcharge of this fraction of the capacity is not worth lowering.
_NEGLIGIBLE_FRACTION = 1e-6


class Allowance(NamedTuple):
    """An epsilon and a delta that may be spent, or that were."""

    epsilon: float
    delta: float


class Cost(Protocol):
    """The fields of a ledger's entry that a filter reads."""

    @property
    def epsilon(self) -> float: ...

    @property
    def delta(self) -> float: ...

    @property
    def divergences(self) -> Sequence[float]: ...


@dataclass(frozen=True, kw_only=True)
class SumFilter:
    """The filter that adds epsilons and adds deltas. It has the same methods as `RenyiFilter`."""

    epsilon: float
    delta: float

    def divergences(self, guarantee: Guarantee) -> list[float]:
        """Return no divergences, as this filter needs none."""
        return []

    def most_failure(self, epsilon: float) -> float:
        """Return 1: a failure probability is simply part of a run's delta here."""
        return 1.0

    def admits(self, costs: Sequence[Cost]) -> bool:
        """Return whether `costs` together fit the budget."""
        return total_of(costs).epsilon < math.inf and min(self._left(costs)) >= 0

    def used(self, costs: Sequence[Cost]) -> float:
        """Return the fraction of epsilon or of delta that is used, whichever is larger."""
        epsilon, delta = self.spent(costs)
        return max(epsilon / self.epsilon, delta / self.delta if self.delta else 0.0)

    def spent(self, costs: Sequence[Cost]) -> Allowance:
        """Return the sum of `costs`."""
        return total_of(costs)

    def divide(self, costs: Sequence[Cost], releases: int, adjacency: str) -> Allowance:
        """Return an equal part, for each of `releases`, of what `costs` leave; zeros if that is nothing."""
        left = self._left(costs)
        epsilon = _floored(rounded_down(decimal_sum([left.epsilon]) / releases))
        delta = _floored(rounded_down(decimal_sum([left.delta]) / releases))
        if not epsilon or (self.delta and not delta):
            return Allowance(0.0, 0.0)
        return Allowance(epsilon, delta)

    def would_fit(self, costs: Sequence[Cost], guarantee: Guarantee) -> Allowance:
        """Return the largest spend that a run like `guarantee` could have after `costs`."""
        if guarantee.delta == 0:
            return Allowance(_floored(self._left(costs).epsilon), 0.0)
        return self.divide(costs, 1, guarantee.adjacency)

    def _left(self, costs: Sequence[Cost]) -> Allowance:
        return Allowance(
            rounded_down(decimal_sum([self.epsilon, *(-cost.epsilon for cost in costs)])),
            rounded_down(decimal_sum([self.delta, *(-cost.delta for cost in costs)])),
        )


@dataclass(frozen=True, kw_only=True)
class RenyiFilter:
    """The filter that adds Renyi divergences of one `order`, up to the capacity that gives (epsilon, delta)."""

    epsilon: float
    delta: float
    order: float

    def __post_init__(self) -> None:
        checks.number("order", self.order, "a finite number above 1", lambda x: 1 < x < math.inf)

    @classmethod
    def best_for(cls, epsilon: float, delta: float) -> Self:
        """Return the filter whose order admits the most Gaussian releases, whose divergence grows as the order."""
        tilt, _ = minimise(
            lambda tilt: (rdp.convert(0.0, tilt, delta) - epsilon) / (tilt + 1),
            rdp.MIN_TILT,
            rdp.MAX_TILT,
            precision=1e-3,
        )
        return cls(epsilon=epsilon, delta=delta, order=1 + float(f"{tilt:.3g}"))

    @property
    def capacity(self) -> float:
        """The total divergence that converts to the budget, less what is held back."""
        return (self.epsilon - rdp.convert(0.0, self.order - 1, self.delta)) * (1 - _HELD_BACK)

    @property
    def _tilts(self) -> list[float]:
        return [(self.order - 1) * 2 ** (index / 2) for index in range(_ORDERS_KEPT)]

    def divergences(self, guarantee: Guarantee) -> list[float]:
        """Return what `guarantee` takes of the capacity at the filter's order, and then at higher orders."""
        surcharge = self._surcharge(guarantee, _variation(guarantee))
        return [_divergence(guarantee, tilt) + surcharge for tilt in self._tilts]

    def divergences_outside(self, epsilon: float, *, delta_left: float | None) -> list[float]:
        """Return what to take from the capacity to leave a filter for `epsilon` less, at only `delta_left`.

        The capacity is the budget's epsilon less log(1 / delta) / (order - 1), less a term of the order alone.
        A `delta_left` of None takes no delta.
        """
        if delta_left is None:
            return [epsilon for _ in self._tilts]
        # Later releases pay for their failures from the unused delta, which must therefore remain.
        usable = delta_left - self._unused_delta
        return [epsilon + math.log(self.delta / usable) / tilt if usable > 0 else math.inf for tilt in self._tilts]

    def _surcharge(self, guarantee: Guarantee, variation: float) -> float:
        """Return the capacity that pays for the failure probability of `guarantee`, and for its `variation`.

        A failure has no divergence, and is paid from the delta that the held-back capacity leaves unused. A release
        takes the same fraction of the capacity as of that delta, so one filter keeps both within bounds.
        """
        # A threshold's failure has the same weight on both neighbours, and so counts once.
        fraction = min(2.0, guarantee.failure / self._unused_delta) if guarantee.failure else 0.0
        if variation:
            fraction += self._fraction_for_secure_sums(guarantee, variation)
        return self.capacity * fraction

    def _fraction_for_secure_sums(self, guarantee: Guarantee, variation: float) -> float:
        """Return the fraction of the unused delta that pays for a run within `variation` of its Gaussian releases.

        The plain price is `variation` times 1 + e^epsilon, at the budget's epsilon. Under a large budget that is out of
        reach, but the run's own epsilons can stand in. Let the releases have the privacy profile d(x), and take any L
        and l with d(L) <= l. Profiles never rise, so the run's is at most d(x) + g at every x >= 0, where
        g = l + (1 + e^L) `variation`. If also d(0) <= 1 - s, that is at most (1 - p) d(x) + p, with p = g / s. So the
        run is no more revealing than one that makes the releases, or with probability p fails on both neighbours
        alike, which counts once. Releases that are (e, 1/2)-private have s >= 1 / (1 + e^e).
        """
        plain = fraction_for_failure(self._unused_delta, variation, self.epsilon)
        if plain <= _NEGLIGIBLE_FRACTION:
            return plain
        log_moments = [(tilt * _divergence(guarantee, tilt), tilt) for tilt in self._tilts]

        def epsilon_at(delta: float) -> float:
            return max(0.0, min(rdp.convert(log_moment, tilt, delta) for log_moment, tilt in log_moments))

        # The reserve for g is the unused delta times s, and s >= e^-e / 2.
        reserve = self._unused_delta * math.exp(-epsilon_at(0.5)) / 2
        tail = _NEGLIGIBLE_FRACTION * reserve
        if not tail:
            return plain
        return min(plain, _NEGLIGIBLE_FRACTION + fraction_for_failure(reserve, variation, epsilon_at(tail)))

    @property
    def _unused_delta(self) -> float:
        return self.delta * -math.expm1(-(self.order - 1) * self.capacity * _HELD_BACK / 2)

    def most_failure(self, epsilon: float) -> float:
        """Return the largest failure probability that adds little to the cost of a run at `epsilon`.

        It is part of a run's plan, so it must stay the same when a first charge changes the order.
        """
        unused = self.best_for(self.epsilon, self.delta)._unused_delta
        return _floored(unused * _THRESHOLD_SURCHARGE * min(1.0, epsilon / self.epsilon) ** 2)

    def admits(self, costs: Sequence[Cost]) -> bool:
        """Return whether `costs` together fit the capacity."""
        return self._left(costs) >= 0

    def used(self, costs: Sequence[Cost]) -> float:
        """Return the fraction of the capacity that `costs` use."""
        return min(1.0, 1 - self._left(costs) / self.capacity)

    def spent(self, costs: Sequence[Cost]) -> Allowance:
        """Return what `costs` would come to at the budget's delta, had they been planned together."""
        if not costs:
            return Allowance(0.0, 0.0)
        totals = map(math.fsum, zip(*(cost.divergences for cost in costs), strict=True))
        bounds = [rdp.convert(tilt * total, tilt, self.delta) for tilt, total in zip(self._tilts, totals, strict=True)]
        summed = total_of(costs)
        if summed.delta <= self.delta:
            bounds.append(summed.epsilon)
        return Allowance(max(0.0, min(bounds)), self.delta)

    def divide(self, costs: Sequence[Cost], releases: int, adjacency: str) -> Allowance:
        """Return a spend at which `releases` more ordinary runs fit after `costs`; zeros if nothing is left."""
        if not costs and releases == 1:
            return Allowance(self.epsilon, self.delta)
        capacity_each = self._left(costs) / releases
        tilt = self.order - 1

        def epsilon_within(rate: float, steps: int) -> float:
            def plan(multiplier: float) -> composition.StepCounts:
                return {(Poisson(rate=rate), Gaussian(noise_multiplier=multiplier)): steps}

            multiplier = find_multiplier(
                lambda z: composition.log_moment(plan(z), adjacency, tilt) / tilt, capacity_each, 2.0
            )
            if multiplier == math.inf:
                return 0.0
            return composition.plan_epsilon(plan(multiplier), self.delta, adjacency, "pld")

        if capacity_each <= 0:
            return Allowance(0.0, 0.0)
        return self._allowance(min(epsilon_within(rate, steps) for rate, steps in _ORDINARY_RUNS), self.delta)

    def would_fit(self, costs: Sequence[Cost], guarantee: Guarantee) -> Allowance:
        """Return about the largest spend that fits, for a run that differs from `guarantee` only in its noise."""
        left = self._left(costs)
        if left <= self._surcharge(guarantee, 0.0) or not costs:
            return self.divide(costs, 1, guarantee.adjacency)

        def cost(factor: float) -> float:
            noisier = _noisier(guarantee, factor)
            return _divergence(noisier, self.order - 1) + self._surcharge(noisier, _variation(guarantee))

        factor = find_multiplier(cost, left, 1.0)
        epsilon = 0.0 if factor == math.inf else _noisier(guarantee, factor).epsilon
        return self._allowance(epsilon, guarantee.delta)

    def _allowance(self, epsilon: float, delta: float) -> Allowance:
        return Allowance(_floored(_MARGIN * epsilon), delta) if epsilon else Allowance(0.0, 0.0)

    def _left(self, costs: Sequence[Cost]) -> float:
        return self.capacity - math.fsum(cost.divergences[0] for cost in costs)


PrivacyFilter = RenyiFilter | SumFilter


def total_of(costs: Sequence[Cost | Allowance]) -> Allowance:
    """Return the sum of the epsilons and the sum of the deltas, rounded up."""
    epsilons = [cost.epsilon for cost in costs]
    epsilon = math.inf if math.inf in epsilons else rounded_up(decimal_sum(epsilons))
    return Allowance(epsilon, rounded_up(decimal_sum(cost.delta for cost in costs)))


def _divergence(guarantee: Guarantee, tilt: float) -> float:
    if guarantee.search is not None:
        return guarantee.search.log_moment(guarantee.adjacency, tilt) / tilt
    if guarantee.federation is not None:
        return guarantee.federation.log_moment(guarantee.events, guarantee.adjacency, tilt) / tilt
    return composition.log_moment(composition.plan_of(guarantee.events), guarantee.adjacency, tilt) / tilt


def _variation(guarantee: Guarantee) -> float:
    """Return the total variation between a run with secure sums and the Gaussian releases that are accounted."""
    return 0.0 if guarantee.federation is None else guarantee.federation.failure


def _noisier(guarantee: Guarantee, factor: float) -> Guarantee:
    """Return `guarantee` with every noise multiplier times `factor`."""

    def scaled(events: Sequence[Event]) -> tuple[Event, ...]:
        return tuple(
            replace(e, noise=replace(e.noise, noise_multiplier=factor * e.noise.noise_multiplier)) for e in events
        )

    search = guarantee.search
    if search is not None:
        search = replace(search, candidates=tuple(map(scaled, search.candidates)), beside=scaled(search.beside))
    federation = guarantee.federation
    if federation is not None:
        sites = tuple(replace(site, events=scaled(site.events)) for site in federation.sites)
        federation = replace(federation, sites=sites, shared_noise=None)
    return replace(guarantee, events=scaled(guarantee.events), search=search, federation=federation)


def _floored(value: float) -> float:
    """Round down to four digits, so that the figure can be typed as it is printed, and still fits."""
    return float(Context(prec=4, rounding=ROUND_FLOOR).create_decimal(repr(value)))
