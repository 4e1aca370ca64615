"""Noised figures about the clipping, released with the gradient and charged with it."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.accounting import Plan, limits
from hushgrad.aliases import StateDict
from hushgrad.devices import sent, widened
from hushgrad.errors import SettingError
from hushgrad.gradients import GradientSum
from hushgrad.mechanism.noise import AuxiliaryQuery

# The edges between the histogram's bins, as multiples of the clipping norm. That at 1 gives the clip rate.
EDGES = tuple(2.0**power for power in range(-6, 7))
# Projecting the gradients costs a product for each layer, so only some steps are probed, each with a larger budget.
_STEPS_PER_PROBE = 4
_MIN_PROBES = 10
_HISTOGRAM_FRACTION = 0.3
_LOSS_FRACTION = 0.2
_PROJECTION_FRACTION = 0.5


@dataclass(frozen=True)
class Diagnostics:
    """Releases the norms' histogram, the clip rate, the training loss and a measure of clipping bias.

    Attributes:
        share: The fraction of the budget that they take, measured as 1 / noise_multiplier^2, from 0.001 to 0.2. One
            step in four is probed, at four times this fraction; in runs under 40 steps, every step is.
        loss_range: Each unit's loss is first brought within this.
        reach: Each unit's unclipped gradient along the previous update counts up to this many clipping norms.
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
        limits.set_fields(
            self,
            share=checks.number("share", self.share, "from 0.001 to 0.2", lambda x: 0.001 <= x <= 0.2),
            loss_range=(low, high),
            reach=checks.number("reach", self.reach, "from 1 to 1e6", lambda x: 1 <= x <= 1e6),
        )

    def query(self, plan: Plan) -> "DiagnosticsQuery":
        """Return what makes these queries in a run of `plan`."""
        return DiagnosticsQuery(self, plan)


class Probe(NamedTuple):
    """One step's noised sums over the expected batch size. All of it is covered by the guarantee."""

    step: int
    clipping_norm: float
    histogram: tuple[float, ...]
    loss: float
    unclipped: float | None
    """The mean unclipped gradient along the previous update, in clipping norms. None if there was no update."""
    clipped: float | None
    """The same for the released gradient."""


class DiagnosticsQuery:
    """Makes the auxiliary queries that `Diagnostics` asks for, and keeps their noised answers.

    Attributes:
        every: One step in this many is probed.
        fraction: The part of such a step's budget that the queries take.
        probes: The answers so far.
        last_loss: The noised mean loss of the last step, if that was probed.
        direction: The previous released gradient with norm 1, if the coming step is probed.
    """

    def __init__(self, settings: Diagnostics, plan: Plan) -> None:
        self.every = _STEPS_PER_PROBE if plan.steps >= _STEPS_PER_PROBE * _MIN_PROBES else 1
        self.fraction = settings.share * self.every
        self.probes: list[Probe] = []
        self.last_loss: float | None = None
        self.direction: Tensor | None = None
        self._settings = settings
        self._plan = plan

    def describe(self) -> str:
        """Return what the queries take, in the words of a guarantee."""
        return (
            "diagnostics (a histogram of the norms, the bounded loss, and the bounded gradient along the previous "
            f"update) take {self.fraction:.3g} of one step in {self.every}"
        )

    def due(self, index: int) -> bool:
        """Return whether step `index` is probed."""
        return index % self.every == self.every - 1

    def noise_stds(self) -> tuple[float, float]:
        """Return the standard deviation of the noise on one probe's histogram bin, and on its loss."""
        low, high = self._settings.loss_range
        scale = self._plan.noise_multiplier / self._plan.batch_size / math.sqrt(self.fraction)
        return scale / math.sqrt(_HISTOGRAM_FRACTION), scale * (high - low) / math.sqrt(_LOSS_FRACTION)

    def queries(self, index: int, total: GradientSum, clipping_norm: float) -> list[AuxiliaryQuery]:
        """Return the sums to noise in step `index`, if any. A unit whose gradient is not finite counts in none."""
        if not self.due(index):
            return []
        counted = ~total.norms.isnan()
        low, high = self._settings.loss_range
        reach = self._settings.reach
        # Masks, and not selections or `bincount`, whose sizes the host would have to wait for.
        bins = torch.bucketize(total.norms / clipping_norm, sent(torch.tensor(EDGES, dtype=total.dtype), total.device))
        in_bin = bins[:, None] == torch.arange(len(EDGES) + 1, device=total.device)
        histogram = (in_bin & counted[:, None]).sum(0).to(total.dtype)
        losses = ((widened(total.losses) - low) / (high - low)).nan_to_num(1.0).clamp(0, 1) * counted
        along = (widened(total.projections) / clipping_norm).nan_to_num(0.0).clamp(-reach, reach) * counted
        return [
            AuxiliaryQuery(histogram, 1.0, _HISTOGRAM_FRACTION * self.fraction),
            AuxiliaryQuery(losses.sum(0, keepdim=True), 1.0, _LOSS_FRACTION * self.fraction),
            AuxiliaryQuery(along.sum(0, keepdim=True), reach, _PROJECTION_FRACTION * self.fraction),
        ]

    def record(self, index: int, clipping_norm: float, noised: list[AuxiliaryQuery], gradient: Tensor) -> None:
        """Keep what step `index` released: its `queries`, now noised, and its noised `gradient`."""
        if noised:
            histogram, (loss,), (along,) = ((query.values / self._plan.batch_size).tolist() for query in noised)
            low, high = self._settings.loss_range
            clipped = None
            if self.direction is not None and self.direction.shape == gradient.shape:
                clipped = float(self.direction.to(gradient) @ gradient) / clipping_norm
            unclipped = None if clipped is None else along
            mean_loss = low + loss * (high - low)
            self.probes.append(Probe(index, clipping_norm, tuple(histogram), mean_loss, unclipped, clipped))
        self.last_loss = self.probes[-1].loss if noised else None
        self.direction = torch.nn.functional.normalize(gradient, dim=0, eps=1e-30) if self.due(index + 1) else None

    def state_dict(self) -> StateDict:
        """Return the noised answers so far."""
        return {"probes": [tuple(probe) for probe in self.probes]}

    def load_state_dict(self, state: StateDict) -> None:
        """Go on from a `state_dict`."""
        self.probes = [Probe(*probe) for probe in state["probes"]]
        self.direction = None
