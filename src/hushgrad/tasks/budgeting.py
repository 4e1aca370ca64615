"""Dividing a run's budget between a task's training, its validation and its queries."""

from typing import Any, NamedTuple

from torch import nn

from hushgrad.accounting import Plan, Reserve
from hushgrad.accounting.ledger import as_ledger
from hushgrad.accounting.plan import whole_multiplier
from hushgrad.accounting.reserves import FINISHING, PREPROCESSING
from hushgrad.errors import SettingError
from hushgrad.gradients.records import Records, as_records
from hushgrad.tasks.settings import Settings
from hushgrad.tasks.task import Task
from hushgrad.training import terms
from hushgrad.training.metrics import Metric, accuracy, as_metric, bounded_loss, count_classes
from hushgrad.training.ranks import Ranks
from hushgrad.training.validation import Validation


class Budgeted(NamedTuple):
    plan: Plan
    budget: dict[str, Any]
    """The settings that `PrivateTraining` needs to arrive at the same plan, beside its reserves."""


def budgeted(task: Task, settings: Settings, size: int, ranks: Ranks) -> Budgeted:
    """The plan for `size` units. Nothing else of the data goes into it, so it is the same before preprocessing."""
    budget = settings.budget(task.recipe, size)
    if settings.ledger is not None and settings.adjacency is None:
        ledger = settings.ledger
        budget["adjacency"] = ranks.lead(lambda: as_ledger(ledger).adjacency)
    side = terms.side_releases(validation_for(task, settings))
    return Budgeted(
        Plan.resolve(size, **budget, **side, reserves=_reserves(task, settings, size, budget, ranks)), budget
    )


def validation_for(task: Task, settings: Settings, model: nn.Module | None = None) -> Validation | None:
    """Without the `model` that is to be trained, it is good only for its cost."""
    if not settings.validate:
        return None
    if task.test is None:
        raise SettingError("--validate scores the source's test data, but it has none.")
    metric = task.metric or (None if task.scores is None else accuracy(task.scores))
    if model is not None and task.asks_queries and len(records := as_records(task.test)):
        # Whether it classifies may itself have been learned, and a refusal would then cost the whole budget.
        _, metric = usual_metric(task, model, records)
    return Validation(task.test, units=task.test_units, metric=metric)


def usual_metric(task: Task, model: nn.Module, records: Records) -> tuple[str, Metric]:
    if task.metric is not None:
        return task.metric.name, as_metric(task.metric, model, records)
    if count_classes(model, records, task.scores):
        return "accuracy", accuracy(task.scores)
    return "loss", as_metric(bounded_loss(task.loss), model, records)


def _reserves(task: Task, settings: Settings, size: int, budget: dict[str, Any], ranks: Ranks) -> tuple[Reserve, ...]:
    if task.settled is not None:
        if task.finishing is not None and all(each.purpose != FINISHING for each in task.settled.reserves):
            raise SettingError("A finishing query must be given before preprocessing, which fixes the plan.")
        return task.settled.reserves
    # A run that starts from an earlier release takes over its encoding too.
    preprocessing = task.preprocessing if settings.init_from is None else None
    if preprocessing is None and task.finishing is None:
        return ()
    alone = Plan.resolve(size, **budget)
    epsilon = settings.epsilon or alone.epsilon_after(alone.steps)
    public = alone.size, whole_multiplier(epsilon, alone.delta, alone.adjacency)
    reserves = []
    if preprocessing is not None:
        most, ledger = float(preprocessing.thresholds), settings.ledger
        if most and ledger is not None:
            most = ranks.lead(lambda: as_ledger(ledger).most_failure(epsilon))
        reserves.append(Reserve(purpose=PREPROCESSING, share=preprocessing.share(*public), most_failure=most))
    if task.finishing is not None:
        reserves.append(Reserve(purpose=FINISHING, share=task.finishing.share(*public)))
    return tuple(reserves)
