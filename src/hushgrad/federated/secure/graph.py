"""Who masks with whom: a ring in random order, each client joined to the nearest on both sides."""

import numpy as np

from hushgrad.federated.secure.masks import apply_masks


class Graph:
    """The same for everybody who knows `seed`. With `degree` one below `clients` it is complete.

    A client's neighbours stand in slots: whoever is in its slot j has it in slot degree - 1 - j.
    """

    def __init__(self, seed: bytes, clients: int, degree: int) -> None:
        lots = np.zeros(clients, "<u8")
        apply_masks(lots, [(seed, True)])
        self._ring = np.argsort(lots, kind="stable")
        self._place = np.empty_like(self._ring)
        self._place[self._ring] = np.arange(clients)
        self._behind, self._ahead = degree // 2, degree - degree // 2
        self._offsets = np.concatenate([np.arange(1, self._ahead + 1), np.arange(-self._behind, 0)])

    def neighbours(self, clients: int | np.ndarray) -> np.ndarray:
        """Shape (degree,) for one client, (len(clients), degree) for several."""
        return self._ring[np.add.outer(self._place[clients], self._offsets) % len(self._ring)]

    def count_neighbours(self, present: np.ndarray) -> np.ndarray:
        """How many of each client's neighbours are present."""
        around = present[self._ring].take(np.arange(-self._behind - 1, len(present) + self._ahead), mode="wrap")
        running = np.cumsum(around)
        return (running[-len(present) :] - running[: len(present)])[self._place] - present

    def connects(self, present: np.ndarray) -> bool:
        """Whether those present form one piece. A ring survives one gap that no edge spans, but not two."""
        places = np.flatnonzero(present[self._ring])
        return bool(np.count_nonzero(np.diff(places, append=places[0] + len(present)) > self._ahead) < 2)
