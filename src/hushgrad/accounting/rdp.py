"""The moments accountant: Renyi divergences add over steps, and any one order bounds epsilon.

Orders are written as a tilt, the order minus 1, and range over the real numbers.
"""

import math
from collections.abc import Sequence
from functools import partial

from hushgrad.accounting.numerics import minimise
from hushgrad.accounting.pairs import Composition

SMALLEST_TILT = 1e-8
LARGEST_TILT = 1e10


def log_peak_weight(tilt: float) -> float:
    """The log of the largest value of (1 - exp(-x)) exp(-tilt x), where x is a loss's excess over epsilon."""
    return -tilt * math.log1p(1 / tilt) - math.log1p(tilt)


def convert(log_moment: float, tilt: float, delta: float) -> float:
    """Epsilon from one moment of the loss (Canonne, Kamath and Steinke, 2020). It can be negative."""
    return (log_moment + log_peak_weight(tilt) - math.log(delta)) / tilt


def epsilon(directions: Sequence[Composition], delta: float) -> float:
    worst, tilt = 0.0, 1.0
    for composition in directions:
        bound = partial(_bound, composition, delta)
        # The order that suited one direction usually shows at once that the next costs no more.
        if bound(tilt) > worst:
            tilt, least = minimise(bound, SMALLEST_TILT, LARGEST_TILT, precision=1e-3)
            worst = max(worst, least)
    return worst


def log_moment(composition: Composition, tilt: float) -> float:
    return sum(steps * pair.log_moment(tilt) for pair, steps in composition)


def _bound(composition: Composition, delta: float, tilt: float) -> float:
    return convert(log_moment(composition, tilt), tilt, delta)
