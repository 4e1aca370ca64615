"""Cross-entropy through its fused kernel, which `vmap` would take apart."""

import torch.nn.functional as F
from torch import Tensor

from hushgrad.gradients.rules.registry import rule
from hushgrad.gradients.tape import Decline, Tape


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
    classes = tape.optional_weight(weight)
    if input.ndim < 2 or target.ndim < 1 or size_average is not None or reduce is not None:
        raise Decline
    if reduction not in ("none", "sum", "mean") or (classes is not None and classes.block is not None):
        raise Decline
    targets = tape.physical(target)
    losses = F.cross_entropy(
        tape.physical(input).flatten(0, 1),
        targets.flatten(0, 1),
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).unflatten(0, (tape.size, -1))
    if reduction == "none":
        return tape.batched(losses)
    totals = losses.flatten(1).sum(1)
    if reduction == "sum":
        return tape.batched(totals)
    counts = losses[0].numel() if target.is_floating_point() else (targets != ignore_index).flatten(1).sum(1)
    return tape.batched(totals / counts)
