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
    """A value for each example. Only a classifier has the last two."""

    loss: np.ndarray
    right: np.ndarray | None = None
    labels: np.ndarray | None = None

    @property
    def merit(self) -> np.ndarray:
        """What the study measures, signed so that more is better."""
        return -self.loss if self.right is None else self.right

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
    with torch.no_grad(), evaluation_mode(model):
        table = _table(task, model, records)
    return Scores(table[0]) if np.isnan(table[1]).any() else Scores(table[0], table[1], table[2].astype(np.int64))


def _table(task: Task, model: nn.Module, records: Records) -> np.ndarray:
    """A row for each field of `Scores`, with NaN where there are no class scores."""
    device = next(model.parameters()).device
    table = np.full((3, len(records)), np.nan)
    for indices in torch.arange(len(records)).split(_BATCH_SIZE):
        for group in records.groups(indices):
            rows, losses = indices[group.positions].numpy(), task.loss(model, group.batch(device)).flatten()
            if len(losses) != len(group):
                # A loss that reduces its batch is exact, whatever the reduction, on batches of one.
                alone = (task.loss(model, group[[place]].batch(device)).flatten() for place in range(len(group)))
                losses = torch.cat(list(alone))
            if len(losses) != len(group):
                raise ModelError(f"loss must return one value for each example, but gave {len(losses) // len(group)}.")
            table[0, rows] = losses.cpu().double()
            if scored := class_scores(model, group.batch(device), task.scores):
                table[1, rows], table[2, rows] = is_right(*scored).cpu(), scored[1].cpu()
    return table
