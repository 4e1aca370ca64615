"""The loop over test data and the exact metrics, against scikit-learn."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve
from torch import nn

from hushgrad.data.records import as_records
from hushgrad.evaluation.exact import Scores, calibration_table, score_examples, summarise


class SumOverTime(nn.Module):
    """A classifier of sequences of any length."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 4)
        self.dropout = nn.Dropout(0.5)

    def forward(self, sequences):
        return self.dropout(self.linear(sequences.sum(1)))


def mean_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def test_examples_of_different_lengths_are_scored_in_their_own_order_and_in_evaluation_mode():
    torch.manual_seed(0)
    model = SumOverTime()
    examples = [(torch.randn(1 + index % 3, 3), torch.tensor(index % 4)) for index in range(300)]
    task = SimpleNamespace(loss=mean_loss, scores=None, measure=None)
    scores = score_examples(task, model, as_records(examples))

    outputs = torch.stack([model.linear(sequence.sum(0)) for sequence, _ in examples])
    labels = torch.arange(300) % 4
    assert scores.loss.tolist() == pytest.approx(F.cross_entropy(outputs, labels, reduction="none").tolist(), abs=1e-5)
    assert scores.right.tolist() == (outputs.argmax(1) == labels).tolist()
    assert scores.log_probabilities is None
    assert model.training


def test_the_metrics_of_two_classes_are_scikit_learns_when_margins_tie():
    random = np.random.default_rng(0)
    labels = random.integers(2, size=500)
    margins = (labels + random.normal(size=500)).round(1)
    probabilities = 1 / (1 + np.exp(-margins))
    decisions = (margins > 0.5).astype(int)
    scores = Scores(np.zeros(500), labels=labels, predictions=decisions, margins=margins, probabilities=probabilities)
    expected = {
        "auc": reference.roc_auc_score(labels, margins),
        "average_precision": reference.average_precision_score(labels, margins),
        "recall": reference.recall_score(labels, decisions),
        "precision": reference.precision_score(labels, decisions),
        "brier": reference.brier_score_loss(labels, probabilities),
    }
    found = summarise(scores)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_weighted_metrics_are_scikit_learns():
    draws = np.random.default_rng(0)
    labels = draws.integers(2, size=500)
    margins = (draws.normal(size=500) + labels).round(1)
    weights = 1 / draws.integers(1, 6, 500)
    probabilities = 1 / (1 + np.exp(-margins))
    decisions = (margins > 0).astype(int)
    scores = Scores(margins, labels=labels, predictions=decisions, margins=margins, probabilities=probabilities)
    found = summarise(scores, weights) | summarise(Scores(margins, targets=labels * 1.0, predictions=margins), weights)
    expected = {
        "auc": (reference.roc_auc_score, margins),
        "average_precision": (reference.average_precision_score, margins),
        "accuracy": (reference.accuracy_score, decisions),
        "recall": (reference.recall_score, decisions),
        "precision": (reference.precision_score, decisions),
        "brier": (reference.brier_score_loss, probabilities),
        "r2": (reference.r2_score, margins),
        "mae": (reference.mean_absolute_error, margins),
    }
    for name, (metric, given) in expected.items():
        assert found[name] == pytest.approx(metric(labels, given, sample_weight=weights)), name


def test_the_calibration_table_is_scikit_learns_curve():
    draws = np.random.default_rng(0)
    probabilities = draws.random(2000)
    labels = (draws.random(2000) < probabilities**2).astype(int)
    table = calibration_table(Scores(probabilities, labels=labels, probabilities=probabilities), np.ones(2000))
    observed, predicted = calibration_curve(labels, probabilities, n_bins=10, strategy="quantile")
    assert [band["observed"] for band in table] == pytest.approx(observed)
    assert [band["predicted"] for band in table] == pytest.approx(predicted)
