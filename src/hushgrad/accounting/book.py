"""What a ledger's file holds: its terms and its entries."""

import hashlib
import json
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Self

from hushgrad import checks
from hushgrad.accounting import document, limits
from hushgrad.accounting.budget import COMPOSITIONS, Budget, RenyiBudget, SumBudget
from hushgrad.accounting.guarantee import Guarantee

FORMAT_VERSION = 2
# Fields of an entry that are stored only where they apply.
_OPTIONAL = ("federation", "plan_sha256", "spare_delta", "result_sha256")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One release's own spend.

    Attributes:
        charged_at: The date in UTC, as ISO 8601 text. Times would tell how long a search ran, and so its secret
            number of trials.
        steps_claimed, steps_total: The run's step journal, if it keeps one here.
        divergences: Under a Renyi filter, what it takes of the capacity at the ledger's order, then at higher ones.
        events, search: What was charged, as in a guarantee's file. A search has no events, as it is charged
            before its winner is known.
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
    events: list[dict[str, Any]]
    search: dict[str, Any] | None
    federation: dict[str, Any] | None = None
    plan_sha256: str | None = None
    spare_delta: float = 0.0
    result_sha256: str | None = None

    @property
    def is_partial(self) -> bool:
        """Whether only the run's preprocessing is charged so far."""
        return self.plan_sha256 is not None

    def is_for(self, guarantee: Guarantee) -> bool:
        """Whether the entry is for the same mechanisms as `guarantee`, however they are worded."""
        charged = {"events": self.events, "search": self.search, "federation": self.federation}
        return (self.plan_sha256 or _mechanisms_sha256(charged)) == plan_sha256(guarantee)

    @property
    def steps_charged(self) -> int:
        """The most that a journal may count: the events' steps, or a federation's rounds."""
        if self.is_partial:
            return 0
        return max(sum(event["steps"] for event in self.events), self.federation["rounds"] if self.federation else 0)

    def encode(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in _OPTIONAL or value}


@dataclass(frozen=True, kw_only=True)
class Book:
    """A ledger's terms and entries. `ledger_id` is random, and None in a ledger that began as format version 1."""

    ledger_id: str | None = None
    created_at: str
    epsilon: float
    delta: float
    composition: str
    order: float | None
    unit: str | None
    adjacency: str | None
    entries: tuple[Entry, ...] = ()

    @classmethod
    def decode(cls, *, entries: list[dict[str, Any]], **terms: Any) -> Self:
        book = cls(entries=tuple(Entry(**entry) for entry in entries), **terms)
        checks.choice("composition", book.composition, COMPOSITIONS)
        limits.target(book.epsilon)
        limits.delta(book.delta, pure=book.order is None)
        return book

    def encode(self) -> dict[str, Any]:
        return {**vars(self), "entries": [entry.encode() for entry in self.entries]}

    @property
    def identity(self) -> str:
        """What all copies of this ledger share, and no other ledger has."""
        return self.ledger_id or self.created_at

    @property
    def budget(self) -> Budget:
        if self.order is None:
            return SumBudget(epsilon=self.epsilon, delta=self.delta)
        return RenyiBudget(epsilon=self.epsilon, delta=self.delta, order=self.order)

    def entry_for(self, guarantee: Guarantee, note: str) -> Entry:
        """A new entry, at the filter's ordinary price."""
        return Entry(
            charged_at=datetime.now(UTC).date().isoformat(),
            note=note,
            run_id=guarantee.run_id,
            weights_sha256=guarantee.weights_sha256,
            dataset_size=guarantee.dataset_size,
            epsilon=guarantee.epsilon,
            delta=guarantee.delta,
            divergences=self.budget.divergences(guarantee),
            **_charged_for(guarantee),
        )

    def with_entry(self, entry: Entry) -> Self:
        """This book with `entry` in place of the same run's, or else at the end."""
        if (earlier := self.entry_of(entry.run_id)) is None:
            return replace(self, entries=(*self.entries, entry))
        return replace(self, entries=tuple(entry if each is earlier else each for each in self.entries))

    def entry_of(self, run_id: str | None) -> Entry | None:
        return next((entry for entry in self.entries if run_id is not None and entry.run_id == run_id), None)


def plan_sha256(guarantee: Guarantee) -> str:
    """A hash of the mechanisms that `guarantee` is charged for."""
    return _mechanisms_sha256(_charged_for(guarantee))


def _mechanisms_sha256(charged: dict[str, Any]) -> str:
    # An event's query is prose on which no cost depends, and which another version may word differently.
    plain = json.loads(json.dumps(charged), parse_int=float, object_hook=lambda fields: {**fields, "query": None})
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def _charged_for(guarantee: Guarantee) -> dict[str, Any]:
    if guarantee.search is not None:
        return {"events": [], "search": document.encode_search(guarantee.search), "federation": None}
    federation = guarantee.federation and document.encode_federation(guarantee.federation)
    return {"events": list(map(document.encode_event, guarantee.events)), "search": None, "federation": federation}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
