"""Cross-entropy through its fused kernel, which `vmap` would take apart."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.gradients.rules.registry import rule
from hushgrad.gradients.tape import Decline, Tape

_MANY_CLASSES = 1024


class _InPlaceCrossEntropy(torch.autograd.Function):
    """Over a vocabulary, the usual backward pass fills two more tensors of the logits' size.

    This one turns its saved log-probabilities into the gradient, which it may as it runs only once.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
        context.logarithms = logits.log_softmax(1)
        context.targets = targets.clone()
        context.ignored = ignored
        return F.nll_loss(context.logarithms, targets, ignore_index=ignored, reduction="none")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logarithms = context.logarithms
        context.logarithms = None
        skipped = context.targets == context.ignored
        targets = context.targets.masked_fill(skipped, 0)
        gradient = gradient.masked_fill(skipped, 0)[:, None]
        return logarithms.exp_().mul_(gradient).scatter_add_(1, targets[:, None], -gradient), None, None


@rule(F.cross_entropy)
def cross_entropy(
    tape: Tape,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Score all the examples in one kernel, and apply the reduction within each example."""
    classes = tape.optional_weight(weight)
    if input.ndim < 2 or target.ndim < 1 or size_average is not None or reduce is not None:
        raise Decline
    if reduction not in ("none", "sum", "mean") or (classes is not None and classes.block is not None):
        raise Decline
    targets = tape.physical(target)
    logits = tape.physical(input).flatten(0, 1)
    rows = targets.flatten(0, 1)
    plain = weight is None and not label_smoothing and logits.ndim == 2 and rows.dtype == torch.int64
    if plain and logits.shape[1] >= _MANY_CLASSES and logits.element_size() >= 4:
        losses = _InPlaceCrossEntropy.apply(logits, rows, ignore_index)
    else:
        losses = F.cross_entropy(
            logits, rows, weight, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
        )
    losses = losses.view(tape.size, -1, *losses.shape[1:])
    if reduction == "none":
        return tape.batched(losses)
    totals = losses.flatten(1).sum(1)
    if reduction == "sum":
        return tape.batched(totals)
    counts = losses[0].numel() if target.is_floating_point() else (targets != ignore_index).flatten(1).sum(1)
    return tape.batched(totals / counts)
