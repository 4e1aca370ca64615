"""Grouped matrix products, by which a mixture of experts gives each token the matrix of its own expert."""

from functools import partial

import torch
from torch import Tensor

from hushgrad.gradients import internals
from hushgrad.gradients.clipping import Block
from hushgrad.gradients.factors import OneExpert, combine
from hushgrad.gradients.rules.linear import Segments
from hushgrad.gradients.rules.registry import rule
from hushgrad.gradients.tape import Decline, Tape, Weight


@rule(internals.grouped_mm)
def grouped_mm(
    tape: Tape, input: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: None = None
) -> Tensor:
    """Multiply each expert's matrix by the rows that all the examples route to it.

    Expert `e` gets an example's rows from `offs[e - 1]` up to `offs[e]`.
    """
    stack = tape.matrices(mat2)
    if offs is None or bias is not None or out_dtype is not None or input.ndim != 2 or input.dtype != mat2.dtype:
        raise Decline
    if mat2.ndim != 3 or offs.shape != mat2.shape[:1] or (stack.block is not None and stack.block.span is not None):
        raise Decline
    inputs = tape.physical(input)
    ends = tape.physical(offs).long().contiguous()
    counts = ends.diff(dim=1, prepend=ends.new_zeros(tape.size, 1)).cpu()
    if not inputs.numel() or (counts < 0).any() or (counts.sum(1) != inputs.shape[1]).any():
        raise Decline
    places = torch.arange(inputs.shape[1], device=ends.device).repeat(tape.size, 1)
    order = torch.searchsorted(ends, places, right=True).flatten().argsort(stable=True)
    routed = inputs.flatten(0, 1).index_select(0, order).split(counts.sum(0).tolist())
    outputs = []
    with torch.autocast(inputs.device.type, enabled=False):  # The grouped product has no autocast.
        for expert, (rows, matrix) in enumerate(zip(routed, stack.value.unbind(), strict=True)):
            if len(rows):
                block = None if stack.block is None else Block(stack.block.name, (expert, expert + 1))
                weight = Weight(matrix, block, stack.transposed).t()
                segments = Segments(counts[:, expert].tolist(), rows.device)
                outputs.append(segments.linear(tape, rows, weight.value))
                tape.record(outputs[-1], weight, partial(_of_expert, segments, weight), rows)
    return tape.batched(torch.cat(outputs).index_select(0, order.argsort()).unflatten(0, inputs.shape[:2]))


def _of_expert(segments: Segments, weight: Weight, gradient: Tensor, inputs: Tensor) -> OneExpert:
    return OneExpert(combine([segments.outer(weight, gradient, inputs)]))
