"""Following a quantile of the gradient norms, from noised counts."""

import math
from typing import Any

from torch import Tensor

from hushgrad.accounting import Plan
from hushgrad.gradients.bounds import LARGEST_LIMIT, SMALLEST_LIMIT
from hushgrad.mechanism.policies import AdaptiveClip
from hushgrad.mechanism.sampled_gaussian import Rider

# The count's noise is a twentieth of the batch, unless that takes more than this share of a step's budget.
_BATCHES_PER_DEVIATION = 20
_SHARE_RANGE = 1e-6, 0.1
_SEARCH_FACTOR = 4.0


class Threshold:
    """The threshold of an `AdaptiveClip`.

    A first guess may be off by orders of magnitude, which the usual rule takes dozens of steps to mend. So while
    the counts are far on one side of the quantile, from the start, it moves by whole factors instead.
    """

    def __init__(self, policy: AdaptiveClip, plan: Plan) -> None:
        self.value = policy.initial
        self._policy, self._batch_size = policy, plan.batch_size
        least, most = _SHARE_RANGE
        self.share = min(most, max(least, (plan.noise_multiplier * _BATCHES_PER_DEVIATION / 2 / plan.batch_size) ** 2))
        # The way that the search last moved: 0 before it starts, None once it is over.
        self._heading: int | None = 0

    def rider(self, norms: Tensor) -> Rider:
        """Each unit counts a half, for or against. One that ties, or is not finite, counts nothing."""
        votes = (self.value - norms).sign_().nansum(0, keepdim=True)
        return Rider(votes.mul_(0.5), bound=0.5, share=self.share)

    def follow(self, count: float) -> float:
        """Move on from a noised count, and give the factor for the gradient that was released with it."""
        clipped_at = self.value
        quantile, within = self._policy.quantile, 0.5 + count / self._batch_size
        heading = -1 if within > (1 + quantile) / 2 else 1 if within < quantile / 2 else 0
        if self._heading is None or not heading:
            factor, self._heading = math.exp(-self._policy.rate * min(1, max(-1, within - quantile))), None
        elif heading == -self._heading:
            factor, self._heading = math.sqrt(_SEARCH_FACTOR) ** heading, None
        else:
            factor, self._heading = _SEARCH_FACTOR**heading, heading
        self.value = min(LARGEST_LIMIT, max(SMALLEST_LIMIT, self.value * factor))
        if self._policy.normalise:
            return 1 / clipped_at
        # One step with noise scaled to a threshold that is far too high would ruin the weights.
        return float(self._heading != -1)

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "heading": self._heading}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self._heading = state["value"], state["heading"]
