"""The ledger's file: its terms and entries, and how it is read and written.

This machine keeps its own copy of the charges, which every read merges in. So a file that is restored from a backup
forgets none of them.
"""

import hashlib
import json
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Self, TypeVar

from hushgrad import checks
from hushgrad.accounting import guarantee_file, limits
from hushgrad.accounting.filters import COMPOSITIONS, PrivacyFilter, RenyiFilter, SumFilter
from hushgrad.accounting.formatting import counted
from hushgrad.accounting.guarantee import Guarantee
from hushgrad.accounting.storage import JsonText, StateFile, StoredFile, canonical_json
from hushgrad.aliases import FilePath, JsonObject, JsonValue
from hushgrad.errors import DataError, UtilityWarning

FORMAT_VERSION = 2
# Fields of an entry that are stored only where they apply.
_OPTIONAL = ("federation", "plan_sha256", "spare_delta", "result_sha256")


# A note is the user's own text, which the state folder must not hold.
_RECOVERED_NOTE = "recovered from this machine's record"

Term = TypeVar("Term")


@dataclass(frozen=True, kw_only=True)
class LedgerEntry:
    """The charge for one release, without what that release inherits.

    Attributes:
        charged_at: The date in UTC, as ISO 8601 text. Times would tell how long a search ran, and so its secret number
            of trials.
        note: The user's own description of the release.
        run_id: The run that was charged, if it has an id.
        weights_sha256: The hash of the released weights, if they existed when it was charged.
        dataset_size: The public number of units.
        epsilon: The release's cost, taken alone.
        delta: The delta of that cost.
        steps_claimed: The steps that the run may have taken, if it keeps its step journal here.
        steps_total: The steps that this journal allows, or None if there is none.
        divergences: Under a Renyi filter, what it takes of the capacity at the ledger's order, then at higher ones.
        events: The events that were charged, as in a guarantee's file. A search has none, as it is charged before its
            winner is known.
        search: The search that was charged, as in a guarantee's file.
        federation: As in a guarantee's file. It is stored only for a federated run.
        plan_sha256: While only a run's preprocessing is charged, the hash of the plan that may extend the entry.
        spare_delta: The delta that covers such a run if it stops there. See `admission`.
        result_sha256: The hash of a result that the run may give only once, such as a search's winner.
    """

    charged_at: str
    note: str
    run_id: str | None
    weights_sha256: str | None
    dataset_size: int
    epsilon: float
    delta: float
    steps_claimed: int = 0
    steps_total: int | None = None
    divergences: list[float]
    events: list[JsonObject]
    search: JsonObject | None
    federation: JsonObject | None = None
    plan_sha256: str | None = None
    spare_delta: float = 0.0
    result_sha256: str | None = None

    @property
    def is_partial(self) -> bool:
        """Whether only the run's preprocessing is charged so far."""
        return self.plan_sha256 is not None

    def is_for(self, guarantee: Guarantee) -> bool:
        """Return whether the entry is for the same mechanisms as `guarantee`, however they are worded."""
        charged = {"events": self.events, "search": self.search, "federation": self.federation}
        return (self.plan_sha256 or _mechanisms_sha256(charged)) == plan_sha256(guarantee)

    @property
    def steps_charged(self) -> int:
        """The most steps that a journal may count: those of the events, or a federation's rounds."""
        if self.is_partial:
            return 0
        steps = sum(event["steps"] for event in self.events)
        rounds = self.federation["rounds"] if self.federation else 0
        return max(steps, rounds)

    def encode(self) -> JsonObject:
        """Return the entry as it is stored."""
        stored = {field.name: getattr(self, field.name) for field in fields(self)}
        return {key: value for key, value in stored.items() if key not in _OPTIONAL or value}

    def copy(self) -> "LedgerEntry":
        """Return an equal entry that shares no list or dict with this one."""
        return LedgerEntry(**json.loads(self.text))

    @cached_property
    def text(self) -> JsonText:
        """The entry as it is written. A run rewrites its ledger often, and changes only its own entry."""
        return canonical_json(self.encode())

    @cached_property
    def without_note(self) -> "LedgerEntry":
        """The entry as this machine's record keeps it."""
        return replace(self, note=_RECOVERED_NOTE)


@dataclass(frozen=True, kw_only=True)
class LedgerContents:
    """A ledger's terms and entries. `ledger_id` is random, and None in a ledger that began as format version 1."""

    ledger_id: str | None = None
    created_at: str
    epsilon: float
    delta: float
    composition: str
    order: float | None
    unit: str | None
    adjacency: str | None
    entries: tuple[LedgerEntry, ...] = ()

    @classmethod
    def decode(cls, *, entries: list[JsonObject], **terms: JsonValue) -> Self:
        """Build the contents from the fields of a file, and check its terms."""
        contents = cls(entries=tuple(LedgerEntry(**entry) for entry in entries), **terms)
        checks.choice("composition", contents.composition, COMPOSITIONS)
        limits.target(contents.epsilon)
        limits.delta(contents.delta, pure=contents.order is None)
        return contents

    def encode(self) -> JsonObject:
        """Return the fields to store."""
        return {**vars(self), "entries": [entry.text for entry in self.entries]}

    @property
    def identity(self) -> str:
        """The name that all copies of this ledger have in common, and that no other ledger has."""
        return self.ledger_id or self.created_at

    @property
    def filter(self) -> PrivacyFilter:
        """The privacy filter that decides which entries fit the budget."""
        if self.order is None:
            return SumFilter(epsilon=self.epsilon, delta=self.delta)
        return RenyiFilter(epsilon=self.epsilon, delta=self.delta, order=self.order)

    def entry_for(self, guarantee: Guarantee, note: str) -> LedgerEntry:
        """Return a new entry for `guarantee`, at the filter's ordinary price."""
        return LedgerEntry(
            charged_at=datetime.now(UTC).date().isoformat(),
            note=note,
            run_id=guarantee.run_id,
            weights_sha256=guarantee.weights_sha256,
            dataset_size=guarantee.dataset_size,
            epsilon=guarantee.epsilon,
            delta=guarantee.delta,
            divergences=self.filter.divergences(guarantee),
            **_charged_for(guarantee),
        )

    def with_entry(self, entry: LedgerEntry) -> Self:
        """Return a copy in which `entry` replaces the same run's entry, or else comes last."""
        earlier = self.entry_of(entry.run_id)
        if earlier is None:
            return replace(self, entries=(*self.entries, entry))
        return replace(self, entries=tuple(entry if each is earlier else each for each in self.entries))

    def entry_of(self, run_id: str | None) -> LedgerEntry | None:
        """Return the entry of a run, or None if the run was never charged."""
        return next((entry for entry in self.entries if run_id is not None and entry.run_id == run_id), None)


def plan_sha256(guarantee: Guarantee) -> str:
    """Return a hash of the mechanisms that `guarantee` is charged for."""
    return _mechanisms_sha256(_charged_for(guarantee))


def _mechanisms_sha256(charged: JsonObject) -> str:
    # An event's query is prose on which no cost depends, and which another version may word differently.
    plain = json.loads(json.dumps(charged), parse_int=float, object_hook=lambda fields: {**fields, "query": None})
    # Nor does one depend on the grid of shared noise, which follows the model's size, and so may follow preprocessing.
    if shared_noise := (plain["federation"] or {}).get("shared_noise"):
        shared_noise.update(length=None, threshold=None, scale=None)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def _charged_for(guarantee: Guarantee) -> JsonObject:
    if guarantee.search is not None:
        return {"events": [], "search": guarantee_file.encode_search(guarantee.search), "federation": None}
    federation = None if guarantee.federation is None else guarantee_file.encode_federation(guarantee.federation)
    return {
        "events": list(map(guarantee_file.encode_event, guarantee.events)),
        "search": None,
        "federation": federation,
    }


def now() -> str:
    """Return the time in UTC, as ISO 8601 text."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


class LedgerFile:
    """Reads and writes a ledger's contents. A ledger is known by its identity, wherever a copy of it lies."""

    def __init__(self, path: FilePath) -> None:
        self._file = StoredFile(path, kind="ledger", version=FORMAT_VERSION, decode=LedgerContents.decode)
        self.path = self._file.path
        self.name = self._file.name
        self._copy: StateFile[LedgerContents] | None = None
        self._written: tuple[LedgerContents, LedgerContents] | None = None
        self._warned = False

    def create(self, contents: LedgerContents, *, mode: int | None = None) -> None:
        """Store `contents` with the given permissions, unless there is a file already."""
        with self._file.locked():
            if self._file.read() is None:
                self._file.write(contents.encode(), mode=mode)

    def read(self) -> LedgerContents | None:
        """Return the contents, with every charge and step that this machine has seen in any copy; None if no file."""
        if self._copy is None:
            first = self._file.read()
            if first is None:
                return None
            self._copy = _copy_of(first.identity)
        # In the opposite order to `write`, so that a charge in between does not look like a lost one.
        remembered = self._copy.read()
        contents = self._file.read()
        if contents is None or remembered is None or contents.identity != remembered.identity:
            return contents
        if self._written is not None and contents is self._written[0] and remembered is self._written[1]:
            return contents
        merged = self._merged(contents, remembered)
        lost = len(merged.entries) - len(contents.entries)
        if lost and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.name} lacks {counted(lost, 'charge')} made to it on this machine, so it is a copy or was "
                "restored from one. What is missing still counts. For other people's data, create a new ledger.",
                UtilityWarning,
                stacklevel=2,
            )
        return merged

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out other writers of this file, and this machine's writers of any copy of it."""
        with self._file.locked():
            if self._copy is None:
                yield
            else:
                with self._copy.locked():
                    yield

    def write(self, contents: LedgerContents) -> None:
        """Store `contents` durably. Call it while `locked`."""
        self._file.write(contents.encode(), content=contents)
        if self._copy is not None:
            record = replace(contents, entries=tuple(entry.without_note for entry in contents.entries))
            self._copy.write(record.encode(), content=record)
            self._written = contents, record

    def _merged(self, contents: LedgerContents, remembered: LedgerContents) -> LedgerContents:
        """Return `contents` with what only the machine's copy, `remembered`, holds."""
        unit = self._agreed("unit", contents.unit, remembered.unit)
        adjacency = self._agreed("adjacency", contents.adjacency, remembered.adjacency)
        if _precedes(contents, remembered):
            order = remembered.order
        elif _precedes(remembered, contents):
            order = contents.order
        else:
            order = self._agreed("order", contents.order, remembered.order)
        runs = {entry.run_id: entry for entry in remembered.entries if entry.run_id is not None}
        entries = [_further_on(entry, runs.get(entry.run_id or "", entry)) for entry in contents.entries]
        unmatched = Counter(map(_identity, contents.entries))
        for entry in remembered.entries:
            identity = _identity(entry)
            unmatched[identity] -= 1
            if unmatched[identity] < 0:
                entries.append(entry)
        return replace(contents, entries=tuple(entries), unit=unit, adjacency=adjacency, order=order)

    def _agreed(self, name: str, own: Term, remembered: Term) -> Term:
        """The value of a term of the ledger, which either copy may have left open."""
        if own is not None and remembered is not None and own != remembered:
            raise DataError(
                f"{self.name} has {name} {own!r}, but a copy of it on this machine was charged with {remembered!r}. "
                "Copies of a ledger are one budget. For other people's data, create a new ledger."
            )
        return remembered if own is None else own


def remember_owner(contents: LedgerContents, owner: str) -> None:
    """Record on this machine that `contents` is the ledger of `owner`."""
    record = _owner_record(owner)
    with record.locked():
        record.write({"identity": contents.identity})


def contents_of_owner(owner: str) -> LedgerContents | None:
    """Return this machine's copy of the ledger that `owner` last used, or None."""
    identity = _owner_record(owner).read()
    return None if identity is None else _copy_of(identity).read()


def _owner_record(owner: str) -> StateFile[str]:
    return StateFile(owner, kind="ledger owner", version=1, decode=lambda identity: str(identity))


def _copy_of(identity: str) -> StateFile[LedgerContents]:
    return StateFile(identity, kind="ledger", version=FORMAT_VERSION, decode=LedgerContents.decode)


def _identity(entry: LedgerEntry) -> object:
    """What the same charge has in common in two copies. Charges with no run id can only be told by their cost."""
    return entry.run_id or (entry.charged_at, entry.weights_sha256, entry.epsilon, entry.delta)


def _precedes(contents: LedgerContents, other: LedgerContents) -> bool:
    """Whether `other` holds a whole first charge that `contents` lacks. Such a charge can change the Renyi order."""
    if not contents.entries:
        return True
    extended = other.entry_of(contents.entries[0].run_id)
    return (
        len(contents.entries) == 1
        and contents.entries[0].is_partial
        and extended is not None
        and not extended.is_partial
    )


def _further_on(entry: LedgerEntry, other: LedgerEntry) -> LedgerEntry:
    """Of two copies of one run's entry, the one that has spent more, with the note of the first."""
    further = max(entry, other, key=lambda each: (not each.is_partial, each.steps_claimed))
    result_sha256 = entry.result_sha256 or other.result_sha256
    if further is entry and result_sha256 == entry.result_sha256:
        return entry
    return replace(further, note=entry.note, result_sha256=result_sha256)
