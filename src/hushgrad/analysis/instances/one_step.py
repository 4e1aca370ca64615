"""What one step reveals about one record, for one pair of data sets (Thudi, Jia, Meehan, Shumailov and Papernot, 2024).

P is the step's law without the record and P' with it. "add" compares P' with P, and "remove" P with P'. A shift is how
far the record moves the update, in standard deviations of the noise. Where it depends on the batch, it comes with each
batch's chance: all the batches give a bound, and a sample of them an estimate that errs low.
"""

import math

import numpy as np
from scipy.special import logsumexp

from hushgrad.accounting import analytic
from hushgrad.accounting.numerics import Floats
from hushgrad.accounting.pairs import GaussianPair

DIRECTIONS = ("add", "remove")
_HOELDER_EXPONENT = 1e4


def divergence(shift: float, rate: float, order: float, direction: str) -> float:
    """The Renyi bound of the sum rule (Theorem 3.2), at any order above 1. Other records can only lower it."""
    if shift == 0:
        return 0.0
    up, down = (rate, 0.0) if direction == "add" or rate == 1 else (0.0, rate)
    return GaussianPair(shift=shift, up=up, down=down).log_moment(order - 1) / (order - 1)


def coupled(shifts: Floats, probabilities: Floats, rate: float, order: float, direction: str) -> float:
    """The same for any rule, averaged over the batches, as exp((order - 1) D) is jointly convex."""
    moments = [(order - 1) * divergence(shift, rate, order, direction) for shift in shifts.tolist()]
    return max(0.0, float(logsumexp(moments, b=probabilities)) / (order - 1))


def step_epsilon(shifts: Floats, probabilities: Floats, rate: float, delta: float, direction: str) -> float:
    """Epsilon at `delta` (Corollary 3.1), with each batch's exact Gaussian epsilon in place of the classical one."""
    half = min(delta / (2 * rate), 0.5)
    each = np.array([analytic.epsilon(shift, half) if shift else 0.0 for shift in shifts.tolist()])
    if direction == "add":
        return amplified(each, probabilities, rate, delta / 2, _HOELDER_EXPONENT)
    # With Q the law when the record is drawn, P' = (1 - rate) P + rate Q and P <= exp(drawn) Q + delta / rate.
    drawn = amplified(each, probabilities, 1.0, half, _HOELDER_EXPONENT)
    return -float(logsumexp([0, -drawn], b=[1 - rate, rate]))


def amplified(epsilons: Floats, probabilities: Floats, rate: float, slack: float, p: float) -> float:
    """From the batches' epsilons at some d, the step's at `rate` * d + `slack`, by Hoelder's inequality with `p`."""
    log_scale = math.log(rate) + float(logsumexp(p * epsilons, b=probabilities)) / p
    sampled = (p * log_scale - math.log(slack)) / (p - 1)
    return float(np.logaddexp(math.log1p(-rate) if rate < 1 else -math.inf, sampled))


def exponents(gram: Floats, tuples: np.ndarray, others: np.ndarray) -> Floats:
    """The sensitivity distribution, (others, tuples): the sum over j < k of <u_j - v, u_k - v>.

    Args:
        gram: the inner products of some updates under any rule, in units of the noise.
        tuples: in each row, as many updates u of the first data set as the order.
        others: updates v of the second data set.
    """
    order = tuples.shape[1]
    first, second = np.triu_indices(order, 1)
    among = gram[tuples[:, first], tuples[:, second]].sum(1)
    return among - (order - 1) * gram[others][:, tuples].sum(2) + len(first) * gram[others, others][:, None]


def any_rule(values: Floats, log_tuple_chances: Floats, other_chances: Floats, order: int) -> float:
    """The Renyi bound of Theorem 3.6, from `exponents`."""
    return max(0.0, float(other_chances @ logsumexp(values + log_tuple_chances, axis=1)) / (order - 1))
