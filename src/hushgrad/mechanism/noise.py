"""The noise that is added to a sum. Each kind is an object, which keeps its keystream and may keep other state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hushgrad.accounting import Event, Gaussian, Laplace
from hushgrad.randomness import Keystream, Laplaces, Normals
from hushgrad.randomness.vectors import UsePiece, Vector, add_scaled, as_vector, library_of

# The noised sum is rounded to about 2^-10 standard deviations, so its low bits say nothing of the sampler.
_GRID_BITS = 10
# A grid is never finer than this many bits below the sensitivity, or a sum counted in its steps could overflow.
_FINEST_BITS = 60


class AuxiliaryQuery(NamedTuple):
    """Another sum over a step's batch, which is noised jointly with the gradient.

    Attributes:
        values: The sum.
        bound: The most that one unit moves it, in L2 norm.
        fraction: Its part of the step's cost, measured as 1 / noise_multiplier^2.
    """

    values: Tensor
    bound: float
    fraction: float

    @property
    def sensitivity(self) -> float:
        """What its noise must be scaled to, so that it costs only its fraction."""
        return self.bound / math.sqrt(self.fraction)


class Draws(Protocol):
    """A source of noise, in steps of the grid. `randomness.Normals` describes its methods."""

    def expect(self, count: int, device: torch.device, /) -> None: ...

    def draw(self, count: int, device: torch.device, use: UsePiece, /) -> None: ...


class AdditiveNoise(ABC):
    """Adds independent noise of scale `noise_multiplier` times `sensitivity`, and rounds the result to a grid."""

    def __init__(self, stream: Keystream, *, sensitivity: float, noise_multiplier: float) -> None:
        self._sensitivity = sensitivity
        self._multiplier = noise_multiplier
        self._grid = self._grid_for(sensitivity)
        self._draws = self._distribution(stream, sensitivity * noise_multiplier / self._grid)

    def add_to(self, total: Tensor, *, divisor: float = 1, sensitivity: float | None = None) -> None:
        """Turn a vector of at least float32 into `round(total + noise) / divisor`, in place.

        `sensitivity` is that of this sum, if it is not the one that the noise was made with.
        """
        self._add(self._draws, total, divisor, sensitivity)

    def add_to_step(self, step: int, parts: Sequence[tuple[Tensor, float]], *, divisor: float) -> None:
        """Do as `add_to` does for all the `parts` of the sum of step `step`, each given with its sensitivity."""
        self._draws.expect(sum(part.numel() for part, _ in parts), parts[0][0].device)
        for part, sensitivity in parts:
            self.add_to(part, divisor=divisor, sensitivity=sensitivity)

    def _add(self, draws: Draws, total: Tensor, divisor: float, sensitivity: float | None) -> None:
        grid = self._grid
        stretch = 1.0
        if sensitivity is not None and sensitivity != self._sensitivity:
            grid = self._grid_for(sensitivity)
            stretch = (sensitivity / grid) / (self._sensitivity / self._grid)
        vector = as_vector(total.view(-1))
        library = library_of(vector)

        def add_piece(start: int, noise: Vector) -> None:
            part = vector[start : start + len(noise)]
            part *= 1 / grid
            add_scaled(part, noise, stretch)
            library.round(part, out=part)
            part *= float(grid / divisor)

        draws.draw(len(vector), total.device, add_piece)

    @abstractmethod
    def _distribution(self, stream: Keystream, scale: float) -> Draws:
        """Return the source of noise at `scale`, which is in steps of the grid."""

    def _grid_for(self, sensitivity: float) -> float:
        return 2.0 ** round(math.log2(sensitivity) + max(math.log2(self._multiplier) - _GRID_BITS, -_FINEST_BITS))


class GaussianNoise(AdditiveNoise):
    """Gaussian noise whose standard deviation is `noise_multiplier` times an L2 sensitivity."""

    def _distribution(self, stream: Keystream, scale: float) -> Draws:
        return Normals(stream, scale)


class LaplaceNoise(AdditiveNoise):
    """Laplace noise whose scale is `noise_multiplier` times an L1 sensitivity."""

    def _distribution(self, stream: Keystream, scale: float) -> Draws:
        return Laplaces(stream, scale)


NOISES: dict[type, type[AdditiveNoise]] = {Gaussian: GaussianNoise, Laplace: LaplaceNoise}


def noise_of(event: Event, stream: Keystream) -> AdditiveNoise:
    """Return the independent noise that `event` accounts for, scaled to the bound of its query."""
    kind = NOISES[type(event.noise)]
    return kind(stream, sensitivity=event.query.bound, noise_multiplier=event.noise.noise_multiplier)


def add_jointly(
    noise: AdditiveNoise,
    parts: Sequence[tuple[Tensor, float]],
    auxiliary: Sequence[AuxiliaryQuery],
    *,
    divisor: float,
    step: int = 0,
) -> None:
    """Add Gaussian `noise` to several sums over one batch, in place, at the cost of one release.

    Each of `parts` comes with a sensitivity: with every part divided by its own, one unit's contributions to them all
    must have norm 1 at most. Then all that is released, over its noise's standard deviation, is moved by one unit no
    further than 1 / noise_multiplier, as the event says. The parts are divided by `divisor`, and the queries are not.
    Only correlated noise looks at the index `step`.
    """
    left = math.sqrt(1 - sum(query.fraction for query in auxiliary))
    noise.add_to_step(step, [(part, sensitivity / left) for part, sensitivity in parts], divisor=divisor)
    for query in auxiliary:
        noise.add_to(query.values, sensitivity=query.sensitivity)
