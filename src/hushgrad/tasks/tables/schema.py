"""What is public about a table, as JSON declares it. A release's `model.json` holds a complete schema."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from hushgrad import checks
from hushgrad.errors import DataError, SettingError
from hushgrad.tasks.tables.calibration import ENCODING_KIND, ENCODING_KINDS
from hushgrad.tasks.tables.columns import Column, Target
from hushgrad.tasks.tables.formats import MOST_COLUMNS

FORMAT = "hushgrad-schema"
# In a release of version 1, the text None is not a missing value.
VERSION = 2
_MOST_BYTES = 2**26
_TARGET_KEYS = [entry.name for entry in fields(Target) if entry.name != "name"]
_KEYS = ["format", "format_version", "kind", "target", *_TARGET_KEYS, "columns", "other_columns", "left_out", "learned"]


@dataclass(frozen=True, kw_only=True)
class Schema:
    """The declared or learned columns.

    Attributes:
        target: None if the schema does not name it.
        kinds: "number" or "category", for the columns of which nothing else is declared.
        closed: whether the columns that are not listed are ignored. Otherwise they are learned.
        left_out: the identifiers, and the columns of which nothing could be learned.
        learned: whether a run learned some of it, at a cost to its own budget.
        model: the built-in model's name, if the schema is a release's.
        version: a release's schema keeps the version that it was written in, so that it predicts the same.
    """

    target: Target | None = None
    columns: tuple[Column, ...] = ()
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

    def to_dict(self) -> dict[str, Any]:
        target = {} if self.target is None else self.target.to_dict()
        return {
            "format": FORMAT,
            "format_version": self.version,
            "kind": ENCODING_KIND,
            "target": target.pop("name", None),
            **target,
            "columns": [*map(Column.to_dict, self.columns), *({"name": n, "kind": k} for n, k in self.kinds.items())],
            "other_columns": "ignore" if self.closed else "learn",
            "left_out": list(self.left_out),
            "learned": self.learned,
        }


def read_schema(source: str | os.PathLike[str] | Mapping[str, Any]) -> Schema:
    """From a schema or a `model.json`: its content, its file, or a run's or release's folder."""
    if isinstance(source, Mapping):
        return _parsed(source, "the schema")
    if not isinstance(source, str | os.PathLike):
        raise SettingError(f"schema must be a path or a dict, but is a {type(source).__name__}.")
    path = Path(source)
    if os.path.isdir(path):
        path = (path / "release" if (path / "release").is_dir() else path) / "model.json"
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"Cannot read the schema {str(path)!r}: {getattr(error, 'strerror', error)}.") from error
    return _parsed(content, f"the schema {str(path)!r}")


def _parsed(content: Any, name: str) -> Schema:
    with _placing(f"In {name}"):
        content, model = _unwrapped(content)
        for key in content:
            if key not in _KEYS:
                raise SettingError(f"there is no key {key!r:.40}.{checks.did_you_mean(str(key), _KEYS)}")
        version = content.get("format_version", 1)
        if content.get("format", FORMAT) != FORMAT or version not in (1, VERSION):
            raise SettingError(f"the format is not {FORMAT} version 1 or {VERSION}. Correct it, or upgrade Hushgrad.")
        if "kind" not in content:  # Only a release's schema has that key.
            version = VERSION
        usually = "ignore" if content.get("kind") == "schema" else "learn"
        others = checks.choice("other_columns", content.get("other_columns", usually), ("learn", "ignore"))
        entries, left_out = content.get("columns", []), content.get("left_out", [])
        if not _is_list(entries, Mapping) or not _is_list(left_out, str):
            raise SettingError(f"columns must list at most {MOST_COLUMNS:,} objects, and left_out as many names.")
    about, target = {key: content[key] for key in _TARGET_KEYS if key in content}, None
    if about or content.get("target") is not None:
        with _placing(f"In {name}, for the target"):
            target = Target.from_dict({"name": content.get("target"), **about})
    columns, kinds, seen = [], {}, {target and target.name}
    for place, entry in enumerate(entries, 1):
        with _placing(f"In {name}, for column {entry.get('name', place)!r:.60}"):
            if set(entry) == {"name", "kind"} and isinstance(entry["name"], str):
                kinds[entry["name"]] = checks.choice("kind", entry["kind"], ("number", "category"))
            elif "kind" in entry:
                raise SettingError("kind goes with a name alone. Leave it out.")
            else:
                columns.append(replace(Column.from_dict(entry), none_is_missing=version > 1))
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


def _unwrapped(content: Any) -> tuple[Mapping[str, Any], str | None]:
    """The schema inside a `model.json`, with the model's name."""
    if not isinstance(content, Mapping):
        raise SettingError("the whole must be a JSON object.")
    if "encoding" not in content and content.get("format") != "hushgrad-model":
        return content, None
    encoding, architecture = content.get("encoding"), content.get("architecture")
    if not isinstance(encoding, Mapping) or encoding.get("kind") not in ENCODING_KINDS:
        raise SettingError("the model is not one that was trained on a table with named columns.")
    classes = {"classes": content["class_names"]} if "class_names" in content else {}
    return {**classes, **encoding}, architecture.get("name") if isinstance(architecture, Mapping) else None


def _is_list(values: object, kind: type) -> bool:
    return isinstance(values, list | tuple) and len(values) <= MOST_COLUMNS and all(isinstance(v, kind) for v in values)


@contextmanager
def _placing(place: str) -> Iterator[None]:
    try:
        yield
    except (SettingError, DataError) as error:
        raise DataError(f"{place}, {error}") from None
