"""Transposes and slices of a parameter, which the other rules should still recognise."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hushgrad.gradients.clipping import Block
from hushgrad.gradients.rules.registry import rule
from hushgrad.gradients.tape import Decline, Tape, Weight


@rule(torch.t, Tensor.t, Tensor.T.__get__, Tensor.mT.__get__, torch.transpose, Tensor.transpose)  # type: ignore[attr-defined]
def transpose(tape: Tape, input: Tensor, dim0: int = 0, dim1: int = 1) -> Tensor:
    """Return the transpose of a trained matrix or stack of matrices, as a weight."""
    weight = _trained(tape, input)
    last_two = ({0, 1}, {-2, -1}, {0, -1}, {-2, 1}) if input.ndim == 2 else ({1, 2}, {-2, -1}, {1, -1}, {-2, 2})
    if input.ndim not in (2, 3) or {dim0, dim1} not in last_two:
        raise Decline
    return tape.derive(weight.t())


@rule(torch.chunk, Tensor.chunk)
def chunk(tape: Tape, input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Return equal ranges of a trained parameter's first dimension, as weights."""
    weight = _trained(tape, input)
    return _pieces(tape, weight, weight.value.chunk(chunks, dim), dim)


@rule(torch.split, Tensor.split)
def split(tape: Tape, tensor: Tensor, sizes: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Return ranges of a trained parameter's first dimension, as weights."""
    weight = _trained(tape, tensor)
    return _pieces(tape, weight, weight.value.split(sizes, dim), dim)


def _trained(tape: Tape, tensor: Tensor) -> Weight:
    weight = tape.weight(tensor)
    if weight.block is None or not torch.is_grad_enabled():
        raise Decline
    return weight


def _pieces(tape: Tape, whole: Weight, pieces: tuple[Tensor, ...], dim: int) -> tuple[Tensor, ...]:
    if dim != 0 or whole.transposed or whole.block is None or whole.block.span is not None:
        raise Decline
    spans = pairwise(accumulate(map(len, pieces), initial=0))
    name = whole.block.name
    return tuple(tape.derive(Weight(piece, Block(name, span))) for piece, span in zip(pieces, spans, strict=True))
