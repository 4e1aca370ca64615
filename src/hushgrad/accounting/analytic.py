"""The exact cost of Gaussian noise without sampling (Balle and Wang, 2018, Theorem 8)."""

import math
from functools import partial

from scipy.special import log_ndtr, ndtri

from hushgrad.accounting.numerics import ROUND_OFF, bisect
from hushgrad.accounting.pairs import Composition, GaussianPair


def combined_shift(composition: Composition) -> float | None:
    """Return the shift of the one Gaussian pair that equals `composition`, or None if there is no such pair."""
    squared = 0.0
    for pair, steps in composition:
        if not isinstance(pair, GaussianPair) or (pair.up, pair.down) != (1, 0):
            return None
        squared += steps * pair.shift**2
    return math.sqrt(squared) * (1 + ROUND_OFF * len(composition))


def epsilon(shift: float, delta: float) -> float:
    """Return the least epsilon at which N(shift, 1) and N(0, 1) differ by `delta`, approached from above."""
    holds = partial(_holds, shift, delta=delta)
    if holds(0.0):
        return 0.0
    # The loss exceeds this with probability below delta, which suffices.
    return bisect(holds, good=shift * (shift / 2 + abs(float(ndtri(delta))) + 1), bad=0.0)


def shift_for(target: float, delta: float) -> float:
    """Return the largest shift whose epsilon is at most `target`."""
    return math.exp(bisect(lambda log: _holds(math.exp(log), target, delta), good=-25.0, bad=10.0))


def _holds(shift: float, candidate: float, delta: float) -> bool:
    log_p = log_ndtr(shift / 2 - candidate / shift)
    log_q = log_ndtr(-shift / 2 - candidate / shift)
    error = 4 * ROUND_OFF * (1 + candidate - log_p - log_q)
    return math.exp(log_p) * (error - math.expm1(min(0.0, candidate + log_q - log_p))) <= delta
