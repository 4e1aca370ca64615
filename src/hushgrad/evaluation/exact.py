"""Exact evaluation: the one loop over test data, and the metrics that follow from its results.

Nothing here adds noise, so no guarantee covers any of it. Training's test metrics and the analyses both use it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.aliases import Batch
from hushgrad.data.records import Group, Records
from hushgrad.errors import ModelError
from hushgrad.evaluation.metrics import MetricFunction, ScoreFunction, class_scores
from hushgrad.mechanism.statistics import evaluation_mode

_BATCH_SIZE = 256
_NO_CLASS = -1
_MIN_EXAMPLES_FOR_BANDS = {10: 1000, 5: 100}


class EvaluatedTask(Protocol):
    """The fields of an `hg.Task` that exact evaluation reads."""

    @property
    def loss(self) -> MetricFunction: ...

    @property
    def scores(self) -> ScoreFunction | None: ...

    @property
    def measure(self) -> str | None: ...


class Scores(NamedTuple):
    """A model's exact results, with a row for each example. What does not apply, or is not needed, is None.

    Attributes:
        loss: The task's loss.
        labels: A classifier's true class.
        targets: A regression's true number.
        predictions: The class decided on, which is -1 if a score is NaN; or the number predicted.
        margins: The second of two classes' score, less the first's.
        probabilities: The probability of the second of two classes.
        confidences: Among more classes, the probability of the one that is decided on.
        log_probabilities: A column for each class. It is the one field that grows with the number of classes, and is
            kept only for an analysis whose measure is the AUC.
    """

    loss: np.ndarray
    labels: np.ndarray | None = None
    targets: np.ndarray | None = None
    predictions: np.ndarray | None = None
    margins: np.ndarray | None = None
    probabilities: np.ndarray | None = None
    confidences: np.ndarray | None = None
    log_probabilities: np.ndarray | None = None

    @property
    def right(self) -> np.ndarray | None:
        """1 where the class decided on is the label and 0 elsewhere, or None unless the model is a classifier."""
        if self.labels is None or self.predictions is None:
            return None
        return ((self.predictions == self.labels) & self.labelled).astype(float)

    @property
    def labelled(self) -> np.ndarray:
        """A mask of the examples with a usable target. A table's row without one has a negative label, or NaN."""
        if self.labels is not None:
            return self.labels >= 0
        if self.targets is not None:
            return ~np.isnan(self.targets)
        return np.ones(len(self.loss), bool)

    def of(self, rows: np.ndarray) -> "Scores":
        """Return the scores of the examples that `rows` selects."""
        return Scores._make(None if values is None else values[rows] for values in self)


BatchScorer = Callable[[nn.Module, Batch, np.ndarray], Scores]
"""Takes the model, a batch and that batch's losses, and returns the batch's `Scores`."""


def score_examples(
    task: EvaluatedTask, model: nn.Module, records: Records, score_batch: BatchScorer | None = None
) -> Scores:
    """Run `model` in evaluation mode on every example, and return the scores in the order of `records`.

    Each batch's outputs are reduced before the next is read. The model's modes are put back, but nothing guards its
    other state from the data, so pass a copy of a model that is to be released.

    Args:
        task: Gives the loss, and says how to read the model's outputs.
        model: The model to evaluate.
        records: The examples.
        score_batch: Reads the predictions from a batch. By default it keeps what the task's measure needs.

    Raises:
        ModelError: If the loss does not give one value for each example, or the model cannot give the task's measure.
    """
    score_batch = score_batch or partial(_score_for_measure, task)
    device = _device_of(model)
    scores = None
    with torch.no_grad(), evaluation_mode(model):
        for indices in torch.arange(len(records)).split(_BATCH_SIZE):
            for group in records.groups(indices):
                loss = _losses(task, model, group, device)
                only_loss = scores is not None and scores.predictions is None
                part = Scores(loss) if only_loss else score_batch(model, group.batch(device), loss)
                if scores is None:
                    # Small arrays that were kept for each batch would pin the freed memory of its outputs.
                    scores = _allocated_like(part, len(records))
                elif part.predictions is None:
                    scores = Scores(scores.loss)
                rows = indices[group.positions].numpy()
                for column, values in zip(scores, part, strict=True):
                    if column is not None:
                        column[rows] = values
    if scores is None:
        return Scores(np.zeros(0), labels=np.zeros(0, np.int64), predictions=np.zeros(0, np.int64))
    return scores


def class_predictions(task: EvaluatedTask, model: nn.Module, group: Group) -> tuple[Tensor, Tensor] | None:
    """Return the class scores and the labels of one group of examples, or None if the task is not a classifier."""
    with torch.no_grad(), evaluation_mode(model):
        return class_scores(model, group.batch(_device_of(model)), task.scores)


def valid_decisions(decisions: np.ndarray, outputs: Tensor) -> np.ndarray:
    """Return the classes decided on, with -1 where a row of `outputs` has a NaN: a broken model is never right."""
    return np.where(outputs.isnan().any(1).numpy(), _NO_CLASS, decisions)


def _device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def _allocated_like(part: Scores, rows: int) -> Scores:
    return Scores._make(None if each is None else np.empty((rows, *each.shape[1:]), each.dtype) for each in part)


def _losses(task: EvaluatedTask, model: nn.Module, group: Group, device: torch.device) -> np.ndarray:
    losses = task.loss(model, group.batch(device)).flatten()
    if len(losses) != len(group):
        # A loss that reduces its batch is exact, whatever the reduction, on batches of one.
        losses = torch.cat([task.loss(model, group[[index]].batch(device)).flatten() for index in range(len(group))])
    if len(losses) != len(group):
        raise ModelError(f"loss must return one value for each example, but gave {len(losses) // len(group)}.")
    return losses.cpu().double().numpy()


def _score_for_measure(task: EvaluatedTask, model: nn.Module, batch: Batch, loss: np.ndarray) -> Scores:
    if task.measure == "r2":
        return _score_regression(model, batch, loss)
    found = class_scores(model, batch, task.scores)
    if found is None:
        if task.measure in ("accuracy", "auc"):
            raise ModelError(
                f"The measure {task.measure!r} needs class scores. Give the task `scores`, or another measure."
            )
        return Scores(loss)
    outputs = found[0].cpu()
    return Scores(
        loss,
        labels=found[1].cpu().long().numpy(),
        predictions=valid_decisions(outputs.argmax(1).numpy(), outputs),
        log_probabilities=outputs.double().log_softmax(1).numpy() if task.measure == "auc" else None,
    )


def _score_regression(model: nn.Module, batch: Batch, loss: np.ndarray) -> Scores:
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    pair = [model(batch[0]), batch[1]] if is_pair else []
    if not pair or not all(isinstance(each, Tensor) and each.ndim and each.numel() == len(each) for each in pair):
        raise ModelError("The measure 'r2' needs batches (x, y) with one number in y, and in model(x), for an example.")
    predictions, targets = (each.flatten().cpu().double().numpy() for each in pair)
    return Scores(loss, targets=targets, predictions=predictions)


def summarise(scores: Scores, weights: np.ndarray | None = None) -> dict[str, float | None]:
    """Return the count of `examples`, and a classifier's or a regression's metrics by name.

    Every example must be labelled, and counts by its weight. A metric that these examples cannot give, or that is not
    finite, is None.
    """
    metrics: dict[str, float] = {}
    if len(scores.loss) and scores.predictions is not None:
        weights = np.ones(len(scores.loss)) if weights is None else weights
        with np.errstate(divide="ignore", invalid="ignore"):
            if scores.targets is not None:
                metrics = _regression_metrics(scores.predictions, scores.targets, weights)
            elif scores.labels is not None:
                metrics = _classification_metrics(scores.predictions, scores.labels, weights)
                if scores.margins is not None and scores.probabilities is not None:
                    positive = scores.labels == 1
                    metrics |= _ranking_metrics(scores.margins, positive, weights)
                    metrics |= _detection_metrics(scores.probabilities, scores.predictions == 1, positive, weights)
    return {"examples": len(scores.loss), **{name: finite_or_none(value) for name, value in metrics.items()}}


def calibration_table(scores: Scores, weights: np.ndarray) -> list[dict[str, float]]:
    """Return the mean prediction beside the mean outcome, in ten bands of equal weight, or five on little data.

    The prediction is a regression's value, the probability of the second of two classes, or among more classes the
    probability that the decision is right. Equal predictions share a band. Too few examples give no bands.
    """
    observed: np.ndarray | None
    if scores.targets is not None:
        predicted, observed = scores.predictions, scores.targets
    elif scores.probabilities is not None:
        predicted, observed = scores.probabilities, np.asarray(scores.labels == 1)
    else:
        predicted, observed = scores.confidences, scores.right
    count = next((count for count, least in _MIN_EXAMPLES_FOR_BANDS.items() if len(scores.loss) >= least), 0)
    if predicted is None or observed is None or not count or not np.isfinite(predicted).all():
        return []
    band_of_each = np.floor(count * _weight_below(predicted, predicted, weights, "left") / weights.sum() + 1e-9)
    return [
        {
            "low": float(predicted[inside].min()),
            "high": float(predicted[inside].max()),
            "examples": int(inside.sum()),
            "predicted": float(np.average(predicted[inside], weights=weights[inside])),
            "observed": float(np.average(observed[inside], weights=weights[inside])),
        }
        for inside in (band_of_each == band for band in np.unique(band_of_each))
    ]


def finite_or_none(value: float) -> float | None:
    """Return `value` as JSON can hold it: a plain float, or None for NaN and infinities."""
    return float(value) if math.isfinite(value) else None


def _regression_metrics(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """Return the errors of the predictions, and of a baseline that predicts the test data's own mean."""
    mean = partial(np.average, weights=weights)
    errors = predictions - targets
    baseline_errors = targets - mean(targets)
    return {
        "rmse": np.sqrt(mean(errors**2)),
        "mae": mean(np.abs(errors)),
        "r2": 1 - mean(errors**2) / mean(baseline_errors**2),
        "mean_baseline_rmse": np.sqrt(mean(baseline_errors**2)),
        "mean_baseline_mae": mean(np.abs(baseline_errors)),
    }


def _classification_metrics(decisions: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    return {
        "accuracy": np.average(decisions == labels, weights=weights),
        "majority_baseline": np.bincount(labels, weights).max() / weights.sum(),
    }


def _ranking_metrics(margins: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    if np.isnan(margins).any() or positive.all() or not positive.any():
        return {"auc": math.nan, "average_precision": math.nan}
    # Each positive's margin is taken in turn as the decision threshold.
    thresholds = margins[positive]
    positives = margins[positive], weights[positive]
    negatives = margins[~positive], weights[~positive]
    true_positives = weights[positive].sum() - _weight_below(thresholds, *positives, "left")
    false_positives = weights[~positive].sum() - _weight_below(thresholds, *negatives, "left")
    outranked = _outranked_count(thresholds, *negatives) / weights[~positive].sum()
    return {
        "auc": np.average(outranked, weights=weights[positive]),
        "average_precision": np.average(true_positives / (true_positives + false_positives), weights=weights[positive]),
    }


def _detection_metrics(
    probabilities: np.ndarray, flagged: np.ndarray, positive: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    true_positives = weights[flagged & positive].sum()
    return {
        "recall": true_positives / weights[positive].sum(),
        "precision": true_positives / weights[flagged].sum(),
        "positive_share": np.average(positive, weights=weights),
        "mean_probability": np.average(probabilities, weights=weights),
        "brier": np.average((probabilities - positive) ** 2, weights=weights),
    }


def auc(margins: np.ndarray, positive: np.ndarray) -> float:
    """Return the probability that a positive outranks a negative, ties counting half. Both classes must occur."""
    negatives = margins[~positive]
    return _outranked_count(margins[positive], negatives).mean() / len(negatives)


def auc_influences(margins: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Return each example's influence on the AUC. Their mean is zero, and its standard error is DeLong's."""
    positives = margins[positive]
    negatives = margins[~positive]
    placements = np.empty(len(margins))
    placements[positive] = _outranked_count(positives, negatives) / len(negatives)
    placements[~positive] = 1 - _outranked_count(negatives, positives) / len(positives)
    prevalence = positive.mean()
    return (placements - placements.mean()) / np.where(positive, prevalence, 1 - prevalence)


def _outranked_count(values: np.ndarray, others: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return how many of `others` lie below each of `values`, ties counting half. Each counts by its weight."""
    weights = np.ones(len(others)) if weights is None else weights
    return (_weight_below(values, others, weights, "left") + _weight_below(values, others, weights, "right")) / 2


def _weight_below(
    values: np.ndarray, others: np.ndarray, weights: np.ndarray, side: Literal["left", "right"]
) -> np.ndarray:
    """Return the total weight of the `others` below each of `values`. The side "right" includes those that equal it."""
    order = np.argsort(others)
    return np.append(0, weights[order].cumsum())[np.searchsorted(others[order], values, side)]


def r2(predictions: np.ndarray, targets: np.ndarray) -> float:
    """Return the fraction of the targets' variance that the predictions explain."""
    errors = predictions - targets
    baseline_errors = targets - targets.mean()
    return 1 - (errors @ errors) / (baseline_errors @ baseline_errors)


def r2_influences(predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each example's influence on R². Their mean is zero, and its standard error is that of R²."""
    squared_errors = (predictions - targets) ** 2
    baseline_squared_errors = (targets - targets.mean()) ** 2
    unexplained = 1 - r2(predictions, targets)
    return (unexplained * baseline_squared_errors - squared_errors) / baseline_squared_errors.mean()
