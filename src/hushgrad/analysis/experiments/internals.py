"""The analyses' access to parts of the engine, the mechanism and training that are not public.

Apart from `runs.control_steps`, which repeats the private step, no other module of the analyses subclasses those
parts or reads their private state.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hushgrad.accounting import Plan
from hushgrad.data.records import Records
from hushgrad.data.units import UnitBatch
from hushgrad.gradients import ClippedGradient, GradientSum
from hushgrad.gradients.bounds import Bound, ClipPolicy, as_policy
from hushgrad.gradients.clipping import Block
from hushgrad.gradients.engine import Parameters
from hushgrad.gradients.factors import Gradients, MeasuredNorms
from hushgrad.gradients.passes import Loss
from hushgrad.gradients.state import ModelState
from hushgrad.mechanism import AdaptiveClip, Diagnostics
from hushgrad.mechanism.clipping import QuantileEstimator
from hushgrad.mechanism.diagnostics import DiagnosticsQuery
from hushgrad.mechanism.dpsgd import keyed_randomness
from hushgrad.mechanism.loss import NoisedLoss
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import PYTHON_GENERATORS, position, torch_generators
from hushgrad.tasks import Settings
from hushgrad.training.optimizer import OptimizerStep
from hushgrad.training.plan import diagnostics_from


@contextmanager
def seeded(settings: Settings) -> Iterator[None]:
    """Seed every global generator that a task's code may draw from, and restore them afterwards."""
    stream = Keystream(settings.insecure_seed, "study")
    with keyed_randomness(stream, torch.device(settings.device or "cpu")) as reseed:
        reseed(list(PYTHON_GENERATORS))
        yield


class DrawDetector:
    """Tells whether any known generator was drawn from since the detector was made, as by dropout or augmentation."""

    def __init__(self, device: torch.device, records: Records, state: ModelState) -> None:
        self._generators = [*torch_generators(device), *PYTHON_GENERATORS, *records.generators(), *state.generators]
        self._before = list(map(position, self._generators))

    @classmethod
    def for_model(cls, model: nn.Module, loss: Loss, records: Records, device: torch.device) -> "DrawDetector":
        """Return a detector for the global generators and those of the model, the loss and the records."""
        return cls(device, records, ModelState(model, loss))

    def drew(self) -> bool:
        """Return whether any of the generators has moved."""
        return list(map(position, self._generators)) != self._before


def optimizer_filter(optimizer: torch.optim.Optimizer) -> Callable[[Parameters], Parameters]:
    """Return a function that keeps, of a model's parameters, those that `optimizer` holds."""
    return OptimizerStep(optimizer, None).held


def count_fraction(policy: ClipPolicy, plan: Plan) -> float:
    """Return the fraction of each step's budget that goes to the count behind adaptive clipping: 0 if there is none."""
    return QuantileEstimator(policy, plan).fraction if isinstance(policy, AdaptiveClip) else 0.0


def diagnostics_fraction(setting: bool | Diagnostics | None, plan: Plan, step: int) -> float:
    """Return the fraction of this step's budget that goes to the diagnostics query: 0 if none is due."""
    diagnostics = diagnostics_from(setting)
    if diagnostics is None:
        return 0.0
    if isinstance(diagnostics, NoisedLoss):
        return diagnostics.share
    query = DiagnosticsQuery(diagnostics, plan)
    return query.fraction if query.due(step) else 0.0


@dataclass(slots=True)
class _Unsummed:
    """Gradients that are measured as usual, but skip the product that would add them up."""

    gradients: Gradients

    def measure(self) -> MeasuredNorms:
        return self.gradients.measure()

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        """The sum is not wanted."""

    def dot(self, direction: Tensor) -> Tensor:
        return self.gradients.dot(direction)

    def build(self) -> Tensor:
        return self.gradients.build()

    def select(self, examples: Tensor | slice) -> "_Unsummed":
        return _Unsummed(self.gradients.select(examples))


class _Norms(GradientSum):
    """A `GradientSum` that records each unit's norms and leaves the sum at zero."""

    def _clip_and_add(
        self, blocks: dict[Block, Gradients], weights: Tensor | None, weights_after: Tensor | None
    ) -> Tensor:
        return super()._clip_and_add({block: _Unsummed(each) for block, each in blocks.items()}, weights, weights_after)


class NormEngine(ClippedGradient):
    """The gradient engine, for per-sample gradient norms alone. It skips the cost of the clipped sum."""

    def norms(self, batch: UnitBatch, parameters: Parameters) -> tuple[Tensor, Bound]:
        """Return each unit's norms before clipping, (units, layers), and the bound that names the layers."""
        total = _Norms(parameters, as_policy(self.clip).bound(parameters))
        self._fill([total], batch, lambda _: None)
        return torch.stack(list(total.layer_norms.values()), 1), total.bound

    def draw_detector(self, records: Records, device: torch.device) -> DrawDetector:
        """Return a detector that also watches the generators which the engine has found in the model and the loss."""
        return DrawDetector(device, records, self._guard.state)

    @property
    def has_spectral_norm(self) -> bool:
        """Whether a pass advances the vectors of a spectral norm, which are buffers of the model."""
        return bool(self._guard.spectral_norms)
