"""The one procedure by which every arm's learning rate is chosen."""

from collections.abc import Callable
from typing import TypeVar

FACTOR = 3
FARTHEST = 6

Result = TypeVar("Result")


def climb(attempt: Callable[[int], Result | None], beats: Callable[[Result, Result], bool]) -> int:
    """The best power of `FACTOR` to multiply the starting rate by. `attempt` tries one, and is None if its run fails.

    It goes down while that helps, or until a run survives. If the first step down does not help, it goes up.
    """
    best, best_result = 0, attempt(0)
    for direction in (-1, 1):
        for power in range(direction, direction * (FARTHEST + 1), direction):
            result = attempt(power)
            if best_result is not None and (result is None or not beats(result, best_result)):
                break
            best, best_result = power, result
        if best:
            break
    return 0 if best_result is None else best
