"""The Poisson-sampled Gaussian mechanism."""

import torch
from torch import Tensor

from hushgrad.accounting import ClippedSum, Event, Gaussian, Poisson
from hushgrad.errors import BudgetExceeded
from hushgrad.mechanism.noise import GaussianNoise
from hushgrad.randomness import Keystream, bernoulli_indices


class SampledGaussian:
    """Draws batches and noises their sums, both from the one event that it reports to the accountant."""

    def __init__(
        self,
        *,
        purpose: str,
        query: ClippedSum,
        population: int,
        rate: float,
        noise_multiplier: float,
        steps: int,
        insecure_seed: int | None = None,
    ) -> None:
        noise = Gaussian(noise_multiplier=noise_multiplier)
        self._event = Event(purpose=purpose, query=query, sampling=Poisson(rate=rate), noise=noise, steps=steps)
        self._population = population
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
        return self._released

    def draw(self) -> Tensor:
        """The indices of a fresh batch, which may be empty. A batch serves one release at most."""
        return torch.from_numpy(bernoulli_indices(self._sampling, self._population, self._event.sampling.rate))

    def release(self, total: Tensor, *, divisor: float) -> None:
        """Charge one step, then turn a batch's clipped sum into its noised mean, in place."""
        if self._released >= self._event.steps:
            raise BudgetExceeded(f"All {self._event.steps} steps that were accounted for have been taken.")
        self._released += 1
        self._noise.add_to(total, divisor=divisor)
