"""From right guesses about canaries, each included by a fair coin, to a lower bound on epsilon."""

from statistics import NormalDist

import numpy as np
from scipy.special import bdtrc, expit

from hushgrad.accounting import analytic
from hushgrad.accounting.numerics import bisect
from hushgrad.analysis.audit.results import Guesses

# The shares of the canaries to guess on, fixed beforehand. Few guesses suit faint traces, and many suit plain ones.
GUESSED_SHARES = (0.05, 0.2, 0.8)

_NORMAL = NormalDist()
_LARGEST = 30.0


def best_guesses(scores: np.ndarray, included: np.ndarray, *, delta: float, level: float) -> Guesses:
    """Guess that the highest scores are in and the lowest out. The bound is wrong with a chance of `level` at most."""
    ranked, canaries = included[np.argsort(np.nan_to_num(scores), kind="stable")], len(scores)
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
        hits, misses = level * right / canaries, level * (guesses - right) / canaries
        for count in range(right - 1, -1, -1):
            more = max(misses, _NORMAL.cdf(_NORMAL.inv_cdf(hits) - shift))
            hits, misses = hits + (more - misses) * count / (guesses - count), more
            if hits + misses > guesses / canaries:
                return True
        return False

    return bisect(refuted, good=0.0, bad=_LARGEST) if refuted(0.0) else 0.0
