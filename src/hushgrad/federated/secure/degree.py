"""How many neighbours a client needs, and how many of them may rebuild its secrets.

Clients sit on a ring in uniformly random order, so a client's neighbours are a draw without replacement from the
others. Every tail below is a ratio of whole numbers; the only slack is a union bound over places on the ring.
"""

import math
from fractions import Fraction
from functools import lru_cache

from hushgrad.errors import SettingError

MOST_NEIGHBOURS = 512
# So few clients can afford the complete graph, which leaves nothing to chance and allows the highest threshold.
COMPLETE_UP_TO = 32

_choose = lru_cache(4096)(math.comb)


@lru_cache
def degree_and_threshold(
    clients: int, corrupt: int, dropouts: int, privacy_failure: float, abort_failure: float
) -> tuple[int, int]:
    """The least degree within both failure probabilities, and the highest threshold that it allows."""
    sparse = range(2, clients - 1, 2) if clients > COMPLETE_UP_TO else ()
    for degree in (*sparse, clients - 1):
        if degree > MOST_NEIGHBOURS:
            break
        exposure = Fraction(privacy_failure) - _cut(clients, corrupt + dropouts, degree)
        if exposure < 0:
            continue
        abort = Fraction(abort_failure) - _cut(clients, dropouts, degree)
        threshold = degree - _most_drawn(clients, dropouts, degree, abort)
        if threshold > _most_drawn(clients, corrupt, degree, exposure):
            return degree, threshold
    raise SettingError(
        f"With {corrupt} corrupt and {dropouts} dropping out of {clients} clients, each would need more than "
        f"{MOST_NEIGHBOURS} neighbours. Lower corrupt or dropout, or sum smaller groups."
    )


def _cut(clients: int, removed: int, degree: int) -> Fraction:
    """Bounds the chance that the rest fall apart, which takes two separate runs of degree / 2 removed clients."""
    if degree == clients - 1:
        return Fraction(0)
    return Fraction(_choose(clients, 2) * _choose(removed, degree), _choose(clients, degree))


def _most_drawn(clients: int, marked: int, degree: int, failure: Fraction) -> int:
    """The most marked neighbours that any client has, except with probability `failure`."""
    others = clients - 1
    allowed = math.floor(failure * _choose(others, degree) / clients)
    ways = 0
    for drawn in range(min(degree, marked), 0, -1):
        ways += _choose(marked, drawn) * _choose(others - marked, degree - drawn)
        if ways > allowed:
            return drawn
    return 0
