"""A search on private data, charged as a whole."""

import secrets
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from rich.console import Console
from torch import nn

from hushgrad import checks
from hushgrad.accounting import Guarantee, Plan, Search, trial_epsilon
from hushgrad.accounting.ledger import as_ledger
from hushgrad.accounting.reserves import FINISHING
from hushgrad.analysis.tuning.results import PrivateTuning
from hushgrad.analysis.tuning.space import listed
from hushgrad.analysis.tuning.trials import Failure, Trial, Trials, best_of, quietly
from hushgrad.errors import UtilityWarning
from hushgrad.mechanism.queries import Queries
from hushgrad.randomness import Keystream
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.budgeting import budgeted
from hushgrad.tasks.evaluation import Metrics, evaluate
from hushgrad.tasks.folder import copy_of, internal_documents
from hushgrad.tasks.run import finish_of
from hushgrad.tasks.settling import check_settled, paid_for, planned_guarantee, settle_under
from hushgrad.training import release, terms
from hushgrad.training.queried import finishing
from hushgrad.training.ranks import Ranks

_MEAN_TRIALS = 10
_MOST_ASSESSED = 32
_NOT_COVERED = (
    "how long the search ran, and the number, settings and scores of its other trials, which must stay secret",
    "whether some record makes the training code raise an error, since a trial that raises one ranks last",
)


class PrivateSearch:
    """Papernot and Steinke's search: a secret, random number of independent trials, of which the best is released."""

    def __init__(self, task: Task, space: Any, settings: Settings, mean: float | None, metric: Any) -> None:
        epsilon = checks.positive("epsilon", settings.epsilon)
        mean = _MEAN_TRIALS if mean is None else mean
        mean = checks.number("trials", mean, "a mean above 1 and at most 1000", lambda x: 1 < x <= 1000)
        ledger = settings.ledger
        self._ledger = None if ledger is None else as_ledger(ledger)
        if self._ledger is not None and settings.adjacency is None:
            settings = replace(settings, adjacency=self._ledger.adjacency)
        self._seed = settings.insecure_seed
        self._trials = trials = Trials(task, space, replace(settings, ledger=None))

        budgets = [trials.budget(choice, side_releases=1) for choice in trials.choices]
        distinct = list({tuple(budget.items()): budget for budget in budgets}.values())
        size = len(trials.population)
        # Queries are made once, with the noise that they would have in a single run at the whole epsilon.
        self._single = single = budgeted(task, replace(trials.first_settings, ledger=self._ledger), size, Ranks()).plan
        beside = tuple(reserve.event for reserve in single.reserves)
        self._each = trial_epsilon(size, distinct, epsilon=epsilon, mean_trials=mean, beside=beside)
        plans = [Plan.resolve(size, epsilon=self._each, **budget) for budget in distinct]
        self._plans = [plans[distinct.index(budget)] for budget in budgets]
        self._search = Search.over(plans, mean_trials=mean, beside=beside)
        self._unit = terms.unit_for(trials.population, None if self._ledger is None else self._ledger.unit)
        self._run_id = secrets.token_hex(16)
        if task.preprocessing is None:
            check_settled(task, single, settings, trials.population, Ranks())
            self._rehearse(task, metric)
            self._warn_of_noise()
            return
        self._warn_of_noise()
        planned = planned_guarantee(replace(plans[0], reserves=single.reserves), task, settings, self._unit)
        with paid_for(replace(planned, search=self._search), replace(settings, ledger=self._ledger), Ranks()):
            self._rehearse(settle_under(single, task, settings, trials.population, Ranks()), metric)
            self._charge()

    def _rehearse(self, task: Task, metric: Any) -> None:
        trials, self._finish = self._trials, finish_of(task)
        trials.rehearse(task, metric)
        with quietly(UtilityWarning):
            model, _, training, _ = trials.prepare(trials.choices[0], self._plans[0], self._seed)
        scorer = trials.scorer(model, self._plans[0])
        self._score_noise = scorer.deviation(self._plans[0].size)
        events = (*training.guarantee.events, *filter(None, [scorer.event]))
        self._charged = self._covering(replace(training.guarantee, events=events))
        if self._ledger is not None:
            self._ledger.check(self._charged)
        # What could not be released or scored must fail now, not after the budget is spent.
        release.serialised(model)
        _exact_test_metrics(task, model)

    def _charge(self) -> None:
        if self._ledger is not None:
            self._ledger.charge(replace(self._charged, run_id=self._run_id), "search")

    def run(self, *, progress: bool) -> PrivateTuning:
        self._charge()
        try:
            with self._waiting() if progress else nullcontext():
                best, records = best_of(self._drawn())
        except KeyboardInterrupt:
            # The best so far would be the best of a number of trials that the bound does not allow for.
            print("Interrupted. An unfinished search releases nothing, and any charge stands.", file=sys.stderr)
            raise
        trials, guarantee = self._trials, replace(self._covering(best.guarantee), run_id=self._run_id)
        task = trials.task
        if self._finish is not None:
            queries = Queries(trials.population, self._single.reserve(FINISHING), self._single.size, self._seed)
            task = replace(task, description={**task.description, **finishing(self._finish, queries, best.model)})
        return PrivateTuning(
            **trials.outcome(best),
            guarantee=release.bound_to(guarantee, [release.serialised(best.model)]),
            trial_epsilon=self._each,
            score_noise=self._score_noise,
            diverged=best.diverged,
            description=task.description,
            internal={"trials": records, "test": _final_test_metrics(task, best.model)},
            internal_files=internal_documents(task),
        )

    def _drawn(self) -> Iterator[Trial | Failure]:
        stream = Keystream(self._seed, "search")
        for number in range(self._search.trials(_uniform(stream))):
            place = int(_uniform(stream) * len(self._plans))
            yield self._trials.run(self._trials.choices[place], self._plans[place], number)

    def _covering(self, trial: Guarantee) -> Guarantee:
        """The guarantee of the whole search, had `trial` won it."""
        space, (training, scoring) = self._trials.space, trial.events
        if len(space.get("clip", ())) > 1:
            training = replace(training, query=replace(training.query, bound_choice="chosen by the search"))
        values_by_name = "; ".join(f"{name} {listed(values)}" for name, values in space.items())
        return replace(
            trial,
            events=(training, scoring, *self._search.beside),
            search=self._search,
            unit=self._unit,
            public=(*trial.public, f"the settings to search among: {values_by_name}"),
            not_covered=(*trial.not_covered, *_NOT_COVERED),
        )

    def _warn_of_noise(self) -> None:
        """A search is there to weed out poor settings, so only the most promising one speaks for it."""
        assessments = []
        for place in np.random.default_rng(0).permutation(len(self._plans))[:_MOST_ASSESSED]:
            assessments.append(self._trials.assess(self._trials.choices[place], self._plans[place]))
            if assessments[-1].verdict == "plausible":
                return
        best = max(assessments, key=lambda each: (each.verdict != "hopeless", each.margin))
        warnings.warn(f"{best.message} The search's other settings look no better.", best.warning, stacklevel=4)

    def _waiting(self) -> AbstractContextManager[Any]:
        text = f"Searching: {self._search.mean_trials:g} trials on average. Their number is secret, so none is shown."
        console = Console(stderr=True)
        if console.is_terminal:
            return console.status(text)
        print(text, file=sys.stderr)
        return nullcontext()


def _uniform(stream: Keystream) -> float:
    return (stream.read(1, np.uint64).item() >> 11) / 2**53


def _exact_test_metrics(task: Task, model: nn.Module) -> Metrics | None:
    return None if task.test is None else evaluate(task, copy_of(model))


def _final_test_metrics(task: Task, model: nn.Module) -> Metrics | None:
    """The search is paid for by now, and must not be lost over figures that are only for the user's eyes."""
    try:
        return _exact_test_metrics(task, model)
    except Exception as error:
        warnings.warn(f"The best model cannot be scored on the test data: {error!r}", UtilityWarning, stacklevel=4)
        return None
