"""One score of a model on a population, to compare checkpoints or trials by."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hushgrad.accounting import Event
from hushgrad.gradients import Population
from hushgrad.mechanism.statistics import BoundedSum, NoisedSums
from hushgrad.training.metrics import Metric


class Score(NamedTuple):
    value: float
    """The mean of the metric, within its range."""
    merit: float
    """The centred metric's sum, signed so that more is better. Unlike `value`, it is never cut off at the range."""


class Scorer:
    """The mean over units of a metric, noised unless `noise_multiplier` is None.

    Args:
        size: the public number of units. Where there is none, each score pays for a noised count as well.
        releases: the most scores that will be asked for.
    """

    def __init__(
        self,
        model: nn.Module,
        population: Population,
        metric: Metric,
        *,
        purpose: str,
        size: int | None,
        noise_multiplier: float | None,
        releases: int = 1,
        insecure_seed: int | None = None,
    ) -> None:
        self._metric, self._size = metric, size
        length = 2 if size is None else 1
        self._scale = scale = 1 / math.sqrt(length)

        def vector(model: nn.Module, example: Any, _: Tensor) -> Tensor:
            value = metric.centred(model, example)
            return value if size is not None else torch.cat([value, torch.ones_like(value)]) * scale

        self._sum = BoundedSum(
            model, population, vector, length, functions=[metric.function], insecure_seed=insecure_seed
        )
        self._noise = None
        if noise_multiplier is not None:
            self._noise = NoisedSums(
                purpose=purpose,
                contribution=(
                    f"each unit's mean score, with its range of {metric.low:g} to {metric.high:g} mapped onto -1 to 1"
                    + (", together with a count of one" if size is None else "")
                ),
                normalisation="the noised sum is divided by " + ("the noised count" if size is None else f"{size:,}"),
                noise_multiplier=noise_multiplier,
                releases=releases,
                insecure_seed=insecure_seed,
            )

    @property
    def event(self) -> Event | None:
        return None if self._noise is None else self._noise.event

    @property
    def merit_deviation(self) -> float:
        """The standard deviation of the noise on a score's `merit`."""
        return 0.0 if self._noise is None else self._noise.deviation / self._scale

    def deviation(self, size: int) -> float:
        """That of the noise on a score's `value`, for `size` units."""
        return self.merit_deviation / size * self._metric.half_width

    def score(self) -> Score:
        """Score the model as it is now."""
        total = self._sum.exact() if self._noise is None else self._noise.release(self._sum)
        summed, *count = (total / self._scale).tolist()
        value = self._metric.uncentred(summed / (self._size or max(count[0], 1.0)))
        return Score(value, -summed if self._metric.lower_is_better else summed)
