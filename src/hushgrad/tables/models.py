"""The built-in models for tables, with their losses, their default settings and the metrics that compare them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.evaluation.metrics import Metric
from hushgrad.tables.encoder import Encoder, Features
from hushgrad.tables.schema import Target
from hushgrad.tasks.recipes import Recipe
from hushgrad.tasks.table_predictions import RARE_FREQUENCY

# Each model's hidden units.
MODELS = {"linear": 0, "mlp": 32}
# The size over the noise of a count, from which a hidden layer gains more than its noise costs.
_ENOUGH_FOR_MLP = 10_000
# The bias is easy to learn, so it gets less of the clipped gradient than a feature of size 1 would.
_BIAS_INPUT = 0.4

_recipe = partial(
    Recipe, epochs=30, most_steps=1000, batch_size=2048, batch_share=1 / 8, momentum=0.9, schedule="linear"
)
RECIPES = {"linear": _recipe(learning_rate=3.0, drift=0.6), "mlp": _recipe(learning_rate=2.0, drift=0.5)}

# In units of the target's variance. A wider range would add noise and tell little more.
_MAX_ERROR = 4.0


class TableNetwork(nn.Module):
    """A linear model of the features, plus for `mlp` one hidden layer. It starts out predicting the usual outcome."""

    def __init__(self, name: str, encoder: Encoder, target: Target) -> None:
        super().__init__()
        hidden = MODELS[checks.choice("model", name, MODELS)]
        self.outputs = len(target.classes) or 1
        self.features = Features(encoder, 1 / _BIAS_INPUT)
        self.first = nn.Linear(encoder.width, self.outputs + hidden)
        self.second = nn.Linear(hidden, self.outputs, bias=False) if hidden else None
        with torch.no_grad():
            for values in self.first.parameters():
                values.normal_(0, 0.6 / math.sqrt(len(encoder.inputs)))[: self.outputs] = 0
            self.first.bias[: self.outputs] = torch.tensor(target.shares or 1.0).log() / _BIAS_INPUT

    def forward(self, codes: Tensor) -> Tensor:
        """Return each class's logit, or a regression's standardised value, of shape (rows, outputs)."""
        found = self.first(self.features(codes)) * _BIAS_INPUT
        if self.second is None:
            return found
        return found[..., : self.outputs] + self.second(found[..., self.outputs :].relu())


def default_model(size: int, noise_std: float) -> str:
    """Return the name of the default model for `size` units, if a count with the whole budget has `noise_std`."""
    return "mlp" if size >= _ENOUGH_FOR_MLP * noise_std else "linear"


def loss_for(target: Target) -> Callable[[nn.Module, tuple[Tensor, Tensor]], Tensor]:
    """Return the per-example loss for `target`, weighted by class if the classes' frequencies are known."""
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
