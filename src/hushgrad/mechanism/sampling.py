"""The samplers that draw secret batches. Amplification by subsampling holds only if they draw as the event says.

Each is chosen by the description in its mechanism's event, such as `accounting.Poisson`. The descriptions live in
`accounting.events`, since a guarantee is checked without torch. To add a sampler, describe it there, and add its
class here and to `SAMPLERS`.

Correlated noise needs each unit to keep one place in a cycle for the whole run, which `Places` gives it.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import FixedSize, Plan, Poisson
from hushgrad.accounting.correlation import CyclicPoisson, FixedTurns, Pattern
from hushgrad.accounting.events import Sampler
from hushgrad.randomness import Keystream, bernoulli_indices, subset_indices


class BatchSampler(ABC):
    """Draws one batch after another.

    Args:
        plan: Has the public sizes, and the sampling that is accounted for. No unit may be drawn more often.
        population: The true number of units, which may differ from the declared one.
        stream: The secret source of the draws.
        places_key: For a participation pattern, the secret that places the units. It is the same for a whole run.
    """

    divisor_name: ClassVar[str]
    """What a guarantee calls the public batch size. Ledgers store these words."""

    def __init__(self, plan: Plan, population: int, stream: Keystream, places_key: int | None = None) -> None:
        self._rate = plan.sampler.rate
        self._population = population
        self._batch_size = plan.batch_size
        self._stream = stream

    @abstractmethod
    def draw(self, step: int) -> Tensor:
        """Return the sorted indices of a fresh batch of units for step `step`, which may be empty."""


class PoissonSampler(BatchSampler):
    """Takes each unit independently, with the same probability."""

    divisor_name = "expected batch size"

    def draw(self, step: int) -> Tensor:
        return torch.from_numpy(bernoulli_indices(self._stream, self._population, self._rate))


class FixedSizeSampler(BatchSampler):
    """Takes a uniform subset of exactly the batch size."""

    divisor_name = "batch size"

    def draw(self, step: int) -> Tensor:
        # Empty slots make up for a population smaller than declared, whose units would be drawn too often.
        slots = max(self._population, round(self._batch_size / self._rate))
        drawn = subset_indices(self._stream, slots, self._batch_size)
        return torch.from_numpy(drawn[drawn < self._population])


class Places:
    """Each unit's place on a circle of `length` places.

    The places are secret and independent, so one unit's presence changes nothing about the others' batches, and
    adjacency "add-remove" holds although units are known by their index.
    """

    def __init__(self, key: int | None, population: int, length: int) -> None:
        if key is None:
            raise RuntimeError("A participation pattern needs the key that places its units.")
        places = (Keystream(key, "places").read(population, np.uint64) % length).astype(np.int64)
        self._units = np.argsort(places, kind="stable")
        self._places = places[self._units]

    def units(self, start: int, stop: int) -> np.ndarray:
        """Return the units whose place is from `start` and below `stop`. Those of one place are sorted."""
        first, last = np.searchsorted(self._places, (start, stop))
        return self._units[first:last]


class FixedTurnsSampler(BatchSampler):
    """Goes round a circle with as many places as the public number of units, a batch size at a time."""

    divisor_name = "expected batch size"

    def __init__(self, plan: Plan, population: int, stream: Keystream, places_key: int | None = None) -> None:
        super().__init__(plan, population, stream)
        turns = plan.sampler
        if not isinstance(turns, FixedTurns) or turns.separation > plan.size // plan.batch_size:
            raise RuntimeError("The batches would come round sooner than is accounted.")
        self._places = Places(places_key, population, plan.size)
        self._length = plan.size
        self._end = turns.participations * plan.size

    def draw(self, step: int) -> Tensor:
        travelled = step * self._batch_size
        start = travelled % self._length
        stop = start + min(self._batch_size, max(0, self._end - travelled))
        units = np.concatenate([self._places.units(start, stop), self._places.units(0, stop - self._length)])
        return torch.from_numpy(np.sort(units))


class CyclicPoissonSampler(BatchSampler):
    """Takes each unit of the step's group independently, with the same probability."""

    divisor_name = "expected batch size"

    def __init__(self, plan: Plan, population: int, stream: Keystream, places_key: int | None = None) -> None:
        super().__init__(plan, population, stream)
        assert isinstance(plan.sampler, CyclicPoisson)
        self._groups = plan.sampler.groups
        self._places = Places(places_key, population, self._groups)

    def draw(self, step: int) -> Tensor:
        group = step % self._groups
        members = self._places.units(group, group + 1)
        return torch.from_numpy(members[bernoulli_indices(self._stream, len(members), self._rate)])


SAMPLERS: dict[type, type[BatchSampler]] = {
    Poisson: PoissonSampler,
    FixedSize: FixedSizeSampler,
    FixedTurns: FixedTurnsSampler,
    CyclicPoisson: CyclicPoissonSampler,
}


def sampler_for(description: Sampler | Pattern) -> type[BatchSampler]:
    """Return the class that draws batches as `description` says."""
    return SAMPLERS[type(description)]
