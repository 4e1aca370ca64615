"""One run with both kinds of canary, each included by a fair coin of its own."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc, expit

from hushgrad.accounting import Plan, analytic, format_epsilon
from hushgrad.accounting.numerics import bisect
from hushgrad.analysis.audit.harness import SPARE_CELLS, Rig
from hushgrad.analysis.audit.results import Check, Guesses

# Input canaries are made from the task's own units, of which they take at most this share.
_MOST_TAKEN = 0.25
_MOST_NOISE_STEPS = 2048
_LEAST_DEVIATION = 1e-3

# The shares of the canaries to guess on, fixed beforehand. Few guesses suit faint traces, and many suit plain ones.
GUESSED_SHARES = (0.05, 0.2, 0.8)

_NORMAL = NormalDist()

_LARGEST = 30.0


class CanaryRun(NamedTuple):
    guesses: dict[str, Guesses]
    noise: np.ndarray
    """(steps, cells) on the spare cells, in stated deviations."""
    batch_sizes: list[int]
    units: int


def run_canaries(rig: Rig, count: int, level: float) -> CanaryRun:
    """Both bounds hold together, except with a chance of `level`."""
    plan = rig.plan
    random = rig.random
    taken = random.permutation(rig.filled)[: min(count, int(_MOST_TAKEN * len(rig.filled)))]
    inputs = rig.everyone[taken]
    others = np.setdiff1d(np.arange(len(rig.everyone)), taken)
    if rig.labels is not None:
        inputs = inputs.changed(relabel=random.integers(1, rig.labels.classes, len(inputs.examples)))
    if plan.sampling == "fixed":
        # Beyond the declared size, one unit's presence would change the others' chance of being drawn.
        count = min(count, plan.size // 2)
        inputs = inputs[: plan.size // 4]
        others = random.permutation(others)[: plan.size - count - len(inputs)]
    gradient_in = random.random(count) < 0.5
    input_in = random.random(len(inputs)) < 0.5
    gradients = rig.chosen(np.arange(count), np.where(gradient_in, rig.strength, -rig.strength))
    # Where a neighbour replaces a unit, a canary that is out gives way to its opposite.
    gradients = gradients if plan.adjacency == "replace" else gradients[gradient_in]

    cast = rig.everyone[others] + inputs[input_in] + gradients
    run = rig.start(cast, rig.seed())
    before = rig.losses(run.model, inputs)
    evidence = np.zeros(count)
    noise = []
    for step, sums in enumerate(rig.watch(run)):
        if rig.discarded(sums):
            continue
        cells = sums[rig.matrix].numpy()
        deviation = rig.deviations(list(sums), step)[rig.matrix]
        bound = rig.policy.bound(list(sums))
        length = list(bound.limits.values())[bound.column(rig.matrix)] / rig.policy.sensitivity
        evidence += _evidence(cells[:count] / length, deviation / length, plan)
        # A long run is watched at its start and at its end.
        if min(step, plan.steps - 1 - step) < _MOST_NOISE_STEPS // 2:
            noise.append(cells[-SPARE_CELLS:] / deviation)
    with np.errstate(invalid="ignore"):
        learned = before - rig.losses(run.model, inputs)
    kinds = {"gradient": (evidence, gradient_in), "input": (learned, input_in)}
    guesses = {name: best_guesses(*kind, delta=plan.delta, level=level / len(kinds)) for name, kind in kinds.items()}
    return CanaryRun(guesses, np.array(noise).reshape(-1, SPARE_CELLS), run.batch_sizes, len(cast))


def canary_check(kind: str, guesses: Guesses, claimed: float) -> Check:
    bound = guesses.epsilon_lower_bound
    found = f"epsilon is at least {shown_from_below(bound)}, and the claim is {format_epsilon(claimed)}"
    if guesses.reach <= claimed:
        found += f"; so few canaries cannot show over {guesses.reach:.2f}"
    return Check(f"{kind} canaries", bound <= claimed, found)


def shown_from_below(bound: float) -> str:
    return f"{int(bound * 100) / 100:g}"


def _evidence(sums: np.ndarray, deviation: float, plan: Plan) -> np.ndarray:
    """One step's log likelihood ratio for a canary that adds 1 to its sum whenever it is drawn."""
    rate = min(plan.sample_rate, 1 - 1e-9)
    variance = max(deviation, _LEAST_DEVIATION) ** 2

    def against_none(values: np.ndarray) -> np.ndarray:
        return np.logaddexp(np.log1p(-rate), np.log(rate) + (np.nan_to_num(values) - 0.5) / variance)

    return against_none(sums) - (against_none(-sums) if plan.adjacency == "replace" else 0)


def best_guesses(scores: np.ndarray, included: np.ndarray, *, delta: float, level: float) -> Guesses:
    """Guess that the highest scores are in and the lowest out. The bound is wrong with a chance of `level` at most."""
    ranked = included[np.argsort(np.nan_to_num(scores), kind="stable")]
    canaries = len(scores)
    level /= len(GUESSED_SHARES)
    tried = []
    for share in GUESSED_SHARES:
        half = min(canaries // 2, max(1, round(share * canaries / 2)))
        right = int(ranked[canaries - half :].sum() + (~ranked[:half]).sum())
        tried.append((epsilon_lower_bound(canaries, 2 * half, right, delta, level), 2 * half, right))
    bound, guesses, right = max(tried)
    shift = gaussian_shift(canaries, guesses, right, level)
    return Guesses(
        canaries=canaries,
        guesses=guesses,
        right=right,
        epsilon_lower_bound=bound,
        gaussian_estimate=analytic.epsilon(shift, delta) if shift else 0.0,
        reach=max(epsilon_lower_bound(canaries, count, count, delta, level) for _, count, _ in tried),
    )


def epsilon_lower_bound(canaries: int, guesses: int, right: int, delta: float, level: float) -> float:
    """The largest epsilon that so many right guesses refute at `level` (Steinke, Nasr and Jagielski, 2023)."""

    def refuted(epsilon: float) -> bool:
        # The chance of at least `right` successes, then of one fewer, and so on.
        tails = bdtrc(np.arange(right - 1, -2, -1), guesses, expit(epsilon))
        slopes = (tails[1:] - tails[0]) / np.arange(1, right + 1)
        return bool(tails[0] + 2 * canaries * delta * slopes.max(initial=0) <= level)

    return bisect(refuted, good=0.0, bad=_LARGEST) if refuted(0.0) else 0.0


def gaussian_shift(canaries: int, guesses: int, right: int, level: float) -> float:
    """The largest mu for which they refute mu-Gaussian privacy (Mahloujifar, Melis and Chaudhuri, 2024)."""

    def refuted(shift: float) -> bool:
        hits = level * right / canaries
        misses = level * (guesses - right) / canaries
        for count in range(right - 1, -1, -1):
            more = max(misses, _NORMAL.cdf(_NORMAL.inv_cdf(hits) - shift))
            hits = hits + (more - misses) * count / (guesses - count)
            misses = more
            if hits + misses > guesses / canaries:
                return True
        return False

    return bisect(refuted, good=0.0, bad=_LARGEST) if refuted(0.0) else 0.0
