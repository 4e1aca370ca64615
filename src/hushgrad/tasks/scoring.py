"""Scoring a release on a source's test data, privately."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hushgrad.accounting import Guarantee
from hushgrad.accounting.ledger import as_ledger
from hushgrad.errors import DataError, SettingError
from hushgrad.gradients.units import EXAMPLE
from hushgrad.tasks.run import usable_device
from hushgrad.tasks.settings import Settings
from hushgrad.tasks.sources import EACH_ROW, is_table, open_task
from hushgrad.tasks.stored import Stored, read_release
from hushgrad.tasks.tables.formats import TableFormat
from hushgrad.tasks.task import Task
from hushgrad.training.evaluation import evaluate
from hushgrad.training.evaluation_report import Evaluation
from hushgrad.training.metrics import Metric, bounded_loss
from hushgrad.training.validation import PUBLIC_SIZE


def evaluate_release(
    run: Path,
    source: str | None,
    settings: Settings,
    *,
    unit: str | None = None,
    group: str | None = None,
    names: Sequence[str] | None = None,
    loss_limit: float | None = None,
    tell: Callable[[str], None] = lambda note: None,
    **table: Any,
) -> Evaluation:
    """Noised metrics of the weights in `run`: by `group`, by the task's own groups, or else by class.

    `table` may hold `target`, `test` and the fields of a `TableFormat`. `tell` is given notes that are internal.
    """
    stored = read_release(run)
    trained = stored.guarantee
    if (trained.void is not None or trained.epsilon == math.inf) and settings.insecure_seed is None:
        raise DataError(
            f"The release {str(run)!r} has no guarantee, so its figures could reveal its training data, however they "
            "are noised. To score it as an experiment, add --insecure-seed."
        )
    settings.seed_torch()
    score = partial(_score, stored, group=group, names=names, loss_limit=loss_limit)
    if source is not None and not is_table(source):
        with open_task(source, unit=unit, group=group, **_built_in(source, stored), **table) as task:
            _check_source(task, stored.described, trained, unit)
            return score(task, settings)

    from hushgrad.tasks.tables.scoring import open_test_table

    test, target = table.pop("test", None), table.pop("target", None)
    if (rows := test or source) is None:
        raise SettingError("Give a SOURCE, or a table to score as --test.")
    opened = open_test_table(
        stored,
        str(rows),
        whole=bool(test),
        target=target,
        unit=unit,
        group=group,
        names=names,
        format=TableFormat(**table),
    )
    for note in opened.notes:
        tell(note)
    return score(opened.task, _of_size(settings, opened.size), metrics=opened.metrics)


def _of_size(settings: Settings, size: int) -> Settings:
    """`settings` for a table of `size` units, which counts those with no usable target so as not to show how many.

    The true size may stand in for a declared one only under an adjacency that treats it as public.
    """
    of_ledger = None if settings.ledger is None else as_ledger(settings.ledger).adjacency
    adjacency = settings.adjacency or of_ledger or "zero-out"
    if settings.dataset_size is not None or adjacency == "add-remove":
        return settings
    return replace(settings, dataset_size=size, adjacency=adjacency)


def _score(
    stored: Stored,
    task: Task,
    settings: Settings,
    *,
    group: str | None,
    names: Sequence[str] | None,
    loss_limit: float | None,
    metrics: dict[str, Metric] | None = None,
) -> Evaluation:
    model = stored.fill(task.build(usable_device(settings.device))[0])
    groups, names = _groups(task, group, names)
    assert settings.epsilon is not None
    result = evaluate(
        model,
        task.test,
        epsilon=settings.epsilon,
        delta=settings.delta,
        metrics=metrics,
        loss=bounded_loss(task.loss, loss_limit),
        scores=task.scores,
        groups=groups,
        group_names=names,
        units=task.test_units,
        dataset_size=settings.dataset_size,
        adjacency=settings.adjacency,
        ledger=settings.ledger,
        insecure_seed=settings.insecure_seed,
    )
    # The run may have validated on this very data, whose size an add-remove evaluation must not repeat.
    taken_over = [text for text in stored.guarantee.public if not text.startswith(PUBLIC_SIZE)]
    guarantee = replace(
        result.guarantee,
        weights_sha256=stored.guarantee.weights_sha256,
        public=(*result.guarantee.public, *taken_over),
    )
    return replace(result, guarantee=guarantee)


def _built_in(source: str, stored: Stored) -> dict[str, Any]:
    """What `open_task` needs to make the release's model, unless the source is a task file that brings its own."""
    if source.rpartition(":")[0].lower().endswith(".py"):
        return {}
    architecture = stored.described.get("architecture")
    if not isinstance(architecture, dict):
        raise DataError("The release does not hold a built-in model. Give the task file that makes it as SOURCE.")
    return {"model": architecture.get("name"), "split_from": stored.folder}


def _check_source(task: Task, described: dict[str, Any], trained: Guarantee, unit: str | None) -> None:
    if task.test is None:
        raise DataError("The source has no test data to score the release on.")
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


def _groups(task: Task, group: str | None, names: Sequence[str] | None) -> tuple[Any, Sequence[str] | None]:
    if task.test_groups is not None and (group or names or task.group_names):
        return task.test_groups, names or task.group_names
    if group is not None:
        raise DataError(f"The test data has no column {group!r}.")
    if names is not None:
        raise SettingError("--groups lists values of a column. Name the column with --group.")
    return None, task.description.get("class_names")
