"""What a ledger admits, and at what price. Every rule holds however later runs are chosen from earlier results.

A release ordinarily has to pass the ledger's filter (see `filters`). Exact (PLD) accounting is no valid filter
(Regehr et al., "Privacy filters are captured by residues", 2026), so it is only ever applied to a plan that was fixed
before any of its results was seen. Below, the budget is (E, D).

**The first charge** of a Renyi ledger is such a plan. If it does not pass the filter, it is paid outside it, at its
exact (e, D / 2). Later releases pass a filter for (E - e, D / 2), whose order is chosen now, before any result exists.
By basic composition the whole is (E, D)-private. If e leaves too little, the release may take all of D, and is the
last. A run is no such plan if it inherits a release, as it was chosen after seeing that one. The earliest release that
it inherits is then the first charge, and the run must pass the filter.

**Preprocessing** may be charged alone, and the entry extended when training begins. Whether training begins depends on
the answers, so both outcomes must be covered:

- Where the whole run passes the Renyi filter, its two stages are simply two releases whose divergences add up.
- Where the run is a first charge outside the filter, a spare delta s is kept back. The histories in which the run goes
  on next are (E, D - s)-private as above. All others pass a filter for (E, s) that holds the preprocessing too. The two
  sets are disjoint, so their deltas add up to D.
- Under "sum", a run with delta d pays d at once. Its epsilon is that of the preprocessing at s, and once training
  begins, that of the whole run at d - s. Cap the density of each of these two outputs at exp(its epsilon) times the
  neighbour's. That removes at most d of probability, and what remains multiplies over the runs to at most exp(E)
  times the neighbour's density, whichever runs went on.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hushgrad.accounting.composition import delta_after
from hushgrad.accounting.filters import Allowance, RenyiFilter, total_of
from hushgrad.accounting.guarantee import Guarantee
from hushgrad.accounting.ledger_file import LedgerContents, LedgerEntry, plan_sha256
from hushgrad.accounting.numerics import decimal_sum, rounded_down
from hushgrad.accounting.reserves import PREPROCESSING

# A first charge that would leave less than this fraction of epsilon closes the ledger.
_MIN_REMAINDER = 0.05
# The spare deltas to try, as fractions of the delta that they come out of. More leaves more if training never begins.
_SPARE_FRACTIONS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)


class Charge(NamedTuple):
    """A release's own guarantee, without what it inherits, and the note for its entry."""

    guarantee: Guarantee
    note: str


def admitted(contents: LedgerContents, releases: Sequence[Charge]) -> LedgerContents | None:
    """Return `contents` with `releases`, or None if they do not fit. All were planned before any of their results."""
    after = with_releases(contents, releases)
    if after.filter.admits(after.entries):
        return after
    if contents.order is None:
        return None
    if not contents.entries:
        return _as_first_charge(contents, releases, spare_delta=0.0)
    # Only the run's own preprocessing has been charged, so it is still the first charge.
    if len(after.entries) == 1 and contents.entries[0].spare_delta:
        return _as_first_charge(contents, releases, contents.entries[0].spare_delta)
    return None


def with_releases(contents: LedgerContents, releases: Sequence[Charge]) -> LedgerContents:
    """Return `contents` with `releases` at the filter's ordinary price, whether or not they fit."""
    for guarantee, note in releases:
        entry = contents.entry_for(guarantee, note)
        stage = contents.entry_of(guarantee.run_id)
        if stage is not None and stage.spare_delta:
            entry = _keeping_spare(contents, entry, guarantee, stage)
        contents = contents.with_entry(entry)
    return contents


def with_preprocessing(contents: LedgerContents, run: Charge, max_epsilon: float) -> LedgerContents | None:
    """Return `contents` with only the preprocessing of `run` charged; None if the filter needs the whole run.

    The whole run must fit `contents`. Under "sum", extending the entry will cost it at most `max_epsilon`.
    """
    whole = run.guarantee
    events = tuple(event for event in whole.events if event.purpose == PREPROCESSING)
    if not events or whole.inherited:
        return None
    federation = None if whole.federation is None else whole.federation.only(PREPROCESSING)
    stage = replace(whole, events=events, search=None, federation=federation)
    if contents.order is None:
        return _with_summed_stage(contents, run, stage, max_epsilon)
    after = with_releases(contents, [run])
    if after.filter.admits(after.entries):
        return contents.with_entry(_stage_entry(contents, run, stage, spare_delta=0.0))
    for spare in (fraction * contents.delta for fraction in _SPARE_FRACTIONS):
        reordered = replace(contents, order=RenyiFilter.best_for(contents.epsilon, spare).order)
        entry = _stage_entry(reordered, run, stage, spare)
        staged = reordered.with_entry(_keeping_spare(reordered, entry, stage, entry))
        if staged.filter.admits(staged.entries) and admitted(staged, [run]) is not None:
            return staged
    return None


def _with_summed_stage(
    contents: LedgerContents, run: Charge, stage: Guarantee, max_epsilon: float
) -> LedgerContents | None:
    for spare in (fraction * run.guarantee.delta for fraction in _SPARE_FRACTIONS):
        # A threshold's failure is paid once, out of the whole run's delta.
        epsilon = replace(stage, delta=spare + stage.failure).epsilon
        if epsilon >= run.guarantee.epsilon:
            return None
        staged = contents.with_entry(replace(_stage_entry(contents, run, stage, spare), epsilon=epsilon))
        extended = admitted(staged, [run])
        if extended is not None and extended.entries[-1].epsilon <= max_epsilon:
            return staged
    return None


def _stage_entry(contents: LedgerContents, run: Charge, stage: Guarantee, spare_delta: float) -> LedgerEntry:
    return replace(contents.entry_for(stage, run.note), plan_sha256=plan_sha256(run.guarantee), spare_delta=spare_delta)


def _keeping_spare(
    contents: LedgerContents, entry: LedgerEntry, guarantee: Guarantee, stage: LedgerEntry
) -> LedgerEntry:
    """Return `entry` at the price that leaves the spare delta of `stage` to the run's other outcome."""
    renyi = contents.filter
    if not isinstance(renyi, RenyiFilter):
        # The delta was fixed before the preprocessing was seen, whatever `guarantee` states now.
        epsilon = _epsilon_at(guarantee, delta_after(stage.spare_delta, stage.delta))
        return replace(entry, epsilon=epsilon, delta=stage.delta)
    forgone = renyi.divergences_outside(0.0, delta_left=stage.spare_delta)
    return replace(entry, divergences=[own + more for own, more in zip(entry.divergences, forgone, strict=True)])


def _as_first_charge(contents: LedgerContents, releases: Sequence[Charge], spare_delta: float) -> LedgerContents | None:
    """Return `contents` with `releases` paid outside its Renyi filter, or None if they exceed the budget."""
    half = contents.delta / 2
    costs = _costs_within(releases, half)
    remainder = contents.epsilon - total_of(costs).epsilon
    if remainder >= _MIN_REMAINDER * contents.epsilon:
        delta_left = delta_after(spare_delta, half)
        order = RenyiFilter.best_for(remainder, delta_left).order
        renyi = RenyiFilter(epsilon=contents.epsilon, delta=contents.delta, order=order)
        opened = replace(contents, order=order)
        for number, (release, cost) in enumerate(zip(releases, costs, strict=True)):
            # The first entry bears all the delta that is set aside.
            divergences = renyi.divergences_outside(cost.epsilon, delta_left=None if number else delta_left)
            opened = opened.with_entry(
                replace(contents.entry_for(release.guarantee, release.note), divergences=divergences)
            )
        if renyi.admits(opened.entries):
            return opened

    costs = _costs_within(releases, delta_after(spare_delta, contents.delta))
    if total_of(costs).epsilon > contents.epsilon:
        return None
    # At the ordinary price they exceed the filter's capacity, which is what keeps all later releases out.
    closed = with_releases(contents, releases)
    stated = total_of(closed.entries)
    if stated.epsilon <= contents.epsilon and stated.delta <= contents.delta:
        return closed
    restated = (
        replace(entry, epsilon=cost.epsilon, delta=cost.delta)
        for entry, cost in zip(closed.entries, costs, strict=True)
    )
    return replace(closed, entries=tuple(restated))


def _costs_within(releases: Sequence[Charge], delta: float) -> list[Allowance]:
    """Each release's exact cost, with `delta` divided among them in proportion to their own deltas."""
    stated = decimal_sum(guarantee.delta for guarantee, _ in releases)
    costs = []
    for guarantee, _ in releases:
        part = rounded_down(decimal_sum([delta]) * decimal_sum([guarantee.delta]) / stated) if stated else 0.0
        costs.append(Allowance(_epsilon_at(guarantee, part), part))
    return costs


def _epsilon_at(guarantee: Guarantee, delta: float) -> float:
    """An upper bound on the epsilon of `guarantee` at another delta."""
    stated = guarantee.epsilon if guarantee.delta <= delta else math.inf
    return min(stated, replace(guarantee, delta=delta).epsilon)
