"""Gaussian noise that is correlated across steps (the matrix mechanism, or DP-FTRL), and what it costs.

A lower-triangular Toeplitz matrix C, with C[t, s] = c(t - s) and c(0) = 1, is fixed in advance. From independent
standard normals z, the noise y solves C y = z, so each step takes back some of the noise before it. Releasing the
clipped sums x plus y is the same as releasing C x + z, also where a sum depends on earlier releases (Denisov, McMahan,
Rush, Smith and Thakurta, 2022).

The cost depends on the steps that one unit can join, which is its participation pattern. Each pattern reduces a whole
run to Poisson-sampled steps with independent noise, and the accountant sees only those. Both reductions need c to be
non-negative, and that of `FixedTurns` needs it not to increase. Every matrix here checks that.

Setting an entry of C below its diagonal to zero never raises either cost. So a run may restart its noise at any step,
as it must after a crash, provided that each unit keeps its place in the pattern.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.accounting.numerics import Floats
from hushgrad.errors import SettingError

MAX_CORRELATED_STEPS = 100_000
# The vectors, each as long as the trained weights, that the noise may keep from step to step.
MAX_BUFFERS = 3
# Far above the round-off of a sensitivity, whose terms are all positive.
_MARGIN = 1 + 1e-9


@dataclass(frozen=True, kw_only=True)
class CorrelatedGaussian(ABC):
    """Gaussian noise that a matrix C correlates across steps.

    Attributes:
        noise_multiplier: The standard deviation of each step's fresh draw, in multiples of the clipping norm.
    """

    kind: ClassVar[str]
    noise_multiplier: float

    def __post_init__(self) -> None:
        limits.set_fields(self, noise_multiplier=limits.noise_multiplier(self.noise_multiplier))

    def coefficients(self, steps: int) -> Floats:
        """Return c(0) to c(steps - 1), the first column of C."""
        transition, feed, weights = self._recurrence()
        return _impulse_response(transition, feed, weights, steps)

    def inverse_coefficients(self, steps: int) -> Floats:
        """Return the first column of the inverse of C: what one draw adds to the noise of its own and later steps."""
        transition, feed, weights = self._recurrence()
        return _impulse_response(transition - np.outer(feed, weights), feed, -weights, steps)

    def describe(self) -> str:
        """Return the noise as a guarantee's statement words it."""
        return (
            f"Gaussian, correlated across steps: the noise y solves C y = z, where z is independent with standard "
            f"deviation {self.noise_multiplier!r} times the clipping threshold, and C[t, s] = c(t - s) is lower "
            f"triangular and {self._describe_matrix()}"
        )

    @abstractmethod
    def _recurrence(self) -> tuple[Floats, Floats, Floats]:
        """Return a matrix A and vectors b and w such that c(j) = w A^(j - 1) b from j = 1 on."""

    @abstractmethod
    def _describe_matrix(self) -> str: ...


@dataclass(frozen=True, kw_only=True)
class Banded(CorrelatedGaussian):
    """Noise whose matrix has a few bands below its diagonal (Choquette-Choo et al., 2023).

    Attributes:
        bands: c(1), c(2) and so on, which fall from at most 1 to at least 0. All later ones are 0.
    """

    kind: ClassVar[str] = "banded"
    bands: tuple[float, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.set_fields(self, bands=_fractions("bands", self.bands))
        if any(later > earlier for earlier, later in pairwise(self.bands)):
            raise SettingError(f"bands must not increase, but is {self.bands!r}.")

    def _recurrence(self) -> tuple[Floats, Floats, Floats]:
        count = len(self.bands)
        return np.eye(count, k=-1), np.eye(count)[0], np.array(self.bands)

    def _describe_matrix(self) -> str:
        return f"banded: c = {(1, *self.bands)!r}, and then 0"


@dataclass(frozen=True, kw_only=True)
class BufferedToeplitz(CorrelatedGaussian):
    """Buffered linear Toeplitz (BLT) noise, whose c is a sum of a few exponentials (Dvijotham et al., 2024).

    Attributes:
        weights: What each exponential gives to c(1). They add up to 1 at most.
        decays: The factor, from 0 to 1, by which each falls in a step.
    """

    kind: ClassVar[str] = "buffered-toeplitz"
    weights: tuple[float, ...]
    decays: tuple[float, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.set_fields(self, weights=_fractions("weights", self.weights), decays=_fractions("decays", self.decays))
        if len(self.weights) != len(self.decays) or math.fsum(self.weights) > 1:
            raise SettingError(f"weights must be one for each decay and add up to 1 at most, but is {self.weights!r}.")

    def _recurrence(self) -> tuple[Floats, Floats, Floats]:
        return np.diag(self.decays), np.ones(len(self.decays)), np.array(self.weights)

    def _describe_matrix(self) -> str:
        terms = " + ".join(f"{w!r} * {decay!r}^(j - 1)" for w, decay in zip(self.weights, self.decays, strict=True))
        return f"buffered linear Toeplitz: c(0) = 1, and c(j) = {terms}"


class Reduction(NamedTuple):
    """Independent steps from which a whole run with correlated noise could be computed.

    Attributes:
        rate: The probability that a unit joins each of them.
        steps: Their number.
        sensitivity: What the correlated noise's multiplier is divided by, to give theirs.
    """

    rate: float
    steps: int
    sensitivity: float


@dataclass(frozen=True, kw_only=True)
class FixedTurns:
    """Each unit joins steps that are fixed in advance, and may be public. Nothing is amplified by subsampling.

    Attributes:
        participations: The most steps that a unit joins.
        separation: The least distance between two of them. Consecutive steps are 1 apart.
    """

    kind: ClassVar[str] = "fixed-turns"
    rate: ClassVar[float] = 1.0
    participations: int
    separation: int

    def __post_init__(self) -> None:
        participations = limits.steps(self.participations, name="participations", least=1)
        limits.set_fields(self, participations=participations, separation=checks.count("separation", self.separation))

    def reduction(self, coefficients: Floats) -> Reduction:
        """Return the one Gaussian release that a run is, given the first column of its C.

        A unit moves C x most by joining as early and as often as it may, with the same contribution each time
        (Kalinin and Lampert, 2024).
        """
        steps = len(coefficients)
        width = min(self.separation, steps)
        padded = np.zeros(math.ceil(steps / width) * width)
        padded[:steps] = coefficients
        moved = padded.reshape(-1, width).cumsum(0)
        moved[self.participations :] -= moved[: -self.participations].copy()
        return Reduction(1.0, 1, float(np.linalg.norm(moved.ravel()[:steps])) * _MARGIN)

    def describe(self) -> str:
        """Return the pattern as a guarantee's statement words it."""
        if self.participations == 1:
            return "none: fixed turns, in which each unit joins at most 1 step"
        return (
            f"none: fixed turns, in which each unit joins at most {self.participations:,} steps, "
            f"at least {self.separation:,} apart"
        )


@dataclass(frozen=True, kw_only=True)
class CyclicPoisson:
    """Each unit is in one of several groups, which take turns. A step draws a secret Poisson sample from its group.

    Attributes:
        groups: The number of groups. Step t samples from group t modulo this.
        rate: The probability that a unit joins a step of its own group.
    """

    kind: ClassVar[str] = "cyclic-poisson"
    groups: int
    rate: float

    def __post_init__(self) -> None:
        groups = limits.steps(self.groups, name="groups", least=1)
        limits.set_fields(self, groups=groups, rate=limits.rate("rate", self.rate))

    def reduction(self, coefficients: Floats) -> Reduction:
        """Return the Poisson-sampled steps, one for each turn of a group, that a run could be computed from.

        Let G be the columns of C at the steps of the unit's group, and S at least their spectral norm. Given the
        unit's contributions x with independent noise, w = x + n / S, the run's G x + z has the distribution of G w + e.
        There e is Gaussian with covariance I - G G^T / S^2, and needs no data. Row t of G w uses only steps up to t,
        so this also holds for contributions that depend on earlier releases.

        The rows of G at each remainder modulo `groups` form a Toeplitz matrix, whose norm is at most the sum of its
        coefficients. S is the root of the sum of the squares of those sums. For a band no wider than `groups`, that is
        the norm of c, as in Choquette-Choo et al. (2023).
        """
        steps = len(coefficients)
        sums = np.bincount(np.arange(steps) % self.groups, coefficients)
        return Reduction(self.rate, math.ceil(steps / self.groups), float(np.linalg.norm(sums)) * _MARGIN)

    def describe(self) -> str:
        """Return the pattern as a guarantee's statement words it."""
        return (
            f"cyclic Poisson: each unit stays in one of {self.groups:,} groups, which take turns, and joins each step "
            f"of its group independently with probability {self.rate!r}"
        )


Pattern = FixedTurns | CyclicPoisson


@dataclass(frozen=True, kw_only=True)
class Correlation:
    """A plan's choice of correlated noise.

    Attributes:
        matrix: The noise, at a multiplier of 1.
        pattern: The steps that one unit can join.
    """

    matrix: CorrelatedGaussian
    pattern: Pattern

    def reduction(self, steps: int) -> Reduction:
        """Return the independent steps that cost as much as `steps` of these."""
        return self.pattern.reduction(self.matrix.coefficients(steps))

    def relative_error(self, steps: int) -> float:
        """Return the root mean squared noise in the running sums, over that of independent noise of one multiplier.

        The weights follow the running sum of the gradients, so this predicts how much the noise harms training.
        """
        left_of_a_draw = self.matrix.inverse_coefficients(steps).cumsum()
        return math.sqrt(np.arange(steps, 0, -1) @ left_of_a_draw**2 / (steps * (steps + 1) / 2))


def check_steps(steps: int) -> None:
    """Refuse a run that is too long for correlated noise, whose design and accounting take time for every step."""
    limits.at_most("With noise 'correlated', the number of steps", steps, MAX_CORRELATED_STEPS)


def _fractions(name: str, values: tuple[float, ...]) -> tuple[float, ...]:
    limits.instance(name, values, tuple, list)
    if not 1 <= len(values) <= MAX_BUFFERS:
        raise SettingError(f"{name} must hold 1 to {MAX_BUFFERS} numbers, but holds {len(values):,}.")
    return tuple(checks.number(f"each of {name}", value, "from 0 to 1", lambda x: 0 <= x <= 1) for value in values)


def _impulse_response(transition: Floats, feed: Floats, weights: Floats, length: int) -> Floats:
    """Return 1, and then weights @ transition^j @ feed from j = 0 on: `length` values in all."""
    states = feed[:, None]
    while states.shape[1] < length - 1:
        states = np.concatenate([states, transition @ states], 1)
        transition = transition @ transition
    return np.concatenate([[1.0], weights @ states])[:length]
