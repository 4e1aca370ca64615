"""What is known about one column, whether it was declared or learned. A cell's code depends on that cell alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from itertools import pairwise
from typing import Any, Self

import numpy as np

from hushgrad import checks
from hushgrad.errors import SettingError
from hushgrad.tasks.tables.cells import Cells
from hushgrad.tasks.tables.formats import TableFormat
from hushgrad.tasks.tables.parsing import fold, tidy

MOST_ENTRIES = 1000
UNLABELLED = -100  # which PyTorch's cross-entropy ignores
_PLAIN = TableFormat(decimal_point=True)


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A part of a schema, with the fields that its JSON has."""

    name: str

    @classmethod
    def from_dict(cls, entry: Mapping[str, Any]) -> Self:
        known = [entry.name for entry in cls._stored_fields()]
        for key in entry:
            if key not in known:
                raise SettingError(f"there is no key {key!r:.40}.{checks.did_you_mean(key, known)}")
        if not isinstance(entry.get("name"), str):
            raise SettingError("a name is needed, as text.")
        values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in entry.items()}
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        values = {f.name: getattr(self, f.name) for f in self._stored_fields() if getattr(self, f.name) != f.default}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}

    @classmethod
    def _stored_fields(cls) -> list[Field[object]]:
        return [entry for entry in fields(cls) if entry.metadata.get("stored", True)]

    def _put(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class Column(Entry):
    """An input. Its features are those of the number, then one for each category, then one for a missing value.

    Attributes:
        knots: a feature rises from 0 to 1 between each knot and the next.
        thresholds: in place of knots; a feature says whether the number reaches each.
        usual: the value whose features are zero. Centring shortens the gradients, so less is lost to clipping.
        centres: in place of `usual`, what is subtracted from each feature.
        scale: multiplies the number's features.
        none_is_missing: whether a cell that pandas would read as missing, such as None, is the same as an empty one.
            It follows from the schema's version.
    """

    knots: tuple[float, ...] = ()
    thresholds: tuple[float, ...] = ()
    categories: tuple[str, ...] = ()
    missing: bool = False
    usual: Any = None
    centres: tuple[float, ...] = ()
    scale: float = 1.0
    none_is_missing: bool = field(default=True, metadata={"stored": False})

    def __post_init__(self) -> None:
        self._put("knots", _rising("knots", self.knots))
        self._put("thresholds", _rising("thresholds", self.thresholds))
        self._put("categories", _labels("categories", self.categories))
        self._put("centres", _within("centres", self.centres, self.width))
        checks.number("scale", self.scale, "above 0 and at most 100", lambda x: 0 < x <= 100)
        if len(self.knots) == 1 or (self.knots and self.thresholds):
            raise SettingError("give two knots or more, or else thresholds.")
        if not isinstance(self.missing, bool):
            raise SettingError(f"missing must be true or false, but is {self.missing!r:.40}.")
        if not self.width:
            raise SettingError("give its categories, knots or thresholds, or its kind.")
        if self.usual is not None and self.codes(Cells.of([self.usual], _PLAIN))[0] > self.width:
            raise SettingError(f"usual must be a value that the column can hold, but is {self.usual!r:.40}.")

    @property
    def steps(self) -> int:
        """How many features a number has."""
        return max(len(self.knots) - 1, len(self.thresholds))

    @property
    def width(self) -> int:
        return self.steps + len(self.categories) + self.missing

    def codes(self, cells: Cells) -> np.ndarray:
        """From 0 to `steps` for a number, then one whole number for each other feature, and the last for the rest."""
        cells = self.understood(cells)
        codes = np.full(len(cells), self.width + 1, np.float32)
        if self.steps:
            rows = ~np.isnan(cells.numbers)
            codes[rows] = self.positions(cells.numbers[rows])
        if self.categories:
            places = places_in(self.categories, cells)
            np.copyto(codes, places + self.steps + 1, where=places >= 0, casting="unsafe")
        if self.missing:
            codes[cells.missing] = self.width
        elif self.none_is_missing and "none" in (folded := list(map(fold, self.categories))):
            codes[cells.missing] = self.steps + 1 + folded.index("none")
        return codes

    def understood(self, cells: Cells) -> Cells:
        """Return `cells` with None made missing, unless this column has one feature for None and one for missing."""
        kept_apart = self.missing and "None" in self.categories
        return cells.as_pandas_reads() if self.none_is_missing and not kept_apart else cells

    def positions(self, numbers: np.ndarray) -> np.ndarray:
        if self.thresholds:
            return np.searchsorted(self.thresholds, numbers, side="right")
        return np.interp(numbers, self.knots, np.arange(len(self.knots)))

    def centring(self) -> np.ndarray:
        if self.centres:
            return np.array(self.centres)
        places = np.arange(self.width)
        if self.usual is not None:
            code = self.codes(Cells.of([self.usual], _PLAIN))[0]
            return np.clip(code - places, 0, 1) if code <= self.steps else (places == code - 1).astype(float)
        listed = (places < self.steps + len(self.categories)) / max(len(self.categories), 1)
        return np.where(places < self.steps, 1 - (places + 0.5) / max(self.steps, 1), listed)


@dataclass(frozen=True, kw_only=True)
class Target(Entry):
    """What is predicted: one of `classes`, or a number within `range`. With neither, that is still to be learned.

    Attributes:
        classes: of two, the second is the positive outcome.
        shares: how common each class is.
        rest: whether the last class stands for every label that is not listed.
        mean, deviation: by which a number is standardised for the model.
    """

    classes: tuple[str, ...] = ()
    shares: tuple[float, ...] = ()
    rest: bool = False
    range: tuple[float, ...] = ()
    mean: float | None = None
    deviation: float | None = None

    def __post_init__(self) -> None:
        self._put("classes", _labels("classes", self.classes))
        self._put("shares", _within("shares", self.shares, len(self.classes)))
        self._put("range", _rising("range", self.range))
        if len(self.classes) == 1 or len(self.range) not in (0, 2) or (self.classes and self.range):
            raise SettingError("give two classes or more, or else a range of two numbers.")
        if 0 in self.shares or not isinstance(self.rest, bool):
            raise SettingError("shares must be above 0, and rest true or false.")
        if self.range:
            low, high = self.range
            mean = (low + high) / 2 if self.mean is None else self.mean
            self._put("mean", checks.number("mean", mean, "a finite number", math.isfinite))
            deviation = (high - low) / 4 if self.deviation is None else self.deviation
            self._put("deviation", checks.positive("deviation", deviation))
        elif self.mean is not None or self.deviation is not None:
            raise SettingError("mean and deviation need a range.")

    @property
    def known(self) -> bool:
        return bool(self.classes or self.range)

    def labels(self, cells: Cells) -> np.ndarray:
        """Class numbers, with `UNLABELLED` for any other cell; or standardised numbers, with NaN."""
        if self.mean is not None and self.deviation is not None:
            with np.errstate(over="ignore"):
                return np.clip((cells.numbers - self.mean) / self.deviation, -1e18, 1e18).astype(np.float32)
        places = places_in(self.classes, cells).astype(np.int64)
        places[places < 0] = len(self.classes) - 1 if self.rest else UNLABELLED
        places[cells.missing] = UNLABELLED
        return places


def places_in(labels: Sequence[str], cells: Cells) -> np.ndarray:
    """Return each cell's place among `labels`, or -1.

    A text takes the label that has its letter case, or else the first that differs from it only in case.
    """
    listed = Cells.of(labels, _PLAIN)
    texts = [(place, listed.spellings[code]) for place, code in enumerate(listed.spelling_codes) if code >= 0]
    by_case = {tidy(text): place for place, text in texts}
    by_word = {fold(text): place for place, text in reversed(texts)}
    if len(by_word) == len(by_case):
        places = np.array([*(by_word.get(word, -1) for word in cells.words), -1], np.int32)[cells.codes]
    else:
        found = (by_case.get(tidy(text), by_word.get(fold(text), -1)) for text in cells.spellings)
        places = np.array([*found, -1], np.int32)[cells.spelling_codes]
    order = np.argsort(listed.numbers)[: np.count_nonzero(~np.isnan(listed.numbers))]
    if len(order):
        nearest = order[np.searchsorted(listed.numbers[order], cells.numbers).clip(max=len(order) - 1)]
        places = np.where(listed.numbers[nearest] == cells.numbers, nearest, places)
    return places


def _listed(name: str, values: object) -> tuple[Any, ...]:
    if not isinstance(values, tuple) or not all(isinstance(value, str | int | float) for value in values):
        raise SettingError(f"{name} must be a list of numbers or texts.")
    if len(values) > 2 * MOST_ENTRIES + 1 or (name != "centres" and len(values) > MOST_ENTRIES):
        raise SettingError(f"{name} may list at most {MOST_ENTRIES:,} values.")
    return values


def _labels(name: str, values: object) -> tuple[str, ...]:
    labels = tuple(map(str, _listed(name, values)))
    own = places_in(labels, Cells.of(labels, _PLAIN))
    for place, label in enumerate(labels):
        if own[place] != place:
            fault = "which means a missing value" if own[place] < 0 else "twice"
            raise SettingError(f"{name} lists {label!r:.40}, {fault}.")
    return labels


def _rising(name: str, values: object) -> tuple[float, ...]:
    """Dates may be given as text."""
    numbers = tuple(
        v if isinstance(v, int | float) else Cells.of([v], _PLAIN).numbers.item() for v in _listed(name, values)
    )
    if not all(abs(number) < 1e300 for number in numbers) or any(a >= b for a, b in pairwise(map(float, numbers))):
        raise SettingError(f"{name} must list finite numbers or dates, in rising order.")
    return numbers


def _within(name: str, values: object, count: int) -> tuple[float, ...]:
    numbers = tuple(checks.number(name, v, "from 0 to 1", lambda x: 0 <= x <= 1) for v in _listed(name, values))
    if len(numbers) not in (0, count):
        raise SettingError(f"{name} must list {count} numbers, but lists {len(numbers)}.")
    return numbers
