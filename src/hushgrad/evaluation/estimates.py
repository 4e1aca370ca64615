"""Estimates from noised sums, with intervals that allow for the noise and for the sampling of the units."""

import math
from typing import NamedTuple

CONFIDENCE = 0.95

# The standard normal quantile of a two-sided interval at that confidence.
_Z = 1.959963984540054
# A count must stand this many standard deviations above zero before anything is divided by it.
_MIN_COUNT_STDS = 3
# With less noise than that, fewer units than this still have no interval worth showing.
_MIN_UNITS = 5


class MetricEstimate(NamedTuple):
    """A noised metric and its 95% confidence interval.

    Attributes:
        value: The estimate, or None where the noise hides it. The interval is then the metric's whole range.
        low: The bottom of the interval.
        high: The top of the interval.
    """

    value: float | None
    low: float
    high: float


class NoisedValue(NamedTuple):
    """A noised sum or count, and the standard deviation of its noise."""

    value: float
    std: float

    @property
    def is_enough(self) -> bool:
        """Whether this count of units is large enough, and clear enough of its noise, to divide by."""
        return self.value > max(_MIN_COUNT_STDS * self.std, _MIN_UNITS)


def count_estimate(count: NoisedValue) -> MetricEstimate:
    """Estimate the number of units. It is a fact about this data set, so only the noise widens the interval."""
    margin = _Z * count.std
    return MetricEstimate(max(count.value, 0.0), max(count.value - margin, 0.0), max(count.value + margin, 0.0))


def mean_estimate(total: NoisedValue, count: NoisedValue) -> MetricEstimate:
    """Estimate the mean of values from -1 to 1, from their noised sum and their noised number.

    The interval holds each mean m for which `total - m count` is plausibly zero, as Wilson's does for a proportion
    and Fieller's for a ratio. Values with mean m have a variance of at most 1 - m^2, and averaging within a unit only
    lowers it. So the interval is tight for values that are right or wrong, and conservative otherwise.
    """
    size = count.value
    if not count.is_enough:
        return MetricEstimate(None, -1.0, 1.0)
    summed = min(max(total.value, -size), size)
    # The ends are the roots in m of `quadratic m^2 - 2 summed size m + constant`.
    quadratic = size**2 + _Z**2 * (size - count.std**2)
    constant = summed**2 - _Z**2 * (size + total.std**2)
    centre = summed * size / quadratic
    margin = math.sqrt(max(centre**2 - constant / quadratic, 0.0))
    mean = summed / size
    return clamped(mean, min(centre - margin, mean), max(centre + margin, mean), bounds=(-1.0, 1.0))


def clamped(value: float, low: float, high: float, *, bounds: tuple[float, float]) -> MetricEstimate:
    """Return the estimate within `bounds`. It has no value if its interval rules nothing out."""
    minimum, maximum = bounds
    value, low, high = (min(max(number, minimum), maximum) for number in (value, low, high))
    return MetricEstimate(None if (low, high) == bounds else value, low, high)
