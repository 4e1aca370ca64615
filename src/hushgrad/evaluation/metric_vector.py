"""All the metrics of a private evaluation as one vector for each example, and the estimates from its noised sum.

The vector's L2 norm is at most 1, so one Gaussian release covers every metric and group. Everything that is read from
the noised sum is post-processing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.aliases import Batch
from hushgrad.evaluation.estimates import MetricEstimate, NoisedValue, count_estimate, mean_estimate
from hushgrad.evaluation.metrics import Metric, ScoreFunction, scores_and_labels
from hushgrad.evaluation.score_histogram import CalibrationBand, ScoreHistogram, encoded

UNITS = "units"
ACCURACY = "accuracy"
AUC = "auc"

# The histogram's part of the squared norm: where it also gives the counts and the accuracy, and where it does not.
_SHARE_IF_BY_CLASS = 0.85
_SHARE_BESIDE_GROUPS = 0.5

Estimates = dict[str, MetricEstimate]
_Sums = dict[str, NoisedValue]


@dataclass(frozen=True, kw_only=True)
class MetricVector:
    """The layout of the vector: a table with a row for each group and one for all others, then a histogram of scores.

    An example fills one row, with its normalised metrics and a count of one, which have equal parts of the table's
    squared norm. Unless the groups are given by tags, the histogram has each class's count and accuracy already. The
    table then has a row for each of the two classes, with only the other metrics.

    Attributes:
        metrics: The metrics by name. With `bins`, the one named "accuracy" must be that of `scores`.
        groups: How many groups are declared.
        by_class: Whether an example's group is its label. Otherwise it is the example's tag.
        size: The number of units, if it is public.
        bins: The even number of bins of each class's histogram, or 0 for no AUC.
        scores: How to read class scores and labels from a batch, unless it is (x, y).
    """

    metrics: Mapping[str, Metric]
    groups: int
    by_class: bool
    size: int | None
    bins: int
    scores: ScoreFunction | None

    @property
    def columns(self) -> list[str]:
        """The names of a row's entries, of which "units" is the count. An overall size that is public needs none."""
        if self._counts_from_histogram:
            return [name for name in self.metrics if name != ACCURACY]
        return [*self.metrics, UNITS] if self.groups or self.size is None else list(self.metrics)

    @property
    def length(self) -> int:
        """The number of elements in the vector."""
        return self._table_length + 2 * self.bins

    @property
    def _counts_from_histogram(self) -> bool:
        return self.bins > 0 and (self.by_class or not self.groups)

    @property
    def _rows(self) -> int:
        return 2 if self._counts_from_histogram else self.groups + 1

    @property
    def _table_length(self) -> int:
        return self._rows * len(self.columns)

    @cached_property
    def _histogram_share(self) -> float:
        if not self.bins:
            return 0.0
        if not self.columns:
            return 1.0
        return _SHARE_IF_BY_CLASS if self._counts_from_histogram else _SHARE_BESIDE_GROUPS

    @property
    def _entry_scale(self) -> float:
        return math.sqrt((1 - self._histogram_share) / len(self.columns))

    def vector(self, model: nn.Module, example: Batch, tag: Tensor) -> Tensor:
        """Return the vector of a batch of one example, whose `tag` is the index of its group."""
        parts = []
        row = tag
        if self.by_class or self.bins:
            scores, label = scores_and_labels(model, example, self.scores)
            label = label.long()
            if self._counts_from_histogram:
                row = label
            elif self.by_class:
                row = torch.where((label >= 0) & (label < self.groups), label, self.groups)
            if self.bins:
                parts.append(encoded(scores, label, self.bins) * math.sqrt(self._histogram_share))
        if self.columns:
            entries = [
                torch.ones_like(tag) if name == UNITS else self.metrics[name].normalised(model, example).to(tag.device)
                for name in self.columns
            ]
            in_row = torch.arange(self._rows, device=tag.device) == row
            parts.insert(0, (in_row[:, None] * torch.cat(entries)).flatten() * self._entry_scale)
        return torch.cat(parts)

    def read(self, total: Tensor, noise_std: float) -> tuple[Estimates, list[Estimates]]:
        """Return the overall estimates by name, and the same for each declared group.

        Args:
            total: The noised sum of the vectors.
            noise_std: The standard deviation of the noise on each of its elements.
        """
        shape = self._rows, len(self.columns)
        rows = [self._named(row, noise_std) for row in total[: self._table_length].numpy().reshape(shape)]
        histogram = self._histogram(total, noise_std) if self.bins else None
        if histogram is not None and self._counts_from_histogram:
            for label, row in enumerate(rows):
                row[UNITS] = histogram.size(label)
                row[ACCURACY] = histogram.right_less_wrong(label)

        summed = {name: _sum_of([row[name] for row in rows]) for name in rows[0]}
        # The histogram leaves out an example whose label is no class, so its sums are divided by its own count.
        if self.size is not None and not self._counts_from_histogram:
            summed[UNITS] = NoisedValue(self.size, 0.0)
        overall = self._estimates(summed)
        if self.size is not None:
            overall[UNITS] = count_estimate(NoisedValue(self.size, 0.0))
        if histogram is not None:
            overall[AUC] = histogram.auc()
        return overall, [self._estimates(row) for row in rows[: self.groups]]

    def calibration(self, total: Tensor, noise_std: float, threshold: float = 0.5) -> tuple[CalibrationBand, ...]:
        """Return the calibration table, if there is a histogram. Equal scores stand for the probability `threshold`."""
        return self._histogram(total, noise_std).calibration(threshold) if self.bins else ()

    def _histogram(self, total: Tensor, noise_std: float) -> ScoreHistogram:
        scale = math.sqrt(self._histogram_share)
        return ScoreHistogram.decoded(total[self._table_length :].numpy() / scale, noise_std / scale)

    def _named(self, row: np.ndarray, noise_std: float) -> _Sums:
        return {
            name: NoisedValue(value / self._entry_scale, noise_std / self._entry_scale)
            for name, value in zip(self.columns, row.tolist(), strict=True)
        }

    def _estimates(self, sums: _Sums) -> Estimates:
        estimates = {UNITS: count_estimate(sums[UNITS])}
        for name, metric in self.metrics.items():
            mean, low, high = mean_estimate(sums[name], sums[UNITS])
            value = None if mean is None else metric.denormalised(mean)
            estimates[name] = MetricEstimate(value, metric.denormalised(low), metric.denormalised(high))
        return estimates


def _sum_of(parts: Sequence[NoisedValue]) -> NoisedValue:
    """Return the sum of values whose noise is independent."""
    return NoisedValue(sum(part.value for part in parts), math.hypot(*(part.std for part in parts)))
