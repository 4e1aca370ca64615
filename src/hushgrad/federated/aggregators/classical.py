"""The mean, and the classical Byzantine-robust rules, which know nothing of privacy noise."""

import math

import numpy as np
import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.federated.aggregators.base import (
    Aggregate,
    Aggregator,
    RoundUpdates,
    column_blocks,
    gram,
    normalise_kept,
    squared_distances,
    weighted_sum,
)


class Mean(Aggregator):
    """The weighted sum over a fixed divisor. An update that is not finite counts as zero."""

    name = "mean"
    is_sum = True
    min_clients = 0

    def combine(self, round: RoundUpdates) -> Aggregate:
        """Return the weighted sum over the round's divisor. Every update is kept."""
        return _keeping_all(round, weighted_sum(round.updates, round.weights / round.divisor))


class Median(Aggregator):
    """The coordinate-wise median of the updates."""

    name = "median"

    def combine(self, round: RoundUpdates) -> Aggregate:
        """Return each coordinate's median. Every update counts as kept."""
        return _keeping_all(round, _trimmed_mean(round.updates, (len(round.updates) - 1) // 2))


class TrimmingAggregator(Aggregator):
    """A rule that is told what fraction of a round's clients may be Byzantine (`faulty`). It always allows for one."""

    def __init__(self, *, faulty: float = 0.2) -> None:
        self.faulty = checks.number("faulty", faulty, "a fraction above 0 and below 0.5", lambda x: 0 < x < 0.5)

    def describe(self) -> str:
        """Return the name and the fraction, as `as_aggregator` reads them."""
        return f"{self.name}:{self.faulty:g}"

    def _byzantine_count(self, count: int) -> int:
        """Return how many of `count` clients are taken to be Byzantine.

        Each further one takes two more to outvote, which may leave room for fewer than the fraction.
        """
        wanted = max(1, math.floor(self.faulty * count + 1e-9))
        return max(0, min(wanted, (count - self.min_clients) // 2 + 1))


class TrimmedMean(TrimmingAggregator):
    """A Byzantine-robust aggregator: each coordinate's mean, without its highest and lowest values.

    Args:
        faulty: The fraction of a round's clients that may be Byzantine, above 0 and below 0.5. That many values, and
            at least one, are left out at each end.
    """

    name = "trimmed-mean"

    def combine(self, round: RoundUpdates) -> Aggregate:
        """Return each coordinate's trimmed mean. Every update counts as kept."""
        return _keeping_all(round, _trimmed_mean(round.updates, self._byzantine_count(len(round.updates))))


class MultiKrum(TrimmingAggregator):
    """A Byzantine-robust aggregator: the weighted mean of all but the f most isolated of the n updates.

    An update's score is the sum of its squared distances to its n - f - 2 nearest neighbours. A round needs 5 to 4,096
    clients.

    Args:
        faulty: The fraction of a round's clients that may be Byzantine, above 0 and below 0.5. It sets f, which is at
            least 1.
    """

    name = "multi-krum"
    min_clients = 5
    max_clients = 4096

    def combine(self, round: RoundUpdates) -> Aggregate:
        """Return the weighted mean of the updates with the lowest scores, and which those are."""
        count = len(round.updates)
        faulty = self._byzantine_count(count)
        distances = squared_distances(gram(round.updates)).fill_diagonal_(torch.inf)
        # By one neighbour alone the closest pair would always tie, and the order of arrival would decide.
        neighbours = min(count - 1, max(2, count - faulty - 2))
        scores = distances.topk(neighbours, largest=False).values.sum(1)
        kept = torch.zeros(count, dtype=torch.bool)
        kept[scores.topk(self._kept_count(count, faulty), largest=False).indices] = True
        return Aggregate(weighted_sum(round.updates, normalise_kept(round.weights, kept)), kept)

    def _kept_count(self, count: int, faulty: int) -> int:
        return count - faulty


class Krum(MultiKrum):
    """A Byzantine-robust aggregator: the one of the n updates that lies closest to its n - f - 2 nearest neighbours.

    A round needs 5 to 4,096 clients.

    Args:
        faulty: The fraction of a round's clients that may be Byzantine, above 0 and below 0.5. It sets f, which is at
            least 1.
    """

    name = "krum"

    def _kept_count(self, count: int, faulty: int) -> int:
        return 1


def _keeping_all(round: RoundUpdates, value: Tensor) -> Aggregate:
    return Aggregate(value, torch.ones(len(round.updates), dtype=torch.bool))


def _trimmed_mean(updates: Tensor, trimmed: int) -> Tensor:
    """Return each coordinate's mean without its `trimmed` highest and lowest values."""
    left = len(updates) - 2 * trimmed
    means = [_sorted(block).narrow(0, trimmed, left).div(left).sum(0) for block in column_blocks(updates)]
    return torch.cat(means)


def _sorted(block: Tensor) -> Tensor:
    # NumPy sorts with vector instructions and keeps no indices, which is several times quicker on a CPU.
    return torch.from_numpy(np.sort(block.numpy(), axis=0)) if block.is_cpu else block.sort(0).values
