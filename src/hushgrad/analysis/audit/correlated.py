"""What an audit does differently under correlated noise: it undoes the correlation, and watches who joins which step.

A series here has a row for every step of a run, from the first on.
"""

import math

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import bdtrc, logsumexp

from hushgrad.accounting import Plan
from hushgrad.accounting.correlation import CyclicPoisson, FixedTurns
from hushgrad.analysis.audit.harness import Harness
from hushgrad.analysis.audit.results import FALSE_ALARM, AuditCheck

# The most values that the series of a run with canaries may hold: its steps times its cells.
MAX_SERIES_VALUES = 1 << 26

_WATCHED_UNITS = 200
_MIN_STD = 1e-3


def decorrelated(series: np.ndarray, plan: Plan) -> np.ndarray:
    """Return C times `series`, in which the stated noise is independent. Without correlation, that is `series`."""
    if plan.correlation is None:
        return series
    steps = len(series)
    length = next_fast_len(2 * steps, real=True)
    response = rfft(plan.correlation.matrix.coefficients(steps), length)
    return irfft(rfft(np.nan_to_num(series), length, axis=0) * response[:, None], length, axis=0)[:steps]


def canary_scores(series: np.ndarray, std: float, plan: Plan) -> np.ndarray:
    """Return about the log likelihood ratio of a canary in each column, which adds 1 in the steps that it joins.

    Its place in the pattern is secret, so the likelihood is averaged over the places.
    """
    assert plan.correlation is not None
    pattern = plan.correlation.pattern
    steps = len(series)
    energy = np.square(plan.correlation.matrix.coefficients(steps)).sum()
    variance = max(std, _MIN_STD) ** 2
    # C^T C times the series: the filter that is matched to joining each step.
    matched = decorrelated(decorrelated(series, plan)[::-1], plan)[::-1]

    def against_none(values: np.ndarray) -> np.ndarray:
        if isinstance(pattern, FixedTurns):
            laps = np.arange(pattern.participations) * plan.size
            places = np.arange(plan.batch_size // 2, plan.size, plan.batch_size)
            turns = ((place + laps) // plan.batch_size for place in places)
            return logsumexp([values[own[own < steps]].sum(0) / variance for own in turns], axis=0)
        rate = min(pattern.rate, 1 - 1e-9)
        each = np.logaddexp(np.log1p(-rate), np.log(rate) + (values - energy / 2) / variance)
        return logsumexp([each[group :: pattern.groups].sum(0) for group in range(pattern.groups)], axis=0)

    return against_none(matched) - (against_none(-matched) if plan.adjacency == "replace" else 0)


def pattern_check(harness: Harness) -> AuditCheck:
    """Check that, in a whole run with the noise off, every unit keeps to the stated participation pattern."""
    plan = harness.plan
    canaries = harness.gradient_canaries(np.arange(_WATCHED_UNITS), harness.strength)
    run = harness.start(canaries, harness.seed(), noise=False)
    joined = np.array([sums[harness.matrix][:_WATCHED_UNITS].float().numpy() != 0 for sums in harness.watch(run)])
    if len(joined) != plan.steps:
        found = f"the run took {len(joined):,} steps, and the guarantee states {plan.steps:,}"
        return AuditCheck("sampling", False, found)
    own_steps = [np.flatnonzero(column) for column in joined.T]
    if isinstance(plan.sampler, FixedTurns):
        return _turns_check(plan.sampler, own_steps)
    assert isinstance(plan.sampler, CyclicPoisson)
    return _groups_check(plan.sampler, own_steps, plan.steps)


def _turns_check(turns: FixedTurns, own_steps: list[np.ndarray]) -> AuditCheck:
    most = max(map(len, own_steps))
    closest = min((int(np.diff(own).min()) for own in own_steps if len(own) > 1), default=None)
    found = f"a unit joined up to {most:,} of the steps, and the guarantee states {turns.participations:,}"
    if closest is not None:
        found += f"; the closest two were {closest:,} apart, and it states {turns.separation:,}"
    return AuditCheck("sampling", most <= turns.participations and (closest or math.inf) >= turns.separation, found)


def _groups_check(cyclic: CyclicPoisson, own_steps: list[np.ndarray], steps: int) -> AuditCheck:
    strays = sum(len(set(own % cyclic.groups)) > 1 for own in own_steps)
    if strays:
        return AuditCheck("sampling", False, f"{strays:,} of {len(own_steps):,} units joined steps of several groups")
    joins = sum(map(len, own_steps))
    offers = len(own_steps) * math.ceil(steps / cyclic.groups)
    expected = len(own_steps) * steps / cyclic.groups * cyclic.rate
    found = (
        f"{len(own_steps):,} units each kept to one of {cyclic.groups:,} groups, and joined {joins:,} steps in all, "
        f"where the stated sampler gives {expected:,.0f}"
    )
    return AuditCheck("sampling", bool(bdtrc(joins - 1, offers, cyclic.rate) >= FALSE_ALARM / 2), found)
