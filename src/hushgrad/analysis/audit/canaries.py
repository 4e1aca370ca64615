"""A lower bound on epsilon from one run with canaries, each of which is included with probability 1/2.

A gradient canary is guessed from what the optimizer was handed, and an input canary from the final model's loss.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc, expit

from hushgrad.accounting import Plan, analytic, format_epsilon
from hushgrad.accounting.numerics import bisect
from hushgrad.analysis.audit.correlated import MAX_SERIES_VALUES, canary_scores, decorrelated
from hushgrad.analysis.audit.harness import SPARE_CELLS, Harness
from hushgrad.analysis.audit.results import AuditCheck, Guesses
from hushgrad.errors import SettingError

# Input canaries are made from the task's own units, of which they take at most this fraction.
_MAX_INPUT_CANARY_FRACTION = 0.25
_MAX_NOISE_STEPS = 2048
_MIN_STD = 1e-3

# The fractions of the canaries to guess on, fixed beforehand. Few guesses suit faint traces, and many clear ones.
_GUESSED_FRACTIONS = (0.05, 0.2, 0.8)

_NORMAL = NormalDist()

_MAX_EPSILON = 30.0


class CanaryRun(NamedTuple):
    """What the run with canaries showed: the guesses by kind of canary, and what the other checks need of it."""

    guesses: dict[str, Guesses]
    noise: np.ndarray
    """The noise on the spare cells, (steps, cells), in stated standard deviations and without its correlation."""
    batch_sizes: list[int]
    units: int


def run_canaries(harness: Harness, count: int, significance: float) -> CanaryRun:
    """Train once with up to `count` canaries of each kind, and guess which were included.

    The two lower bounds hold together, except with probability `significance`.
    """
    plan = harness.plan
    if plan.correlation is not None and plan.steps * (count + SPARE_CELLS) > MAX_SERIES_VALUES:
        raise SettingError(
            f"An audit of noise 'correlated' keeps a value for every step and canary, so steps times (canaries + "
            f"{SPARE_CELLS:,}) must be at most {MAX_SERIES_VALUES:,}. Take fewer steps or canaries."
        )
    random = harness.random
    taken = random.permutation(harness.nonempty)[: min(count, int(_MAX_INPUT_CANARY_FRACTION * len(harness.nonempty)))]
    inputs = harness.own_units[taken]
    others = np.setdiff1d(np.arange(len(harness.own_units)), taken)
    if harness.labels is not None:
        inputs = inputs.changed(relabel=random.integers(1, harness.labels.classes, len(inputs.examples)))
    if plan.sampling == "fixed":
        # Beyond the declared size, one unit's presence would change the others' probability of being drawn.
        count = min(count, plan.size // 2)
        inputs = inputs[: plan.size // 4]
        others = random.permutation(others)[: plan.size - count - len(inputs)]
    gradient_in = random.random(count) < 0.5
    input_in = random.random(len(inputs)) < 0.5
    gradients = harness.gradient_canaries(np.arange(count), np.where(gradient_in, harness.strength, -harness.strength))
    # Where a neighbour replaces a unit, a canary that is out gives way to its opposite.
    gradients = gradients if plan.adjacency == "replace" else gradients[gradient_in]

    unit_set = harness.own_units[others] + inputs[input_in] + gradients
    run = harness.start(unit_set, harness.seed())
    before = harness.losses(run.model, inputs)
    evidence = np.zeros(count)
    noise = []
    series = []
    for step, sums in enumerate(harness.watch(run)):
        if harness.discarded(sums):
            continue
        cells = sums[harness.matrix].numpy()
        std = harness.noise_stds(list(sums), step)[harness.matrix]
        bound = harness.policy.bound(list(sums))
        length = list(bound.limits.values())[bound.column(harness.matrix)] / harness.policy.sensitivity
        if plan.correlation is not None:
            series.append(cells[:count] / length)
            noise.append(cells[-SPARE_CELLS:] / std)
            continue
        evidence += _log_likelihood_ratio(cells[:count] / length, std / length, plan)
        # A long run is watched at its start and at its end.
        if min(step, plan.steps - 1 - step) < _MAX_NOISE_STEPS // 2:
            noise.append(cells[-SPARE_CELLS:] / std)
    if series:
        evidence = canary_scores(np.array(series), std / length, plan)
        noise = list(decorrelated(np.array(noise), plan)[-_MAX_NOISE_STEPS:])
    with np.errstate(invalid="ignore"):
        learned = before - harness.losses(run.model, inputs)
    kinds = {"gradient": (evidence, gradient_in), "input": (learned, input_in)}
    guesses = {
        name: best_guesses(scores, included, delta=plan.delta, significance=significance / len(kinds))
        for name, (scores, included) in kinds.items()
    }
    return CanaryRun(guesses, np.array(noise).reshape(-1, SPARE_CELLS), run.batch_sizes, len(unit_set))


def canary_check(kind: str, guesses: Guesses, claimed: float) -> AuditCheck:
    """Return a check that passes unless the lower bound from `guesses` exceeds the claimed epsilon."""
    bound = guesses.epsilon_lower_bound
    found = f"epsilon is at least {format_lower_bound(bound)}, and the claim is {format_epsilon(claimed)}"
    if guesses.reach <= claimed:
        found += f"; so few canaries cannot show over {guesses.reach:.2f}"
    return AuditCheck(f"{kind} canaries", bound <= claimed, found)


def format_lower_bound(bound: float) -> str:
    """Return `bound` as text, rounded down to two decimals so that it still holds."""
    return f"{int(bound * 100) / 100:g}"


def _log_likelihood_ratio(sums: np.ndarray, std: float, plan: Plan) -> np.ndarray:
    """Return one step's log likelihood ratio for a canary that adds 1 to its sum whenever it is drawn."""
    rate = min(plan.sample_rate, 1 - 1e-9)
    variance = max(std, _MIN_STD) ** 2

    def against_none(values: np.ndarray) -> np.ndarray:
        return np.logaddexp(np.log1p(-rate), np.log(rate) + (np.nan_to_num(values) - 0.5) / variance)

    return against_none(sums) - (against_none(-sums) if plan.adjacency == "replace" else 0)


def best_guesses(scores: np.ndarray, included: np.ndarray, *, delta: float, significance: float) -> Guesses:
    """Guess that the canaries with the highest scores are in and the lowest out, and return the best bound.

    That bound is wrong with probability `significance` at most.
    """
    ranked = included[np.argsort(np.nan_to_num(scores), kind="stable")]
    canaries = len(scores)
    significance /= len(_GUESSED_FRACTIONS)
    tried = []
    for fraction in _GUESSED_FRACTIONS:
        half = min(canaries // 2, max(1, round(fraction * canaries / 2)))
        right = int(ranked[canaries - half :].sum() + (~ranked[:half]).sum())
        tried.append((epsilon_lower_bound(canaries, 2 * half, right, delta, significance), 2 * half, right))
    bound, guesses, right = max(tried)
    shift = gaussian_shift(canaries, guesses, right, significance)
    return Guesses(
        canaries=canaries,
        guesses=guesses,
        right=right,
        epsilon_lower_bound=bound,
        gaussian_estimate=analytic.epsilon(shift, delta) if shift else 0.0,
        reach=max(epsilon_lower_bound(canaries, count, count, delta, significance) for _, count, _ in tried),
    )


def epsilon_lower_bound(canaries: int, guesses: int, right: int, delta: float, significance: float) -> float:
    """Return the largest epsilon that so many right guesses refute (Steinke, Nasr and Jagielski, 2023)."""

    def refuted(epsilon: float) -> bool:
        # The probability of at least `right` successes, then of one fewer, and so on.
        tails = bdtrc(np.arange(right - 1, -2, -1), guesses, expit(epsilon))
        slopes = (tails[1:] - tails[0]) / np.arange(1, right + 1)
        return bool(tails[0] + 2 * canaries * delta * slopes.max(initial=0) <= significance)

    return bisect(refuted, good=0.0, bad=_MAX_EPSILON) if refuted(0.0) else 0.0


def gaussian_shift(canaries: int, guesses: int, right: int, significance: float) -> float:
    """Return the largest mu for which the guesses refute mu-GDP (Mahloujifar, Melis and Chaudhuri, 2024)."""

    def refuted(shift: float) -> bool:
        hits = significance * right / canaries
        misses = significance * (guesses - right) / canaries
        for count in range(right - 1, -1, -1):
            more = max(misses, _NORMAL.cdf(_NORMAL.inv_cdf(hits) - shift))
            hits = hits + (more - misses) * count / (guesses - count)
            misses = more
            if hits + misses > guesses / canaries:
                return True
        return False

    return bisect(refuted, good=0.0, bad=_MAX_EPSILON) if refuted(0.0) else 0.0
