"""What a site has spent on one manifest. The ledger on its disk is the only record that counts."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from hushgrad.accounting import Guarantee, Ledger, format_epsilon
from hushgrad.accounting.filters import Allowance
from hushgrad.accounting.formatting import format_spend
from hushgrad.accounting.ledger import as_ledger, recover_ledger
from hushgrad.accounting.numerics import decimal_sum, rounded_up
from hushgrad.aliases import FilePath
from hushgrad.deployment.policy import Policy
from hushgrad.deployment.wire import Code, Refusal
from hushgrad.errors import BudgetExceeded, DataError, SettingError
from hushgrad.files import replace_text
from hushgrad.mechanism.budget import LedgerCharge

LEDGER = "ledger.json"
_MAX_RUNS_IN_DELTA = 10


class Account:
    """A site's charges for one manifest, and its count of the rounds that it has answered.

    Preprocessing, training and evaluation are each charged whole before their first answer. The training's charge
    extends the preprocessing's entry, and covers the finishing queries. Each round is claimed once.
    Without a `ledger`, the one in `folder` is used. If there is none, the first charge makes it, with the budget of
    `policy`. This machine remembers that ledger under `owner`, the site's key, in case the folder is put back to an
    earlier state.

    Attributes:
        most_failure: The failure probability of count thresholds that is charged, where that is below the manifest's.
            A Renyi ledger can carry very little, given the `epsilon` of the training. The site must keep to it.
    """

    def __init__(
        self,
        folder: Path,
        owner: str,
        ledger: Ledger | FilePath | None,
        policy: Policy,
        training: Guarantee,
        evaluation: Guarantee | None,
        epsilon: float,
    ) -> None:
        assert training.federation is not None
        self._rounds = training.federation.rounds
        self._default_path = folder / LEDGER
        self.ledger = recover_ledger(self._default_path, owner) if ledger is None else as_ledger(ledger)
        self.most_failure = 1.0 if self.ledger is None else self.ledger.most_failure(epsilon)
        training = training.with_failure_at_most(self.most_failure)
        self._training = training
        self._evaluation = evaluation
        self._epsilon = epsilon
        self.cost = training if evaluation is None else training.after(evaluation)
        self._policy = policy
        self._paid: LedgerCharge | None = None
        self._mark = folder / f"joined-{training.run_id}.txt"
        self._owner = owner

    def check(self) -> None:
        """Refuse a ledger that has no room for the run, or that has forgotten it."""
        if self._mark.exists() and not self.joined:
            raise DataError(
                f"This site has already joined this run, charging {self._mark.read_text().strip()!r}, but its ledger "
                "does not hold that charge. Give that ledger, or put it back: it is the record of what was spent."
            )
        if self.ledger is None and any(self._mark.parent.glob("joined-*.txt")):
            raise DataError(
                f"This site has joined runs before, but there is no ledger at {str(self._default_path)!r}. Give the "
                "ledger that it used, or put it back: it is the record of what was spent."
            )
        self._check_budget()
        try:
            if self.ledger is not None:
                self._training_charge(self.ledger).check()
        except BudgetExceeded as error:
            if self._evaluation is None:
                raise
            raise BudgetExceeded(f"{error} The manifest's evaluation counts as an earlier release.") from error

    def _check_budget(self) -> None:
        budget = self._policy.budget
        if budget is None:
            return
        if self.ledger is not None and self.ledger.epsilon != budget:
            raise SettingError(
                f"The ledger {str(self.ledger.path)!r} has a budget of epsilon {self.ledger.epsilon:g}, which never "
                "changes. Leave out --budget."
            )
        if self.cost.epsilon > budget:
            raise BudgetExceeded(
                f"This run costs epsilon {format_epsilon(self.cost.epsilon)}, which is more than the budget of "
                f"{budget:g}. Raise --budget, or ask for another manifest."
            )

    @property
    def statement(self) -> str:
        """A sentence or two on how much of the site's ledger this run takes, and what that leaves."""
        takes = f"This run takes {format_epsilon(self.cost.epsilon)}"
        if self.ledger is not None:
            if self.joined:
                return f"The ledger {self.ledger.path} has paid for this run already."
            left = f"epsilon {self.ledger.remaining:.3g} left of {self.ledger.epsilon:g}"
            return f"The ledger {self.ledger.path} has {left}. {takes}."
        budget = self._new_budget
        made = f"The first charge makes the ledger {self._default_path}, with a budget of {format_spend(*budget)}."
        if budget.epsilon < 2 * self.cost.epsilon or budget.delta < 2 * self.cost.delta:
            return f"{made} {takes}, SO NO LATER RUN LIKE IT WILL FIT. To leave room, give a larger --budget."
        return f"{made} {takes}, and leaves the rest for later runs. --budget chooses another epsilon."

    @property
    def _new_budget(self) -> Allowance:
        """The budget of a new ledger. Its delta has room for as many runs like this one as its epsilon has, to ten."""
        if self._policy.budget is None:
            return Allowance(self._policy.epsilon, self._policy.delta)
        runs = min(_MAX_RUNS_IN_DELTA, max(1, round(self._policy.budget / self.cost.epsilon)))
        return Allowance(self._policy.budget, rounded_up(runs * decimal_sum([self.cost.delta])))

    def check_room(self) -> None:
        """As `check`, for a coordinator's greeting: other runs may have been charged since this site started."""
        try:
            if self._paid is None:
                self.check()
        except BudgetExceeded as error:
            raise Refusal(Code.NO_BUDGET, str(error)) from error

    @property
    def joined(self) -> bool:
        """Whether the ledger holds the charge for this run."""
        return self.ledger is not None and any(e.run_id == self._training.run_id for e in self.ledger.entries)

    @property
    def rounds_spent(self) -> int:
        """The first round that can still be answered."""
        return 0 if self.ledger is None else self._training_charge(self.ledger).claimed(self._rounds)

    def claim_round(self, index: int) -> None:
        """Spend round `index` and all before it, or refuse if it is spent."""
        if not self.charge().claim_exactly(self._rounds, index):
            raise _answered(f"Round {index + 1}")

    def claim_evaluation(self) -> None:
        """Pay for the evaluation and spend it, or refuse if there is no room or it is spent."""
        assert self._evaluation is not None
        try:
            evaluation = LedgerCharge(self.charge().ledger, self._evaluation, "federated evaluation")
            evaluation.pay()
        except BudgetExceeded as error:
            raise Refusal(Code.NO_BUDGET, str(error)) from error
        if not evaluation.claim_exactly(1, 0):
            raise _answered("The evaluation")

    def charge(self) -> LedgerCharge:
        """Pay for all the training, unless that is done, and return that charge. The first claim does this itself."""
        if self._paid is None:
            self._paid = self._paid_by(LedgerCharge.pay)
        return self._paid

    def pay_for_preprocessing(self) -> None:
        """Pay for the preprocessing alone, if the ledger allows."""
        if self.joined:
            return
        # A Renyi filter may admit the evaluation only together with all of the training.
        if self._evaluation is not None and self.ledger is not None and self.ledger.to_dict()["composition"] != "sum":
            self.charge()
        else:
            self._paid_by(partial(LedgerCharge.pay_for_preprocessing, max_epsilon=self._epsilon))

    def claim_finishing(self, opening_sha256: str) -> None:
        """Pay for the run, and bind its finishing queries to one opening, or refuse if they have had another."""
        if not self.charge().claim_result(opening_sha256):
            raise Refusal(Code.SPENT, "The queries about the trained model were answered already, for other weights.")

    def _paid_by(self, pay: Callable[[LedgerCharge], None]) -> LedgerCharge:
        """Return the run's charge, once `pay` has entered all or part of it in the ledger."""
        if self.ledger is None:
            epsilon, delta = self._new_budget
            self.ledger = Ledger(self._default_path, epsilon=epsilon, delta=delta, composition="sum")
            self.ledger.path.chmod(0o600)
        self.check_room()
        self.ledger.remember_owner(self._owner)
        charge = self._training_charge(self.ledger)
        pay(charge)
        replace_text(self._mark, f"{self.ledger.path}\n", mode=0o600)
        return charge

    def _training_charge(self, ledger: Ledger) -> LedgerCharge:
        return LedgerCharge(ledger, self._training, "federated training", followed_by=self._evaluation)


def _answered(request: str) -> Refusal:
    return Refusal(Code.SPENT, f"{request} was answered already, or a later one was.")
