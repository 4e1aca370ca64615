"""Silos that protect their records: each takes steps of DP-SGD on its own, and sends where they led."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import Guarantee, Ledger, Site
from hushgrad.errors import BudgetExceeded, UtilityWarning
from hushgrad.federated.clients import Clients, Setup
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.statement import site_name
from hushgrad.federated.summing import Summing
from hushgrad.federated.terms import Terms
from hushgrad.gradients import ClippedGradient, GradientSum, Population
from hushgrad.mechanism import GradientMechanism
from hushgrad.randomness.generators import seed_secretly, torch_generators
from hushgrad.training.optimizing import Optimizing
from hushgrad.training.statement import gradient_query


class Silo:
    """One silo's records and budget. Its count of rounds is that of its mechanism's steps."""

    def __init__(self, number: int, terms: Terms, setup: Setup, population: Population, ledger: Ledger | None) -> None:
        place = 0 if terms.pooled else number
        plan, seed = terms.plans[place], setup.insecure_seed
        self.name, self.population, self.steps = site_name(number), population, terms.local_steps(place)
        self._size = terms.units_at(number)
        self.mechanism = GradientMechanism(
            terms.policy,
            plan,
            query=gradient_query(plan, terms.policy.sensitivity, setup.provenance, population),
            population=len(population),
            insecure_seed=None if seed is None else seed + (number + 1 << 64),
        )
        self._rounds, self._ledger = terms.participations[place], ledger
        self._guarantee: Guarantee | None = None
        self._charged = self.refused = False

    @property
    def site(self) -> Site:
        return Site(name=self.name, size=self._size, events=(self.mechanism.event,))

    @property
    def joined(self) -> int:
        return -(-self.mechanism.released // self.steps)

    @property
    def has_budget(self) -> bool:
        return self.joined < self._rounds and not self.refused

    def forfeit(self, joined: int) -> None:
        self.mechanism.forfeit(joined * self.steps)

    def enrol(self, guarantee: Guarantee, tentatively: bool) -> BudgetExceeded | None:
        """Why the silo's ledger has no room for its part of the run, if it has none."""
        self._charged = self.refused = False
        if self._ledger is not None:
            self._guarantee = guarantee.at_site(self.name)
            try:
                if not (tentatively and self._ledger.has_unfinished(self._guarantee)):
                    self._ledger.check(self._guarantee)
            except BudgetExceeded as refusal:
                self.refused = True
                return refusal
        return None

    def pay(self) -> bool:
        """Whether one more round is paid for. With a ledger, that is on the disk before the round begins."""
        self.forfeit(self.joined)
        if self._ledger is not None:
            if self._guarantee is None or self._guarantee.run_id is None:
                raise RuntimeError("A silo with a ledger must be enrolled in a run before its first round.")
            try:
                if not self._charged:
                    self._ledger.charge(self._guarantee, "federated training")
            except BudgetExceeded:
                self.refused = True
                return False
            self._charged = True
            self.forfeit(
                self._ledger.journal(self._guarantee.run_id, self._rounds).claim(1, at_least=self.joined).start
            )
        return self.has_budget


class Silos(Clients):
    """`ledgers` are the silos' own, for those that keep one."""

    def __init__(
        self,
        terms: Terms,
        setup: Setup,
        populations: Mapping[int, Population],
        ledgers: Mapping[int, Ledger],
        summing: Summing | None = None,
    ) -> None:
        super().__init__(terms, setup, populations, summing)
        self._engine = ClippedGradient(setup.model, setup.loss, clip=terms.policy)
        self._silos = {
            number: Silo(number, terms, setup, population, ledgers.get(number))
            for number, population in populations.items()
            if terms.units_at(number)
        }

    def rehearse(self, client: int) -> None:
        self._clipped_sum(next(iter(self._silos.values())), torch.tensor([0]))

    def sites(self) -> list[Site]:
        return [silo.site for silo in self._silos.values()]

    @property
    def exhausted(self) -> bool:
        return not any(silo.has_budget for silo in self._silos.values())

    def enrol(self, guarantee: Guarantee, *, tentatively: bool = False) -> None:
        refusals = {s.name: refusal for s in self._silos.values() if (refusal := s.enrol(guarantee, tentatively))}
        if len(refusals) == len(self._silos):
            raise BudgetExceeded(f"No silo has the budget for this run. {next(iter(refusals.values()))}")
        self._check_enough_remain(list(refusals))
        for name, refusal in () if tentatively else refusals.items():
            warnings.warn(f"{name.capitalize()} sits this run out. {refusal}", UtilityWarning, stacklevel=2)

    def forfeit(self, clients: np.ndarray) -> None:
        for silo in filter(None, map(self._silos.get, clients.tolist())):
            silo.forfeit(silo.joined + 1)

    def state_dict(self) -> dict[str, Any]:
        return {s.name: {"joined": s.joined, "mechanism": s.mechanism.state_dict()} for s in self._silos.values()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for silo in self._silos.values():
            silo.forfeit(state[silo.name]["joined"])
            silo.mechanism.load_state_dict(state[silo.name]["mechanism"])

    def _check_enough_remain(self, refused: list[str]) -> None:
        if self._terms.sums == 1 and len(refused) > (dropouts := self._terms.tolerated(self._terms.cohort_size)[1]):
            raise BudgetExceeded(
                f"There is no room for this run in the ledger of {', '.join(refused):.200}, and only {dropouts} may "
                "drop out, so no round would release anything. Lower epsilon, raise the tolerance's dropout, or leave "
                "those silos out."
            )

    def _has_budget(self, client: int) -> bool:
        return client in self._silos and self._silos[client].has_budget

    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        start = self._flat_weights()
        for number in cohort:
            if self._silos[number].pay():
                try:
                    self._train(self._silos[number])
                    update = start - self._flat_weights()
                finally:
                    self._take(request)
                yield Reply(torch.tensor([number]), update[None])

    def _train(self, silo: Silo) -> None:
        optimizing = Optimizing(self._setup.optimizer(list(self.parameters.values())), None)
        for _ in range(silo.steps):
            total = self._clipped_sum(silo, silo.mechanism.draw())
            silo.mechanism.release_gradient(total)
            optimizing.step(total.parameters, total.gradients)
        optimizing.clear()

    def _clipped_sum(self, silo: Silo, units: Tensor) -> GradientSum:
        self._engine.clip = silo.mechanism.clip
        device = next(iter(self.parameters.values())).device
        with ExitStack() as undo:
            hide = partial(seed_secretly, self._stream, undo=undo)
            hide([*torch_generators(device), *silo.population.records.generators()])
            return self._engine.of_batch(silo.population.batch(units, self._stream), lambda _: self.parameters, hide)

    def _flat_weights(self) -> Tensor:
        flat = torch.cat([parameter.detach().reshape(-1) for parameter in self.parameters.values()])
        return flat.to(torch.promote_types(flat.dtype, torch.float32))
