"""Local trust: each client adds all of its own noise, so nobody else need be trusted.

The server sees who takes part, so there is no amplification by subsampling clients. They take turns instead.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import Ledger, Plan, plan_sites
from hushgrad.accounting.federation import rivals, worst_sites_epsilon
from hushgrad.accounting.plan import delta_for, steps_for
from hushgrad.aliases import KeywordArguments
from hushgrad.errors import SettingError
from hushgrad.federated.aggregators import Aggregator, NoiseAware
from hushgrad.federated.clients import ClientData, Clients, ClippingClients, Setup
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.quantization import NoisedQuantizer, Quantizer
from hushgrad.federated.secagg import PROTOCOL, SecureAggregation
from hushgrad.federated.server import AggregatingServer, SecAggServer, Server
from hushgrad.federated.silos import Silos
from hushgrad.federated.terms import each_silo, is_list, median_size, silo_batch_size
from hushgrad.federated.trust.base import TrustModel, refuse_with_secure_sum, rounds_for_one_turn_each
from hushgrad.mechanism import AdaptiveClip, PerLayerClip
from hushgrad.mechanism.assumptions import Trusted
from hushgrad.mechanism.client_mechanisms import LocalUpdateMechanism, relative_noise
from hushgrad.mechanism.clipping import QuantileEstimator
from hushgrad.training.optimizer import OptimizerStep
from hushgrad.training.sgd import SGD, is_plain_sgd

# Laplace noise passes this many standard deviations with a probability of e^-45, and Gaussian noise never does.
_RANGE_IN_STDS = 32
# By default, a silo of this many times the median size has full weight.
_MEDIANS_PER_WEIGHT_CAP = 10


@dataclass(frozen=True, kw_only=True)
class LocalDP(TrustModel):
    """What local trust is at either level: every update is private before it leaves its client."""

    trust = "local"

    @abstractmethod
    def noise_stds(self, setup: Setup) -> Tensor | None:
        """The standard deviation of the noise on one coordinate of an honest update, for each of `plans`.

        It follows from the terms, so no client can overstate it; None where it does not. If the server sets the
        clipping norm, it is for a norm of 1.
        """

    @abstractmethod
    def _weighted_ranges(self, noise_stds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of `plans`, the largest coordinate of a weighted update without noise, and its noise's std."""

    def secure_aggregation(self, setup: Setup) -> SecureAggregation | None:
        if not self.sums:
            return None
        noise_stds = self.noise_stds(setup)
        if noise_stds is None:
            raise SettingError(
                "secure_sum must know the range of a silo's update, which it does only if client_optimizer is "
                "torch.optim.SGD and an adaptive clip normalises. Other optimizers can go on the server."
            )
        signals, stds = self._weighted_ranges(noise_stds.numpy())
        largest = float((signals + _RANGE_IN_STDS * stds).max()) or 1.0
        bound = PROTOCOL.max_sum // self.group_sizes[-1]
        quantizer = NoisedQuantizer(
            size=setup.parameter_count,
            step=largest / bound,
            bound=bound,
            noise_stds=tuple(stds.tolist()),
            weights=self.weights,
        )
        return SecureAggregation(self, quantizer)

    def check_server(self, setup: Setup, optimizing: OptimizerStep, aggregator: Aggregator) -> None:
        super().check_server(setup, optimizing, aggregator)
        if isinstance(aggregator, NoiseAware) and self.noise_stds(setup) is None:
            raise SettingError(
                "aggregator 'noise-aware' must know how much noise a silo's update carries, which it does only if "
                "client_optimizer is torch.optim.SGD and an adaptive clip normalises. Other optimizers can go on the "
                "server."
            )

    def _build_server(
        self, setup: Setup, optimizing: OptimizerStep, aggregator: Aggregator, clients: int
    ) -> Server[Any]:
        secagg = self.secure_aggregation(setup)
        if secagg is not None:
            return SecAggServer(self, setup.parameters, optimizing, aggregator, secagg)
        return AggregatingServer(self, setup.parameters, optimizing, aggregator, self.noise_stds(setup))

    def epsilon_after(self, rounds: int) -> float:
        clients_per_plan = self.size // len(self.plans)
        spends = ((spend, clients_per_plan) for spend in self._spends(self.turns_in(rounds)))
        return worst_sites_epsilon(
            rivals(spends, self.sites_per_person), self.sites_per_person, self._gaussian_delta, self.adjacency
        )

    @property
    def audience(self) -> str:
        sentence = (
            "That holds against the server and the other clients as well as against readers of the model, because "
            "every update is noised before it leaves its client."
        )
        if self.secure_sum:
            return f"{sentence} The server sees only sums of them, which the figure does not count on."
        return sentence

    def _trusted(self, *, simulated: bool) -> tuple[Trusted, ...]:
        trusted = [Trusted.OWN_MACHINE]
        if simulated:
            trusted.append(Trusted.SIMULATION)
        if self.secure_sum:
            trusted.append(Trusted.NOT_THE_SUMS)
        return tuple(trusted)

    def _quantizer(self, setup: Setup) -> Quantizer | None:
        secagg = self.secure_aggregation(setup)
        return None if secagg is None else secagg.quantizer

    def _check_secure_sum(self) -> None:
        if self.secure_sum:
            adaptive = self.protect == "client" and isinstance(self.policy, AdaptiveClip)
            proportional = isinstance(self.policy, PerLayerClip) and self.policy.noise != "uniform"
            capped = self.settings.participations is not None
            conflicts = [
                (adaptive, "an adaptive clip", "a sum carries no count of norms"),
                (proportional, "proportional noise", "all layers share one range"),
                (capped, "participations", "clients that have used theirs would count as dropouts"),
            ]
            refuse_with_secure_sum(conflicts)

    @property
    def _noise_scale(self) -> float:
        """What the noise multiplier is relative to. An adaptive clipping norm counts as 1."""
        return 1.0 if isinstance(self.policy, AdaptiveClip) else self.policy.sensitivity


@dataclass(frozen=True, kw_only=True)
class LocalClientDP(LocalDP):
    """Whole clients, each of which clips and noises its own update."""

    protect = "client"
    takes_laplace = True

    def calibrated(self) -> Self:
        self._check_secure_sum()
        return self._calibrated_for_clients()

    @property
    def central_plan(self) -> Plan:
        plan = self.plans[0]
        variance_ratio = self.cohort_size * (2 if self.noise == "laplace" else 1)
        multiplier = plan.noise_multiplier * math.sqrt(variance_ratio)
        return replace(
            plan, size=self.size, batch_size=self.cohort_size, steps=self.rounds, noise_multiplier=multiplier
        )

    def noise_stds(self, setup: Setup) -> Tensor:
        if self.noise == "laplace":
            relative = math.sqrt(2)
        else:
            relative = relative_noise(self.policy, self.quantile_estimator(), setup.parameters)
        return torch.tensor([self.noise_multiplier * self._noise_scale * relative], dtype=torch.float64)

    def _weighted_ranges(self, noise_stds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.array([self.policy.sensitivity]), noise_stds

    def build_clients(self, setup: Setup, data: ClientData, ledgers: Mapping[int, Ledger]) -> Clients:
        mechanism = LocalUpdateMechanism(
            self._client_event(setup.provenance),
            self.policy,
            self.quantile_estimator(),
            clients=self.size,
            insecure_seed=setup.insecure_seed,
        )
        return ClippingClients(self, setup, data, mechanism=mechanism, quantizer=self._quantizer(setup))

    @staticmethod
    def _default_rounds(size: int, cohort_size: int | None) -> int:
        """A client that noises its own update gains nothing from joining more than once."""
        return rounds_for_one_turn_each(size, cohort_size)

    @staticmethod
    def _default_cohort_size(size: int, rounds: int) -> int:
        return size // rounds


@dataclass(frozen=True, kw_only=True)
class LocalRecordDP(LocalDP):
    """The records within silos. Each silo runs DP-SGD with its own sample rate and noise, and sends where it led."""

    protect = "record"

    def calibrated(self) -> Self:
        self._check_secure_sum()
        sizes = self.silo_sizes
        local = self.settings.local or LocalTraining(steps=1, batch_size=silo_batch_size(sizes))
        turns = [
            self._capped_turns(cap) for cap in each_silo("participations", self.settings.participations, self.size)
        ]
        return replace(
            self,
            local=local,
            plans=tuple(self._silo_plans(local, turns)),
            participations=tuple(count if size else 0 for count, size in zip(turns, sizes, strict=True)),
            weight_cap=self.weight_cap or _MEDIANS_PER_WEIGHT_CAP * median_size(sizes),
        )

    def _silo_plans(self, local: LocalTraining, turns: Sequence[int]) -> list[Plan]:
        settings = self.settings
        sizes = [max(1, size) for size in self.silo_sizes]
        batch_sizes = [min(size, local.batch_size or size) for size in sizes]
        steps = [
            count * (local.steps or steps_for(local.epochs or 1, Fraction(batch_size, size)))
            for count, batch_size, size in zip(turns, batch_sizes, sizes, strict=True)
        ]
        delta = delta_for(max(1, sum(self.silo_sizes)), settings.delta)
        epsilons = each_silo("epsilon", settings.epsilon, self.size)
        multipliers = each_silo("noise_multiplier", settings.noise_multiplier, self.size)
        budgets = list(zip(epsilons, multipliers, strict=True))
        plans: dict[int, Plan] = {}
        while len(plans) < self.size:
            # Silos with one budget are calibrated together, since a person may be at any few of them.
            budget = next(budget for silo, budget in enumerate(budgets) if silo not in plans)
            alike = [silo for silo, other in enumerate(budgets) if other == budget]
            padded = alike + alike[:1] * (min(self.sites_per_person, self.size) - len(alike))
            found = plan_sites(
                [sizes[silo] for silo in padded],
                steps=[steps[silo] for silo in padded],
                batch_size=[batch_sizes[silo] for silo in padded],
                epsilon=budget[0],
                noise_multiplier=budget[1],
                delta=delta,
                adjacency=settings.adjacency,
                sites_per_person=self.sites_per_person,
            )
            plans.update(zip(alike, found, strict=False))
        return [replace(plans[silo], size=size) for silo, size in enumerate(self.silo_sizes)]

    def _budget_used(self) -> float:
        if not is_list(self.settings.epsilon):
            return super()._budget_used()
        targets = each_silo("epsilon", self.settings.epsilon, self.size)
        sites = min(self.sites_per_person, self.size)
        return max(
            worst_sites_epsilon((spend,) * sites, sites, self._gaussian_delta, self.adjacency) / targets[silo]
            for silo, spend in zip(self.query_members, self._spends(self.turns_in(self.rounds)), strict=True)
        )

    @property
    def divisor(self) -> float:
        return float(self.cohort_size * self._silo_weights.mean())

    def weights(self, clients: np.ndarray) -> np.ndarray:
        return self._silo_weights[clients]

    @cached_property
    def _silo_weights(self) -> np.ndarray:
        capped = np.array([min(size, self.weight_cap or size) for size in self.silo_sizes])
        return capped / capped.max()

    @property
    def central_plan(self) -> Plan:
        weights = self._silo_weights / self.divisor * self.cohort_size / self.size
        noises = np.array([plan.noise_multiplier / plan.batch_size for plan in self.plans])
        noise = math.hypot(*(weights * noises)) * math.sqrt(self.size / self.cohort_size)
        batch_size = max(1, sum(plan.batch_size for plan in self.plans) * self.cohort_size // self.size)
        steps = self.rounds * max(map(self.local_steps, np.flatnonzero(self.participations).tolist()))
        return replace(
            self.plans[0],
            size=sum(self.silo_sizes),
            batch_size=batch_size,
            steps=steps,
            noise_multiplier=noise * batch_size,
        )

    def noise_stds(self, setup: Setup) -> Tensor | None:
        optimizer = setup.optimizer(list(setup.parameters.values()))
        adaptive = self.policy if isinstance(self.policy, AdaptiveClip) else None
        if not is_plain_sgd(optimizer) or (adaptive is not None and not adaptive.normalise):
            return None
        steps = [self.local_steps(silo) for silo in range(self.size)]
        gains = {count: _sgd_noise_gain(optimizer.param_groups, count) for count in set(steps)}
        stds = []
        for plan, count in zip(self.plans, steps, strict=True):
            estimator = None if adaptive is None else QuantileEstimator(adaptive, plan)
            relative = relative_noise(self.policy, estimator, setup.parameters)
            stds.append(plan.noise_multiplier * self._noise_scale * relative / plan.batch_size * gains[count])
        return torch.tensor(stds, dtype=torch.float64)

    def _weighted_ranges(self, noise_stds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        stds = noise_stds * self._silo_weights
        # Batches of twice the planned size, whose gradients all lie along one coordinate, in every step.
        lengths = [2 * plan.batch_size * math.sqrt(self.local_steps(silo)) for silo, plan in enumerate(self.plans)]
        return stds * lengths / [plan.noise_multiplier for plan in self.plans], stds

    def build_clients(self, setup: Setup, data: ClientData, ledgers: Mapping[int, Ledger]) -> Clients:
        return Silos(self, setup, data, ledgers, quantizer=self._quantizer(setup))


def _sgd_noise_gain(groups: list[KeywordArguments], steps: int) -> float:
    """How far `steps` steps of SGD move a weight under gradients of independent unit noise.

    SGD is linear, so each coordinate of a probe can take the impulse of one step and show what it comes to.
    """
    sizes = [sum(parameter.numel() for parameter in group["params"]) for group in groups]
    probes = [torch.zeros(steps, dtype=torch.float64) for _ in groups]
    optimizer = SGD(
        [{**group, "params": [probe], "lr": float(group["lr"])} for group, probe in zip(groups, probes, strict=True)]
    )
    for step in range(steps):
        for probe in probes:
            probe.grad = (torch.arange(steps) == step).double()
        optimizer.step()
    total = sum(size * float(probe.square().sum()) for size, probe in zip(sizes, probes, strict=True))
    return math.sqrt(total / sum(sizes))
