"""A privacy guarantee that a reviewer can read, and can recompute from its file alone."""

import json
import math
import os
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

from hushgrad import checks
from hushgrad.accounting import document, limits
from hushgrad.accounting.composition import composed_epsilon, plan_of
from hushgrad.accounting.events import ADJACENCIES, Event
from hushgrad.accounting.numerics import decimal_sum, rounded_down, rounded_up
from hushgrad.accounting.search import Search
from hushgrad.accounting.statement import format_epsilon, statement
from hushgrad.errors import DataError, SettingError
from hushgrad.version import __version__

# Another platform or release may settle on another grid, which moves the bound by less than this.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 5e-4, 1e-7

_INHERITED_VOID = "it builds on a release whose guarantee is void: "

# Keyed by everything that epsilon depends on, so a copy is cheap and a changed copy is never stale.
_cached_epsilon = lru_cache(maxsize=64)(composed_epsilon)


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    """An (epsilon, delta) guarantee. The events are the source of truth: epsilon is derived from them.

    Attributes:
        events: Every noised release that is charged; after a search, those of the winning trial.
        delta: The delta at which epsilon is stated, the inherited deltas included.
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
        run_id: 32 random hex digits, which name the run in ledgers and checkpoints.
        search: The search that chose this result, if one did. It is charged in place of `events`.
        inherited: The earlier releases that this one builds on, each with only its own spend. See `after`.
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
    run_id: str | None = None
    search: Search | None = None
    inherited: tuple["Guarantee", ...] = ()

    def __post_init__(self) -> None:
        if not plan_of(self.events):
            raise SettingError("events must hold at least one Event, but is empty.")
        checks.choice("adjacency", self.adjacency, ADJACENCIES)
        for name in ("unit", "trust", "initial_weights", "version"):
            limits.text(name, getattr(self, name))
        if self.void is not None:
            limits.text("void", self.void)
        for name, length in (("weights_sha256", 64), ("run_id", 32)):
            if getattr(self, name) is not None:
                limits.hex_digits(name, getattr(self, name), length)
        if self.search is not None:
            limits.instance("search", self.search, Search)
            if not self.search.includes(self.events):
                raise SettingError("events must have the sampling, noise and steps of one of the search's candidates.")
        limits.instance("inherited", self.inherited, tuple, list)
        limits.settle(
            self,
            events=tuple(self.events),
            delta=limits.delta(self.delta),
            dataset_size=checks.count("dataset_size", self.dataset_size),
            public=limits.texts("public", self.public),
            not_covered=limits.texts("not_covered", self.not_covered),
            inherited=tuple(self.inherited),
        )
        self._check_inherited()

    def _check_inherited(self) -> None:
        limits.at_most("the number of inherited releases", len(self.inherited), limits.MOST_INHERITED)
        for earlier in self.inherited:
            limits.instance("each of inherited", earlier, Guarantee)
            if (earlier.unit, earlier.adjacency) != (self.unit, self.adjacency):
                raise SettingError(
                    f"The earlier release protects one {earlier.unit!r} under {earlier.adjacency}, but this one "
                    f"protects one {self.unit!r} under {self.adjacency}. Their costs cannot be added: "
                    "use the earlier unit and adjacency."
                )
            if earlier.run_id is not None and earlier.run_id == self.run_id:
                raise SettingError(f"A run cannot inherit from itself, but both have the run_id {self.run_id}.")
            if earlier.inherited or (earlier.void is not None and self.void is None):
                raise SettingError("inherited must be flat, and void only if this guarantee is. Build it with after().")
        if self._own_delta < limits.SMALLEST_DELTA:
            raise SettingError(f"delta must be above the total of the inherited deltas, but is {self.delta!r}.")

    @property
    def _own_delta(self) -> float:
        return rounded_down(decimal_sum([self.delta, *(-earlier.delta for earlier in self.inherited)]))

    @property
    def own(self) -> Self:
        """This release's spend alone, without what it inherits."""
        return replace(self, delta=self._own_delta, inherited=()) if self.inherited else self

    @property
    def epsilon(self) -> float:
        """An upper bound on the whole cost, what is inherited included. It means nothing if `void` is set."""
        if self.inherited:
            parts = [part.epsilon for part in (*self.inherited, self.own)]
            return math.inf if math.inf in parts else rounded_up(decimal_sum(parts))
        if self.search is not None:
            return self.search.epsilon(delta=self.delta, adjacency=self.adjacency)
        return float(_cached_epsilon(self.events, delta=self.delta, adjacency=self.adjacency))

    @property
    def accountant(self) -> str:
        method = "the smaller of two upper bounds: privacy loss distribution (PLD) and Renyi (RDP)"
        if self.search is not None:
            method = "Renyi (RDP), with Papernot and Steinke's bound for the best of a random number of trials"
        return method + ("; the inherited epsilons and deltas are added" if self.inherited else "")

    def after(self, earlier: "Guarantee") -> Self:
        """This guarantee for a result that builds on `earlier`, such as by starting from its weights.

        The later settings were chosen after seeing the earlier release, so the epsilons and deltas are summed.
        """
        limits.instance("earlier", earlier, Guarantee)
        # A run that is reached along two lines of descent happened once.
        added = [p for p in (*earlier.inherited, earlier.own) if p.run_id is None or p not in self.inherited]
        void = self.void
        if void is None and earlier.void is not None:
            void = earlier.void if earlier.void.startswith(_INHERITED_VOID) else _INHERITED_VOID + earlier.void
        return replace(
            self,
            inherited=(*self.inherited, *added),
            delta=rounded_up(decimal_sum([self.delta, *(part.delta for part in added)])),
            public=tuple(dict.fromkeys(self.public + earlier.public)),
            not_covered=tuple(dict.fromkeys(self.not_covered + earlier.not_covered)),
            void=void,
        )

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
            settings["inherited"] = [cls.from_dict(earlier) for earlier in settings["inherited"]]
            guarantee = cls(**settings)
        except (SettingError, OverflowError, RecursionError) as error:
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
