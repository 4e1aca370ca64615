"""Who releases what in a federation, and what that costs a person who may appear at several sites."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Self

import numpy as np

from hushgrad import checks
from hushgrad.accounting import composition, limits, rdp
from hushgrad.accounting.events import Event, Gaussian, Noise, Poisson, Sampler
from hushgrad.accounting.numerics import ROUND_OFF, decimal_sum, minimise, rounded_down, rounded_up
from hushgrad.accounting.reserves import FINISHING, MAX_EXCHANGES, PREPROCESSING
from hushgrad.accounting.shared_noise import SharedNoise, epsilon_despite, failure_of
from hushgrad.errors import SettingError

TRUSTS = ("central", "local", "distributed")
AUDIENCES = ("readers", "server")

# Up to this many ways to choose a person's sites, each is accounted exactly.
_MAX_CHOICES = 20
_MAX_GROUP_PASSES = 20
# Events that are no part of a round. Under distributed trust each of their sums has noise shares of its own.
_QUERY_PURPOSES = (PREPROCESSING, FINISHING)

# Kinds of step with their counts: a composition.StepCounts that can be a key.
Spend = tuple[tuple[tuple[Sampler, Noise], int], ...]


@dataclass(frozen=True, kw_only=True)
class Site:
    """All that one site releases, where each site adds noise of its own.

    Attributes:
        name: The site's name, which is unique in its federation.
        size: The number of units that it holds.
        events: Its releases over the whole run.
        count: The number of sites that are alike, for which this one entry stands.

    Raises:
        SettingError: A field is out of range, or a site of one unit claims amplification by subsampling.
    """

    name: str
    size: int
    events: tuple[Event, ...]
    count: int = 1

    def __post_init__(self) -> None:
        limits.text("a site's name", self.name)
        if not composition.plan_of(self.events):
            raise SettingError(f"The events of the site {self.name!r:.80} must hold at least one Event.")
        limits.set_fields(
            self,
            size=checks.count("a site's size", self.size),
            events=tuple(self.events),
            count=checks.count("a site's count", self.count),
        )
        if self.size == 1:
            refuse_sampling(self.events)

    @property
    def spend(self) -> Spend:
        """The site's steps by mechanism, which is all that its epsilon depends on."""
        return spend_of(self.events)


@dataclass(frozen=True, kw_only=True)
class Federation:
    """How a federated run was arranged.

    Attributes:
        trust: "central" if the server sees contributions without noise; else "local" or "distributed".
        rounds: The number of rounds that were planned.
        sites: Where each site adds noise of its own, what it releases. They are charged in place of the events.
            Up to 10,000 may be listed.
        sites_per_person: The most sites at which one person may appear, up to 1000. Epsilon covers them together.
        reader_events: What readers of the model see, where that is noisier than what the server sees.
        audience: Set in `Guarantee.against_readers` and `.against_server`, which speak of that audience alone.
        shared_noise: Under distributed trust, the noise in the sum, which must cover every site's events.
        secure_sums: How many sums secure aggregation shows the server in a round, in place of the contributions. It
            is 0 also for the one sum that `shared_noise` implies. No epsilon depends on it.
        key_holder: Whether the sums are taken under homomorphic encryption, so that single contributions stay hidden
            only if the server and the key holder do not collude.

    Raises:
        SettingError: A field is out of range, or does not suit the trust model.
    """

    trust: str
    rounds: int
    sites: tuple[Site, ...] = ()
    sites_per_person: int = 1
    reader_events: tuple[Event, ...] = ()
    audience: str | None = None
    shared_noise: SharedNoise | None = None
    secure_sums: int = 0
    key_holder: bool = False

    def __post_init__(self) -> None:
        checks.choice("trust", self.trust, TRUSTS)
        if self.audience is not None:
            checks.choice("audience", self.audience, AUDIENCES)
        limits.instance("key_holder", self.key_holder, bool)
        limits.instance("sites", self.sites, tuple, list)
        limits.at_most("the number of sites that are listed", len(self.sites), limits.MAX_SITES)
        for site in self.sites:
            limits.instance("each of sites", site, Site)
        if len({site.name for site in self.sites}) < len(self.sites):
            raise SettingError("Each of sites must have a name of its own, but two have the same.")
        composition.plan_of(self.reader_events)
        refuse_sampling(self.reader_events)
        if self.trust == "central" and (self.sites or self.reader_events):
            raise SettingError("Under central trust only the server adds noise: leave out sites and reader_events.")
        if self.trust == "local" and not self.sites and self.audience != "readers":
            raise SettingError("Under local trust each site adds its own noise, so sites must say what each releases.")
        limits.set_fields(
            self,
            rounds=limits.steps(self.rounds, name="rounds", least=1),
            sites=tuple(self.sites),
            sites_per_person=limits.sites_per_person(self.sites_per_person),
            reader_events=tuple(self.reader_events),
            secure_sums=checks.count("secure_sums", self.secure_sums, least=0),
        )
        if self.shared_noise is not None:
            self._check_shared(self.shared_noise)

    def _check_shared(self, noise: SharedNoise) -> None:
        limits.instance("shared_noise", noise, SharedNoise)
        if self.trust != "distributed" or not self.sites or self.reader_events:
            raise SettingError("shared_noise needs trust 'distributed', sites and no reader_events.")
        if self._is_group and len({site.spend for site in self.sites}) > 1:
            raise SettingError("With shared_noise and sites_per_person above 1, all sites must have the same events.")
        for site in self.sites:
            if noise.rounding == "conditional" and site.size > 1:
                raise SettingError(f"Conditional rounding is for one unit's vector, but {site.name!r:.80} has more.")
            in_rounds = [event for event in site.events if event.purpose not in _QUERY_PURPOSES]
            if sum(event.steps for event in in_rounds) > self.rounds or not all(
                isinstance(event.noise, Gaussian) and event.noise.noise_multiplier <= noise.noise_multiplier
                for event in in_rounds
            ):
                raise SettingError(
                    f"shared_noise gives one Gaussian release a round, at a multiplier of {noise.noise_multiplier!r}, "
                    f"which does not cover the events of {site.name!r:.80}."
                )

    @property
    def _is_group(self) -> bool:
        """Whether a person's sites move the same noised sums, so that their shifts add and not only their costs."""
        return self.shared_noise is not None and self.sites_per_person > 1

    @property
    def failure(self) -> float:
        """The total variation between the run and its events, which is charged to delta."""
        if self.shared_noise is None:
            return 0.0
        purposes = {event.purpose for site in self.sites for event in site.events}.intersection(_QUERY_PURPOSES)
        return failure_of(self.rounds + MAX_EXCHANGES * len(purposes), self.shared_noise.privacy_failure)

    def threshold_failure(self, events: Sequence[Event]) -> float:
        """Return the probability that a count threshold fails for one person, at any of their sites."""
        each = max(map(composition.failure_of, [events, *(site.events for site in self.sites)]))
        return failure_at_sites(each, self.sites_per_person)

    def only(self, purpose: str) -> Self:
        """Return this federation with only the sites' events for `purpose`."""
        narrowed = (
            replace(site, events=tuple(event for event in site.events if event.purpose == purpose))
            for site in self.sites
        )
        return replace(self, sites=tuple(narrowed))

    @property
    def binds(self) -> str:
        """The audience against which the guarantee's own epsilon holds."""
        return self.audience or ("readers" if self.trust == "central" else "server")

    def check(self, events: Sequence[Event], adjacency: str) -> None:
        """Raise SettingError if a guarantee with these events and this adjacency cannot hold in the federation."""
        if adjacency == "add-remove" and (self.trust != "central" or self.binds == "server"):
            raise SettingError(
                "adjacency 'add-remove' hides whether a unit is there at all, which a server that sees who takes part "
                "already knows. Use 'zero-out' or 'replace'."
            )
        if self.sites and spend_of(events) not in {site.spend for site in self.sites}:
            raise SettingError("events must have the sampling, noise and steps of one of the federation's sites.")
        if self.trust != "central" and not self.sites:
            refuse_sampling(events)

    def costliest(self, delta: float, adjacency: str) -> Site:
        """Return the site whose releases, taken alone, cost most."""
        worst = max(self._rivals, key=lambda spend: _epsilon(spend, delta, adjacency))
        return next(site for site in self.sites if site.spend == worst)

    def epsilon(self, events: Sequence[Event], delta: float, adjacency: str) -> float:
        """Return an upper bound on the cost to one person: of the sites' releases, or without sites of `events`."""
        if failure := self.threshold_failure(events):
            delta = composition.delta_after(failure, delta)
            if delta < limits.MIN_DELTA:
                return math.inf
        if self._is_group:
            cost = partial(group_epsilon, self.sites[0].spend, self.sites_per_person, adjacency=adjacency)
            return epsilon_despite(self.failure, cost, delta)
        if self.sites:
            cost = partial(worst_sites_epsilon, self._rivals, self.sites_per_person, adjacency=adjacency)
            return epsilon_despite(self.failure, cost, delta) if self.failure else cost(delta)
        return group_epsilon(spend_of(events), self.sites_per_person, delta, adjacency)

    def log_moment(self, events: Sequence[Event], adjacency: str, tilt: float) -> float:
        """Return `tilt` times that person's Renyi divergence at `tilt` + 1. The caller charges the failures."""
        if self.sites and not self._is_group:
            return _worst_sites_moment(self._rivals, self.sites_per_person, adjacency, tilt)
        return composition.log_moment(_as_one_unit(spend_of(events), self.sites_per_person), adjacency, tilt)

    @cached_property
    def _rivals(self) -> tuple[Spend, ...]:
        return rivals(((site.spend, site.count) for site in self.sites), self.sites_per_person)


def spend_of(events: Sequence[Event]) -> Spend:
    """Return the steps of `events` by mechanism, in a form that can be hashed and compared."""
    return tuple(sorted(composition.plan_of(events).items(), key=repr))


def failure_at_sites(failure: float, sites: int) -> float:
    """Return the total of a `failure` probability that a person runs at each of so many `sites`, rounded up."""
    return rounded_up(decimal_sum([failure]) * sites)


def refuse_sampling(events: Iterable[Event]) -> None:
    """Raise SettingError if an event claims amplification by subsampling, which fails where clients add noise."""
    for event in events:
        if event.sampling.rate < 1:
            raise SettingError(
                f"The sample rate must be 1 where clients add the noise, but is {event.sampling.rate!r}: the server "
                "sees who took part, and the noise tells readers how many. Charge a cap on participations as the steps."
            )


def rivals(counted: Iterable[tuple[Spend, int]], most: int) -> tuple[Spend, ...]:
    """Return the spends, with repeats, among which the costliest `most` sites lie.

    A site that `most` others outdo in rate, in steps and in lack of noise can always be exchanged for one of them.
    """
    kinds: dict[object, Counter[Spend]] = {}
    for spend, count in counted:
        kinds.setdefault(tuple((sampler.kind, noise.kind) for (sampler, noise), _ in spend), Counter())[spend] += count
    kept: list[Spend] = []
    for counts in kinds.values():
        exposure = np.array([[(s.rate, -n.noise_multiplier, steps) for (s, n), steps in spend] for spend in counts])
        copies = np.array([min(count, most) for count in counts.values()])
        for spend, own, count in zip(counts, exposure, copies, strict=True):
            above = copies[(exposure >= own).all(axis=(1, 2))].sum() - count
            kept += [spend] * int(min(count, most - above))
    return tuple(kept)


@lru_cache(maxsize=64)
def worst_sites_epsilon(spends: tuple[Spend, ...], most: int, delta: float, adjacency: str) -> float:
    """Return an upper bound on the cost of any `most` of `spends` together."""
    most = min(most, len(spends))
    counts = list(Counter(spends).items())
    if most == 1:
        return max(_epsilon(spend, delta, adjacency) for spend in spends)
    choices = list(islice(_choices(counts, most), _MAX_CHOICES + 1)) if len(counts) <= _MAX_CHOICES else []
    if 0 < len(choices) <= _MAX_CHOICES:
        return max(_epsilon(tuple(choice.items()), delta, adjacency) for choice in choices)
    # The site that costs most alone need not be among the costliest together, so neither bound picks sites first.
    delta_each = rounded_down(decimal_sum([delta]) / most)
    delta_each = delta_each if delta_each >= limits.MIN_DELTA else 0.0
    alone = sorted(_epsilon(spend, delta_each, adjacency) for spend in spends)[-most:]
    basic = math.inf if math.inf in alone else rounded_up(decimal_sum(alone))
    if delta == 0:
        return basic
    _, renyi = minimise(
        lambda tilt: rdp.convert(_worst_sites_moment(spends, most, adjacency, tilt), tilt, delta),
        rdp.MIN_TILT,
        rdp.MAX_TILT,
        precision=1e-2,
    )
    return max(0.0, min(basic, renyi))


@lru_cache(maxsize=64)
def group_epsilon(spend: Spend, members: int, delta: float, adjacency: str) -> float:
    """Return an upper bound on the cost to `members` units that all enter the same noised sums."""
    if members == 1:
        return _epsilon(spend, delta, adjacency)
    together = composition.plan_epsilon(_as_one_unit(spend, members), delta, adjacency, "pld")
    # Changing one member at a time gives k epsilon, with delta times 1 + e^epsilon + ... + e^((k-1) epsilon).
    assumed = 0.0
    for _ in range(_MAX_GROUP_PASSES):
        delta_each = delta * math.exp(-np.logaddexp.reduce(assumed * np.arange(members))) * (1 - 1e-9)
        if delta_each < limits.MIN_DELTA or members * assumed > together:
            break
        each = _epsilon(spend, delta_each, adjacency)
        if each <= assumed:
            return min(together, members * each * (1 + ROUND_OFF))
        assumed = each * (1 + 1e-4)
        if assumed == math.inf:
            break
    return together


def _as_one_unit(spend: Spend, members: int) -> composition.StepCounts:
    """The group as one unit with `members` times the bound, which joins a step if any member does."""
    plan: Counter[tuple[Sampler, Noise]] = Counter()
    for (sampler, noise), steps in spend:
        if members > 1:
            # Amplification by subsampling is claimed for a group only under Poisson sampling.
            amplified = isinstance(sampler, Poisson) and sampler.rate < 1
            rate = -math.expm1(members * math.log1p(-sampler.rate)) * (1 + ROUND_OFF) if amplified else 1.0
            sampler = replace(sampler, rate=min(rate, 1.0))
            noise = replace(noise, noise_multiplier=noise.noise_multiplier / members)
        plan[sampler, noise] += steps
    return plan


def _worst_sites_moment(spends: tuple[Spend, ...], most: int, adjacency: str, tilt: float) -> float:
    moments = {spend: composition.log_moment(dict(spend), adjacency, tilt) for spend in set(spends)}
    return sum(sorted(moments[spend] for spend in spends)[-most:])


def _choices(counts: Sequence[tuple[Spend, int]], wanted: int) -> Iterator[Counter[tuple[Sampler, Noise]]]:
    """The joint plan of each distinct way to take `wanted` sites."""
    if not wanted:
        yield Counter()
        return
    (spend, count), *others = counts
    for taken in range(max(0, wanted - sum(count for _, count in others)), min(count, wanted) + 1):
        for rest in _choices(others, wanted - taken):
            yield rest + Counter({mechanism: taken * steps for mechanism, steps in spend})


@lru_cache(maxsize=4 * limits.MAX_SITES)
def _epsilon(spend: Spend, delta: float, adjacency: str) -> float:
    return composition.plan_epsilon(dict(spend), delta, adjacency, "pld")
