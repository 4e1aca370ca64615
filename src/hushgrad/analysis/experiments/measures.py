"""The measures of quality that the analyses report, from a model's exact scores.

A measure gives a value for each example, whose mean is the measure. AUC and R² are not means over examples. Each
example's value is then the whole figure plus that example's influence on it, so that the usual intervals hold: for
AUC they are DeLong's.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hushgrad.data.records import Group, Records
from hushgrad.evaluation.exact import Scores, auc, auc_influences, class_predictions, r2, r2_influences, score_examples  # noqa: F401
from hushgrad.randomness.generators import RandomGenerator
from hushgrad.tasks import Task

MAX_GROUPS = 100

# With fewer examples of a class, or against it, an AUC's interval would be far too narrow.
_MIN_EXAMPLES = 5


class RecordSubset(Records):
    """The examples of `records` at the given rows, without a copy."""

    def __init__(self, records: Records, rows: np.ndarray) -> None:
        # The engine screens this for state that carries between examples. Its rows are not those of the subset.
        self.source = records.source
        self.one_shape = records.one_shape
        self._records = records
        self._rows = torch.from_numpy(rows)

    def __len__(self) -> int:
        return len(self._rows)

    def generators(self) -> list[RandomGenerator]:
        """Return the generators that the underlying records draw from."""
        return self._records.generators()

    def groups(self, indices: Tensor) -> Iterable[Group]:
        """Return the examples at `indices`, in groups that can each be stacked into a batch."""
        return self._records.groups(self._rows[indices])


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
    assert scores.log_probabilities is not None
    labels = np.asarray(scores.labels)
    found = []
    for label, column in enumerate(scores.log_probabilities.T):
        members = labels == label
        if _MIN_EXAMPLES <= members.sum() <= len(column) - _MIN_EXAMPLES:
            found.append(auc(column, members) + auc_influences(column, members))
    return np.mean(found, 0) if found else np.full(len(scores.loss), np.nan)


def _r2(scores: Scores) -> np.ndarray:
    assert scores.predictions is not None
    assert scores.targets is not None
    if len(scores.targets) < _MIN_EXAMPLES or not np.ptp(scores.targets):
        return np.full(len(scores.targets), np.nan)
    return r2(scores.predictions, scores.targets) + r2_influences(scores.predictions, scores.targets)


ACCURACY = QualityMeasure("accuracy", "accuracy", ".1%", _accuracy, ("always giving the commonest class", None))
AUC = QualityMeasure("auc", "AUC", ".3f", _auc, ("ranking at random", 0.5))
R2 = QualityMeasure("r2", "R²", ".3f", _r2, ("always giving the mean", 0.0))
LOSS = QualityMeasure("loss", "loss", ".4g", lambda scores: -scores.loss)
MEASURES = {measure.key: measure for measure in (ACCURACY, AUC, R2, LOSS)}


def measure_for(task: Task, scores: Scores) -> QualityMeasure:
    """Return the task's own measure, or the loss if these examples cannot give it."""
    measure = MEASURES[task.measure or ("loss" if scores.right is None else "accuracy")]
    return measure if len(scores.loss) and not np.isnan(measure.signed_values(scores)).any() else LOSS
