"""Rules for layers whose input has another length in each example. They run once, on all the examples' rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.gradients.factors import Dense
from hushgrad.gradients.internals import TorchFunction
from hushgrad.gradients.per_example import PerExample, Ragged
from hushgrad.gradients.rules.linear import Segments
from hushgrad.gradients.rules.recurrent import CELLS, Cell, unrolled
from hushgrad.gradients.rules.registry import autocast, value_of
from hushgrad.gradients.tape import Decline, Tape

# Autograd forbids writing to the views that `split` gives, as an in-place activation would.
_split_copy: TorchFunction = torch.split_with_sizes_copy


def _linear(tape: Tape, each: PerExample, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(input, Ragged) or isinstance(weight, Ragged) or isinstance(bias, Ragged):
        raise Decline
    matrix = tape.weight(weight)
    shift = tape.optional_weight(bias)
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise Decline
    if any(part.layout != torch.strided or part.shape[-1:] != weight.shape[1:] for part in input.parts):
        raise Decline
    counts = [part.shape[:-1].numel() for part in input.parts]
    rows = autocast(torch.cat([part if part.ndim == 2 else part.reshape(-1, part.shape[-1]) for part in input.parts]))
    segments = Segments(counts, rows.device)
    output = segments.linear(tape, rows, matrix.value, value_of(shift))
    tape.record(output, matrix, partial(segments.outer, matrix), rows)
    tape.record(output, shift, lambda gradient: Dense(segments.padded(gradient).sum(1)))
    pieces = zip(_split_copy(output, counts), input.parts, strict=True)
    return each.joined([own if part.ndim == 2 else own.view(*part.shape[:-1], len(weight)) for own, part in pieces])


def _packed(
    cell: Cell, tape: Tape, each: PerExample, data: Tensor, batch_sizes: Tensor, hx: Any, *settings: Any
) -> tuple[Tensor, ...]:
    """Run a recurrent layer on one packed sequence from each example, by padding them."""
    if tape.fixed_shapes:
        raise Decline  # The longest sequence would set the shape that the others run in.
    if not isinstance(data, Ragged) or not isinstance(batch_sizes, Ragged) or len(settings) != 6:
        raise Decline
    starts: Sequence[Tensor] = [hx] if isinstance(hx, Tensor) else hx
    if any(isinstance(tensor, Ragged) for tensor in (*starts, *settings[0])) or starts[0].shape[1] != 1:
        raise Decline
    lengths = [len(part) for part in data.parts]
    if lengths != [len(part) for part in batch_sizes.parts] or not torch.cat(list(batch_sizes.parts)).eq(1).all():
        raise Decline
    rows = torch.cat(list(data.parts))
    segments = Segments(lengths, rows.device)
    padded = tape.batched(segments.padded(rows).unsqueeze(1))
    present = segments.padded(rows.new_ones(len(rows), 1, dtype=torch.bool))
    output, *ends = unrolled(cell, tape, padded, hx, *settings, True, present=present)
    steps = segments.unpadded(tape.physical(output)[:, 0])
    return each.joined(_split_copy(steps, lengths)), *ends


RAGGED_RULES: dict[TorchFunction, TorchFunction] = {
    F.linear: _linear,
    **{getattr(torch, name): partial(_packed, cell) for name, cell in CELLS.items()},
}
