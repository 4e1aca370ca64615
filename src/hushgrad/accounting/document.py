"""The guarantee's file format: strict JSON, in which a missing or unknown field is an error."""

import json
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.accounting.events import NOISES, SAMPLINGS, ClippedSum, Event
from hushgrad.accounting.search import Search
from hushgrad.errors import DataError

if TYPE_CHECKING:
    from hushgrad.accounting.guarantee import Guarantee

FORMAT = "hushgrad-guarantee"
FORMAT_VERSION = 2
FILE_NAME = "guarantee.json"
LARGEST_FILE = 4 * 2**20

_DERIVED = ("format", "format_version", "epsilon", "accountant")
# What version 1 lacks, and the values that say so.
_NEW_AT_TOP: dict[str, Any] = {"run_id": None, "search": None, "inherited": []}
_NEW_IN_QUERY: dict[str, Any] = {"details": []}


def encode(guarantee: "Guarantee") -> dict[str, Any]:
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "void": guarantee.void,
        "epsilon": guarantee.epsilon if guarantee.epsilon < math.inf else None,
        "delta": guarantee.delta,
        "unit": guarantee.unit,
        "adjacency": guarantee.adjacency,
        "dataset_size": guarantee.dataset_size,
        "accountant": guarantee.accountant,
        "events": [encode_event(event) for event in guarantee.events],
        "search": None if guarantee.search is None else encode_search(guarantee.search),
        "inherited": [encode(earlier) for earlier in guarantee.inherited],
        "trust": guarantee.trust,
        "initial_weights": guarantee.initial_weights,
        "public": list(guarantee.public),
        "not_covered": list(guarantee.not_covered),
        "weights_sha256": guarantee.weights_sha256,
        "run_id": guarantee.run_id,
        "version": guarantee.version,
    }


def encode_search(search: Search) -> dict[str, Any]:
    candidates = [[encode_event(event) for event in events] for events in search.candidates]
    return {"mean_trials": search.mean_trials, "shape": search.shape, "candidates": candidates}


def encode_event(event: Event) -> dict[str, Any]:
    data = asdict(event)
    data["query"]["details"] = list(event.query.details)
    data["sampling"] = {"kind": event.sampling.kind, **data["sampling"]}
    data["noise"] = {"kind": event.noise.kind, **data["noise"]}
    return data


def decode(data: object, shape: type) -> tuple[dict[str, Any], float]:
    """The arguments for the dataclass `shape`, and the epsilon that the document states."""
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise DataError(f'This is not a Hushgrad guarantee, which is an object whose "format" is "{FORMAT}".')
    version = checks.count("format_version", data.get("format_version"))
    if version > FORMAT_VERSION:
        raise DataError(
            f"The guarantee has the newer format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade Hushgrad to open it."
        )
    settings = _fields("the top level", _NEW_AT_TOP | data if version == 1 else data, shape, also=_DERIVED)
    limits.text("accountant", data["accountant"])
    limits.instance("inherited", settings["inherited"], list)
    settings["events"] = _decode_events(settings["events"], version)
    if settings["search"] is not None:
        search = _fields("search", settings["search"], Search)
        limits.instance("candidates", search["candidates"], list)
        search["candidates"] = [_decode_events(events, version) for events in search["candidates"]]
        settings["search"] = Search(**search)
    if data["epsilon"] is None:
        return settings, math.inf
    constraint = "null or a finite number of at least 0"
    return settings, checks.number("epsilon", data["epsilon"], constraint, lambda x: 0 <= x < math.inf)


def _decode_events(data: Any, version: int) -> list[Event]:
    limits.instance("events", data, list)
    return [_decode_event(event, version) for event in data]


def _decode_event(data: object, version: int) -> Event:
    settings = _fields("an event", data, Event)
    limits.instance("query", settings["query"], dict)
    query = _NEW_IN_QUERY | settings["query"] if version == 1 else settings["query"]
    settings["query"] = ClippedSum(**_fields("query", query, ClippedSum))
    settings["sampling"] = _tagged("sampling", settings["sampling"], SAMPLINGS)
    settings["noise"] = _tagged("noise", settings["noise"], NOISES)
    return Event(**settings)


def _tagged(name: str, data: Any, kinds: Mapping[str, type]) -> Any:
    limits.instance(name, data, dict)
    shape = kinds[checks.choice(f"the kind of {name}", data.get("kind"), kinds)]
    return shape(**_fields(name, data, shape, also=["kind"]))


def _fields(name: str, data: Any, shape: type, *, also: Collection[str] = ()) -> dict[str, Any]:
    """The fields of the dataclass `shape`. An unknown one is refused, since it might stand for a cost."""
    limits.instance(name, data, dict)
    wanted = [field.name for field in fields(shape)]
    expected = [*wanted, *also]
    if missing := [key for key in expected if key not in data]:
        raise DataError(f"The guarantee is malformed: {name} lacks {', '.join(map(repr, missing))}.")
    if unknown := [key for key in data if key not in expected]:
        raise DataError(f"The guarantee is malformed: {name} has the unknown field {unknown[0]!r:.80}.")
    return {key: data[key] for key in wanted}


def parse(text: str) -> object:
    limits.instance("text", text, str)
    _check_size(len(text))
    try:
        return strict_json(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"The guarantee is truncated or is not valid JSON: {error}.") from error


def strict_json(text: str) -> Any:
    return json.loads(text.removeprefix("\ufeff"), parse_constant=_refuse, object_pairs_hook=_unique)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


def _unique(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key: a person would read its first value, and the parser its last."""
    data: dict[str, Any] = {}
    for key, value in members:
        if key in data:
            raise ValueError(f"the key {key!r:.80} appears twice")
        data[key] = value
    return data


def load(path: str | os.PathLike[str]) -> tuple[Path, str]:
    """The guarantee file at or under `path`, and its text."""
    given = Path(path)
    try:
        for file in (given, given / FILE_NAME, given / "release" / FILE_NAME):
            # Regular files only: reading a pipe could wait for ever.
            if file.is_file():
                _check_size(file.stat().st_size)
                return file, file.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"The guarantee at {str(given)!r} cannot be read as UTF-8 text: {error}.") from error
    raise DataError(
        f"There is no guarantee at {str(given)!r}. Give a {FILE_NAME}, a release folder that holds one, "
        "or a run folder that holds release/."
    )


def _check_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise DataError(f"A guarantee is at most {LARGEST_FILE:,} bytes, but this is {size:,}. Is it the right file?")
