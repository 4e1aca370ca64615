"""Per-example metrics with a declared range, which is what lets their mean be released with noise."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.errors import ModelError, SettingError
from hushgrad.gradients.records import Records
from hushgrad.mechanism.statistics import rehearse

Scores = Callable[[Any, Any], tuple[Tensor, Tensor]]

# Noise on a score, as a share of the metric's `room`, beyond which it hides what there is to choose between.
USELESS_NOISE = 0.05
# A cross-entropy of 5 gives the true class under 1%. A wider range would add noise and tell little more.
_LOSS_LIMIT = 5.0


@dataclass(frozen=True)
class Metric:
    """A figure for each example, held within `low` and `high`. NaN counts as the worst figure.

    Attributes:
        function: `function(model, batch)`, ordinary batch code that returns one figure per example.
        low, high: the range, chosen without looking at the private records. The noise grows with its width.
        lower_is_better: as for a loss or an error.
        name: what a search's report calls it.
        baseline: the mean of a model that learned nothing, if that is known. Noise is then judged against the distance
            from there to the best end of the range.
    """

    function: Callable[[Any, Any], Tensor]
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

    def raw(self, model: nn.Module, example: Any) -> Tensor:
        value = self.function(model, example)
        if not isinstance(value, Tensor) or value.numel() != 1:
            gave = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise ModelError(
                f"A metric must return a tensor with one figure per example, shape (B,), but gave {gave} for a "
                "batch of one. Reduce over the other dimensions."
            )
        return value.reshape(1).to(torch.promote_types(value.dtype, torch.float32))

    def centred(self, model: nn.Module, example: Any) -> Tensor:
        """The figure of a batch of one, with the range mapped onto -1 to 1."""
        value = (self.raw(model, example) - self.low) / self.half_width - 1
        return value.nan_to_num(nan=1 if self.lower_is_better else -1).clamp(-1, 1)

    def uncentred(self, value: float) -> float:
        return self.low + (min(max(value, -1.0), 1.0) + 1) * self.half_width

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2

    @property
    def best(self) -> float:
        return self.low if self.lower_is_better else self.high

    @property
    def room(self) -> float:
        """The most that learning can improve the mean by."""
        return 2 * self.half_width if self.baseline is None else abs(self.baseline - self.best)


def as_metric(metric: Any, model: nn.Module, records: Records) -> Metric:
    """`metric` after a trial on a few examples. A plain function must give figures from 0 to 1."""
    declared = metric if isinstance(metric, Metric) else Metric(metric)

    def check(model: nn.Module, example: Any) -> Tensor:
        value = declared.raw(model, example)
        if declared is not metric and (value < 0 or value > 1):
            raise ModelError(
                "A metric that is a plain function must give figures from 0 to 1, but gave one outside. Declare its "
                "range, as in hg.Metric(function, low=0, high=5, lower_is_better=True)."
            )
        return value

    rehearse(model, records, check, [declared.function])
    return declared


def bounded_loss(loss: Any, limit: float | None = None) -> Metric:
    return loss if isinstance(loss, Metric) else Metric(loss, high=limit or _LOSS_LIMIT, lower_is_better=True)


def accuracy(scores: Scores | None = None) -> Metric:
    return Metric(partial(_is_right, scores))


def _is_right(scores: Scores | None, model: nn.Module, batch: Any) -> Tensor:
    return is_right(*scores_and_labels(model, batch, scores))


def is_right(scores: Tensor, labels: Tensor) -> Tensor:
    # argmax takes NaN for the largest score, which would count a broken model as right.
    return (scores.argmax(1) == labels) & ~scores.isnan().any(1)


def scores_and_labels(model: nn.Module, batch: Any, scores: Scores | None) -> tuple[Tensor, Tensor]:
    return scores(model, batch) if scores else (model(batch[0]), batch[1])


def count_classes(model: nn.Module, records: Records, scores: Scores | None) -> int | None:
    """The number of scores that the model gives an example, or None if it is not seen to be a classifier."""
    if scores is not None and not callable(scores):
        raise SettingError(f"scores must be a function of (model, batch), but is a {type(scores).__name__}.")
    counts: list[int | None] = []

    def check(model: nn.Module, example: Any) -> Tensor | None:
        found = class_scores(model, example, scores)
        counts.append(None if found is None else found[0].shape[1])
        return None if found is None else found[0]

    rehearse(model, records, check, [scores])
    return counts[0]


def class_scores(model: nn.Module, batch: Any, scores: Scores | None) -> tuple[Tensor, Tensor] | None:
    """Class scores (B, classes) and labels (B,). Without `scores`, None unless the batch is a classifier's (x, y)."""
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
