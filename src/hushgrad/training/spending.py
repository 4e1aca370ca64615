"""Paying before each step: the plan is charged to the ledger, and steps are claimed on disk before they are taken.

The steps after a run's last checkpoint may have been seen before it crashed, and one checkpoint may be resumed
twice. Taking those steps again would release more than was charged, so a resumed run skips them.
"""

import math
from pathlib import Path

from hushgrad.accounting import Guarantee, Ledger
from hushgrad.accounting.journal import Journal, StepJournal
from hushgrad.training.ranks import Ranks

# Each claim is a write to disk, and a crash forfeits what is left of one.
_CLAIMS = 100


class Spending:
    def __init__(self, guarantee: Guarantee, total: int, ledger: Ledger | None, ranks: Ranks) -> None:
        assert guarantee.run_id is not None
        self._guarantee, self._run_id, self._total, self._ranks = guarantee, guarantee.run_id, total, ranks
        self._uncharged = ledger if ranks.leads else None
        self._journals: dict[object, Journal] = {}
        if self._uncharged is not None:
            self._journals[ledger] = self._uncharged.journal(self._run_id, total)
        self._claims: dict[Journal, range] = {}
        self._held = range(0)

    def journal_beside(self, checkpoint: Path) -> Path:
        return checkpoint.resolve().parent / f".steps-{self._run_id}.json"

    def watch(self, checkpoint: Path, taken: int) -> None:
        """Keep count beside `checkpoint` from now on. Only the leader does this."""
        path = self.journal_beside(checkpoint)
        if self._guarantee.void is None and path not in self._journals:
            journal = StepJournal(path, self._total)
            if taken or self._held:
                # Up to the end of what is held, without asking for any step that is still free.
                last = max(taken, self._held.stop) - 1
                if (claimed := journal.claimed) <= last:
                    self._claims[journal] = range(max(taken, claimed), journal.claim(1, at_least=last).stop)
            self._journals[path] = journal

    def spent(self, taken: int) -> int:
        """The steps that are gone, here or elsewhere. Only the leader knows."""
        return max([taken, *(journal.claimed for journal in self._journals.values())])

    def next_step(self, taken: int) -> int:
        """The index of a step that is paid for and that nobody else will take; the total if none is left."""
        if taken not in self._held:
            self._held = range(*self._ranks.lead(lambda: self._claim(taken)))
        return max(taken, self._held.start)

    def settle(self, taken: int) -> None:
        """Return the claimed steps that were not taken. Other ranks would not know, so then they are kept."""
        if self._ranks.size == 1:
            claims, self._claims, self._held = self._claims, {}, range(0)
            for journal, claim in claims.items():
                journal.give_back(range(max(taken, claim.start), claim.stop))

    def _claim(self, start: int) -> tuple[int, int]:
        if self._uncharged is not None:
            self._uncharged.charge(self._guarantee, "training")
            self._uncharged = None
        count = math.ceil(self._total / _CLAIMS)
        while True:
            start = self.spent(start)
            self._claims = {journal: journal.claim(count, at_least=start) for journal in self._journals.values()}
            claims = list(self._claims.values()) or [range(start, min(self._total, start + count))]
            start, stop = max(claim.start for claim in claims), min(claim.stop for claim in claims)
            if start < stop or start == self._total:
                return start, max(start, stop)
            # Another process claimed from one journal in between.
            for journal, claim in self._claims.items():
                journal.give_back(claim)
