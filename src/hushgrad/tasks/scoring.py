"""Scoring a release on a source's test data, privately."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hushgrad.accounting import Guarantee, document
from hushgrad.errors import DataError, SettingError
from hushgrad.gradients.units import EXAMPLE
from hushgrad.tasks.run import MODEL_FORMAT, usable_device
from hushgrad.tasks.settings import Settings
from hushgrad.tasks.sources import EACH_ROW, open_task
from hushgrad.tasks.task import Task
from hushgrad.training import release
from hushgrad.training.evaluation import evaluate
from hushgrad.training.evaluation_report import Evaluation
from hushgrad.training.metrics import bounded_loss


def evaluate_release(
    run: Path,
    source: str,
    settings: Settings,
    *,
    unit: str | None = None,
    group: str | None = None,
    names: Sequence[str] | None = None,
    loss_limit: float | None = None,
) -> Evaluation:
    """Noised metrics of the weights in `run`: by `group`, by the task's own groups, or else by class."""
    weights, trained = release.read_weights(run)
    if (trained.void is not None or trained.epsilon == math.inf) and settings.insecure_seed is None:
        raise DataError(
            f"The release {str(run)!r} has no guarantee, so its figures could reveal its training data, however they "
            "are noised. To score it as an experiment, add --insecure-seed."
        )
    described = _description(run)
    settings.seed_torch()
    with open_task(source, unit=unit, group=group, **_built_in(source, described)) as task:
        _check_source(task, described, trained, unit)
        model, _ = task.build(usable_device(settings.device))
        release.check_fit(model, weights, f"The release {str(run)!r}")
        model.load_state_dict(weights)
        groups, names = _groups(task, group, names)
        assert settings.epsilon is not None
        result = evaluate(
            model,
            task.test,
            epsilon=settings.epsilon,
            delta=settings.delta,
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
    guarantee = replace(
        result.guarantee,
        weights_sha256=trained.weights_sha256,
        public=(*result.guarantee.public, *trained.public),
    )
    return replace(result, guarantee=guarantee)


def _description(run: Path) -> dict[str, Any]:
    """What `model.json` says. A release that was written from Python has none."""
    file = document.load(run)[0].with_name("model.json")
    if not file.exists():
        return {}
    try:
        described = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"Cannot read {str(file)!r}: {error}. Get the original release.") from error
    if not isinstance(described, dict) or any(described.get(key) != value for key, value in MODEL_FORMAT.items()):
        raise DataError(f"{str(file)!r} is damaged or in a newer format. Get the original, or upgrade Hushgrad.")
    return described


def _built_in(source: str, described: dict[str, Any]) -> dict[str, Any]:
    """What `open_task` needs to make the release's model, unless the source is a task file that brings its own."""
    if source.rpartition(":")[0].lower().endswith(".py"):
        return {}
    architecture = described.get("architecture")
    if not isinstance(architecture, dict):
        raise DataError("The release does not hold a built-in model. Give the task file that makes it as SOURCE.")
    classes = None if source.startswith("example:") else architecture.get("classes")
    return {"model": architecture.get("name"), "classes": classes}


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
