"""What every calibration rests on: noised counts of the labelled rows, and a prior on how far to trust a model.

Calibration is for rows, though units are what is protected. It multiplies the scores by a scale: at 0 the model
predicts the same for every row, and at 1 it is as trained.
"""

import math
from typing import NamedTuple

import numpy as np

from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.table_predictions import Calibration

# Parts of the budget that is left at each point.
_BOUND_PART = 0.08
_LIMITED_PART = 0.03
_ALL_PART = 0.07
# How many times the noise of a count that takes the whole of calibration's budget a limited total should be.
_WANTED_RESOLUTION = 200

# The scale stays above zero, so that even a model that is shrunk to the mean keeps its ranking.
MIN_SCALE = 0.01
# Above this probability of being worse than a constant, a model is unreliable.
_MAX_RISK = 0.05
# The relative standard deviation of an estimate of how much better a model looks on its own training rows.
OPTIMISM_ERROR = 0.35
# Noise and clipping make a classifier too sure of itself, so its best scale is usually below 1.
TYPICAL_CLASSIFIER_SCALE = 0.7
# The prior: a model either learned next to nothing, or needs the usual scale up to a factor of about two.
_USELESS_PROBABILITY = 0.25
_USELESS_SCALE = 0.15
_LOG_SCALE_STD = 0.55


class RowCounts(NamedTuple):
    """Noised counts of the rows that have a label.

    Attributes:
        total: Their number.
        noise: The standard deviation of `total`.
        per_unit: Their mean number for a unit, and at least 1.
        limit: How many of a unit's rows to count in a query that only steers the fit. More would drown it in noise.
        limited: Their number with at most `limit` for a unit.
    """

    total: float
    noise: float
    per_unit: float
    limit: float
    limited: float


def count_rows(queries: Queries, labelled: np.ndarray) -> RowCounts:
    """Return noised counts of the rows for which `labelled` is true."""

    def count(limit: float, part: float) -> tuple[float, float]:
        fraction = queries.left * part
        rows = queries.counts(np.where(labelled, 0, -1), 1, share=fraction, max_rows=limit).item()
        return rows, limit * queries.deviation(fraction)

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


class CalibrationFit(NamedTuple):
    """A calibration, and whether the calibrated model is very likely better than the best constant."""

    calibration: Calibration
    reliable: bool


def log_prior(scales: np.ndarray, usual: float) -> np.ndarray:
    """Return the log density of the best scale, before any evidence. A useful model's is about `usual`."""
    # These densities are written out, as importing scipy.stats would add half a second to every run.
    half_normal = 0.5 * np.log(2 / np.pi) - (scales / _USELESS_SCALE) ** 2 / 2 - np.log(_USELESS_SCALE)
    ratios = np.where(scales > 0, scales / usual, 1.0)
    log_normal = -(np.log(ratios) ** 2) / (2 * _LOG_SCALE_STD**2) - np.log(_LOG_SCALE_STD * ratios * np.sqrt(2 * np.pi))
    useless = math.log(_USELESS_PROBABILITY) + half_normal
    useful = math.log(1 - _USELESS_PROBABILITY) + np.where(scales > 0, log_normal - np.log(usual), -np.inf)
    return np.logaddexp(useless, useful)


def shrunk(scale: float, risk: float) -> tuple[float, bool]:
    """Return the scale to use, and whether it is reliable. `risk` is the probability that a constant beats `scale`."""
    reliable = risk <= _MAX_RISK
    return max(scale if reliable else scale * (1 - risk) ** 2, MIN_SCALE), reliable
