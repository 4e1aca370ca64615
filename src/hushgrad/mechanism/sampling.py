"""The samplers that draw secret batches. Amplification by subsampling holds only if they draw as the event says.

Each is chosen by the description in its mechanism's event, such as `accounting.Poisson`. The descriptions live in
`accounting.events`, since a guarantee is checked without torch. To add a sampler, describe it there, and add its
class here and to `SAMPLERS`.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from hushgrad.accounting import FixedSize, Poisson
from hushgrad.accounting.events import Sampler
from hushgrad.randomness import Keystream, bernoulli_indices, subset_indices


class BatchSampler(ABC):
    """Draws one batch after another.

    Args:
        description: The sampling that is accounted for. No unit may be drawn more often than at its rate.
        population: The true number of units, which may differ from the declared one.
        batch_size: The public batch size.
        stream: The secret source of the draws.
    """

    divisor_name: ClassVar[str]
    """What a guarantee calls the public batch size. Ledgers store these words."""

    def __init__(self, description: Sampler, population: int, batch_size: int, stream: Keystream) -> None:
        self._rate = description.rate
        self._population = population
        self._batch_size = batch_size
        self._stream = stream

    @abstractmethod
    def draw(self) -> Tensor:
        """Return the sorted indices of a fresh batch of units, which may be empty."""


class PoissonSampler(BatchSampler):
    """Takes each unit independently, with the same probability."""

    divisor_name = "expected batch size"

    def draw(self) -> Tensor:
        return torch.from_numpy(bernoulli_indices(self._stream, self._population, self._rate))


class FixedSizeSampler(BatchSampler):
    """Takes a uniform subset of exactly the batch size."""

    divisor_name = "batch size"

    def draw(self) -> Tensor:
        # Empty slots make up for a population smaller than declared, whose units would be drawn too often.
        slots = max(self._population, round(self._batch_size / self._rate))
        drawn = subset_indices(self._stream, slots, self._batch_size)
        return torch.from_numpy(drawn[drawn < self._population])


SAMPLERS: dict[type, type[BatchSampler]] = {Poisson: PoissonSampler, FixedSize: FixedSizeSampler}


def sampler_for(description: Sampler) -> type[BatchSampler]:
    """Return the class that draws batches as `description` says."""
    return SAMPLERS[type(description)]
