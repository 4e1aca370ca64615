"""The pair for a step whose direction can change from one step to the next (Dong, Roth and Su, 2022)."""

import math
from dataclasses import dataclass

import numpy as np

from hushgrad.accounting.numerics import ROUND_OFF, Floats, log_sum_exp
from hushgrad.accounting.pairs import MOST_NODES, NEGLIGIBLE_DEVIATIONS, GaussianPair, Masses, mixed_log_moment

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)


@dataclass(frozen=True)
class SymmetricPair:
    """The least pair that dominates `one_sided`, a mixture against a normal, in both orders.

    Its positive losses are those of `one_sided`, its negative ones their mirror image, and the rest lies at 0.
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
        shift, rate = self.one_sided.shift, self.one_sided.up
        # The integrand is analytic within pi / shift of the line, so on panels this narrow the error of
        # Gauss-Legendre quadrature is far below the margin added to each term.
        half_width = 1 / math.hypot(1, shift)
        panels = math.ceil((shift * (tilt + 0.5) + NEGLIGIBLE_DEVIATIONS) / (2 * half_width))
        if panels * len(_NODES) > MOST_NODES:
            return mixed_log_moment(rate, shift, tilt)
        outcomes = shift / 2 + half_width * (2 * np.arange(panels)[:, None] + 1 + _NODES)
        loss = self.one_sided.log_ratio(rate, outcomes) + ROUND_OFF * rate
        exponent, raised = outcomes**2 / 2, (tilt + 1) * loss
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
