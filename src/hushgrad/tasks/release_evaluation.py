"""Private evaluation of a stored release on a source's test data, as `hushgrad evaluate` does it."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from hushgrad.accounting import Guarantee
from hushgrad.accounting.ledger import as_ledger
from hushgrad.aliases import JsonObject, KeywordArguments
from hushgrad.data.units import EXAMPLE
from hushgrad.errors import DataError, SettingError
from hushgrad.evaluation.metrics import Metric, bounded_loss
from hushgrad.evaluation.private import Evaluation, evaluate
from hushgrad.mechanism.assumptions import Public
from hushgrad.tasks.perplexity import is_of_language, with_perplexity
from hushgrad.tasks.release_files import StoredRelease, read_release
from hushgrad.tasks.settings import Settings, usable_device
from hushgrad.tasks.sources import EACH_ROW, is_example, is_image_folder, is_table, open_task
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.table_predictions import is_built_in, is_of_arrays
from hushgrad.tasks.task import Task

# Imported only when it is needed, as tables are a higher layer and polars is slow to load.
_OPEN_TEST_TABLE = "hushgrad.tables.evaluation:open_test_table"
_OPEN_TEST_TEXTS = "hushgrad.pretrained.language_evaluation:open_test_table"


def evaluate_release(
    run: Path,
    source: str | None,
    settings: Settings,
    *,
    unit: str | None = None,
    group: str | None = None,
    group_names: Sequence[str] | None = None,
    loss_limit: float | None = None,
    tell: Callable[[str], None] = lambda note: None,
    **options: Any,
) -> Evaluation:
    """Evaluate a release's model privately: by `group`, by the task's own groups, or else by class.

    Args:
        run: A run's folder, or its release.
        source: What the run was trained on. It may be None if `test` names a table.
        settings: The budget, the ledger, the device and the seed. Those that concern training are not used.
        unit: The column that says whose each row is.
        group: The column to break the results down by.
        group_names: The values of `group` to report, which the guarantee takes as public.
        loss_limit: The most that one example's loss counts for, by default 5.
        tell: Is given each note on the test data. No guarantee covers the notes.
        **options: `target`, `test` and the fields of a `TableFormat`.

    Returns:
        The noised metrics, with a guarantee that names the release's weights by their hash.

    Raises:
        DataError: If the release has no guarantee and no seed is given, or the test data is missing or unlike the
            data that the release was trained on.
        SettingError: If the units or the groups of the test data are not named as they must be.
        BudgetExceeded: If the ledger has too little budget left.
    """
    stored = read_release(run)
    trained = stored.guarantee
    if (trained.void is not None or trained.epsilon == math.inf) and settings.insecure_seed is None:
        raise DataError(
            f"The release {str(run)!r} has no guarantee, so its figures could reveal its training data, however they "
            "are noised. To score it as an experiment, add --insecure-seed."
        )
    settings.seed_torch()
    if source is not None and not (is_table(source) or is_example(source) or is_image_folder(source)):
        with open_task(source, unit=unit, group=group, **_model_options(source, stored), **options) as task:
            _check_source(task, stored.described, trained, unit)
            task = _as_released(task, stored)
            return _evaluate_task(stored, task, settings, group=group, group_names=group_names, loss_limit=loss_limit)

    test = options.pop("test", None)
    target = options.pop("target", None)
    path = test or source
    if path is None:
        raise SettingError("Give a SOURCE, or a table to score as --test.")
    is_language = is_of_language(stored.described)
    table = resolve_name(_OPEN_TEST_TEXTS if is_language else _OPEN_TEST_TABLE)(
        stored,
        str(path),
        whole=bool(test),
        target=target,
        unit=unit,
        group=group,
        names=group_names,
        format=TableFormat(**options),
    )
    for note in table.notes:
        tell(note)
    if is_language and loss_limit is None:
        loss_limit = table.task.metric.high
    result = _evaluate_task(
        stored,
        table.task,
        _with_table_size(settings, table.size),
        group=group,
        group_names=group_names,
        loss_limit=loss_limit,
        metrics=table.metrics,
    )
    return with_perplexity(result) if is_language else result


def _as_released(task: Task, stored: StoredRelease) -> Task:
    """Return `task`, scored by the calibration and the decision threshold of a built-in classifier on arrays."""
    if not is_of_arrays(stored.described) or "calibration" not in stored.described:
        return task
    calibration = stored.calibration()
    return replace(task, loss=calibration.log_loss, scores=calibration.decisive_scores)


def _with_table_size(settings: Settings, size: int) -> Settings:
    """Return `settings` with a table's `size` declared, unless they declare a size or must keep the true one private.

    `size` also counts the units with no usable target, so that the result does not show how many those are.
    """
    of_ledger = None if settings.ledger is None else as_ledger(settings.ledger).adjacency
    adjacency = settings.adjacency or of_ledger or "zero-out"
    if settings.dataset_size is not None or adjacency == "add-remove":
        return settings
    return replace(settings, dataset_size=size, adjacency=adjacency)


def _evaluate_task(
    stored: StoredRelease,
    task: Task,
    settings: Settings,
    *,
    group: str | None,
    group_names: Sequence[str] | None,
    loss_limit: float | None,
    metrics: dict[str, Metric] | None = None,
) -> Evaluation:
    """Load the release's weights into the task's model, and evaluate that on the task's test data."""
    model = stored.fill(task.build(usable_device(settings.device))[0])
    groups, group_names = _groups_to_report(task, group, group_names)
    assert settings.epsilon is not None
    result = evaluate(
        model,
        task.test,
        epsilon=settings.epsilon,
        delta=settings.delta,
        metrics=metrics,
        loss=bounded_loss(task.loss, loss_limit),
        scores=task.scores,
        threshold=stored.calibration().threshold if is_built_in(stored.described) else 0.5,
        groups=groups,
        group_names=group_names,
        units=task.test_units,
        dataset_size=settings.dataset_size,
        adjacency=settings.adjacency,
        ledger=settings.ledger,
        insecure_seed=settings.insecure_seed,
    )
    # The run may have validated on this very data, whose size an add-remove evaluation must not repeat.
    inherited = [text for text in stored.guarantee.public if not text.startswith(Public.VALIDATION_SIZE)]
    guarantee = replace(
        result.guarantee,
        weights_sha256=stored.guarantee.weights_sha256,
        public=(*result.guarantee.public, *inherited),
    )
    return replace(result, guarantee=guarantee)


def _model_options(source: str, stored: StoredRelease) -> KeywordArguments:
    """Return what `open_task` needs to make the release's model: nothing, if the source is a task file."""
    if source.rpartition(":")[0].lower().endswith(".py"):
        return {}
    architecture = stored.described.get("architecture")
    if not isinstance(architecture, dict):
        raise DataError("The release does not hold a built-in model. Give the task file that makes it as SOURCE.")
    return {"model": architecture.get("name"), "split_from": stored.folder}


def _check_source(task: Task, described: JsonObject, trained: Guarantee, unit: str | None) -> None:
    """Refuse a source with no test data, another encoding than the release's, or no ids where units need them."""
    if task.test is None:
        raise DataError("The source has no test data to score the release on.")
    # The release's description has been through JSON, which turns tuples into lists.
    own = json.loads(json.dumps(dict(task.description)))
    for key in ("encoding", "class_names"):
        if key in own and key in described and own[key] != described[key]:
            raise DataError(
                f"The release and the source differ in their {key.replace('_', ' ')}, so the scores would mean "
                "nothing. Give a source of the same form as the one that was trained on."
            )
    if task.test_units is None and unit != EACH_ROW and (task.units is not None or trained.unit != EXAMPLE):
        raise SettingError(
            "The release or the source protects units of several examples, but the test data has no ids. Name them "
            f"with --unit or the task's test_units, or protect only single examples with --unit {EACH_ROW}."
        )


def _groups_to_report(task: Task, group: str | None, names: Sequence[str] | None) -> tuple[Any, Sequence[str] | None]:
    """Return the `groups` and the `group_names` for `evaluate`."""
    if task.test_groups is not None and (group or names or task.group_names):
        return task.test_groups, names or task.group_names
    if group is not None:
        raise DataError(f"The test data has no column {group!r}.")
    if names is not None:
        raise SettingError("--groups lists values of a column. Name the column with --group.")
    return None, task.description.get("class_names")
