"""One step's privacy loss, moved pessimistically onto a grid ("connect the dots", Doroshenko et al. 2022)."""

import math
from dataclasses import dataclass

import numpy as np

from hushgrad.accounting.numerics import ROUND_OFF, Floats, log_sum_exp
from hushgrad.accounting.pairs import Pair


@dataclass(frozen=True, kw_only=True)
class LossGrid:
    """Log masses at `losses`, which are `first`, `first` + 1, ... times the spacing, and at infinity."""

    first: int
    losses: Floats
    log_masses: Floats
    infinite: float

    def log_moment(self, tilt: float) -> float:
        """log E[exp(tilt * loss)] over the finite losses."""
        return log_sum_exp(self.log_masses + tilt * self.losses)

    def tilted(self, tilt: float) -> Floats:
        """The masses times exp(tilt * loss), normalised."""
        exponents = self.log_masses + tilt * self.losses
        masses = np.exp(exponents - exponents.max())
        return masses / masses.sum()


def discretise(pair: Pair, *, spacing: float, tail: float) -> LossGrid:
    """The loss distribution of a pair that dominates `pair` and has its losses on the grid.

    Each interval's mass is split between its two ends so that both P and Q keep their totals. Merging the
    ends again is post-processing, so the split pair is at least as revealing, alone and in any composition.
    """
    low, high = pair.loss_range(tail)
    first = math.floor(low / spacing) - 1
    losses = np.arange(first, math.ceil(high / spacing) + 2, dtype=np.float64) * spacing
    p, q = pair.masses(losses)
    inner = slice(1, -1)
    with np.errstate(invalid="ignore", over="ignore"):
        error = p.error[inner] + q.error[inner] + ROUND_OFF * np.abs(losses[:-1])
        raised = (error - np.expm1(losses[:-1] + q.log[inner] - p.log[inner])) / -math.expm1(-spacing)
    # Whatever is in doubt goes to the upper end.
    raised = np.where(np.isnan(raised), 1.0, np.clip(raised, 0.0, 1.0))

    between = np.exp(p.log[inner])
    masses = np.concatenate([[math.exp(p.log[0])], between * raised])
    masses[:-1] += between * (1 - raised)
    with np.errstate(divide="ignore"):
        return LossGrid(first=first, losses=losses, log_masses=np.log(masses), infinite=math.exp(p.log[-1]))
