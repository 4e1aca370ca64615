"""Small numerical routines that the accountants share."""

import math
import sys
from collections.abc import Callable, Iterable
from decimal import MAX_PREC, Decimal, localcontext
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# A generous bound on the relative error of one library function, or of one stage of an FFT.
ROUND_OFF = 4 * sys.float_info.epsilon


def log_sum_exp(terms: Floats) -> float:
    """Return log(sum(exp(terms))) without overflow."""
    largest = float(terms.max())
    # Raising negligible terms errs upwards, and keeps `exp` off its slow subnormal path.
    return largest + math.log(np.exp(np.maximum(terms - largest, -700.0)).sum())


def decimal_sum(values: Iterable[float]) -> Fraction:
    """Return the exact sum of finite `values` as they are written, so that ten of 1e-6 make 1e-5."""
    with localcontext(prec=MAX_PREC):
        return Fraction(sum(Decimal(repr(float(value))) for value in values))


def rounded_up(exact: Fraction) -> float:
    """Return the nearest float that, as it is written, is at least `exact`."""
    nearest = float(exact)
    return nearest if Fraction(repr(nearest)) >= exact else math.nextafter(nearest, math.inf)


def rounded_down(exact: Fraction) -> float:
    """Return the nearest float that, as it is written, is at most `exact`."""
    return 0.0 - rounded_up(-exact)


def bisect(holds: Callable[[float], bool], *, good: float, bad: float) -> float:
    """Return the value nearest to `bad` at which `holds` was seen to be true, or else `good`."""
    for _ in range(60):
        middle = (good + bad) / 2
        if holds(middle):
            good = middle
        else:
            bad = middle
    return good


def minimise(function: Callable[[float], float], low: float, high: float, *, precision: float) -> tuple[float, float]:
    """Return the argument and value at the bottom of a function with one valley, to a relative `precision`.

    This is a golden-section search on a logarithmic scale. Every caller minimises over a family of valid
    bounds, so missing the bottom costs tightness and never correctness.
    """
    golden = (3 - math.sqrt(5)) / 2
    near = math.log(low)
    far = math.log(high)
    best = near + golden * (far - near)
    lowest = function(math.exp(best))
    while abs(far - near) > precision:
        probe = best + golden * (far - best)
        value = function(math.exp(probe))
        if value < lowest:
            near = best
            best = probe
            lowest = value
        else:
            far = near
            near = probe
    return math.exp(best), lowest
