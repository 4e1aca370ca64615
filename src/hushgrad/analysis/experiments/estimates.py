"""Means with confidence intervals, over seeds and over the units that they were scored on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

SIGNIFICANCE = 0.05
"""The probability that an interval misses the true value."""

# Fewer units often agree by chance, and their spread would then pass for certainty.
MIN_UNITS_FOR_INTERVAL = 10


@dataclass(frozen=True)
class IntervalEstimate:
    """A value with its 95% confidence interval. The ends are None if there is one seed, or too few units."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def sign(self) -> int:
        """+1 or -1 if the whole interval lies on that side of zero, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)

    def __neg__(self) -> "IntervalEstimate":
        if self.low is None or self.high is None:
            return IntervalEstimate(-self.value)
        return IntervalEstimate(-self.value, -self.high, -self.low)

    def within(self, lowest: float, highest: float) -> "IntervalEstimate":
        """Return a copy whose interval is cut to the values that are possible."""
        if self.low is None or self.high is None:
            return self
        return IntervalEstimate(self.value, max(self.low, lowest), min(self.high, highest))


def is_positive(estimate: IntervalEstimate | None) -> bool:
    """Return whether there is an estimate, and its whole interval lies above zero."""
    return estimate is not None and estimate.sign > 0


def over_seeds(values: Sequence[float] | np.ndarray) -> IntervalEstimate | None:
    """Return the mean of one figure from each run with Student's interval, or None if there is no run."""
    return interval(float(np.mean(values)), [_mean_variance(np.asarray(values))]) if len(values) else None


def over_seeds_and_units(
    values: np.ndarray,
    owners: np.ndarray,
    among: np.ndarray | None = None,
    *,
    minus_rest: bool = False,
    significance: float = SIGNIFICANCE,
) -> IntervalEstimate | None:
    """Return the mean of `values` (seeds, examples), with an interval for other seeds on another sample of units.

    The two variances are added. That counts their interaction twice, so the interval errs on the wide side.
    It is None if there is nothing to average, or a NaN among it.

    Args:
        owners: each example's unit. The examples of one unit are not independent, and are taken together.
        among: a mask of the examples to average.
        minus_rest: subtract the mean of the other examples.
    """
    inside = np.ones(len(owners), dtype=bool) if among is None else among
    sides = [(1, inside), (-1, ~inside)] if minus_rest else [(1, inside)]
    if not len(values) or not all(mask.any() and not np.isnan(values[:, mask]).any() for _, mask in sides):
        return None
    by_seed = np.zeros(len(values))
    by_example = values.mean(0)
    influence = np.zeros(len(owners))
    for sign, mask in sides:
        by_seed += sign * values[:, mask].mean(1)
        influence[mask] = sign * (by_example[mask] - by_example[mask].mean()) / mask.sum()
    of_units = _unit_variance(influence, owners, [owners[mask] for _, mask in sides])
    return interval(float(by_seed.mean()), [_mean_variance(by_seed), of_units], significance)


def over_units(values: np.ndarray, owners: np.ndarray, significance: float = SIGNIFICANCE) -> IntervalEstimate:
    """Return the mean of one run's `values`, with an interval for another sample of units alone."""
    influence = (values - values.mean()) / len(values)
    return interval(float(values.mean()), [_unit_variance(influence, owners, [owners])], significance)


def interval(
    value: float, variances: Sequence[tuple[float, int]], significance: float = SIGNIFICANCE
) -> IntervalEstimate:
    """Return `value` with Student's interval, from its variance's independent parts and their degrees of freedom."""
    total = sum(variance for variance, _ in variances)
    if not math.isfinite(total) or any(freedom < 1 for _, freedom in variances):
        return IntervalEstimate(value)
    if total == 0:
        return IntervalEstimate(value, value, value)
    # Welch and Satterthwaite's degrees of freedom.
    freedom = 1 / sum((variance / total) ** 2 / freedom for variance, freedom in variances)
    half = float(stdtrit(freedom, 1 - significance / 2)) * math.sqrt(total)
    return IntervalEstimate(value, value - half, value + half)


def product_of_means(of_sample_means: float, mean_product: float, count: int, fraction: float) -> float:
    """Return an unbiased estimate of the inner product of two population means, from one sample without replacement.

    The product of the sample's own means is too large by their covariance, which would pass for bias or agreement.

    Args:
        mean_product: the mean over the sample of each member's own product.
        count: the sample's members, two at least.
        fraction: the sample's size over the population's. At 1 the estimate is exact.
    """
    return of_sample_means - (1 - fraction) * (mean_product - of_sample_means) / (count - 1)


def _unit_variance(influence: np.ndarray, owners: np.ndarray, sides: list[np.ndarray]) -> tuple[float, int]:
    """Return a mean's variance over samples of units, and its degrees of freedom.

    `influence` is what each example adds to the mean's error. The side with the fewest units sets the degrees of
    freedom, of which too few have none.
    """
    freedom = min(int(np.count_nonzero(np.bincount(side))) for side in sides) - 1
    if freedom + 1 < MIN_UNITS_FOR_INTERVAL:
        return 0.0, 0
    return float(np.square(np.bincount(owners, influence)).sum()) * (freedom + 1) / freedom, freedom


def _mean_variance(values: np.ndarray) -> tuple[float, int]:
    variance = float(values.var(ddof=1)) / len(values) if len(values) > 1 else 0.0
    return variance, len(values) - 1
