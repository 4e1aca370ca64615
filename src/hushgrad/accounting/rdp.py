"""The Renyi (RDP) or moments accountant: divergences add over steps, and any one order bounds epsilon.

Orders are written as a tilt, the order minus 1, and range over the real numbers.
"""

import math
from collections.abc import Sequence
from functools import partial

from hushgrad.accounting.numerics import minimise
from hushgrad.accounting.pairs import Composition

MIN_TILT = 1e-8
MAX_TILT = 1e10


def log_peak_weight(tilt: float) -> float:
    """Return the log of the maximum of (1 - exp(-x)) exp(-tilt x), where x is a loss's excess over epsilon."""
    return -tilt * math.log1p(1 / tilt) - math.log1p(tilt)


def convert(log_moment: float, tilt: float, delta: float) -> float:
    """Return epsilon from one moment of the loss (Canonne, Kamath and Steinke, 2020). It can be negative."""
    return (log_moment + log_peak_weight(tilt) - math.log(delta)) / tilt


def epsilon(directions: Sequence[Composition], delta: float) -> float:
    """Return an upper bound on epsilon at `delta`, at the best order for the worst of `directions`."""
    worst = 0.0
    tilt = 1.0
    for composition in directions:
        bound = partial(_bound, composition, delta)
        # The order that suited one direction usually shows at once that the next costs no more.
        if bound(tilt) > worst:
            tilt, least = minimise(bound, MIN_TILT, MAX_TILT, precision=1e-3)
            worst = max(worst, least)
    return worst


def log_moment(composition: Composition, tilt: float) -> float:
    """Return `tilt` times the Renyi divergence of all the steps together, at order `tilt` + 1."""
    return sum(steps * pair.log_moment(tilt) for pair, steps in composition)


def _bound(composition: Composition, delta: float, tilt: float) -> float:
    return convert(log_moment(composition, tilt), tilt, delta)
