"""What a guarantee means for the best possible test of whether one unit was in the data."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.accounting.guarantee import Guarantee

DEFAULT_FALSE_POSITIVE_RATES = (0.01, 0.001)

# Each point of the (epsilon, delta) curve gives a valid bound, so a coarse grid costs only tightness.
_DELTAS = (*np.geomspace(1e-7, 0.1, 25).tolist(), 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
_MAX_EPSILON = 700.0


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
    bounds = (
        min(delta + math.exp(epsilon) * rate, 1 - math.exp(-epsilon) * (1 - delta - rate))
        for epsilon, delta in _curve(guarantee)
    )
    return min(1.0, min(bounds, default=1.0) * (1 + 1e-12))


@lru_cache(maxsize=8)
def _curve(guarantee: Guarantee) -> tuple[tuple[float, float], ...]:
    """Pairs of epsilon and delta that all hold."""
    if guarantee.void is not None:
        return ()
    points = [(guarantee.epsilon, guarantee.delta)]
    # Settings that were chosen after seeing an earlier release have no curve: only their sum of stated costs holds.
    for delta in () if guarantee.inherited else _DELTAS:
        points.append((replace(guarantee, delta=delta).epsilon, delta))
        if points[-1][0] == 0:
            break
    return tuple(point for point in points if point[0] <= _MAX_EPSILON)
