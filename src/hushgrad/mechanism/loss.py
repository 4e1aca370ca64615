"""A noised training loss, released with each step's gradient and charged with it."""

from dataclasses import dataclass

from torch import Tensor

from hushgrad import checks
from hushgrad.accounting import Plan, limits
from hushgrad.aliases import StateDict
from hushgrad.devices import widened
from hushgrad.gradients import GradientSum
from hushgrad.mechanism.noise import AuxiliaryQuery

# Between a classifier's first loss and a language model's.
_FIRST_CENTRE = 3.0
_MIN_REACH = 3.0
_MAX_CENTRE = 1e12
# The centre moves so slowly that its noise stays near a tenth of the reach.
_CENTRE_VARIANCE = 0.01
_MAX_CENTRE_WEIGHT = 0.5


@dataclass(frozen=True)
class NoisedLoss:
    """Releases each step's mean training loss with noise, as `step.metrics["loss"]`. Give it as `diagnostics`.

    Each unit's loss counts within 3 + |c| / 2 of c, a running mean of the earlier noised losses that starts at 3.

    Attributes:
        share: The fraction of the budget that it takes, measured as 1 / noise_multiplier^2, from 0.001 to 0.2. The
            default raises the gradient's noise by 1%.
    """

    share: float = 0.02

    def __post_init__(self) -> None:
        share = checks.number("share", self.share, "from 0.001 to 0.2", lambda x: 0.001 <= x <= 0.2)
        limits.set_fields(self, share=share)

    def query(self, plan: Plan) -> "LossQuery":
        """Return what asks for the loss in a run of `plan`."""
        return LossQuery(self.share, plan)


class LossQuery:
    """Makes the auxiliary query that `NoisedLoss` asks for. It has the methods of `DiagnosticsQuery`.

    Attributes:
        last_loss: The noised mean loss of the last step.
        direction: None, as no gradient is projected.
    """

    direction = None

    def __init__(self, fraction: float, plan: Plan) -> None:
        self.last_loss: float | None = None
        self._fraction = fraction
        self._batch_size = plan.batch_size
        self._centre = _FIRST_CENTRE
        relative_variance = (plan.noise_multiplier / plan.batch_size) ** 2 / fraction
        self._weight = 2 * _CENTRE_VARIANCE / max(relative_variance, 2 * _CENTRE_VARIANCE / _MAX_CENTRE_WEIGHT)

    def describe(self) -> str:
        """Return what the query takes, in the words of a guarantee."""
        return f"the bounded training loss takes {self._fraction:.3g} of each step"

    def queries(self, index: int, total: GradientSum, clipping_norm: float) -> list[AuxiliaryQuery]:
        """Return the sum of the losses' distances from the centre, in reaches. A loss that is NaN adds nothing."""
        distances = ((total.losses.float() - self._centre) / self._reach()).nan_to_num(0.0).clamp(-1, 1)
        return [AuxiliaryQuery(widened(distances).sum(0, keepdim=True), 1.0, self._fraction)]

    def record(self, index: int, clipping_norm: float, noised: list[AuxiliaryQuery], gradient: Tensor) -> None:
        """Keep what step `index` released: its query, now noised."""
        distance = self._reach() * noised[0].values.item() / self._batch_size
        self.last_loss = self._centre + distance
        self._centre = min(max(self._centre + self._weight * distance, -_MAX_CENTRE), _MAX_CENTRE)

    def state_dict(self) -> StateDict:
        """Return the centre, which follows from noised values."""
        return {"centre": self._centre}

    def load_state_dict(self, state: StateDict) -> None:
        """Go on from a `state_dict`."""
        self._centre = state["centre"]

    def _reach(self) -> float:
        return _MIN_REACH + abs(self._centre) / 2
