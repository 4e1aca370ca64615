"""Choosing correlated noise: the matrix and the participation pattern that leave the least noise in the running sums.

It uses public numbers alone, and no guarantee rests on it: whatever it chooses is accounted by `correlation`.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy.special import expit, logit, softmax

from hushgrad.accounting.correlation import (
    MAX_BUFFERS,
    Banded,
    BufferedToeplitz,
    CorrelatedGaussian,
    Correlation,
    CyclicPoisson,
    FixedTurns,
    Pattern,
)
from hushgrad.accounting.numerics import Floats
from hushgrad.errors import SettingError

# Within this logit, a decay is still below 1 in float32, and the weights leave room for their rounding.
_MAX_LOGIT = 13.0
# A further buffer costs memory and time in every step, so it must cut the error by this factor.
_GAIN_OF_A_BUFFER = 1.02
_TOLERANCE = 1e-5


def turns_for(size: int, batch_size: int, steps: int) -> FixedTurns:
    """Return the pattern in which `steps` batches go round `size` units. The last batch starts no new epoch."""
    return FixedTurns(participations=(steps - 1) * batch_size // size + 1, separation=size // batch_size)


def groups_for(size: int, batch_size: int, groups: int) -> CyclicPoisson:
    """Return cyclic Poisson sampling with these `groups`, or fewer if a group would be smaller than a batch."""
    groups = min(groups, size // batch_size)
    return CyclicPoisson(groups=groups, rate=groups * batch_size / size)


def refitted(correlation: Correlation, size: int, batch_size: int, steps: int) -> Correlation:
    """Return the same matrix and kind of pattern, for a run of these sizes."""
    if isinstance(correlation.pattern, CyclicPoisson):
        return replace(correlation, pattern=groups_for(size, batch_size, correlation.pattern.groups))
    return replace(correlation, pattern=turns_for(size, batch_size, steps))


def best_correlation(size: int, batch_size: int, steps: int, calibrate: Callable[[Correlation], float]) -> Correlation:
    """Return the correlation with the least error, in fixed turns or with cyclic Poisson sampling.

    `calibrate` returns the noise multiplier that a correlation needs to meet the budget.
    """

    def error(correlation: Correlation) -> float:
        return calibrate(correlation) * correlation.relative_error(steps)

    in_turns = best_for(turns_for(size, batch_size, steps), steps)
    errors = {in_turns: error(in_turns)}
    # More groups cancel more noise and amplify less, so the error falls to one minimum.
    previous = math.inf
    groups = 2
    # The accountant refuses a sampling so rare that delta alone would cover it.
    with suppress(SettingError):
        while groups <= min(size // batch_size, steps):
            sampled = best_for(groups_for(size, batch_size, groups), steps)
            errors[sampled] = error(sampled)
            if errors[sampled] > previous:
                break
            previous = errors[sampled]
            groups *= 2
    return min(errors, key=errors.__getitem__)


@lru_cache(maxsize=256)
def best_for(pattern: Pattern, steps: int) -> Correlation:
    """Return `pattern` with the matrix that has the least error at a given cost, within `MAX_BUFFERS`.

    A band as wide as the groups are many is best, where it fits. Otherwise a few exponentials come within about 6%.
    """
    if isinstance(pattern, CyclicPoisson) and 1 < pattern.groups <= MAX_BUFFERS + 1:
        return _optimised(_banded, np.ones(pattern.groups - 1), pattern, steps)
    reach = min(steps, pattern.groups if isinstance(pattern, CyclicPoisson) else pattern.separation)
    best = _optimised(_buffered, _first_guess(1, reach), pattern, steps)
    for buffers in range(2, MAX_BUFFERS + 1):
        larger = _optimised(_buffered, _first_guess(buffers, reach), pattern, steps)
        if _cost(larger, steps) * _GAIN_OF_A_BUFFER > _cost(best, steps):
            break
        best = larger
    return best


def _cost(correlation: Correlation, steps: int) -> float:
    """The error at equal privacy, up to a factor that depends only on the pattern."""
    return correlation.reduction(steps).sensitivity * correlation.relative_error(steps)


def _optimised(
    matrix_of: Callable[[Floats, type], CorrelatedGaussian], start: Floats, pattern: Pattern, steps: int
) -> Correlation:
    # Not at the top, so that a run with independent noise does not wait for it.
    from scipy.optimize import minimize

    def log_cost(logits: Floats) -> float:
        return math.log(_cost(Correlation(matrix=matrix_of(logits, np.float64), pattern=pattern), steps))

    bounds = [(-_MAX_LOGIT, _MAX_LOGIT)] * len(start)
    found = minimize(log_cost, start, method="L-BFGS-B", bounds=bounds, options={"ftol": _TOLERANCE})
    # The noise is filtered in float32, and the matrix that is stated must be the one that is used.
    return Correlation(matrix=matrix_of(found.x, np.float32), pattern=pattern)


def _banded(logits: Floats, precision: type) -> Banded:
    """Each band is a fraction of the one before it."""
    return Banded(noise_multiplier=1, bands=expit(logits).cumprod().astype(precision).tolist())


def _buffered(logits: Floats, precision: type) -> BufferedToeplitz:
    """The first half of `logits` gives the weights, as parts of 1 that leave some of it over."""
    of_weights, of_decays = logits.reshape(2, -1)
    return BufferedToeplitz(
        noise_multiplier=1,
        weights=softmax([0, *of_weights])[1:].astype(precision).tolist(),
        decays=expit(of_decays).astype(precision).tolist(),
    )


def _first_guess(buffers: int, reach: int) -> Floats:
    """Exponentials with lifetimes of up to about `reach` steps, whose sum falls as 1 / sqrt(j), as the best c does."""
    lifetimes = 1 + np.geomspace(max(reach, 2) / 2, 0.5, buffers, endpoint=False)
    return np.concatenate([-np.log(lifetimes) / 2, logit(1 - 1 / lifetimes)])
