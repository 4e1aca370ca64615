"""A ledger in words and as plain data: what is guaranteed, what was spent on what, and what is left."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hushgrad.accounting.filters import Cost, PrivacyFilter, RenyiFilter, total_of
from hushgrad.accounting.formatting import Rows, Statement, counted, format_spend, listed
from hushgrad.accounting.guarantee import Guarantee
from hushgrad.accounting.ledger_file import LedgerContents, LedgerEntry
from hushgrad.accounting.numerics import decimal_sum, rounded_down
from hushgrad.accounting.render import CHANGES
from hushgrad.aliases import JsonObject

_NOT_COVERED = (
    "any release from the same people's data that was not charged here",
    "whatever the guarantee of each release lists as public or as not covered",
    "internal files, such as exact metrics",
)
_OPEN = "to be fixed by the first charge"


def remaining(contents: LedgerContents) -> float:
    """Return the budget's epsilon less the epsilon spent, or 0 if the filter admits nothing more."""
    if contents.filter.used(contents.entries) >= 1:
        return 0.0
    return max(0.0, rounded_down(decimal_sum([contents.epsilon, -contents.filter.spent(contents.entries).epsilon])))


def summary(contents: LedgerContents) -> JsonObject:
    """Return the ledger as plain data, with the running total after each entry."""
    entries = [entry.copy().encode() | progress for entry, progress in _running_progress(contents)]
    return {
        **contents.encode(),
        **_progress(contents.filter, contents.entries),
        "remaining": remaining(contents),
        "entries": entries,
    }


def _progress(privacy_filter: PrivacyFilter, costs: Sequence[Cost]) -> dict[str, float]:
    """Where a ledger stands that holds `costs`."""
    epsilon, delta = privacy_filter.spent(costs)
    return {"spent": epsilon, "spent_delta": delta, "share_used": privacy_filter.used(costs)}


class _SummedCost(NamedTuple):
    epsilon: float
    delta: float
    divergences: list[float]


def _running_progress(contents: LedgerContents) -> Iterator[tuple[LedgerEntry, dict[str, float]]]:
    """Yield each entry with where the ledger stood after it. The earlier ones count as one, to take linear time."""
    costs: list[Cost] = []
    for entry in contents.entries:
        costs.append(entry)
        yield entry, _progress(contents.filter, costs)
        divergences = zip(*(cost.divergences for cost in costs), strict=True)
        costs = [_SummedCost(*total_of(costs), list(map(math.fsum, divergences)))]


def refusal(name: str, before: LedgerContents, after: LedgerContents, asking: Guarantee) -> str:
    """Return the message that says why the entries that `after` adds to `before` do not fit, and what would."""
    own = asking.own
    parts = (asking, *asking.inherited)
    entry = after.entry_of(own.run_id) or after.entries[-1]
    charged = before.entry_of(own.run_id)
    # An entry for the run's preprocessing alone is replaced by the run's own.
    others = [each for each in after.entries if each is not entry or each is charged]
    text = (
        f"{name} has no room for a release at {format_spend(own.epsilon, own.delta)}. Its budget is "
        f"{format_spend(before.epsilon, before.delta)}, of which {1 - before.filter.used(before.entries):.1%} is left. "
    )
    inherited = len(after.entries) - len(before.entries)
    if charged is None:
        inherited -= 1
    if inherited:
        text += f"It would also have to take {counted(inherited, 'earlier release')} that this one builds on. "
    if before.entries and any(part.failure > after.filter.most_failure(after.epsilon) for part in parts):
        return text + (
            "Its preprocessing used a threshold whose failure probability is more than a Renyi ledger can carry. A run "
            "that is given this ledger keeps that probability small enough; one made without it needs "
            "composition 'sum'."
        )
    epsilon, delta = after.filter.would_fit(others, own) if after.filter.admits(others) else (0.0, 0.0)
    if epsilon <= 0:
        return text + "Nothing more fits."
    return text + f"At most about epsilon {epsilon:g} at delta {delta:g} would fit."


def ledger_statement(contents: LedgerContents) -> Statement:
    """Return the ledger in words: a paragraph, its terms, each release, and what it does not cover."""
    entries = [_entry_rows(number, *each) for number, each in enumerate(_running_progress(contents), 1)]
    return [_opening(contents), _terms(contents), *entries, listed("Not covered", _NOT_COVERED)]


def _opening(contents: LedgerContents) -> str:
    unit = "" if contents.unit is None else f", for each single unit of the data, where the unit is: {contents.unit}"
    used = contents.filter.used(contents.entries)
    releases = counted(len(contents.entries), "release")
    return (
        f"All the releases charged to this ledger, now and later, are together differentially private with "
        f"{format_spend(contents.epsilon, contents.delta)}{unit}. That budget is the guarantee. It holds even if each "
        "release was planned after seeing the earlier ones, because the ledger refuses any release that would exceed "
        f"it. So far it holds {releases}, and {used:.1%} of the budget is used. A run is "
        "charged in full before its first step, and stopping early refunds nothing."
    )


def _terms(contents: LedgerContents) -> Rows:
    renyi = contents.filter
    rule = "the releases' epsilons are added, and so are their deltas"
    meaning = ""
    if isinstance(renyi, RenyiFilter):
        rule = (
            f"Renyi filter: the releases' divergences of order {renyi.order:.6g} may add up to {renyi.capacity:.4g}. "
            "A first release that does not pass it is paid by its own epsilon"
        )
        meaning = ", so it can be less than the sum of their epsilons"
    terms = [
        ("Budget", format_spend(contents.epsilon, contents.delta)),
        ("Unit", contents.unit or _OPEN),
        (
            "Adjacency",
            f"{contents.adjacency}: one unit is {CHANGES[contents.adjacency]}" if contents.adjacency else _OPEN,
        ),
        ("Composition", rule),
        ("Created", _when(contents.created_at)),
    ]
    if contents.entries:
        progress = "This is a progress figure, not a guarantee: it bounds what the releases would cost had all been"
        total = _total(_progress(renyi, contents.entries))
        terms.append(("Spent so far", f"{total}. {progress} planned in advance{meaning}"))
    largest = max((entry.dataset_size for entry in contents.entries), default=0)
    if contents.delta * largest >= 1:
        terms.append(("Caution", f"delta is not below 1/N for {largest:,} units, so it allows one to be exposed"))
    return terms


def _entry_rows(number: int, entry: LedgerEntry, progress: dict[str, float]) -> Rows:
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
    steps = f"at most {entry.steps_claimed:,} of the {entry.steps_total:,} charged" if entry.steps_total else None
    every_row = [
        (f"Release {number}", entry.charged_at[:10]),
        ("  Note", entry.note),
        ("  Spent on", "; ".join(purposes)),
        ("  Data set size", counted(entry.dataset_size, "unit")),
        ("  Cost alone", format_spend(entry.epsilon, entry.delta)),
        ("  Running total", _total(progress)),
        ("  Steps taken", steps),
        ("  Run", entry.run_id),
        ("  Weights SHA-256", entry.weights_sha256),
    ]
    return [(label, value) for label, value in every_row if value]


def _total(progress: dict[str, float]) -> str:
    return f"{format_spend(progress['spent'], progress['spent_delta'])}; {progress['share_used']:.1%} of the budget"


def _when(moment: str) -> str:
    return f"{moment[:19].replace('T', ' ')} UTC"
