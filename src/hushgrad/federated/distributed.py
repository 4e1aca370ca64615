"""Distributed trust: each client adds a share of the noise, and the server sees only a secure sum."""

import math
import secrets
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import Guarantee, Ledger, SharedNoise, limits
from hushgrad.accounting.shared_noise import LARGEST_THRESHOLD, LEAST_SCALE, SMOOTHING
from hushgrad.errors import BudgetExceeded, SettingError, UtilityWarning
from hushgrad.federated.clients import NoisingClients, Setup
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.round import Round
from hushgrad.federated.secure import Sum, SumTerms
from hushgrad.federated.secure.terms import LARGEST_SUM, MOST_VALUES
from hushgrad.federated.server import Server
from hushgrad.federated.silos import Silos
from hushgrad.federated.terms import Terms
from hushgrad.gradients import GradientSum, Population
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.mechanism.noise_share import NoiseShare, Rotation
from hushgrad.randomness import Keystream
from hushgrad.training.optimizing import Optimizing

# A rotated value, or a batch's size, seldom lies this many deviations out. One that does costs only accuracy.
_DEVIATIONS = 6
# The room that a secure sum leaves for noise is below this many scales and steps.
_ROOM_SCALES, _ROOM_STEPS = 16, 64
_MOST_ROUNDING = 1.1


@dataclass(frozen=True)
class Grid:
    """The integers that are summed. Every party works them out from the terms and the model's size."""

    noise: SharedNoise
    clip: float
    bound: int

    @classmethod
    def of(cls, terms: Terms, parameters: Mapping[str, Tensor]) -> Self:
        """The finest grid on which a cohort's sum fits 32 bits."""
        assert terms.tolerance is not None
        weights = sum(parameter.numel() for parameter in parameters.values())
        length = 1 << (limits.at_most("the number of weights in a secure sum", weights, MOST_VALUES) - 1).bit_length()
        clients, multiplier, root = terms.cohort_size, terms.noise_multiplier, math.sqrt(length)
        corrupt, dropouts = terms.tolerance.counts(clients)
        units = 1.0
        if terms.pooled:
            expected = terms.plans[0].sample_rate * max(terms.silo_sizes)
            units += expected + _DEVIATIONS * math.sqrt(expected)
        peak, spread = units * min(1, _DEVIATIONS / root), multiplier / math.sqrt(clients - corrupt - dropouts)
        room = LARGEST_SUM // clients - _ROOM_STEPS - _ROOM_SCALES * (spread * root + SMOOTHING + LEAST_SCALE)
        threshold = max(1, min(LARGEST_THRESHOLD, int(room / (peak + _ROOM_SCALES * spread))))
        noise = SharedNoise(
            clients=clients,
            corrupt=corrupt,
            dropouts=dropouts,
            length=length,
            threshold=threshold,
            rounding="unconditional" if terms.pooled else "conditional",
            scale=LEAST_SCALE,
        )
        if noise.sensitivity > _MOST_ROUNDING * threshold:
            raise SettingError(
                f"{clients:,} clients' sums of {weights:,} weights at a noise multiplier of {multiplier:.4g} fit 32 "
                "bits only on a grid so coarse that rounding would add over a tenth to the noise. Use fewer clients "
                "in a round, smaller batches, fewer trained weights or a larger epsilon."
            )
        noise = replace(noise, scale=noise.scale_for(multiplier))
        return cls(noise, terms.policy.sensitivity, math.ceil(peak * threshold) + 1)

    def sum_terms(self) -> SumTerms:
        """For one sum. No two have the same name, even where a round is resumed."""
        noise = self.noise
        return SumTerms(
            round_id=secrets.token_hex(16),
            clients=noise.clients,
            length=noise.length,
            bound=self.bound,
            noise=noise.scale,
            corrupt=noise.corrupt / noise.clients,
            dropout=noise.dropouts / noise.clients,
            privacy_failure=noise.privacy_failure,
        )

    def share(self, insecure_seed: int | None) -> NoiseShare:
        stream = Keystream(insecure_seed, "noise shares")
        return NoiseShare(self.noise, stream, clip=self.clip, bound=self.bound, limit=self.sum_terms().limit)


class SharingClients(NoisingClients):
    """Each clips its whole update. Its reply holds integers for its own `SumClient`, and is not for the server."""

    def __init__(self, terms: Terms, setup: Setup, data: Sequence[Any] | Mapping[int, Any]) -> None:
        super().__init__(terms, setup, data)
        self.grid = Grid.of(terms, self.parameters)
        self._share = self.grid.share(setup.insecure_seed)

    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        self._rotation = Rotation(self.grid.noise.length, request.round)
        return super()._replies(request, cohort)

    def _release(self, client: int, total: GradientSum, share: float) -> Reply:
        self._mechanism.charge(client, total)
        total.flat.mul_(share)
        return _reply(client, self._share.encode(total, self._rotation))


class SharingSilos(Silos):
    """Each contributes the clipped sum of one secret Poisson batch. Replies are as those of `SharingClients`."""

    def __init__(
        self, terms: Terms, setup: Setup, populations: Mapping[int, Population], ledgers: Mapping[int, Ledger]
    ) -> None:
        super().__init__(terms, setup, {n: own for n, own in populations.items() if terms.silo_sizes[n]}, ledgers)
        self.grid = Grid.of(terms, self.parameters)
        self._share = self.grid.share(setup.insecure_seed)

    def enrol(self, guarantee: Guarantee, *, tentatively: bool = False) -> None:
        super().enrol(guarantee, tentatively=tentatively)
        refused = [silo.name for silo in self._silos.values() if silo.refused]
        if len(refused) > self.grid.noise.dropouts:
            raise BudgetExceeded(
                f"There is no room for this run in the ledger of {', '.join(refused):.200}, and only "
                f"{self.grid.noise.dropouts} may drop out, so no round would release anything. Lower epsilon, raise "
                "the tolerance's dropout, or leave those silos out."
            )

    def _has_budget(self, client: int) -> bool:
        # A silo without records still owes its share of the noise.
        return client not in self._silos or super()._has_budget(client)

    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        rotation = Rotation(self.grid.noise.length, request.round)
        for number in cohort:
            if (silo := self._silos.get(number)) is None:
                yield _reply(number, self._share.encode(None, rotation))
            elif silo.pay():
                silo.mechanism.charge()
                yield _reply(number, self._share.encode(self._clipped_sum(silo, silo.mechanism.draw()), rotation))


def _reply(client: int, values: np.ndarray) -> Reply:
    return Reply(torch.tensor([client]), torch.from_numpy(values)[None])


class SummingServer(Server[Sum | None]):
    """A server that is given only the secure sum of a cohort, or None if the round was lost."""

    def __init__(self, terms: Terms, parameters: dict[str, Tensor], optimizing: Optimizing) -> None:
        super().__init__(terms, parameters, optimizing)
        self._grid, self._warned = Grid.of(terms, parameters), False

    @property
    def clip(self) -> ClipPolicy:
        return self._terms.policy

    def shared_noise(self) -> SharedNoise:
        return self._grid.noise

    def conclude(self, replies: Sum | None) -> Round:
        index, noise, rate = self.rounds, self._grid.noise, None
        seen = {"invited": len(self._awaited), "answered": 0 if replies is None else len(replies.survivors)}
        self.forfeit(index + 1)
        if replies is not None:
            total = Rotation(noise.length, index).undo(replies.total)[: sum(self._sizes)]
            step = total * (self._grid.clip / noise.threshold / self._terms.divisor)
            device = next(iter(self._parameters.values())).device
            wide = any(parameter.dtype == torch.float64 for parameter in self._parameters.values())
            step = step.to(device, torch.float64 if wide else torch.float32)
            rate = self._optimizing.step(self._parameters, self._by_name(step))
        else:
            self._optimizing.skip(1)
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"Round {index + 1} released nothing, as more than {noise.dropouts} of its {noise.clients} clients "
                    "were missing. Such rounds are charged. If they are common, raise the tolerance's dropout.",
                    UtilityWarning,
                    stacklevel=2,
                )
        return Round.of(index, self._terms, self.clip, rate, seen=seen)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def _cohort(self) -> np.ndarray:
        return self._terms.turn(self.rounds)
