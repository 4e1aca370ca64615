"""Attention through its fused kernel, which `vmap` would run one example at a time."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from hushgrad.gradients.rules.registry import rule
from hushgrad.gradients.tape import Decline, Tape


@rule(F.scaled_dot_product_attention)
def attention(
    tape: Tape,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Run scaled dot-product attention on all the examples at once."""
    if not query.ndim == key.ndim == value.ndim >= 2 or (attn_mask is not None and attn_mask.ndim > query.ndim):
        raise Decline
    operands = [tape.physical(tensor) for tensor in (query, key, value)]
    if attn_mask is not None:
        mask = tape.physical(attn_mask)
        operands.append(mask.reshape(tape.size, *[1] * (query.ndim - attn_mask.ndim), *attn_mask.shape))
    if query.ndim < 4:
        return tape.batched(F.scaled_dot_product_attention(*_with_mask(operands), *args, **kwargs))
    # The fused kernels take four dimensions, so the examples join the model's own batch dimension.
    inner = max(operand.shape[1] for operand in operands)
    operands = [operand.expand(-1, inner, *operand.shape[2:]).flatten(0, 1) for operand in operands]
    mixed = F.scaled_dot_product_attention(*_with_mask(operands), *args, **kwargs)
    return tape.batched(mixed.unflatten(0, (tape.size, inner)))


def _with_mask(operands: list[Tensor]) -> list[Any]:
    return operands if len(operands) == 4 else [*operands, None]
