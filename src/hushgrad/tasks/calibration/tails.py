"""What clipping takes from the total of a heavy-tailed amount, such as medical costs.

A sum's bound can reach only as far as a noised histogram shows units. The few beyond it may hold a tenth of the total,
and a bound that covered them would drown the sum in noise. So their excess is extrapolated from the tail below.
"""

import numpy as np
from scipy.special import softmax

from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.calibration.evidence import RowCounts

# The lower edge of each bin, as a multiple of the bound. The last bin has no upper edge.
_EDGES = 2.0 ** np.arange(-3, 2)
# The tails that are tried. In u = log(value / bound), a fraction exp(-index * u - curvature * u ** 2) of the rows
# beyond the bound is also beyond u: a Pareto tail without curvature, and nearly a log-normal one with it.
_INDICES = np.geomspace(1.1, 8, 24)
_CURVATURES = np.array([0, 0.04, 0.08, 0.14, 0.22, 0.35, 0.55, 0.9])
_ROWS_BEYOND = np.geomspace(0.1, 10_000, 100)
# The relative error with which the nearest of those tails may miss a bin's count.
_MODEL_ERROR = 0.08
# How far the extrapolation reaches, in u.
_REACH = np.linspace(0, 3, 61)


def excess_over(queries: Queries, values: np.ndarray, bound: float, rows: RowCounts, fraction: float) -> float:
    """Return an estimate of the sum of `values - bound`, over the rows whose value exceeds `bound`.

    It takes one noised histogram, for `fraction` of the budget. A NaN counts nowhere.
    """
    bins = np.searchsorted(bound * _EDGES, np.nan_to_num(values), side="right") - 1
    counts = queries.counts(bins, len(_EDGES), share=fraction, max_rows=rows.limit).numpy()
    noise = rows.limit * queries.deviation(fraction)

    index, curvature, beyond = (axis.reshape(-1, 1) for axis in np.meshgrid(_INDICES, _CURVATURES, _ROWS_BEYOND))

    def rows_above(u: np.ndarray) -> np.ndarray:
        return beyond * np.exp(-index * u - curvature * u**2)

    expected = -np.diff(rows_above(np.log(_EDGES)), append=0)
    variance = noise**2 + np.abs(expected) + (_MODEL_ERROR * counts) ** 2
    misfit = ((counts - expected) ** 2 / variance + np.log(variance)).sum(1)
    posterior = softmax(np.where((expected >= 0).all(1), -misfit / 2, -np.inf))
    excess = bound * np.trapezoid(rows_above(_REACH) * np.exp(_REACH), _REACH)
    return float(posterior @ excess) * rows.total / rows.limited
