"""The exact test metrics of a task's model, as its release would predict. No guarantee covers them."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch.nn.functional as F
from torch import nn

from hushgrad.aliases import Batch, JsonObject
from hushgrad.data import Population
from hushgrad.data.units import labels_of
from hushgrad.evaluation.exact import (
    Scores,
    calibration_table,
    finite_or_none,
    score_examples,
    summarise,
    valid_decisions,
)
from hushgrad.evaluation.metrics import DEFAULT_LOSS_LIMIT, class_scores
from hushgrad.tasks.perplexity import is_of_language, perplexity
from hushgrad.tasks.table_predictions import (
    Calibration,
    interpret,
    is_built_in,
    is_of_table,
    is_regression,
    unstandardised,
)
from hushgrad.tasks.task import Task

_ALWAYS_REPORTED = ("examples", "loss", "accuracy", "majority_baseline", "auc")
_MAX_GROUPS = 30
_NOTICEABLE_LOSS = 5e-4

_MIN_EXAMPLES_FOR_NOTES = 100
_NEARLY_PERFECT = 0.995
_ROUND_OFF = 1e-9
# An R2 below this, on enough rows, is clearly worse than the mean's.
_CLEARLY_WORSE = -0.05

Metrics = JsonObject


def evaluate(task: Task, model: nn.Module) -> Metrics:
    """Return the loss on the task's test data, and the metrics of a classifier or of a table's regression.

    They are the figures that a private evaluation estimates. So each unit counts once, with the mean of its examples,
    and a built-in model's loss is that of its calibrated predictions. `bounded_loss` is given where holding each
    example's loss within 0 and 5, as a private evaluation must, changes the mean.

    A metric that is not finite is None. Rows without a usable label are counted as `unscored`. `calibration` sets
    predictions beside outcomes, `groups` has the metrics of the 30 largest of the task's groups, and `notes` has
    remarks on the source and the result.

    `model` sees the test data unprotected, so pass a copy of one that is to be released.
    """
    population = Population(task.test, task.test_units)
    records = population.records
    scores = score_examples(task, model, records, partial(_score_as_released, task))
    labelled = scores.labelled
    scores = scores.of(labelled)
    owners = population.unit_of_each[labelled]
    weights = 1 / np.bincount(owners)[owners]
    metrics: Metrics = dict.fromkeys(_ALWAYS_REPORTED) | summarise(scores, weights) | _losses(scores.loss, weights)
    if task.test_units is not None:
        metrics["units"] = len(np.unique(owners))
    calibration = calibration_table(scores, weights)
    if calibration:
        metrics["calibration"] = calibration
    if not labelled.all():
        metrics["unscored"] = len(records) - metrics["examples"]
    is_language = is_of_language(task.description)
    if is_language:
        metrics["perplexity"] = perplexity(metrics["loss"])
        metrics.pop("bounded_loss", None)  # A language model's private evaluation has a limit of its own.
    if task.test_groups is not None and (scores.predictions is not None or is_language):
        groups = labels_of("test_groups", task.test_groups, records)
        metrics_of = _perplexity_of if is_language else summarise
        metrics["groups"] = _metrics_by_group(scores, weights, groups[labelled], metrics_of)
    notes = list(task.internal.get("notes", ()))
    if is_of_table(task.description) and metrics["examples"] >= _MIN_EXAMPLES_FOR_NOTES:
        notes += _notes_on_quality(metrics)
    if notes:
        metrics["notes"] = notes
    return metrics


def _losses(losses: np.ndarray, weights: np.ndarray) -> Metrics:
    if not len(losses):
        return {}
    with np.errstate(invalid="ignore"):
        loss = np.average(losses, weights=weights)
    bounded = float(np.average(losses.clip(0, DEFAULT_LOSS_LIMIT), weights=weights))
    differs = abs(loss - bounded) > _NOTICEABLE_LOSS
    return {"loss": finite_or_none(loss), **({"bounded_loss": bounded} if differs else {})}


def _score_as_released(task: Task, model: nn.Module, batch: Batch, loss: np.ndarray) -> Scores:
    """Return a batch's scores, after a built-in model's calibration and decision threshold, in its target's units."""
    description = task.description if is_built_in(task.description) else {}
    if is_regression(description):
        values = interpret(description, model(batch[0])).values
        targets = unstandardised(description, batch[1])
        loss = ((values - targets) / description["encoding"]["deviation"]) ** 2 / 2
        return Scores(loss, targets=targets, predictions=values)
    found = class_scores(model, batch, task.scores)
    if found is None:
        return Scores(loss)
    outputs = found[0].cpu().double()
    labels = found[1].cpu().long()
    if description:
        # Training may have weighted the classes, which the release's probabilities do not.
        calibrated = Calibration(**description.get("calibration", {})).applied(outputs)
        loss = F.cross_entropy(calibrated, labels, reduction="none").numpy()
    probabilities, decisions, _ = interpret(description, outputs)
    assert probabilities is not None
    assert decisions is not None
    scores = Scores(loss, labels=labels.numpy(), predictions=valid_decisions(decisions, outputs))
    if outputs.shape[1] != 2:
        return scores._replace(confidences=probabilities.max(1))
    return scores._replace(margins=(outputs[:, 1] - outputs[:, 0]).numpy(), probabilities=probabilities[:, 1])


def _perplexity_of(scores: Scores, weights: np.ndarray) -> Metrics:
    return {"examples": len(scores.loss), "perplexity": perplexity(_losses(scores.loss, weights)["loss"])}


def _metrics_by_group(
    scores: Scores, weights: np.ndarray, groups: np.ndarray, metrics_of: Callable[[Scores, np.ndarray], Metrics]
) -> dict[str, Metrics]:
    names, sizes = np.unique(groups, return_counts=True)
    largest = names[np.argsort(-sizes, kind="stable")[:_MAX_GROUPS]]
    return {str(name): metrics_of(scores.of(groups == name), weights[groups == name]) for name in np.sort(largest)}


def _notes_on_quality(metrics: Metrics) -> list[str]:
    notes = []
    if _is_nearly_perfect(metrics):
        # An export often holds a column that was filled in from the outcome.
        notes.append(
            "The model is nearly perfect. If a column is known only after the outcome, leave it out with --drop."
        )
    if _is_worse_than_the_mean(metrics):
        # Calibration cannot tell if the test rows differ from the training rows, or if the run was not calibrated.
        notes.append("On the test rows, the model's squared error is larger than that of predicting their mean.")
    return notes


def _is_nearly_perfect(metrics: Metrics) -> bool:
    known = [metrics[name] for name in ("auc", "r2", "accuracy") if metrics.get(name) is not None]
    return bool(known) and known[0] >= _NEARLY_PERFECT and (metrics["majority_baseline"] or 0) < 1 - _ROUND_OFF


def _is_worse_than_the_mean(metrics: Metrics) -> bool:
    skill = metrics.get("r2")
    if metrics.get("brier") is not None and 0 < metrics["positive_share"] < 1:
        prevalence = metrics["positive_share"]
        skill = 1 - metrics["brier"] / (prevalence * (1 - prevalence))
    return skill is not None and skill < _CLEARLY_WORSE
