"""Randomised response, which dominates every release that has a pure epsilon (Kairouz, Oh and Viswanath, 2015)."""

import math
from dataclasses import dataclass

import numpy as np

from hushgrad.accounting.numerics import ROUND_OFF, Floats
from hushgrad.accounting.pairs import Masses


@dataclass(frozen=True)
class PurePair:
    """Two outcomes, whose losses are `epsilon` and its negative."""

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
