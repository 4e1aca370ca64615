"""Central trust with correlated noise: clients take public turns, and each round takes back part of the earlier noise.

This is DP-FTRL (Kairouz et al., 2021). Nothing is amplified by subsampling, so who took part need not be secret, and
only a round's own cohort has to be reached. Against the server, nothing is guaranteed.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hushgrad.accounting import Plan, central_noise, limits
from hushgrad.accounting.correlation import Correlation, FixedTurns, check_steps
from hushgrad.accounting.correlation_design import best_for
from hushgrad.accounting.events import independent_steps
from hushgrad.accounting.federation import Spend
from hushgrad.errors import SettingError
from hushgrad.federated.server import TrustedServer
from hushgrad.federated.terms import FederationSettings
from hushgrad.federated.trust.central import CentralDP
from hushgrad.mechanism.assumptions import Assumptions, Public, Trusted
from hushgrad.mechanism.events import check_noise_suits


class _ServerInTurns(TrustedServer):
    def _cohort(self) -> np.ndarray:
        return self._terms.turn(self.rounds)


@dataclass(frozen=True, kw_only=True)
class CentralDPInTurns(CentralDP):
    """Whole clients in the public rotation of `Terms.turn`, protected by a trusted server's correlated noise."""

    takes_correlated = True
    server_class = _ServerInTurns

    def calibrated(self) -> Self:
        settings = self.settings
        check_steps(self.rounds)
        correlation = best_for(self._turns, self.rounds)
        plan = Plan.resolve(
            self.size,
            **settings.budget,
            delta=settings.delta,
            steps=self.rounds,
            batch_size=self.cohort_size,
            adjacency=settings.adjacency,
            noise=correlation,
        ).with_correlation(correlation)
        check_noise_suits(plan, self.policy, None)
        if settings.epsilon is not None:
            of_one_release = central_noise(
                epsilon=limits.target(settings.epsilon),
                delta=plan.delta,
                sample_rate=1,
                rounds=1,
                adjacency=plan.adjacency,
                sites_per_person=self.sites_per_person,
            )
            sensitivity = correlation.reduction(self.rounds).sensitivity
            plan = replace(plan, noise_multiplier=of_one_release.noise_multiplier * sensitivity)
        return replace(self, plans=(plan,), participations=(self._turns.participations,))

    def with_correlation(self, correlation: Correlation) -> Self:
        if correlation.pattern != self._turns:
            raise SettingError("The correlated noise is for other turns than this run's rounds and cohorts give.")
        return replace(self, plans=(self.plans[0].with_correlation(correlation),))

    @property
    def samples_in_secret(self) -> bool:
        return False

    @property
    def clients_are_interchangeable(self) -> bool:
        return self.cohort_size == self.size

    @property
    def audience(self) -> str:
        seen = "each round's sum" if self.secure_sum else "every update"
        return (
            "That holds against readers of the model, even if they know who took part in each round. The server sees "
            f"{seen} without noise: against it, this figure does not hold."
        )

    @property
    def _turns(self) -> FixedTurns:
        return FixedTurns(participations=self.turns_in(self.rounds), separation=self.size // self.cohort_size)

    def _spends(self, turns: int) -> list[Spend]:
        """As for Poisson cohorts, `turns` counts rounds."""
        (plan,) = self.plans
        step, count = independent_steps(plan.sampler, plan.noise, min(turns, self.rounds))
        steps = Counter({step: count})
        steps.update(independent_steps(event.sampling, event.noise, 1)[0] for event in self._query_events(plan))
        return [tuple(steps.items())]

    def _trusted(self, *, simulated: bool) -> tuple[Trusted, ...]:
        return (Trusted.SERVER_WITH_SUMS_IN_TURNS if self.secure_sum else Trusted.SERVER_IN_TURNS,)

    def _assumptions(self, unit: str, *, simulated: bool) -> Assumptions:
        assumptions = super()._assumptions(unit, simulated=simulated)
        return replace(assumptions, public=(*assumptions.public, Public.PARTICIPATION))

    @classmethod
    def _check_settings(cls, settings: FederationSettings) -> None:
        if settings.dataset_size is not None or settings.adjacency == "add-remove":
            raise SettingError(
                "With noise 'correlated', clients take public turns, so neither adjacency 'add-remove' nor "
                "dataset_size can hide who is there. Use adjacency 'zero-out' or 'replace'."
            )
        if settings.participations is not None:
            raise SettingError(
                "participations is for a server that is not trusted. With noise 'correlated', rounds and cohort_size "
                "decide how many turns a client has. Leave it out."
            )
