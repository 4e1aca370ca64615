"""Picking the same features from every example, which `vmap` would do by a gather that takes twice as long."""

import torch
from torch import Tensor

from hushgrad.gradients import internals
from hushgrad.gradients.rules.registry import rule
from hushgrad.gradients.tape import Decline, Tape


@rule(torch.index_select, Tensor.index_select)
def index_select(tape: Tape, input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Pick along the last dimension of an example's tensor, by an `index` that all the examples share."""
    shared = tape.weight(index).value
    if not internals.is_batched(input) or not input.ndim or dim not in (-1, input.ndim - 1) or not input.numel():
        raise Decline
    inputs = tape.physical(input)
    picked = inputs.flatten(0, -2).index_select(1, shared)
    return tape.batched(picked.unflatten(0, inputs.shape[:-1]))
