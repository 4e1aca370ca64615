"""Exact evaluation of a model for each example, and the measures of quality that follow from it.

A measure gives a value for each example, whose mean is the measure. AUC and R² are not means over examples. Each
example's value is then the whole figure plus that example's influence on it, so that the usual intervals hold: for
AUC they are DeLong's.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.errors import ModelError
from hushgrad.gradients.records import Group, Records
from hushgrad.mechanism.statistics import evaluation_mode
from hushgrad.tasks import Task
from hushgrad.training.metrics import class_scores, is_correct

MAX_GROUPS = 100
_BATCH_SIZE = 256

# With fewer examples of a class, or against it, an AUC's interval would be far too narrow.
_MIN_EXAMPLES = 5


class Scores(NamedTuple):
    """A model's exact results, with a row for each example.

    Attributes:
        loss: The task's loss.
        right: 1 where the predicted class is the label, and otherwise 0. Only a classifier has it.
        labels: The true class. Only a classifier has it.
        outputs: If the task's measure needs them, log probabilities, or the prediction and the target.
    """

    loss: np.ndarray
    right: np.ndarray | None = None
    labels: np.ndarray | None = None
    outputs: np.ndarray | None = None

    @property
    def labelled(self) -> np.ndarray:
        """A mask of the examples with a usable target. A table's row without one has a negative label, or NaN."""
        if self.labels is not None:
            return self.labels >= 0
        return np.ones(len(self.loss), bool) if self.outputs is None else ~np.isnan(self.outputs[:, 1])

    def of(self, rows: np.ndarray) -> "Scores":
        """Return the scores of the examples that `rows` selects."""
        return Scores._make(None if values is None else values[rows] for values in self)


class RecordSubset(Records):
    """The examples of `records` at the given rows, without a copy."""

    def __init__(self, records: Records, rows: np.ndarray) -> None:
        # The engine screens this for state that carries between examples. Its rows are not those of the subset.
        self.source = records.source
        self._records = records
        self._rows = torch.from_numpy(rows)

    def __len__(self) -> int:
        return len(self._rows)

    def generators(self) -> list[Any]:
        """Return the generators that the underlying records draw from."""
        return self._records.generators()

    def groups(self, indices: Tensor) -> Iterable[Group]:
        """Return the examples at `indices`, in groups that can each be stacked into a batch."""
        return self._records.groups(self._rows[indices])


def score_examples(task: Task, model: nn.Module, records: Records) -> Scores:
    """Evaluate `model` on every example of `records`, without noise, and return the scores in the records' order."""
    device = next(model.parameters()).device
    positions = []
    parts = []
    with torch.no_grad(), evaluation_mode(model):
        for indices in torch.arange(len(records)).split(_BATCH_SIZE):
            for group in records.groups(indices):
                positions.append(indices[group.positions].numpy())
                parts.append(_score_group(task, model, group, device))
    if not parts:
        return Scores(np.zeros(0), np.zeros(0), np.zeros(0, np.int64), np.zeros((0, 2)))
    joined = [
        None if any(part is None for part in field) else np.concatenate(field) for field in zip(*parts, strict=True)
    ]
    return Scores._make(joined).of(np.concatenate(positions).argsort())


def class_predictions(task: Task, model: nn.Module, group: Group) -> tuple[Tensor, Tensor] | None:
    """Return the class scores and the labels of one group of examples, or None if the task is not a classifier."""
    with torch.no_grad(), evaluation_mode(model):
        return class_scores(model, group.batch(next(model.parameters()).device), task.scores)


def _losses(task: Task, model: nn.Module, group: Group, device: torch.device) -> np.ndarray:
    losses = task.loss(model, group.batch(device)).flatten()
    if len(losses) != len(group):
        # A loss that reduces its batch is exact, whatever the reduction, on batches of one.
        losses = torch.cat([task.loss(model, group[[index]].batch(device)).flatten() for index in range(len(group))])
    if len(losses) != len(group):
        raise ModelError(f"loss must return one value for each example, but gave {len(losses) // len(group)}.")
    return losses.cpu().double().numpy()


def _score_group(task: Task, model: nn.Module, group: Group, device: torch.device) -> Scores:
    loss = _losses(task, model, group, device)
    batch = group.batch(device)
    if task.measure == "r2":
        return Scores(loss, outputs=_predictions_and_targets(model, batch).numpy())
    if found := class_scores(model, batch, task.scores):
        scores, labels = (each.cpu() for each in found)
        outputs = scores.double().log_softmax(1).numpy() if task.measure == "auc" else None
        return Scores(loss, is_correct(scores, labels).double().numpy(), labels.long().numpy(), outputs)
    if task.measure in ("accuracy", "auc"):
        raise ModelError(
            f"The measure {task.measure!r} needs class scores. Give the task `scores`, or another measure."
        )
    return Scores(loss)


def _predictions_and_targets(model: nn.Module, batch: Any) -> Tensor:
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    pair = [model(batch[0]), batch[1]] if is_pair else []
    if not pair or not all(isinstance(each, Tensor) and each.ndim and each.numel() == len(each) for each in pair):
        raise ModelError("The measure 'r2' needs batches (x, y) with one number in y, and in model(x), for an example.")
    return torch.stack([each.flatten().cpu().double() for each in pair], 1)


@dataclass(frozen=True)
class QualityMeasure:
    """A measure of a model's quality: accuracy, AUC, R² or the loss.

    Attributes:
        key: Its name in results.
        name: Its name in a sentence.
        form: The format of its values.
        signed_values: Gives a value for each example, signed so that more is better. They are NaN if the examples
            cannot give the measure.
        chance: A model that learned nothing, in words, and its figure if that is the same on all data.
    """

    key: str
    name: str
    form: str
    signed_values: Callable[[Scores], np.ndarray]
    chance: tuple[str, float | None] = "", None

    @property
    def title(self) -> str:
        """The name with a capital letter."""
        return self.name[0].upper() + self.name[1:]

    def shown(self, value: float) -> str:
        """Return `value` as text, in this measure's format."""
        return format(value, self.form)

    def of(self, scores: Scores) -> float:
        """Return the measure over all the examples, with its usual sign."""
        mean = float(self.signed_values(scores).mean())
        return -mean if self is LOSS else mean


def _accuracy(scores: Scores) -> np.ndarray:
    assert scores.right is not None
    return scores.right


def _auc(scores: Scores) -> np.ndarray:
    """Return each example's value for the AUC. With several classes, that is the mean of the one-against-rest AUCs."""
    assert scores.outputs is not None
    labels = np.asarray(scores.labels)
    found = []
    for label, column in enumerate(scores.outputs.T):
        members = labels == label
        if _MIN_EXAMPLES <= members.sum() <= len(column) - _MIN_EXAMPLES:
            found.append(_auc_values(column, members))
    return np.mean(found, 0) if found else np.full(len(scores.loss), np.nan)


def _auc_values(margins: np.ndarray, positive: np.ndarray) -> np.ndarray:
    def outranked(own: np.ndarray, others: np.ndarray) -> np.ndarray:
        ordered = np.sort(others)
        return (np.searchsorted(ordered, own) + np.searchsorted(ordered, own, "right")) / (2 * len(others))

    placements = np.empty(len(margins))
    placements[positive] = outranked(margins[positive], margins[~positive])
    placements[~positive] = 1 - outranked(margins[~positive], margins[positive])
    auc = placements.mean()
    prevalence = positive.mean()
    return auc + (placements - auc) / np.where(positive, prevalence, 1 - prevalence)


def _r2(scores: Scores) -> np.ndarray:
    assert scores.outputs is not None
    predicted, truth = scores.outputs.T
    if len(truth) < _MIN_EXAMPLES or not np.ptp(truth):
        return np.full(len(truth), np.nan)
    errors = (predicted - truth) ** 2
    spread = (truth - truth.mean()) ** 2
    unexplained = errors.mean() / spread.mean()
    return 1 - unexplained - (errors - unexplained * spread) / spread.mean()


ACCURACY = QualityMeasure("accuracy", "accuracy", ".1%", _accuracy, ("always giving the commonest class", None))
AUC = QualityMeasure("auc", "AUC", ".3f", _auc, ("ranking at random", 0.5))
R2 = QualityMeasure("r2", "R²", ".3f", _r2, ("always giving the mean", 0.0))
LOSS = QualityMeasure("loss", "loss", ".4g", lambda scores: -scores.loss)
MEASURES = {measure.key: measure for measure in (ACCURACY, AUC, R2, LOSS)}


def measure_for(task: Task, scores: Scores) -> QualityMeasure:
    """Return the task's own measure, or the loss if these examples cannot give it."""
    measure = MEASURES[task.measure or ("loss" if scores.right is None else "accuracy")]
    return measure if len(scores.loss) and not np.isnan(measure.signed_values(scores)).any() else LOSS
