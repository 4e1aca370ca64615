"""One population's privacy budget, kept in a file across runs, processes and crashes."""

import math
import os
import secrets
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.accounting.admission import Charge, admitted, with_preprocessing, with_releases
from hushgrad.accounting.events import ADJACENCIES
from hushgrad.accounting.filters import COMPOSITIONS, Allowance, RenyiFilter
from hushgrad.accounting.formatting import as_html, as_text, format_epsilon
from hushgrad.accounting.guarantee import Guarantee
from hushgrad.accounting.journal import Journal
from hushgrad.accounting.ledger_file import (
    LedgerContents,
    LedgerEntry,
    LedgerFile,
    contents_of_owner,
    now,
    remember_owner,
)
from hushgrad.accounting.render_ledger import ledger_statement, refusal, remaining, summary
from hushgrad.aliases import FilePath, JsonObject, KeywordArguments
from hushgrad.errors import BudgetExceeded, DataError, SettingError, UtilityWarning

_INHERITED_NOTE = "an earlier release that a later entry builds on"
# How much more than its own epsilon a run may pay for being charged in two stages, if it was given no limit.
_STAGING_MARGIN = 1.001


class Ledger:
    """One population's privacy budget, kept in a file, which refuses any release that would exceed it.

    All that is charged here is together (epsilon, delta)-private, however each run's settings were chosen. A missing
    file is created, which needs `epsilon` and `delta`. An existing one is opened, and a setting that is given must then
    equal the stored one. The file is read afresh on each use, so several processes can charge one ledger.

    Args:
        path: The ledger's file.
        epsilon: The budget for all releases together, from 1e-6 to 1e6.
        delta: The delta of that budget, well below 1/N for the most units N to come.
            0 admits only Laplace noise, and needs the composition "sum".
        unit: What is protected, such as "example" or "patient". Left out, the first charge fixes it.
        adjacency: "add-remove", "zero-out" or "replace". Left out, the first charge fixes it.
        composition: "renyi", which fits more runs, or "sum", which adds epsilons and deltas. A new ledger defaults to
            "renyi", unless `delta` is 0.

    Raises:
        SettingError: A setting is out of range or differs from the stored one, or there is neither a file nor a budget.
        DataError: The file is damaged, is not a ledger, or is in a newer format.
        OutputError: The file cannot be locked or written.
    """

    def __init__(
        self,
        path: FilePath,
        *,
        epsilon: float | None = None,
        delta: float | None = None,
        unit: str | None = None,
        adjacency: str | None = None,
        composition: str | None = None,
    ) -> None:
        given: KeywordArguments = {
            "epsilon": None if epsilon is None else limits.target(epsilon),
            "delta": None if delta is None else limits.delta(delta, pure=composition != "renyi"),
            "unit": None if unit is None else limits.text("unit", unit),
            "adjacency": None if adjacency is None else checks.choice("adjacency", adjacency, ADJACENCIES),
            "composition": None if composition is None else checks.choice("composition", composition, COMPOSITIONS),
        }
        self._file = LedgerFile(path)
        self._warned = False
        if self._file.read() is None:
            self._create(given)
        self._seen = self._read_file()
        if self._with_terms(self._seen, given) != self._seen:
            self._change(lambda contents: self._with_terms(contents, given))

    @property
    def path(self) -> Path:
        """The ledger's file, with links resolved."""
        return self._file.path

    @property
    def epsilon(self) -> float:
        """The budget's epsilon."""
        return self._seen.epsilon

    @property
    def delta(self) -> float:
        """The budget's delta."""
        return self._seen.delta

    @property
    def unit(self) -> str | None:
        """What is protected, or None until that is fixed."""
        return self._read().unit

    @property
    def adjacency(self) -> str | None:
        """How neighbouring data sets differ, or None until that is fixed."""
        return self._read().adjacency

    @property
    def entries(self) -> tuple[LedgerEntry, ...]:
        """The charges so far, one for each release."""
        # Copies, since what was read is kept, and a change to an entry's lists would be written with the next charge.
        return tuple(entry.copy() for entry in self._read().entries)

    @property
    def spent(self) -> float:
        """The epsilon of the entries so far. It is a progress figure: the guarantee is the budget."""
        contents = self._read()
        return contents.filter.spent(contents.entries).epsilon

    @property
    def remaining(self) -> float:
        """The budget's epsilon less `spent`. To learn what further runs may spend, use `divide`."""
        return remaining(self._read())

    def check(self, guarantee: Guarantee, *, followed_by: Guarantee | None = None) -> None:
        """Test whether `guarantee` could be charged, and write nothing. Warn if nothing would fit after it.

        Args:
            guarantee: The release to test.
            followed_by: As for `charge`.

        Raises:
            BudgetExceeded: It does not fit.
            SettingError: It is void, or has another unit or adjacency than the ledger.
        """
        before = self._read()
        after = self._charged_before(followed_by, before, guarantee, "")
        sole = not before.entries and not after.filter.admits(after.entries)
        if sole and not self._warned:
            self._warned = True
            message = (
                f"{self._file.name} admits this release, at epsilon {format_epsilon(guarantee.epsilon)} of "
                f"{format_epsilon(after.epsilon)}, only as its sole one: nothing more will fit. To leave room, take "
                "an epsilon from its divide."
            )
            warnings.warn(message, UtilityWarning, stacklevel=2)

    def charge(self, guarantee: Guarantee, note: str = "", *, followed_by: Guarantee | None = None) -> None:
        """Record `guarantee`, and any release that it inherits and that is not here yet.

        The charge is on the disk when this returns. A `run_id` is charged once, however often it is given.

        Args:
            guarantee: The release to pay for.
            note: A description to keep with the entry.
            followed_by: A release that is planned together with this one and must fit too. It is left for a later call,
                unless the two fit only as one charge.

        Raises:
            BudgetExceeded: It does not fit. Nothing is then charged.
            SettingError: It is void, it has another unit or adjacency than the ledger, or its run was charged for other
                events.
            OutputError: The file cannot be locked or written.
        """
        if note != "":
            limits.text("note", note)
        self.check(guarantee, followed_by=followed_by)
        self._change(lambda contents: self._charged_before(followed_by, contents, guarantee, note))

    def charge_preprocessing(self, guarantee: Guarantee, note: str = "", *, max_epsilon: float | None = None) -> None:
        """Record only the preprocessing of a run. `charge` then adds the rest.

        The whole run is charged at once where the ledger's filter cannot separate the two stages.

        Args:
            guarantee: The guarantee of the whole run.
            note: A description to keep with the entry.
            max_epsilon: The epsilon that the run was calibrated to, which its whole charge will not exceed.

        Raises:
            BudgetExceeded: The whole run does not fit.
        """

        def charged(contents: LedgerContents) -> LedgerContents:
            whole = self._charged(contents, guarantee, note)
            if guarantee.run_id is None:
                return whole
            if contents.entry_of(guarantee.run_id) is not None:
                return contents
            contents = replace(contents, unit=whole.unit, adjacency=whole.adjacency)
            limit = max_epsilon or _STAGING_MARGIN * guarantee.epsilon
            staged = with_preprocessing(contents, Charge(guarantee, note), limit)
            return whole if staged is None else staged

        self._change(charged)

    def has_unfinished(self, guarantee: Guarantee) -> bool:
        """Tell whether a run with the same events was charged, so that `guarantee` may be about to resume it.

        Args:
            guarantee: The guarantee of the run that is about to start.

        Returns:
            True if some entry is for the same mechanisms, unit and adjacency.
        """
        limits.instance("guarantee", guarantee, Guarantee)
        contents = self._read()
        same_terms = (contents.unit, contents.adjacency) == (guarantee.unit, guarantee.adjacency)
        return same_terms and guarantee.void is None and any(entry.is_for(guarantee) for entry in contents.entries)

    def result_of(self, run_id: str) -> str | None:
        """Return the hash of the one-time result that a run has claimed, or None if it has claimed none."""
        entry = self._read().entry_of(run_id)
        return None if entry is None else entry.result_sha256

    def claim_result(self, run_id: str, sha256: str) -> bool:
        """Record a result that a charged run may give only once, such as the winner of a search.

        Args:
            run_id: The run.
            sha256: The hash of the result.

        Returns:
            False if the run has already claimed another result.

        Raises:
            BudgetExceeded: The run has not been charged in full.
        """

        def claimed(contents: LedgerContents) -> LedgerContents:
            entry = contents.entry_of(run_id)
            if entry is None or entry.is_partial:
                raise BudgetExceeded(f"{self._file.name} has not charged run {run_id}. Charge it before its result.")
            return contents.with_entry(replace(entry, result_sha256=entry.result_sha256 or sha256))

        self._change(claimed)
        return self.result_of(run_id) == sha256

    def divide(self, releases: int) -> Allowance:
        """Divide what is left of the budget equally among further ordinary runs.

        Under "renyi", ordinary means Poisson sampling at a rate of at least 0.004, for at least five epochs.

        Args:
            releases: The number of runs still to come.

        Returns:
            The `(epsilon, delta)` that each may spend; zeros if nothing is left.
        """
        contents = self._read()
        releases = limits.steps(releases, name="releases", least=1)
        return contents.filter.divide(contents.entries, releases, contents.adjacency or "zero-out")

    def most_failure(self, epsilon: float) -> float:
        """Return the largest failure probability that the count thresholds of a run at `epsilon` should have.

        A Renyi filter has little delta to spare for them.
        """
        return self._seen.filter.most_failure(epsilon)

    def journal(self, run_id: str, total: int) -> Journal:
        """Open the step journal that is kept in a run's entry.

        Args:
            run_id: The run, which must be charged before it claims a step.
            total: The number of steps that it may take.

        Returns:
            A journal with the methods of `StepJournal`.
        """
        limits.hex_digits("run_id", run_id, 32)
        return _EntryJournal(self, run_id, total)

    def remember_owner(self, owner: str) -> None:
        """Record on this machine that this is the ledger of `owner`, such as a site's key, for `recover_ledger`."""
        remember_owner(self._seen, owner)

    def to_dict(self) -> JsonObject:
        """Return the terms, the entries and the running totals as plain data. `str(ledger)` gives them as text."""
        return summary(self._read())

    def __str__(self) -> str:
        return as_text(ledger_statement(self._read()))

    def _repr_html_(self) -> str:
        return as_html(ledger_statement(self._read()))

    def __repr__(self) -> str:
        return f"Ledger({str(self.path)!r}, epsilon={self.epsilon!r}, delta={self.delta!r})"

    def _create(self, given: KeywordArguments) -> None:
        if given["epsilon"] is None or given["delta"] is None:
            raise SettingError(
                f"There is no ledger at {str(self.path)!r}. To create one, give its budget, both epsilon and delta, "
                "as in: hushgrad ledger FILE --epsilon 8 --delta 1e-6"
            )
        default = "renyi" if given["delta"] else "sum"
        terms: KeywordArguments = given | {"composition": given["composition"] or default, "order": None}
        if terms["composition"] == "renyi":
            terms["order"] = RenyiFilter.best_for(given["epsilon"], given["delta"]).order
        self._file.create(LedgerContents(ledger_id=secrets.token_hex(16), created_at=now(), **terms))

    def _read_file(self) -> LedgerContents:
        contents = self._file.read()
        if contents is None:
            raise self._lost("has vanished")
        return contents

    def _read(self) -> LedgerContents:
        seen = self._seen
        contents = self._read_file()
        if contents.identity != seen.identity or len(contents.entries) < len(seen.entries):
            raise self._lost("was replaced by another, or by an older copy,")
        self._seen = contents
        return contents

    def _lost(self, fate: str) -> DataError:
        return DataError(f"{self._file.name} {fate} while open. Put it back: it is the record of what was spent.")

    def _change(self, changed: Callable[[LedgerContents], LedgerContents]) -> None:
        # A dry run leaves the epsilons cached, so that others are not locked out while the accountant finds them.
        changed(self._read())
        with self._file.locked():
            # Written even if unchanged: an earlier writer may have died before its charge reached the disk.
            self._write(changed(self._read()))

    def _write(self, contents: LedgerContents) -> None:
        self._file.write(contents)
        self._seen = contents

    def _with_terms(self, contents: LedgerContents, terms: KeywordArguments) -> LedgerContents:
        """Return `contents` with those of `terms` that it had left open, and refuse any that differ."""
        for name, value in terms.items():
            if value is not None and getattr(contents, name) not in (None, value):
                raise SettingError(
                    f"{self._file.name} has {name} {getattr(contents, name)!r}, not {value!r}. A ledger's terms never "
                    f"change, and it holds one unit and one adjacency: use its {name}."
                )
        return replace(contents, **{name: value for name, value in terms.items() if value is not None})

    def _charged_before(
        self, later: Guarantee | None, contents: LedgerContents, guarantee: Guarantee, note: str
    ) -> LedgerContents:
        """Return `contents` with `guarantee` charged, and with `later` too if it would otherwise not fit."""
        alone = self._charged(contents, guarantee, note)
        # A run that was paid for earlier may go on, even if others have since taken the room for `later`.
        if later is None or alone.entries == contents.entries:
            return alone
        try:
            self._charged(alone, later, "")
        except BudgetExceeded:
            if guarantee.inherited or later.inherited:
                raise
            return self._charged(contents, guarantee.after(later), note, planned_together=True)
        return alone

    def _charged(
        self, contents: LedgerContents, guarantee: Guarantee, note: str, *, planned_together: bool = False
    ) -> LedgerContents:
        """Return `contents` with `guarantee` and what it inherits, or raise BudgetExceeded.

        Each of them may have been chosen after seeing the one before, so they are admitted one at a time, unless they
        were `planned_together`.
        """
        limits.instance("guarantee", guarantee, Guarantee)
        if guarantee.void is not None:
            raise SettingError(
                f"A void guarantee cannot be charged: {guarantee.void.rstrip('.')}. No budget bounds what such a "
                "run reveals. Run experiments without a ledger."
            )
        contents = self._with_terms(contents, {"unit": guarantee.unit, "adjacency": guarantee.adjacency})
        if guarantee.epsilon == math.inf:
            raise BudgetExceeded("This release adds little or no noise, so its epsilon is infinite and fits no budget.")
        resumed = self._holds(contents, guarantee.own, by_weights=False)
        releases: list[Charge] = []
        for earlier in guarantee.inherited:
            # What has no name to be known by came along when this run was first charged.
            named = earlier.run_id or earlier.weights_sha256
            # One release may be inherited along two lines of descent.
            so_far = with_releases(contents, releases)
            if not (self._holds(so_far, earlier, by_weights=True) if named else resumed):
                releases.append(Charge(earlier, _INHERITED_NOTE))
        if not resumed:
            releases.append(Charge(guarantee.own, note))
        after = contents
        while releases:
            count = len(releases) if planned_together else 1
            extended = admitted(after, releases[:count])
            if extended is None:
                raise BudgetExceeded(refusal(self._file.name, contents, with_releases(after, releases), guarantee))
            after = extended
            releases = releases[count:]
        return after

    def _holds(self, contents: LedgerContents, part: Guarantee, *, by_weights: bool) -> bool:
        """Whether all of `part` was charged before.

        Only what is inherited is known by its weights: a new release about the same weights is a new cost.
        """
        entry = contents.entry_of(part.run_id)
        if entry is not None:
            # A site's own ledger holds only that site's part of an earlier federated run, with the site's thresholds.
            failure = max((event.get("failure", 0.0) for event in entry.events), default=0.0)
            own_parts = (part.at_site(site.name).with_failure_at_most(failure) for site in part.sites if by_weights)
            if not entry.is_for(part) and not any(map(entry.is_for, own_parts)):
                raise SettingError(
                    f"{self._file.name} has charged run {part.run_id} for other events. Resume that run with the "
                    "settings that it began with, or start a new one."
                )
            return not entry.is_partial
        if part.run_id is not None or part.weights_sha256 is None or not by_weights:
            return False
        return any(entry.weights_sha256 == part.weights_sha256 and entry.is_for(part) for entry in contents.entries)


def as_ledger(ledger: Ledger | FilePath) -> Ledger:
    """Return the ledger that a `ledger=` argument names: one that is open, or the path of one that exists."""
    return ledger if isinstance(ledger, Ledger) else Ledger(ledger)


def recover_ledger(path: Path, owner: str) -> Ledger | None:
    """Open the ledger at `path`, first rebuilding a missing file from this machine's record of `owner`'s ledger.

    Returns None if there is neither a file nor a record.
    """
    if not os.path.lexists(path):
        contents = contents_of_owner(owner)
        if contents is None:
            return None
        LedgerFile(path).create(contents, mode=0o600)
    return Ledger(path)


class _EntryJournal(Journal):
    """A step journal in a run's ledger entry."""

    def __init__(self, ledger: Ledger, run_id: str, total: int) -> None:
        super().__init__(ledger._file, total)
        self._ledger = ledger
        self._run_id = run_id

    @property
    def claimed(self) -> int:
        entry = self._ledger._read().entry_of(self._run_id)
        if entry is None or entry.steps_total is None:
            return 0
        self._check_total(entry.steps_total)
        return entry.steps_claimed

    def _store(self, claimed: int) -> None:
        contents = self._ledger._read()
        entry = contents.entry_of(self._run_id)
        charged = 0 if entry is None else entry.steps_charged
        if entry is None or charged < self.total:
            raise BudgetExceeded(
                f"{self._file.name} has charged {charged:,} steps to run {self._run_id}, which wants {self.total:,}. "
                "Charge the run's guarantee before its first step."
            )
        self._ledger._write(contents.with_entry(replace(entry, steps_claimed=claimed, steps_total=self.total)))
