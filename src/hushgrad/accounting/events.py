"""What was released: a query, the sampling in front of it, the noise behind it, and how many times.

A new kind of noise supplies `pair`, a new sampler supplies `pairs`, and each joins its table of kinds.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.accounting.pairs import GaussianPair, NoiselessError, Pair
from hushgrad.accounting.symmetric import SymmetricPair
from hushgrad.errors import SettingError

ADJACENCIES = ("add-remove", "zero-out", "replace")


@dataclass(frozen=True, kw_only=True)
class Gaussian:
    """Gaussian noise whose standard deviation is `noise_multiplier` times the clipping bound."""

    kind: ClassVar[str] = "gaussian"
    noise_multiplier: float

    def __post_init__(self) -> None:
        multiplier = checks.number(
            "noise_multiplier",
            self.noise_multiplier,
            "a finite number of at least 0",
            lambda x: 0 <= x < math.inf,
        )
        limits.settle(self, noise_multiplier=multiplier)

    def pair(self, up: float, down: float) -> GaussianPair:
        """Noise moved up by the bound with probability `up`, against noise moved down with `down`."""
        if self.noise_multiplier < limits.SMALLEST_MULTIPLIER:
            raise NoiselessError
        shift = 1 / min(self.noise_multiplier, limits.LARGEST_MULTIPLIER)
        if down == 1:
            return GaussianPair(shift=shift * (2 if up else 1), up=1.0, down=0.0)
        return GaussianPair(shift=shift, up=up, down=down)

    def describe(self) -> str:
        return f"Gaussian, standard deviation {self.noise_multiplier!r} times the clipping threshold"


@dataclass(frozen=True, kw_only=True)
class Poisson:
    """Each unit joins each step independently, with probability `rate`."""

    kind: ClassVar[str] = "poisson"
    rate: float

    def __post_init__(self) -> None:
        limits.settle(self, rate=limits.rate("rate", self.rate))

    def pairs(self, noise: Gaussian, adjacency: str) -> tuple[Pair, Pair]:
        """The dominating pairs for the two orders in which neighbours can be compared."""
        rate = max(self.rate, limits.SMALLEST_RATE)
        if adjacency == "replace":
            return noise.pair(rate, rate), noise.pair(rate, rate)
        # A unit that contributes zero and one that is absent give the same sum, as no other draw changes.
        return noise.pair(rate, 0.0), noise.pair(0.0, rate)

    def describe(self) -> str:
        return f"Poisson: each unit joins each step independently with probability {self.rate!r}"


@dataclass(frozen=True, kw_only=True)
class FixedSize:
    """Each step takes a uniform subset of a fixed size, afresh, which holds a given unit with probability `rate`."""

    kind: ClassVar[str] = "fixed-size"
    rate: float

    def __post_init__(self) -> None:
        limits.settle(self, rate=limits.rate("rate", self.rate))

    def pairs(self, noise: Gaussian, adjacency: str) -> tuple[Pair, Pair]:
        """One pair for every adjacency.

        A unit that joins the batch pushes another out, which moves the sum by twice the bound. The other
        units' contributions then decide which neighbour sees the mixture, and can decide anew at every step.
        """
        one_sided = Gaussian(noise_multiplier=noise.noise_multiplier / 2).pair(max(self.rate, limits.SMALLEST_RATE), 0)
        pair = one_sided if self.rate == 1 else SymmetricPair(one_sided)
        return pair, pair

    def describe(self) -> str:
        return (
            f"fixed size: each step draws a fresh uniform subset, which holds a unit with probability {self.rate!r}; "
            "accounted at twice the clipping threshold, as a unit that joins pushes another out"
        )


Sampler = Poisson | FixedSize

NOISES = {Gaussian.kind: Gaussian}
SAMPLINGS = {Poisson.kind: Poisson, FixedSize.kind: FixedSize}


def sampler_named(sampling: object, rate: float) -> Sampler:
    """The sampler that a user's `sampling=` asks for."""
    if not isinstance(sampling, str) or sampling not in ("poisson", "fixed"):
        raise SettingError(
            f"sampling must be 'poisson' or 'fixed', but is {sampling!r:.80}. The guarantee holds only for batches "
            "that Hushgrad draws itself. In place of a weighted sampler, put class weights inside the loss."
        )
    return Poisson(rate=rate) if sampling == "poisson" else FixedSize(rate=rate)


@dataclass(frozen=True, kw_only=True)
class ClippedSum:
    """A sum of contributions, each clipped to L2 norm `bound`. It describes; epsilon does not depend on it.

    `contribution` says what is clipped, `bound_choice` how the bound was chosen, and `normalisation` how the
    loss and the sum are scaled. `details` says the rest, such as per-layer bounds or what is noised jointly.
    """

    contribution: str
    bound: float
    bound_choice: str
    normalisation: str
    details: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("contribution", "bound_choice", "normalisation"):
            limits.text(name, getattr(self, name))
        limits.settle(self, bound=checks.positive("bound", self.bound), details=limits.texts("details", self.details))


@dataclass(frozen=True, kw_only=True)
class Event:
    """`steps` noised releases of `query`, each on a fresh sample."""

    purpose: str
    query: ClippedSum
    sampling: Sampler
    noise: Gaussian
    steps: int

    def __post_init__(self) -> None:
        limits.text("purpose", self.purpose)
        limits.instance("query", self.query, ClippedSum)
        limits.instance("sampling", self.sampling, *SAMPLINGS.values())
        limits.instance("noise", self.noise, *NOISES.values())
        limits.settle(self, steps=limits.steps(self.steps))
