"""All the figures of an evaluation as one vector of norm at most 1 for each example, and the way back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.training.intervals import Estimate, Noised, auc_estimate, count_estimate, mean_estimate
from hushgrad.training.metrics import Metric, Scores, scores_and_labels

UNITS, AUC = "units", "auc"

_BIN_RANGE = 8, 256
# Bins are even in asinh(log odds), out to log odds of 16: fine near the boundary, and wide where a model is sure.
_REACH = 3.5


def bins_for(size: int, noise_multiplier: float) -> int:
    """More bins hide fewer pairs and gather more noise. Their sum is least at this power of signal over noise."""
    least, most = _BIN_RANGE
    return min(most, max(least, round(0.3 * (size / noise_multiplier) ** (2 / 3))))


@dataclass(frozen=True, kw_only=True)
class Tallies:
    """A row for each group and one for the rest, then the histograms for the AUC.

    An example fills one row, with its centred metrics and a count of one, and one bin. Each of these entries
    has an equal part of the squared norm.

    Attributes:
        groups: how many are declared. An example's group is its tag, or with `by_class` its label.
        size: the number of units, if it is public.
        bins: of each class's histogram; 0 for no AUC.
    """

    metrics: Mapping[str, Metric]
    groups: int
    by_class: bool
    size: int | None
    bins: int
    scores: Scores | None

    @property
    def counted(self) -> bool:
        return bool(self.groups) or self.size is None

    @property
    def length(self) -> int:
        return self._table_length + 2 * self.bins

    @property
    def _table_length(self) -> int:
        return (self.groups + 1) * (len(self.metrics) + self.counted)

    @cached_property
    def _scale(self) -> float:
        return 1 / math.sqrt(len(self.metrics) + self.counted + bool(self.bins))

    def vector(self, model: nn.Module, example: Any, tag: Tensor) -> Tensor:
        entries = [metric.centred(model, example).to(tag.device) for metric in self.metrics.values()]
        histograms = []
        if self.by_class or self.bins:
            scores, label = scores_and_labels(model, example, self.scores)
            label = label.long()
            if self.by_class:
                tag = torch.where((label >= 0) & (label < self.groups), label, self.groups)
            if self.bins:
                histograms = [_one_hot(label * self.bins + self._bin(scores, label), 2 * self.bins)]
        row = torch.cat([*entries, torch.ones_like(entries[0])] if self.counted else entries)
        table = _one_hot(tag, self.groups + 1)[:, None] * row
        return torch.cat([table.flatten(), *histograms]) * self._scale

    def _bin(self, scores: Tensor, label: Tensor) -> Tensor:
        margin = scores[:, 1].float() - scores[:, 0].float()
        margin = torch.where(margin.isnan(), (1 - 2 * label) * math.inf, margin)
        return ((margin.asinh() / _REACH + 1) * (self.bins / 2)).clamp(0, self.bins - 1).long()

    def read(self, total: Tensor, deviation: float) -> tuple[dict[str, Estimate], list[dict[str, Estimate]]]:
        """The estimates overall and for each group, from the sum of the vectors and the noise on each element."""
        values, deviation = total.numpy() / self._scale, deviation / self._scale
        table = values[: self._table_length].reshape(self.groups + 1, -1)
        overall = self._row(table.sum(0), deviation * math.sqrt(len(table)), self.size)
        if self.bins:
            negatives, positives = values[self._table_length :].reshape(2, -1)
            overall[AUC] = auc_estimate(negatives, positives, deviation)
        return overall, [self._row(row, deviation, None) for row in table[:-1]]

    def _row(self, sums: np.ndarray, deviation: float, size: int | None) -> dict[str, Estimate]:
        count = Noised(float(sums[-1]), deviation) if size is None else Noised(size, 0.0)
        estimates = {UNITS: count_estimate(count)}
        for (name, metric), total in zip(self.metrics.items(), sums.tolist(), strict=False):
            mean, low, high = mean_estimate(Noised(total, deviation), count)
            value = None if mean is None else metric.uncentred(mean)
            estimates[name] = Estimate(value, metric.uncentred(low), metric.uncentred(high))
        return estimates


def _one_hot(place: Tensor, length: int) -> Tensor:
    return (torch.arange(length, device=place.device) == place).float()
