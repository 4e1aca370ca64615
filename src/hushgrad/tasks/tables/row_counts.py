"""How many labelled rows a table's units have. Calibration is for rows, though units are what is protected."""

from typing import NamedTuple

import numpy as np

from hushgrad.mechanism.queries import Queries

# Parts of the budget that is left at each point.
_BOUND_PART = 0.08
_LIMITED_PART = 0.03
_ALL_PART = 0.07
# How many times the noise of a count that takes the whole of calibration's budget a limited total should be.
_WANTED_RESOLUTION = 200


class RowCounts(NamedTuple):
    """Noised counts of the rows that have a label.

    Attributes:
        total, noise: their number, and its standard deviation.
        per_unit: their mean number for a unit, and at least 1.
        limit: how many of a unit's rows to count in a query that only steers the fit. More would drown it in noise.
        limited: their number with at most `limit` for a unit.
    """

    total: float
    noise: float
    per_unit: float
    limit: float
    limited: float


def count_rows(queries: Queries, labelled: np.ndarray) -> RowCounts:
    """Count the rows for which `labelled` is true."""

    def count(limit: float, part: float) -> tuple[float, float]:
        share = queries.left * part
        rows = queries.counts(np.where(labelled, 0, -1), 1, share=share, max_rows=limit).item()
        return rows, limit * queries.deviation(share)

    affordable = queries.size / _WANTED_RESOLUTION / queries.deviation(queries.left)
    max_rows = 1.0
    if queries.has_units:
        ones = labelled[:, None].astype(float)
        max_rows = queries.bound_for_totals(ones.__getitem__, smallest=1, share=queries.left * _BOUND_PART)
    limit = float(np.clip(affordable, 1, max_rows))
    limited, noise = count(limit, _LIMITED_PART)
    if limit == 1 or limited < queries.size:
        limited = queries.size_or(limited, noise)
    total = limited
    if limit < max_rows:
        total, noise = count(max_rows, _ALL_PART)
        total = max(total, limited)
    elif limited == queries.size:
        noise = 0.0
    return RowCounts(total, noise, max(total / queries.size, 1.0), limit, limited)
