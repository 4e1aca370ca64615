"""Exact metrics on test data. No guarantee covers them."""

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.gradients.records import Records, as_records
from hushgrad.gradients.units import labels_of
from hushgrad.tasks.tables.calibration import interpret, is_of_table, is_regression, labelled, unstandardised
from hushgrad.tasks.task import Task
from hushgrad.training.metrics import class_scores

_BATCH_SIZE = 256
_MOST_GROUPS = 30
_NEARLY_PERFECT, _FEWEST_TO_JUDGE = 0.995, 100
_ALWAYS = ("examples", "loss", "accuracy", "majority_baseline", "auc")

# An R2 below this, on enough rows, is clearly worse than the mean's.
_CLEARLY_WORSE = -0.05

Metrics = dict[str, Any]


class _Scored(NamedTuple):
    """What the metrics need of each row. It is a few numbers, however many classes there are.

    Attributes:
        labels: a class's index, or a standardised number.
        predictions: the class decided on, which is -1 if a score is NaN; or a value in the target's units.
        margins, probabilities: of the second of two classes, and otherwise None.
    """

    labels: np.ndarray
    predictions: np.ndarray
    margins: np.ndarray | None = None
    probabilities: np.ndarray | None = None

    def select(self, rows: np.ndarray) -> "_Scored":
        return _Scored._make(None if column is None else column[rows] for column in self)


@torch.no_grad()
def evaluate(task: Task, model: nn.Module) -> Metrics:
    """The loss, and the metrics of a classifier or of a table's regression, as a release would predict.

    A metric that is not finite is None. Rows without a usable label are counted as `unscored`. `groups` has the same
    for the largest of the task's groups, and `notes` what its source has to say. `model` is left in evaluation mode and
    sees the test data unprotected, so pass a copy of one that is to be released.
    """
    model.eval()
    records = as_records(task.test)
    device = next(model.parameters()).device

    def losses(size: int) -> Tensor:
        batches = (task.loss(model, batch).flatten().tolist() for batch in records.batches(size, device))
        return torch.from_numpy(np.fromiter(chain.from_iterable(batches), float))

    each = losses(_BATCH_SIZE)
    if len(each) != len(records):
        # A loss that reduces its batch is exact, whatever the reduction, on batches of one.
        each = losses(1)
    metrics: Metrics = dict.fromkeys(_ALWAYS) | {"examples": len(records), "loss": each.mean().item()}
    if found := _scored(task, model, records, device):
        scored = labelled(torch.from_numpy(found.labels)).numpy()
        metrics |= _metrics(task, found.select(scored))
        if unscored := len(records) - metrics["examples"]:
            metrics |= {"unscored": unscored, "loss": each.sum().div(metrics["examples"]).item()}
        if task.test_groups is not None:
            groups = labels_of("test_groups", task.test_groups, records)
            names, sizes = np.unique(groups[scored], return_counts=True)
            largest = np.sort(names[np.argsort(-sizes, kind="stable")[:_MOST_GROUPS]])
            members = {str(name): scored & (groups == name) for name in largest}
            metrics["groups"] = {name: _metrics(task, found.select(rows)) for name, rows in members.items()}
    if notes := [*task.internal.get("notes", ()), *_too_good(task, metrics), *_too_poor(task, metrics)]:
        metrics["notes"] = notes
    return _finite(metrics)


def _too_good(task: Task, metrics: Metrics) -> list[str]:
    """An export often holds a column that was filled in from the outcome."""
    measure = next((name for name in ("auc", "r2", "accuracy") if metrics.get(name) is not None), None)
    if measure is None or not is_of_table(task.description) or metrics["majority_baseline"] == 1:
        return []
    if metrics[measure] < _NEARLY_PERFECT or metrics["examples"] < _FEWEST_TO_JUDGE:
        return []
    return ["The model is nearly perfect. If a column is known only after the outcome, leave it out with --drop."]


def _too_poor(task: Task, metrics: Metrics) -> list[str]:
    """Calibration cannot tell if the test rows differ from the training rows, or if the run was not calibrated."""
    skill = metrics.get("r2")
    if metrics.get("brier") is not None and 0 < metrics["positive_share"] < 1:
        skill = 1 - metrics["brier"] / (metrics["positive_share"] * (1 - metrics["positive_share"]))
    if skill is None or not is_of_table(task.description):
        return []
    if skill >= _CLEARLY_WORSE or metrics["examples"] < _FEWEST_TO_JUDGE:
        return []
    return ["On the test rows, the model's squared error is larger than that of predicting their mean."]


def _scored(task: Task, model: nn.Module, records: Records, device: torch.device) -> _Scored | None:
    """Every record's result, in order, or None if the model is neither a classifier nor a table's regression."""
    # A task file's description is its own, and may use the same keys for other things.
    description = task.description if is_of_table(task.description) else {}
    regression = is_regression(description)
    scored = None
    for indices in torch.arange(len(records)).split(_BATCH_SIZE):
        for group in records.groups(indices):
            batch = group.batch(device)
            found = (model(batch[0]), batch[1]) if regression else class_scores(model, batch, task.scores)
            if found is None:
                return None
            part = _scored_batch(description, found[0].cpu().double(), found[1].cpu())
            # Small arrays that were kept for each batch would pin the freed memory of its scores.
            if scored is None:
                scored = _Scored._make(None if each is None else np.empty(len(records), each.dtype) for each in part)
            for column, values in zip(scored, part, strict=True):
                if column is not None:
                    column[indices[group.positions].numpy()] = values
    return scored


def _scored_batch(description: Mapping[str, Any], outputs: Tensor, labels: Tensor) -> _Scored:
    probabilities, decisions, values = interpret(description, outputs)
    if values is not None:
        return _Scored(labels.numpy(), values)
    assert probabilities is not None
    assert decisions is not None
    scored = _Scored(labels.long().numpy(), np.where(outputs.isnan().any(1), -1, decisions))
    if outputs.shape[1] != 2:
        return scored
    return scored._replace(margins=(outputs[:, 1] - outputs[:, 0]).numpy(), probabilities=probabilities[:, 1])


def _metrics(task: Task, scored: _Scored) -> Metrics:
    truth = scored.labels
    if not len(truth):
        return {"examples": 0}
    metrics: Metrics = {"examples": len(truth)}
    with np.errstate(divide="ignore", invalid="ignore"):
        if is_regression(task.description):
            values = unstandardised(task.description, torch.from_numpy(truth))
            return _finite(metrics | _regression(scored.predictions, values))
        metrics["accuracy"] = np.mean(scored.predictions == truth)
        metrics["majority_baseline"] = np.bincount(truth).max() / len(truth)
        if scored.margins is not None and scored.probabilities is not None:
            metrics |= _ranking(scored.margins, truth == 1)
            metrics |= _detection(scored.probabilities, scored.predictions == 1, truth == 1)
    return _finite(metrics)


def _regression(values: np.ndarray, truth: np.ndarray) -> Metrics:
    """The baselines predict the test data's own mean."""
    errors, spread = values - truth, truth - truth.mean()
    return {
        "rmse": np.sqrt(np.mean(errors**2)),
        "mae": np.abs(errors).mean(),
        "r2": 1 - (errors @ errors) / (spread @ spread),
        "mean_baseline_rmse": spread.std(),
        "mean_baseline_mae": np.abs(spread).mean(),
    }


def _ranking(margins: np.ndarray, positive: np.ndarray) -> Metrics:
    """AUC is the chance that a positive outranks a negative, ties counting half."""
    if np.isnan(margins).any() or positive.all() or not positive.any():
        return {"auc": None, "average_precision": None}
    negatives, positives = np.sort(margins[~positive]), np.sort(margins[positive])
    below, not_above = (np.searchsorted(negatives, positives, side) for side in ("left", "right"))
    found = len(positives) - np.searchsorted(positives, positives)
    return {
        "auc": np.mean(below + not_above) / (2 * len(negatives)),
        "average_precision": np.mean(found / (found + len(negatives) - below)),
    }


def _detection(chances: np.ndarray, decided: np.ndarray, positive: np.ndarray) -> Metrics:
    hits = np.sum(decided & positive)
    return {
        "recall": hits / positive.sum(),
        "precision": hits / decided.sum(),
        "positive_share": positive.mean(),
        "mean_probability": chances.mean(),
        "brier": np.mean((chances - positive) ** 2),
    }


def _finite(metrics: Metrics) -> Metrics:
    return {
        name: (float(value) if math.isfinite(value) else None) if isinstance(value, float) else value
        for name, value in metrics.items()
    }
