"""One population's privacy budget, kept in a file across runs, processes and crashes."""

import math
import os
import secrets
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.accounting.admission import Release, admitted, with_preprocessing, with_releases
from hushgrad.accounting.events import ADJACENCIES
from hushgrad.accounting.filters import COMPOSITIONS, Allowance, RenyiBudget
from hushgrad.accounting.guarantee import Guarantee
from hushgrad.accounting.journal import Journal
from hushgrad.accounting.ledger_file import Book, Entry, LedgerFile, book_of_owner, now, remember_owner
from hushgrad.accounting.render_ledger import ledger_statement, refusal, remaining, summary
from hushgrad.accounting.wording import format_epsilon
from hushgrad.errors import BudgetExceeded, DataError, SettingError, UtilityWarning

_INHERITED_NOTE = "an earlier release that a later entry builds on"
# How much more than its own epsilon a run may pay for being charged in two stages, if it was given no limit.
_STAGING_MARGIN = 1.001


class Ledger:
    """All that is charged here is together (epsilon, delta)-private, however each run's settings were chosen.

    A missing file is created, which needs `epsilon` and `delta`. An existing one is opened, and a setting that
    is given must then equal the stored one. Every member reads the file afresh.

    Args:
        unit, adjacency: What is protected, against which change. Left out, the first charge fixes them.
        composition: "renyi" (the default for a new ledger), which fits more runs, or "sum", which adds
            epsilons and deltas. A `delta` of 0, which admits only Laplace noise, needs "sum" and defaults to it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        epsilon: float | None = None,
        delta: float | None = None,
        unit: str | None = None,
        adjacency: str | None = None,
        composition: str | None = None,
    ) -> None:
        given: dict[str, Any] = {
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
            self._change(lambda book: self._with_terms(book, given))

    @property
    def path(self) -> Path:
        return self._file.path

    @property
    def epsilon(self) -> float:
        return self._seen.epsilon

    @property
    def delta(self) -> float:
        return self._seen.delta

    @property
    def unit(self) -> str | None:
        return self._read().unit

    @property
    def adjacency(self) -> str | None:
        return self._read().adjacency

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self._read().entries

    @property
    def spent(self) -> float:
        """The epsilon of the entries so far. It is a progress figure: the guarantee is the budget."""
        book = self._read()
        return book.budget.spent(book.entries).epsilon

    @property
    def remaining(self) -> float:
        """The budget's epsilon less `spent`. To learn what further runs may spend, use `divide`."""
        return remaining(self._read())

    def check(self, guarantee: Guarantee, *, followed_by: Guarantee | None = None) -> None:
        """Raise what `charge` would raise for `guarantee`, and write nothing. Warn if it would close the ledger."""
        before = self._read()
        after = self._charged_before(followed_by, before, guarantee, "")
        sole = not before.entries and not after.budget.admits(after.entries)
        if sole and not self._warned:
            self._warned = True
            message = (
                f"{self._file.name} admits this release, at epsilon {format_epsilon(guarantee.epsilon)} of "
                f"{format_epsilon(after.epsilon)}, only as its sole one: nothing more will fit. To leave room, take "
                "an epsilon from its divide."
            )
            warnings.warn(message, UtilityWarning, stacklevel=2)

    def charge(self, guarantee: Guarantee, note: str = "", *, followed_by: Guarantee | None = None) -> None:
        """Record `guarantee`, and any release that it inherits and that is not here yet, or raise BudgetExceeded.

        The charge is on the disk when this returns. A `run_id` is charged once, however often it is given.

        Args:
            followed_by: a release that is planned together with this one and must fit too. It is left for a later
                call, unless the two fit only as one charge.
        """
        if note != "":
            limits.text("note", note)
        self.check(guarantee, followed_by=followed_by)
        self._change(lambda book: self._charged_before(followed_by, book, guarantee, note))

    def charge_preprocessing(self, guarantee: Guarantee, note: str = "", *, max_epsilon: float | None = None) -> None:
        """Record only the preprocessing of the run that `guarantee` describes. `charge` then adds the rest.

        The whole run must fit. It is charged at once where the ledger's rule cannot separate the two stages.

        Args:
            max_epsilon: the epsilon that the run was calibrated to, which its whole charge will not exceed.
        """

        def charged(book: Book) -> Book:
            whole = self._charged(book, guarantee, note)
            if guarantee.run_id is None:
                return whole
            if book.entry_of(guarantee.run_id) is not None:
                return book
            book = replace(book, unit=whole.unit, adjacency=whole.adjacency)
            limit = max_epsilon or _STAGING_MARGIN * guarantee.epsilon
            return with_preprocessing(book, Release(guarantee, note), limit) or whole

        self._change(charged)

    def has_unfinished(self, guarantee: Guarantee) -> bool:
        """Whether a run with the same events was charged, so that `guarantee` may be about to resume it."""
        limits.instance("guarantee", guarantee, Guarantee)
        book = self._read()
        same_terms = (book.unit, book.adjacency) == (guarantee.unit, guarantee.adjacency)
        return same_terms and guarantee.void is None and any(entry.is_for(guarantee) for entry in book.entries)

    def result_of(self, run_id: str) -> str | None:
        """The hash of the one-time result that a run has claimed, if it has."""
        entry = self._read().entry_of(run_id)
        return None if entry is None else entry.result_sha256

    def claim_result(self, run_id: str, sha256: str) -> bool:
        """Record the hash of a charged run's one-time result. False if the run has claimed another."""

        def claimed(book: Book) -> Book:
            entry = book.entry_of(run_id)
            if entry is None or entry.is_partial:
                raise BudgetExceeded(f"{self._file.name} has not charged run {run_id}. Charge it before its result.")
            return book.with_entry(replace(entry, result_sha256=entry.result_sha256 or sha256))

        self._change(claimed)
        return self.result_of(run_id) == sha256

    def divide(self, releases: int) -> Allowance:
        """An (epsilon, delta) at which `releases` more ordinary runs fit; zeros if nothing is left.

        Under "renyi", ordinary means Poisson sampling at a rate of at least 0.004, for at least five epochs.
        """
        book = self._read()
        releases = limits.steps(releases, name="releases", least=1)
        return book.budget.divide(book.entries, releases, book.adjacency or "zero-out")

    def most_failure(self, epsilon: float) -> float:
        """The chance of a failed threshold that a run at `epsilon` should keep within. "renyi" has little to spare."""
        return self._seen.budget.most_failure(epsilon)

    def journal(self, run_id: str, total: int) -> Journal:
        """The step journal of a run, kept in its entry. The run must be charged before it claims a step."""
        limits.hex_digits("run_id", run_id, 32)
        return _EntryJournal(self, run_id, total)

    def remember_owner(self, owner: str) -> None:
        """Record on this machine that this is the ledger of `owner`, such as a site's key, for `recover_ledger`."""
        remember_owner(self._seen, owner)

    def to_dict(self) -> dict[str, Any]:
        return summary(self._read())

    def __str__(self) -> str:
        return ledger_statement(self._read())

    def __repr__(self) -> str:
        return f"Ledger({str(self.path)!r}, epsilon={self.epsilon!r}, delta={self.delta!r})"

    def _create(self, given: dict[str, Any]) -> None:
        if given["epsilon"] is None or given["delta"] is None:
            raise SettingError(
                f"There is no ledger at {str(self.path)!r}. To create one, give its budget, both epsilon and delta, "
                "as in: hushgrad ledger FILE --epsilon 8 --delta 1e-6"
            )
        usual = "renyi" if given["delta"] else "sum"
        terms: dict[str, Any] = given | {"composition": given["composition"] or usual, "order": None}
        if terms["composition"] == "renyi":
            terms["order"] = RenyiBudget.best_for(given["epsilon"], given["delta"]).order
        self._file.create(Book(ledger_id=secrets.token_hex(16), created_at=now(), **terms))

    def _read_file(self) -> Book:
        if (book := self._file.read()) is None:
            raise self._lost("has vanished")
        return book

    def _read(self) -> Book:
        seen = self._seen
        book = self._read_file()
        if book.identity != seen.identity or len(book.entries) < len(seen.entries):
            raise self._lost("was replaced by another, or by an older copy,")
        self._seen = book
        return book

    def _lost(self, fate: str) -> DataError:
        return DataError(f"{self._file.name} {fate} while open. Put it back: it is the record of what was spent.")

    def _change(self, changed: Callable[[Book], Book]) -> None:
        # A dry run leaves the epsilons cached, so that others are not locked out while the accountant finds them.
        changed(self._read())
        with self._file.locked():
            # Written even if unchanged: an earlier writer may have died before its charge reached the disk.
            self._write(changed(self._read()))

    def _write(self, book: Book) -> None:
        self._file.write(book)
        self._seen = book

    def _with_terms(self, book: Book, terms: dict[str, Any]) -> Book:
        """`book` with those of `terms` that it had left open."""
        for name, value in terms.items():
            if value is not None and getattr(book, name) not in (None, value):
                raise SettingError(
                    f"{self._file.name} has {name} {getattr(book, name)!r}, not {value!r}. A ledger's terms never "
                    f"change, and it holds one unit and one adjacency: use its {name}."
                )
        return replace(book, **{name: value for name, value in terms.items() if value is not None})

    def _charged_before(self, later: Guarantee | None, book: Book, guarantee: Guarantee, note: str) -> Book:
        """`book` with `guarantee` charged, and with `later` too if there would otherwise be no room for it."""
        alone = self._charged(book, guarantee, note)
        # A run that was paid for earlier may go on, even if others have since taken the room for `later`.
        if later is None or alone.entries == book.entries:
            return alone
        try:
            self._charged(alone, later, "")
        except BudgetExceeded:
            if guarantee.inherited or later.inherited:
                raise
            return self._charged(book, guarantee.after(later), note, planned_together=True)
        return alone

    def _charged(self, book: Book, guarantee: Guarantee, note: str, *, planned_together: bool = False) -> Book:
        """`book` with `guarantee` and what it inherits.

        Each of them may have been chosen after seeing the one before, so they are admitted one at a time, unless they
        were `planned_together`.
        """
        limits.instance("guarantee", guarantee, Guarantee)
        if guarantee.void is not None:
            raise SettingError(
                f"A void guarantee cannot be charged: {guarantee.void.rstrip('.')}. No budget bounds what such a "
                "run reveals. Run experiments without a ledger."
            )
        book = self._with_terms(book, {"unit": guarantee.unit, "adjacency": guarantee.adjacency})
        if guarantee.epsilon == math.inf:
            raise BudgetExceeded("This release adds little or no noise, so its epsilon is infinite and fits no budget.")
        resumed = self._holds(book, guarantee.own, by_weights=False)
        releases: list[Release] = []
        for earlier in guarantee.inherited:
            # What has no name to be known by came along when this run was first charged.
            named = earlier.run_id or earlier.weights_sha256
            # One release may be inherited along two lines of descent.
            so_far = with_releases(book, releases)
            if not (self._holds(so_far, earlier, by_weights=True) if named else resumed):
                releases.append(Release(earlier, _INHERITED_NOTE))
        if not resumed:
            releases.append(Release(guarantee.own, note))
        after = book
        while releases:
            count = len(releases) if planned_together else 1
            if (extended := admitted(after, releases[:count])) is None:
                raise BudgetExceeded(refusal(self._file.name, book, with_releases(after, releases), guarantee))
            after = extended
            releases = releases[count:]
        return after

    def _holds(self, book: Book, part: Guarantee, *, by_weights: bool) -> bool:
        """Whether all of `part` was charged before.

        Only what is inherited is known by its weights: a new release about the same weights is a new cost.
        """
        if entry := book.entry_of(part.run_id):
            # A site's own ledger holds only that site's part of an earlier federated run.
            own_parts = (part.at_site(site.name) for site in part.sites if by_weights)
            if not entry.is_for(part) and not any(map(entry.is_for, own_parts)):
                raise SettingError(
                    f"{self._file.name} has charged run {part.run_id} for other events. Resume that run with the "
                    "settings that it began with, or start a new one."
                )
            return not entry.is_partial
        if part.run_id is not None or part.weights_sha256 is None or not by_weights:
            return False
        return any(entry.weights_sha256 == part.weights_sha256 and entry.is_for(part) for entry in book.entries)


def as_ledger(ledger: Ledger | str | os.PathLike[str]) -> Ledger:
    """What `ledger=` takes: one that is open, or the path of one that exists."""
    return ledger if isinstance(ledger, Ledger) else Ledger(ledger)


def recover_ledger(path: Path, owner: str) -> Ledger | None:
    """The ledger at `path`. If the file is gone, it is first rebuilt from this machine's record of `owner`'s ledger.

    Returns None if there is neither.
    """
    if not os.path.lexists(path):
        if (book := book_of_owner(owner)) is None:
            return None
        LedgerFile(path).create(book, mode=0o600)
    return Ledger(path)


class _EntryJournal(Journal):
    def __init__(self, ledger: Ledger, run_id: str, total: int) -> None:
        super().__init__(ledger._file, total)
        self._ledger, self._run_id = ledger, run_id

    @property
    def claimed(self) -> int:
        entry = self._ledger._read().entry_of(self._run_id)
        if entry is None or entry.steps_total is None:
            return 0
        self._check_total(entry.steps_total)
        return entry.steps_claimed

    def _store(self, claimed: int) -> None:
        book = self._ledger._read()
        entry = book.entry_of(self._run_id)
        charged = 0 if entry is None else entry.steps_charged
        if entry is None or charged < self.total:
            raise BudgetExceeded(
                f"{self._file.name} has charged {charged:,} steps to run {self._run_id}, which wants {self.total:,}. "
                "Charge the run's guarantee before its first step."
            )
        self._ledger._write(book.with_entry(replace(entry, steps_claimed=claimed, steps_total=self.total)))
