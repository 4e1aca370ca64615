"""The private step of DP-SGD (Abadi et al., 2016): draw a batch, clip each unit's gradient, and noise the sum."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import ClippedSum, Event, Plan
from hushgrad.accounting.correlation import CorrelatedGaussian
from hushgrad.aliases import StateDict
from hushgrad.data import Population
from hushgrad.data.units import UnitBatch
from hushgrad.devices import widest_float
from hushgrad.gradients import ClippedGradient, GradientSum
from hushgrad.gradients.accumulator import MAX_FLOAT32_SUM
from hushgrad.gradients.bounds import Bound, ClipPolicy, FlatClip
from hushgrad.gradients.clipping import Observations
from hushgrad.gradients.engine import Parameters
from hushgrad.mechanism.budget import StepCounter
from hushgrad.mechanism.clipping import AdaptiveClip, QuantileEstimator, check_clipped, noised_parts
from hushgrad.mechanism.correlated_noise import CorrelatedNoise
from hushgrad.mechanism.diagnostics import Diagnostics, DiagnosticsQuery
from hushgrad.mechanism.events import training_event
from hushgrad.mechanism.loss import LossQuery, NoisedLoss
from hushgrad.mechanism.noise import AdditiveNoise, AuxiliaryQuery, add_jointly, noise_of
from hushgrad.mechanism.noise_share import NoiseShare
from hushgrad.mechanism.process_group import SINGLE_PROCESS, ProcessGroup
from hushgrad.mechanism.sampling import BatchSampler, sampler_for
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import RandomGenerator, seed_secretly, torch_generators

Reseed = Callable[[list[RandomGenerator]], None]
"""Seeds generators of any library from a keystream, until the enclosing `keyed_randomness` block ends."""


@contextmanager
def keyed_randomness(stream: Keystream, device: torch.device) -> Iterator[Reseed]:
    """Seed torch's generators for `device` from `stream`, and restore them afterwards.

    Yields:
        A function that does the same for further generators.
    """
    with ExitStack() as undo:
        reseed = partial(seed_secretly, stream, undo=undo)
        reseed(torch_generators(device))
        yield reseed


@dataclass(frozen=True)
class GuardedEngine:
    """The gradient engine on one population, with every generator that the user's code may draw from seeded in secret.

    One more example shifts the dropout and augmentation of all that follow it. That is harmless only while the draws
    are unknown, so every clipped sum that is to be released is taken here.

    Attributes:
        stream: The source of the seeds, and of the draws among a unit's examples.
        choose: Picks from the model's parameters those to take gradients of.
        device: Returns the device that the model is on now.
        summing: Returns the context that the engine runs in, where the ranks of a sharded model serve each other.
    """

    engine: ClippedGradient
    population: Population
    stream: Keystream
    choose: Callable[[Parameters], Parameters]
    device: Callable[[], torch.device]
    summing: Callable[[], AbstractContextManager[None]] = nullcontext

    def clipped_sum(self, batch: Tensor | UnitBatch, clip: ClipPolicy, direction: Tensor | None = None) -> GradientSum:
        """Return the sum of a batch's gradients, each clipped by `clip`. It has no noise, and is as secret as the data.

        Args:
            batch: The indices of the units, or their examples if a loader has read them already.
            clip: How to clip each unit's gradient.
            direction: A vector to project each unit's unclipped gradient on.
        """
        self.engine.clip = clip
        with self.summing(), keyed_randomness(self.stream, self.device()) as reseed:
            reseed(self.population.records.generators())
            if isinstance(batch, Tensor):
                batch = self.population.batch(batch, self.stream)
            return self.engine.of_batch(batch, self.choose, reseed, direction)


class NoisedGradient(NamedTuple):
    """A step's noised mean gradient. Unlike the `GradientSum` whose buffer it takes over, the guarantee covers it all.

    Attributes:
        parameters: The trained parameters, by name.
        gradients: The gradient of each.
        clipping_norm: The sensitivity of the sum.
        bound: How that was divided among the layers.
    """

    parameters: Parameters
    gradients: dict[str, Tensor]
    clipping_norm: float
    bound: Bound


class GradientMechanism:
    """The subsampled Gaussian mechanism on gradients. Its sampler, noise and cap on steps all come from its event.

    Args:
        policy: How to clip each unit's gradient.
        plan: The public constants of the run.
        query: The event's words for the sum.
        population: The true number of units.
        diagnostics: What else to learn from each batch.
        places_key: With correlated noise, the secret that gives each unit its place in the participation pattern. A
            run must keep it, and the order of its units, from its first step to its last.
        shard: Which shard of the trained weights this process holds, if they are sharded.
        insecure_seed: Makes the batches and the noise repeatable.

    Attributes:
        event: All that the mechanism will release.
        steps: The count of its steps that are spent.
    """

    def __init__(
        self,
        policy: ClipPolicy,
        plan: Plan,
        *,
        query: ClippedSum,
        population: int,
        diagnostics: Diagnostics | NoisedLoss | None = None,
        places_key: int | None = None,
        shard: int = 0,
        insecure_seed: int | None = None,
    ) -> None:
        self.event = training_event(policy, plan, query, diagnostics)
        self.steps = StepCounter(self.event.steps)
        self.diagnostics = None if diagnostics is None else diagnostics.query(plan)
        self._policy = policy
        self._batch_size = plan.batch_size
        self._estimator = QuantileEstimator(policy, plan) if isinstance(policy, AdaptiveClip) else None
        self._new_sampler = partial(sampler_for(plan.sampler), plan, population, places_key=places_key)
        self._insecure_seed = insecure_seed
        self._noise = _step_noise(self.event, Keystream(insecure_seed, "noise" + "+" * shard))

    @property
    def clip(self) -> ClipPolicy:
        """How the coming step is clipped."""
        return self._policy if self._estimator is None else FlatClip(self._estimator.value)

    def step(
        self, engine: GuardedEngine, *, loaded: UnitBatch | None = None, group: ProcessGroup = SINGLE_PROCESS
    ) -> tuple[NoisedGradient, Observations]:
        """Take one private step.

        Args:
            engine: Takes the clipped sum.
            loaded: This process's part of the coming step's batch, if a loader reads them. By default it is drawn now.
            group: The processes that hold the parts of the batch.

        Returns:
            The gradient for the optimizer, and the batch's exact norms and losses, which are internal.

        Raises:
            BudgetExceeded: All the event's steps are spent.
        """
        engine.engine.expect(math.ceil(self._batch_size / group.size), engine.population)
        batch = self.draw() if loaded is None else loaded
        direction = None if self.diagnostics is None else self.diagnostics.direction
        total = engine.clipped_sum(batch, self.clip, direction)
        return self.add_noise(total, group), total.observations

    def step_with_noise_share(self, engine: GuardedEngine, share: NoiseShare, round_index: int) -> np.ndarray:
        """Take one step that adds only a `share` of the noise. Returns integers, for secure aggregation only."""
        engine.engine.expect(self._batch_size, engine.population)
        self.steps.charge()
        total = engine.clipped_sum(self.draw(), self.clip)
        return share.encode(total, share.rotation(round_index))

    def draw(self, step: int | None = None) -> Tensor:
        """Return the indices of a fresh batch, which may be empty, for step `step`; by default the coming one.

        A batch serves one release at most, and only that step's.
        """
        return self._sampler.draw(self.steps.spent if step is None else step)

    def draw_alike(self, key: int) -> None:
        """Draw from now on as every process does that is given the same secret `key`."""
        self._sampler = self._new_sampler(Keystream(key, "sampling"))

    def add_noise(self, total: GradientSum, group: ProcessGroup = SINGLE_PROCESS) -> NoisedGradient:
        """Charge one step, and turn `total`, which was clipped by `clip`, into the noised mean. This is in place."""
        index = self.steps.spent
        policy = self.clip
        clipping_norm = policy.sensitivity
        check_clipped(total, clipping_norm)
        counts = [] if self._estimator is None else [self._estimator.query(total.unordered_norms())]
        probes = [] if self.diagnostics is None else self.diagnostics.queries(index, total, clipping_norm)
        auxiliary = [*counts, *probes]
        if group.size > 1 or total.is_sharded:
            self._add_noise_by_shard(total, policy, auxiliary, group)
        else:
            self.steps.charge()
            widened = total.flat.dtype != total.dtype
            divisor = 1 if widened else self._batch_size
            add_jointly(self._noise, noised_parts(total, policy), auxiliary, divisor=divisor, step=index)
            if widened:
                # Whether the sum needed float64 depends on the data, and would show in how the division rounds.
                total.assign(total.flat.to(total.dtype))
                total.flat.mul_(1 / self._batch_size)

        if self.diagnostics is not None:
            self.diagnostics.record(index, clipping_norm, probes, total.flat)
        if self._estimator is not None:
            total.flat.mul_(self._estimator.update(counts[0].values.item()))
        return NoisedGradient(total.parameters, total.gradients, clipping_norm, total.bound)

    def _add_noise_by_shard(
        self, total: GradientSum, policy: ClipPolicy, auxiliary: list[AuxiliaryQuery], group: ProcessGroup
    ) -> None:
        """Add up the processes' sums. Each process noises one shard of the total, and rank zero the queries too."""
        index = self.steps.spent
        shapes = [(name, *parameter.shape) for name, parameter in total.parameters.items()]
        layout = zlib.crc32(repr([shapes, [len(query.values) for query in auxiliary]]).encode())
        group.agree_on_step(f"step {index + 1}, clipped at {policy.sensitivity!r}, with the trained layers {layout:x}")
        answers = [query.values for query in auxiliary]
        group.reduce(answers)
        if total.is_sharded:
            parts = noised_parts(total, policy)
        else:
            # The processes must agree on a type, so it follows from the plan and not from their sums.
            total.assign(
                total.flat.to(total.dtype if self._batch_size <= MAX_FLOAT32_SUM else widest_float(total.device))
            )
            own = group.reduce_scatter(total.flat)
            # With a seed the processes share one stream. Each then noises every shard, as a single process would, and
            # all but its own are overwritten.
            parts = _within(noised_parts(total, policy), own if self._insecure_seed is None else range(len(total.flat)))
        self.steps.charge()
        add_jointly(self._noise, parts, auxiliary, divisor=self._batch_size, step=index)
        if not total.is_sharded:
            group.all_gather(total.flat)
        group.broadcast(answers)

    def state_dict(self) -> StateDict:
        """Return what was learned from noised values. It holds no key and no exact figure."""
        return {name: part.state_dict() for name, part in self._learners().items()}

    def load_state_dict(self, state: StateDict) -> None:
        """Go on from a `state_dict`."""
        for name, part in self._learners().items():
            part.load_state_dict(state[name])

    def _learners(self) -> dict[str, QuantileEstimator | DiagnosticsQuery | LossQuery]:
        """Return the parts that have state, under their keys in a checkpoint."""
        learners: dict[str, QuantileEstimator | DiagnosticsQuery | LossQuery] = {}
        if self._estimator is not None:
            learners["threshold"] = self._estimator
        if self.diagnostics is not None:
            learners["prober"] = self.diagnostics
        return learners

    @cached_property
    def _sampler(self) -> BatchSampler:
        """It is made at the first draw, since a server whose clients take public turns draws nothing."""
        return self._new_sampler(Keystream(self._insecure_seed, "sampling"))


def _within(parts: list[tuple[Tensor, float]], shard: range) -> list[tuple[Tensor, float]]:
    """Return what lies in `shard` of each of `parts`, which cover a vector from end to end."""
    cut = []
    start = 0
    for part, sensitivity in parts:
        cut.append((part[max(0, shard.start - start) : max(0, shard.stop - start)], sensitivity))
        start += len(part)
    return cut


def _step_noise(event: Event, stream: Keystream) -> AdditiveNoise:
    if isinstance(event.noise, CorrelatedGaussian):
        return CorrelatedNoise(stream, event.noise, sensitivity=event.query.bound)
    return noise_of(event, stream)
