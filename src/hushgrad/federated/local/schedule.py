"""How much a client trains in one round, and on which of its examples."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hushgrad import checks
from hushgrad.errors import SettingError
from hushgrad.randomness import Keystream


class Minibatch(NamedTuple):
    """A range of the examples that a client sees in a round."""

    start: int
    size: int
    turn: tuple[int, bool, int]
    """Ascends. An epoch's short last minibatch has the same turn in all clients, so that they can take it together."""


@dataclass(frozen=True, kw_only=True)
class LocalTraining:
    """What a client does in one round: `epochs` or `steps`, by default one epoch.

    Args:
        epochs: shuffled passes over the client's data. The last minibatch of each may be short.
        steps: in place of `epochs`, this many minibatches, all full. The data is shuffled anew when too little of it
            is left for one.
        batch_size: the examples in a minibatch; by default, and at most, all that the client has.

    Raises:
        SettingError: if both `epochs` and `steps` are given, or a value is not a positive whole number.
    """

    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise SettingError(f"Local training takes epochs or steps, but has both: {self.epochs} and {self.steps}.")
        for name in ("epochs", "steps", "batch_size"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checks.count(f"local {name}", value))

    def minibatches(self, examples: int) -> list[Minibatch]:
        """Return the steps of a client with this many examples, as ranges of its `order`."""
        if not examples:
            return []
        size = self._size(examples)
        if self.steps is not None:
            return [Minibatch(step * size, size, (0, False, step)) for step in range(self.steps)]
        full, rest = divmod(examples, size)
        found = []
        for epoch in range(self.epochs or 1):
            found += [Minibatch(epoch * examples + step * size, size, (epoch, False, step)) for step in range(full)]
            if rest:
                found.append(Minibatch((epoch + 1) * examples - rest, rest, (epoch, True, 0)))
        return found

    def order(self, examples: int, stream: Keystream) -> np.ndarray:
        """Return the indices of the examples that a client sees, one minibatch after another."""
        if not examples:
            return np.empty(0, np.int64)
        size = self._size(examples)
        passes = self.epochs or 1
        used = examples
        seen = None
        if self.steps is not None:
            used = examples - examples % size
            seen = self.steps * size
            passes = math.ceil(seen / used)
        keys = stream.read(passes * examples, np.uint64).reshape(passes, examples)
        return keys.argsort(1)[:, :used].reshape(-1)[:seen]

    def _size(self, examples: int) -> int:
        return min(examples, self.batch_size or examples)
