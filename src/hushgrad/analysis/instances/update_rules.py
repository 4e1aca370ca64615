"""One step under the sum rule and under the mean rule, from the distribution of its updates over sampled batches.

The mean rule divides by the batch's realised size, and adds the noise that the sum rule has after its own division.
Hushgrad never trains so. It is here to show what a rule whose updates look alike would give.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, xlog1py, xlogy

from hushgrad.accounting import Plan
from hushgrad.accounting.numerics import Floats
from hushgrad.analysis.instances import one_step
from hushgrad.analysis.instances.one_step import Direction

RULES = ("sum", "mean")
MAX_RECORDS = 16
MAX_ORDER = 32
MAX_VALUES = 2**28
QUANTILES = np.linspace(0.01, 0.99, 50)

_OTHERS = 8
_SPARE = 12
_TUPLES = 100


@dataclass(frozen=True)
class BatchSums:
    """Clipped sums of batches that were drawn without the studied records.

    Attributes:
        gram: The inner products of those sums, followed by the records' own contributions.
        sizes: The number of units in each batch.
    """

    gram: Floats
    sizes: np.ndarray


@dataclass(frozen=True, kw_only=True)
class RuleFigures:
    """One update rule in one direction. The first three arrays are estimates from sampled batches, for each record.

    Attributes:
        epsilon: The step's epsilon.
        any_rule: The Renyi divergence from the sensitivity distribution.
        coupled: The Renyi divergence from the distribution of the shift alone.
        shift_quantiles: The `QUANTILES` of the shift, pooled over the records.
        exponent_quantiles: The `QUANTILES` of the sensitivity distribution, pooled likewise.
    """

    rule: str
    direction: Direction
    epsilon: Floats
    any_rule: Floats
    coupled: Floats
    shift_quantiles: Floats
    exponent_quantiles: Floats


def whole_order(order: float) -> int:
    """Return the whole Renyi order at which the sensitivity distribution is evaluated."""
    return min(math.ceil(order), MAX_ORDER)


def batch_count(order: float) -> int:
    """Return how many batches must be sampled for this order."""
    return _OTHERS + _SPARE + whole_order(order)


def rule_figures(batches: BatchSums, plan: Plan, order: int, rule: str, direction: Direction) -> RuleFigures:
    """Return what one step under `rule` reveals about each record of `batches`."""
    count = len(batches.sizes)
    rate = plan.sample_rate
    tuples, log_probabilities, others, probabilities = _sampled_tuples(count, order, rate, direction)
    even = np.full(count, 1 / count)
    plain = np.arange(count)
    rows = []
    shifts = []
    values = []
    for record in range(count, len(batches.gram)):
        gram = _updates(batches, record, rule, plan)
        squares = gram[plain, plain] + gram[plain + count, plain + count] - 2 * gram[plain, plain + count]
        shifts.append(np.sqrt(squares.clip(0)))
        # Under the sum rule every batch gives the same shift.
        if rule == "sum":
            moves = shifts[-1].max(keepdims=True)
            frequencies = np.ones(1)
        else:
            moves = shifts[-1]
            frequencies = even
        values.append(one_step.exponents(gram, tuples, others))
        rows.append(
            (
                one_step.step_epsilon(moves, frequencies, rate, plan.delta, direction),
                one_step.any_rule(values[-1], log_probabilities, probabilities, order),
                one_step.coupled(moves, frequencies, rate, order, direction),
            )
        )
    epsilon, any_rule, coupled = np.array(rows).T
    weights = np.broadcast_to(probabilities[:, None] * np.exp(log_probabilities), np.shape(values))
    return RuleFigures(
        rule=rule,
        direction=direction,
        epsilon=epsilon.clip(max=plan.epsilon_after(1)) if rule == "sum" else epsilon,
        any_rule=any_rule,
        coupled=coupled,
        shift_quantiles=np.quantile(shifts, QUANTILES),
        exponent_quantiles=np.quantile(values, QUANTILES, weights=weights, method="inverted_cdf"),
    )


def _updates(batches: BatchSums, record: int, rule: str, plan: Plan) -> Floats:
    """Return the inner products of the batches' updates without the record and then with it, in units of the noise."""
    count = len(batches.sizes)
    mixing = np.tile(np.eye(count, len(batches.gram)), (2, 1))
    mixing[count:, record] = 1
    if rule == "mean":
        mixing *= plan.batch_size / np.concatenate([batches.sizes.clip(1), batches.sizes + 1])[:, None]
    return mixing @ batches.gram @ mixing.T / plan.noise_multiplier**2


def _sampled_tuples(
    count: int, order: int, rate: float, direction: Direction
) -> tuple[np.ndarray, Floats, np.ndarray, Floats]:
    """Return tuples, their log probabilities, other updates and their probabilities, for `one_step.exponents`.

    The record is drawn too rarely to sample, so its presence is enumerated.
    """
    generator = np.random.default_rng(0)
    others = np.arange(_OTHERS)
    # The theorem's batches are independent, so none may occur twice in one exponent.
    tuples = generator.permuted(np.tile(np.arange(_OTHERS, count), (_TUPLES, 1)), axis=1)[:, :order]
    if direction == "remove":
        probabilities = np.repeat([1 - rate, rate], _OTHERS) / _OTHERS
        return tuples, np.full(_TUPLES, -math.log(_TUPLES)), np.concatenate([others, others + count]), probabilities
    holding = np.arange(order + 1)
    ways = gammaln(order + 1) - gammaln(holding + 1) - gammaln(order - holding + 1)
    log_probabilities = ways + xlogy(holding, rate) + xlog1py(order - holding, -rate) - math.log(_TUPLES)
    tuples = (tuples + count * (np.arange(order) < holding[:, None])[:, None]).reshape(-1, order)
    return tuples, log_probabilities.repeat(_TUPLES), others, np.full(_OTHERS, 1 / _OTHERS)
