"""What a ledger's file holds: its terms and its entries."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Self

from hushgrad import checks
from hushgrad.accounting import document, limits
from hushgrad.accounting.budget import COMPOSITIONS, Budget, RenyiBudget, SumBudget
from hushgrad.accounting.guarantee import Guarantee

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One release's own spend.

    Attributes:
        charged_at: The date in UTC, as ISO 8601 text. Times would tell how long a search ran, and so its secret
            number of trials.
        steps_claimed, steps_total: The run's step journal, if it keeps one here.
        divergences: Under a Renyi filter, the cost at the ledger's order, and then at higher ones.
        events, search: What was charged, as in a guarantee's file. A search has no events, as it is charged
            before its winner is known.
        federation: As in a guarantee's file. It is stored only for a federated run.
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

    @property
    def charged(self) -> dict[str, Any]:
        return {"events": self.events, "search": self.search, "federation": self.federation}

    @property
    def steps_charged(self) -> int:
        """The most that a journal may count: the events' steps, or a federation's rounds."""
        return max(sum(event["steps"] for event in self.events), self.federation["rounds"] if self.federation else 0)

    def encode(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "federation" or value is not None}


@dataclass(frozen=True, kw_only=True)
class Book:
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
    def budget(self) -> Budget:
        if self.order is None:
            return SumBudget(epsilon=self.epsilon, delta=self.delta)
        return RenyiBudget(epsilon=self.epsilon, delta=self.delta, order=self.order)

    def with_entry(self, guarantee: Guarantee, note: str) -> Self:
        entry = Entry(
            charged_at=datetime.now(UTC).date().isoformat(),
            note=note,
            run_id=guarantee.run_id,
            weights_sha256=guarantee.weights_sha256,
            dataset_size=guarantee.dataset_size,
            epsilon=guarantee.epsilon,
            delta=guarantee.delta,
            divergences=self.budget.divergences(guarantee),
            **charged_for(guarantee),
        )
        return replace(self, entries=(*self.entries, entry))

    def entry_of(self, run_id: str | None) -> Entry | None:
        return next((entry for entry in self.entries if run_id is not None and entry.run_id == run_id), None)


def charged_for(guarantee: Guarantee) -> dict[str, Any]:
    if guarantee.search is not None:
        return {"events": [], "search": document.encode_search(guarantee.search), "federation": None}
    federation = guarantee.federation and document.encode_federation(guarantee.federation)
    return {"events": list(map(document.encode_event, guarantee.events)), "search": None, "federation": federation}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
