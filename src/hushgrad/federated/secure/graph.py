"""The graph of who masks with whom, and how dense it must be.

Clients sit on a ring in uniformly random order, each joined to the nearest on both sides, so a client's neighbours are
a draw without replacement from the others. Every tail probability below is a ratio of whole numbers; the only slack is
a union bound over positions on the ring.
"""

import math
from fractions import Fraction
from functools import lru_cache

import numpy as np

from hushgrad.errors import SettingError
from hushgrad.federated.secure.masks import apply_masks

MAX_NEIGHBOURS = 512
# So few clients can afford the complete graph, which cannot fail and allows the highest threshold.
_MAX_COMPLETE_CLIENTS = 32

_choose = lru_cache(4096)(math.comb)


class Graph:
    """A Harary graph of `clients` with `degree` neighbours each, the same for everybody who knows `seed`.

    With `degree` one below `clients` it is complete. A client's neighbours are numbered by slot: whoever is in its
    slot j has it in slot degree - 1 - j.
    """

    def __init__(self, seed: bytes, clients: int, degree: int) -> None:
        sort_keys = np.zeros(clients, "<u8")
        apply_masks(sort_keys, [(seed, True)])
        self._ring = np.argsort(sort_keys, kind="stable")
        self._position = np.empty_like(self._ring)
        self._position[self._ring] = np.arange(clients)
        self._behind = degree // 2
        self._ahead = degree - self._behind
        self._offsets = np.concatenate([np.arange(1, self._ahead + 1), np.arange(-self._behind, 0)])

    def neighbours(self, clients: int | np.ndarray) -> np.ndarray:
        """Return the neighbours by slot: of shape (degree,) for one client, (len(clients), degree) for several."""
        return self._ring[np.add.outer(self._position[clients], self._offsets) % len(self._ring)]

    def count_neighbours(self, present: np.ndarray) -> np.ndarray:
        """Return how many of each client's neighbours are `present` (a boolean for each client)."""
        around = present[self._ring].take(np.arange(-self._behind - 1, len(present) + self._ahead), mode="wrap")
        running = np.cumsum(around)
        return (running[-len(present) :] - running[: len(present)])[self._position] - present

    def connects(self, present: np.ndarray) -> bool:
        """Return whether the `present` clients are connected: a ring survives one gap that no edge spans, not two."""
        positions = np.flatnonzero(present[self._ring])
        return bool(np.count_nonzero(np.diff(positions, append=positions[0] + len(present)) > self._ahead) < 2)


@lru_cache
def degree_and_threshold(
    clients: int, corrupt: int, dropouts: int, privacy_failure: float, abort_failure: float
) -> tuple[int, int]:
    """Return the lowest degree within both failure probabilities, and the highest Shamir threshold that it allows.

    `corrupt` and `dropouts` are numbers of clients. Raises a SettingError if no degree up to the limit will do.
    """
    sparse = range(2, clients - 1, 2) if clients > _MAX_COMPLETE_CLIENTS else ()
    for degree in (*sparse, clients - 1):
        if degree > MAX_NEIGHBOURS:
            break
        exposure = Fraction(privacy_failure) - _disconnection_bound(clients, corrupt + dropouts, degree)
        if exposure < 0:
            continue
        abort = Fraction(abort_failure) - _disconnection_bound(clients, dropouts, degree)
        threshold = degree - _max_marked_neighbours(clients, dropouts, degree, abort)
        if threshold > _max_marked_neighbours(clients, corrupt, degree, exposure):
            return degree, threshold
    raise SettingError(
        f"With {corrupt} corrupt and {dropouts} dropping out of {clients} clients, each would need more than "
        f"{MAX_NEIGHBOURS} neighbours. Lower corrupt or dropout, or sum smaller groups."
    )


def _disconnection_bound(clients: int, removed: int, degree: int) -> Fraction:
    """Bound the probability that the rest are disconnected, which takes two runs of degree / 2 removed clients."""
    if degree == clients - 1:
        return Fraction(0)
    return Fraction(_choose(clients, 2) * _choose(removed, degree), _choose(clients, degree))


def _max_marked_neighbours(clients: int, marked: int, degree: int, failure: Fraction) -> int:
    """Return the most marked neighbours that any client has, except with probability `failure`."""
    others = clients - 1
    allowed = math.floor(failure * _choose(others, degree) / clients)
    ways = 0
    for drawn in range(min(degree, marked), 0, -1):
        ways += _choose(marked, drawn) * _choose(others - marked, degree - drawn)
        if ways > allowed:
            return drawn
    return 0
