"""Central trust: the server draws a secret Poisson cohort, clips the updates, and adds the noise to their sum.

This is DP-FedAvg (McMahan, Ramage, Talwar and Zhang, 2018). Amplification by subsampling holds against readers of the
model, who cannot see who took part. Against the server, nothing is guaranteed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from hushgrad import checks
from hushgrad.accounting import ClippedSum, Event, Ledger, Plan, Site, central_noise, limits
from hushgrad.accounting.federation import group_epsilon
from hushgrad.data import Units
from hushgrad.errors import SettingError
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.clients import ClientData, Clients, ClippingClients, RawClients, Setup
from hushgrad.federated.quantization import ClippedQuantizer
from hushgrad.federated.secagg import MAX_DRAWN_GROUP, PROTOCOL, SecureAggregation
from hushgrad.federated.server import Server, TrustedServer
from hushgrad.federated.terms import FederationSettings
from hushgrad.federated.trust.base import MAX_DEFAULT_COHORT_SIZE, TrustModel, refuse_with_secure_sum
from hushgrad.mechanism import AdaptiveClip, GradientMechanism
from hushgrad.mechanism.assumptions import Provenance, Trusted
from hushgrad.mechanism.events import training_event
from hushgrad.training.optimizer import OptimizerStep

_COHORTS_PER_PASS = 10


@dataclass(frozen=True, kw_only=True)
class CentralDP(TrustModel):
    """Whole clients, protected by a trusted server."""

    protect = "client"
    trust = "central"
    trusts_server = True
    server_class: ClassVar[type[TrustedServer]] = TrustedServer

    def calibrated(self) -> Self:
        settings = self.settings
        adaptive = bool(self.secure_sum) and isinstance(self.policy, AdaptiveClip)
        refuse_with_secure_sum([(adaptive, "an adaptive clip", "a sum carries no count of norms")])
        plan = Plan.resolve(
            self.size,
            **settings.budget,
            delta=settings.delta,
            steps=self.rounds,
            batch_size=self.cohort_size,
            dataset_size=settings.dataset_size,
            adjacency=settings.adjacency,
        )
        if self.sites_per_person > 1 and settings.epsilon is not None:
            noise = central_noise(
                epsilon=limits.target(settings.epsilon),
                delta=plan.delta,
                sample_rate=plan.sample_rate,
                rounds=plan.steps,
                adjacency=plan.adjacency,
                sites_per_person=self.sites_per_person,
            )
            plan = replace(plan, noise_multiplier=noise.noise_multiplier)
        return replace(self, plans=(plan,), participations=(self.rounds,))

    @property
    def central_plan(self) -> Plan:
        return self.plans[0]

    def epsilon_after(self, rounds: int) -> float:
        return group_epsilon(self._spends(rounds)[0], self.sites_per_person, self.delta, self.adjacency)

    def server_events(self, provenance: Provenance) -> list[Event]:
        return [training_event(self.policy, self.plans[0], self._query(provenance))]

    def sites(self, provenance: Provenance, silo_units: Sequence[Units | None] = ()) -> list[Site]:
        return []

    def tolerated(self, clients: int) -> tuple[int, int]:
        """As much of the tolerance as a drawn group of `clients` has room for, since no draw may fail a round."""
        assert self.tolerance is not None
        return self.tolerance.fitted(clients)

    def secure_aggregation(self, setup: Setup) -> SecureAggregation | None:
        if not self.sums:
            return None
        # The grid does not follow the cohort, or one client would move all the others' values.
        bound = PROTOCOL.max_sum // MAX_DRAWN_GROUP
        quantizer = ClippedQuantizer(size=setup.parameter_count, step=self.policy.sensitivity / bound, bound=bound)
        return SecureAggregation(self, quantizer)

    def build_clients(self, setup: Setup, data: ClientData, ledgers: Mapping[int, Ledger]) -> Clients:
        secagg = self.secure_aggregation(setup)
        if secagg is None:
            return RawClients(self, setup, data)
        # A server that sees only the sum cannot clip, so each client clips its own update.
        return ClippingClients(self, setup, data, mechanism=None, quantizer=secagg.quantizer)

    def _build_server(
        self, setup: Setup, optimizing: OptimizerStep, aggregator: Aggregator, clients: int
    ) -> Server[Any]:
        query = self._query(setup.provenance)
        mechanism = GradientMechanism(
            self.policy, self.plans[0], query=query, population=clients, insecure_seed=setup.insecure_seed
        )
        return self.server_class(self, setup.parameters, optimizing, mechanism, self.secure_aggregation(setup))

    def check_aggregator(self, aggregator: Aggregator) -> None:
        if not aggregator.is_sum:
            raise SettingError(
                f"aggregator {aggregator.name!r} cannot go with trust 'central': the server's noise is scaled to what "
                "one client can do to a sum, and one client can move this rule's result further. Use the mean, whose "
                "clipping already bounds a faulty client, or trust 'local', where updates arrive private."
            )

    def check_altered_updates(self, fault: str) -> None:
        if self.sums:
            raise SettingError(
                f"The fault {fault!r} cannot go with secure_sum under trust 'central': it would alter an update after "
                "its clipping, which the server cannot check. Simulate 'label-flip' or dropouts, or leave out one."
            )

    @property
    def audience(self) -> str:
        if self.secure_sum:
            return (
                "That holds against readers of the model only. The server sees each round's sum without noise: against "
                "it, and against anyone who learns who or how many took part in a round, as a secure sum's members do, "
                "this figure does not hold."
            )
        return (
            "That holds against readers of the model only. The server sees every update without noise: against it, "
            "and against anyone who learns who took part in a round, this figure does not hold."
        )

    def _trusted(self, *, simulated: bool) -> tuple[Trusted, ...]:
        return (Trusted.SERVER_WITH_SUMS if self.secure_sum else Trusted.SERVER,)

    def _query(self, provenance: Provenance) -> ClippedSum:
        rounding = "each update is rounded towards zero, and a lost secure sum is run again among those who remain; "
        return self._update_query(provenance, summed="the noised sum", remark=rounding if self.secure_sum else "")

    @classmethod
    def _check_settings(cls, settings: FederationSettings) -> None:
        if settings.participations is not None:
            raise SettingError(
                "participations is for a server that is not trusted. Under central trust every client joins every "
                "round with the same probability, which is what is accounted. Leave it out."
            )

    @staticmethod
    def _default_cohort_size(size: int, rounds: int) -> int:
        return min(MAX_DEFAULT_COHORT_SIZE, size // _COHORTS_PER_PASS)

    @classmethod
    def _checked_secure_sum(cls, secure_sum: object, cohort_size: int) -> bool:
        if isinstance(secure_sum, bool):
            return secure_sum
        checks.count("secure_sum, as the size of a group,", secure_sum, least=2)
        raise SettingError(
            "secure_sum cannot be a size of group under trust 'central': groups serve robust aggregators, which "
            "central noise does not cover. Sum the whole cohort, or choose trust 'local' or 'distributed'."
        )
