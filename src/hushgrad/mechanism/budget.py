"""Paying before releasing: the one implementation of charge, claim and forfeit.

- To *charge* is to enter a whole planned release in a ledger, once, before any of it happens: `LedgerCharge`.
- To *claim* a step is to record on disk that it may be taken, before it is: `StepBudget` for a run, and
  `LedgerCharge` for a silo or a site, which claims one round at a time.
- To *forfeit* steps is to count them as spent without taking them: `StepCounter`. The steps after a run's last
  checkpoint may have been seen before it crashed, and one checkpoint may be resumed twice. Taking them again would
  release more than was charged.
"""

import hashlib
import math
import os
import time
from pathlib import Path

from hushgrad.accounting import Guarantee, Ledger
from hushgrad.accounting.journal import Journal, MachineJournal, StepJournal
from hushgrad.accounting.storage import MachineClaim
from hushgrad.errors import BudgetExceeded
from hushgrad.mechanism.process_group import SINGLE_PROCESS, ProcessGroup

# Each claim is a write to disk, and a crash forfeits what is left of one.
_CLAIMS_PER_RUN = 100
# A claim rewrites the whole ledger. So for each hundred entries of that it lasts this long, up to a tenth of the run.
_SECONDS_PER_HUNDRED_ENTRIES = 0.05
_MIN_CLAIMS_PER_RUN = 10


class StepCounter:
    """Holds a mechanism to the `total` releases that its event accounts for.

    Attributes:
        spent: The steps that were taken or forfeited.
    """

    def __init__(self, total: int) -> None:
        self.spent = 0
        self._total = total

    def charge(self) -> None:
        """Spend one step, or raise `BudgetExceeded` if none is left."""
        if self.spent >= self._total:
            raise BudgetExceeded(f"All {self._total} steps that were accounted for have been taken.")
        self.spent += 1

    def forfeit(self, spent: int) -> None:
        """Count the first `spent` steps as spent, since they were or may have been taken elsewhere."""
        self.spent = max(self.spent, spent)


class LedgerCharge:
    """The charge of one guarantee to one ledger, and the ledger's count of the steps that it pays for.

    Args:
        ledger: Where to charge it.
        guarantee: All that will be released.
        note: What the ledger's entry says that it was for.
        followed_by: A later release that the ledger must still have room for.

    Attributes:
        paid: Whether this object has made the charge.
    """

    def __init__(
        self, ledger: Ledger, guarantee: Guarantee, note: str, *, followed_by: Guarantee | None = None
    ) -> None:
        self.ledger = ledger
        self.paid = False
        self._guarantee = guarantee
        self._note = note
        self._followed_by = followed_by

    def check(self, *, may_resume: bool = False) -> None:
        """Raise `BudgetExceeded` if the ledger has no room. Nothing is charged.

        With `may_resume`, an unfinished run with the same events passes: this one may yet load its checkpoint.
        """
        if not (may_resume and self.ledger.has_unfinished(self._guarantee)):
            self.ledger.check(self._guarantee, followed_by=self._followed_by)

    def pay(self) -> None:
        """Charge the whole guarantee, unless that is done. Raises `BudgetExceeded` if the ledger has no room."""
        if not self.paid:
            self.ledger.charge(self._guarantee, self._note, followed_by=self._followed_by)
            self.paid = True

    def pay_for_preprocessing(self, *, max_epsilon: float | None) -> None:
        """Charge the guarantee's preprocessing alone. The run's first step extends that to the whole plan."""
        self.ledger.charge_preprocessing(self._guarantee, self._note, max_epsilon=max_epsilon)

    def claim_result(self, sha256: str) -> bool:
        """Pay, and claim the run's one-time result by its hash. Returns False if it has claimed another."""
        assert self._guarantee.run_id is not None
        self.pay()
        return self.ledger.claim_result(self._guarantee.run_id, sha256)

    def claimed(self, total: int) -> int:
        """Return how many of the run's `total` steps may have been taken, by any process."""
        return self._journal(total).claimed

    def claim_next(self, total: int, *, at_least: int) -> int:
        """Pay, and claim the first free step from `at_least` on. Returns its index, or `total` if none is left."""
        self.pay()
        return self._journal(total).claim(1, at_least=at_least).start

    def claim_exactly(self, total: int, index: int) -> bool:
        """Pay, and claim step `index`, forfeiting all before it. Returns False if it or a later one is spent."""
        self.pay()
        journal = self._journal(total)
        # Asked first, as a claim that comes too late would use up the next step in place of this one.
        return journal.claimed <= index and journal.claim(1, at_least=index) == range(index, index + 1)

    def _journal(self, total: int) -> Journal:
        if self._guarantee.run_id is None:
            raise RuntimeError("Steps can be claimed only under a guarantee that has a run id.")
        return self.ledger.journal(self._guarantee.run_id, total)


class OneTimeValues:
    """Values that this machine lets `owner` have only one of under each name, such as its part of a noised sum."""

    def __init__(self, owner: str) -> None:
        self._owner = owner

    def holds(self, name: str, value: bytes) -> bool:
        """Fix `value` under `name`, unless another is fixed, and return whether it now holds."""
        return MachineClaim(f"{self._owner}/{name}", kind="one-time value").claim(hashlib.sha256(value).hexdigest())


def journal_in(folder: Path, run_id: str) -> Path:
    """Return the hidden file that counts a run's steps beside its checkpoints in `folder`."""
    return folder / f".steps-{run_id}.json"


class StepBudget:
    """Pays for a run before its first step, and claims its steps in blocks before they are taken.

    A run is counted in its ledger. Once saved, it is also counted beside its checkpoints, which travel with it to
    another machine, and in this machine's state folder, which a restored backup does not roll back. A step is taken
    only if every one of these journals hands it out. Only rank zero reads or writes them.
    """

    def __init__(
        self, guarantee: Guarantee, total: int, ledger: Ledger | None, group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        assert guarantee.run_id is not None
        self._is_void = guarantee.void is not None
        self._run_id = guarantee.run_id
        self._total = total
        self._group = group
        self._charge: LedgerCharge | None = None
        self._in_ledger: list[Journal] = []
        self._min_claim_seconds = 0.0
        if ledger is not None and group.leads:
            self._charge = LedgerCharge(ledger, guarantee, "training")
            self._in_ledger = [ledger.journal(self._run_id, total)]
            self._min_claim_seconds = len(ledger.entries) // 100 * _SECONDS_PER_HUNDRED_ENTRIES
        self._result = MachineClaim(self._run_id, kind="result")
        self._on_machine: list[Journal] = []
        self._in_folders: dict[Path, Journal] = {}
        self._claims: dict[Journal, range] = {}
        # The steps that every journal has handed to this process.
        self._held = range(0)
        self._claimed_at = 0.0
        self._process = os.getpid()

    @property
    def folders(self) -> list[Path]:
        """Where count is kept. A checkpoint lists them, so that it finds its count if it is copied out alone."""
        return list(self._in_folders)

    def count_in(self, folder: Path, taken: int) -> None:
        """Keep count in `folder` from now on, starting from `taken` steps."""
        if self._is_void or (folder in self._in_folders and self._has_journal(folder)):
            return
        journal = StepJournal(journal_in(folder, self._run_id), self._total)
        self._catch_up(journal, taken)
        if not self._has_journal(folder):
            # The file must be there even before the first step, or the checkpoint would seem to have lost it.
            journal.give_back(journal.claim(1))
        self._in_folders[folder] = journal
        self._count_on_machine(taken)

    def resume_counts(self, folders: list[Path], taken: int) -> bool:
        """Keep count in those of `folders` that hold this run's. Returns False if nothing says what was spent since.

        This machine's count cannot say so alone, as the run may have gone on elsewhere.
        """
        found = [folder for folder in folders if self._has_journal(folder)]
        for folder in found:
            self.count_in(folder, taken)
        in_ledger = any(journal.claimed for journal in self._in_ledger)
        if in_ledger:
            self._count_on_machine(taken)
        return bool(found) or in_ledger or self._is_void

    def spent(self, taken: int) -> int:
        """Return the number of steps that are gone, here or elsewhere."""
        return max([taken, *(journal.claimed for journal in self._journals())])

    def next_step(self, taken: int) -> int:
        """Return the index of a step that is paid for and that nobody else will take, or the total if none is left."""
        if self._process != os.getpid():
            # What was claimed before a fork is the parent's.
            self._process = os.getpid()
            self._claims = {}
            self._held = range(0)
        if taken not in self._held:
            start, stop = self._group.on_rank_zero(lambda: self._claim_block(taken))
            self._held = range(start, stop)
        return max(taken, self._held.start)

    def refund(self, taken: int) -> None:
        """Give back the claimed steps that were not taken. Other ranks would not know, so with any they are kept."""
        if self._group.size > 1 or self._process != os.getpid():
            return
        claims = self._claims
        self._claims = {}
        self._held = range(0)
        for journal in self._journals():
            if journal in claims:
                journal.give_back(range(max(taken, claims[journal].start), claims[journal].stop))

    def forfeit_the_rest(self) -> None:
        """Give up the steps that are left, for good, so that no copy of the run can take them."""

        def claim_the_last() -> None:
            last = self._total - 1
            claims = self._claims
            self._claims = {}
            for journal in self._journals():
                if last not in claims.get(journal, ()):
                    journal.claim(1, at_least=last)

        self._group.on_rank_zero(claim_the_last)

    @property
    def result_claimed(self) -> bool:
        """Whether any copy of this run has claimed its one-time result."""
        in_ledger = None if self._charge is None else self._charge.ledger.result_of(self._run_id)
        return in_ledger is not None or self._result.value is not None

    def claim_result(self, sha256: str) -> bool:
        """Claim the run's one-time result, such as a search's winner, by its hash.

        Returns True if it may be released: no copy of the run has claimed another.
        """
        if self._is_void:
            return True
        if self._result.value not in (None, sha256):
            return False
        if self._charge is not None:
            self._charge.pay()
            if not self._charge.ledger.claim_result(self._run_id, sha256):
                return False
        return self._result.claim(sha256)

    def _claim_block(self, start: int) -> tuple[int, int]:
        """Pay, and return the start and stop of a block of steps that every journal has handed out."""
        if self._charge is not None:
            self._charge.pay()
        count = self._block_size()
        while True:
            start = self.spent(start)
            self._claims = {journal: journal.claim(count, at_least=start) for journal in self._journals()}
            claims = list(self._claims.values()) or [range(start, min(self._total, start + count))]
            start = max(claim.start for claim in claims)
            stop = min(claim.stop for claim in claims)
            if start < stop or start == self._total:
                self._claimed_at = time.perf_counter()
                return start, max(start, stop)
            # Another process claimed from one journal in between.
            for journal, claim in self._claims.items():
                journal.give_back(claim)

    def _block_size(self) -> int:
        """Return how many steps to claim: a hundredth of the run, or more if they are quick and the ledger is long."""
        steps_per_second = len(self._held) / max(time.perf_counter() - self._claimed_at, 1e-9)
        worth_a_write = min(steps_per_second * self._min_claim_seconds, self._total / _MIN_CLAIMS_PER_RUN)
        return math.ceil(max(self._total / _CLAIMS_PER_RUN, worth_a_write))

    def _count_on_machine(self, taken: int) -> None:
        if not self._on_machine:
            journal = MachineJournal(self._run_id, self._total)
            self._catch_up(journal, taken)
            self._on_machine = [journal]

    def _catch_up(self, journal: Journal, taken: int) -> None:
        """Bring a new journal up to the end of the steps that are held, without keeping any that is still free."""
        end = max(taken, self._held.stop)
        claimed = journal.claimed
        if claimed < end:
            self._claims[journal] = range(max(taken, claimed), journal.claim(1, at_least=end - 1).stop)

    def _has_journal(self, folder: Path) -> bool:
        return os.path.exists(journal_in(folder, self._run_id))

    def _journals(self) -> list[Journal]:
        # People delete the folders of old checkpoints, which can then no longer be resumed.
        self._in_folders = {folder: kept for folder, kept in self._in_folders.items() if self._has_journal(folder)}
        return [*self._in_ledger, *self._in_folders.values(), *self._on_machine]
