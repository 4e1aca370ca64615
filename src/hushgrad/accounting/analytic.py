"""The exact cost of Gaussian noise without sampling (Balle and Wang, 2018, Theorem 8)."""

import math

from scipy.special import log_ndtr, ndtri

from hushgrad.accounting.numerics import ROUND_OFF
from hushgrad.accounting.pairs import Composition, GaussianPair


def combined_shift(composition: Composition) -> float | None:
    """The shift of the one Gaussian pair that equals `composition`, if there is such a pair."""
    squared = 0.0
    for pair, steps in composition:
        if not isinstance(pair, GaussianPair) or (pair.up, pair.down) != (1, 0):
            return None
        squared += steps * pair.shift**2
    return math.sqrt(squared) * (1 + ROUND_OFF * len(composition))


def epsilon(shift: float, delta: float) -> float:
    """The least epsilon at which N(shift, 1) and N(0, 1) differ by `delta`, approached from above."""

    def holds(candidate: float) -> bool:
        log_p = log_ndtr(shift / 2 - candidate / shift)
        log_q = log_ndtr(-shift / 2 - candidate / shift)
        error = 4 * ROUND_OFF * (1 + candidate - log_p - log_q)
        return math.exp(log_p) * (error - math.expm1(min(0.0, candidate + log_q - log_p))) <= delta

    if holds(0.0):
        return 0.0
    # The loss exceeds `high` with probability below delta, which suffices.
    low, high = 0.0, shift * (shift / 2 + abs(float(ndtri(delta))) + 1)
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
