"""Resolving the plan of a central run: dividing its budget between training, validation and the task's queries."""

from torch import nn

from hushgrad.accounting import Plan, Reserve
from hushgrad.accounting.ledger import as_ledger
from hushgrad.accounting.plan import whole_multiplier
from hushgrad.accounting.reserves import FINISHING
from hushgrad.data.records import Records, as_records
from hushgrad.errors import SettingError
from hushgrad.evaluation.metrics import Metric, accuracy, as_metric, bounded_loss, count_classes
from hushgrad.evaluation.validation import Validation
from hushgrad.tasks.preprocessing import reserves_for
from hushgrad.tasks.settings import PlanArguments, Settings
from hushgrad.tasks.task import Task
from hushgrad.training.distributed import Ranks
from hushgrad.training.plan import side_releases


def resolve_plan(task: Task, settings: Settings, size: int, ranks: Ranks) -> Plan:
    """Return the calibrated plan for `size` units, with room for validation and for the task's queries.

    Nothing else of the data goes into it, so it can be fixed before preprocessing looks at any record.
    """
    arguments = settings.plan_arguments(task.recipe, size)
    ledger = settings.ledger
    if ledger is not None and settings.adjacency is None:
        arguments["adjacency"] = ranks.on_rank_zero(lambda: as_ledger(ledger).adjacency)
    side = side_releases(validation_for(task, settings))
    reserves = _reserves(task, settings, size, arguments, ranks)
    return Plan.resolve(size, **arguments, **side, reserves=reserves)


def _reserves(task: Task, settings: Settings, size: int, arguments: PlanArguments, ranks: Ranks) -> tuple[Reserve, ...]:
    """Return the parts of the budget to set aside for preprocessing and for a finishing query."""
    if task.fitted is not None:
        check_finishing_reserve(task, task.fitted.reserves)
        return task.fitted.reserves
    # A run that starts from an earlier release takes over its encoding too.
    preprocessing = task.preprocessing if settings.init_from is None else None
    if preprocessing is None and task.finishing is None:
        return ()
    # A query's fraction depends on how noisy a count would be, which a plan for the training alone tells.
    probe = Plan.resolve(size, **arguments)
    epsilon = settings.epsilon or probe.epsilon_after(probe.steps)
    noise_std = whole_multiplier(epsilon, probe.delta, probe.adjacency)
    max_failure = 1.0
    ledger = settings.ledger
    if preprocessing is not None and preprocessing.thresholds and ledger is not None:
        max_failure = ranks.on_rank_zero(lambda: as_ledger(ledger).most_failure(epsilon))
    return reserves_for(preprocessing, task.finishing, probe.size, noise_std, max_failure)


def check_finishing_reserve(task: Task, reserves: tuple[Reserve, ...]) -> None:
    """Refuse a finishing query that `reserves`, which were fixed before preprocessing, have no room for."""
    if task.finishing is not None and all(reserve.purpose != FINISHING for reserve in reserves):
        raise SettingError("A finishing query must be given before preprocessing, which fixes the plan.")


def validation_for(task: Task, settings: Settings, model: nn.Module | None = None) -> Validation | None:
    """Return the validation that `settings` asks for, if any. Without the `model`, it is good only for its cost."""
    if not settings.validate:
        return None
    if task.test is None:
        raise SettingError("--validate scores the source's test data, but it has none.")
    metric = task.metric or (None if task.scores is None else accuracy(task.scores))
    if model is not None and task.asks_queries:
        records = as_records(task.test)
        if len(records):
            # Whether it classifies may itself have been learned, and a refusal would then cost the whole budget.
            _, metric = default_metric(task, model, records)
    return Validation(task.test, units=task.test_units, metric=metric)


def default_metric(task: Task, model: nn.Module, records: Records) -> tuple[str, Metric]:
    """Return the metric to choose by, with its name: the task's own, a classifier's accuracy, or the bounded loss."""
    if task.metric is not None:
        return task.metric.name, as_metric(task.metric, model, records)
    if count_classes(model, records, task.scores):
        return "accuracy", accuracy(task.scores)
    return "loss", as_metric(bounded_loss(task.loss), model, records)
