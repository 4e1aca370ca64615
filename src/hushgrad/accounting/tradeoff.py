"""What a guarantee means for the best possible test of whether one unit was in the data."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.accounting.guarantee import Guarantee

DEFAULT_FALSE_POSITIVE_RATES = (0.01, 0.001)

# Each point of the (epsilon, delta) curve gives a valid bound, so a coarse grid costs only tightness.
_DELTAS = (*np.geomspace(1e-7, 0.1, 25).tolist(), 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
_MAX_EPSILON = 700.0
# Each point costs an epsilon for each kind of site, so with more kinds only the stated point is used.
_MAX_KINDS_OF_SITE = 16


def true_positive_rate(guarantee: Guarantee, false_positive_rate: float) -> float:
    """Bound how often any membership test finds a unit that is in the data.

    The bound holds for a tester who knows every other record, under the guarantee's own unit, adjacency and trust.

    Args:
        guarantee: The guarantee of what the tester sees.
        false_positive_rate: How often the test wrongly finds a unit that is not there.

    Returns:
        An upper bound on the true positive rate. A void guarantee, or an infinite epsilon, gives 1.

    Raises:
        SettingError: `false_positive_rate` is not from 0 to 1.
    """
    limits.instance("guarantee", guarantee, Guarantee)
    rate = checks.number("false_positive_rate", false_positive_rate, "from 0 to 1", lambda x: 0 <= x <= 1)
    if guarantee.void is not None:
        return 1.0

    # An (epsilon, delta) guarantee limits a test in two ways. The second matters only where nearly all are found.
    def by_hits(epsilon: float, delta: float) -> float:
        return delta + math.exp(epsilon) * rate if epsilon <= _MAX_EPSILON else math.inf

    def by_misses(epsilon: float, delta: float) -> float:
        return 1 - math.exp(-epsilon) * (1 - delta - rate)

    bound = _least_on_curve(guarantee, by_hits)
    if bound > 1 - rate:
        bound = min(bound, _least_on_curve(guarantee, by_misses))
    return min(1.0, bound * (1 + 1e-12))


def _least_on_curve(guarantee: Guarantee, bound: Callable[[float, float], float]) -> float:
    """Return the least `bound(epsilon, delta)` among pairs that all hold. It falls and then rises with delta."""
    stated = bound(guarantee.epsilon, guarantee.delta)
    # Settings that were chosen after seeing an earlier release have no curve: only their sum of stated costs holds.
    if guarantee.inherited or len({site.spend for site in guarantee.sites}) > _MAX_KINDS_OF_SITE:
        return stated

    def at(index: int) -> float:
        return bound(replace(guarantee, delta=_DELTAS[index]).epsilon, _DELTAS[index])

    lowest = bisect_left(range(len(_DELTAS) - 1), True, key=lambda index: at(index + 1) > at(index))
    return min(stated, at(lowest))
