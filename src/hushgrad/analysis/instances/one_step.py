"""What one step reveals about one record, for one pair of data sets (Thudi, Jia, Meehan, Shumailov and Papernot, 2024).

P is the step's law without the record and P' with it. "add" compares P' with P, and "remove" P with P'. A shift is how
far the record moves the update, in standard deviations of the noise. Where it depends on the batch, it comes with each
batch's probability: all the batches give a bound, and a sample of them an estimate that errs low.
"""

import math
from typing import Literal

import numpy as np
from scipy.special import logsumexp

from hushgrad.accounting import analytic
from hushgrad.accounting.numerics import Floats
from hushgrad.accounting.pairs import GaussianPair

Direction = Literal["add", "remove"]
DIRECTIONS: tuple[Direction, ...] = ("add", "remove")
_HOELDER_EXPONENT = 1e4


def divergence(shift: float, rate: float, order: float, direction: Direction) -> float:
    """Return the Renyi bound of the sum rule (Theorem 3.2), at any order above 1. Other records can only lower it."""
    if shift == 0:
        return 0.0
    up, down = (rate, 0.0) if direction == "add" or rate == 1 else (0.0, rate)
    return GaussianPair(shift=shift, up=up, down=down).log_moment(order - 1) / (order - 1)


def coupled(shifts: Floats, probabilities: Floats, rate: float, order: float, direction: Direction) -> float:
    """Return the Renyi bound for any rule, averaged over the batches, as exp((order - 1) D) is jointly convex."""
    moments = [(order - 1) * divergence(shift, rate, order, direction) for shift in shifts.tolist()]
    return max(0.0, float(logsumexp(moments, b=probabilities)) / (order - 1))


def step_epsilon(shifts: Floats, probabilities: Floats, rate: float, delta: float, direction: Direction) -> float:
    """Return the step's epsilon at `delta` (Corollary 3.1), with each batch's exact Gaussian epsilon."""
    half = min(delta / (2 * rate), 0.5)
    each = np.array([analytic.epsilon(shift, half) if shift else 0.0 for shift in shifts.tolist()])
    if direction == "add":
        return amplified(each, probabilities, rate, delta / 2, _HOELDER_EXPONENT)
    # With Q the law when the record is drawn, P' = (1 - rate) P + rate Q and P <= exp(drawn) Q + delta / rate.
    drawn = amplified(each, probabilities, 1.0, half, _HOELDER_EXPONENT)
    return -float(logsumexp([0, -drawn], b=[1 - rate, rate]))


def amplified(epsilons: Floats, probabilities: Floats, rate: float, slack: float, p: float) -> float:
    """Amplify the batches' epsilons by subsampling, using Hoelder's inequality with exponent `p`.

    If they hold at delta d, the epsilon that is returned holds for the step at `rate` * d + `slack`.
    """
    log_scale = math.log(rate) + float(logsumexp(p * epsilons, b=probabilities)) / p
    sampled = (p * log_scale - math.log(slack)) / (p - 1)
    return float(np.logaddexp(math.log1p(-rate) if rate < 1 else -math.inf, sampled))


def exponents(gram: Floats, tuples: np.ndarray, others: np.ndarray) -> Floats:
    """Compute the sensitivity distribution of an update rule.

    Args:
        gram: The inner products of some updates under that rule, in units of the noise.
        tuples: In each row, the indices of as many updates u of the first data set as the order.
        others: The indices of updates v of the second data set.

    Returns:
        An array (others, tuples) of the sum over j < k of <u_j - v, u_k - v>.
    """
    order = tuples.shape[1]
    first, second = np.triu_indices(order, 1)
    among = gram[tuples[:, first], tuples[:, second]].sum(1)
    return among - (order - 1) * gram[others][:, tuples].sum(2) + len(first) * gram[others, others][:, None]


def any_rule(values: Floats, log_tuple_chances: Floats, other_chances: Floats, order: int) -> float:
    """Bound one step's Renyi divergence under any update rule (Theorem 3.6).

    Args:
        values: The result of `exponents`.
        log_tuple_chances: The log probability of each tuple.
        other_chances: The probability of each update of the second data set.
        order: The Renyi order, which is the length of a tuple.

    Returns:
        The bound on the divergence of the first data set's step from the second's.
    """
    return max(0.0, float(other_chances @ logsumexp(values + log_tuple_chances, axis=1)) / (order - 1))
