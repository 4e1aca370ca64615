"""What clipping takes from the total of a heavy-tailed amount, such as medical costs.

A sum's bound can reach only as far as a noised histogram shows units. The few beyond it may hold a tenth of the total,
and a bound that covered them would drown the sum in noise. So their excess is extrapolated from the tail below.
"""

import math

import numpy as np
from scipy.special import ndtr, ndtri

from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.calibration.evidence import RowCounts

# The lower edge of each bin, as a multiple of the bound. The last bin has no upper edge.
_EDGES = 2.0 ** np.arange(-5, 1)
# In standard deviations of a bin's noise: how many rows must lie beyond an edge for the tail to be fitted there.
_ENOUGH_STDS = 5
# The standard deviation of the logarithm, of the widest tail that is believed.
_MAX_LOG_STD = 1.7
# A tail is extrapolated in part from the first of these, and in full from the second. A lighter one loses little to
# clipping, and often falls off faster than a log-normal does.
_HEAVY_LOG_STDS = (0.9, 1.3)
# Likewise, the fractions of the rows beyond the fitted edge between which trust fades: the bulk says little of a tail.
_TAIL_FRACTIONS = (0.03, 0.12)


def excess_over(queries: Queries, values: np.ndarray, bound: float, rows: RowCounts, fraction: float) -> float:
    """Return an estimate of the sum of `values - bound`, over the rows whose value exceeds `bound`.

    It takes one noised histogram, for `fraction` of the budget, and lays a log-normal tail through the highest two
    edges that many rows exceed. A NaN counts nowhere.
    """
    bins = np.searchsorted(bound * _EDGES, np.nan_to_num(values), side="right") - 1
    counts = queries.counts(bins, len(_EDGES), share=fraction, max_rows=rows.limit).numpy()
    noise = rows.limit * queries.deviation(fraction)
    beyond = counts[::-1].cumsum()[::-1]
    last = max(np.flatnonzero(beyond > _ENOUGH_STDS * noise), default=0)
    if last == 0:
        return 0.0

    lower, upper = ndtri(np.clip(beyond[last - 1 : last + 1] / rows.limited, 1e-12, 0.99))
    log_std = math.log(2) / max(lower - upper, math.log(2) / _MAX_LOG_STD)
    at_bound = upper + math.log(_EDGES[last]) / log_std
    mean_excess = math.exp(log_std**2 / 2 + at_bound * log_std) * ndtr(at_bound + log_std) - ndtr(at_bound)
    # Values that end abruptly, as capped ones do, leave fewer rows beyond the last edge than the fitted tail has.
    kept = 1.0
    for edge, found in zip(_EDGES[last + 1 :], beyond[last + 1 :], strict=True):
        expected = rows.limited * ndtr(at_bound - math.log(edge) / log_std)
        kept = min(kept, max(found + noise, 0) / max(expected, noise / 2))
    trust = np.interp(log_std, _HEAVY_LOG_STDS, (0, 1)) * np.interp(ndtr(upper), _TAIL_FRACTIONS, (1, 0))
    return float(trust * kept * bound * mean_excess * rows.total)
