"""Distributed trust: each client adds a share of the noise, and the server sees only their secure aggregate.

This is the distributed discrete Gaussian mechanism (Kairouz, Liu and Steinke, 2021). A sum holds little more noise than
a trusted server would have added, as long as no more clients collude or drop out than the tolerance allows.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from hushgrad.accounting import Ledger, Plan, SharedNoise, central_noise, limits
from hushgrad.accounting.federation import group_epsilon
from hushgrad.accounting.shared_noise import MAX_CLIPPING_NORM, MIN_SCALE, SMOOTHING, epsilon_despite, failure_of
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.clients import ClientData, Clients, ClippingClients, Setup
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.quantization import RotatedQuantizer, rotated_length
from hushgrad.federated.secagg import PROTOCOL, SecureAggregation
from hushgrad.federated.server import SecAggServer, Server
from hushgrad.federated.silos import Silos
from hushgrad.federated.terms import FederationSettings, is_list, silo_batch_size
from hushgrad.federated.trust.base import MAX_DEFAULT_COHORT_SIZE, TrustModel, rounds_for_one_turn_each
from hushgrad.federated.turns import Schedule, choose_schedule, gains_from_turns
from hushgrad.mechanism import AdaptiveClip, PerLayerClip
from hushgrad.mechanism.assumptions import Trusted
from hushgrad.mechanism.client_mechanisms import SharedUpdateMechanism
from hushgrad.mechanism.noise_share import NoiseShare
from hushgrad.randomness import Keystream
from hushgrad.training.optimizer import OptimizerStep

# A rotated value, or a batch's size, seldom lies this many standard deviations out. One that does costs only accuracy.
_RANGE_IN_STDS = 6
# The room that a secure sum leaves for noise is below this many scales and grid steps.
_ROOM_IN_SCALES = 16
_ROOM_IN_STEPS = 64
# Rounding to the grid may lengthen a clipped contribution by this factor at most.
_MAX_ROUNDING_GROWTH = 1.1


@dataclass(frozen=True, kw_only=True)
class DistributedDP(TrustModel):
    """What distributed trust is at either level: rotated integers, each with a share of discrete Gaussian noise."""

    trust = "distributed"
    always_summed = True

    @property
    @abstractmethod
    def _units_per_contribution(self) -> float:
        """The most units that are likely to be in one client's contribution to a round."""

    def secure_aggregation(self, setup: Setup) -> SecureAggregation:
        return SecureAggregation(self, self.quantizer(setup.parameter_count))

    def quantizer(self, parameter_count: int) -> RotatedQuantizer:
        """The finest grid on which a group's sum fits the protocol, with the noise that each member adds on it.

        The noise is sized for the smallest group. One with a further member only has more.
        """
        clients, max_clients = self.group_sizes
        corrupt, dropouts = self.tolerated(clients)
        length = rotated_length(parameter_count)
        root = math.sqrt(length)
        # In clipping norms: the largest likely coordinate of a contribution, and the std of one share of the noise.
        peak = self._units_per_contribution * min(1, _RANGE_IN_STDS / root)
        share_std = self.noise_multiplier / math.sqrt(clients - corrupt - dropouts)
        noise_room = _ROOM_IN_SCALES * (share_std * root + SMOOTHING + MIN_SCALE)
        room = PROTOCOL.max_sum // max_clients - _ROOM_IN_STEPS - noise_room
        steps_per_norm = max(1, min(MAX_CLIPPING_NORM, int(room / (peak + _ROOM_IN_SCALES * share_std))))
        noise = SharedNoise(
            clients=clients,
            corrupt=corrupt,
            dropouts=dropouts,
            length=length,
            threshold=steps_per_norm,
            rounding="unconditional" if self.pooled else "conditional",
            scale=MIN_SCALE,
        )
        if noise.sensitivity > _MAX_ROUNDING_GROWTH * steps_per_norm:
            raise SettingError(
                f"{clients:,} clients' sums of {parameter_count:,} weights at a noise multiplier of "
                f"{self.noise_multiplier:.4g} fit 32 bits only on a grid so coarse that rounding would add over a "
                "tenth to the noise. Use fewer clients in a round, smaller batches, fewer trained weights or a larger "
                "epsilon."
            )
        noise = replace(noise, scale=noise.scale_for(self.noise_multiplier))
        step = self.policy.sensitivity / steps_per_norm
        return RotatedQuantizer(
            size=parameter_count,
            step=step,
            bound=math.ceil(peak * steps_per_norm) + 1,
            noise_stds=(noise.scale * step,),
            noise=noise,
        )

    def _noise_share(self, secagg: SecureAggregation, insecure_seed: int | None) -> NoiseShare:
        quantizer = secagg.quantizer
        assert quantizer.shared_noise is not None
        return NoiseShare(
            quantizer.shared_noise,
            Keystream(insecure_seed, "noise shares"),
            clip=self.policy.sensitivity,
            bound=quantizer.bound,
            limit=secagg.limit,
        )

    def _build_server(
        self, setup: Setup, optimizing: OptimizerStep, aggregator: Aggregator, clients: int
    ) -> Server[Any]:
        return SecAggServer(self, setup.parameters, optimizing, aggregator, self.secure_aggregation(setup))

    def epsilon_after(self, rounds: int) -> float:
        spend = self._spends(self.turns_in(rounds))[0]
        epsilon_at = partial(group_epsilon, spend, self.sites_per_person, adjacency=self.adjacency)
        return epsilon_despite(failure_of(rounds), epsilon_at, self._gaussian_delta)

    def check_altered_updates(self, fault: str) -> str:
        if self.sums == 1:
            raise SettingError(
                f"The fault {fault!r} cannot go with trust 'distributed': it would alter a client's share "
                "of the noise, which protects the others. Simulate 'label-flip' or dropouts, or use trust 'local'."
            )
        return "simulated faults altered some clients' shares of the noise, so those shares cannot be counted on"

    @property
    def audience(self) -> str:
        if self.secure_sum:
            seen = "each group's sum, to which its own members add all the noise"
        else:
            seen = "the sum of the clients' updates and of their shares of the noise"
        return (
            "That holds against the server as well as against readers of the model, because the server sees only "
            f"{seen}."
        )

    def _trusted(self, *, simulated: bool) -> tuple[Trusted, ...]:
        peers = Trusted.MOST_OF_THE_GROUP if self.secure_sum else Trusted.MOST_OF_THE_COHORT
        return (peers, Trusted.SIMULATION) if simulated else (peers,)

    @property
    def _noise_growth(self) -> float:
        """The std of the noise in a whole cohort's sum, over the std that is accounted."""
        smallest = self.group_sizes[0]
        return math.sqrt(self.cohort_size / (smallest - sum(self.tolerated(smallest))))

    def _check_noise_can_be_shared(self) -> None:
        proportional = isinstance(self.policy, PerLayerClip) and self.policy.noise != "uniform"
        listed = is_list(self.settings.epsilon) or is_list(self.settings.noise_multiplier)
        for holds, name, reason in (
            (isinstance(self.policy, AdaptiveClip), "an adaptive clip", "the sum carries no count of norms"),
            (proportional, "proportional noise", "layers are mixed"),
            (listed, "a budget for each silo", "all share one sum's noise"),
        ):
            if holds:
                raise SettingError(
                    f"trust 'distributed' cannot go with {name}, as {reason}. Change that, or the trust."
                )

    def _despite_failures(self) -> Self:
        """These terms with enough noise for the target epsilon, once part of delta has gone to secure aggregation."""
        if self.settings.epsilon is None:
            return self
        target = limits.target(self.settings.epsilon)
        (plan,) = self.plans
        least = plan.noise_multiplier
        if self.sites_per_person > 1:
            # A person's sites all move the same sum, as they would a trusted server's.
            least = central_noise(
                epsilon=target,
                delta=plan.delta,
                sample_rate=plan.sample_rate,
                rounds=plan.steps,
                adjacency=plan.adjacency,
                sites_per_person=self.sites_per_person,
            ).noise_multiplier
        for excess in (0, 1e-6, 1e-4, 1e-3, 1e-2):
            terms = self.with_noise([least * (1 + excess)])
            if terms.epsilon_after(self.rounds) <= target:
                return terms
        raise SettingError(
            f"At epsilon {target:g}, the probability that a secure sum fails does not fit in delta {plan.delta:g}. "
            "Lower epsilon, or raise delta."
        )


@dataclass(frozen=True, kw_only=True)
class DistributedClientDP(DistributedDP):
    """Whole clients, each of which clips its update and adds its share of the noise."""

    protect = "client"

    def calibrated(self) -> Self:
        self._check_noise_can_be_shared()
        return self._calibrated_for_clients()._despite_failures()

    @property
    def central_plan(self) -> Plan:
        plan = self.plans[0]
        multiplier = plan.noise_multiplier * self._noise_growth
        return replace(
            plan, size=self.size, batch_size=self.cohort_size, steps=self.rounds, noise_multiplier=multiplier
        )

    @property
    def _units_per_contribution(self) -> float:
        return 1.0

    def build_clients(self, setup: Setup, data: ClientData, ledgers: Mapping[int, Ledger]) -> Clients:
        secagg = self.secure_aggregation(setup)
        share = self._noise_share(secagg, setup.insecure_seed)
        mechanism = SharedUpdateMechanism(self._client_event(setup.provenance), self.policy, share, clients=self.size)
        return ClippingClients(self, setup, data, mechanism=mechanism, quantizer=secagg.quantizer)

    @classmethod
    def uses_traffic(cls, settings: FederationSettings) -> bool:
        return gains_from_turns(settings) and not is_list(settings.epsilon)

    @classmethod
    def _schedule(cls, settings: FederationSettings, size: int) -> tuple[int, int]:
        one_turn = Schedule(*super()._schedule(settings, size))
        if settings.traffic is None or not cls.uses_traffic(settings):
            return one_turn
        return choose_schedule(settings, settings.traffic, size, one_turn)

    @staticmethod
    def _default_rounds(size: int, cohort_size: int | None) -> int:
        return rounds_for_one_turn_each(size, cohort_size)

    @staticmethod
    def _default_cohort_size(size: int, rounds: int) -> int:
        return min(MAX_DEFAULT_COHORT_SIZE, size // rounds)


@dataclass(frozen=True, kw_only=True)
class DistributedRecordDP(DistributedDP):
    """The records within silos. A round is one step of DP-SGD on them all, to which each silo adds a clipped sum."""

    protect = "record"
    pooled = True

    def calibrated(self) -> Self:
        self._check_noise_can_be_shared()
        self._check_one_sum_each_round()
        settings = self.settings
        # A site of one unit is accounted as a client, for which subsampling earns nothing.
        sizes = tuple(size if size > 1 else 0 for size in self.silo_sizes)
        if not any(sizes):
            raise DataError("No silo has more than one unit. Give them more, or choose protect 'client'.")
        local = settings.local or LocalTraining(steps=1, batch_size=silo_batch_size(sizes))
        units = sum(sizes)
        # Every silo samples at one rate, which gives the average silo the local batch size.
        plan = Plan.resolve(
            units,
            **settings.budget,
            steps=self.rounds,
            batch_size=min(units, (local.batch_size or units) * sum(1 for size in sizes if size)),
            delta=settings.delta,
            adjacency=settings.adjacency,
        )
        planned = replace(self, local=local, silo_sizes=sizes, plans=(plan,), participations=(self.rounds,))
        return planned._despite_failures()

    @property
    def central_plan(self) -> Plan:
        return replace(self.plans[0], noise_multiplier=self.plans[0].noise_multiplier * self._noise_growth)

    @property
    def divisor(self) -> float:
        return float(self.plans[0].batch_size)

    def weights(self, clients: np.ndarray) -> np.ndarray:
        return np.array(self.silo_sizes)[clients] * self.plans[0].sample_rate

    @property
    def _units_per_contribution(self) -> float:
        expected = self.plans[0].sample_rate * max(self.silo_sizes)
        return 1.0 + (expected + _RANGE_IN_STDS * math.sqrt(expected))

    def build_clients(self, setup: Setup, data: ClientData, ledgers: Mapping[int, Ledger]) -> Clients:
        secagg = self.secure_aggregation(setup)
        share = self._noise_share(secagg, setup.insecure_seed)
        return Silos(self, setup, data, ledgers, quantizer=secagg.quantizer, noise_share=share)

    def check_client_optimizer(self, given: object) -> None:
        if given is not None:
            raise SettingError(
                "At record level under distributed trust a silo sends a sum of gradients and takes no step, so it has "
                "no client_optimizer or client_learning_rate. Set the server's."
            )

    def _check_one_sum_each_round(self) -> None:
        local = self.local
        for holds, name in (
            ((local.steps or 1) != 1 or local.epochs is not None, "local epochs or several local steps"),
            (local.steps is None and local.batch_size is not None, "a local epoch (give steps=1)"),
            (self.settings.participations is not None, "participations"),
            (self.weight_cap is not None, "weight_cap"),
            (self.cohort_size < self.size, "a cohort_size below the number of silos"),
        ):
            if holds:
                raise SettingError(
                    "At record level under distributed trust, every silo sends one clipped sum in every round. That "
                    f"cannot go with {name}: leave it out, or choose trust 'local'."
                )
