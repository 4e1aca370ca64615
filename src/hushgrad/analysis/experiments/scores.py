"""A model's exact figures for each example."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.errors import ModelError
from hushgrad.gradients.records import Group, Records
from hushgrad.mechanism.statistics import evaluation_mode
from hushgrad.tasks import Task
from hushgrad.training.metrics import class_scores, is_right

MOST_GROUPS = 100
_BATCH_SIZE = 256


class Scores(NamedTuple):
    """A value for each example. Only a classifier has `right` and `labels`.

    Attributes:
        outputs: Where the task's measure needs them: log probabilities, or the prediction and the true value.
    """

    loss: np.ndarray
    right: np.ndarray | None = None
    labels: np.ndarray | None = None
    outputs: np.ndarray | None = None

    @property
    def labelled(self) -> np.ndarray:
        """A table's row without a usable target has a negative label, or NaN."""
        if self.labels is not None:
            return self.labels >= 0
        return np.ones(len(self.loss), bool) if self.outputs is None else ~np.isnan(self.outputs[:, 1])

    def of(self, rows: np.ndarray) -> "Scores":
        return Scores._make(None if values is None else values[rows] for values in self)


class Rows(Records):
    """Some of the examples of other records."""

    def __init__(self, records: Records, rows: np.ndarray) -> None:
        self._records, self._rows = records, torch.from_numpy(rows)

    def __len__(self) -> int:
        return len(self._rows)

    def generators(self) -> list[Any]:
        return self._records.generators()

    def groups(self, indices: Tensor) -> Iterable[Group]:
        return self._records.groups(self._rows[indices])


def score_examples(task: Task, model: nn.Module, records: Records) -> Scores:
    device, places, parts = next(model.parameters()).device, [], []
    with torch.no_grad(), evaluation_mode(model):
        for indices in torch.arange(len(records)).split(_BATCH_SIZE):
            for group in records.groups(indices):
                places.append(indices[group.positions].numpy())
                parts.append([_losses(task, model, group, device), *_answers(task, model, group.batch(device))])
    if not parts:
        return Scores(np.zeros(0), np.zeros(0), np.zeros(0, np.int64), np.zeros((0, 2)))
    fields = (
        None if any(each is None for each in field) else np.concatenate(field) for field in zip(*parts, strict=True)
    )
    return Scores._make(fields).of(np.concatenate(places).argsort())


def _losses(task: Task, model: nn.Module, group: Group, device: torch.device) -> Any:
    losses = task.loss(model, group.batch(device)).flatten()
    if len(losses) != len(group):
        # A loss that reduces its batch is exact, whatever the reduction, on batches of one.
        losses = torch.cat([task.loss(model, group[[place]].batch(device)).flatten() for place in range(len(group))])
    if len(losses) != len(group):
        raise ModelError(f"loss must return one value for each example, but gave {len(losses) // len(group)}.")
    return losses.cpu().double().numpy()


def _answers(task: Task, model: nn.Module, batch: Any) -> tuple[Any, Any, Any]:
    """`right`, `labels` and `outputs`."""
    if task.measure == "r2":
        return None, None, _guesses_and_truth(model, batch).numpy()
    if found := class_scores(model, batch, task.scores):
        scores, labels = (each.cpu() for each in found)
        outputs = scores.double().log_softmax(1).numpy() if task.measure == "auc" else None
        return is_right(scores, labels).double().numpy(), labels.long().numpy(), outputs
    if task.measure in ("accuracy", "auc"):
        raise ModelError(
            f"The measure {task.measure!r} needs class scores. Give the task `scores`, or another measure."
        )
    return None, None, None


def _guesses_and_truth(model: nn.Module, batch: Any) -> Tensor:
    pair: list[Any] = [model(batch[0]), batch[1]] if isinstance(batch, tuple | list) and len(batch) == 2 else [None]
    if not all(isinstance(each, Tensor) and each.ndim and each.numel() == len(each) for each in pair):
        raise ModelError("The measure 'r2' needs batches (x, y) with one number in y, and in model(x), for an example.")
    return torch.stack([each.flatten().cpu().double() for each in pair], 1)
