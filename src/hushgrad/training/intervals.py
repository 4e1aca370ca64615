"""Estimates from noised sums, with intervals that allow for the noise and for the sampling of the units."""

import math
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
_DEVIATIONS = 1.959963984540054
# A count must stand this many deviations above zero before anything is divided by it.
_LEAST_COUNT = 3


class Estimate(NamedTuple):
    """A figure and its 95% interval. With too few units to tell, `value` is None and the interval is the range."""

    value: float | None
    low: float
    high: float


class Noised(NamedTuple):
    value: float
    deviation: float


def count_estimate(count: Noised) -> Estimate:
    """The number of units in this data set, so only the noise widens the interval."""
    reach = _DEVIATIONS * count.deviation
    return Estimate(max(count.value, 0.0), max(count.value - reach, 0.0), max(count.value + reach, 0.0))


def mean_estimate(total: Noised, count: Noised) -> Estimate:
    """The mean of figures from -1 to 1, from their sum and their number.

    The interval holds each mean m for which `total - m count` is within reach of zero, as Wilson's does for a
    proportion and Fieller's for a ratio. Figures with mean m have a variance of at most 1 - m^2, and averaging
    within a unit only lowers it. So the interval is tight for figures that are right or wrong, and cautious otherwise.
    """
    size = count.value
    if size <= _LEAST_COUNT * count.deviation:
        return Estimate(None, -1.0, 1.0)
    summed = min(max(total.value, -size), size)
    square = size**2 + _DEVIATIONS**2 * (size - count.deviation**2)
    constant = summed**2 - _DEVIATIONS**2 * (size + total.deviation**2)
    centre = summed * size / square
    reach = math.sqrt(max(centre**2 - constant / square, 0.0))
    mean = summed / size
    return _within(-1.0, 1.0, mean, min(centre - reach, mean), max(centre + reach, mean))


def auc_estimate(negatives: np.ndarray, positives: np.ndarray, deviation: float) -> Estimate:
    """The chance that a positive outranks a negative, from each class's noised histogram of scores."""
    sizes = float(negatives.sum()), float(positives.sum())
    if min(sizes) <= _LEAST_COUNT * deviation * math.sqrt(len(negatives)):
        return Estimate(None, 0.0, 1.0)
    negatives, positives = negatives / sizes[0], positives / sizes[1]
    below, above = negatives.cumsum() - negatives / 2, 1 - positives.cumsum() + positives / 2
    auc = float(positives @ below)
    slopes = np.concatenate([(above - auc) / sizes[0], (below - auc) / sizes[1]])
    noise = deviation * float(np.linalg.norm(slopes))
    # Its sampling variance is at most that of a proportion among as many units as the smaller class has.
    fewer = min(sizes)
    _, low, high = mean_estimate(Noised((2 * auc - 1) * fewer, 2 * noise * fewer), Noised(fewer, 0.0))
    # Pairs within one bin count as half right, and could be all right or all wrong.
    unseen = max(float(positives @ negatives), 0.0) / 2
    return _within(0.0, 1.0, auc, (low + 1) / 2 - unseen, (high + 1) / 2 + unseen)


def _within(least: float, most: float, value: float, low: float, high: float) -> Estimate:
    """An interval that rules nothing out gives no estimate."""
    value, low, high = (min(max(figure, least), most) for figure in (value, low, high))
    return Estimate(None if (low, high) == (least, most) else value, low, high)
