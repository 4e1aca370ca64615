"""The updates that clients send back after local training."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hushgrad.gradients.clipping import Block, FullPrecision, select
from hushgrad.gradients.factors import Gradients

# The memory that the clients of one chunk may take, for their weights and for a pass through the model.
CHUNK_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class Updates:
    """Some clients' results, neither clipped nor noised, ready for `GradientSum.add(blocks, losses, positions)`.

    Attributes:
        blocks: global minus local weights, kept as low-rank factors where that is cheaper. A missing block is zero.
        losses: each client's mean loss over the examples that it saw; 0 if it has none.
        positions: each client's index in the cohort.
        examples: how many examples each client holds.
        shapes: those of the trained parameters, in order.
    """

    blocks: dict[Block, Gradients]
    losses: Tensor
    positions: Tensor
    examples: Tensor
    shapes: dict[str, torch.Size]

    def __len__(self) -> int:
        return len(self.positions)

    def split(self) -> Iterator["Updates"]:
        """Yield the same clients, in parts that are small enough to build with `dense`."""
        limit = dense_clients(self.shapes, self.losses.dtype)
        for start in range(0, len(self), limit):
            part = slice(start, start + limit)
            yield Updates(
                select(self.blocks, part), self.losses[part], self.positions[part], self.examples[part], self.shapes
            )

    def dense(self) -> Tensor:
        """Return the updates in full, (clients, parameters), in the order of `GradientSum.flat`."""
        sizes = [shape.numel() for shape in self.shapes.values()]
        flat = self.losses.new_zeros(len(self), sum(sizes))
        parts = dict(zip(self.shapes, flat.split(sizes, 1), strict=True))
        with FullPrecision(flat.device):
            for block, gradients in self.blocks.items():
                parts[block.name].copy_(gradients.build().reshape(len(self), -1))
        return flat


def dense_clients(shapes: dict[str, torch.Size], dtype: torch.dtype) -> int:
    """Return how many updates fill a chunk when they are built in full."""
    return max(1, CHUNK_BYTES // max(1, dtype.itemsize * sum(shape.numel() for shape in shapes.values())))
