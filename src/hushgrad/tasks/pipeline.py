"""The pipeline from a task to a release. Read it from the top.

1. Open. `sources.open_task`, `hg.open_table` or the user's own code makes a `Task`.
2. Plan. A `ResolvedRun` fixes the sampling, the noise and each query's part of the budget, from public things alone.
3. Fit the preprocessing, if the task has any. It is charged and saved before anything that it learned is shown.
4. Train.
5. Calibrate. A task's finishing query is asked with the last step.
6. Release.

Whatever can be refused on public grounds is refused before stage 3, and so costs nothing. A federation has a stage 2
of its own, and then joins at `fit_and_charge` and `train_and_release`.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

from torch import nn

from hushgrad.accounting import Guarantee
from hushgrad.accounting.ledger import as_ledger
from hushgrad.accounting.reserves import FINISHING
from hushgrad.errors import SettingError, UtilityWarning
from hushgrad.feasibility import Assessment
from hushgrad.mechanism.assumptions import unit_for
from hushgrad.stages import stage, stages_shown
from hushgrad.tasks.calibration.calibrator import ArrayCalibrator
from hushgrad.tasks.central import ResolvedRun, ranks_of
from hushgrad.tasks.fitting import fit_under_plan, paid_for, planned_guarantee, preprocessed_bytes, warm_up
from hushgrad.tasks.isolated_evaluation import evaluator_for
from hushgrad.tasks.request import RunRequest, given_settings
from hushgrad.tasks.run_directory import Outcome, RunDirectory, RunState, checkpoint_guarantee
from hushgrad.tasks.settings import Settings
from hushgrad.tasks.splits import on_same_split
from hushgrad.tasks.table_predictions import is_plain_table
from hushgrad.tasks.task import Task
from hushgrad.training import Checkpoints
from hushgrad.training.checkpointer import Checkpointer
from hushgrad.training.distributed import Ranks
from hushgrad.training.interrupts import Terminated, stops_postponed
from hushgrad.training.plan import open_ledger
from hushgrad.training.run import Run, running_model


class Trainable(Protocol):
    """A run of a task whose plan is resolved, central or federated."""

    task: Task

    def build_training(self, checkpoints: Checkpoints | None = None) -> Run: ...


_Trainable = TypeVar("_Trainable", bound=Trainable)


def train_task(
    task: Task,
    settings: Settings,
    out: Path,
    *,
    overwrite: bool = False,
    resume: bool = False,
    force: bool = False,
    progress: bool = True,
) -> Outcome:
    """Train `task` centrally, and write `release/` and `internal/` under `out`. `hg.train` describes the options."""
    directory = RunDirectory(out, overwrite, resume, RunRequest("train", task, settings, given_settings(settings)))
    ranks = ranks_of(task, settings)
    with stages_shown(progress and ranks.leads), directory.reserved(ranks) as finished_earlier:
        if finished_earlier:
            return directory.stored_outcome(ranks)
        run = prepare(task, settings, directory, refuse_hopeless=not force)
        return train_and_release(directory, run.task, run.model, run.training, ranks, progress=progress)


def prepare(
    task: Task, settings: Settings, directory: RunDirectory | None = None, *, refuse_hopeless: bool = False
) -> ResolvedRun:
    """Plan the run and fit the task's preprocessing. Returns the run, with its `training` ready to fit.

    Args:
        task: What to train, as it was opened.
        settings: What the user asked for.
        directory: Where the run keeps its checkpoint, and resumes from. The caller has reserved it.
        refuse_hopeless: Whether to refuse a run that looks hopeless, if it has spent nothing yet, or only to warn.
    """
    checkpoints = None if directory is None else directory.checkpoints
    checkpointer = None if checkpoints is None else Checkpointer(checkpoints)
    checkpoint_file = checkpointer.path if checkpointer is not None and checkpointer.resumes else None
    task = on_same_split(task, checkpoint_file, settings.init_from)
    task = _as_charged(task, settings, checkpointer)
    run = ResolvedRun(task, settings)

    resumed = None
    if task.state == "raw":
        # Only rank zero need see the directory.
        if checkpointer is not None and run.ranks.on_rank_zero(lambda: checkpointer.resumes):
            resumed = checkpointer.path
        if resumed is None and settings.init_from is None:
            _refuse_before_any_query(run, checkpointer, refuse_hopeless=refuse_hopeless)
            return _fit_centrally(run, directory)
        # The checkpoint or the earlier release holds what was learned, so nothing is asked.
        fitted = fit_under_plan(run.plan, task, settings, run.population, run.ranks, resumed)
        run = run.after_preprocessing(fitted, settings)

    training = run.build_training(checkpoints)
    has_spent = resumed is not None or training.steps_taken > 0
    if not has_spent:
        check_feasibility(training.feasibility(), refuse_hopeless=refuse_hopeless)
    return run


def _as_charged(task: Task, settings: Settings, checkpointer: Checkpointer | None) -> Task:
    """Return `task`, without its calibration if it resumes a run on arrays whose guarantee pays for none."""
    if checkpointer is None or not isinstance(task.finishing, ArrayCalibrator):
        return task

    def is_unpaid() -> bool:
        if not checkpointer.resumes:
            return False
        return all(event.purpose != FINISHING for event in checkpoint_guarantee(checkpointer.path).events)

    # Only rank zero need see the directory.
    return replace(task, finishing=None) if ranks_of(task, settings).on_rank_zero(is_unpaid) else task


def _refuse_before_any_query(raw: ResolvedRun, checkpointer: Checkpointer | None, *, refuse_hopeless: bool) -> None:
    """Make every check that needs no answer. After the first query, a refusal costs that query's part of the budget."""
    if checkpointer is not None:
        raw.ranks.on_rank_zero(lambda: check_room(checkpointer, raw.model))
    raw.check_options()
    feasibility = raw.feasibility()
    # A milder verdict waits for the true model.
    if feasibility.verdict == "hopeless":
        check_feasibility(feasibility, refuse_hopeless=refuse_hopeless)


def _fit_centrally(raw: ResolvedRun, directory: RunDirectory | None) -> ResolvedRun:
    ranks = raw.ranks
    opened = open_ledger(raw.settings.ledger, ranks)
    settings = raw.settings if opened.ledger is None else replace(raw.settings, ledger=opened.ledger)
    planned = planned_guarantee(raw.plan, raw.task, settings, unit_for(raw.population, opened.unit))

    def fit() -> ResolvedRun:
        return raw.after_preprocessing(fit_under_plan(raw.plan, raw.task, settings, raw.population, ranks), settings)

    return fit_and_charge(raw.task, fit, planned, settings, ranks, directory)


def fit_and_charge(
    task: Task,
    fit: Callable[[], _Trainable],
    planned: Guarantee,
    settings: Settings,
    ranks: Ranks,
    directory: RunDirectory | None,
) -> _Trainable:
    """Ask the queries of a raw `task`, charge them, and save their answers, with no stop in between.

    `fit` asks them, and returns the run of the preprocessed task, which is to cost what was `planned`.
    """
    ranks.on_rank_zero(lambda: None if settings.ledger is None else as_ledger(settings.ledger).check(planned))
    warm_up(task, settings.device)
    with stops_postponed(), paid_for(planned, settings, ranks) as charge:
        run = fit()
        training = run.build_training(None if directory is None else directory.checkpoints)
        feasibility = training.feasibility()
        charge(training.guarantee)
        if directory is not None:
            with stage("Saving the run"):
                ranks.on_rank_zero(lambda: directory.save_paid_run(run.task, training))
    if feasibility.verdict != "plausible":
        # Never a `HopelessWarning`, which a caller may have made an error: it is too late to refuse for nothing.
        warnings.warn(f"{feasibility.message} hg.plan compares the remedies.", UtilityWarning, stacklevel=3)
    return run


def train_and_release(
    directory: RunDirectory, task: Task, model: nn.Module, run: Run, ranks: Ranks, *, progress: bool
) -> Outcome:
    """Take the steps that `run` has left, score the model, and release it in `directory`, which the caller reserved.

    A run that is stopped by Ctrl-C or a signal releases its model so far, and keeps its checkpoint.
    """
    if ranks.on_rank_zero(lambda: directory.drop_if_surpassed(run)):
        return directory.stored_outcome(ranks)

    test_metrics = evaluator_for(task, model, run)
    baseline = {}
    # Test data that cannot be scored must fail now, not after the training. A table's codes always can be.
    if task.test is not None and not is_plain_table(task.description):
        with stage("Scoring the untrained model"):
            initial = test_metrics(task) or {}
        if "perplexity" in initial and not run.steps_taken:
            baseline = {"initial_perplexity": initial["perplexity"]}
    elif task.test is None and run.leads:
        # Otherwise they come with the test metrics.
        for note in task.internal.get("notes", ()):
            warnings.warn(f"{note} (Internal: no guarantee covers this.)", UtilityWarning, stacklevel=2)

    # Train and calibrate.
    stop = None
    try:
        if not run.finished:
            with running_model(run, "begin the run"):
                ranks.on_rank_zero(lambda: _begin(directory, task, run))
            run.fit(progress=progress)
    except (KeyboardInterrupt, Terminated) as error:
        # A finished run is not given up for part of one.
        if not run.steps_trained or (run.leads and not directory.holds_no_other_run()):
            raise
        stop = error
    state = _state_of(task, run)
    task = finished_task(task, run)

    # Release.
    test = None
    if task.test is not None:
        with stage("Scoring"):
            test = (test_metrics(task) or {}) | baseline
    if not run.leads:
        run.release(directory.path)  # Rank zero writes it, and may need this rank's shards.
        return Outcome(guarantee=run.guarantee, test=None, state=state, leads=False, stop=stop)
    guarantee = directory.release(task, run, state, test)
    if task.finishing is not None and hasattr(task.finishing, "warn_if_unreliable"):
        task.finishing.warn_if_unreliable(task.description)
    return Outcome(guarantee=guarantee, test=test, state=state, stop=stop)


def check_feasibility(feasibility: Assessment, *, refuse_hopeless: bool) -> None:
    """Warn of a run that is unlikely to learn, or refuse a hopeless one. The run must have spent nothing yet."""
    if refuse_hopeless and feasibility.verdict == "hopeless":
        raise hopeless_error(f"{feasibility.message} `hushgrad plan` compares the remedies.")
    feasibility.warn()


def hopeless_error(reason: str) -> SettingError:
    """Return the error that refuses a hopeless run or search."""
    return SettingError(f"{reason} Nothing was spent. To run it anyway, add --force.")


def finished_task(task: Task, run: Run) -> Task:
    """Return `task` with the answer of its finishing query in its description, if `run` asked it."""
    answer = run.finishing
    return replace(task, description={**task.description, **answer}) if answer else task


def _begin(directory: RunDirectory, task: Task, run: Run) -> None:
    """An unfinished run is paid for, so it is discarded only for one that can start."""
    if not directory.holds_checkpoint_of(run):
        if directory.unfinished():
            run.check_can_start()
        directory.begin(task)


def check_room(checkpointer: Checkpointer, placeholder: nn.Module) -> None:
    """Refuse a run whose checkpoint would not fit on the disk, judging by its `placeholder` model."""
    with checkpointer.locked(""):
        checkpointer.check_room(preprocessed_bytes(placeholder))


def _state_of(task: Task, run: Run) -> RunState:
    if not run.finished:
        return "interrupted"
    lost_answer = task.finishing is not None and not run.finishing_answered
    return "incomplete" if run.lost_many_steps or lost_answer else "trained"
