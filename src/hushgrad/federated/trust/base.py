"""What every trust model must provide, and the rules that several of them share."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from hushgrad import checks
from hushgrad.accounting import (
    ClippedSum,
    Event,
    Federation,
    Gaussian,
    Guarantee,
    Laplace,
    Ledger,
    Plan,
    Poisson,
    Reserve,
    Site,
    limits,
    local_noise,
)
from hushgrad.accounting.composition import delta_after, plan_of
from hushgrad.accounting.correlation import Correlation
from hushgrad.accounting.federated_calibration import multiplier_within
from hushgrad.accounting.federation import Spend, failure_at_sites
from hushgrad.accounting.formatting import counted
from hushgrad.accounting.plan import delta_for, whole_multiplier
from hushgrad.accounting.reserves import FAILURE_FRACTION
from hushgrad.data import Units
from hushgrad.errors import SettingError
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.clients import ClientData, Clients, Setup
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.secagg import PROTOCOL, SecureAggregation
from hushgrad.federated.server import Server, check_gathering
from hushgrad.federated.silos import silo_event
from hushgrad.federated.terms import DEFAULT_CLIPS, FederationSettings, Terms, count_sums, each_silo, silo_name
from hushgrad.federated.tolerance import Tolerance
from hushgrad.gradients.bounds import FlatClip, as_policy
from hushgrad.mechanism.assumptions import Assumptions, NotCovered, Provenance, Public, Trusted, build_guarantee
from hushgrad.mechanism.events import update_event
from hushgrad.mechanism.federated_queries import NoiseSource, QueryNoise
from hushgrad.training.optimizer import OptimizerStep

CLIENT = "client"
DEFAULT_ROUNDS = 200
MIN_DEFAULT_COHORT_SIZE = 100
MAX_DEFAULT_COHORT_SIZE = 1000
MIN_DEFAULT_ROUNDS = 10
# The fraction of epsilon that a run with queries may leave unused.
_UNSPENT = 2e-3

# What a guarantee says of a federation's queries.
_QUERY_NOISE = {
    NoiseSource.SERVER: "the server adds the noise to each sum over all the clients",
    NoiseSource.EACH_SITE: "each site adds all of this noise to its own part of each sum",
    NoiseSource.SHARES: (
        "the sites add shares of the noise to each sum, sized for the same fraction of corrupt sites as in a round"
    ),
}
_NAMED_AT_ONE_SITE = "a site names a value only if its own count of it, with all of this noise, passes the threshold"


@dataclass(frozen=True, kw_only=True)
class TrustModel(Terms):
    """Terms that know who adds the noise, and so can state their guarantee and build both sides of a round.

    Attributes:
        takes_laplace: whether the noise may be Laplace's.
        takes_correlated: whether the noise may be correlated across rounds.
        always_summed: whether updates travel by secure aggregation even without `secure_sum`.
    """

    takes_laplace: ClassVar[bool] = False
    takes_correlated: ClassVar[bool] = False
    always_summed: ClassVar[bool] = False

    @classmethod
    def resolve(cls, settings: FederationSettings, size: int, silo_sizes: Sequence[int]) -> Self:
        """The terms that `settings` come to for `size` clients. `resolve_terms` picks the class and calls this."""
        policy = as_policy(DEFAULT_CLIPS[cls.protect] if settings.clip is None else settings.clip)
        if checks.choice("noise", settings.noise, ("gaussian", "correlated", "laplace")) == "laplace":
            _check_laplace(cls.takes_laplace, policy)
        if settings.noise == "correlated" and not cls.takes_correlated:
            raise SettingError(
                f"noise 'correlated' is for protect 'client' with trust 'central', but trust is {cls.trust!r}. Only "
                "one who knows a round's noise can take it back in the next. Leave noise out."
            )
        cls._check_settings(settings)
        if settings.dataset_size is not None:
            size = checks.count("dataset_size", settings.dataset_size)
        rounds, cohort_size = cls._schedule(settings, size)
        if settings.local is not None and not isinstance(settings.local, LocalTraining):
            raise SettingError(f"local must be an hg.LocalTraining, but is {settings.local!r:.80}.")
        secure_sum = cls._checked_secure_sum(settings.grouping, cohort_size)
        uncalibrated = cls(
            settings=settings,
            size=size,
            rounds=rounds,
            cohort_size=cohort_size,
            policy=policy,
            local=settings.local or LocalTraining(),
            noise=settings.noise,
            weight_cap=None if settings.weight_cap is None else checks.count("weight_cap", settings.weight_cap),
            sites_per_person=checks.count("sites_per_person", settings.sites_per_person),
            tolerance=cls._checked_tolerance(settings.tolerance, secure_sum, cohort_size),
            secure_sum=secure_sum,
            silo_sizes=tuple(silo_sizes) if cls.protect == "record" else (),
        )
        return uncalibrated.calibrated()

    @abstractmethod
    def calibrated(self) -> Self:
        """These terms with their `plans` and `participations`: the noise that meets the target epsilon."""

    @abstractmethod
    def secure_aggregation(self, setup: Setup) -> SecureAggregation | None:
        """How updates are quantized and securely summed. None if they travel as they are."""

    @abstractmethod
    def build_clients(self, setup: Setup, data: ClientData, ledgers: Mapping[int, Ledger]) -> Clients:
        """The clients' side of a round, for those whose `data` is given, by their numbers.

        At record level each client's data is a `Population`, and it may have one of `ledgers`.
        """

    @abstractmethod
    def _build_server(
        self, setup: Setup, optimizing: OptimizerStep, aggregator: Aggregator, clients: int
    ) -> Server[Any]:
        """`build_server`, once its arguments are checked."""

    @property
    @abstractmethod
    def audience(self) -> str:
        """A sentence for a report, on whom the guarantee holds against."""

    @abstractmethod
    def _trusted(self, *, simulated: bool) -> tuple[Trusted, ...]:
        """Whom the guarantee trusts."""

    @property
    def reserves(self) -> tuple[Reserve, ...]:
        """The parts of the budget for a task's queries. Where silos have budgets of their own, the first one's."""
        return self.plans[0].reserves

    @property
    def unit_count(self) -> int:
        """The public number of protected units."""
        return sum(self.silo_sizes) or self.size

    @property
    def query_members(self) -> Sequence[int]:
        """The clients that answer a query. An empty silo does only if it owes a share of the noise."""
        if self.protect == "client" or self.pooled:
            return range(self.size)
        return [silo for silo, size in enumerate(self.silo_sizes) if size]

    def query_noise(self, multipliers: Sequence[float]) -> QueryNoise:
        """Who adds the noise of queries that are accounted at `multipliers`: one for each of `plans`, or for all."""
        corrupt = 0
        if self._noise_source is NoiseSource.SHARES:
            group = self.group_sizes[0]
            corrupt = -(-self.tolerated(group)[0] * self.size // group)
        return QueryNoise(
            source=self._noise_source,
            multipliers=tuple(multipliers),
            protects_clients=self.protect == "client",
            corrupt=corrupt,
            replaces=self.adjacency == "replace",
        )

    def reserved_noise(self, purpose: str) -> QueryNoise:
        """The noise of the queries for `purpose`, which the terms must have a reserve for."""
        return self.query_noise([plan.reserve(purpose).noise_multiplier or 0.0 for plan in self.plans])

    def whole_multipliers(self) -> list[float]:
        """For each of `plans`, the noise multiplier of one query that would cost as much as the whole run."""
        given = self.epsilon_after(self.rounds) if self.settings.epsilon is None else self.settings.epsilon
        # A person's sites each have noise of their own, or else all move one sum.
        sites = self.sites_per_person
        group = math.sqrt(min(sites, self.size)) if self._noise_source is NoiseSource.EACH_SITE else sites
        epsilons = each_silo("epsilon", given, len(self.plans))
        return [group * whole_multiplier(epsilon, self.delta, self.adjacency) for epsilon in epsilons]

    def making_room_for(self, reserves: Sequence[Reserve]) -> Self:
        """These terms with `reserves` calibrated: out of the target epsilon, or on top of a given noise multiplier."""
        left = 1 - sum(reserve.share for reserve in reserves)
        if left <= 0:
            raise SettingError(f"The shares of the task's queries add up to {1 - left:.3g}. Keep below 1.")
        on_top = self.settings.epsilon is None
        # No client names a token, so no threshold can fail.
        failure = 0.0 if self.protect == "client" else float(f"{FAILURE_FRACTION * self.delta:.3g}")

        def calibrated(reserve: Reserve, whole: float) -> Reserve:
            multiplier = whole * math.sqrt((left if on_top else 1) / reserve.share)
            at_each_site = min(reserve.most_failure, failure) / self.sites_per_person
            return replace(reserve, noise_multiplier=multiplier, failure=at_each_site)

        terms = self.with_reserves(
            [[calibrated(reserve, whole) for reserve in reserves] for whole in self.whole_multipliers()]
        )
        if on_top:
            return terms
        factor = multiplier_within(lambda x: terms._louder(x)._budget_used(), 1.0, 1 / math.sqrt(left), _UNSPENT)
        return terms._louder(factor)

    def _louder(self, factor: float) -> Self:
        return self.with_noise([factor * plan.noise_multiplier for plan in self.plans])

    @property
    def samples_in_secret(self) -> bool:
        """Whether each cohort is a secret Poisson sample. Otherwise clients take the public turns of `turn`."""
        return self.trusts_server

    def with_correlation(self, correlation: Correlation) -> Self:
        """These terms with the matrix that a checkpoint or a manifest holds, in place of one that was chosen here."""
        raise SettingError(f"A correlation is given, but the run's noise is {self.noise!r}.")

    def with_reserves(self, reserves: Sequence[Sequence[Reserve]]) -> Self:
        """These terms with calibrated `reserves` for each of `plans`, and the same noise in the rounds."""
        pairs = zip(self.plans, reserves, strict=True)
        return replace(self, plans=tuple(replace(plan, reserves=tuple(own)) for plan, own in pairs))

    def _budget_used(self) -> float:
        """The run's epsilon over the target."""
        return self.epsilon_after(self.rounds) / limits.target(self.settings.epsilon)

    @property
    def _gaussian_delta(self) -> float:
        """What the failure probability of count thresholds leaves of delta."""
        failure = math.fsum(reserve.failure for reserve in self.reserves)
        return delta_after(failure_at_sites(failure, self.sites_per_person), self.delta)

    @property
    def _noise_source(self) -> NoiseSource:
        if self.trusts_server:
            return NoiseSource.SERVER
        return NoiseSource.SHARES if self.always_summed else NoiseSource.EACH_SITE

    def _query_events(self, plan: Plan) -> list[Event]:
        """What the reserves of `plan` release, with how a federation answers them."""
        events = []
        for event in (reserve.event for reserve in plan.reserves):
            details = [*event.query.details, _QUERY_NOISE[self._noise_source]]
            if event.failure:
                details.append(_NAMED_AT_ONE_SITE)
            events.append(replace(event, query=replace(event.query, details=tuple(details))))
        return events

    def server_events(self, provenance: Provenance) -> list[Event]:
        """What the server releases with noise of its own."""
        return []

    def sites(self, provenance: Provenance, silo_units: Sequence[Units | None] = ()) -> list[Site]:
        """What the clients release with noise of their own. Of each silo's units, the ids are not read."""
        if self.protect == "client":
            events = (self._client_event(provenance), *self._query_events(self.plans[0]))
            return [Site(name="each client", size=1, events=events, count=self.size)]

        def events_at(silo: int) -> tuple[Event, ...]:
            return silo_event(self, silo, provenance, silo_units[silo]), *self._query_events(self.plan_of(silo))

        return [
            Site(name=silo_name(silo), size=size, events=events_at(silo))
            for silo, size in enumerate(self.silo_sizes)
            if size
        ]

    def guarantee(
        self,
        setup: Setup,
        *,
        unit: str,
        silo_units: Sequence[Units | None] = (),
        simulated: bool,
        seed: str | None = None,
    ) -> Guarantee:
        """The guarantee of the whole run. It follows from the terms and the model's size; no mechanism is built.

        Args:
            setup: the model and the provenance.
            unit: the name of what is protected.
            silo_units: at record level, how each silo joins a unit's examples.
            simulated: whether one machine plays every party.
            seed: a hash of `insecure_seed` and the settings, which voids the guarantee.
        """
        secagg = self.secure_aggregation(setup)
        federation = Federation(
            trust=self.trust,
            rounds=self.rounds,
            sites=tuple(self.sites(setup.provenance, silo_units)),
            sites_per_person=self.sites_per_person,
            shared_noise=None if secagg is None else secagg.quantizer.shared_noise,
            secure_sums=self.sums if self.secure_sum else 0,
            key_holder=self.settings.homomorphic,
        )
        if federation.sites:
            events = federation.costliest(self.delta, self.adjacency).events
        else:
            events = (*self.server_events(setup.provenance), *self._query_events(self.plans[0]))
        plan = replace(self.plans[0], size=self.unit_count)
        assumptions = self._assumptions(unit, simulated=simulated)
        guarantee = build_guarantee(events, plan, setup.provenance, assumptions, unit=unit, seed=seed)
        return replace(guarantee, federation=federation)

    def build_server(
        self, setup: Setup, optimizing: OptimizerStep, aggregator: Aggregator, *, clients: int | None = None
    ) -> Server[Any]:
        """The server's side of a round, which steps `setup.model`.

        Args:
            setup: the model and what the clients train it with.
            optimizing: the server's optimizer and scheduler.
            aggregator: the rule that combines a round's updates.
            clients: their true number, where the terms have only a declared one.
        """
        self.check_server(setup, optimizing, aggregator)
        return self._build_server(setup, optimizing, aggregator, clients or self.size)

    def check_server(self, setup: Setup, optimizing: OptimizerStep, aggregator: Aggregator) -> None:
        """Refuse what the server could not do. In a round, the clients would have paid already."""
        if idle := set(setup.parameters) - set(optimizing.held(dict(setup.model.named_parameters()))):
            raise SettingError(
                f"The clients train {min(idle)!r}, but server_optimizer does not hold it. Freeze it, or give it to "
                "both."
            )
        secagg = self.secure_aggregation(setup)
        self.check_aggregator(aggregator)
        if secagg is not None:
            secagg.check()
        if not self.trusts_server:
            aggregator_inputs = self.sums or self.cohort_size
            check_gathering(aggregator, aggregator_inputs, setup.parameter_count)

    def check_aggregator(self, aggregator: Aggregator) -> None:
        """Refuse a Byzantine-robust rule that would have too few updates to compare."""
        if not aggregator.is_sum and 0 < self.sums < aggregator.min_clients:
            cause = f"trust {self.trust!r}" if self.always_summed else "secure_sum"
            seen = "the sum of the updates" if self.sums == 1 else f"{self.sums} sums"
            raise SettingError(
                f"aggregator {aggregator.name!r} cannot go with {cause} as it is: the server sees only {seen}, and the "
                f"rule compares at least {aggregator.min_clients}. Use the mean, or give secure_sum a size of group "
                "that makes so many."
            )

    def check_client_optimizer(self, given: object) -> None:
        """Refuse an optimizer or a learning rate for clients that take no step."""

    def check_altered_updates(self, fault: str) -> str | None:
        """Refuse a simulated `fault` that alters updates, if it must be. Returns why it voids the guarantee, if so."""
        return None

    @classmethod
    def uses_traffic(cls, settings: FederationSettings) -> bool:
        """Whether an allowance of traffic has a say in the rounds and the cohort's size."""
        return False

    @classmethod
    def _check_settings(cls, settings: FederationSettings) -> None:
        """Refuse what would claim to hide, from a server that is not trusted, who takes part."""
        if settings.dataset_size is not None or settings.adjacency == "add-remove":
            raise SettingError(
                f"Under {cls.trust} trust the server sees who takes part and knows each silo's size, so neither "
                "adjacency 'add-remove' nor dataset_size can hide them. Use adjacency 'zero-out' or 'replace'."
            )

    @classmethod
    def _schedule(cls, settings: FederationSettings, size: int) -> tuple[int, int]:
        """The number of rounds, and the size of a cohort."""
        cohort_size = None if settings.cohort_size is None else checks.count("cohort_size", settings.cohort_size)
        rounds = cls._default_rounds(size, cohort_size) if settings.rounds is None else settings.rounds
        rounds = limits.steps(rounds, name="rounds", least=1)
        if cohort_size is None:
            return rounds, min(size, max(MIN_DEFAULT_COHORT_SIZE, cls._default_cohort_size(size, rounds)))
        if cohort_size > size:
            raise SettingError(f"cohort_size must be at most the number of clients, {size}, but is {cohort_size}.")
        return rounds, cohort_size

    @staticmethod
    def _default_rounds(size: int, cohort_size: int | None) -> int:
        return DEFAULT_ROUNDS

    @staticmethod
    def _default_cohort_size(size: int, rounds: int) -> int:
        return size

    @classmethod
    def _checked_secure_sum(cls, secure_sum: object, cohort_size: int) -> bool | int:
        """`secure_sum` in one spelling for each meaning. One sum that the trust model implies anyway is False."""
        if not isinstance(secure_sum, bool):
            size = checks.count("secure_sum, as the size of a group,", secure_sum, least=2)
            if size > cohort_size:
                raise SettingError(f"secure_sum must be at most the size of a cohort, {cohort_size}, but is {size}.")
            secure_sum = size if cohort_size // size > 1 else True
        largest = math.ceil(cohort_size / count_sums(secure_sum, cohort_size))
        if secure_sum and largest > PROTOCOL.max_clients:
            raise SettingError(
                f"A secure sum takes at most {PROTOCOL.max_clients:,} clients, but would have {largest:,}. Lower "
                "cohort_size, or give secure_sum a smaller size of group."
            )
        return False if secure_sum is True and cls.always_summed else secure_sum

    @classmethod
    def _checked_tolerance(
        cls, tolerance: Tolerance | None, secure_sum: bool | int, cohort_size: int
    ) -> Tolerance | None:
        if not cls.always_summed and not secure_sum:
            if tolerance is not None:
                raise SettingError(
                    f"tolerance is for trust 'distributed' or secure_sum, but trust is {cls.trust!r}. Leave it out."
                )
            return None
        tolerance = Tolerance() if tolerance is None else tolerance
        limits.instance("tolerance", tolerance, Tolerance)
        tolerance.counts(cohort_size // count_sums(secure_sum, cohort_size))
        return tolerance

    def _assumptions(self, unit: str, *, simulated: bool) -> Assumptions:
        not_covered: list[NotCovered | str] = [
            f"a person whose data is at more than {counted(self.sites_per_person, 'client')}"
        ]
        public = [] if self.trusts_server else [Public.PARTICIPATION]
        # Where the client is the unit, several clients are the only way for a person to span several units.
        if self.protect == "record":
            not_covered.append(NotCovered.several_units(unit))
            public.append(Public.SILO_SIZES)
        not_covered.append(NotCovered.HIDDEN_STATE)
        if simulated:
            not_covered.append(NotCovered.REPEATED_STEPS)
        not_covered.append(NotCovered.INTERNAL_FIGURES)
        trusted = self._trusted(simulated=simulated)
        if self.settings.homomorphic:
            trusted += (Trusted.KEY_HOLDER,)
        return Assumptions(trusted, tuple(public), tuple(not_covered))

    def _update_query(self, provenance: Provenance, *, summed: str, remark: str = "") -> ClippedSum:
        """A client's whole update as the thing that is clipped. `summed` names what the server divides."""
        weighted = ""
        if self.weight_cap is not None:
            weighted = f"after clipping, an update is scaled by its client's examples over {self.weight_cap}, or 1; "
        return ClippedSum(
            contribution=(
                "each client's whole update in a round: the global weights less those that it trained from them"
            ),
            bound=self.policy.sensitivity,
            norm="l1" if self.noise == "laplace" else "l2",
            bound_choice=provenance.threshold_choice,
            normalisation=f"{weighted}{remark}{summed} is divided by the planned size of a cohort, {self.cohort_size}",
        )

    def _client_event(self, provenance: Provenance) -> Event:
        """What each client releases, where it is protected as a whole and the server is not trusted."""
        query = self._update_query(provenance, summed="the sum of the noised updates")
        return update_event(self.plans[0], self.policy, self.quantile_estimator(), query, noise=self.noise)

    def _calibrated_for_clients(self) -> Self:
        """These terms for protected clients that each pay for their turns, without amplification by subsampling."""
        settings = self.settings
        turns = self._capped_turns(settings.participations)
        pure = self.noise == "laplace" and not settings.delta
        plan = Plan.resolve(
            1,
            **settings.budget,
            steps=turns,
            delta=delta_for(self.size, None if pure else settings.delta),
            adjacency=settings.adjacency,
        )
        if pure:
            plan = replace(plan, delta=0.0)
        if settings.epsilon is not None:
            noise = local_noise(
                epsilon=limits.target(settings.epsilon),
                delta=plan.delta,
                participations=turns,
                kind=self.noise,
                adjacency=plan.adjacency,
                sites_per_person=self.sites_per_person,
            )
            plan = replace(plan, noise_multiplier=noise.noise_multiplier)
        return replace(self, plans=(plan,), participations=(turns,))

    def _capped_turns(self, participations: object) -> int:
        """The rounds that a client pays for, which are never more than it is invited to."""
        turns = self.turns_in(self.rounds)
        return turns if participations is None else min(turns, checks.count("participations", participations))

    def _spends(self, turns: int) -> list[Spend]:
        """What has been spent under each of `plans`, by a client that has had `turns` turns and every query."""
        noise = Laplace if self.noise == "laplace" else Gaussian
        spends: list[Spend] = []
        for plan, participations in zip(self.plans, self.participations, strict=True):
            if participations:
                step = Poisson(rate=plan.sample_rate), noise(noise_multiplier=plan.noise_multiplier)
                steps = Counter(plan_of(self._query_events(plan)))
                steps[step] += plan.steps // participations * min(participations, turns)
                spends.append(tuple(steps.items()))
        return spends


def rounds_for_one_turn_each(size: int, cohort_size: int | None) -> int:
    """The default number of rounds where every client is to be invited once."""
    return min(DEFAULT_ROUNDS, max(MIN_DEFAULT_ROUNDS, size // (cohort_size or MIN_DEFAULT_COHORT_SIZE)))


def refuse_with_secure_sum(conflicts: Iterable[tuple[bool, str, str]]) -> None:
    """Refuse the first of `conflicts` that holds. Each is a condition, a setting's name, and a reason."""
    for holds, name, reason in conflicts:
        if holds:
            raise SettingError(f"secure_sum cannot go with {name}, as {reason}. Leave out one of them.")


def _check_laplace(allowed: bool, policy: object) -> None:
    if not allowed:
        raise SettingError(
            "noise 'laplace' is for protect 'client' with trust 'local'. Over many sampled steps, a pure epsilon "
            "takes far more noise than the Gaussian mechanism: leave noise out."
        )
    if not isinstance(policy, FlatClip):
        raise SettingError(
            f"Laplace noise needs one bound on the L1 norm, but {type(policy).__name__} bounds L2 norms. "
            "Give clip as a number."
        )
