"""Leakage over training from the expected leakage of each step (Thudi et al., Theorem 3.3, in a sharper form).

Counting i back from the last step, with a_i = 1 + (a - 1) (p / (p - 1))^i and w_i = p (a_i - 1),

    D_a(F || G) <= sum_i log E_F exp(w_i D_{a_i}(step i, given the steps before it)) / w_i.

The expectation is over training on the first data set: "add" needs runs with the record, and "remove" runs without.
"""

import math
from typing import NamedTuple

import numpy as np

from hushgrad.accounting.numerics import Floats
from hushgrad.analysis.instances.levels import FULL, StepDivergences, levels_in

_CELLS_AT_ONCE = 1 << 18


class Composed(NamedTuple):
    """Renyi divergences over training. The arrays have a value for each record, and never exceed `worst`."""

    estimate: Floats
    """The theorem with the runs' mean for the expectation, which errs low."""
    limit: Floats
    """An upper confidence limit."""
    worst: float


def raised_orders(order: float, p: float, steps: int) -> Floats:
    """Return the theorem's order for each step, from the last step back to the first."""
    return 1 + (order - 1) * np.exp(-math.log1p(-1 / p) * np.arange(steps))


def terms(divergences: Floats, orders: Floats, p: float) -> Floats:
    """Return each step's term (steps, records), from its divergences in equally likely runs (runs, steps, records)."""
    weights = p * (orders[:, None] - 1)
    largest = divergences.max(0)
    return largest + np.log1p(np.expm1(weights * (divergences - largest)).mean(0)) / weights


def upper_terms(found: Floats, full: Floats, orders: Floats, p: float, margin: float) -> Floats:
    """Return `terms` with each mean raised by `margin` of its range, from 1 to its value at the `full` divergence."""
    weights = p * (orders[:, None] - 1)
    full = full[:, None]
    # Relative to the top of the range, nothing can overflow.
    relative = np.exp(weights * (found - full)) - margin * np.expm1(-weights * full)
    return full + np.log(relative.clip(max=1)) / weights


class Composer:
    """Composes the `levels` (runs, steps, records) of independent runs."""

    def __init__(self, levels: np.ndarray, costs: StepDivergences, order: float, p: float) -> None:
        self._levels = levels
        self._p = p
        self._worst_step = costs.at(order, FULL)
        self._orders = raised_orders(order, p, levels.shape[1])
        self._table = costs.rising_table(self._orders, levels_in(levels))

    def compose(self, significance: float, *, runs: int | None = None, steps: int | None = None) -> Composed:
        """Return the divergences over the first `steps` steps of the first `runs` runs, by default all.

        Each record's upper limit fails with probability `significance` at most.
        """
        backwards = self._levels[:runs, :steps][:, ::-1]
        runs, steps, records = backwards.shape
        # Hoeffding's margin, with the significance divided among the steps.
        margin = math.sqrt(math.log(steps / significance) / (2 * runs))
        estimate = np.zeros(records)
        limit = np.zeros(records)
        for part in np.array_split(np.arange(steps), min(steps, math.ceil(backwards.size / _CELLS_AT_ONCE))):
            found = terms(self._table[part[:, None], backwards[:, part]], self._orders[part], self._p)
            estimate += found.sum(0)
            limit += upper_terms(found, self._table[part, FULL], self._orders[part], self._p, margin).sum(0)
        # The raised orders can cost more than the record saves.
        worst = steps * self._worst_step
        return Composed(estimate.clip(0, worst), limit.clip(0, worst), worst)
