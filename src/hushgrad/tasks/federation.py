"""A simulated federated run of a task: partition the data, fit the preprocessing, train, calibrate and release."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

from hushgrad.accounting import Guarantee
from hushgrad.accounting.reserves import FINISHING, PREPROCESSING
from hushgrad.aliases import JsonObject
from hushgrad.errors import SettingError, UtilityWarning
from hushgrad.federated.aggregators import as_aggregator
from hushgrad.federated.clients import Setup
from hushgrad.federated.training import FederatedOptions, FederatedTraining
from hushgrad.federated.trust import TrustModel
from hushgrad.federated.trust.base import CLIENT
from hushgrad.mechanism.assumptions import unit_for
from hushgrad.mechanism.federated_queries import SimulatedQueries
from hushgrad.stages import stages_shown
from hushgrad.tasks.central import finishing_query
from hushgrad.tasks.federated_plan import (
    FederatedSettings,
    ResolvedFederation,
    check_settings,
    new_model,
    preprocessed_task,
    tolerance_of,
)
from hushgrad.tasks.fitting import check_borrowed, for_federation, learn_once, without_queries
from hushgrad.tasks.optimizers import check_resumed_rate
from hushgrad.tasks.partition import partition
from hushgrad.tasks.pipeline import check_feasibility, check_room, fit_and_charge, train_and_release
from hushgrad.tasks.request import RunRequest, given_settings
from hushgrad.tasks.run_directory import CHECKPOINT, Outcome, RunDirectory, checkpoint_guarantee
from hushgrad.tasks.splits import on_same_split
from hushgrad.tasks.task import Task
from hushgrad.training import Checkpoints, checkpoint
from hushgrad.training.averaging import MovingAverage
from hushgrad.training.checkpointer import Checkpointer
from hushgrad.training.distributed import Ranks
from hushgrad.training.finishing import ask_about
from hushgrad.training.optimizer import OptimizerStep
from hushgrad.training.plan import open_ledger
from hushgrad.training.resume_key import digest

__all__ = ["FederatedSettings", "SimulatedFederation", "federate_task", "federated_draft", "prepare", "tolerance_of"]

_LAPLACE_UNCALIBRATED = (
    "Calibration asks queries with Gaussian noise, which a run with Laplace noise cannot pay for. The model will not "
    "be calibrated, and its probabilities may be far off. To calibrate it, leave out noise."
)


def federate_task(
    task: Task,
    settings: FederatedSettings,
    out: Path,
    *,
    overwrite: bool = False,
    resume: bool = False,
    force: bool = False,
    progress: bool = True,
) -> Outcome:
    """Train `task` across simulated clients, and write `release/` and `internal/` under `out`, as `train_task` does."""
    task = _federated_task(task, settings)
    # A raw task that recalls its encoding from init_from has asked nothing either.
    recalls = task.state == "raw" and settings.init_from is not None and task.finishing is None
    if resume and not recalls and not _paid_for_queries(out):
        task = for_federation(task)
    request = RunRequest("federate", task, settings.central, given_settings(settings))
    directory = RunDirectory(out, overwrite, resume, request)
    saved = out / CHECKPOINT
    task = on_same_split(task, saved if resume and saved.exists() else None, settings.init_from)
    with stages_shown(progress), directory.reserved() as finished_earlier:
        if finished_earlier:
            return directory.stored_outcome(Ranks())
        if resume and saved.exists():
            settings = _on_same_schedule(settings, saved)
        run = prepare(task, settings, directory, refuse_hopeless=not force)
        return train_and_release(directory, run.task, run.model, run.training, Ranks(), progress=progress)


def prepare(
    task: Task, settings: FederatedSettings, directory: RunDirectory | None = None, *, refuse_hopeless: bool = False
) -> "SimulatedFederation":
    """Partition the data, resolve the terms and fit any preprocessing. Returns the federation, ready to train.

    Args:
        task: What to train.
        settings: What the user asked for.
        directory: Where the run keeps its checkpoint, and resumes from. The caller has reserved it.
        refuse_hopeless: Whether to refuse a run that looks hopeless, if it has spent nothing yet, or only to warn.
    """
    run = SimulatedFederation(task, settings)
    checkpoints = None if directory is None else directory.checkpoints
    checkpointer = None if checkpoints is None else Checkpointer(checkpoints)
    resumed = None
    if run.task.state == "raw":
        if checkpointer is not None and checkpointer.resumes:
            resumed = checkpointer.path
        elif settings.init_from is None:
            planned = run.planned_guarantee()
            if checkpointer is not None:
                check_room(checkpointer, run.model)
            # A milder verdict waits for the true model.
            if (feasibility := run.feasibility()).verdict == "hopeless":
                check_feasibility(feasibility, refuse_hopeless=refuse_hopeless)
            return fit_and_charge(run.task, run.preprocessed, planned, settings.central, Ranks(), directory)
        run = run.preprocessed(resumed)
    training = run.build_training(checkpoints)
    if resumed is None and not training.steps_taken:
        check_feasibility(training.feasibility(), refuse_hopeless=refuse_hopeless)
    return run


class SimulatedFederation(ResolvedFederation):
    """A resolved federation whose clients are a partition of the task's own data.

    Args:
        task: What to train.
        settings: What the user asked for.
        raw: The federation of the same task before its preprocessing, whose clients and terms this one keeps.

    Attributes:
        clients: Each client's data.
        training: The run itself, from `build_training` on.
    """

    training: FederatedTraining

    def __init__(self, task: Task, settings: FederatedSettings, *, raw: "SimulatedFederation | None" = None) -> None:
        if raw is None:
            task = _federated_task(task, settings)
        model, optimizer = new_model(task, settings)
        if raw is None:
            self.clients = partition(
                replace(task, units=settings.central.units(task)),
                settings.clients,
                settings.partition,
                column=settings.column,
                sites=settings.sites_per_person,
            )
        else:
            self.clients = raw.clients.of(task)
        silo_sizes = self.clients.sizes.tolist() if settings.protect == "record" else None
        terms = None if raw is None else raw.terms
        super().__init__(task, settings, model, optimizer, len(self.clients), silo_sizes, terms)

    def planned_guarantee(self) -> Guarantee:
        """Return what the run will cost, and refuse whatever `build_training` would, no matter what is learned."""
        settings = self.settings
        terms = self.terms
        setup = Setup(self.model, self.task.loss, self.client_optimizer, self.task.provenance)
        optimizing = OptimizerStep(self.server_optimizer, self.scheduler)
        terms.check_server(setup, optimizing, as_aggregator(settings.aggregator))
        faults = settings.faults(self.task)
        faults.check(len(self.clients))
        if faults.alters_updates:
            terms.check_altered_updates(str(faults.kind))
        if settings.moving_average is not None:
            MovingAverage(settings.moving_average)
        population = settings.central.population(self.task)
        unit = CLIENT
        silo_units = []
        if settings.protect == "record":
            unit = unit_for(population, open_ledger(settings.ledger, Ranks()).unit)
            silo_units = [population.units] * terms.size
        seed = None if settings.insecure_seed is None else digest(settings.insecure_seed)
        return terms.guarantee(setup, unit=unit, silo_units=silo_units, simulated=True, seed=seed)

    def preprocessed(self, resumed: Path | None = None) -> "SimulatedFederation":
        """Return the federation of this raw task after its preprocessing. Nothing is charged here.

        Nothing is asked if the checkpoint `resumed` or the release `init_from` has the answers.
        """
        queries = partial(self._queries, self.terms, PREPROCESSING)
        learned = learn_once(self.task, queries, self.settings.central, Ranks(), resumed)
        return SimulatedFederation(preprocessed_task(self.task, learned, self.terms.reserves), self.settings, raw=self)

    def _queries(self, terms: TrustModel, purpose: str) -> SimulatedQueries:
        return SimulatedQueries(
            self.clients.pooled(by_client=terms.protect == "client"),
            self.clients.homes,
            terms.plans[0].reserve(purpose),
            terms.unit_count,
            terms.reserved_noise(purpose),
            range(len(self.clients)) if terms.trusts_server else terms.query_members,
            self.settings.insecure_seed,
        )

    def _finish(self, terms: TrustModel) -> JsonObject:
        finish = finishing_query(self.task)
        assert finish is not None
        return ask_about(self.model, finish, self._queries(terms, FINISHING))

    def build_training(self, checkpoints: Checkpoints | None = None) -> FederatedTraining:
        """Build and return `training`, which resumes from `checkpoints` if they say so. Nothing is charged yet."""
        settings = self.settings
        clients = self.clients
        provenance = settings.central.provenance(self.task)
        # Checkpoints hold this sentence.
        rule = f"the rule that dealt the data, one {clients.unit} at a time, to simulated clients: {clients.describe()}"
        provenance = replace(
            provenance, public=(*provenance.public, rule), not_covered=(*provenance.not_covered, *clients.not_covered)
        )
        options = FederatedOptions(
            client_optimizer=None if self.terms.pooled else self.client_optimizer,
            server_optimizer=self.server_optimizer,
            scheduler=self.scheduler,
            units=clients.units if settings.protect == "record" else None,
            aggregator=settings.aggregator,
            faults=settings.faults(self.task),
            moving_average=settings.moving_average,
            ledger=settings.ledger,
            init_from=settings.init_from,
            checkpoints=checkpoints,
            provenance=provenance,
            insecure_seed=settings.insecure_seed,
            learned=None if self.task.fitted is None else self.task.fitted.learned,
            finish=None if self.task.finishing is None else self._finish,
        )
        self.training = FederatedTraining.from_terms(self.model, clients, self.task.loss, self.terms, options)
        check_resumed_rate(self.server_optimizer, settings.learning_rate)
        return self.training


def federated_draft(task: Task, settings: FederatedSettings) -> Task:
    """Return `task` with no queries, after a preprocessing that nothing pays for, for an analysis of the rounds."""
    if task.state == "raw" and settings.noise != "laplace":
        task = without_queries(SimulatedFederation(task, settings).preprocessed().task)
    return for_federation(task)


def _federated_task(task: Task, settings: FederatedSettings) -> Task:
    """Return the task as a federation takes it. That can be slow, so settings that cannot work are refused first."""
    check_settings(settings)
    check_borrowed(task, settings.init_from)
    if task.fitted is not None:
        raise SettingError(
            "This task's preprocessing was fitted on one machine, which a federation's guarantee would not cover. Give "
            "the task as it was opened, and the federation will fit it."
        )
    if settings.noise != "laplace":
        return task
    without_queries = for_federation(task)
    if task.finishing is not None:
        warnings.warn(_LAPLACE_UNCALIBRATED, UtilityWarning, stacklevel=4)
    return without_queries


def _paid_for_queries(out: Path) -> bool:
    """Whether the run that is in `out`, if there is one, has a guarantee that covers queries."""
    if (out / CHECKPOINT).exists():
        guarantee = checkpoint_guarantee(out / CHECKPOINT)
    elif (out / "release").exists():
        guarantee = Guarantee.read(out)
    else:
        return True
    return guarantee.federation is None or any(
        event.purpose in (PREPROCESSING, FINISHING) for event in guarantee.events
    )


def _on_same_schedule(settings: FederatedSettings, file: Path) -> FederatedSettings:
    """Return `settings` with the rounds and cohort of the checkpoint `file` where they would take a default.

    A resumed run goes on as it was charged, whatever the defaults have become.
    """
    stored = checkpoint.decode(checkpoint.read(file), file)["settings"]
    if settings.traffic is not None or (stored.get("protect"), stored.get("trust")) != ("client", settings.trust):
        return settings
    rounds = settings.rounds or stored["rounds"]
    return replace(settings, rounds=rounds, cohort_size=settings.cohort_size or stored["cohort_size"])
