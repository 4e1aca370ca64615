"""The built-in models for tables, in PyTorch, with their optimizers, their losses and the metrics that compare them."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.evaluation.metrics import Metric
from hushgrad.tables.architectures import (
    BIAS_INPUT,
    GATE_SCALE,
    HIDDEN_UNITS,
    MODELS,
    RANK,
    fixed_readout,
    product_gain,
)
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.gated_linear import gated_linear
from hushgrad.tables.schema import Target
from hushgrad.tasks.optimizers import SHRINKAGE
from hushgrad.tasks.table_predictions import MAX_LOG_RATIO, RARE_FREQUENCY
from hushgrad.training.sgd import SGD

# Of each parameter of "interactions", in the module's order. Without it, noise alone would make products.
SHRINKAGES = {"gates": 0.4, "first.weight": 0.3, "first.bias": 0.0, "factors.weight": 4.0, "second.weight": 0.0}

# In units of the target's variance. A wider range would add noise and tell little more.
_MAX_ERROR = 4.0


class Features(nn.Module):
    """A model's first layer, which computes `Encoder.features` times `gain`. It has no weights, and stores nothing."""

    source: Tensor
    constants: Tensor
    last_numbers: Tensor
    valued: Tensor
    steps: Tensor
    offsets: Tensor
    positions: Tensor

    def __init__(self, encoder: Encoder, gain: float = 1.0) -> None:
        super().__init__()
        layout = encoder.layout
        start, _, scale, shift, _ = layout.constants
        steps = np.array([column.steps for column in encoder.inputs])
        is_ramp = start < steps[encoder.column_of_feature]
        last_numbers = np.concatenate([steps, layout.steps])
        own = {
            # A ramp reads the copy of its source in which only numbers are left.
            "source": layout.source + is_ramp * len(last_numbers),
            "constants": np.array([start + 1, ~is_ramp, -gain * scale, gain * (scale + shift)]),
            "last_numbers": last_numbers,
        }
        for name, values in (layout._asdict() | own).items():
            kind = torch.float32 if values.dtype.kind == "f" else torch.int64
            self.register_buffer(name, torch.tensor(values, dtype=kind), persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        """Return the features of `codes`, along the last dimension."""
        if len(self.valued):
            valued = codes.index_select(-1, self.valued)
            listed = self.positions[(valued.long() + self.offsets).clamp(0, len(self.positions) - 1)]
            codes = torch.cat([codes, torch.where(valued <= self.steps, valued, listed)], -1)
        codes = torch.cat([codes, torch.where(codes <= self.last_numbers, codes, torch.nan)], -1)
        # A feature is highest at its peak, and falls to its lowest one code below. A category's does so above, too.
        peak, reach_above, slope, highest = self.constants
        # All the work is in place on one wide tensor, as a second one or a `where` would take as long as all of it.
        own = codes.index_select(-1, self.source)
        distances = own.sub_(peak).clamp_min_(-1).clamp_max_(reach_above).abs_()
        return distances.mul_(slope).add_(highest).nan_to_num_(0)


class TableNetwork(nn.Module):
    """The built-in model `name`, as `architectures` describes it. It starts out predicting the usual outcome."""

    column_of_feature: Tensor
    readout: Tensor

    def __init__(self, name: str, encoder: Encoder, target: Target) -> None:
        super().__init__()
        self.name = checks.choice("model", name, MODELS)
        self.outputs = len(target.classes) or 1
        self._target = target
        hidden = HIDDEN_UNITS if name == "mlp" else 0
        self.features = Features(encoder, 1 / BIAS_INPUT)
        self.first = nn.Linear(encoder.width, self.outputs + hidden)
        if hidden:
            self.second = nn.Linear(hidden, self.outputs, bias=False)
        initial_std = 0.6 / math.sqrt(len(encoder.inputs))
        with torch.no_grad():
            for values in self.first.parameters():
                values.normal_(0, initial_std)[: self.outputs] = 0
            self.first.bias[: self.outputs] = torch.tensor(target.shares or 1.0).log() / BIAS_INPUT
            if name == "interactions":
                self._add_interactions(encoder, initial_std)

    def _add_interactions(self, encoder: Encoder, initial_std: float) -> None:
        self._product_gain = product_gain(len(encoder.inputs))
        self.register_buffer("column_of_feature", torch.tensor(encoder.column_of_feature), persistent=False)
        self._widths = tuple(column.width for column in encoder.inputs)
        self.gates = nn.Parameter(torch.full((len(encoder.inputs),), 1 / GATE_SCALE))
        self.factors = nn.Linear(encoder.width, 2 * RANK, bias=False)
        self.factors.weight.normal_(0, initial_std)
        readout = fixed_readout(self.outputs)
        if readout is not None:
            self.register_buffer("readout", torch.tensor(readout, dtype=torch.float32), persistent=False)
            return
        self.second = nn.Linear(RANK, self.outputs, bias=False)
        weight = self.second.weight.normal_()
        weight.copy_(F.normalize(weight - weight.mean(0), dim=0))

    def forward(self, codes: Tensor) -> Tensor:
        """Return each class's logit, or a regression's standardised value, of shape (rows, outputs)."""
        features = self.features(codes)
        if self.name == "interactions":
            return through_link(self._with_interactions(features), self._target)
        scores = self.first(features) * BIAS_INPUT
        if self.name == "mlp":
            scores = scores[..., : self.outputs] + self.second(scores[..., self.outputs :].relu())
        return through_link(scores, self._target)

    def _with_interactions(self, features: Tensor) -> Tensor:
        weights = [self.first.weight, self.factors.weight]
        projected = gated_linear(features, self.gates, weights, self.column_of_feature, self._widths)
        linear, left, right = (projected * (GATE_SCALE * BIAS_INPUT)).split([self.outputs, RANK, RANK], -1)
        products = self._product_gain * left * right
        scores = linear + self.first.bias * BIAS_INPUT
        return scores + (self.second(products) if self.outputs > 2 else products @ self.readout)


def through_link(scores: Tensor, target: Target) -> Tensor:
    """Return a model's outputs: its `scores`, or under a log link the standardised amounts that they stand for."""
    if target.link != "log":
        return scores
    return target.relative_mean * scores.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).expm1()


def optimizer_for(name: str) -> Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]:
    """Return what makes the optimizer of the built-in model `name`."""
    return _sgd_with_shrinkage if name == "interactions" else SGD


def _sgd_with_shrinkage(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    pairs = zip(parameters, SHRINKAGES.values(), strict=False)
    return SGD([{"params": [parameter], SHRINKAGE: shrinkage} for parameter, shrinkage in pairs])


def loss_for(target: Target) -> Callable[[nn.Module, tuple[Tensor, Tensor]], Tensor]:
    """Return the per-example loss for `target`, weighted by class if the classes' frequencies are known."""
    if target.link == "log":
        return partial(poisson_loss, mean=target.relative_mean)
    if not target.shares:
        return cross_entropy if target.classes else squared_error
    frequencies = torch.tensor(target.shares)
    return partial(cross_entropy, weights=frequencies**-0.5 / frequencies.sqrt().sum())


def cross_entropy(model: nn.Module, batch: tuple[Tensor, Tensor], weights: Tensor | None = None) -> Tensor:
    """Return each row's cross-entropy, which is zero without a label.

    `weights` favour the rare classes, so that the common ones push back as hard as clipping lets the rare ones push.
    The scores are shifted by as much, which leaves the best model's probabilities where they were.
    """
    codes, labels = batch
    scores = model(codes)
    if weights is None:
        return F.cross_entropy(scores, labels, reduction="none")
    weights = weights.to(scores)
    return F.cross_entropy(scores + weights.log(), labels, weights, reduction="none")


def squared_error(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    """Return half of each row's squared error, which is zero without a label."""
    codes, labels = batch
    return (model(codes)[:, 0] - labels.nan_to_num(0)).square() / 2 * ~labels.isnan()


def poisson_loss(model: nn.Module, batch: tuple[Tensor, Tensor], mean: float) -> Tensor:
    """Return half of each row's Poisson deviance, which is zero without a label. A negative amount counts as zero.

    Amounts are in standard deviations, as is the target's `mean`. The gradient by a score is then the row's error, as
    it is for `squared_error`.
    """
    codes, labels = batch
    predicted = (model(codes)[:, 0] + mean).clamp(min=mean * math.exp(-MAX_LOG_RATIO))
    observed = (labels.nan_to_num(0) + mean).clamp(min=0)
    return (predicted - observed + observed.xlogy(observed) - observed * predicted.log()) * ~labels.isnan()


def metrics_for(target: Target) -> dict[str, Any]:
    """Return a task's `metric` and `measure` where accuracy says little. They follow from the schema alone."""
    if not target.classes:
        metric = Metric(_error, high=_MAX_ERROR, lower_is_better=True, name="relative squared error")
        return {"metric": metric, "measure": "r2"}
    if not target.shares:
        return {"measure": "auc"} if len(target.classes) == 2 else {}
    frequencies = torch.tensor(target.shares, dtype=torch.float64) / sum(target.shares)
    rest = 1 - frequencies.max()
    if rest >= RARE_FREQUENCY or rest <= 0:
        return {}
    # The commonest class weighs half, and all the others together the other half.
    weights = 1 / (2 * torch.where(frequencies == frequencies.max(), frequencies, rest))
    metric = Metric(
        partial(_balanced_brier, weights=weights.float()),
        high=weights.max().item(),
        lower_is_better=True,
        name="balanced Brier score",
        baseline=(1 - (weights * frequencies).square().sum().item()) / 2,
    )
    return {"metric": metric, "measure": "auc"}


def _error(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return 2 * squared_error(model, batch)


def _balanced_brier(model: nn.Module, batch: tuple[Tensor, Tensor], weights: Tensor) -> Tensor:
    """Return the squared error of the probabilities, had the classes been as common as `weights` make them.

    Unlike a loss, it is bounded without a cut-off, which would hide just the rare outcome's errors.
    """
    codes, labels = batch
    scores = model(codes)
    weights = weights.to(scores)
    truth = (labels[:, None] == torch.arange(len(weights), device=labels.device)).to(scores)
    return ((scores + weights.log()).softmax(1) - truth).square().sum(1) / 2 * (truth * weights).sum(1)
