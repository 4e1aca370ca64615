"""All the metrics of a private evaluation as one vector for each example, and the estimates from its noised sum.

The vector's L2 norm is at most 1, so one Gaussian release covers every metric and group. Everything that is read from
the noised sum is post-processing. The confidence intervals allow for the noise and for the sampling of the units.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.aliases import Batch
from hushgrad.evaluation.metrics import Metric, ScoreFunction, scores_and_labels

UNITS = "units"
AUC = "auc"
CONFIDENCE = 0.95

# The standard normal quantile of a two-sided interval at that confidence.
_Z = 1.959963984540054
# A count must stand this many standard deviations above zero before anything is divided by it.
_MIN_COUNT_STDS = 3

_MIN_BINS = 8
_MAX_BINS = 256
# Bins are even in asinh(log odds), out to log odds of 16: fine near the boundary, and wide where a model is sure.
_MAX_ASINH_LOG_ODDS = 3.5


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


def auc_bin_count(size: int, noise_multiplier: float) -> int:
    """Return the number of histogram bins that gives the best AUC for `size` units.

    More bins leave fewer pairs unordered, but gather more noise. The sum of the two errors is least when the bins
    grow as the 2/3 power of signal over noise.
    """
    bins = round(0.3 * (size / noise_multiplier) ** (2 / 3))
    return min(_MAX_BINS, max(_MIN_BINS, bins))


@dataclass(frozen=True, kw_only=True)
class MetricVector:
    """The layout of the vector: a row for each group and one for all others, then two histograms for the AUC.

    An example fills one row, with its normalised metrics and a count of one, and one bin of its class's histogram.
    Each of these entries has an equal part of the squared norm.

    Attributes:
        metrics: The metrics by name.
        groups: How many groups are declared.
        by_class: Whether an example's group is its label. Otherwise it is the example's tag.
        size: The number of units, if it is public.
        bins: The bins of each class's histogram, or 0 for no AUC.
        scores: How to read class scores and labels from a batch, unless it is (x, y).
    """

    metrics: Mapping[str, Metric]
    groups: int
    by_class: bool
    size: int | None
    bins: int
    scores: ScoreFunction | None

    @property
    def has_count(self) -> bool:
        """Whether each row ends with a count. Only an overall size that is public needs none."""
        return self.groups > 0 or self.size is None

    @property
    def length(self) -> int:
        """The number of elements in the vector."""
        return self._table_length + 2 * self.bins

    @property
    def _row_length(self) -> int:
        return len(self.metrics) + int(self.has_count)

    @property
    def _table_length(self) -> int:
        return (self.groups + 1) * self._row_length

    @cached_property
    def _scale(self) -> float:
        entries = self._row_length + 1 if self.bins else self._row_length
        return 1 / math.sqrt(entries)

    def vector(self, model: nn.Module, example: Batch, tag: Tensor) -> Tensor:
        """Return the vector of a batch of one example, whose `tag` is the index of its group."""
        entries = [metric.normalised(model, example).to(tag.device) for metric in self.metrics.values()]
        if self.has_count:
            entries.append(torch.ones_like(entries[0]))
        histograms = []
        if self.by_class or self.bins:
            scores, label = scores_and_labels(model, example, self.scores)
            label = label.long()
            if self.by_class:
                tag = torch.where((label >= 0) & (label < self.groups), label, self.groups)
            if self.bins:
                histograms = [_one_hot(label * self.bins + self._bin(scores, label), 2 * self.bins)]
        table = _one_hot(tag, self.groups + 1)[:, None] * torch.cat(entries)
        return torch.cat([table.flatten(), *histograms]) * self._scale

    def _bin(self, scores: Tensor, label: Tensor) -> Tensor:
        log_odds = scores[:, 1].float() - scores[:, 0].float()
        # NaN counts as sure of the wrong class.
        log_odds = torch.where(log_odds.isnan(), (1 - 2 * label) * math.inf, log_odds)
        position = (log_odds.asinh() / _MAX_ASINH_LOG_ODDS + 1) * (self.bins / 2)
        return position.clamp(0, self.bins - 1).long()

    def read(
        self, total: Tensor, noise_std: float
    ) -> tuple[dict[str, MetricEstimate], list[dict[str, MetricEstimate]]]:
        """Return the overall estimates by name, and the same for each declared group.

        Args:
            total: The noised sum of the vectors.
            noise_std: The standard deviation of the noise on each of its elements.
        """
        values = total.numpy() / self._scale
        std = noise_std / self._scale
        table = values[: self._table_length].reshape(self.groups + 1, -1)
        overall = self._read_row(table.sum(0), std * math.sqrt(len(table)), self.size)
        if self.bins:
            negatives, positives = values[self._table_length :].reshape(2, -1)
            overall[AUC] = auc_estimate(negatives, positives, std)
        return overall, [self._read_row(row, std, None) for row in table[:-1]]

    def _read_row(self, sums: np.ndarray, std: float, size: int | None) -> dict[str, MetricEstimate]:
        count = NoisedValue(float(sums[-1]), std) if size is None else NoisedValue(size, 0.0)
        estimates = {UNITS: count_estimate(count)}
        for (name, metric), total in zip(self.metrics.items(), sums.tolist(), strict=False):
            mean, low, high = mean_estimate(NoisedValue(total, std), count)
            value = None if mean is None else metric.denormalised(mean)
            estimates[name] = MetricEstimate(value, metric.denormalised(low), metric.denormalised(high))
        return estimates


def _one_hot(index: Tensor, length: int) -> Tensor:
    return (torch.arange(length, device=index.device) == index).float()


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
    if size <= _MIN_COUNT_STDS * count.std:
        return MetricEstimate(None, -1.0, 1.0)
    summed = min(max(total.value, -size), size)
    # The ends are the roots in m of `quadratic m^2 - 2 summed size m + constant`.
    quadratic = size**2 + _Z**2 * (size - count.std**2)
    constant = summed**2 - _Z**2 * (size + total.std**2)
    centre = summed * size / quadratic
    margin = math.sqrt(max(centre**2 - constant / quadratic, 0.0))
    mean = summed / size
    return _clamped(mean, min(centre - margin, mean), max(centre + margin, mean), bounds=(-1.0, 1.0))


def auc_estimate(negatives: np.ndarray, positives: np.ndarray, noise_std: float) -> MetricEstimate:
    """Estimate the probability that a positive outranks a negative, from each class's noised histogram of scores."""
    negative_count = float(negatives.sum())
    positive_count = float(positives.sum())
    smaller_count = min(negative_count, positive_count)
    if smaller_count <= _MIN_COUNT_STDS * noise_std * math.sqrt(len(negatives)):
        return MetricEstimate(None, 0.0, 1.0)
    negatives = negatives / negative_count
    positives = positives / positive_count
    negatives_below = negatives.cumsum() - negatives / 2
    positives_above = 1 - positives.cumsum() + positives / 2
    auc = float(positives @ negatives_below)
    # The delta method gives the noise on the AUC, from its slope in each bin's count.
    slopes = np.concatenate([(positives_above - auc) / negative_count, (negatives_below - auc) / positive_count])
    auc_std = noise_std * float(np.linalg.norm(slopes))
    # Its sampling variance is at most that of a proportion among as many units as the smaller class has.
    total = NoisedValue((2 * auc - 1) * smaller_count, 2 * auc_std * smaller_count)
    _, low, high = mean_estimate(total, NoisedValue(smaller_count, 0.0))
    # Pairs within one bin count as half right, and could be all right or all wrong.
    unordered = max(float(positives @ negatives), 0.0) / 2
    return _clamped(auc, (low + 1) / 2 - unordered, (high + 1) / 2 + unordered, bounds=(0.0, 1.0))


def _clamped(value: float, low: float, high: float, *, bounds: tuple[float, float]) -> MetricEstimate:
    """Return the estimate within `bounds`. It has no value if its interval rules nothing out."""
    minimum, maximum = bounds
    value, low, high = (min(max(number, minimum), maximum) for number in (value, low, high))
    return MetricEstimate(None if (low, high) == bounds else value, low, high)
