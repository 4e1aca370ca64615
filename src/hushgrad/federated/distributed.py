"""Distributed trust: each client adds a share of the noise, and the server sees only a secure sum."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor

from hushgrad.accounting import Ledger, SharedNoise
from hushgrad.accounting.shared_noise import LARGEST_THRESHOLD, LEAST_SCALE, SMOOTHING
from hushgrad.errors import SettingError
from hushgrad.federated.clients import NoisingClients, Setup
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.secure import SumTerms
from hushgrad.federated.secure.terms import LARGEST_SUM
from hushgrad.federated.summed import SummedSilos
from hushgrad.federated.summing import Summing, count_weights
from hushgrad.federated.terms import Terms
from hushgrad.gradients import GradientSum, Population
from hushgrad.mechanism.noise_share import NoiseShare, Rotation
from hushgrad.randomness import Keystream

# A rotated value, or a batch's size, seldom lies this many deviations out. One that does costs only accuracy.
_DEVIATIONS = 6
# The room that a secure sum leaves for noise is below this many scales and steps.
_ROOM_SCALES, _ROOM_STEPS = 16, 64
_MOST_ROUNDING = 1.1


@dataclass(frozen=True, kw_only=True)
class Grid(Summing):
    """Rotated integers with shares of the noise. Each group's sum gets all of `noise` from its own members.

    That describes the smallest group. One with a further member tolerates no more of them, so it only has more noise.
    """

    noise: SharedNoise

    @classmethod
    def of(cls, terms: Terms, parameters: Mapping[str, Tensor]) -> Self:
        """The finest grid on which a cohort's sum fits 32 bits."""
        weights, (clients, most) = count_weights(parameters), terms.group_sizes
        length = 1 << (weights - 1).bit_length()
        multiplier, root, (corrupt, dropouts) = terms.noise_multiplier, math.sqrt(length), terms.tolerated(clients)
        units = 1.0
        if terms.pooled:
            expected = terms.plans[0].sample_rate * max(terms.silo_sizes)
            units += expected + _DEVIATIONS * math.sqrt(expected)
        peak, spread = units * min(1, _DEVIATIONS / root), multiplier / math.sqrt(clients - corrupt - dropouts)
        room = LARGEST_SUM // most - _ROOM_STEPS - _ROOM_SCALES * (spread * root + SMOOTHING + LEAST_SCALE)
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
        step, bound = terms.policy.sensitivity / threshold, math.ceil(peak * threshold) + 1
        return cls(terms=terms, size=weights, step=step, bound=bound, spreads=(noise.scale * step,), noise=noise)

    @property
    def length(self) -> int:
        return self.noise.length

    @cached_property
    def limit(self) -> int:
        return self.sum_terms(self.noise.clients, "any").limit

    @property
    def shared_noise(self) -> SharedNoise:
        return self.noise

    def sum_terms(self, clients: int, name: str, **noise: Any) -> SumTerms:
        # The tails are cut where they are for the smallest group, so a larger one would lose more of their mass.
        failure = self.noise.privacy_failure / (1 if self.terms.sums == 1 else 2)
        return super().sum_terms(clients, name, noise=self.noise.scale, privacy_failure=failure)

    def in_steps(self, update: Tensor, index: int) -> np.ndarray:
        return Rotation(self.length, index).apply(update) / self.step

    def restored(self, values: np.ndarray, index: int) -> Tensor:
        return Rotation(self.length, index).undo(values)[: self.size] * self.step

    def share(self, insecure_seed: int | None) -> NoiseShare:
        stream = Keystream(insecure_seed, "noise shares")
        return NoiseShare(self.noise, stream, clip=self.terms.policy.sensitivity, bound=self.bound, limit=self.limit)


class SharingClients(NoisingClients):
    """Each clips its whole update, and adds its share of the noise."""

    def __init__(self, terms: Terms, setup: Setup, data: Sequence[Any] | Mapping[int, Any], summing: Grid) -> None:
        super().__init__(terms, setup, data, summing)
        self.grid, self._share = summing, summing.share(setup.insecure_seed)

    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        self._rotation = Rotation(self.grid.length, request.round)
        return super()._replies(request, cohort)

    def _release(self, client: int, total: GradientSum, share: float) -> Reply:
        self._mechanism.charge(client, total)
        total.flat.mul_(share)
        return self.grid.reply(client, self._share.encode(total, self._rotation))


class SharingSilos(SummedSilos):
    """Each contributes the clipped sum of one secret Poisson batch. One without records still owes its share."""

    def __init__(
        self,
        terms: Terms,
        setup: Setup,
        populations: Mapping[int, Population],
        ledgers: Mapping[int, Ledger],
        summing: Grid,
    ) -> None:
        super().__init__(terms, setup, populations, ledgers, summing)
        self.grid, self._share = summing, summing.share(setup.insecure_seed)

    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        rotation = Rotation(self.grid.length, request.round)
        for number in cohort:
            if (silo := self._silos.get(number)) is None:
                yield self.grid.reply(number, self._share.encode(None, rotation))
            elif silo.pay():
                silo.mechanism.charge()
                total = self._clipped_sum(silo, silo.mechanism.draw())
                yield self.grid.reply(number, self._share.encode(total, rotation))
