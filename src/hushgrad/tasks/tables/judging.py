"""How a table's models are compared where accuracy says little. It follows from the encoding alone."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad.tasks.tables.columns import Target
from hushgrad.tasks.tables.models import squared_error
from hushgrad.tasks.tables.targets import RARE
from hushgrad.training.metrics import Metric

# In squared deviations of the target. A wider range would add noise and tell little more.
_LARGEST_ERROR = 4.0


def judged_by(target: Target) -> dict[str, Any]:
    """A task's `metric` and `measure`."""
    if not target.classes:
        metric = Metric(_error, high=_LARGEST_ERROR, lower_is_better=True, name="relative squared error")
        return {"metric": metric, "measure": "r2"}
    if not target.shares:
        return {"measure": "auc"} if len(target.classes) == 2 else {}
    shares = torch.tensor(target.shares, dtype=torch.float64) / sum(target.shares)
    if (rest := 1 - shares.max()) >= RARE or rest <= 0:
        return {}
    # The commonest class weighs half, and all the others together the other half.
    weights = 1 / (2 * torch.where(shares == shares.max(), shares, rest))
    metric = Metric(
        partial(_balanced_brier, weights=weights.float()),
        high=weights.max().item(),
        lower_is_better=True,
        name="balanced Brier score",
        baseline=(1 - (weights * shares).square().sum().item()) / 2,
    )
    return {"metric": metric, "measure": "auc"}


def _error(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return 2 * squared_error(model, batch)


def _balanced_brier(model: nn.Module, batch: tuple[Tensor, Tensor], weights: Tensor) -> Tensor:
    """The squared error of the probabilities, had the classes been as common as `weights` make them.

    Unlike a loss, it is bounded without a cut-off, which would hide just the rare outcome's errors.
    """
    codes, labels = batch
    scores = model(codes)
    weights = weights.to(scores)
    truth = (labels[:, None] == torch.arange(len(weights), device=labels.device)).to(scores)
    return ((scores + weights.log()).softmax(1) - truth).square().sum(1) / 2 * (truth * weights).sum(1)
