"""Measurements of the per-sample gradients before a few of a run's steps. They change nothing in the run."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.accounting import Plan
from hushgrad.analysis.error_split import SamplingScheme
from hushgrad.analysis.experiments.estimates import product_of_means
from hushgrad.data import Population
from hushgrad.gradients import ClippedGradient, GradientSum
from hushgrad.gradients.bounds import MAX_CLIPPING_NORM, MIN_CLIPPING_NORM, ClipPolicy
from hushgrad.gradients.engine import Parameters
from hushgrad.gradients.passes import Loss
from hushgrad.mechanism import PerLayerClip
from hushgrad.mechanism.dpsgd import Reseed, keyed_randomness
from hushgrad.randomness import Keystream

FOLDS = 4
"""A probe's sample is summed in this many parts, whose disagreement shows the sampling error."""
QUANTILES = (0.1, 0.5, 0.9, 0.99)
UNCLIPPED = PerLayerClip(MAX_CLIPPING_NORM)
"""A policy that clips nothing. It is per layer, so that a sum under it has the layers' norms as well."""

# A probed unit costs two to three times a trained one, and a pass of any size as much as a small step.
_WORK_FRACTION = 0.05
_STEPS_PER_PROBE = 64
_MAX_PROBES = 8
_MAX_GRID_SIZE = 8


class ProbeEstimate(NamedTuple):
    """An unbiased estimate, with its variance from the spread of the folds."""

    value: float
    variance: float


_UNKNOWN = ProbeEstimate(math.nan, math.nan)


@dataclass(kw_only=True, eq=False)
class GradientProbe:
    """What one sample of units showed before one step.

    "Clipped" and "true" are the whole population's mean gradients, with clipping and without.

    Attributes:
        units: The sampled units.
        norms: Their gradient norms before clipping.
        clipped: Whether each of them is above the clipping norm.
        layer_quantiles: The `QUANTILES` of their norms in each layer.
        product: The inner product of the clipped and the true mean.
        split: A row for each clipping norm of the grid: squared bias, sampling variance, noise and clip rate.
        descent: The true mean along the direction that the optimizer then moved against.
    """

    step: int
    clip_norm: float
    units: np.ndarray
    norms: np.ndarray
    clipped: np.ndarray
    layer_quantiles: dict[str, np.ndarray]
    clipped_squared: ProbeEstimate
    true_squared: ProbeEstimate
    product: ProbeEstimate
    split: np.ndarray
    descent: ProbeEstimate = _UNKNOWN


@dataclass(frozen=True, kw_only=True)
class ProbeSchedule:
    """The steps before which to probe, the number of units in each fold, and the clipping norms to try."""

    steps: tuple[int, ...]
    fold: int
    grid: tuple[float, ...]

    @classmethod
    def of(
        cls, plan: Plan, units: int, grid: Sequence[float], count: int | None = None, size: int | None = None
    ) -> "ProbeSchedule":
        """Return a schedule of `count` probes of `size` units. By default they read 5% of what training does."""
        count = count or min(max(plan.steps // _STEPS_PER_PROBE, 3), _MAX_PROBES)
        # Closer together at the start, where gradients change fastest. The last step may swap in averaged weights.
        steps = sorted({round((index / (count - 1)) ** 2 * max(plan.steps - 2, 0)) for index in range(count)})
        size = size or round(_WORK_FRACTION * plan.steps * plan.batch_size / count)
        return cls(steps=tuple(steps), fold=max(min(size, units) // FOLDS, 2), grid=tuple(grid))


def clip_grid(clip: float, norms: np.ndarray) -> list[float]:
    """Return clipping norms to try: powers of two times `clip`, from well below it and `norms` to well above them."""
    low, high = np.quantile(norms[norms > 0], (0.5, 0.99)) if (norms > 0).any() else (clip, clip)
    below = math.log2(4 * clip / min(low, clip))
    above = math.log2(2 * max(high, 2 * clip) / clip)
    stride = math.ceil((below + above) / (_MAX_GRID_SIZE - 1))
    powers = range(-round(below / stride), round(above / stride) + 1)
    grid = [clip * 2.0 ** (stride * power) for power in powers]
    return [value for value in grid if MIN_CLIPPING_NORM <= value <= MAX_CLIPPING_NORM]


class ProbeTarget(Protocol):
    """The units of a run, and what each would contribute at the model's present weights."""

    def __len__(self) -> int: ...

    def parameters(self) -> Parameters:
        """Return the trained parameters, by name."""

    def sums(
        self, units: Tensor, clips: list[float | ClipPolicy], stream: Keystream, reseed: Reseed
    ) -> list[GradientSum]:
        """Return the sum of the units' contributions under each of `clips`.

        Any generator other than torch's global one must be passed to `reseed` before it is drawn from.
        """


class UnitGradients:
    """The `ProbeTarget` in which a unit contributes its gradient. `choose` selects the trained parameters."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        population: Population,
        microbatch_size: int | None,
        choose: Callable[[Parameters], Parameters] = dict,
    ) -> None:
        self._engine = ClippedGradient(model, loss, clip=MAX_CLIPPING_NORM, microbatch_size=microbatch_size)
        self._population = population
        self._choose = choose

    def __len__(self) -> int:
        return len(self._population)

    def parameters(self) -> Parameters:
        """Return the trained parameters, by name."""
        return self._engine.trained(self._choose)

    def sums(
        self, units: Tensor, clips: list[float | ClipPolicy], stream: Keystream, reseed: Reseed
    ) -> list[GradientSum]:
        """Return the sum of the units' gradients under each of `clips`."""
        reseed(self._population.records.generators())
        return self._engine.compare(self._population.batch(units, stream), clips, self._choose, reseed)


class ProbeRecorder:
    """Takes the probes of one run, and keeps them in `probes`.

    It holds a few sums of the model's size, and never a gradient for each unit.
    """

    def __init__(self, model: nn.Module, target: ProbeTarget, plan: Plan, schedule: ProbeSchedule, seed: int) -> None:
        self._model = model
        self._target = target
        self._plan = plan
        self._schedule = schedule
        self._sampling = np.random.default_rng(seed)
        self._stream = Keystream(seed, "probes")
        self._fraction = FOLDS * schedule.fold / len(target)
        self._pending: tuple[Tensor, Tensor] | None = None
        self.probes: list[GradientProbe] = []

    def before(self, step: int, clip: ClipPolicy) -> None:
        """Take a probe if the schedule has one before `step`, whose clipping policy is `clip`."""
        if step not in self._schedule.steps:
            return
        size = self._schedule.fold
        grid = self._schedule.grid
        units = self._sampling.choice(len(self._target), (FOLDS, size), replace=False)
        weights = self._weights()
        means = weights.new_empty(2, FOLDS, len(weights))
        # The grid costs a sum for each clipping norm, so it gets one fold, unless the probe is meant to be exact.
        gridded = FOLDS if len(self._target) < units.size + FOLDS else 1
        norms = []
        over = []
        layers = []
        grid_sums = weights.new_zeros(len(grid), len(weights))
        for fold, chosen in enumerate(units):
            clips: list[float | ClipPolicy] = [clip, UNCLIPPED, *grid] if fold < gridded else [clip, UNCLIPPED]
            clipped, true, *others = self._sums(chosen, clips)
            means[0, fold] = clipped.flat / size
            means[1, fold] = true.flat / size
            limits = clipped.bound.limits
            over.append(torch.stack([part > limits[name] for name, part in clipped.layer_norms.items()]).any(0))
            norms.append(true.norms)
            layers.append(torch.stack(list(true.layer_norms.values())))
            for into, other in zip(grid_sums, others, strict=False):
                into.add_(other.flat)
        gram = _to_numpy(means.flatten(0, 1) @ means.flatten(0, 1).T)
        # A gradient that is not finite counts as zero, here as in training.
        by_layer = np.quantile(np.nan_to_num(_to_numpy(torch.cat(layers, 1))), QUANTILES, axis=1).T
        lengths = np.nan_to_num(_to_numpy(torch.cat(norms)))
        split = self._error_split(grid_sums.div_(gridded * size), means[1, :gridded].mean(0), lengths[: gridded * size])
        probe = GradientProbe(
            step=step,
            clip_norm=clip.sensitivity,
            units=units.reshape(-1),
            norms=lengths,
            clipped=torch.cat(over).cpu().numpy(),
            layer_quantiles=dict(zip(true.layer_norms, by_layer, strict=True)),
            clipped_squared=self._jackknife(gram[:FOLDS, :FOLDS]),
            true_squared=self._jackknife(gram[FOLDS:, FOLDS:]),
            product=self._jackknife(gram[:FOLDS, FOLDS:]),
            split=split,
        )
        self.probes.append(probe)
        self._pending = weights, means[1]

    def after(self) -> None:
        """Measure the step that the real optimizer took, with whatever state, decay and noise went into it."""
        if self._pending is None:
            return
        weights, true = self._pending
        self._pending = None
        against = weights.sub_(self._weights())
        along = _to_numpy(true @ (against / against.norm()))
        self.probes[-1].descent = ProbeEstimate(along.mean(), (1 - self._fraction) * along.var(ddof=1) / FOLDS)

    def _weights(self) -> Tensor:
        flat = torch.cat([parameter.detach().reshape(-1) for parameter in self._target.parameters().values()])
        return flat.to(torch.promote_types(flat.dtype, torch.float32))

    def _sums(self, units: np.ndarray, clips: list[float | ClipPolicy]) -> list[GradientSum]:
        with ExitStack() as undo:
            # A pass advances spectral norm's vectors, which must move only with the run's own steps.
            for buffer in self._model.buffers():
                undo.callback(buffer.data.copy_, buffer.clone())
            with keyed_randomness(self._stream, next(self._model.parameters()).device) as reseed:
                return self._target.sums(torch.from_numpy(units), clips, self._stream, reseed)

    def _error_split(self, clipped_means: Tensor, true_mean: Tensor, norms: np.ndarray) -> np.ndarray:
        """Return `GradientProbe.split`, from a sample's mean under each clipping norm, its true mean and its norms."""
        plan = self._plan
        fraction = len(norms) / len(self._target)
        sampler = SamplingScheme(name=plan.sampling, batch_size=plan.batch_size, size=plan.size)

        def squared(mean: Tensor, lengths: np.ndarray) -> float:
            return product_of_means(mean.square().sum().item(), np.square(lengths).mean(), len(norms), fraction)

        rows = []
        for clip, mean in zip(self._schedule.grid, clipped_means, strict=True):
            kept = np.minimum(norms, clip)
            variance = sampler.variance(np.square(kept).mean(), squared(mean, kept))
            noise = sampler.noise(plan.effective_multiplier * clip, len(mean))
            rows.append((squared(true_mean - mean, norms - kept), variance, noise, (norms > clip).mean()))
        return np.array(rows)

    def _jackknife(self, products: np.ndarray) -> ProbeEstimate:
        """Estimate the inner product of two population means, from those of each pair of their folds' means."""

        def estimate(table: np.ndarray) -> float:
            return product_of_means(
                table.mean(), table.diagonal().mean(), len(table), self._fraction * len(table) / FOLDS
            )

        without = [estimate(np.delete(np.delete(products, fold, 0), fold, 1)) for fold in range(FOLDS)]
        return ProbeEstimate(estimate(products), (1 - self._fraction) * (FOLDS - 1) * float(np.var(without)))


def _to_numpy(values: Tensor) -> np.ndarray:
    return values.cpu().double().numpy()
