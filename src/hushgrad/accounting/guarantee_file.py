"""The format of guarantee.json: strict JSON, in which a missing or unknown field is an error.

Version 4 is written, and 1 to 4 are read. A ledger stores events, searches and federations in the same form.
"""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NoReturn

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.accounting.correlation import CorrelatedGaussian, Correlation, Pattern
from hushgrad.accounting.events import NOISES, SAMPLINGS, ClippedSum, Event
from hushgrad.accounting.federation import AUDIENCES, Federation, Site
from hushgrad.accounting.search import Search
from hushgrad.accounting.shared_noise import SharedNoise
from hushgrad.aliases import FilePath, JsonObject, JsonValue, KeywordArguments
from hushgrad.errors import DataError

FORMAT = "hushgrad-guarantee"
FORMAT_VERSION = 4
FILE_NAME = "guarantee.json"
MAX_FILE_BYTES = 32 * 2**20

_DERIVED = ("format", "format_version", "epsilon", "accountant")
# What version 1 lacks, and the values that say so.
_NEW_AT_TOP: JsonObject = {"run_id": None, "search": None, "inherited": []}
_NEW_IN_QUERY: JsonObject = {"details": []}
# Written only where they differ from these values, so that a ledger still knows the events that it has charged.
_OPTIONAL_AT_TOP: JsonObject = {"federation": None}
_OPTIONAL_IN_QUERY: JsonObject = {"norm": "l2"}
_OPTIONAL_IN_EVENT: JsonObject = {"failure": 0.0}
_OPTIONAL_IN_SEARCH: JsonObject = {"beside": []}
_ALWAYS_IN_FEDERATION = ("trust", "rounds", "sites", "sites_per_person", "reader_events", "audience")
_OPTIONAL_IN_FEDERATION: JsonObject = {
    field.name: field.default for field in fields(Federation) if field.name not in _ALWAYS_IN_FEDERATION
}
_VIEWS = tuple(f"against_{audience}" for audience in AUDIENCES)


def encode_federation(federation: Federation) -> JsonObject:
    """Return a federation as plain data."""
    data = {field.name: getattr(federation, field.name) for field in fields(federation)}
    data["sites"] = [{**vars(site), "events": list(map(encode_event, site.events))} for site in federation.sites]
    data["reader_events"] = list(map(encode_event, federation.reader_events))
    if federation.shared_noise is not None:
        data["shared_noise"] = asdict(federation.shared_noise)
    return {name: value for name, value in data.items() if (name, value) not in _OPTIONAL_IN_FEDERATION.items()}


def encode_search(search: Search) -> JsonObject:
    """Return a search as plain data."""
    candidates = [[encode_event(event) for event in events] for events in search.candidates]
    data = {"mean_trials": search.mean_trials, "shape": search.shape, "candidates": candidates}
    if search.beside:
        data["beside"] = list(map(encode_event, search.beside))
    return data


def encode_event(event: Event) -> JsonObject:
    """Return an event as plain data."""
    data = {key: value for key, value in asdict(event).items() if _OPTIONAL_IN_EVENT.get(key) != value}
    data["query"]["details"] = list(event.query.details)
    data["query"] = {key: value for key, value in data["query"].items() if _OPTIONAL_IN_QUERY.get(key) != value}
    data["sampling"] = _with_kind(event.sampling.kind, data["sampling"])
    data["noise"] = _with_kind(event.noise.kind, data["noise"])
    return data


def encode_correlation(correlation: Correlation) -> JsonObject:
    """Return a plan's correlated noise as plain data, as checkpoints and manifests hold it."""
    return {name: _with_kind(part.kind, asdict(part)) for name, part in vars(correlation).items()}


def decode_correlation(data: JsonValue) -> Correlation:
    """Return the correlated noise that `encode_correlation` gave `data` for."""
    settings = _fields("correlation", data, Correlation)
    matrices = {kind: cls for kind, cls in NOISES.items() if issubclass(cls, CorrelatedGaussian)}
    patterns = {kind: cls for kind, cls in SAMPLINGS.items() if issubclass(cls, Pattern)}
    return Correlation(
        matrix=_tagged("matrix", settings["matrix"], matrices),
        pattern=_tagged("pattern", settings["pattern"], patterns),
    )


def _with_kind(kind: str, data: JsonObject) -> JsonObject:
    return {"kind": kind, **{key: list(value) if isinstance(value, tuple) else value for key, value in data.items()}}


def decode(data: object, cls: type) -> tuple[KeywordArguments, JsonObject]:
    """Return the arguments for the guarantee's class `cls`, and what `data` states against each audience.

    The inherited guarantees are left as plain data.
    """
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise DataError(f'This is not a Hushgrad guarantee, which is an object whose "format" is "{FORMAT}".')
    version = checks.count("format_version", data.get("format_version"))
    if version > FORMAT_VERSION:
        raise DataError(
            f"The guarantee has the newer format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade Hushgrad to open it."
        )
    top = _OPTIONAL_AT_TOP | data
    if version == 1:
        top = _NEW_AT_TOP | top
    views = [name for name in _VIEWS if name in top and top["federation"] is not None]
    settings = _fields("the top level", top, cls, also=[*_DERIVED, *views])
    if settings["federation"] is not None:
        settings["federation"] = _decode_federation(settings["federation"], version)
    limits.text("accountant", data["accountant"])
    limits.instance("inherited", settings["inherited"], list)
    settings["events"] = _decode_events(settings["events"], version)
    if settings["search"] is not None:
        limits.instance("search", settings["search"], dict)
        search = _fields("search", _OPTIONAL_IN_SEARCH | settings["search"], Search)
        search["beside"] = _decode_events(search["beside"], version)
        limits.instance("candidates", search["candidates"], list)
        search["candidates"] = [_decode_events(events, version) for events in search["candidates"]]
        settings["search"] = Search(**search)
    return settings, {name: data[name] for name in views}


def encode_epsilon(epsilon: float) -> float | None:
    """Return `epsilon` as strict JSON can hold it: None if it is infinite."""
    return epsilon if epsilon < math.inf else None


def stated_epsilon(data: JsonValue) -> float:
    """Return the epsilon that a stored guarantee claims."""
    if data["epsilon"] is None:
        return math.inf
    constraint = "null or a finite number of at least 0"
    return checks.number("epsilon", data["epsilon"], constraint, lambda x: 0 <= x < math.inf)


def check_views(stated: JsonObject, actual: JsonObject) -> None:
    """Raise DataError unless the `stated` summary for each audience has the terms of the `actual` one."""

    def terms(view: JsonValue) -> object:
        return (view.keys(), view.get("delta"), view.get("adjacency")) if isinstance(view, dict) else view

    for name in _VIEWS:
        if terms(stated.get(name)) != terms(actual.get(name)):
            raise DataError(f"The guarantee is malformed: {name} does not match the rest of it.")


def _decode_federation(data: JsonValue, version: int) -> Federation:
    limits.instance("federation", data, dict)
    settings = _fields("federation", _OPTIONAL_IN_FEDERATION | data, Federation)
    if settings["shared_noise"] is not None:
        settings["shared_noise"] = SharedNoise(**_fields("shared_noise", settings["shared_noise"], SharedNoise))
    limits.instance("sites", settings["sites"], list)
    settings["sites"] = [_decode_site(site, version) for site in settings["sites"]]
    settings["reader_events"] = _decode_events(settings["reader_events"], version)
    return Federation(**settings)


def _decode_site(data: object, version: int) -> Site:
    settings = _fields("a site", data, Site)
    settings["events"] = _decode_events(settings["events"], version)
    return Site(**settings)


def _decode_events(data: JsonValue, version: int) -> list[Event]:
    limits.instance("events", data, list)
    return [_decode_event(event, version) for event in data]


def _decode_event(data: JsonValue, version: int) -> Event:
    limits.instance("an event", data, dict)
    settings = _fields("an event", _OPTIONAL_IN_EVENT | data, Event)
    limits.instance("query", settings["query"], dict)
    query = _NEW_IN_QUERY | settings["query"] if version == 1 else settings["query"]
    settings["query"] = ClippedSum(**_fields("query", _OPTIONAL_IN_QUERY | query, ClippedSum))
    settings["sampling"] = _tagged("sampling", settings["sampling"], SAMPLINGS)
    settings["noise"] = _tagged("noise", settings["noise"], NOISES)
    return Event(**settings)


def _tagged(name: str, data: JsonValue, kinds: Mapping[str, type]) -> Any:
    """Return an instance of the class in `kinds` that the "kind" of `data` names."""
    limits.instance(name, data, dict)
    cls = kinds[checks.choice(f"the kind of {name}", data.get("kind"), kinds)]
    return cls(**_fields(name, data, cls, also=["kind"]))


def _fields(name: str, data: JsonValue, cls: type, *, also: Collection[str] = ()) -> JsonObject:
    """Return the fields of the dataclass `cls` from `data`. An unknown one is refused, as it might stand for a cost."""
    limits.instance(name, data, dict)
    wanted = [field.name for field in fields(cls)]
    expected = [*wanted, *also]
    if missing := [key for key in expected if key not in data]:
        raise DataError(f"The guarantee is malformed: {name} lacks {', '.join(map(repr, missing))}.")
    if unknown := [key for key in data if key not in expected]:
        raise DataError(f"The guarantee is malformed: {name} has the unknown field {unknown[0]!r:.80}.")
    return {key: data[key] for key in wanted}


def parse(text: str) -> object:
    """Return the data in the text of a guarantee, or raise DataError."""
    limits.instance("text", text, str)
    _check_size(len(text))
    try:
        return strict_json(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"The guarantee is truncated or is not valid JSON: {error}.") from error


def strict_json(text: str) -> JsonValue:
    """Parse JSON, raising ValueError for NaN, infinity or a repeated key. A byte order mark is ignored."""
    return json.loads(text.removeprefix("\ufeff"), parse_constant=_refuse, object_pairs_hook=_unique)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


def _unique(members: list[tuple[str, JsonValue]]) -> JsonObject:
    """Refuse a repeated key: a person would read its first value, and the parser its last."""
    data: JsonObject = {}
    for key, value in members:
        if key in data:
            raise ValueError(f"the key {key!r:.80} appears twice")
        data[key] = value
    return data


def load(path: FilePath) -> tuple[Path, str]:
    """Return the guarantee file at or under `path`, and its text."""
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
    if size > MAX_FILE_BYTES:
        raise DataError(f"A guarantee is at most {MAX_FILE_BYTES:,} bytes, but this is {size:,}. Is it the right file?")
