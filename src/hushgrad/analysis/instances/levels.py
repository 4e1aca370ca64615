"""Contributions on a grid of one byte, so that a step's cost can be looked up. They are always rounded up."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from hushgrad.accounting.numerics import Floats
from hushgrad.analysis.instances.one_step import divergence

FULL = 255
SIZES = (np.arange(FULL + 1) / FULL) ** 3
"""Each level's contribution, as a share of the largest. Cubes step by 1.2% at the top, and reach down to 6e-8."""

_KNOTS = 12


def to_levels(sizes: np.ndarray) -> np.ndarray:
    return np.ceil(np.cbrt(sizes.clip(0, 1)) * FULL).astype(np.uint8)


def nearest(measured: np.ndarray, steps: int) -> np.ndarray:
    """For each step, the place in `measured` of the nearest step that was measured."""
    return np.searchsorted((measured[1:] + measured[:-1]) / 2, np.arange(steps))


def at_every_step(levels: np.ndarray, measured: np.ndarray, steps: int, *, interpolate: bool) -> np.ndarray:
    """From (..., measured, records) to (..., steps, records). Unless interpolated, the rest are charged in full."""
    if len(measured) == steps:
        return levels
    filled = levels[..., nearest(measured, steps), :]
    if not interpolate:
        filled[..., np.setdiff1d(np.arange(steps), measured), :] = FULL
    return filled


class StepDivergences:
    """One step's Renyi divergence under Poisson sampling, by order and level, in one direction."""

    def __init__(self, rate: float, noise_multiplier: float, direction: str) -> None:
        self.at = cache(lambda order, level: divergence(float(SIZES[level]) / noise_multiplier, rate, order, direction))

    def table(self, orders: Sequence[float] | Floats, used: Sequence[int] | np.ndarray) -> Floats:
        """A row for each order and a column for each level, of which only those `used` are filled."""
        table = np.full((len(orders), FULL + 1), np.nan)
        table[:, used] = [[self.at(float(order), int(level)) for level in used] for order in orders]
        return table

    def rising_table(self, orders: Floats, used: np.ndarray) -> Floats:
        """The same for any number of rising orders. (order - 1) D is convex, so its chords bound it from above."""
        if len(orders) <= _KNOTS:
            return self.table(orders, used)
        knots = np.geomspace(orders[0] - 1, orders[-1] - 1, _KNOTS)
        moments = self.table(knots + 1, used) * knots[:, None]
        return np.stack([np.interp(orders - 1, knots, column) / (orders - 1) for column in moments.T], 1)


def levels_in(levels: np.ndarray) -> np.ndarray:
    """The levels that occur, and the full one."""
    seen = np.zeros(FULL + 1, dtype=bool)
    seen[levels] = seen[FULL] = True
    return np.flatnonzero(seen)
