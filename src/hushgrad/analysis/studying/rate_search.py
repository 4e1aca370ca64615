"""The one procedure by which every arm's learning rate is chosen."""

from collections.abc import Callable
from typing import Any

FACTOR = 3
FARTHEST = 6


def climb(merit: Callable[[int], Any]) -> int:
    """The best power of `FACTOR` to multiply the starting rate by. `merit` tries one, and is None if its run fails.

    It goes down while that helps, or until a run survives. If the first step down does not help, it goes up.
    """
    best, best_merit = 0, merit(0)
    for direction in (-1, 1):
        for power in range(direction, direction * (FARTHEST + 1), direction):
            tried = merit(power)
            if best_merit is not None and (tried is None or tried <= best_merit):
                break
            best, best_merit = power, tried
        if best:
            break
    return 0 if best_merit is None else best
