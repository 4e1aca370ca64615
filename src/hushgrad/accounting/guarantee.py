"""A privacy guarantee that a reviewer can read, and can recompute from its file alone."""

import json
import os
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from hushgrad import checks
from hushgrad.accounting import document, limits
from hushgrad.accounting.composition import composed_epsilon, plan_of
from hushgrad.accounting.events import ADJACENCIES, Event
from hushgrad.accounting.statement import format_epsilon, statement
from hushgrad.errors import DataError, SettingError
from hushgrad.version import __version__

# Another platform or release may settle on another grid, which moves the bound by less than this.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 5e-4, 1e-7

# Keyed by everything that epsilon depends on, so a copy is cheap and a changed copy is never stale.
_cached_epsilon = lru_cache(maxsize=64)(composed_epsilon)


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    """An (epsilon, delta) guarantee. The events are the source of truth: epsilon is derived from them.

    Attributes:
        events: Every noised release that is charged.
        delta: The delta at which epsilon is stated.
        unit: What is protected, such as "example" or "patient".
        adjacency: How neighbouring data sets differ: "add-remove", "zero-out" or "replace".
        dataset_size: The public number of units; under "add-remove", a declared figure.
        trust: Who must be trusted for the guarantee to hold.
        initial_weights: Where the weights came from before training.
        public: What was taken as public, and so not charged.
        not_covered: What else the guarantee says nothing about.
        void: Why the guarantee does not hold, if it does not.
        weights_sha256: The hash of the released weights.
        version: The release of Hushgrad that made the guarantee.
    """

    events: tuple[Event, ...]
    delta: float
    unit: str
    adjacency: str
    dataset_size: int
    trust: str
    initial_weights: str
    public: tuple[str, ...] = ()
    not_covered: tuple[str, ...] = ()
    void: str | None = None
    weights_sha256: str | None = None
    version: str = __version__

    def __post_init__(self) -> None:
        if not plan_of(self.events):
            raise SettingError("events must hold at least one Event, but is empty.")
        checks.choice("adjacency", self.adjacency, ADJACENCIES)
        for name in ("unit", "trust", "initial_weights", "version"):
            limits.text(name, getattr(self, name))
        if self.void is not None:
            limits.text("void", self.void)
        digest = self.weights_sha256
        if digest is not None and not re.fullmatch("[0-9a-f]{64}", limits.text("weights_sha256", digest)):
            raise SettingError(f"weights_sha256 must be 64 lower-case hex digits, but is {digest!r:.80}.")
        limits.settle(
            self,
            events=tuple(self.events),
            delta=limits.delta(self.delta),
            dataset_size=checks.count("dataset_size", self.dataset_size),
            public=_texts("public", self.public),
            not_covered=_texts("not_covered", self.not_covered),
        )

    @property
    def epsilon(self) -> float:
        """An upper bound on the cost of all the events. It means nothing if `void` is set."""
        return _cached_epsilon(self.events, delta=self.delta, adjacency=self.adjacency)

    @property
    def accountant(self) -> str:
        return "the smaller of two upper bounds: privacy loss distribution (PLD) and Renyi (RDP)"

    def __str__(self) -> str:
        return statement(self)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that strict JSON can hold: an infinite epsilon is None."""
        return document.encode(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    @classmethod
    def from_dict(cls, data: object) -> Self:
        """The guarantee in `data`. Raises DataError if it is malformed or understates its epsilon."""
        try:
            settings, stated = document.decode(data, cls)
            guarantee = cls(**settings)
        except (SettingError, OverflowError) as error:
            raise DataError(f"The guarantee is malformed: {error}") from error
        if stated < guarantee.epsilon * (1 - _RELATIVE_TOLERANCE) - _ABSOLUTE_TOLERANCE:
            cost = format_epsilon(guarantee.epsilon)
            raise DataError(
                f"The guarantee states epsilon {stated!r}, but its events cost {cost}. "
                "It was altered or damaged: do not rely on it, and get the original."
            )
        return guarantee

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls.from_dict(document.parse(text))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """The guarantee in a JSON file, a release folder, or a run folder that holds `release/`."""
        limits.instance("path", path, str, os.PathLike)
        file, text = document.load(path)
        try:
            return cls.from_json(text)
        except DataError as error:
            raise DataError(f"{str(file)!r}: {error}") from error


def _texts(name: str, values: tuple[str, ...]) -> tuple[str, ...]:
    limits.instance(name, values, tuple, list)
    return tuple(limits.text(f"each of {name}", value) for value in values)
