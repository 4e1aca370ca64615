"""A ledger in words and as plain data: what is guaranteed, what was spent on what, and what is left."""

from typing import Any

from hushgrad.accounting.filters import RenyiBudget
from hushgrad.accounting.guarantee import Guarantee
from hushgrad.accounting.ledger_file import Book, Entry
from hushgrad.accounting.numerics import decimal_sum, rounded_down
from hushgrad.accounting.statement import CHANGES
from hushgrad.accounting.wording import counted, format_spend, listed, rows, wrap

_NOT_COVERED = (
    "any release from the same people's data that was not charged here",
    "whatever the guarantee of each release lists as public or as not covered",
    "internal files, such as exact metrics",
)
_OPEN = "to be fixed by the first charge"


def remaining(book: Book) -> float:
    if book.budget.used(book.entries) >= 1:
        return 0.0
    return max(0.0, rounded_down(decimal_sum([book.epsilon, -book.budget.spent(book.entries).epsilon])))


def summary(book: Book) -> dict[str, Any]:
    entries = [entry.encode() | _progress(book, number) for number, entry in enumerate(book.entries, 1)]
    return {**book.encode(), **_progress(book, len(entries)), "remaining": remaining(book), "entries": entries}


def _progress(book: Book, entries: int) -> dict[str, float]:
    """Where the ledger stood after its first `entries` entries."""
    epsilon, delta = book.budget.spent(book.entries[:entries])
    return {"spent": epsilon, "spent_delta": delta, "share_used": book.budget.used(book.entries[:entries])}


def refusal(name: str, before: Book, after: Book, asking: Guarantee) -> str:
    """Why the entries that `after` adds to `before` do not fit."""
    own, parts = asking.own, (asking, *asking.inherited)
    entry = after.entry_of(own.run_id) or after.entries[-1]
    charged = before.entry_of(own.run_id)
    # An entry for the run's preprocessing alone is replaced by the run's own.
    others = [each for each in after.entries if each is not entry or each is charged]
    text = (
        f"{name} has no room for a release at {format_spend(own.epsilon, own.delta)}. Its budget is "
        f"{format_spend(before.epsilon, before.delta)}, of which {1 - before.budget.used(before.entries):.1%} is left. "
    )
    if inherited := len(after.entries) - len(before.entries) - (charged is None):
        text += f"It would also have to take {counted(inherited, 'earlier release')} that this one builds on. "
    if before.entries and any(part.failure > after.budget.most_failure(after.epsilon) for part in parts):
        return text + (
            "Its preprocessing used a threshold whose chance of failure is more than a Renyi ledger can carry. A run "
            "that is given this ledger keeps that chance small enough; one made without it needs composition 'sum'."
        )
    epsilon, delta = after.budget.would_fit(others, own) if after.budget.admits(others) else (0.0, 0.0)
    if epsilon <= 0:
        return text + "Nothing more fits."
    return text + f"At most about epsilon {epsilon:g} at delta {delta:g} would fit."


def ledger_statement(book: Book) -> str:
    blocks = [wrap(_opening(book)), rows(_terms(book))]
    blocks += [rows(_entry_rows(book, number, entry)) for number, entry in enumerate(book.entries, 1)]
    blocks.append(rows(listed("Not covered", _NOT_COVERED)))
    return "\n\n".join(blocks)


def _opening(book: Book) -> str:
    unit = "" if book.unit is None else f", for each single unit of the data, where the unit is: {book.unit}"
    used = book.budget.used(book.entries)
    return (
        f"All the releases charged to this ledger, now and later, are together differentially private with "
        f"{format_spend(book.epsilon, book.delta)}{unit}. That budget is the guarantee. It holds even if each "
        "release was planned after seeing the earlier ones, because the ledger refuses any release that would exceed "
        f"it. So far it holds {counted(len(book.entries), 'release')}, and {used:.1%} of the budget is used. A run is "
        "charged in full before its first step, and stopping early refunds nothing."
    )


def _terms(book: Book) -> list[tuple[str, str]]:
    budget = book.budget
    rule, meaning = "the releases' epsilons are added, and so are their deltas", ""
    if isinstance(budget, RenyiBudget):
        rule = (
            f"Renyi filter: the releases' divergences of order {budget.order:.6g} may add up to {budget.capacity:.4g}. "
            "A first release that does not pass it is paid by its own epsilon"
        )
        meaning = ", so it can be less than the sum of their epsilons"
    terms = [
        ("Budget", format_spend(book.epsilon, book.delta)),
        ("Unit", book.unit or _OPEN),
        ("Adjacency", f"{book.adjacency}: one unit is {CHANGES[book.adjacency]}" if book.adjacency else _OPEN),
        ("Composition", rule),
        ("Created", _when(book.created_at)),
    ]
    if book.entries:
        progress = "This is a progress figure, not a guarantee: it bounds what the releases would cost had all been"
        terms.append(("Spent so far", f"{_total(book, len(book.entries))}. {progress} planned in advance{meaning}"))
    largest = max((entry.dataset_size for entry in book.entries), default=0)
    if book.delta * largest >= 1:
        terms.append(("Caution", f"delta is not below 1/N for {largest:,} units, so it allows one to be exposed"))
    return terms


def _entry_rows(book: Book, number: int, entry: Entry) -> list[tuple[str, str]]:
    purposes = [f"{event['purpose']} ({counted(event['steps'], 'step')})" for event in entry.events]
    if entry.search is not None:
        purposes = [f"a search for settings, with {entry.search['mean_trials']:g} trials on average"]
    if entry.federation is not None:
        purposes.append(f"in a federation of {counted(entry.federation['rounds'], 'round')}")
        if entry.federation["trust"] == "central":
            purposes.append("its server was trusted, and the budget does not bound what it saw")
        elif "shared_noise" in entry.federation:
            purposes.append("its noise was shared, and the budget rests on the trust that its guarantee states")
    if entry.is_partial:
        purposes.append("the run's training has not begun, and is not charged")
    steps = entry.steps_total and f"at most {entry.steps_claimed:,} of the {entry.steps_total:,} charged"
    every_row = [
        (f"Release {number}", entry.charged_at[:10]),
        ("  Note", entry.note),
        ("  Spent on", "; ".join(purposes)),
        ("  Data set size", counted(entry.dataset_size, "unit")),
        ("  Cost alone", format_spend(entry.epsilon, entry.delta)),
        ("  Running total", _total(book, number)),
        ("  Steps taken", steps),
        ("  Run", entry.run_id),
        ("  Weights SHA-256", entry.weights_sha256),
    ]
    return [(label, value) for label, value in every_row if value]


def _total(book: Book, entries: int) -> str:
    progress = _progress(book, entries)
    return f"{format_spend(progress['spent'], progress['spent_delta'])}; {progress['share_used']:.1%} of the budget"


def _when(moment: str) -> str:
    return f"{moment[:19].replace('T', ' ')} UTC"
