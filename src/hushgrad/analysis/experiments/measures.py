"""What an experiment judges models by, as a value for each example whose mean is the measure.

AUC and R² are not means over examples. Each example's value is then the whole figure plus that example's influence on
it, so that the usual intervals hold: for AUC they are DeLong's.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hushgrad.analysis.experiments.scores import Scores
from hushgrad.tasks import Task

# With fewer examples of a class, or against it, an AUC's interval would be far too narrow.
_FEWEST = 5


@dataclass(frozen=True)
class Measure:
    """`merits` are signed so that more is better, and NaN where the examples cannot give the measure.

    Attributes:
        chance: A model that learned nothing, in words, and its figure if that is the same on all data.
    """

    key: str
    name: str
    form: str
    merits: Callable[[Scores], np.ndarray]
    chance: tuple[str, float | None] = "", None

    @property
    def title(self) -> str:
        return self.name[0].upper() + self.name[1:]

    def shown(self, value: float) -> str:
        return format(value, self.form)

    def of(self, scores: Scores) -> float:
        return float(self.merits(scores).mean()) * (-1 if self is LOSS else 1)


def _right(scores: Scores) -> np.ndarray:
    assert scores.right is not None
    return scores.right


def _auc(scores: Scores) -> np.ndarray:
    """Of several classes, the mean of each one's AUC against the rest."""
    assert scores.outputs is not None
    labels = np.asarray(scores.labels)
    found = [
        _ranking(column, members)
        for label, column in enumerate(scores.outputs.T)
        if _FEWEST <= (members := labels == label).sum() <= len(column) - _FEWEST
    ]
    return np.mean(found, 0) if found else np.full(len(scores.loss), np.nan)


def _ranking(margins: np.ndarray, positive: np.ndarray) -> np.ndarray:
    def outranked(own: np.ndarray, others: np.ndarray) -> np.ndarray:
        ordered = np.sort(others)
        return (np.searchsorted(ordered, own) + np.searchsorted(ordered, own, "right")) / (2 * len(others))

    placed = np.empty(len(margins))
    placed[positive] = outranked(margins[positive], margins[~positive])
    placed[~positive] = 1 - outranked(margins[~positive], margins[positive])
    auc, share = placed.mean(), positive.mean()
    return auc + (placed - auc) / np.where(positive, share, 1 - share)


def _r2(scores: Scores) -> np.ndarray:
    assert scores.outputs is not None
    guess, truth = scores.outputs.T
    if len(truth) < _FEWEST or not np.ptp(truth):
        return np.full(len(truth), np.nan)
    errors, spread = (guess - truth) ** 2, (truth - truth.mean()) ** 2
    unexplained = errors.mean() / spread.mean()
    return 1 - unexplained - (errors - unexplained * spread) / spread.mean()


ACCURACY = Measure("accuracy", "accuracy", ".1%", _right, ("always giving the commonest class", None))
AUC = Measure("auc", "AUC", ".3f", _auc, ("ranking at random", 0.5))
R2 = Measure("r2", "R²", ".3f", _r2, ("always giving the mean", 0.0))
LOSS = Measure("loss", "loss", ".4g", lambda scores: -scores.loss)
MEASURES = {measure.key: measure for measure in (ACCURACY, AUC, R2, LOSS)}


def measure_for(task: Task, scores: Scores) -> Measure:
    """The task's own, or the loss if these examples cannot give it."""
    measure = MEASURES[task.measure or ("loss" if scores.right is None else "accuracy")]
    return measure if len(scores.loss) and not np.isnan(measure.merits(scores)).any() else LOSS
