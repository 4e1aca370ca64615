"""Noised figures about the clipping, released with the gradient and charged with it."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.accounting import Plan, limits
from hushgrad.errors import SettingError
from hushgrad.gradients import GradientSum
from hushgrad.mechanism.sampled_gaussian import Rider

# The edges between the histogram's bins, as multiples of the threshold. One of them is 1, which gives the clip rate.
EDGES = tuple(2.0**power for power in range(-6, 7))
# Projecting the gradients costs a product for each layer, so only some steps are probed, each with a larger share.
_STEPS_PER_PROBE = 4
_FEWEST_PROBES = 10
_HISTOGRAM_SHARE, _LOSS_SHARE, _PROJECTION_SHARE = 0.3, 0.2, 0.5


@dataclass(frozen=True)
class Diagnostics:
    """Releases the norms' histogram, the clip rate, the training loss and a measure of clipping bias.

    Attributes:
        share: the part of the budget that they take, measured as 1 / noise_multiplier^2.
        loss_range: each unit's loss is first brought within this.
        reach: each unit's unclipped gradient along the previous update counts up to this many thresholds.
    """

    share: float = 0.05
    _: KW_ONLY
    loss_range: tuple[float, float] = (0.0, 5.0)
    reach: float = 16.0

    def __post_init__(self) -> None:
        if not isinstance(self.loss_range, tuple | list) or len(self.loss_range) != 2:
            raise SettingError(f"loss_range must be a pair (low, high), but is {self.loss_range!r:.80}.")
        low = checks.number("the start of loss_range", self.loss_range[0], "within 1e12 of 0", lambda x: abs(x) <= 1e12)
        high = checks.number("the end of loss_range", self.loss_range[1], f"above {low}", lambda x: low < x <= 2e12)
        limits.settle(
            self,
            share=checks.number("share", self.share, "from 0.001 to 0.2", lambda x: 0.001 <= x <= 0.2),
            loss_range=(low, high),
            reach=checks.number("reach", self.reach, "from 1 to 1e6", lambda x: 1 <= x <= 1e6),
        )


class Probe(NamedTuple):
    """One step's noised sums over the expected batch size. All of it is covered by the guarantee."""

    step: int
    threshold: float
    histogram: tuple[float, ...]
    loss: float
    unclipped: float | None
    """The mean unclipped gradient along the previous update, in thresholds. None if there was no such update."""
    clipped: float | None
    """The same for the released gradient."""


class Prober:
    def __init__(self, settings: Diagnostics, plan: Plan) -> None:
        self.settings, self._plan = settings, plan
        self.every = _STEPS_PER_PROBE if plan.steps >= _STEPS_PER_PROBE * _FEWEST_PROBES else 1
        self.share = settings.share * self.every
        self.probes: list[Probe] = []
        self.direction: Tensor | None = None
        """The previous released gradient with norm 1, if the coming step is probed."""

    def due(self, index: int) -> bool:
        return index % self.every == self.every - 1

    def deviations(self) -> tuple[float, float]:
        """Of the noise on one probe's histogram bin, and on its loss."""
        low, high = self.settings.loss_range
        scale = self._plan.noise_multiplier / self._plan.batch_size / math.sqrt(self.share)
        return scale / math.sqrt(_HISTOGRAM_SHARE), scale * (high - low) / math.sqrt(_LOSS_SHARE)

    def riders(self, total: GradientSum, threshold: float) -> list[Rider]:
        """A unit whose gradient is not finite counts in none of them."""
        counted = ~total.norms.isnan()
        (low, high), reach = self.settings.loss_range, self.settings.reach
        bins = torch.bucketize(total.norms[counted] / threshold, total.norms.new_tensor(EDGES))
        losses = ((total.losses[counted].double() - low) / (high - low)).nan_to_num(1.0).clamp(0, 1)
        along = (total.projections[counted].double() / threshold).nan_to_num(0.0).clamp(-reach, reach)
        return [
            Rider(
                bins.bincount(minlength=len(EDGES) + 1).to(total.device, total.dtype),
                1.0,
                _HISTOGRAM_SHARE * self.share,
            ),
            Rider(losses.sum(0, keepdim=True), 1.0, _LOSS_SHARE * self.share),
            Rider(along.sum(0, keepdim=True), reach, _PROJECTION_SHARE * self.share),
        ]

    def record(self, index: int, threshold: float, noised: list[Tensor], released: Tensor) -> None:
        histogram, (loss,), (along,) = ((values / self._plan.batch_size).tolist() for values in noised)
        low, high = self.settings.loss_range
        clipped = None
        if self.direction is not None and self.direction.shape == released.shape:
            clipped = float(self.direction.to(released) @ released) / threshold
        unclipped = None if clipped is None else along
        self.probes.append(Probe(index, threshold, tuple(histogram), low + loss * (high - low), unclipped, clipped))

    def look_ahead(self, index: int, released: Tensor) -> None:
        self.direction = torch.nn.functional.normalize(released, dim=0, eps=1e-30) if self.due(index + 1) else None

    def state_dict(self) -> dict[str, Any]:
        return {"probes": [tuple(probe) for probe in self.probes]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.probes, self.direction = [Probe(*probe) for probe in state["probes"]], None
