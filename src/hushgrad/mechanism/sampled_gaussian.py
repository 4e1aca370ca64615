"""The sampled Gaussian mechanism."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hushgrad.accounting import ClippedSum, Event, FixedSize, Gaussian, Poisson
from hushgrad.errors import BudgetExceeded
from hushgrad.mechanism.noise import GaussianNoise
from hushgrad.randomness import Keystream, bernoulli_indices, subset_indices


class Rider(NamedTuple):
    """Another sum over a step's batch, which one unit moves by at most `bound`. It takes `share` of the step's cost."""

    values: Tensor
    bound: float
    share: float


class SampledGaussian:
    """Draws batches and noises their sums, both from the one event that it reports to the accountant.

    Args:
        fixed_size: draw exactly this many units, each with a chance of `rate` at most, in place of Poisson sampling.
    """

    def __init__(
        self,
        *,
        purpose: str,
        query: ClippedSum,
        population: int,
        rate: float,
        noise_multiplier: float,
        steps: int,
        fixed_size: int | None = None,
        insecure_seed: int | None = None,
    ) -> None:
        noise = Gaussian(noise_multiplier=noise_multiplier)
        sampling = Poisson(rate=rate) if fixed_size is None else FixedSize(rate=rate)
        self._event = Event(purpose=purpose, query=query, sampling=sampling, noise=noise, steps=steps)
        self._population, self._fixed_size = population, fixed_size
        self._sampling = Keystream(insecure_seed, "sampling")
        self._noise = GaussianNoise(
            Keystream(insecure_seed, "noise"), sensitivity=query.bound, noise_multiplier=noise.noise_multiplier
        )
        self._released = 0

    @property
    def event(self) -> Event:
        return self._event

    @property
    def released(self) -> int:
        """The steps that are spent."""
        return self._released

    def forfeit(self, released: int) -> None:
        """Count as spent the steps up to `released`, which were or may have been taken elsewhere."""
        self._released = max(self._released, released)

    def draw_alike(self, key: int) -> None:
        """Draw from now on as every process does that is given the same secret `key`."""
        self._sampling = Keystream(key, "sampling")

    def draw(self) -> Tensor:
        """The indices of a fresh batch, which may be empty. A batch serves one release at most."""
        rate = self._event.sampling.rate
        if self._fixed_size is None:
            return torch.from_numpy(bernoulli_indices(self._sampling, self._population, rate))
        # Empty places make up for a population smaller than declared, whose units would be drawn too often.
        places = max(self._population, round(self._fixed_size / rate))
        drawn = subset_indices(self._sampling, places, self._fixed_size)
        return torch.from_numpy(drawn[drawn < self._population])

    def charge(self) -> None:
        """Spend one step. A release does this itself, unless its noise is added in shares."""
        if self._released >= self._event.steps:
            raise BudgetExceeded(f"All {self._event.steps} steps that were accounted for have been taken.")
        self._released += 1

    def release(self, total: Tensor, *, divisor: float) -> None:
        """Charge one step, then turn a batch's clipped sum into its noised mean, in place."""
        self.release_jointly([(total, self._event.query.bound)], divisor=divisor)

    def release_jointly(
        self, parts: Sequence[tuple[Tensor, float]], *, divisor: float, riders: Sequence[Rider] = ()
    ) -> None:
        """The same for several sums over one batch. Riders are noised in place, and not divided.

        Each part comes with a sensitivity: with every part divided by its own, one unit's contributions to them
        all must have norm 1 at most. Then all that is released, over its noise's deviation, is moved by one unit
        no further than 1 / noise_multiplier, as the event says.
        """
        self.charge()
        left = math.sqrt(1 - sum(rider.share for rider in riders))
        for part, sensitivity in parts:
            self._noise.add_to(part, divisor=divisor, sensitivity=sensitivity / left)
        for rider in riders:
            self._noise.add_to(rider.values, sensitivity=rider.bound / math.sqrt(rider.share))
