"""Discrete Gaussian noise that is added in shares under secure aggregation, accounted as the Gaussian mechanism.

Write f_s for the normal density of standard deviation (std) s. By Poisson summation, f_s summed over any shifted copy
of the integers is within 2.1 exp(-2 pi^2 s^2) of 1, and so within e = 2e-77 once s is 3 or more.

1. A share of scale s >= 5 has the mass f_s(z) at z, to a factor of 1 +- e. Convolving two such masses sums a normal
   density of std at least s / sqrt(2) over the integers, so h shares together have the mass f_S(z), where
   S^2 = h s^2, to a factor of (1 +- e)^(2h - 1).
2. Add continuous noise of variance S^2 - 9 to an integer m, and move the result y to the integer z with probability in
   proportion to f_3(z - y). Then z has the mass f_S(z - m), to a factor of 1 +- e.

So, but for a total variation that is charged to delta, the sum is computed from a Gaussian release of the rounded
vectors, by a rule that knows nothing of the data. Further shares, and the modulus, are post-processing too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.errors import SettingError

ROUNDINGS = ("unconditional", "conditional")
SMOOTHING = 3.0
MIN_SCALE = 5.0
# A vector's squared length then fits 64 bits.
MAX_CLIPPING_NORM = 1 << 30
# So small that it stays negligible when multiplied by e^epsilon.
PRIVACY_FAILURE = 2.0**-128
# The part of delta that is set aside for failures.
FAILURE_FRACTION = 1e-6

# Within these limits, a round is closer than `_VARIATION` to the Gaussian release above.
_MAX_CLIENTS = 10_000
_MAX_VECTOR_LENGTH = 1 << 28
_VARIATION = 1e-60


@dataclass(frozen=True, kw_only=True)
class SharedNoise:
    """The noise in one round's sum, of which each client adds a share. Norms are in steps of the integer grid.

    Attributes:
        clients: The number of vectors in the sum.
        corrupt: How many of the clients may collude with the server.
        dropouts: How many of them may leave.
        length: The number of integers in each vector.
        threshold: The clipping norm.
        rounding: "conditional" where a vector is one unit's, and is rounded again until it is short enough.
        scale: The scale of the discrete Gaussian noise that each client adds to each value.
        privacy_failure: A bound on the probability that the masks expose more than the honest survivors' sum, and also
            on the mass that is cut from the tails of all the shares.
    """

    clients: int
    corrupt: int
    dropouts: int
    length: int
    threshold: int
    rounding: str
    scale: float
    privacy_failure: float = PRIVACY_FAILURE

    def __post_init__(self) -> None:
        checks.choice("rounding", self.rounding, ROUNDINGS)
        limits.set_fields(
            self,
            clients=limits.at_most("clients", checks.count("clients", self.clients), _MAX_CLIENTS),
            corrupt=checks.count("corrupt", self.corrupt, least=0),
            dropouts=checks.count("dropouts", self.dropouts, least=0),
            length=limits.at_most("length", checks.count("length", self.length), _MAX_VECTOR_LENGTH),
            threshold=limits.at_most("threshold", checks.count("threshold", self.threshold), MAX_CLIPPING_NORM),
            scale=checks.number("scale", self.scale, "from 5 to 2^31", lambda x: MIN_SCALE <= x <= 2**31),
            privacy_failure=limits.rate("privacy_failure", self.privacy_failure),
        )
        if self.honest < 1:
            raise SettingError(f"corrupt and dropouts must leave some of the {self.clients} clients, but leave none.")

    @property
    def honest(self) -> int:
        """The fewest clients whose noise reaches a sum and stays secret."""
        return self.clients - self.corrupt - self.dropouts

    @property
    def sensitivity(self) -> float:
        """The most that one unit moves the rounded vectors (Kairouz, Liu and Steinke, 2021).

        Under the same random offsets, a sum with and without a unit's part round to values that differ by less than
        that part and 1, whatever else is in the sum.
        """
        root = math.sqrt(self.length)
        if self.rounding == "unconditional":
            return self.threshold + root
        # A draw is longer than this with a probability of exp(-1/2) at most.
        return min(self.threshold + root, math.sqrt(self.threshold**2 + self.length / 4 + self.threshold + root / 2))

    @property
    def noise_multiplier(self) -> float:
        """The noise multiplier of the Gaussian mechanism that is at least as revealing."""
        return math.sqrt(self.honest * self.scale**2 - SMOOTHING**2) / self.sensitivity * (1 - 1e-12)

    def scale_for(self, noise_multiplier: float) -> float:
        """Return the scale that each client needs for the sum to reach `noise_multiplier`."""
        total = math.hypot(noise_multiplier * self.sensitivity, SMOOTHING)
        return max(MIN_SCALE, total / math.sqrt(self.honest) * (1 + 1e-9))


def failure_of(rounds: int, privacy_failure: float = PRIVACY_FAILURE) -> float:
    """Return the total variation between what a run shows and what is computed from Gaussian releases."""
    return rounds * (2 * privacy_failure + _VARIATION)


def delta_left(delta: float) -> float:
    """Return the part of `delta` that is left for the Gaussian releases."""
    return delta * (1 - FAILURE_FRACTION)


def fraction_for_failure(reserve: float, failure: float, epsilon: float) -> float:
    """Return the fraction, at most 2, of a `reserve` of delta that pays for `failure` on both neighbours."""
    needed = math.log(failure) + epsilon + math.log1p(math.exp(-epsilon)) + 1e-6
    return math.exp(min(math.log(2), needed - math.log(reserve))) if reserve > 0 else 2.0


def epsilon_despite(failure: float, cost: Callable[[float], float], delta: float) -> float:
    """Return the epsilon at `delta` of a run within `failure` of one whose epsilon at each delta is `cost`."""
    epsilon = cost(delta_left(delta)) if delta_left(delta) >= limits.MIN_DELTA else math.inf
    return epsilon if fraction_for_failure(FAILURE_FRACTION * delta, failure, epsilon) <= 1 else math.inf
