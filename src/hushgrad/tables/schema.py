"""What is public about a table: each input's encoding and the target, whether declared in JSON or learned.

A release's `model.json` holds a complete schema. A cell's code depends on that cell and the schema alone.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import Field, dataclass, field, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from hushgrad import checks
from hushgrad.aliases import FilePath, JsonObject, JsonValue, KeywordArguments
from hushgrad.errors import DataError, SettingError
from hushgrad.tables.cells import Cells
from hushgrad.tables.parsing import fold, tidy
from hushgrad.tasks.release_files import TABLE_ENCODINGS
from hushgrad.tasks.table_format import MAX_COLUMNS, TableFormat
from hushgrad.tasks.table_predictions import ENCODING_KIND

MAX_ENTRIES = 1000
UNLABELLED = -100  # which PyTorch's cross-entropy ignores
_PLAIN = TableFormat(decimal_point=True)

FORMAT = "hushgrad-schema"
# In a release of version 1, the text None is not a missing value.
VERSION = 2
# Version 3 adds `values`, `dates` and `link`. A schema without them keeps its version, which checkpoints compare.
_LATEST_VERSION = 3
LINKS = ("identity", "log")
_MAX_BYTES = 2**26


@dataclass(frozen=True, kw_only=True)
class SchemaEntry:
    """A part of a schema, whose fields are the keys of its JSON object."""

    name: str

    @classmethod
    def from_dict(cls, entry: Mapping[str, JsonValue]) -> Self:
        """Return the entry that a JSON object describes. An unknown key or a bad value is a SettingError."""
        known = [entry.name for entry in cls._stored_fields()]
        for key in entry:
            if key not in known:
                raise SettingError(f"there is no key {key!r:.40}.{checks.did_you_mean(key, known)}")
        if not isinstance(entry.get("name"), str):
            raise SettingError("a name is needed, as text.")
        values: KeywordArguments = {key: tuple(v) if isinstance(v, list) else v for key, v in entry.items()}
        return cls(**values)

    def to_dict(self) -> JsonObject:
        """Return the JSON object, without the fields that have their default."""
        values = {f.name: getattr(self, f.name) for f in self._stored_fields() if getattr(self, f.name) != f.default}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}

    @classmethod
    def _stored_fields(cls) -> list[Field[object]]:
        return [entry for entry in fields(cls) if entry.metadata.get("stored", True)]

    def _put(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class InputColumn(SchemaEntry):
    """An input's encoding. Its features are a number's, then one for each category, value and missing cell.

    Attributes:
        knots: A feature rises from 0 to 1 between each knot and the next.
        thresholds: In place of knots; a feature says whether the number reaches each.
        values: Numbers that each have a feature of their own as well, such as hours or the codes of diagnoses.
        dates: Whether the numbers are dates, in days since 1970. It changes only how they are shown.
        usual: The value whose features are zero. Centring shortens the gradients, so less is lost to clipping.
        centres: In place of `usual`, what is subtracted from each feature.
        scale: Multiplies the number's features.
        none_is_missing: Whether a cell that pandas would read as missing, such as None, is the same as an empty one.
            It follows from the schema's version.
    """

    knots: tuple[float, ...] = ()
    thresholds: tuple[float, ...] = ()
    categories: tuple[str, ...] = ()
    values: tuple[float, ...] = ()
    dates: bool = False
    missing: bool = False
    usual: Any = None
    centres: tuple[float, ...] = ()
    scale: float = 1.0
    none_is_missing: bool = field(default=True, metadata={"stored": False})

    def __post_init__(self) -> None:
        self._put("knots", _rising("knots", self.knots))
        self._put("thresholds", _rising("thresholds", self.thresholds))
        self._put("categories", _labels("categories", self.categories))
        self._put("values", _rising("values", self.values))
        self._put("centres", _within("centres", self.centres, self.width))
        checks.number("scale", self.scale, "above 0 and at most 100", lambda x: 0 < x <= 100)
        if len(self.knots) == 1 or (self.knots and self.thresholds):
            raise SettingError("give two knots or more, or else thresholds.")
        if self.values and not self.steps:
            raise SettingError("values go with knots or thresholds. Without those, list them as categories.")
        for key in ("missing", "dates"):
            if not isinstance(getattr(self, key), bool):
                raise SettingError(f"{key} must be true or false, but is {getattr(self, key)!r:.40}.")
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
        """How many features the column has."""
        return self.steps + len(self.categories) + len(self.values) + self.missing

    @property
    def value_codes(self) -> np.ndarray:
        """The code of each of the `values`."""
        return self.steps + len(self.categories) + 1 + np.arange(len(self.values))

    def codes(self, cells: Cells) -> np.ndarray:
        """Return each cell's code, from which the encoder makes its features.

        A number's runs from 0 to `steps`. Each other feature has one whole number, and `width + 1` is any other cell.
        """
        cells = self.with_missing(cells)
        codes = np.full(len(cells), self.width + 1, np.float32)
        if self.steps:
            rows = ~np.isnan(cells.numbers)
            codes[rows] = self.positions(cells.numbers[rows])
        if self.values:
            nearest = np.searchsorted(self.values, cells.numbers).clip(max=len(self.values) - 1)
            listed = np.array(self.values, float)[nearest] == cells.numbers
            codes[listed] = self.value_codes[nearest[listed]]
        if self.categories:
            indices = indices_in(self.categories, cells)
            np.copyto(codes, indices + self.steps + 1, where=indices >= 0, casting="unsafe")
        if self.missing:
            codes[cells.missing] = self.width
        elif self.none_is_missing:
            folded = list(map(fold, self.categories))
            if "none" in folded:
                codes[cells.missing] = self.steps + 1 + folded.index("none")
        return codes

    def with_missing(self, cells: Cells) -> Cells:
        """Return `cells` with None made missing, unless this column has one feature for None and one for missing."""
        kept_apart = self.missing and "None" in self.categories
        return cells.as_pandas_reads() if self.none_is_missing and not kept_apart else cells

    def positions(self, numbers: np.ndarray) -> np.ndarray:
        """Return the codes of `numbers`: where they lie among the knots or thresholds."""
        if self.thresholds:
            return np.searchsorted(self.thresholds, numbers, side="right")
        return np.interp(numbers, self.knots, np.arange(len(self.knots)))

    def centring(self) -> np.ndarray:
        """Return what is subtracted from each feature."""
        if self.centres:
            return np.array(self.centres)
        indices = np.arange(self.width)
        if self.usual is not None:
            usual = Cells.of([self.usual], _PLAIN)
            code = self.codes(usual)[0]
            if code <= self.steps:
                return np.clip(code - indices, 0, 1)
            position = self.positions(usual.numbers)[0] if code in self.value_codes else 0
            return np.clip(position - indices, 0, 1) + (indices == code - 1)
        listed = (indices < self.steps + len(self.categories)) / max(len(self.categories), 1)
        return np.where(indices < self.steps, 1 - (indices + 0.5) / max(self.steps, 1), listed)


@dataclass(frozen=True, kw_only=True)
class Target(SchemaEntry):
    """What is predicted: one of `classes`, or a number within `range`. With neither, that is still to be learned.

    Attributes:
        classes: Of two, the second is the positive outcome.
        shares: How common each class is.
        rest: Whether the last class stands for every label that is not listed.
        range: The least and the greatest prediction of a regression.
        mean: What is subtracted from a number to standardise it for the model.
        deviation: The standard deviation that it is then divided by.
        link: "log" if the columns' effects multiply the number, and "identity" if they add to it. None leaves that to
            be learned, or else means "identity".
    """

    classes: tuple[str, ...] = ()
    shares: tuple[float, ...] = ()
    rest: bool = False
    range: tuple[float, ...] = ()
    mean: float | None = None
    deviation: float | None = None
    link: str | None = None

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
        if self.link is not None:
            checks.choice("link", self.link, LINKS)
            if not self.range or (self.link == "log" and (self.range[0] < 0 or (self.mean or 0) <= 0)):
                raise SettingError("link needs a range, and a log link one with no negative number and a mean above 0.")

    @property
    def known(self) -> bool:
        """Whether the classes or the range are known."""
        return bool(self.classes or self.range)

    @property
    def relative_mean(self) -> float:
        """A regression's mean, in standard deviations."""
        assert self.mean is not None
        assert self.deviation is not None
        return self.mean / self.deviation

    def labels(self, cells: Cells) -> np.ndarray:
        """Return each cell's class number, or `UNLABELLED`; in a regression its standardised number, or NaN."""
        if self.mean is not None and self.deviation is not None:
            with np.errstate(over="ignore"):
                return np.clip((cells.numbers - self.mean) / self.deviation, -1e18, 1e18).astype(np.float32)
        indices = indices_in(self.classes, cells).astype(np.int64)
        indices[indices < 0] = len(self.classes) - 1 if self.rest else UNLABELLED
        indices[cells.missing] = UNLABELLED
        return indices


def indices_in(labels: Sequence[str], cells: Cells) -> np.ndarray:
    """Return each cell's index among `labels`, or -1.

    A text takes the label that has its letter case, or else the first that differs from it only in case.
    """
    listed = Cells.of(labels, _PLAIN)
    texts = [(index, listed.spellings[code]) for index, code in enumerate(listed.spelling_codes) if code >= 0]
    by_case = {tidy(text): index for index, text in texts}
    by_word = {fold(text): index for index, text in reversed(texts)}
    if len(by_word) == len(by_case):
        indices = np.array([*(by_word.get(word, -1) for word in cells.words), -1], np.int32)[cells.codes]
    else:
        found = (by_case.get(tidy(text), by_word.get(fold(text), -1)) for text in cells.spellings)
        indices = np.array([*found, -1], np.int32)[cells.spelling_codes]
    order = np.argsort(listed.numbers)[: np.count_nonzero(~np.isnan(listed.numbers))]
    if len(order):
        nearest = order[np.searchsorted(listed.numbers[order], cells.numbers).clip(max=len(order) - 1)]
        indices = np.where(listed.numbers[nearest] == cells.numbers, nearest, indices)
    return indices


def _listed(name: str, values: object) -> tuple[Any, ...]:
    if not isinstance(values, tuple) or not all(isinstance(value, str | int | float) for value in values):
        raise SettingError(f"{name} must be a list of numbers or texts.")
    if len(values) > 3 * MAX_ENTRIES + 1 or (name != "centres" and len(values) > MAX_ENTRIES):
        raise SettingError(f"{name} may list at most {MAX_ENTRIES:,} values.")
    return values


def _labels(name: str, values: object) -> tuple[str, ...]:
    labels = tuple(map(str, _listed(name, values)))
    own = indices_in(labels, Cells.of(labels, _PLAIN))
    for index, label in enumerate(labels):
        if own[index] != index:
            fault = "which means a missing value" if own[index] < 0 else "twice"
            raise SettingError(f"{name} lists {label!r:.40}, {fault}.")
    return labels


def _rising(name: str, values: object) -> tuple[float, ...]:
    """Return `values` as numbers, checked to be finite and rising. Dates may be given as text."""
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


_TARGET_KEYS = [entry.name for entry in fields(Target) if entry.name != "name"]
_KEYS = ["format", "format_version", "kind", "target", *_TARGET_KEYS, "columns", "other_columns", "left_out", "learned"]


@dataclass(frozen=True, kw_only=True)
class Schema:
    """The declared or learned columns.

    Attributes:
        target: None if the schema does not name it.
        kinds: "number" or "category", for the columns of which nothing else is declared.
        closed: Whether the columns that are not listed are ignored. Otherwise they are learned.
        left_out: The identifiers, and the columns of which nothing could be learned.
        learned: Whether a run learned some of it, at a cost to its own budget.
        model: The built-in model's name, if the schema is a release's.
        version: A release's schema keeps the version that it was written in, so that it predicts the same.
    """

    target: Target | None = None
    columns: tuple[InputColumn, ...] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)
    closed: bool = False
    left_out: tuple[str, ...] = ()
    learned: bool = False
    model: str | None = None
    version: int = VERSION

    @property
    def complete(self) -> bool:
        """Whether nothing is left to learn, whatever the table."""
        return self.closed and not self.kinds and self.target is not None and self.target.known

    def to_dict(self) -> JsonObject:
        """Return the schema as the `encoding` of a `model.json`, which `read_schema` reads."""
        target = {} if self.target is None else self.target.to_dict()
        is_latest = "link" in target or any(column.values or column.dates for column in self.columns)
        return {
            "format": FORMAT,
            "format_version": _LATEST_VERSION if is_latest else min(self.version, VERSION),
            "kind": ENCODING_KIND,
            "target": target.pop("name", None),
            **target,
            "columns": [
                *map(InputColumn.to_dict, self.columns),
                *({"name": n, "kind": k} for n, k in self.kinds.items()),
            ],
            "other_columns": "ignore" if self.closed else "learn",
            "left_out": list(self.left_out),
            "learned": self.learned,
        }


def read_schema(source: FilePath | Mapping[str, Any]) -> Schema:
    """Read a schema or a `model.json`, given as its content, its file, or a run's or release's folder."""
    if isinstance(source, Mapping):
        return _parsed(source, "the schema")
    if not isinstance(source, str | os.PathLike):
        raise SettingError(f"schema must be a path or a dict, but is a {type(source).__name__}.")
    path = Path(source)
    if os.path.isdir(path):
        path = (path / "release" if (path / "release").is_dir() else path) / "model.json"
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"Cannot read the schema {str(path)!r}: {getattr(error, 'strerror', error)}.") from error
    return _parsed(content, f"the schema {str(path)!r}")


def _parsed(content: JsonValue, name: str) -> Schema:
    with _locating_errors(f"In {name}"):
        content, model = _unwrapped(content)
        for key in content:
            if key not in _KEYS:
                raise SettingError(f"there is no key {key!r:.40}.{checks.did_you_mean(str(key), _KEYS)}")
        version = content.get("format_version", 1)
        if content.get("format", FORMAT) != FORMAT or version not in (1, VERSION, _LATEST_VERSION):
            raise SettingError(
                f"the format is not {FORMAT} version 1 to {_LATEST_VERSION}. Correct it, or upgrade Hushgrad."
            )
        if "kind" not in content:  # Only a release's schema has that key.
            version = VERSION
        usually = "ignore" if content.get("kind") == "schema" else "learn"
        others = checks.choice("other_columns", content.get("other_columns", usually), ("learn", "ignore"))
        entries = content.get("columns", [])
        left_out = content.get("left_out", [])
        if not _is_list(entries, Mapping) or not _is_list(left_out, str):
            raise SettingError(f"columns must list at most {MAX_COLUMNS:,} objects, and left_out as many names.")
    about = {key: content[key] for key in _TARGET_KEYS if key in content}
    target = None
    if about or content.get("target") is not None:
        with _locating_errors(f"In {name}, for the target"):
            target = Target.from_dict({"name": content.get("target"), **about})
    columns = []
    kinds = {}
    seen = set() if target is None else {target.name}
    for index, entry in enumerate(entries, 1):
        with _locating_errors(f"In {name}, for column {entry.get('name', index)!r:.60}"):
            if set(entry) == {"name", "kind"} and isinstance(entry["name"], str):
                kinds[entry["name"]] = checks.choice("kind", entry["kind"], ("number", "category"))
            elif "kind" in entry:
                raise SettingError("kind goes with a name alone. Leave it out.")
            else:
                columns.append(replace(InputColumn.from_dict(entry), none_is_missing=version > 1))
            if entry["name"] in seen:
                raise SettingError("the name is the target's, or is listed twice.")
            seen.add(entry["name"])
    return Schema(
        target=target,
        columns=tuple(columns),
        kinds=kinds,
        closed=others == "ignore",
        left_out=tuple(left_out),
        learned=bool(content.get("learned")),
        model=model,
        version=version,
    )


def _unwrapped(content: JsonValue) -> tuple[Mapping[str, Any], str | None]:
    """Return the schema inside a `model.json`, with the model's name."""
    if not isinstance(content, Mapping):
        raise SettingError("the whole must be a JSON object.")
    if "encoding" not in content and content.get("format") != "hushgrad-model":
        return content, None
    encoding = content.get("encoding")
    architecture = content.get("architecture")
    if not isinstance(encoding, Mapping) or encoding.get("kind") not in TABLE_ENCODINGS:
        raise SettingError("the model is not one that was trained on a table with named columns.")
    classes = {"classes": content["class_names"]} if "class_names" in content else {}
    return {**classes, **encoding}, architecture.get("name") if isinstance(architecture, Mapping) else None


def _is_list(values: object, kind: type) -> bool:
    return isinstance(values, list | tuple) and len(values) <= MAX_COLUMNS and all(isinstance(v, kind) for v in values)


@contextmanager
def _locating_errors(where: str) -> Iterator[None]:
    try:
        yield
    except (SettingError, DataError) as error:
        raise DataError(f"{where}, {error}") from None
