"""Dominating pairs: two distributions, P and Q, as easy to tell apart as any neighbouring outputs of a step.

The privacy loss of an outcome is log(P/Q). The accountants know a mechanism only through `Pair`, whose
methods each pair here has: `GaussianPair` for Poisson sampling, `SymmetricPair` for batches of a fixed size, and
`PurePair` for Laplace noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import log_ndtr, ndtri

from hushgrad.accounting.numerics import ROUND_OFF, Floats, log_sum_exp

MAX_NODES = 50_000
NEGLIGIBLE_STDS = 13.0


_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)


class Masses(NamedTuple):
    """The log probability of each of a row of intervals, and a bound on its relative error."""

    log: Floats
    error: Floats


class Pair(Protocol):
    """What the accountants need to know of one step's two distributions."""

    def loss_range(self, tail: float) -> tuple[float, float]:
        """Return the losses below and above which P has a mass of about `tail` at most."""

    def masses(self, losses: Floats) -> tuple[Masses, Masses]:
        """Return P and Q on the n + 1 intervals into which n increasing losses cut the line."""

    def log_moment(self, tilt: float) -> float:
        """Return an upper bound on log E_P[exp(tilt * loss)]: `tilt` times the Renyi divergence at `tilt` + 1."""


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
        separation = self.shift * (int(self.up > 0) + int(self.down > 0))
        last_peak = self.shift + tilt * separation
        nodes = math.ceil((last_peak + 2 * NEGLIGIBLE_STDS) / spacing)
        weight = max(self.up, self.down)
        if nodes > MAX_NODES or weight == 1:
            return mixed_log_moment(weight, separation, tilt)
        outcomes = np.arange(nodes + 1) * spacing - NEGLIGIBLE_STDS
        log_p = self.log_ratio(self.up, outcomes)
        log_q = self.log_ratio(self.down, -outcomes)
        exponent = outcomes**2 / 2
        error = ROUND_OFF * (16 + exponent + (tilt + 1) * (1 + np.abs(log_p) + np.abs(log_q)))
        terms = log_p + tilt * (log_p - log_q) - exponent + error
        return log_sum_exp(terms) + math.log(spacing / math.sqrt(2 * math.pi))

    def log_ratio(self, weight: float, outcomes: Floats) -> Floats:
        """Return the log density of (1 - weight) N(0, 1) + weight N(shift, 1), relative to N(0, 1)."""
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
            plus = losses + _log_complement(self.down)
            minus = _log_complement(self.up)
            log_half_b = np.maximum(plus, minus) + np.log(-np.expm1(-np.abs(plus - minus)) / 2)
            log_sum = np.logaddexp(log_half_b, np.logaddexp(2 * log_half_b, log_a + log_c) / 2)
            log_y = np.where(plus > minus, log_sum - log_a, log_c - log_sum)
        # 0/0 arises only exactly at the end of a one-sided range of losses.
        return np.where(np.isnan(log_y), -np.inf if self.up else np.inf, log_y / self.shift)


def mixed_log_moment(weight: float, separation: float, tilt: float) -> float:
    """Return the log of the mixture of the parts' moments, a bound since a moment is jointly convex in (P, Q)."""
    unsampled = tilt * (tilt + 1) * separation**2 / 2
    return float(np.logaddexp(_log_complement(weight), math.log(weight) + unsampled)) + ROUND_OFF * (1 + unsampled)


def _log_complement(weight: float) -> float:
    return math.log1p(-weight) if weight < 1 else -math.inf


def _normal_intervals(edges: Floats) -> Floats:
    """Two rows: the standard normal's log mass between edges, and the log of the tail it was cut from."""
    tails = log_ndtr(-np.abs(edges))
    larger = np.maximum(tails[:-1], tails[1:])
    smaller = np.minimum(tails[:-1], tails[1:])
    across_zero = (edges[:-1] < 0) & (edges[1:] > 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        log_mass = larger + np.log(-np.expm1(smaller - larger))
        log_mass[across_zero] = np.log1p(-np.exp(larger[across_zero]) - np.exp(smaller[across_zero]))
    larger[across_zero] = 0.0
    return np.stack([np.where(np.isnan(log_mass), -np.inf, log_mass), larger])


@dataclass(frozen=True)
class PurePair:
    """Randomised response: two outcomes, whose losses are `epsilon` and its negative.

    It dominates every release that has that pure epsilon (Kairouz, Oh and Viswanath, 2015).
    """

    epsilon: float

    def loss_range(self, tail: float) -> tuple[float, float]:
        return -self.epsilon, self.epsilon

    def masses(self, losses: Floats) -> tuple[Masses, Masses]:
        atoms = np.array([self.epsilon, -self.epsilon])
        log_p = -np.logaddexp(0.0, -atoms)

        def placed(logs: Floats) -> Masses:
            log_mass = np.full(len(losses) + 1, -np.inf)
            np.logaddexp.at(log_mass, np.searchsorted(losses, atoms), logs)
            return Masses(log_mass, np.full_like(log_mass, ROUND_OFF * (2 + self.epsilon)))

        return placed(log_p), placed(log_p[::-1])

    def log_moment(self, tilt: float) -> float:
        largest = tilt * self.epsilon
        relief = math.log1p(math.exp(-self.epsilon - 2 * largest)) - math.log1p(math.exp(-self.epsilon))
        return min(largest, largest + relief + ROUND_OFF) * (1 + ROUND_OFF)


@dataclass(frozen=True)
class SymmetricPair:
    """The least pair that dominates `one_sided`, a mixture against a normal, in both orders.

    It is for a step whose direction can change from one step to the next (Dong, Roth and Su, 2022). Its positive losses
    are those of `one_sided`, its negative ones their mirror image, and the rest lies at 0.
    """

    one_sided: GaussianPair

    def loss_range(self, tail: float) -> tuple[float, float]:
        mirrored = GaussianPair(shift=self.one_sided.shift, up=0.0, down=self.one_sided.up)
        return min(0.0, mirrored.loss_range(tail)[0]), max(0.0, self.one_sided.loss_range(tail)[1])

    def masses(self, losses: Floats) -> tuple[Masses, Masses]:
        p_above, q_above = self._positive_masses(losses)
        q_below, p_below = (Masses(log[::-1], error[::-1]) for log, error in self._positive_masses(-losses[::-1]))
        at_zero = Masses(np.full(len(losses) + 1, -np.inf), np.full(len(losses) + 1, ROUND_OFF))
        rest = (1 - self.one_sided.up) * math.erf(self.one_sided.shift / math.sqrt(8))
        at_zero.log[np.searchsorted(losses, 0.0)] = math.log(rest)
        return _added(p_below, at_zero, p_above), _added(q_below, at_zero, q_above)

    def log_moment(self, tilt: float) -> float:
        """With r = P/Q of `one_sided`, the moment is 1 + E_Q[(r^(tilt + 1) - 1) (1 - r^-tilt)] over r > 1."""
        shift = self.one_sided.shift
        rate = self.one_sided.up
        # The integrand is analytic within pi / shift of the line, so on panels this narrow the error of
        # Gauss-Legendre quadrature is far below the margin added to each term.
        half_width = 1 / math.hypot(1, shift)
        panels = math.ceil((shift * (tilt + 0.5) + NEGLIGIBLE_STDS) / (2 * half_width))
        if panels * len(_NODES) > MAX_NODES:
            return mixed_log_moment(rate, shift, tilt)
        outcomes = shift / 2 + half_width * (2 * np.arange(panels)[:, None] + 1 + _NODES)
        loss = self.one_sided.log_ratio(rate, outcomes) + ROUND_OFF * rate
        exponent = outcomes**2 / 2
        raised = (tilt + 1) * loss
        terms = raised + np.log(np.expm1(-raised) * np.expm1(-tilt * loss) * _WEIGHTS) - exponent
        terms += 1e-10 + 16 * ROUND_OFF * (exponent + raised)
        return float(np.logaddexp(0.0, log_sum_exp(terms) + math.log(half_width / math.sqrt(2 * math.pi))))

    def _positive_masses(self, losses: Floats) -> list[Masses]:
        """P and Q on the part of each interval that lies above 0."""
        reached = np.append(losses > 0, True)
        return [
            Masses(np.where(reached, log[1:], -np.inf), np.where(reached, error[1:], 0.0))
            for log, error in self.one_sided.masses(np.append(0.0, np.maximum(losses, 0.0)))
        ]


def _added(*parts: Masses) -> Masses:
    total = np.logaddexp.reduce([part.log for part in parts])
    with np.errstate(invalid="ignore"):
        error = ROUND_OFF + sum(part.error * np.exp(part.log - total) for part in parts)
    return Masses(total, np.where(np.isnan(error), np.inf, error))
