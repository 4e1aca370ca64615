"""Silos that protect their records: each draws its own secret batches, and clips each unit's gradient."""

import math
import warnings
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import ClippedSum, Event, Guarantee, Ledger
from hushgrad.aliases import StateDict
from hushgrad.data import Population, Units
from hushgrad.errors import BudgetExceeded, UtilityWarning
from hushgrad.federated.clients import ClientData, Clients, Setup
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.quantization import Quantizer
from hushgrad.federated.terms import Terms, silo_name
from hushgrad.gradients import ClippedGradient
from hushgrad.mechanism import GradientMechanism
from hushgrad.mechanism.assumptions import Provenance
from hushgrad.mechanism.budget import LedgerCharge
from hushgrad.mechanism.dpsgd import GuardedEngine
from hushgrad.mechanism.events import gradient_query, training_event
from hushgrad.mechanism.noise_share import NoiseShare
from hushgrad.training.optimizer import OptimizerStep


def silo_event(terms: Terms, silo: int, provenance: Provenance, units: Units | None) -> Event:
    """What a silo releases over the whole run. Of its `units`, the ids are not read."""
    return training_event(terms.policy, terms.plan_of(silo), _query(terms, silo, provenance, units))


def _query(terms: Terms, silo: int, provenance: Provenance, units: Units | None) -> ClippedSum:
    return gradient_query(terms.plan_of(silo), terms.policy.sensitivity, provenance, units)


class Silo:
    """One silo's records and budget. Its count of rounds follows from the steps of its mechanism.

    Attributes:
        steps_per_round: the steps of DP-SGD that it takes in each round.
        refused: whether its ledger has no room for the run, so that it sits the run out.
    """

    def __init__(self, number: int, terms: Terms, setup: Setup, population: Population, ledger: Ledger | None) -> None:
        self.name = silo_name(number)
        self.population = population
        self.steps_per_round = terms.local_steps(number)
        self.mechanism = GradientMechanism(
            terms.policy,
            terms.plan_of(number),
            query=_query(terms, number, setup.provenance, population.units),
            population=len(population),
            insecure_seed=None if setup.insecure_seed is None else setup.insecure_seed + ((number + 1) << 64),
        )
        self.refused = False
        self._max_rounds = terms.participations_of(number)
        self._ledger = ledger
        self._charge: LedgerCharge | None = None

    @property
    def joined(self) -> int:
        """The rounds that it has begun."""
        return math.ceil(self.mechanism.steps.spent / self.steps_per_round)

    @property
    def has_budget(self) -> bool:
        """Whether it may join another round."""
        return self.joined < self._max_rounds and not self.refused

    def forfeit(self, joined: int) -> None:
        """Count the first `joined` rounds as spent."""
        self.mechanism.steps.forfeit(joined * self.steps_per_round)

    def enrol(self, guarantee: Guarantee, tentatively: bool) -> BudgetExceeded | None:
        """Take this silo's part of the run's `guarantee`. Returns why its ledger has no room, if it has none."""
        self.refused = False
        if self._ledger is not None:
            self._charge = LedgerCharge(self._ledger, guarantee.at_site(self.name), "federated training")
            try:
                self._charge.check(may_resume=tentatively)
            except BudgetExceeded as refusal:
                self.refused = True
                return refusal
        return None

    def pay(self) -> bool:
        """Pay for one more round, and say whether that was possible. A ledger has it on disk when this returns."""
        self.forfeit(self.joined)
        if self._ledger is not None:
            if self._charge is None:
                raise RuntimeError("A silo with a ledger must be enrolled in a run before its first round.")
            try:
                self._charge.pay()
            except BudgetExceeded:
                self.refused = True
                return False
            self.forfeit(self._charge.claim_next(self._max_rounds, at_least=self.joined))
        return self.has_budget


class Silos(Clients):
    """The silos whose `populations` are given, by their numbers.

    Args:
        ledgers: the silos' own, for those that keep one.
        noise_share: under distributed trust, what noises a silo's one clipped sum of each round. Without it, a silo
            takes steps of DP-SGD with noise of its own, and sends where they led.
    """

    def __init__(
        self,
        terms: Terms,
        setup: Setup,
        populations: ClientData,
        ledgers: Mapping[int, Ledger],
        *,
        quantizer: Quantizer | None = None,
        noise_share: NoiseShare | None = None,
    ) -> None:
        super().__init__(terms, setup, populations, quantizer)
        self._noise_share = noise_share
        self._engine = ClippedGradient(setup.model, setup.loss, clip=terms.policy)
        self._silos = {
            number: Silo(number, terms, setup, populations[number], ledgers.get(number))
            for number in populations
            if terms.silo_sizes[number]
        }

    def dry_run(self, client: int) -> None:
        silo = next(iter(self._silos.values()))
        self._engine_for(silo).clipped_sum(torch.tensor([0]), silo.mechanism.clip)
        self._engine.check_loss(silo.population, lambda _: self.parameters)

    @property
    def exhausted(self) -> bool:
        return not any(silo.has_budget for silo in self._silos.values())

    def enrol(self, guarantee: Guarantee, *, tentatively: bool = False) -> None:
        answers = {silo.name: silo.enrol(guarantee, tentatively) for silo in self._silos.values()}
        refusals = {name: refusal for name, refusal in answers.items() if refusal is not None}
        if len(refusals) == len(self._silos):
            raise BudgetExceeded(f"No silo has the budget for this run. {next(iter(refusals.values()))}")
        self._check_enough_remain(list(refusals))
        if not tentatively:
            for name, refusal in refusals.items():
                warnings.warn(f"{name.capitalize()} sits this run out. {refusal}", UtilityWarning, stacklevel=2)

    def forfeit(self, clients: np.ndarray) -> None:
        for number in self._silos.keys() & set(clients.tolist()):
            silo = self._silos[number]
            silo.forfeit(silo.joined + 1)

    def state_dict(self) -> StateDict:
        return {
            silo.name: {"joined": silo.joined, "mechanism": silo.mechanism.state_dict()}
            for silo in self._silos.values()
        }

    def load_state_dict(self, state: StateDict) -> None:
        for silo in self._silos.values():
            silo.forfeit(state[silo.name]["joined"])
            silo.mechanism.load_state_dict(state[silo.name]["mechanism"])

    def _check_enough_remain(self, refused: list[str]) -> None:
        if self._terms.sums != 1:
            return
        _, dropouts = self._terms.tolerated(self._terms.cohort_size)
        if len(refused) > dropouts:
            raise BudgetExceeded(
                f"There is no room for this run in the ledger of {', '.join(refused):.200}, and only {dropouts} may "
                "drop out, so no round would release anything. Lower epsilon, raise the tolerance's dropout, or leave "
                "those silos out."
            )

    def _has_budget(self, client: int) -> bool:
        """A silo without records still joins a secure sum, or it would count as a dropout."""
        return self._silos[client].has_budget if client in self._silos else self._quantizer is not None

    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        for number in cohort:
            silo = self._silos.get(number)
            if silo is not None and not silo.pay():
                continue
            if self._noise_share is not None:
                contribution = self._sum_with_noise_share(silo, self._noise_share, request.round)
            elif silo is not None:
                contribution = self._local_update(silo, request)
            else:
                contribution = torch.zeros_like(self._flat_weights())
            yield Reply(torch.tensor([number]), contribution[None])

    def _sum_with_noise_share(self, silo: Silo | None, share: NoiseShare, round_index: int) -> Tensor:
        """The clipped sum of one secret Poisson batch. A silo without records still owes its share of the noise."""
        if silo is None:
            return torch.from_numpy(share.encode(None, share.rotation(round_index)))
        return torch.from_numpy(silo.mechanism.step_with_noise_share(self._engine_for(silo), share, round_index))

    def _local_update(self, silo: Silo, request: Request) -> Tensor:
        """The global weights less those after the silo's steps of DP-SGD. The model is put back."""
        start = self._flat_weights()
        try:
            optimizing = OptimizerStep(self._setup.optimizer(list(self.parameters.values())), None)
            engine = self._engine_for(silo)
            for _ in range(silo.steps_per_round):
                noised, _observations = silo.mechanism.step(engine)
                optimizing.step(noised.parameters, noised.gradients)
            optimizing.clear()
            return start - self._flat_weights()
        finally:
            self._load_weights(request)

    def _engine_for(self, silo: Silo) -> GuardedEngine:
        device = next(iter(self.parameters.values())).device
        return GuardedEngine(self._engine, silo.population, self._stream, lambda _: self.parameters, lambda: device)

    def _flat_weights(self) -> Tensor:
        flat = torch.cat([parameter.detach().reshape(-1) for parameter in self.parameters.values()])
        return flat.to(torch.promote_types(flat.dtype, torch.float32))
