"""Levels: the sizes of contributions, rounded up to one byte, so that a step's divergence can be looked up."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from hushgrad.accounting.numerics import Floats
from hushgrad.analysis.instances.one_step import Direction, divergence

FULL = 255
SIZES = (np.arange(FULL + 1) / FULL) ** 3
"""Each level's contribution, as a fraction of the largest. Cubes step by 1.2% at the top, and reach down to 6e-8."""

_KNOTS = 12


def to_levels(sizes: np.ndarray) -> np.ndarray:
    """Return the lowest level at or above each of `sizes`, which are fractions of the largest contribution."""
    return np.ceil(np.cbrt(sizes.clip(0, 1)) * FULL).astype(np.uint8)


def nearest(measured: np.ndarray, steps: int) -> np.ndarray:
    """Return, for each step, the index in `measured` of the nearest step that was measured."""
    return np.searchsorted((measured[1:] + measured[:-1]) / 2, np.arange(steps))


def at_every_step(levels: np.ndarray, measured: np.ndarray, steps: int, *, interpolate: bool) -> np.ndarray:
    """Extend `levels` from (..., measured, records) to (..., steps, records).

    A step that was not measured gets the full level, or with `interpolate` that of the nearest one that was.
    """
    if len(measured) == steps:
        return levels
    filled = levels[..., nearest(measured, steps), :]
    if not interpolate:
        filled[..., np.setdiff1d(np.arange(steps), measured), :] = FULL
    return filled


class StepDivergences:
    """One step's Renyi divergence under Poisson sampling, in one direction. `at(order, level)` gives one, cached."""

    def __init__(self, rate: float, noise_multiplier: float, direction: Direction) -> None:
        self.at = cache(lambda order, level: divergence(float(SIZES[level]) / noise_multiplier, rate, order, direction))

    def table(self, orders: Sequence[float] | Floats, used: Sequence[int] | np.ndarray) -> Floats:
        """Return the divergences with a row for each order and a column for each level. Levels not `used` are NaN."""
        table = np.full((len(orders), FULL + 1), np.nan)
        table[:, used] = [[self.at(float(order), int(level)) for level in used] for order in orders]
        return table

    def rising_table(self, orders: Floats, used: np.ndarray) -> Floats:
        """Return an upper bound on `table` for any number of rising orders, from the chords of the convex (order - 1)
        D.
        """
        if len(orders) <= _KNOTS:
            return self.table(orders, used)
        knots = np.geomspace(orders[0] - 1, orders[-1] - 1, _KNOTS)
        moments = self.table(knots + 1, used) * knots[:, None]
        return np.stack([np.interp(orders - 1, knots, column) / (orders - 1) for column in moments.T], 1)


def levels_in(levels: np.ndarray) -> np.ndarray:
    """Return the levels that occur in `levels`, and the full one, in rising order."""
    seen = np.zeros(FULL + 1, dtype=bool)
    seen[levels] = True
    seen[FULL] = True
    return np.flatnonzero(seen)
