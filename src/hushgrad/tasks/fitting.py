"""Fitting a task's preprocessing, which turns a raw task into one that can be trained, and paying for it.

A run calls `fit_under_plan` within `paid_for`. The analyses release nothing, and use `draft` or `steps_alone`.
A federation that asks no queries uses `for_federation`.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torch import nn

from hushgrad.accounting import Guarantee, Plan, format_epsilon
from hushgrad.accounting.ledger import as_ledger
from hushgrad.accounting.reserves import PREPROCESSING
from hushgrad.accounting.search import events_of
from hushgrad.aliases import FilePath, JsonObject, StateDict
from hushgrad.data import Population
from hushgrad.data.records import as_records
from hushgrad.errors import DataError, HushgradError, SettingError
from hushgrad.mechanism.assumptions import build_guarantee, central_assumptions
from hushgrad.mechanism.budget import LedgerCharge
from hushgrad.mechanism.queries import Queries
from hushgrad.stages import stage
from hushgrad.tasks.plan import resolve_plan
from hushgrad.tasks.preprocessing import FittedPreprocessor, Preprocessor
from hushgrad.tasks.release_files import read_release
from hushgrad.tasks.settings import Settings, usable_device
from hushgrad.tasks.task import Task
from hushgrad.training import checkpoint
from hushgrad.training.distributed import Ranks
from hushgrad.training.resume_key import digest, refuse_difference

_FIXED_IN_ADVANCE = ("epochs", "batch_size", "batch_share", "most_steps")
# A checkpoint may hold the weights, their moving average and two buffers of the optimizer.
_COPIES_OF_WEIGHTS = 4
# For what preprocessing learns, and a model that turns out larger than its placeholder.
_PREPROCESSED_BYTES = 4 << 20


def fit_preprocessor(task: Task, settings: Settings) -> Task:
    """Return `task` after its preprocessing, if it has any. The guarantee of a run of it covers what was learned.

    It is for one process with no ledger. `prepare` and `train_task` take the task as it is, and have no such limit.
    """
    if task.preprocessing is None:
        return task
    if settings.ledger is not None:
        raise SettingError(
            "fit_preprocessor cannot charge a ledger for what it learns. Give train_task the task as it is."
        )
    return fit_under_plan(_plan(task, settings), task, settings, settings.population(task), Ranks())


def draft(task: Task, settings: Settings) -> Task:
    """Return `task` after a preprocessing that nothing pays for, for an analysis that releases nothing.

    A draft makes no finishing query. Its runs may have any budget, and each sets aside what a real run would.
    """
    if not task.asks_queries:
        return task
    found = fit_preprocessor(task, settings)
    reserves = tuple(each.uncalibrated for each in _plan(found, settings).reserves)
    return replace(found, finishing=None, fitted=FittedPreprocessor({}, reserves, None))


def steps_alone(task: Task, settings: Settings) -> tuple[Task, Settings, str | None]:
    """Return what an analysis of the training steps alone needs.

    That is the task after its preprocessing and with no queries, settings under which its steps keep the real run's
    noise, and a caution for the report if the real run costs more.
    """
    if not task.asks_queries:
        return task, settings, None
    plan = _plan(task, settings)
    caution = (
        "Every figure here is for the training steps alone, with one encoding held fixed. A real run also asks noised "
        f"queries, for {' and '.join(each.purpose for each in plan.reserves)}, which bring its epsilon to "
        f"{format_epsilon(plan.epsilon_after(plan.steps))}. Only that may be promised."
    )
    steps = settings.with_noise_of(plan)
    return without_queries(fit_preprocessor(task, settings)), steps, caution if plan.reserves else None


def for_federation(task: Task) -> Task:
    """Return `task` for a federation that asks no queries: with an encoding that is not learned, and no calibration."""
    if task.finishing is not None:
        task = replace(task, finishing=None)
    if task.borrowed:  # Sites have no earlier release to inherit from. The task's provenance discloses it.
        task = replace(task, borrowed=False)
    if task.preprocessing is not None and hasattr(task.preprocessing, "unlearned"):
        return applied(task, task.preprocessing.unlearned())
    if task.preprocessing is not None or task.fitted is not None:
        raise SettingError(
            "This source learns its encoding by noised queries, which this federated run cannot ask. "
            "Declare a table's columns, with their categories and ranges, in a public --schema."
        )
    return task


def check_borrowed(task: Task, init_from: FilePath | None) -> None:
    """Refuse an encoding that an earlier release learned, unless the run inherits the spend of one that holds it."""
    if task.borrowed and (
        init_from is None or read_release(init_from).described.get("encoding") != task.description.get("encoding")
    ):
        raise SettingError(
            "The schema was learned from private data by an earlier run, whose cost this run's epsilon would leave "
            "out. Give that run as --init-from, which takes over its weights and its spend, or do without this schema."
        )


def without_queries(task: Task) -> Task:
    """Return a fitted `task` as a plain one, for a caller that accounts for its queries itself."""
    return replace(task, fitted=None, finishing=None)


def fit_under_plan(
    plan: Plan, task: Task, settings: Settings, population: Population, ranks: Ranks, resumed: Path | None = None
) -> Task:
    """Return the raw `task` after its preprocessing, which may spend what `plan` reserves for it.

    All ranks call this, and only rank zero asks the queries. Nobody does if the checkpoint `resumed` or the release
    `settings.init_from` has the answers. Nothing is charged here: see `paid_for`.
    """

    def queries() -> Queries:
        return Queries(population, plan.reserve(PREPROCESSING), plan.size, settings.insecure_seed)

    learned = learn_once(task, queries, settings, ranks, resumed)
    record = FittedPreprocessor(learned, plan.reserves, _terms(plan, settings, population, ranks))
    with stage("Encoding"):
        return replace(applied(task, learned), fitted=record)


def learn_once(
    task: Task, queries: Callable[[], Queries], settings: Settings, ranks: Ranks, resumed: Path | None
) -> StateDict:
    """Return what the task's preprocessing learns from `queries`, or has learned, as `fit_under_plan` describes."""
    warm_up(task, settings.device)

    def find() -> bytes:
        assert task.preprocessing is not None
        if resumed is not None:
            return checkpoint.read(resumed)
        if settings.init_from is not None:
            learned = _recalled(task.preprocessing, settings.init_from)
        else:
            with stage("Learning the encoding"):
                learned = task.preprocessing.learn(queries())
        # A fresh run then sees exactly what a resumed one will.
        return checkpoint.encode({"learned": learned}, "")

    learned = checkpoint.decode(ranks.bytes_from_rank_zero(find), resumed or Path()).get("learned")
    if learned is None:
        raise SettingError(
            f"The checkpoint {str(resumed)!r} is of a run that learned no preprocessing. "
            "Resume with the source and the options that the run began with."
        )
    return learned


def warm_up(task: Task, device: str | None) -> None:
    """Let the task's preprocessing do its slow work on each record alone, which asks no query and costs nothing."""
    if task.preprocessing is not None and hasattr(task.preprocessing, "warm_up"):
        task.preprocessing.warm_up(usable_device(device))


def preprocessed_bytes(placeholder: nn.Module) -> int:
    """Return the room to ask for before preprocessing, which decides the true size of the model and its checkpoints."""
    return _COPIES_OF_WEIGHTS * checkpoint.tensor_bytes(placeholder.state_dict()) + _PREPROCESSED_BYTES


def planned_guarantee(plan: Plan, task: Task, settings: Settings, unit: str) -> Guarantee:
    """Return what `plan` costs, for a ledger, before there is a run to describe."""
    seed = None if settings.insecure_seed is None else digest(settings.insecure_seed)
    return build_guarantee(
        events_of(plan), plan, task.provenance, central_assumptions(unit, ranks=1), unit=unit, seed=seed
    )


@contextmanager
def paid_for(planned: Guarantee, settings: Settings, ranks: Ranks) -> Iterator[Callable[[Guarantee], None]]:
    """A context in which preprocessing may ask. A warning or an error in it may tell of the answers.

    It yields a function that charges the preprocessing under the run's own guarantee, which the caller must call last.
    The run's first step then extends that charge to the whole plan. Warnings wait until the context ends, and an
    error charges the preprocessing of `planned`.
    """
    ledger = None if settings.ledger is None or not ranks.leads else as_ledger(settings.ledger)
    charged = False

    def charge(guarantee: Guarantee, note: str = "preprocessing") -> None:
        nonlocal charged
        if ledger is not None and not charged:
            LedgerCharge(ledger, guarantee, note).pay_for_preprocessing(max_epsilon=settings.epsilon)
            charged = True

    ranks.on_rank_zero(lambda: None if ledger is None else ledger.check(planned))
    try:
        with warnings.catch_warnings(record=True) as held:
            warnings.simplefilter("always")
            yield lambda guarantee: ranks.on_rank_zero(lambda: charge(guarantee))
    except Exception as error:
        try:
            charge(planned, "a run that failed after its preprocessing")
        except HushgradError as refusal:
            raise refusal from None
        if not isinstance(error, HushgradError):
            raise
        spent = "the ledger was charged for it" if settings.ledger else "this counts as a release of its share"
        raise type(error)(f"{error} Preprocessing had already looked at the data, so {spent}.") from error
    for each in held:
        warnings.warn_explicit(str(each.message), each.category, each.filename, each.lineno)


def check_fitted(task: Task, plan: Plan, settings: Settings, population: Population, ranks: Ranks) -> None:
    """Refuse unless the guarantee of `plan` would be true of the preprocessing that `task` has had."""
    if task.fitted is not None and task.fitted.terms is not None:
        remedy = "Give the run the task as it was before `fit_preprocessor`."
        here = _terms(plan, settings, population, ranks)
        refuse_difference(here, task.fitted.terms, where="in its preprocessing", remedy=remedy)


def _plan(task: Task, settings: Settings) -> Plan:
    return resolve_plan(task, settings, len(settings.population(task)), Ranks())


def _terms(plan: Plan, settings: Settings, population: Population, ranks: Ranks) -> JsonObject:
    """Return what a run must share with the preprocessing that it covers."""
    return {
        "unit": population.unit,
        "the number of units": plan.size,
        "adjacency": plan.adjacency,
        "the number of ranks": ranks.size,  # Ranks that each fit alone would each take a look.
        **{f"use of {name}": getattr(settings, name) is not None for name in ("insecure_seed", "init_from", "ledger")},
    }


def applied(task: Task, learned: StateDict) -> Task:
    """Return the raw `task` as its preprocessing encodes it, given what that has `learned`."""
    assert task.preprocessing is not None
    found = task.preprocessing.apply(replace(task, preprocessing=None), learned)
    if not isinstance(found, Task) or found.preprocessing is not None:
        raise SettingError("apply must return an hg.Task that needs no more preprocessing.")
    if len(as_records(found.data)) != len(as_records(task.data)) or found.units is not task.units:
        raise SettingError("apply must keep the task's rows and units. Give a row that cannot be used a loss of zero.")
    for name in _FIXED_IN_ADVANCE:
        if getattr(found.recipe, name) != getattr(task.recipe, name):
            raise SettingError(
                f"apply changed the recipe's {name}, but the plan must be fixed before anything is learned. "
                "Set it in the recipe of the task that is given to preprocessing."
            )
    return found


def _recalled(preprocessing: Preprocessor, release: FilePath) -> StateDict:
    if not hasattr(preprocessing, "recall"):
        raise SettingError(
            "init_from cannot be used with this task: its preprocessing would learn a new encoding, which the earlier "
            "weights do not fit. Leave init_from out, or declare the encoding as public."
        )
    stored = read_release(release)
    if not stored.described:
        raise DataError(f"init_from needs the earlier encoding, but {str(stored.folder)!r} has no model.json.")
    return preprocessing.recall(stored.described, stored.weights)
