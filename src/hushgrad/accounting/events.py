"""What was released: a query, the sampling in front of it, the noise behind it, and how many times.

A new kind of noise supplies `pair`, a new sampler supplies `pairs`, and each joins its table of kinds.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.accounting.pairs import GaussianPair, NoiselessError, Pair, PurePair, SymmetricPair
from hushgrad.errors import SettingError

ADJACENCIES = ("add-remove", "zero-out", "replace")
NORMS = ("l2", "l1")


@dataclass(frozen=True, kw_only=True)
class _Scaled:
    noise_multiplier: float

    def __post_init__(self) -> None:
        multiplier = checks.number(
            "noise_multiplier",
            self.noise_multiplier,
            "a finite number of at least 0",
            lambda x: 0 <= x < math.inf,
        )
        limits.settle(self, noise_multiplier=multiplier)


@dataclass(frozen=True, kw_only=True)
class Gaussian(_Scaled):
    """Gaussian noise whose standard deviation is `noise_multiplier` times the clipping bound."""

    kind: ClassVar[str] = "gaussian"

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
class Laplace(_Scaled):
    """Laplace noise whose scale is `noise_multiplier` times the bound on the L1 norm."""

    kind: ClassVar[str] = "laplace"

    def pair(self, up: float, down: float) -> PurePair:
        """As for Gaussian noise, but sampling earns nothing: any chance of a move counts as a move."""
        if self.noise_multiplier < limits.SMALLEST_MULTIPLIER:
            raise NoiselessError
        return PurePair(((up > 0) + (down > 0)) / min(self.noise_multiplier, limits.LARGEST_MULTIPLIER))

    def describe(self) -> str:
        return f"Laplace, scale {self.noise_multiplier!r} times the clipping threshold"


Noise = Gaussian | Laplace


@dataclass(frozen=True, kw_only=True)
class Poisson:
    """Each unit joins each step independently, with probability `rate`."""

    kind: ClassVar[str] = "poisson"
    rate: float

    def __post_init__(self) -> None:
        limits.settle(self, rate=limits.rate("rate", self.rate))

    def pairs(self, noise: Noise, adjacency: str) -> tuple[Pair, Pair]:
        """The dominating pairs for the two orders in which neighbours can be compared."""
        rate = max(self.rate, limits.SMALLEST_RATE)
        if adjacency == "replace":
            return noise.pair(rate, rate), noise.pair(rate, rate)
        # A unit that contributes zero and one that is absent give the same sum, as no other draw changes.
        return noise.pair(rate, 0.0), noise.pair(0.0, rate)

    def describe(self) -> str:
        if self.rate == 1:
            return "none: every step is charged to every unit (Poisson with probability 1.0)"
        return f"Poisson: each unit joins each step independently with probability {self.rate!r}"


@dataclass(frozen=True, kw_only=True)
class FixedSize:
    """Each step takes a uniform subset of a fixed size, afresh, which holds a given unit with probability `rate`."""

    kind: ClassVar[str] = "fixed-size"
    rate: float

    def __post_init__(self) -> None:
        limits.settle(self, rate=limits.rate("rate", self.rate))

    def pairs(self, noise: Noise, adjacency: str) -> tuple[Pair, Pair]:
        """One pair for every adjacency.

        A unit that joins the batch pushes another out, which moves the sum by twice the bound. The other
        units' contributions then decide which neighbour sees the mixture, and can decide anew at every step.
        """
        assert isinstance(noise, Gaussian)
        one_sided = Gaussian(noise_multiplier=noise.noise_multiplier / 2).pair(max(self.rate, limits.SMALLEST_RATE), 0)
        pair = one_sided if self.rate == 1 else SymmetricPair(one_sided)
        return pair, pair

    def describe(self) -> str:
        return (
            f"fixed size: each step draws a fresh uniform subset, which holds a unit with probability {self.rate!r}; "
            "accounted at twice the clipping threshold, as a unit that joins pushes another out"
        )


Sampler = Poisson | FixedSize

NOISES = {Gaussian.kind: Gaussian, Laplace.kind: Laplace}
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
    """A sum of contributions, each clipped to `bound` in `norm`. It describes; epsilon does not depend on it.

    `contribution` says what is clipped, `bound_choice` how the bound was chosen, and `normalisation` how the
    loss and the sum are scaled. `details` says the rest, such as per-layer bounds or what is noised jointly.
    """

    contribution: str
    bound: float
    bound_choice: str
    normalisation: str
    details: tuple[str, ...] = ()
    norm: str = "l2"

    def __post_init__(self) -> None:
        checks.choice("norm", self.norm, NORMS)
        for name in ("contribution", "bound_choice", "normalisation"):
            limits.text(name, getattr(self, name))
        limits.settle(self, bound=checks.positive("bound", self.bound), details=limits.texts("details", self.details))


@dataclass(frozen=True, kw_only=True)
class Event:
    """`steps` noised releases of `query`, each on a fresh sample.

    `failure` is a chance that is charged to delta: on any two neighbours, what is released is a mixture which gives
    the same weight, at least 1 - `failure`, to such releases, and the rest to anything at all.
    """

    purpose: str
    query: ClippedSum
    sampling: Sampler
    noise: Noise
    steps: int
    failure: float = 0.0

    def __post_init__(self) -> None:
        limits.text("purpose", self.purpose)
        limits.instance("query", self.query, ClippedSum)
        limits.instance("sampling", self.sampling, *SAMPLINGS.values())
        limits.instance("noise", self.noise, *NOISES.values())
        failure = checks.number("failure", self.failure, "at least 0 and below 1", lambda x: 0 <= x < 1)
        limits.settle(self, steps=limits.steps(self.steps), failure=failure)
        if isinstance(self.noise, Laplace):
            if self.query.norm != "l1":
                raise SettingError("Laplace noise needs a bound on the L1 norm, but the query's norm is 'l2'.")
            if self.sampling != Poisson(rate=1):
                raise SettingError(
                    f"Laplace noise is accounted without sampling, so sampling must be Poisson(rate=1), "
                    f"but is {self.sampling!r}."
                )
