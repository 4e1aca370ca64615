"""The mean, and the robust rules that know nothing of noise."""

import math

import numpy as np
import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.federated.aggregators.base import (
    Aggregate,
    Aggregator,
    Round,
    column_blocks,
    gram,
    shares_of,
    squared_distances,
    weighted_sum,
)


class Mean(Aggregator):
    """The weighted sum over a fixed divisor. An update that is not finite counts as zero."""

    name, is_sum, least_clients = "mean", True, 0

    def combine(self, round: Round) -> Aggregate:
        return _from_all(round, weighted_sum(round.updates, round.weights / round.divisor))


class Median(Aggregator):
    """Each coordinate's median."""

    name = "median"

    def combine(self, round: Round) -> Aggregate:
        return _from_all(round, _middle(round.updates, (len(round.updates) - 1) // 2))


class Trimming(Aggregator):
    """A rule that is told what share of a round's clients may be `faulty`. It always allows for one."""

    def __init__(self, *, faulty: float = 0.2) -> None:
        self.faulty = checks.number("faulty", faulty, "a share above 0 and below 0.5", lambda x: 0 < x < 0.5)

    def describe(self) -> str:
        return f"{self.name}:{self.faulty:g}"

    def _allowed_for(self, count: int) -> int:
        """Each further faulty client takes two more to outvote, which may leave room for fewer than the share."""
        wanted = max(1, math.floor(self.faulty * count + 1e-9))
        return max(0, min(wanted, (count - self.least_clients) // 2 + 1))


class TrimmedMean(Trimming):
    """Each coordinate's mean, without the `faulty` share of its highest values and that of its lowest."""

    name = "trimmed-mean"

    def combine(self, round: Round) -> Aggregate:
        return _from_all(round, _middle(round.updates, self._allowed_for(len(round.updates))))


class MultiKrum(Trimming):
    """The weighted mean of all but the f updates that lie furthest from their n - f - 2 nearest neighbours."""

    name, least_clients, most_clients = "multi-krum", 5, 4096

    def combine(self, round: Round) -> Aggregate:
        count = len(round.updates)
        faulty = self._allowed_for(count)
        distances = squared_distances(gram(round.updates)).fill_diagonal_(torch.inf)
        # By one neighbour alone the closest pair would always tie, and the order of arrival would decide.
        neighbours = min(count - 1, max(2, count - faulty - 2))
        scores = distances.topk(neighbours, largest=False).values.sum(1)
        kept = torch.zeros(count, dtype=torch.bool)
        kept[scores.topk(self._chosen(count, faulty), largest=False).indices] = True
        return Aggregate(weighted_sum(round.updates, shares_of(round.weights, kept)), kept)

    def _chosen(self, count: int, faulty: int) -> int:
        return count - faulty


class Krum(MultiKrum):
    """The one update that lies closest to its n - f - 2 nearest neighbours."""

    name = "krum"

    def _chosen(self, count: int, faulty: int) -> int:
        return 1


def _from_all(round: Round, value: Tensor) -> Aggregate:
    return Aggregate(value, torch.ones(len(round.updates), dtype=torch.bool))


def _middle(updates: Tensor, trimmed: int) -> Tensor:
    """Each coordinate's mean without its `trimmed` highest and lowest values."""
    left = len(updates) - 2 * trimmed
    return torch.cat([_sorted(block).narrow(0, trimmed, left).div(left).sum(0) for block in column_blocks(updates)])


def _sorted(block: Tensor) -> Tensor:
    # NumPy sorts with vector instructions and keeps no indices, which is several times quicker on a CPU.
    return torch.from_numpy(np.sort(block.numpy(), axis=0)) if block.is_cpu else block.sort(0).values
