"""What a site has spent on one manifest. The ledger on its disk is the only record that counts."""

from pathlib import Path

from hushgrad.accounting import Guarantee, Ledger
from hushgrad.accounting.ledger import as_ledger, recover_ledger
from hushgrad.deployment.identity import Place
from hushgrad.deployment.policy import Policy
from hushgrad.deployment.wire import Code, Refusal
from hushgrad.errors import BudgetExceeded, DataError
from hushgrad.files import replace_text

LEDGER = "ledger.json"


class Account:
    """Training and evaluation are each charged whole before their first answer. Each round is claimed once.

    Without a `ledger`, the one in `folder` is used. If there is none, the first charge makes it, with the budget of
    `policy`. This machine remembers that ledger under `owner`, the site's key, in case the folder is put back to an
    earlier state.
    """

    def __init__(
        self,
        folder: Path,
        owner: str,
        ledger: Ledger | Place | None,
        policy: Policy,
        training: Guarantee,
        evaluation: Guarantee | None,
    ) -> None:
        assert training.federation is not None
        self._training, self._evaluation, self._rounds = training, evaluation, training.federation.rounds
        self.cost = training if evaluation is None else training.after(evaluation)
        self._policy, self._usual, self._charged = policy, folder / LEDGER, False
        self._mark = folder / f"joined-{training.run_id}.txt"
        self._owner = owner
        self.ledger = recover_ledger(self._usual, owner) if ledger is None else as_ledger(ledger)

    def check(self) -> None:
        """Refuse a ledger that has no room for the run, or that has forgotten it."""
        if self._mark.exists() and not self.joined:
            raise DataError(
                f"This site has already joined this run, charging {self._mark.read_text().strip()!r}, but its ledger "
                "does not hold that charge. Give that ledger, or put it back: it is the record of what was spent."
            )
        if self.ledger is None and any(self._mark.parent.glob("joined-*.txt")):
            raise DataError(
                f"This site has joined runs before, but there is no ledger at {str(self._usual)!r}. Give the ledger "
                "that it used, or put it back: it is the record of what was spent."
            )
        try:
            if self.ledger is not None:
                self.ledger.check(self._training, followed_by=self._evaluation)
        except BudgetExceeded as error:
            if self._evaluation is None:
                raise
            raise BudgetExceeded(f"{error} The manifest's evaluation counts as an earlier release.") from error

    def check_room(self) -> None:
        """As `check`, for a coordinator's greeting: other runs may have been charged since this site started."""
        try:
            if not self._charged:
                self.check()
        except BudgetExceeded as error:
            raise Refusal(Code.NO_BUDGET, str(error)) from error

    @property
    def joined(self) -> bool:
        return self.ledger is not None and any(e.run_id == self._training.run_id for e in self.ledger.entries)

    @property
    def rounds_spent(self) -> int:
        """The first round that can still be answered."""
        return 0 if self.ledger is None else self.ledger.journal(str(self._training.run_id), self._rounds).claimed

    def claim_round(self, index: int) -> None:
        """Spend round `index` and all before it."""
        self._claim(self._training, self._rounds, index, f"Round {index + 1}")

    def claim_evaluation(self) -> None:
        assert self._evaluation is not None
        try:
            self.charge().charge(self._evaluation, "federated evaluation")
        except BudgetExceeded as error:
            raise Refusal(Code.NO_BUDGET, str(error)) from error
        self._claim(self._evaluation, 1, 0, "The evaluation")

    def _claim(self, guarantee: Guarantee, total: int, index: int, name: str) -> None:
        journal = self.charge().journal(str(guarantee.run_id), total)
        # Asked first, as a claim that comes too late would use up the next step in place of this one.
        if journal.claimed > index or journal.claim(1, at_least=index) != range(index, index + 1):
            raise Refusal(Code.SPENT, f"{name} was answered already, or a later one was.")

    def charge(self) -> Ledger:
        """Pay for all the training, unless that is done. The first claim does this itself."""
        if self.ledger is None:
            self.ledger = Ledger(self._usual, epsilon=self._policy.epsilon, delta=self._policy.delta, composition="sum")
            # Under central trust, its count of rounds tells when this site was last drawn.
            self.ledger.path.chmod(0o600)
        if not self._charged:
            self.check_room()
            self.ledger.remember_owner(self._owner)
            self.ledger.charge(self._training, "federated training", followed_by=self._evaluation)
            replace_text(self._mark, f"{self.ledger.path}\n", mode=0o600)
            self._charged = True
        return self.ledger
