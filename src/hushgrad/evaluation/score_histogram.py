"""A binary classifier's noised histogram of scores by class, and the AUC and calibration table that follow from it.

An example is not counted in its bin alone. Its bin is encoded as a vector of norm 1 that is close to its neighbours'
vectors, and the histogram is decoded from the noised sum of those: a matrix mechanism. Single bins come out noisier
than plain counts would. But a sum over the bins with smooth weights, such as the AUC, comes out several times more
exact, and its noise does not grow with the number of bins.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit, ndtr
from torch import Tensor

from hushgrad.evaluation.estimates import CONFIDENCE, MetricEstimate, NoisedValue, clamped, mean_estimate

_MIN_BINS = 8
_MAX_BINS = 256
# Bins are even in asinh(log odds), out to log odds of 16: fine near the boundary, and wide where a model is sure.
_MAX_ASINH_LOG_ODDS = 3.5
# The inner product of two bins' vectors falls by a factor of e over this fraction of the bins.
_CORRELATION_LENGTH = 0.2
# The part of a vector's squared norm that says on which side of the decision threshold it lies, for the accuracy.
_SIDE_SHARE = 0.2
# The variance of an example's rank among the other class is taken as at least this fraction of its largest possible.
# That is its value for a model that learned nothing, and about what Hanley and McNeil's formula gives for any other.
_MIN_RANK_VARIANCE = 1 / 3
_CALIBRATION_BANDS = 5


class CalibrationBand(NamedTuple):
    """The units whose predicted probability of the second class is from `low` to `high`, all estimated with noise.

    Attributes:
        low: The band's least probability.
        high: Its greatest.
        units: About how many units it holds.
        predicted: About their mean predicted probability.
        observed: How often they have the second class, with a 95% confidence interval.
    """

    low: float
    high: float
    units: float
    predicted: float
    observed: MetricEstimate


def auc_bin_count(size: int, noise_multiplier: float) -> int:
    """Return the even number of bins that gives the narrowest interval for the AUC of `size` units.

    More bins leave fewer pairs unordered, but the product of the two classes' noise grows with them.
    """
    bins = 2 * round(math.sqrt(size / noise_multiplier))
    return min(_MAX_BINS, max(_MIN_BINS, bins))


def encoded(scores: Tensor, label: Tensor, bins: int) -> Tensor:
    """Return one example's vector of length 2 `bins`: its bin's encoding, in its class's half.

    The norm is 1, or 0 if the label is neither 0 nor 1.
    """
    log_odds = scores[:, 1].float() - scores[:, 0].float()
    # NaN counts as sure of the wrong class.
    log_odds = torch.where(log_odds.isnan(), (1 - 2 * label) * math.inf, log_odds)
    edges = torch.tensor(_edges(bins)[1:-1], dtype=torch.float32, device=label.device)
    encodings = torch.tensor(_encodings(bins), dtype=torch.float32, device=label.device)
    of_class = torch.arange(2, device=label.device) == label
    return (of_class[:, None] * encodings[(log_odds > edges).sum(0, keepdim=True)]).flatten()


def _edges(bins: int) -> np.ndarray:
    """Return the bins' edges in log odds. The middle one is exactly 0, and the outer bins go on without end."""
    return np.sinh(_MAX_ASINH_LOG_ODDS * (2 * np.arange(bins + 1) / bins - 1))


def _sides(bins: int) -> np.ndarray:
    """Return -1 for each bin in which the first class is decided on, and 1 for the others."""
    return np.repeat([-1.0, 1.0], bins // 2)


@cache
def _encodings(bins: int) -> np.ndarray:
    """Return a row of norm 1 for each bin: a factor of the matrix of the inner products that are wanted."""
    positions = np.arange(bins) / bins
    nearness = np.exp(-np.abs(positions[:, None] - positions) / _CORRELATION_LENGTH)
    same_side = _sides(bins)[:, None] == _sides(bins)
    return np.linalg.cholesky((1 - _SIDE_SHARE) * nearness + _SIDE_SHARE * same_side)


@dataclass(frozen=True)
class ScoreHistogram:
    """Unbiased estimates of each class's count in each bin. They may be negative.

    Attributes:
        counts: Of shape (2, bins), with the negative class first.
        covariance: That of the noise on one class's counts. The two classes' noise is independent.
    """

    counts: np.ndarray
    covariance: np.ndarray

    @classmethod
    def decoded(cls, total: np.ndarray, noise_std: float) -> "ScoreHistogram":
        """Return the histogram from a sum of `encoded` vectors, each of whose elements has noise of `noise_std`."""
        halves = total.reshape(2, -1)
        decoder = np.linalg.inv(_encodings(halves.shape[1]))
        return cls(halves @ decoder, noise_std**2 * decoder.T @ decoder)

    def size(self, label: int) -> NoisedValue:
        """Return the number of units of one class."""
        return self._weighted_sum(label, np.ones(self._bins))

    def right_less_wrong(self, label: int) -> NoisedValue:
        """Return how many of one class are classified correctly, less how many are not."""
        return self._weighted_sum(label, (2 * label - 1) * _sides(self._bins))

    @property
    def _bins(self) -> int:
        return self.counts.shape[1]

    def _weighted_sum(self, label: int, weights: np.ndarray) -> NoisedValue:
        return NoisedValue(float(weights @ self.counts[label]), math.sqrt(weights @ self.covariance @ weights))

    def auc(self) -> MetricEstimate:
        """Estimate the probability that a positive outranks a negative.

        The interval holds each AUC from which the estimate is plausibly as far as it is, given the noise, the sampling
        of the units, and the bias of counting the pairs within a bin as half right.
        """
        if not (self.size(0).is_enough and self.size(1).is_enough):
            return MetricEstimate(None, 0.0, 1.0)
        sizes = self.counts.sum(1)
        fractions = self.counts / sizes[:, None]
        negatives, positives = fractions
        # For each class and bin, the fraction of the other class with which an example there is in the right order.
        ranks = np.array([1 - positives.cumsum() + positives / 2, negatives.cumsum() - negatives / 2])
        estimate = float(np.clip(positives @ ranks[1], 0, 1))
        effective_size = _effective_size(fractions, ranks, sizes, estimate)
        bias = self._binning_bias(fractions)

        def plausibility(auc: float) -> float:
            """The p-value of `auc` under the worst bias, less the significance."""
            slopes = (ranks - auc) / sizes[:, None]
            noise_variance = np.einsum("ci,ij,cj", slopes, self.covariance, slopes)
            std = math.sqrt(noise_variance + auc * (1 - auc) / effective_size)
            distance = abs(estimate - auc)
            return ndtr((bias - distance) / std) + ndtr((-bias - distance) / std) - (1 - CONFIDENCE)

        low, high = (end if plausibility(end) >= 0 else brentq(plausibility, estimate, end) for end in (0.0, 1.0))
        return clamped(estimate, low, high, bounds=(0.0, 1.0))

    def _binning_bias(self, fractions: np.ndarray) -> float:
        """Return an allowance for the pairs of a positive and a negative that share a bin, and so count as half right.

        Where the bins are too coarse for the scores, those pairs could be all right or all wrong. That shows as a bin
        that holds half of the scores, or has an empty neighbour, and it gets the whole allowance. Elsewhere the scores
        are taken to be no rougher within a bin than between bins, and the allowance shrinks in proportion.
        """
        negatives, positives = fractions.clip(0, 1)
        both = self.counts.sum(0)
        padded = np.pad(both, 1)
        drop = both - np.minimum(padded[:-2], padded[2:])
        # Between neighbours, the noise makes a drop of about this size by itself.
        noise = 2 * np.sqrt(self.covariance.diagonal())
        roughness = np.maximum((drop - noise) / both.clip(1), negatives + positives).clip(0, 1)
        return float((negatives * positives) @ roughness) / 2

    def calibration(self, threshold: float) -> tuple[CalibrationBand, ...]:
        """Return up to five bands of about equal size, or none if the noise hides them.

        `threshold` is the probability of the second class that equal scores stand for.
        """
        both = self.counts.sum(0)
        log_odds = _edges(self._bins) + math.log(threshold / (1 - threshold))
        centres = expit((log_odds[1:] + log_odds[:-1]) / 2)
        edges = np.array([0, *expit(log_odds[1:-1]), 1])
        below = np.array([0, *both.cumsum()])
        for count in range(_CALIBRATION_BANDS, 1, -1):
            wanted = both.sum() * np.arange(1, count) / count
            cuts = sorted({0, *np.abs(below[:, None] - wanted).argmin(0).tolist(), self._bins})
            bands = [self._band(start, end, edges, centres) for start, end in pairwise(cuts)]
            if len(bands) > 1 and all(band.observed.value is not None for band in bands):
                return tuple(bands)
        return ()

    def _band(self, start: int, end: int, edges: np.ndarray, centres: np.ndarray) -> CalibrationBand:
        inside = np.zeros(self._bins)
        inside[start:end] = 1
        negatives, positives = (self._weighted_sum(label, inside) for label in (0, 1))
        std = math.hypot(negatives.std, positives.std)
        units = positives.value + negatives.value
        difference = mean_estimate(NoisedValue(positives.value - negatives.value, std), NoisedValue(units, std))
        value = None if difference.value is None else (difference.value + 1) / 2
        observed = MetricEstimate(value, (difference.low + 1) / 2, (difference.high + 1) / 2)
        predicted = (inside * centres) @ self.counts.sum(0) / max(units, 1)
        low, high = edges[[start, end]].tolist()
        return CalibrationBand(low, high, units, float(np.clip(predicted, low, high)), observed)


def _effective_size(fractions: np.ndarray, ranks: np.ndarray, sizes: np.ndarray, auc: float) -> float:
    """Return the n for which the AUC's sampling variance is auc (1 - auc) / n, by DeLong's formula.

    Averaging within a unit only lowers that variance.
    """
    variances = (fractions * (ranks - auc) ** 2).sum(1)
    largest = auc * (1 - auc)
    relative = np.clip(variances / largest, _MIN_RANK_VARIANCE, 1) if largest else np.ones(2)
    return float(1 / (relative / sizes).sum())
