"""How far each unit would move the coming step of a run, whether or not it is drawn."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import Plan
from hushgrad.analysis.experiments.runs import Started
from hushgrad.analysis.instances.levels import to_levels
from hushgrad.gradients import ClippedGradient, GradientSum, Population
from hushgrad.gradients.bounds import Bound, as_policy
from hushgrad.gradients.clipping import Block
from hushgrad.gradients.engine import Parameters
from hushgrad.gradients.factors import Gradients, Measure
from hushgrad.gradients.units import Batch
from hushgrad.mechanism import AdaptiveClip
from hushgrad.mechanism.threshold import Threshold
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import PYTHON_GENERATORS, position, torch_generators
from hushgrad.tasks import Settings, Task
from hushgrad.training.optimizing import Optimizing


@dataclass(slots=True)
class _Unsummed:
    """Gradients that are measured as usual, but skip the product that would add them up."""

    gradients: Gradients

    def measure(self) -> Measure:
        return self.gradients.measure()

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        """The sum is not wanted."""

    def dot(self, direction: Tensor) -> Tensor:
        return self.gradients.dot(direction)

    def build(self) -> Tensor:
        return self.gradients.build()

    def select(self, examples: Tensor | slice) -> "_Unsummed":
        return _Unsummed(self.gradients.select(examples))


class _Norms(GradientSum):
    def _clip_and_add(self, blocks: dict[Block, Gradients], weights: Tensor | None, shares: Tensor | None) -> Tensor:
        return super()._clip_and_add({block: _Unsummed(each) for block, each in blocks.items()}, weights, shares)


class NormEngine(ClippedGradient):
    def norms(self, batch: Batch, parameters: Parameters) -> tuple[Tensor, Bound]:
        """Each unit's norms before clipping, (units, layers), and the bound that names the layers."""
        total = _Norms(parameters, as_policy(self.clip).bound(parameters))
        self._fill([total], batch, lambda _: None)
        return torch.stack(list(total.layer_norms.values()), 1), total.bound


class Meter:
    """Measures the units of `population` at the weights and threshold that `run` has now, and leaves it undisturbed.

    Everything that a step releases is divided by the sensitivity that its noise is scaled to. Whatever the policy, the
    noise is then the multiplier in every coordinate, and a unit's contribution has a size of at most 1.

    Attributes:
        drew: Whether any measurement so far rested on a random draw, as with dropout, augmentation or a cap.
    """

    def __init__(self, run: Started, task: Task, settings: Settings, population: Population, plan: Plan) -> None:
        policy = settings.policy(task.recipe)
        self._run, self._population = run, population
        self._engine = NormEngine(run.model, task.loss, clip=policy, microbatch_size=settings.microbatch_size)
        self._held = Optimizing(run.optimizer, None).held
        self._stream = Keystream(settings.insecure_seed, "instances")
        self.drew = population.units is not None and population.units.cap is not None
        # An adaptive threshold's count takes this share of each step, and even the smallest gradient votes in it.
        self._count_share = Threshold(policy, plan).share if isinstance(policy, AdaptiveClip) else 0.0

    def levels(self, units: Tensor) -> np.ndarray:
        return to_levels(self.sizes(units))

    def sizes(self, units: Tensor) -> np.ndarray:
        norms, bound = self._norms(units)
        clipped = norms * bound.scales(norms) / norms.new_tensor(self._sensitivities(bound))
        return (clipped.square().sum(1) * (1 - self._count_share) + self._count_share).sqrt().numpy()

    def varies(self, units: Tensor) -> bool:
        """Whether two measurements differ, which may show randomness from a generator that is out of sight."""
        return not torch.allclose(self._norms(units)[0], self._norms(units)[0], rtol=1e-3)

    def summed(self, units: Tensor) -> Tensor:
        """The sum of the units' contributions, as one vector."""
        with self._looking(units) as batch:
            total = self._engine.of_batch(batch, self._held)
        sensitivities = self._sensitivities(total.bound)
        for name, part in total.gradients.items():
            part.mul_(math.sqrt(1 - self._count_share) / sensitivities[total.bound.column(name)])
        votes = (self._engine.sensitivity - total.norms).sign().nansum(0, keepdim=True)
        return torch.cat([total.flat, votes * math.sqrt(self._count_share)]).cpu()

    def _norms(self, units: Tensor) -> tuple[Tensor, Bound]:
        with self._looking(units) as batch:
            parameters = self._engine.trained(self._held)
            # A rare augmentation seldom changes a gradient, but always moves its generator.
            generators = [
                *torch_generators(next(iter(parameters.values())).device),
                *PYTHON_GENERATORS,
                *self._engine._state.generators,
                *self._population.records.generators(),
            ]
            before = list(map(position, generators))
            norms, bound = self._engine.norms(batch, parameters)
            self.drew |= list(map(position, generators)) != before
        # As in training, a gradient that is not finite counts as zero.
        return norms.cpu().double().nan_to_num(nan=0.0, posinf=1e100), bound

    def _sensitivities(self, bound: Bound) -> list[float]:
        policy = self._run.clip()
        return policy.noise_sensitivities(bound) or [policy.sensitivity] * len(bound.limits)

    @contextmanager
    def _looking(self, units: Tensor) -> Iterator[Batch]:
        self._engine.clip = self._run.clip()
        # A pass advances spectral norm's vectors, which must move only with the run's own steps.
        kept = [(buffer, buffer.clone()) for buffer in self._run.model.buffers() if self._engine._spectral]
        yield self._population.batch(units, self._stream)
        for buffer, value in kept:
            buffer.copy_(value)
