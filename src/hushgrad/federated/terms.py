"""What the server and its clients agree on before the first round. All of it is public."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Self

import numpy as np

from hushgrad import checks
from hushgrad.accounting import TRUSTS, Plan, central_noise, limits, local_noise, plan_sites
from hushgrad.accounting.plan import delta_for, steps_for
from hushgrad.accounting.shared_noise import epsilon_despite, failure_of
from hushgrad.errors import DataError, SettingError
from hushgrad.federated import combinations
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.tolerance import Tolerance
from hushgrad.gradients.bounds import ClipPolicy, as_policy
from hushgrad.mechanism import AdaptiveClip
from hushgrad.mechanism.threshold import Threshold

MOST_CLIENTS, MOST_SILOS = 100_000_000, 1000
# Under central trust a cohort's size is random. One that is larger than this is dealt to several secure sums.
MOST_DRAWN = 4000
DEFAULT_CLIPS = {"client": 0.1, "record": 1.0}
# At a rate of 1, the update of a silo's one step is a gradient, and the server's rate means what it does centrally.
DEFAULT_CLIENT_RATES = {"client": 0.1, "record": 1.0}
_DEFAULT_ROUNDS, _FEWEST_DEFAULT_ROUNDS = 200, 10
_COHORT_RANGE, _COHORTS_PER_PASS = (100, 1000), 10
_SILO_BATCHES_PER_EPOCH, _MOST_BATCHES, _SMALLEST_SILO_BATCH = 10, 40, 64
_MEDIANS_PER_CAP = 10


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The settings of `FederatedTraining`, completed and calibrated.

    Attributes:
        size: the public number of clients.
        plans: the server's; or one that holds for each client that noises its own update; or each silo's; or if
            they are `pooled`, one for all the silos' records.
        participations: the most rounds that a client may join, for each of `plans`. An empty silo joins none.
        silo_sizes: if they are `pooled`, the units that each silo trains on.
        secure_sum: True to sum a whole cohort securely, or the size of the groups that are summed apart.
    """

    protect: str
    trust: str
    size: int
    rounds: int
    cohort_size: int
    policy: ClipPolicy
    local: LocalTraining
    noise: str
    plans: tuple[Plan, ...]
    participations: tuple[int, ...]
    weight_cap: int | None
    sites_per_person: int
    tolerance: Tolerance | None = None
    silo_sizes: tuple[int, ...] = ()
    secure_sum: bool | int = False

    @classmethod
    def resolve(
        cls,
        size: int,
        silo_sizes: Sequence[int] | None = None,
        *,
        protect: str,
        trust: str,
        epsilon: Any = None,
        noise_multiplier: Any = None,
        delta: float | None = None,
        rounds: int | None = None,
        cohort_size: int | None = None,
        clip: float | ClipPolicy | None = None,
        local: LocalTraining | None = None,
        noise: str = "gaussian",
        participations: Any = None,
        weight_cap: int | None = None,
        sites_per_person: int = 1,
        dataset_size: int | None = None,
        adjacency: str | None = None,
        tolerance: Tolerance | None = None,
        secure_sum: bool | int = False,
    ) -> Self:
        """For `size` clients. At record level, `silo_sizes` counts the units of each."""
        check_model(protect, trust, size)
        policy = as_policy(DEFAULT_CLIPS[protect] if clip is None else clip)
        combinations.refuse_senseless(protect, trust, noise, policy, participations, dataset_size, adjacency)
        size = size if dataset_size is None else checks.count("dataset_size", dataset_size)
        rounds, cohort_size = _schedule(protect, trust, size, rounds, cohort_size)
        if local is not None and not isinstance(local, LocalTraining):
            raise SettingError(f"local must be an hg.LocalTraining, but is {local!r:.80}.")
        weight_cap = None if weight_cap is None else checks.count("weight_cap", weight_cap)
        sites = checks.count("sites_per_person", sites_per_person)
        budget = {"epsilon": epsilon, "noise_multiplier": noise_multiplier}
        turns = math.ceil(rounds * cohort_size / size)
        pooled_sizes: tuple[int, ...] = ()
        secure_sum = combinations.checked_sum(secure_sum, trust, cohort_size)
        if trust == "distributed" or secure_sum:
            tolerance = Tolerance() if tolerance is None else tolerance
            limits.instance("tolerance", tolerance, Tolerance)
            tolerance.counts(cohort_size // combinations.count_sums(secure_sum, cohort_size))
        elif tolerance is not None:
            raise SettingError(
                f"tolerance is for trust 'distributed' or secure_sum, but trust is {trust!r}. Leave it out."
            )
        if trust == "distributed":
            combinations.refuse_unshared(policy, sites, budget)
        elif secure_sum:
            combinations.refuse_unsummed(protect, trust, policy, participations)
        if (protect, trust) == ("record", "distributed"):
            assert silo_sizes is not None
            combinations.refuse_unpooled(
                local, participations=participations, weight_cap=weight_cap, sit_out=size - cohort_size
            )
            # A site of one unit is accounted as a client, for which sampling earns nothing.
            pooled_sizes = tuple(units if units > 1 else 0 for units in silo_sizes)
            if not any(pooled_sizes):
                raise DataError("No silo has more than one unit. Give them more, or choose protect 'client'.")
            local = local or LocalTraining(steps=1, batch_size=silo_batch_size(pooled_sizes))
            caps, plans = [rounds], [_pooled_plan(pooled_sizes, local, rounds, budget, delta, adjacency)]
        elif protect == "record":
            assert silo_sizes is not None
            local = local or LocalTraining(steps=1, batch_size=silo_batch_size(silo_sizes))
            caps = [_cap(cap, turns) for cap in each_silo("participations", participations, size)]
            plans = _silo_plans(silo_sizes, local, caps, budget, delta=delta, adjacency=adjacency, sites=sites)
            caps = [cap if units else 0 for cap, units in zip(caps, silo_sizes, strict=True)]
            weight_cap = weight_cap or _MEDIANS_PER_CAP * _typical(silo_sizes)
        elif trust != "central":
            caps = [_cap(participations, turns)]
            plans = [_client_plan(size, caps[0], noise, budget, delta=delta, adjacency=adjacency, sites=sites)]
        else:
            shape: dict[str, Any] = {"delta": delta, "dataset_size": dataset_size, "adjacency": adjacency}
            caps, plans = [rounds], [_server_plan(size, budget, sites, steps=rounds, batch_size=cohort_size, **shape)]
        if trust == "distributed" and epsilon is not None:
            plans = [_despite_failures(plans[0], limits.target(epsilon), rounds)]
        return cls(
            protect=protect,
            trust=trust,
            size=size,
            rounds=rounds,
            cohort_size=cohort_size,
            policy=policy,
            local=local or LocalTraining(),
            noise=noise,
            plans=tuple(plans),
            participations=tuple(caps),
            weight_cap=weight_cap,
            sites_per_person=sites,
            tolerance=tolerance,
            silo_sizes=pooled_sizes,
            secure_sum=secure_sum,
        )

    @property
    def pooled(self) -> bool:
        """Whether a round is one step of DP-SGD on all the silos' records, each silo adding a share of its noise."""
        return bool(self.silo_sizes)

    @property
    def sums(self) -> int:
        """The secure sums in a round. With none, the server sees each update."""
        return 0 if self.tolerance is None else combinations.count_sums(self.secure_sum, self.cohort_size)

    @property
    def group_sizes(self) -> tuple[int, int]:
        """The fewest and the most clients that are invited to one secure sum, unless the cohort is drawn."""
        return self.cohort_size // self.sums, math.ceil(self.cohort_size / self.sums)

    def tolerated(self, clients: int) -> tuple[int, int]:
        """How many in a secure sum of `clients` may be corrupt, and how many may leave."""
        assert self.tolerance is not None
        return self.tolerance.fitted(clients) if self.trust == "central" else self.tolerance.counts(self.group_sizes[0])

    def check_client_optimizer(self, given: object) -> None:
        if self.pooled and given is not None:
            raise SettingError(
                "At record level under distributed trust a silo sends a sum of gradients and takes no step, so it has "
                "no client_optimizer or client_learning_rate. Set the server's."
            )

    @property
    def delta(self) -> float:
        return self.plans[0].delta

    @property
    def adjacency(self) -> str:
        return self.plans[0].adjacency

    @property
    def noise_multiplier(self) -> float:
        """Of silos, the smallest."""
        return min(plan.noise_multiplier for plan in self.plans if plan.size)

    @property
    def central_plan(self) -> Plan:
        """A central run whose steps have as much noise as the mean of a cohort's. It guarantees nothing."""
        first = self.plans[0]
        if self.trust == "central":
            return first
        spread = math.sqrt(self.cohort_size * (2 if self.noise == "laplace" else 1))
        if self.trust == "distributed":
            least = self.group_sizes[0]
            spread = math.sqrt(self.cohort_size / (least - sum(self.tolerated(least))))
        if self.pooled:
            return replace(first, noise_multiplier=first.noise_multiplier * spread)
        if self.protect == "client":
            multiplier, rounds = first.noise_multiplier * spread, self.rounds
            return replace(
                first, size=self.size, batch_size=self.cohort_size, steps=rounds, noise_multiplier=multiplier
            )
        weights = self.weights(np.arange(self.size)) / self.divisor * self.cohort_size / self.size
        noises = np.array([plan.noise_multiplier / plan.batch_size for plan in self.plans])
        noise = math.hypot(*(weights * noises)) * math.sqrt(self.size / self.cohort_size)
        batch = max(1, sum(plan.batch_size for plan in self.plans) * self.cohort_size // self.size)
        steps = self.rounds * max(map(self.local_steps, np.flatnonzero(self.participations).tolist()))
        units = sum(plan.size for plan in self.plans)
        return replace(first, size=units, batch_size=batch, steps=steps, noise_multiplier=noise * batch)

    @property
    def divisor(self) -> float:
        """The expected total weight of a cohort."""
        if self.pooled:
            return float(self.plans[0].batch_size)
        mean = self.weights(np.arange(self.size)).mean() if self.protect == "record" else 1
        return float(self.cohort_size * mean)

    def weights(self, clients: np.ndarray) -> np.ndarray:
        """What the server weighs updates by. It knows the size of a silo, but not that of a protected client."""
        return np.ones(len(clients)) if self.protect == "client" else self._silo_weights[clients]

    @cached_property
    def _silo_weights(self) -> np.ndarray:
        if self.pooled:
            return np.array(self.silo_sizes) * self.plans[0].sample_rate
        capped = np.array([min(plan.size, self.weight_cap or plan.size) for plan in self.plans])
        return capped / capped.max()

    def units_at(self, silo: int) -> int:
        """The public size of a silo. One of size 0 trains on nothing."""
        return self.silo_sizes[silo] if self.pooled else self.plans[silo].size

    def local_steps(self, silo: int) -> int:
        return self.plans[silo].steps // max(1, self.participations[silo])

    def threshold(self) -> Threshold | None:
        """At client level, a fresh one for an adaptive policy."""
        return Threshold(self.policy, self.central_plan) if isinstance(self.policy, AdaptiveClip) else None

    def turn(self, index: int) -> np.ndarray:
        """Unless the server is trusted, who is invited to a round: the next `cohort_size` in a public rotation.

        Sampling would amplify nothing there. Taking turns uses every client's budget, and tells who may have joined
        a round that was lost in a crash.
        """
        places = (index * self.cohort_size % self.size + np.arange(self.cohort_size)) % self.size
        # Strides of the golden section spread a cohort over clients that may have been listed by kind.
        stride = round(self.size * 0.618)
        while math.gcd(stride, self.size) > 1:
            stride += 1
        return np.sort(places * stride % self.size)

    def with_noise(self, multipliers: Sequence[float]) -> Self:
        plans = (replace(plan, noise_multiplier=z) for plan, z in zip(self.plans, multipliers, strict=True))
        return replace(self, plans=tuple(plans))

    def describe(self) -> dict[str, Any]:
        """All but the noise. Checkpoints store these names and values: they are part of that format."""
        names = ("protect", "trust", "rounds", "cohort_size", "noise", "participations", "weight_cap")
        return {
            **{name: getattr(self, name) for name in (*names, "sites_per_person", "delta", "adjacency")},
            "the number of clients": self.size,
            "the number of units": list(self.silo_sizes) or [plan.size for plan in self.plans],
            **({} if self.tolerance is None else {"tolerance": vars(self.tolerance)}),
            **({"secure_sum": self.secure_sum} if self.secure_sum else {}),
            "local": vars(self.local),
            "clip": [type(self.policy).__name__, vars(self.policy)],
        }


def check_model(protect: object, trust: object, size: int) -> None:
    """Refuse a trust model that cannot work, and more clients than it takes."""
    checks.choice("protect", protect, ("client", "record"))
    checks.choice("trust", trust, TRUSTS)
    if (protect, trust) == ("record", "central"):
        raise SettingError(
            "protect 'record' cannot go with trust 'central': after local steps, one record can change a silo's whole "
            "update, so the server could protect only the whole silo. Choose trust 'local' or 'distributed', or "
            "protect 'client'. A server that may see the records can train on them centrally."
        )
    if not size:
        raise DataError("clients is empty. Give the data of at least one client.")
    limits.at_most(
        f"the number of clients at {protect} level", size, MOST_SILOS if protect == "record" else MOST_CLIENTS
    )


def silo_batch_size(silo_sizes: Sequence[int]) -> int:
    """For the typical silo, unless a far larger one, which weighs most, would then leave its data unused."""
    return max(_SMALLEST_SILO_BATCH, _typical(silo_sizes) // _SILO_BATCHES_PER_EPOCH, max(silo_sizes) // _MOST_BATCHES)


def _typical(silo_sizes: Sequence[int]) -> int:
    if not any(silo_sizes):
        raise DataError("Every silo is empty. Give at least one record.")
    return int(np.median([size for size in silo_sizes if size]))


def _schedule(protect: str, trust: str, size: int, rounds: int | None, cohort_size: int | None) -> tuple[int, int]:
    least, most = _COHORT_RANGE
    # A client that noises its own update gains nothing from joining more often. One that shares the noise does, but
    # a secure sum is slow.
    once_each = protect == "client" and trust != "central"
    if rounds is None:
        passing = size // (least if cohort_size is None else checks.count("cohort_size", cohort_size))
        rounds = min(_DEFAULT_ROUNDS, max(_FEWEST_DEFAULT_ROUNDS, passing)) if once_each else _DEFAULT_ROUNDS
    rounds = limits.steps(rounds, name="rounds", least=1)
    if cohort_size is None:
        wanted = size // rounds if once_each else min(most, size // _COHORTS_PER_PASS)
        wanted = min(most, wanted) if trust == "distributed" else wanted
        return rounds, size if protect == "record" else min(size, max(least, wanted))
    if checks.count("cohort_size", cohort_size) > size:
        raise SettingError(f"cohort_size must be at most the number of clients, {size}, but is {cohort_size}.")
    return rounds, int(cohort_size)


def each_silo(name: str, value: Any, silos: int) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        return [value] * silos
    if len(value) != silos:
        raise SettingError(f"{name} must be one value, or one for each of the {silos} silos, but has {len(value)}.")
    return list(value)


def _cap(participations: object, turns: int) -> int:
    """No client pays for more rounds than it is invited to."""
    return turns if participations is None else min(turns, checks.count("participations", participations))


def _server_plan(size: int, budget: dict[str, Any], sites: int, **shape: Any) -> Plan:
    plan = Plan.resolve(size, **budget, **shape)
    if sites == 1 or budget["epsilon"] is None:
        return plan
    noise = central_noise(
        epsilon=budget["epsilon"],
        delta=plan.delta,
        sample_rate=plan.sample_rate,
        rounds=plan.steps,
        adjacency=plan.adjacency,
        sites_per_person=sites,
    )
    return replace(plan, noise_multiplier=noise.noise_multiplier)


def _client_plan(
    size: int, cap: int, kind: str, budget: dict[str, Any], *, delta: float | None, adjacency: str | None, sites: int
) -> Plan:
    pure = kind == "laplace" and (delta is None or delta == 0)
    plan = Plan.resolve(1, **budget, steps=cap, delta=delta_for(size, None if pure else delta), adjacency=adjacency)
    plan = replace(plan, delta=0.0) if pure else plan
    if budget["epsilon"] is None:
        return plan
    noise = local_noise(
        epsilon=budget["epsilon"],
        delta=plan.delta,
        participations=cap,
        kind=kind,
        adjacency=plan.adjacency,
        sites_per_person=sites,
    )
    return replace(plan, noise_multiplier=noise.noise_multiplier)


def _pooled_plan(
    sizes: Sequence[int], local: LocalTraining, rounds: int, budget: dict[str, Any], delta: Any, adjacency: Any
) -> Plan:
    """Every silo samples at one rate, which gives the average silo the local batch size."""
    units = sum(sizes)
    batch = min(units, (local.batch_size or units) * sum(map(bool, sizes)))
    return Plan.resolve(units, **budget, steps=rounds, batch_size=batch, delta=delta, adjacency=adjacency)


def _despite_failures(plan: Plan, target: float, rounds: int) -> Plan:
    """The plan with enough noise for `target`, once part of its delta has gone to the secure sums."""

    def cost(multiplier: float) -> float:
        def alone(delta: float) -> float:
            return replace(plan, noise_multiplier=multiplier, delta=delta).epsilon_after(plan.steps)

        return epsilon_despite(failure_of(rounds), alone, plan.delta)

    for excess in (0, 1e-6, 1e-4, 1e-3, 1e-2):
        if cost(multiplier := plan.noise_multiplier * (1 + excess)) <= target:
            return replace(plan, noise_multiplier=multiplier)
    raise SettingError(
        f"At epsilon {target:g}, the chance that a secure sum fails does not fit in delta {plan.delta:g}. "
        "Lower epsilon, or raise delta."
    )


def _silo_plans(
    sizes: Sequence[int],
    local: LocalTraining,
    caps: Sequence[int],
    budget: dict[str, Any],
    *,
    delta: float | None,
    adjacency: str | None,
    sites: int,
) -> list[Plan]:
    delta, true_sizes, sizes = delta_for(max(1, sum(sizes)), delta), sizes, [max(1, size) for size in sizes]
    batches = [min(size, local.batch_size or size) for size in sizes]
    steps = [
        cap * (local.steps or steps_for(local.epochs or 1, Fraction(batch, size)))
        for cap, batch, size in zip(caps, batches, sizes, strict=True)
    ]
    shared: dict[str, Any] = {"delta": delta, "adjacency": adjacency, "sites_per_person": sites}
    budgets = list(zip(*(each_silo(name, value, len(sizes)) for name, value in budget.items()), strict=True))
    plans: dict[int, Plan] = {}
    while len(plans) < len(sizes):
        # Silos with one budget are calibrated together, since a person may be at any few of them.
        own = next(own for silo, own in enumerate(budgets) if silo not in plans)
        alike = [silo for silo, other in enumerate(budgets) if other == own]
        padded = alike + alike[:1] * (min(sites, len(sizes)) - len(alike))
        size, length, batch = ([figures[silo] for silo in padded] for figures in (sizes, steps, batches))
        found = plan_sites(size, steps=length, batch_size=batch, **dict(zip(budget, own, strict=True)), **shared)
        plans.update(zip(alike, found, strict=False))
    return [replace(plans[silo], size=size) for silo, size in enumerate(true_sizes)]
