"""Lookups in a table."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.gradients.factors import EmbeddingRows
from hushgrad.gradients.rules.registry import rule
from hushgrad.gradients.tape import Decline, Tape, Unbatchable


@rule(F.embedding)
def embedding(
    tape: Tape,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Look rows up, and record which ones each example used."""
    if max_norm is not None or scale_grad_by_freq:
        raise Unbatchable("an embedding uses max_norm or scale_grad_by_freq")
    return tape.batched(_look_up(tape, tape.physical(input), weight, padding_idx))


@rule(torch.embedding)
def raw_embedding(tape: Tape, *args: object, **kwargs: object) -> Tensor:
    """Decline the whole pass, since `vmap` would let an index that is too large read another example's table."""
    raise Unbatchable("torch.embedding is called in place of F.embedding")


@rule(F.embedding_bag)
def embedding_bag(
    tape: Tape,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Look the rows up, then let the ordinary kernel pool them as a table of their own."""
    if max_norm is not None or scale_grad_by_freq:
        raise Unbatchable("an embedding bag uses max_norm or scale_grad_by_freq")
    if input.ndim != (2 if offsets is None else 1) or not input.numel():
        raise Decline
    indices = tape.physical(input).reshape(tape.size, -1).long()
    tokens = indices.shape[1]
    rows = _look_up(tape, indices, weight, padding_idx).flatten(0, 1)
    slots = torch.arange(len(rows), device=rows.device).view_as(indices)
    skipped = None
    if offsets is None:
        starts = slots[:, :: input.shape[1]]
    else:
        bounds = tape.physical(offsets)
        # A bag that reached past its example's tokens would take in another example's.
        if ((bounds[:, 0] != 0).any() | (bounds.diff() < 0).any() | (bounds > tokens).any()).item():
            raise Unbatchable("an embedding bag's offsets are out of order")
        if include_last_offset and (bounds[:, -1] != tokens).any():
            raise Unbatchable("an embedding bag's last offset is not its input's length")
        starts = (bounds[:, :-1] if include_last_offset else bounds) + slots[:, :1]
    if padding_idx is not None:
        skipped = len(rows)
        rows = F.pad(rows, (0, 0, 0, 1))
        slots = slots.masked_fill(indices == padding_idx % len(weight), skipped)
    scales = None if per_sample_weights is None else tape.physical(per_sample_weights).flatten()
    pooled = F.embedding_bag(
        slots.flatten(), rows, starts.flatten(), mode=mode, per_sample_weights=scales, padding_idx=skipped
    )
    return tape.batched(pooled.view(tape.size, -1, rows.shape[1]))


def _look_up(tape: Tape, indices: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    try:
        table = tape.weight(weight)
    except Decline:
        table = None
    if table is None or table.transposed:
        # vmap would join the examples' tables end to end, where an index too large reads the next one.
        tables = tape.physical(weight)
        looked_up = indices.reshape(tape.size, -1, 1).long()
        rows = tables.gather(1, looked_up.expand(-1, -1, tables.shape[2]))
        if padding_idx is not None:
            rows = torch.where(looked_up == padding_idx % tables.shape[1], rows.detach(), rows)
        return rows.view(*indices.shape, tables.shape[2])
    size = tape.size
    (height, width) = weight.shape

    def of_table(gradient: Tensor, indices: Tensor) -> EmbeddingRows:
        indices = indices.reshape(size, -1).long()
        values = gradient.reshape(size, -1, width)
        if padding_idx is not None:
            values = values.masked_fill((indices == padding_idx % height)[..., None], 0)
        return EmbeddingRows(indices, values, height)

    output = F.embedding(indices, table.value, padding_idx)
    tape.record(output, table, of_table, indices)
    return output
