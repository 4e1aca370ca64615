"""Exact metrics on test data. No guarantee covers them."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad.gradients.records import as_records
from hushgrad.tasks.task import Task
from hushgrad.training.metrics import class_scores, is_right

_BATCH_SIZE = 256

Metrics = dict[str, float | None]


@torch.no_grad()
def evaluate(task: Task, model: nn.Module) -> Metrics:
    """Loss, and for a classifier accuracy, the majority baseline and, with two classes, AUC.

    A metric that does not apply or is not finite is None. `model` is left in evaluation mode and sees the
    test data unprotected, so pass a copy of one that is to be released.
    """
    model.eval()
    records = as_records(task.test)
    device = next(model.parameters()).device

    def losses(size: int) -> Tensor:
        return torch.cat([task.loss(model, batch).flatten() for batch in records.batches(size, device)])

    each = losses(_BATCH_SIZE)
    if len(each) != len(records):
        # A loss that reduces its batch is exact, whatever the reduction, on batches of one.
        each = losses(1)
    metrics = {"examples": len(records), "loss": each.cpu().double().mean().item()}
    if scored := _scores_and_labels(task, model, records.batches(_BATCH_SIZE, device)):
        metrics |= _classification_metrics(*scored)
    finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
    return {name: finite.get(name) for name in ("examples", "loss", "accuracy", "majority_baseline", "auc")}


def _scores_and_labels(task: Task, model: nn.Module, batches: Iterable[Any]) -> tuple[Tensor, Tensor] | None:
    parts = []
    for batch in batches:
        if (found := class_scores(model, batch, task.scores)) is None:
            return None
        parts.append((found[0].cpu().double(), found[1].cpu().long()))
    return torch.cat([scores for scores, _ in parts]), torch.cat([labels for _, labels in parts])


def _classification_metrics(scores: Tensor, labels: Tensor) -> dict[str, float]:
    metrics = {
        "accuracy": is_right(scores, labels).double().mean().item(),
        "majority_baseline": labels.unique(return_counts=True)[1].max().item() / len(labels),
    }
    if scores.shape[1] == 2:
        metrics["auc"] = _auc(scores[:, 1] - scores[:, 0], labels == 1)
    return metrics


def _auc(margins: Tensor, positive: Tensor) -> float:
    """The chance that a positive outranks a negative, ties counting half. NaN if either is absent."""
    if margins.isnan().any():
        return math.nan
    negatives, positives = margins[~positive].sort().values, margins[positive]
    outranked = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return (outranked.double().mean() / (2 * len(negatives))).item()
