"""Dominating pairs: two distributions, P and Q, as easy to tell apart as any neighbouring outputs of a step.

The privacy loss of an outcome is log(P/Q). The accountants know a mechanism only through `Pair`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import log_ndtr, ndtri

from hushgrad.accounting.numerics import ROUND_OFF, Floats, log_sum_exp

MOST_NODES = 50_000
NEGLIGIBLE_DEVIATIONS = 13.0


class Masses(NamedTuple):
    """The log probability of each of a row of intervals, and a bound on its relative error."""

    log: Floats
    error: Floats


class Pair(Protocol):
    def loss_range(self, tail: float) -> tuple[float, float]:
        """Losses below and above which P has a mass of about `tail` at most."""

    def masses(self, losses: Floats) -> tuple[Masses, Masses]:
        """P and Q on the n + 1 intervals into which n increasing losses cut the line."""

    def log_moment(self, tilt: float) -> float:
        """An upper bound on log E_P[exp(tilt * loss)]: `tilt` times the Renyi divergence at `tilt` + 1."""


# Each pair with the number of steps that it dominates.
Composition = Sequence[tuple[Pair, int]]


class NoiselessError(Exception):
    """A step adds no noise to speak of, so no finite epsilon is claimed for it."""


@dataclass(frozen=True, kw_only=True)
class GaussianPair:
    """P = (1 - up) N(0, 1) + up N(shift, 1) against Q = (1 - down) N(0, 1) + down N(-shift, 1).

    The loss increases with the outcome, so an interval of losses is an interval of outcomes.
    `down` is below 1: two plain Gaussians are written with `up` 1 and `down` 0.
    """

    shift: float
    up: float
    down: float

    def loss_range(self, tail: float) -> tuple[float, float]:
        lowest = ndtri(tail) + (self.shift if self.up == 1 else 0)
        highest = -ndtri(tail)
        if self.up > tail:
            highest = max(highest, self.shift - ndtri(tail / self.up))
        outcomes = np.array([lowest, highest])
        low, high = self.log_ratio(self.up, outcomes) - self.log_ratio(self.down, -outcomes)
        return float(low), float(high)

    def masses(self, losses: Floats) -> tuple[Masses, Masses]:
        edges = np.concatenate([[-np.inf], np.maximum.accumulate(self._outcomes(losses)), [np.inf]])
        centred = _normal_intervals(edges)

        def mixture(weight: float, mean: float) -> Masses:
            logs = centred
            if weight > 0:
                moved = _normal_intervals(edges - mean)
                logs = np.logaddexp(_log_complement(weight) + centred, math.log(weight) + moved)
            log_mass, log_tail = logs
            # A mass is a difference of two tails, and inherits the absolute error of the larger.
            with np.errstate(invalid="ignore", over="ignore"):
                error = ROUND_OFF * (1 - log_tail) * np.exp(log_tail - log_mass)
            return Masses(log_mass, np.where(np.isnan(error), np.inf, error))

        return mixture(self.up, self.shift), mixture(self.down, -self.shift)

    def log_moment(self, tilt: float) -> float:
        # The integrand is analytic in a strip, where the trapezoid rule converges exponentially. This
        # spacing resolves its sharpest bend, and leaves an error near exp(-40), far below round-off.
        spacing = 0.4 / math.sqrt(1 + self.shift**2 * (1 + (tilt / 4 if self.down else 0)))
        separation = self.shift * ((self.up > 0) + (self.down > 0))
        last_peak = self.shift + tilt * separation
        nodes = math.ceil((last_peak + 2 * NEGLIGIBLE_DEVIATIONS) / spacing)
        weight = max(self.up, self.down)
        if nodes > MOST_NODES or weight == 1:
            return mixed_log_moment(weight, separation, tilt)
        outcomes = np.arange(nodes + 1) * spacing - NEGLIGIBLE_DEVIATIONS
        log_p, log_q = self.log_ratio(self.up, outcomes), self.log_ratio(self.down, -outcomes)
        exponent = outcomes**2 / 2
        error = ROUND_OFF * (16 + exponent + (tilt + 1) * (1 + np.abs(log_p) + np.abs(log_q)))
        terms = log_p + tilt * (log_p - log_q) - exponent + error
        return log_sum_exp(terms) + math.log(spacing / math.sqrt(2 * math.pi))

    def log_ratio(self, weight: float, outcomes: Floats) -> Floats:
        """The log density of (1 - weight) N(0, 1) + weight N(shift, 1), relative to N(0, 1)."""
        if weight == 0:
            return np.zeros_like(outcomes)
        moved = math.log(weight) + self.shift * (outcomes - self.shift / 2)
        return np.logaddexp(_log_complement(weight), moved)

    def _outcomes(self, losses: Floats) -> Floats:
        """The outcome that has each loss; infinite for a loss that is out of reach.

        With y = exp(shift * outcome), this is the positive root of a y^2 - b y - c = 0. It is solved in
        logarithms, by whichever form of the root has no cancellation for the sign of b.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            log_a = np.log(self.up) - self.shift**2 / 2
            log_c = np.log(self.down) - self.shift**2 / 2 + losses
            plus, minus = losses + _log_complement(self.down), _log_complement(self.up)
            log_half_b = np.maximum(plus, minus) + np.log(-np.expm1(-np.abs(plus - minus)) / 2)
            log_sum = np.logaddexp(log_half_b, np.logaddexp(2 * log_half_b, log_a + log_c) / 2)
            log_y = np.where(plus > minus, log_sum - log_a, log_c - log_sum)
        # 0/0 arises only exactly at the end of a one-sided range of losses.
        return np.where(np.isnan(log_y), -np.inf if self.up else np.inf, log_y / self.shift)


def mixed_log_moment(weight: float, separation: float, tilt: float) -> float:
    """A moment is jointly convex in (P, Q), so it is at most the mixture of the parts' moments."""
    unsampled = tilt * (tilt + 1) * separation**2 / 2
    return float(np.logaddexp(_log_complement(weight), math.log(weight) + unsampled)) + ROUND_OFF * (1 + unsampled)


def _log_complement(weight: float) -> float:
    return math.log1p(-weight) if weight < 1 else -math.inf


def _normal_intervals(edges: Floats) -> Floats:
    """Two rows: the standard normal's log mass between edges, and the log of the tail it was cut from."""
    tails = log_ndtr(-np.abs(edges))
    larger, smaller = np.maximum(tails[:-1], tails[1:]), np.minimum(tails[:-1], tails[1:])
    across_zero = (edges[:-1] < 0) & (edges[1:] > 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        log_mass = larger + np.log(-np.expm1(smaller - larger))
        log_mass[across_zero] = np.log1p(-np.exp(larger[across_zero]) - np.exp(smaller[across_zero]))
    larger[across_zero] = 0.0
    return np.stack([np.where(np.isnan(log_mass), -np.inf, log_mass), larger])
