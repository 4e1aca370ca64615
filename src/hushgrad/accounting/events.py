"""What was released: a query, the sampling in front of it, the noise behind it, and how many times.

A new kind of noise supplies `pair`, a new sampler supplies `pairs`, and each joins the tables of kinds below.
Noise that is correlated across steps, and the participation patterns that go with it, are in `correlation`.
"""

from dataclasses import dataclass
from typing import ClassVar

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.accounting.correlation import (
    Banded,
    BufferedToeplitz,
    CorrelatedGaussian,
    CyclicPoisson,
    FixedTurns,
    Pattern,
    check_steps,
)
from hushgrad.accounting.pairs import GaussianPair, NoiselessError, Pair, PurePair, SymmetricPair
from hushgrad.errors import SettingError

ADJACENCIES = ("add-remove", "zero-out", "replace")
NORMS = ("l2", "l1")


@dataclass(frozen=True, kw_only=True)
class _ScaledNoise:
    noise_multiplier: float

    def __post_init__(self) -> None:
        limits.set_fields(self, noise_multiplier=limits.noise_multiplier(self.noise_multiplier))


@dataclass(frozen=True, kw_only=True)
class Gaussian(_ScaledNoise):
    """Gaussian noise.

    Attributes:
        noise_multiplier: The standard deviation of the noise, in multiples of the clipping norm.
    """

    kind: ClassVar[str] = "gaussian"

    def pair(self, up: float, down: float) -> GaussianPair:
        """Return the pair that sets noise moved up by the clipping norm against noise moved down by it.

        The moves have the probabilities `up` and `down`.
        """
        if self.noise_multiplier < limits.MIN_MULTIPLIER:
            raise NoiselessError
        shift = 1 / min(self.noise_multiplier, limits.MAX_MULTIPLIER)
        if down == 1:
            return GaussianPair(shift=shift * (2 if up else 1), up=1.0, down=0.0)
        return GaussianPair(shift=shift, up=up, down=down)

    def describe(self) -> str:
        """Return the noise as a guarantee's statement words it."""
        return f"Gaussian, standard deviation {self.noise_multiplier!r} times the clipping threshold"


@dataclass(frozen=True, kw_only=True)
class Laplace(_ScaledNoise):
    """Laplace noise, which gives a pure epsilon.

    Attributes:
        noise_multiplier: The scale of the noise, in multiples of the bound on the L1 norm.
    """

    kind: ClassVar[str] = "laplace"

    def pair(self, up: float, down: float) -> PurePair:
        """Return the pair as `Gaussian.pair` does, but with no amplification by subsampling: any move is certain."""
        if self.noise_multiplier < limits.MIN_MULTIPLIER:
            raise NoiselessError
        sensitivity = int(up > 0) + int(down > 0)
        return PurePair(sensitivity / min(self.noise_multiplier, limits.MAX_MULTIPLIER))

    def describe(self) -> str:
        """Return the noise as a guarantee's statement words it."""
        return f"Laplace, scale {self.noise_multiplier!r} times the clipping threshold"


Noise = Gaussian | Laplace


@dataclass(frozen=True, kw_only=True)
class Poisson:
    """Poisson sampling, which gives amplification by subsampling: each unit joins each step independently.

    Attributes:
        rate: The probability that a unit joins a step. 1 means that there is no sampling.
    """

    kind: ClassVar[str] = "poisson"
    rate: float

    def __post_init__(self) -> None:
        limits.set_fields(self, rate=limits.rate("rate", self.rate))

    def pairs(self, noise: Noise, adjacency: str) -> tuple[Pair, Pair]:
        """Return the dominating pairs for the two orders in which neighbours can be compared."""
        rate = max(self.rate, limits.MIN_RATE)
        if adjacency == "replace":
            return noise.pair(rate, rate), noise.pair(rate, rate)
        # A unit that contributes zero and one that is absent give the same sum, as no other draw changes.
        return noise.pair(rate, 0.0), noise.pair(0.0, rate)

    def describe(self) -> str:
        """Return the sampling as a guarantee's statement words it."""
        if self.rate == 1:
            return "none: every step is charged to every unit (Poisson with probability 1.0)"
        return f"Poisson: each unit joins each step independently with probability {self.rate!r}"


@dataclass(frozen=True, kw_only=True)
class FixedSize:
    """Sampling that draws a fresh uniform subset of one size for each step. It amplifies less than `Poisson`.

    Attributes:
        rate: The probability that a subset holds a given unit.
    """

    kind: ClassVar[str] = "fixed-size"
    rate: float

    def __post_init__(self) -> None:
        limits.set_fields(self, rate=limits.rate("rate", self.rate))

    def pairs(self, noise: Noise, adjacency: str) -> tuple[Pair, Pair]:
        """Return the dominating pair twice: it is the same for both orders and for every adjacency.

        A unit that joins the batch pushes another out, which moves the sum by twice the bound. The other
        units' contributions then decide which neighbour sees the mixture, and can decide anew at every step.
        """
        assert isinstance(noise, Gaussian)
        one_sided = Gaussian(noise_multiplier=noise.noise_multiplier / 2).pair(max(self.rate, limits.MIN_RATE), 0)
        pair = one_sided if self.rate == 1 else SymmetricPair(one_sided)
        return pair, pair

    def describe(self) -> str:
        """Return the sampling as a guarantee's statement words it."""
        return (
            f"fixed size: each step draws a fresh uniform subset, which holds a unit with probability {self.rate!r}; "
            "accounted at twice the clipping threshold, as a unit that joins pushes another out"
        )


Sampler = Poisson | FixedSize

NOISES: dict[str, type] = {noise.kind: noise for noise in (Gaussian, Laplace, Banded, BufferedToeplitz)}
SAMPLINGS: dict[str, type] = {sampler.kind: sampler for sampler in (Poisson, FixedSize, FixedTurns, CyclicPoisson)}
# The samplers that `sampling=` and `--sampling` take, by their names there. `kind` is the name in stored files.
SAMPLING_OPTIONS: dict[str, type[Sampler]] = {"poisson": Poisson, "fixed": FixedSize}


def sampler_named(sampling: object, rate: float) -> Sampler:
    """Return the sampler that a user's `sampling=` asks for."""
    if not isinstance(sampling, str) or sampling not in SAMPLING_OPTIONS:
        options = " or ".join(map(repr, SAMPLING_OPTIONS))
        raise SettingError(
            f"sampling must be {options}, but is {sampling!r:.80}. The guarantee holds only for batches "
            "that Hushgrad draws itself. In place of a weighted sampler, put class weights inside the loss."
        )
    return SAMPLING_OPTIONS[sampling](rate=rate)


def independent_steps(
    sampling: Sampler | Pattern, noise: Noise | CorrelatedGaussian, steps: int
) -> tuple[tuple[Sampler, Noise], int]:
    """Return a mechanism, and a number of independent steps of it, that cost at least as much as these steps.

    Raises:
        SettingError: Correlated noise comes without a participation pattern, or a pattern without such noise.
    """
    if isinstance(sampling, Sampler) and isinstance(noise, Noise):
        return (sampling, noise), steps
    if not (isinstance(sampling, Pattern) and isinstance(noise, CorrelatedGaussian)):
        raise SettingError(
            f"Noise of kind {noise.kind!r} cannot be accounted with sampling of kind {sampling.kind!r}. Correlated "
            "noise goes with fixed turns or cyclic Poisson sampling, and they go only with it."
        )
    check_steps(steps)
    reduced = sampling.reduction(noise.coefficients(max(steps, 1)))
    gaussian = Gaussian(noise_multiplier=noise.noise_multiplier / reduced.sensitivity)
    return (Poisson(rate=reduced.rate), gaussian), reduced.steps if steps else 0


@dataclass(frozen=True, kw_only=True)
class ClippedSum:
    """A query that sums clipped contributions. It only describes: epsilon does not depend on it.

    Attributes:
        contribution: What is clipped, in words.
        bound: The clipping norm.
        bound_choice: How the clipping norm was chosen.
        normalisation: How the loss and the sum are scaled.
        details: Anything else, such as per-layer bounds or what is noised jointly.
        norm: The norm that is bounded: "l2" or "l1".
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
        limits.set_fields(
            self, bound=checks.positive("bound", self.bound), details=limits.texts("details", self.details)
        )


@dataclass(frozen=True, kw_only=True)
class Event:
    """A number of noised releases of one query, each on a batch of its own.

    Attributes:
        purpose: What the releases are for, such as "training".
        query: What is summed.
        sampling: How each step's units are drawn.
        noise: What is added to each sum.
        steps: The number of releases.
        failure: A probability that is charged to delta. On any two neighbours, what is released is a mixture which
            gives the same weight, at least 1 - `failure`, to such releases, and the rest to anything at all.

    Raises:
        SettingError: A field is out of range, the noise does not go with the sampling, or Laplace noise is given
            without an L1 bound.
    """

    purpose: str
    query: ClippedSum
    sampling: Sampler | Pattern
    noise: Noise | CorrelatedGaussian
    steps: int
    failure: float = 0.0

    def __post_init__(self) -> None:
        limits.text("purpose", self.purpose)
        limits.instance("query", self.query, ClippedSum)
        limits.instance("sampling", self.sampling, *SAMPLINGS.values())
        limits.instance("noise", self.noise, *NOISES.values())
        failure = checks.number("failure", self.failure, "at least 0 and below 1", lambda x: 0 <= x < 1)
        limits.set_fields(self, steps=limits.steps(self.steps), failure=failure)
        independent_steps(self.sampling, self.noise, self.steps)
        if isinstance(self.noise, Laplace):
            if self.query.norm != "l1":
                raise SettingError("Laplace noise needs a bound on the L1 norm, but the query's norm is 'l2'.")
            if self.sampling != Poisson(rate=1):
                raise SettingError(
                    f"Laplace noise is accounted without sampling, so sampling must be Poisson(rate=1), "
                    f"but is {self.sampling!r}."
                )
