"""Per-example metrics with a declared range, and how a classifier's scores are read from a batch.

The range bounds what one example adds to a sum, which is what lets a metric's mean be released with noise.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.aliases import Batch, UserModel
from hushgrad.data.records import Records
from hushgrad.errors import ModelError, SettingError
from hushgrad.mechanism.statistics import dry_run_model

MetricFunction = Callable[[UserModel, Batch], Tensor]
"""Takes the model and a batch, and returns one value for each example."""

ScoreFunction = Callable[[UserModel, Batch], tuple[Tensor, Tensor]]
"""Takes the model and a batch, and returns class scores (B, classes) and integer labels (B,)."""

# Noise on a score, as a fraction of the most that learning can gain, beyond which it hides which model is better.
MAX_USEFUL_NOISE = 0.05
# A cross-entropy of 5 gives the true class under 1%. A wider range would add noise and tell little more.
DEFAULT_LOSS_LIMIT = 5.0


@dataclass(frozen=True)
class Metric:
    """A value for each example, clamped to a declared range so that its mean can be released with noise.

    `hg.evaluate` reports it, and validation and `hg.tune` choose by it. NaN counts as the worst value in the range.

    Args:
        function: `function(model, batch)`, ordinary batch code that returns one value for each example.
        low: The bottom of the range. Choose the range without looking at the private records.
        high: The top of the range. The noise grows with the range's width.
        lower_is_better: True for a loss or an error.
        name: What the report of a search calls the metric.
        baseline: The mean of a model that learned nothing, if that is known. Warnings then compare the noise with
            the distance from there to the best end of the range, and not with the whole range.

    Raises:
        SettingError: If `function` is not callable, the range is empty or not finite, `name` is blank, or `baseline`
            is outside the range or at its best end.
    """

    function: MetricFunction
    _: KW_ONLY
    low: float = 0.0
    high: float = 1.0
    lower_is_better: bool = False
    name: str = "score"
    baseline: float | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise SettingError(
                f"A metric must be a function of (model, batch), but is a {type(self.function).__name__}."
            )
        low = checks.number("low", self.low, "a finite number", math.isfinite)
        checks.number("high", self.high, f"a finite number above low, {low:g}", lambda x: 0 < x - low < math.inf)
        if not isinstance(self.name, str) or not self.name.strip():
            raise SettingError(f"name must be a text such as 'recall', but is {self.name!r:.80}.")
        if self.baseline is not None:
            inside = f"from low to high, and not the best figure, {self.best:g}"
            checks.number("baseline", self.baseline, inside, lambda x: low <= x <= self.high and x != self.best)

    def unclamped(self, model: nn.Module, example: Batch) -> Tensor:
        """Return the function's value for a batch of one example, with shape (1,)."""
        value = self.function(model, example)
        if not isinstance(value, Tensor) or value.numel() != 1:
            gave = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise ModelError(
                f"A metric must return a tensor with one figure per example, shape (B,), but gave {gave} for a "
                "batch of one. Reduce over the other dimensions."
            )
        return value.reshape(1).to(torch.promote_types(value.dtype, torch.float32))

    def normalised(self, model: nn.Module, example: Batch) -> Tensor:
        """Return the value for a batch of one example, clamped, with the range mapped onto -1 to 1."""
        value = (self.unclamped(model, example) - self.low) / self.half_width - 1
        return value.nan_to_num(nan=1 if self.lower_is_better else -1).clamp(-1, 1)

    def denormalised(self, value: float) -> float:
        """Return `value` clamped to -1 to 1, and mapped back onto the metric's range."""
        return self.low + (min(max(value, -1.0), 1.0) + 1) * self.half_width

    @property
    def half_width(self) -> float:
        """Half the width of the range."""
        return (self.high - self.low) / 2

    @property
    def best(self) -> float:
        """The best end of the range."""
        return self.low if self.lower_is_better else self.high

    @property
    def max_gain(self) -> float:
        """The most by which learning can improve the mean: from `baseline` to `best`, or else the whole range."""
        return 2 * self.half_width if self.baseline is None else abs(self.baseline - self.best)


# The argument `metric=`: a metric, a function for one, or None for the default.
MetricArgument = Metric | MetricFunction | None


def as_metric(metric: Metric | MetricFunction, model: nn.Module, records: Records) -> Metric:
    """Return `metric` as a `Metric`, after a dry run on a few of the `records`.

    Raises:
        ModelError: If it does not give one value for each example, or is a plain function that leaves 0 to 1.
    """
    declared = metric if isinstance(metric, Metric) else Metric(metric)

    def check(model: nn.Module, example: Batch) -> Tensor:
        value = declared.unclamped(model, example)
        if declared is not metric and (value < 0 or value > 1):
            raise ModelError(
                "A metric that is a plain function must give figures from 0 to 1, but gave one outside. Declare its "
                "range, as in hg.Metric(function, low=0, high=5, lower_is_better=True)."
            )
        return value

    dry_run_model(model, records, check, [declared.function])
    return declared


def bounded_loss(loss: Metric | MetricFunction, limit: float | None = None) -> Metric:
    """Return `loss` as a metric from 0 to `limit`, which is 5 by default. A `Metric` keeps its own range."""
    if isinstance(loss, Metric):
        return loss
    return Metric(loss, high=limit or DEFAULT_LOSS_LIMIT, lower_is_better=True)


def accuracy(scores: ScoreFunction | None = None) -> Metric:
    """Return a classifier's accuracy as a metric. Without `scores`, a batch is (x, y) and `model(x)` the scores."""
    return Metric(partial(_is_correct, scores))


def _is_correct(scores: ScoreFunction | None, model: nn.Module, batch: Batch) -> Tensor:
    return is_correct(*scores_and_labels(model, batch, scores))


def is_correct(scores: Tensor, labels: Tensor) -> Tensor:
    """Return a mask of the examples whose largest class score is their label's."""
    # argmax takes NaN for the largest score, which would count a broken model as right.
    return (scores.argmax(1) == labels) & ~scores.isnan().any(1)


def scores_and_labels(model: nn.Module, batch: Batch, scores: ScoreFunction | None) -> tuple[Tensor, Tensor]:
    """Return a known classifier's scores and labels for `batch`, unchecked. `class_scores` is the checked form."""
    if scores is not None:
        return scores(model, batch)
    return model(batch[0]), batch[1]


def class_scores(model: nn.Module, batch: Batch, scores: ScoreFunction | None) -> tuple[Tensor, Tensor] | None:
    """Return class scores (B, classes) and labels (B,), or None if the model is not seen to be a classifier.

    Without `scores`, a classifier's batch is (x, y) with integer y, and `model(x)` gives the scores.

    Raises:
        ModelError: If `scores` returns anything else.
    """
    if scores is not None:
        found = scores(model, batch)
        if not isinstance(found, tuple | list) or len(found) != 2 or not _are_class_scores(*found):
            raise ModelError(
                "scores must return class scores of shape (B, classes), for two classes or more, "
                "and integer labels of shape (B,)."
            )
        return found
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        return None
    try:
        found = scores_and_labels(model, batch, None)
    except Exception:
        return None  # The model is called another way, or the loss prepares its input.
    return found if _are_class_scores(*found) else None


def _are_class_scores(scores: object, labels: object) -> bool:
    return (
        isinstance(scores, Tensor)
        and isinstance(labels, Tensor)
        and scores.ndim == 2
        and scores.shape[1] >= 2
        and labels.shape == scores.shape[:1]
        and not labels.is_floating_point()
    )


def count_classes(model: nn.Module, records: Records, scores: ScoreFunction | None) -> int | None:
    """Return how many classes the model scores in a dry run, or None if it is not seen to be a classifier."""
    if scores is not None and not callable(scores):
        raise SettingError(f"scores must be a function of (model, batch), but is a {type(scores).__name__}.")
    counts: list[int | None] = []

    def check(model: nn.Module, example: Batch) -> Tensor | None:
        found = class_scores(model, example, scores)
        counts.append(None if found is None else found[0].shape[1])
        return None if found is None else found[0]

    dry_run_model(model, records, check, [scores])
    return counts[0]
