"""The moments accountant: Renyi divergences add over steps, and any one order bounds epsilon.

Orders are written as a tilt, the order minus 1, and range over the real numbers.
"""

import math
from collections.abc import Sequence

from hushgrad.accounting.numerics import minimise
from hushgrad.accounting.pairs import Composition

SMALLEST_TILT = 1e-8
_LARGEST_TILT = 1e10


def log_peak_weight(tilt: float) -> float:
    """The log of the largest value of (1 - exp(-x)) exp(-tilt x), where x is a loss's excess over epsilon."""
    return -tilt * math.log1p(1 / tilt) - math.log1p(tilt)


def convert(log_moment: float, tilt: float, delta: float) -> float:
    """Epsilon from one moment of the loss (Canonne, Kamath and Steinke, 2020). It can be negative."""
    return (log_moment + log_peak_weight(tilt) - math.log(delta)) / tilt


def epsilon(directions: Sequence[Composition], delta: float) -> float:
    def bound(composition: Composition, tilt: float) -> float:
        return convert(sum(steps * pair.log_moment(tilt) for pair, steps in composition), tilt, delta)

    # The first direction is the costlier one, so it picks the order, and the others are only checked there.
    first, *others = directions
    tilt, least = minimise(lambda tilt: bound(first, tilt), SMALLEST_TILT, _LARGEST_TILT, precision=1e-3)
    return max(0.0, least, *(bound(other, tilt) for other in others))
