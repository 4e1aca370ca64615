"""Paying before each step: the plan is charged to the ledger, and steps are claimed on disk before they are taken.

The steps after a run's last checkpoint may have been seen before it crashed, and one checkpoint may be resumed
twice. Taking those steps again would release more than was charged, so a resumed run skips them.

A saved run is counted beside its checkpoints, which travel with it to another machine, and in this machine's state
folder, which a restored backup does not roll back. A step is taken only if every count hands it out.
"""

import math
import os
from pathlib import Path

from hushgrad.accounting import Guarantee, Ledger
from hushgrad.accounting.journal import Journal, MachineJournal, StepJournal
from hushgrad.accounting.state import MachineClaim
from hushgrad.training.ranks import Ranks

# Each claim is a write to disk, and a crash forfeits what is left of one.
_CLAIMS = 100


def journal_in(folder: Path, run_id: str) -> Path:
    return folder / f".steps-{run_id}.json"


class Spending:
    def __init__(self, guarantee: Guarantee, total: int, ledger: Ledger | None, ranks: Ranks) -> None:
        assert guarantee.run_id is not None
        self._guarantee, self._run_id, self._total, self._ranks = guarantee, guarantee.run_id, total, ranks
        self._ledger = ledger if ranks.leads else None
        self._uncharged = self._ledger
        self._result = MachineClaim(self._run_id, kind="result")
        self._in_ledger = [] if self._uncharged is None else [self._uncharged.journal(self._run_id, total)]
        self._on_machine: list[Journal] = []
        self._in_folders: dict[Path, Journal] = {}
        self._claims: dict[Journal, range] = {}
        self._held = range(0)
        self._process = os.getpid()

    @property
    def folders(self) -> list[Path]:
        """Where count is kept. A checkpoint lists them, so that it finds its count if it is copied out alone."""
        return list(self._in_folders)

    def watch(self, folder: Path, taken: int) -> None:
        """Keep count in `folder` from now on. Only the leader does this."""
        if self._guarantee.void is not None or (folder in self._in_folders and self._counts_in(folder)):
            return
        journal = StepJournal(journal_in(folder, self._run_id), self._total)
        self._catch_up(journal, taken)
        if not self._counts_in(folder):
            # The file must be there even before the first step, or the checkpoint would seem to have lost it.
            journal.give_back(journal.claim(1))
        self._in_folders[folder] = journal
        self._count_on_machine(taken)

    def take_up(self, folders: list[Path], taken: int) -> bool:
        """Watch those of `folders` that hold this run's count. False if nothing says what was spent since.

        This machine's count cannot say so alone, as the run may have gone on elsewhere.
        """
        found = [folder for folder in folders if self._counts_in(folder)]
        for folder in found:
            self.watch(folder, taken)
        in_ledger = any(journal.claimed for journal in self._in_ledger)
        if in_ledger:
            self._count_on_machine(taken)
        return bool(found) or in_ledger or self._guarantee.void is not None

    def spent(self, taken: int) -> int:
        """The steps that are gone, here or elsewhere. Only the leader knows."""
        return max([taken, *(journal.claimed for journal in self._journals())])

    def next_step(self, taken: int) -> int:
        """The index of a step that is paid for and that nobody else will take; the total if none is left."""
        if self._process != os.getpid():
            # What was claimed before a fork is the parent's.
            self._process, self._claims, self._held = os.getpid(), {}, range(0)
        if taken not in self._held:
            self._held = range(*self._ranks.lead(lambda: self._claim(taken)))
        return max(taken, self._held.start)

    def close(self) -> bool:
        """Give up the steps that are left, for good. True if the last is among those that only this process had.

        What is done with the last step is then done once, however early a run stops and however often it resumes.
        """

        def claim_the_rest() -> bool:
            last = self._total - 1
            claims, self._claims = self._claims, {}
            had = [last in claims.get(each, ()) or bool(each.claim(1, at_least=last)) for each in self._journals()]
            return all(had)

        return self._ranks.lead(claim_the_rest)

    @property
    def result_claimed(self) -> bool:
        """Whether any copy of this run has claimed its one-time result. Only the leader knows."""
        in_ledger = None if self._ledger is None else self._ledger.result_of(self._run_id)
        return in_ledger is not None or self._result.value is not None

    def claim_result(self, sha256: str) -> bool:
        """Claim the run's one-time result, such as a search's winner, by its hash. Only the leader does this.

        Returns True if it may be released: no copy of the run has claimed another.
        """
        if self._guarantee.void is not None:
            return True
        if self._result.value not in (None, sha256):
            return False
        self._charge()
        if self._ledger is not None and not self._ledger.claim_result(self._run_id, sha256):
            return False
        return self._result.claim(sha256)

    def settle(self, taken: int) -> None:
        """Return the claimed steps that were not taken. Other processes would not know, so then they are kept."""
        if self._ranks.size == 1 and self._process == os.getpid():
            claims, self._claims, self._held = self._claims, {}, range(0)
            for journal in filter(claims.__contains__, self._journals()):
                journal.give_back(range(max(taken, claims[journal].start), claims[journal].stop))

    def _count_on_machine(self, taken: int) -> None:
        if not self._on_machine:
            journal = MachineJournal(self._run_id, self._total)
            self._catch_up(journal, taken)
            self._on_machine = [journal]

    def _catch_up(self, journal: Journal, taken: int) -> None:
        """Bring a new journal up to the end of the steps that are held, without keeping any that is still free."""
        end = max(taken, self._held.stop)
        if (claimed := journal.claimed) < end:
            self._claims[journal] = range(max(taken, claimed), journal.claim(1, at_least=end - 1).stop)

    def _counts_in(self, folder: Path) -> bool:
        return os.path.exists(journal_in(folder, self._run_id))

    def _forget_deleted(self) -> None:
        """People delete the folders of old checkpoints, which can then no longer be resumed."""
        self._in_folders = {folder: journal for folder, journal in self._in_folders.items() if self._counts_in(folder)}

    def _journals(self) -> list[Journal]:
        self._forget_deleted()
        return [*self._in_ledger, *self._in_folders.values(), *self._on_machine]

    def _charge(self) -> None:
        if self._uncharged is not None:
            self._uncharged.charge(self._guarantee, "training")
            self._uncharged = None

    def _claim(self, start: int) -> tuple[int, int]:
        self._charge()
        count = math.ceil(self._total / _CLAIMS)
        while True:
            start = self.spent(start)
            self._claims = {journal: journal.claim(count, at_least=start) for journal in self._journals()}
            claims = list(self._claims.values()) or [range(start, min(self._total, start + count))]
            start, stop = max(claim.start for claim in claims), min(claim.stop for claim in claims)
            if start < stop or start == self._total:
                return start, max(start, stop)
            # Another process claimed from one journal in between.
            for journal, claim in self._claims.items():
                journal.give_back(claim)
