"""Rules for a loss that takes gradients itself, such as a gradient penalty or a physics-informed loss."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.gradients import internals
from hushgrad.gradients.rules.linear import record_product
from hushgrad.gradients.rules.registry import autocast, value_of
from hushgrad.gradients.tape import Decline, Tape, Unbatchable, Weight


class _RecordedBothWays(torch.autograd.Function):
    """A linear layer whose backward pass is one more recorded use of its weight, if the loss goes on to use it."""

    @staticmethod
    def forward(context: Any, rows: Tensor, matrix: Tensor, bias: Tensor | None, tape: Tape, weight: Weight) -> Tensor:
        context.tape = tape
        context.weight = weight
        return F.linear(rows, matrix.to(rows.dtype), None if bias is None else bias.to(rows.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, None, None]:
        of_rows = _product(context.tape, gradient, context.weight.t(), None) if context.needs_input_grad[0] else None
        return of_rows, None, None, None, None


def differentiable_linear(tape: Tape, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Run a linear layer on all the examples at once, so that gradients of its gradients have ghost norms too."""
    matrix = tape.weight(weight)
    shift = tape.optional_weight(bias)
    inputs = autocast(tape.physical(input))
    if matrix.block is None or matrix.value.ndim != 2 or inputs.ndim < 2 or not inputs.numel():
        raise Decline
    if inputs.dtype != autocast(matrix.value).dtype:
        raise Decline
    if shift is not None and (
        shift.value.shape != weight.shape[:1] or (shift.block is None and shift.value.requires_grad)
    ):
        raise Decline
    return tape.batched(_product(tape, inputs.flatten(0, -2), matrix, shift).view(*inputs.shape[:-1], -1))


def _product(tape: Tape, rows: Tensor, weight: Weight, bias: Weight | None) -> Tensor:
    output = _RecordedBothWays.apply(rows, weight.value, value_of(bias), tape, weight)
    record_product(tape, output, rows, weight, bias)
    return output


def gradients_in_loss(
    tape: Tape,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    """Return each example's `torch.autograd.grad`. No operation mixes rows, so one backward pass gives them all.

    Raises:
        Unbatchable: for a gradient by a tensor that the examples share, which would be the sum of all of theirs.
    """
    ends = [*outputs, *inputs]
    if options.get("is_grads_batched") or not all(isinstance(t, Tensor) and internals.is_batched(t) for t in ends):
        raise Unbatchable("the loss takes a gradient by a parameter, or by another tensor that the examples share")
    if any(map(tape.is_weight, inputs)):
        raise Unbatchable("the loss takes a gradient by a parameter")
    given = [grad_outputs] if isinstance(grad_outputs, Tensor) else grad_outputs or [None] * len(outputs)
    physical = [tape.physical(output) for output in outputs]
    seeds = []
    for rows, seed in zip(physical, given, strict=True):
        if seed is None and rows[0].numel() != 1:
            raise Unbatchable("the loss takes the gradient of a tensor that is no scalar")
        seeds.append(torch.ones_like(rows) if seed is None else tape.physical(seed))
    found = torch.autograd.grad(physical, list(map(internals.wrapped, inputs)), seeds, **options)
    return tuple(
        None if gradient is None else internals.batched(gradient, tape.level, internals.batch_dimension(tensor))
        for gradient, tensor in zip(found, inputs, strict=True)
    )
