"""Replacing some of PyTorch's attributes for the length of a pass, where it has no hook for what a pass must see."""

import threading
from collections.abc import Mapping


class Monkeypatches:
    """A context that keeps some attributes replaced while any thread is inside.

    All threads see the replacements, so each must act as the original does for a thread that is not in a pass.

    Args:
        replacements: The new value for each owner, such as a module or a class, and name of an attribute.
    """

    def __init__(self, replacements: Mapping[tuple[object, str], object]) -> None:
        self._replacements = replacements
        self._originals = {(owner, name): vars(owner)[name] for owner, name in replacements}
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *_: object) -> None:
        self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._users += change
            for (owner, name), value in (self._replacements if self._users else self._originals).items():
                setattr(owner, name, value)
