"""A search on private data, charged as a whole.

A search that was stopped goes on under the same charge. Its number of trials and their settings were drawn once, and
every trial that ended counts as it ended. A trial that was cut short goes on from its last saved step, with fresh
noise. Nothing of the steps after that one left the process, so the trials that count are distributed as in an
unbroken search. Copies of a search's folder can each go on, but only the first to conclude may claim a result.
"""

import hashlib
import json
import math
import secrets
import sys
import time
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
from rich.console import Console
from torch import nn

from hushgrad import checks, outputs
from hushgrad.accounting import Guarantee, Reserve
from hushgrad.accounting.ledger import as_ledger
from hushgrad.accounting.reserves import FINISHING
from hushgrad.aliases import StateDict
from hushgrad.analysis.tuning.results import PrivateTuning
from hushgrad.analysis.tuning.space import SpaceArgument, listed
from hushgrad.analysis.tuning.state import SearchState, restored_state
from hushgrad.analysis.tuning.trials import Trials, quietly
from hushgrad.errors import BudgetExceeded, ModelError, OutputError, UtilityWarning
from hushgrad.evaluation.metrics import MetricArgument
from hushgrad.files import writing
from hushgrad.mechanism.assumptions import NotCovered, unit_for
from hushgrad.mechanism.budget import LedgerCharge, StepBudget
from hushgrad.mechanism.queries import Queries
from hushgrad.mechanism.selection import PrivateSelection
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.central import finishing_query
from hushgrad.tasks.evaluation import Metrics
from hushgrad.tasks.fitting import check_fitted, fit_under_plan, paid_for, planned_guarantee, preprocessed_bytes
from hushgrad.tasks.isolated_evaluation import evaluate_on_copy
from hushgrad.tasks.pipeline import hopeless_error
from hushgrad.tasks.plan import resolve_plan
from hushgrad.tasks.request import REQUEST_FILE, RunRequest
from hushgrad.tasks.run_directory import SEARCH_CHECKPOINT, RunDirectory, internal_documents
from hushgrad.tasks.splits import on_same_split
from hushgrad.training import checkpoint, release
from hushgrad.training.checkpointer import next_save_time
from hushgrad.training.distributed import Ranks
from hushgrad.training.finishing import ask_about
from hushgrad.training.interrupts import stops_postponed
from hushgrad.training.resume_key import multipliers
from hushgrad.training.run import Run, restore_snapshot, secret_snapshot

_DEFAULT_MEAN_TRIALS = 10
_MAX_ASSESSED = 32
# The best model, and the trial under way with its moving average and two buffers of its optimizer.
_SAVED_COPIES_OF_WEIGHTS = 5
_NOT_COVERED = NotCovered.OTHER_TRIALS.value, NotCovered.FAILED_TRIALS.value


def search_in_folder(
    folder: RunDirectory,
    request: RunRequest,
    space: SpaceArgument,
    mean: float | None,
    metric: MetricArgument,
    *,
    progress: bool,
    refuse_hopeless: bool,
) -> PrivateTuning:
    """Start, resume or report the search in `folder`, and write its release there."""
    concluded = folder.path / "internal" / SEARCH_CHECKPOINT.name
    with folder.reserved() as finished:
        if finished and not concluded.exists():
            raise OutputError(f"The search in {str(folder.path)!r} has finished, so there is nothing to resume.")
        resumed = None
        if folder.resume:
            resumed = concluded if finished else folder.unfinished()
        if resumed is not None:
            if resumed.name != concluded.name:
                raise OutputError(f"{str(folder.path)!r} holds an unfinished run, not a search. Choose another folder.")
            # Trials are compared with each other, so all must be on the same data.
            request.check_same(resumed.with_name(REQUEST_FILE))
            on_same_split(request.task, resumed, None)
        search = PrivateSearch(
            request.task, space, request.settings, mean, metric, folder, resumed, refuse_hopeless=refuse_hopeless
        )
        found = search.run(progress=progress)
        if not finished:
            found.release(folder.path, overwrite=folder.overwrite or folder.holds_no_other_run())
            with writing(concluded):
                (folder.path / SEARCH_CHECKPOINT).replace(concluded)
    return found


class PrivateSearch:
    """Papernot and Steinke's search: a secret, random number of independent trials, of which the best is released.

    Args:
        folder: Where to keep the search's state. The caller has reserved it.
        resumed: The file of the state to go on from.
        refuse_hopeless: Whether to refuse a new search in which every choice looks hopeless, or only to warn.
    """

    _state: SearchState

    def __init__(
        self,
        task: Task,
        space: SpaceArgument,
        settings: Settings,
        mean: float | None,
        metric: MetricArgument,
        folder: RunDirectory | None = None,
        resumed: Path | None = None,
        *,
        refuse_hopeless: bool = False,
    ) -> None:
        epsilon = checks.positive("epsilon", settings.epsilon)
        mean = _DEFAULT_MEAN_TRIALS if mean is None else mean
        mean = checks.number("trials", mean, "a mean above 1 and at most 1000", lambda x: 1 < x <= 1000)
        ledger = settings.ledger
        self._ledger = None if ledger is None else as_ledger(ledger)
        if self._ledger is not None and settings.adjacency is None:
            settings = replace(settings, adjacency=self._ledger.adjacency)
        self._seed = settings.insecure_seed
        self._folder = folder
        self._next_save_time = next_save_time(time.monotonic())
        self._trials = trials = Trials(task, space, replace(settings, ledger=None), None if folder is None else self)
        stored = None if resumed is None else checkpoint.decode(checkpoint.read(resumed), resumed)
        self._calibrate(epsilon, mean, None if stored is None else stored["noise"])
        self._unit = unit_for(trials.population, None if self._ledger is None else self._ledger.unit)
        self._run_id = secrets.token_hex(16) if stored is None else stored["run_id"]

        def preprocessed() -> Task:
            return fit_under_plan(self._single, task, settings, trials.population, Ranks(), resumed)

        if task.preprocessing is None:
            check_fitted(task, self._single, settings, trials.population, Ranks())
        if stored is not None:
            self._dry_run(task if task.preprocessing is None else preprocessed(), metric)
            self._state = restored_state(stored, trials.new_model)
        elif task.preprocessing is None:
            self._dry_run(task, metric)
            self._check_feasibility(refuse_hopeless=refuse_hopeless)
            self._check_room(preprocessed_bytes(trials.new_model()))
            self._begin(task)
        else:
            self._check_feasibility(refuse_hopeless=refuse_hopeless)
            self._check_room(preprocessed_bytes(trials.new_model()))
            first_plan = replace(self._plans[0], reserves=self._single.reserves)
            planned = replace(planned_guarantee(first_plan, task, settings, self._unit), search=self._search)
            with stops_postponed(), paid_for(planned, replace(settings, ledger=self._ledger), Ranks()) as charge:
                fitted = preprocessed()
                self._dry_run(fitted, metric)
                charge(self._charged)
                self._begin(fitted)

    def _calibrate(self, epsilon: float, mean: float, charged: StateDict | None) -> None:
        """Plan each choice's trial, and the queries. A resumed search keeps the noise that was `charged`."""
        trials = self._trials
        budgets = [trials.budget(choice, side_releases=1) for choice in trials.choices]
        size = len(trials.population)
        # Queries are made once, with the noise that they would have in a single run at the whole epsilon.
        self._single = resolve_plan(trials.task, replace(trials.first_settings, ledger=self._ledger), size, Ranks())
        if charged is not None:
            self._single = replace(self._single, reserves=tuple(Reserve(**each) for each in charged["reserves"]))
        beside = tuple(reserve.event for reserve in self._single.reserves)
        self._selection = selection = PrivateSelection.calibrate(
            size, budgets, epsilon=epsilon, mean_trials=mean, beside=beside, charged=charged
        )
        self._plans = selection.plans
        self._search = selection.search
        self._noise = {
            "trial_epsilon": selection.trial_epsilon,
            "reserves": [vars(reserve) for reserve in self._single.reserves],
            "plans": [multipliers(plan) for plan in selection.distinct_plans],
        }

    def _dry_run(self, task: Task, metric: MetricArgument) -> None:
        trials = self._trials
        self._finish = finishing_query(task)
        trials.dry_run(task, metric)
        with quietly(UtilityWarning):
            prepared = trials.prepare(trials.choices[0], self._plans[0], self._seed)
        model = prepared.model
        training = prepared.training
        scorer = trials.scorer(model, self._plans[0])
        self._score_noise = scorer.value_std(self._plans[0].size)
        events = (*training.guarantee.events, *filter(None, [scorer.event]))
        self._charged = self._covering(replace(training.guarantee, events=events))
        if self._ledger is not None:
            self._ledger.check(self._charged)
        # What could not be released or scored must fail now, not after the budget is spent.
        self._model_bytes = len(release.serialised(model))
        _exact_test_metrics(task, model)

    def _begin(self, task: Task) -> None:
        """Draw the trials, and save them before anything more is charged."""
        learned = None if task.fitted is None else task.fitted.learned
        schedule = self._selection.draw_trials(self._seed)
        self._state = SearchState(run_id=self._run_id, schedule=schedule, noise=self._noise, learned=learned)
        if self._folder is not None:
            self._folder.begin(task)
            self._save()

    def _check_room(self, size: int) -> None:
        """The state must fit beside the one that it replaces, and then beside the release."""
        if self._folder is not None:
            outputs.check_room(self._folder.path, [size, size])

    def _save(self) -> None:
        if self._folder is not None:
            started = time.monotonic()
            self._state.save(self._folder.path / SEARCH_CHECKPOINT)
            self._next_save_time = next_save_time(started)

    def restore_trial(self, training: Run) -> None:
        """Bring a new trial to where it was last saved, if it is the one that was cut short."""
        if self._state.snapshot is not None:
            restore_snapshot(training, self._state.snapshot)

    def save_trial_if_due(self, training: Run) -> None:
        """Save the search with the trial that is under way, if it is time to."""
        if time.monotonic() < self._next_save_time:
            return
        self._state.snapshot = secret_snapshot(training)
        try:
            self._save()
        except ModelError:  # An optimizer whose state cannot be saved still trains.
            self._state.snapshot = None
            self._next_save_time = math.inf

    def run(self, *, progress: bool) -> PrivateTuning:
        """Charge the search, run the trials that are left, and return the winner."""
        state = self._state
        trials = self._trials
        if state.finishing is None:
            tensor_bytes = _SAVED_COPIES_OF_WEIGHTS * self._model_bytes + checkpoint.tensor_bytes(state.learned)
            self._check_room(tensor_bytes + outputs.SMALL_FILES_BYTES)
            if self._ledger is not None:
                LedgerCharge(self._ledger, self._charged, "search").pay()
            self._run_trials(progress=progress)
            self._conclude()
        self._claim_result()
        best = state.standings.winner()
        return PrivateTuning(
            **trials.outcome(best),
            guarantee=release.bound_to(self._covering(best.guarantee), [release.serialised(best.model)]),
            trial_epsilon=self._selection.trial_epsilon,
            score_noise=self._score_noise,
            diverged=best.diverged,
            description={**trials.task.description, **(state.finishing or {})},
            internal={"trials": state.standings.records, "test": _final_test_metrics(trials.task, best.model)},
            internal_files=internal_documents(trials.task, None if self._folder is None else self._folder.request),
            processors=trials.task.processors,
            ledger=self._ledger,
        )

    def _run_trials(self, *, progress: bool) -> None:
        schedule = self._state.schedule
        standings = self._state.standings
        try:
            with self._waiting() if progress else nullcontext():
                for number in range(len(standings.records), len(schedule)):
                    index = schedule[number]
                    standings.add(self._trials.run(self._trials.choices[index], self._plans[index], number))
                    self._state.snapshot = None
                    self._save()
        except KeyboardInterrupt:
            # The best so far would be the best of a number of trials that the bound does not allow for.
            remedy = "Any charge stands." if self._folder is None else "To go on under the same charge, add --resume."
            print(f"Interrupted. An unfinished search releases nothing. {remedy}", file=sys.stderr)
            raise

    def _conclude(self) -> None:
        """Ask the task's query about the winner. A query that fails is not asked again."""
        state = self._state
        best = state.standings.best
        answer = {}
        try:
            if best is not None and self._finish is not None:
                reserve = self._single.reserve(FINISHING)
                queries = Queries(self._trials.population, reserve, self._single.size, self._seed)
                answer = ask_about(best.model, self._finish, queries)
        except Exception:
            state.finishing = {}
            self._save()
            self._claim_result()
            raise
        state.finishing = answer
        self._save()

    def _claim_result(self) -> None:
        """Refuse if a copy of this search, such as one restored from a backup, has had another result."""
        if self._folder is None:
            return
        best = self._state.standings.best
        winner = None if best is None else [checkpoint.digest(best.model.state_dict()), best.choice, best.score]
        token = hashlib.sha256(json.dumps([winner, self._state.finishing]).encode()).hexdigest()
        if not StepBudget(self._charged, 1, self._ledger).claim_result(token):
            raise BudgetExceeded(
                "A copy of this search has concluded already, and its charge covers one result. Use that copy's "
                "release, or start a new search with --overwrite."
            )

    def _covering(self, trial: Guarantee) -> Guarantee:
        """Return the guarantee of the whole search, had `trial` won it."""
        space = self._trials.space
        training, scoring = trial.events
        if len(space.get("clip", ())) > 1:
            training = replace(training, query=replace(training.query, bound_choice="chosen by the search"))
        values_by_name = "; ".join(f"{name} {listed(values)}" for name, values in space.items())
        return replace(
            trial,
            events=(training, scoring, *self._search.beside),
            search=self._search,
            run_id=self._run_id,
            unit=self._unit,
            public=(*trial.public, f"the settings to search among: {values_by_name}"),
            not_covered=(*trial.not_covered, *_NOT_COVERED),
        )

    def _check_feasibility(self, *, refuse_hopeless: bool) -> None:
        """A search is there to weed out poor settings, so only the most promising one speaks for it."""
        assessments = []
        for index in np.random.default_rng(0).permutation(len(self._plans))[:_MAX_ASSESSED]:
            assessments.append(self._trials.assess(self._trials.choices[index], self._plans[index]))
            if assessments[-1].verdict == "plausible":
                return
        best = max(assessments, key=lambda each: (each.verdict != "hopeless", each.margin))
        message = f"{best.message} The search's other settings look no better."
        if refuse_hopeless and best.verdict == "hopeless":
            raise hopeless_error(message)
        warnings.warn(message, best.warning, stacklevel=4)

    def _waiting(self) -> AbstractContextManager[object]:
        text = f"Searching: {self._search.mean_trials:g} trials on average. Their number is secret, so none is shown."
        console = Console(stderr=True)
        if console.is_terminal:
            return console.status(text)
        print(text, file=sys.stderr)
        return nullcontext()


def _exact_test_metrics(task: Task, model: nn.Module) -> Metrics | None:
    return None if task.test is None else evaluate_on_copy(task, model)


def _final_test_metrics(task: Task, model: nn.Module) -> Metrics | None:
    """The search is paid for by now, and must not be lost over figures that are only for the user's eyes."""
    try:
        return _exact_test_metrics(task, model)
    except Exception as error:
        warnings.warn(f"The best model cannot be scored on the test data: {error!r}", UtilityWarning, stacklevel=4)
        return None
