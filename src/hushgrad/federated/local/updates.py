"""What some clients send back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hushgrad.gradients.clipping import Block, FullPrecision
from hushgrad.gradients.factors import Gradients


@dataclass(frozen=True, slots=True)
class Updates:
    """Some clients' results, neither clipped nor noised, ready for `GradientSum.add(blocks, losses, positions)`.

    Attributes:
        blocks: global minus local weights, factored where that is cheaper. A missing block is zero.
        losses: each client's mean loss over the examples that it saw; 0 if it has none.
        positions: each client's place in the cohort.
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

    def dense(self) -> Tensor:
        """(clients, D), in the order of `GradientSum.flat`."""
        sizes = [shape.numel() for shape in self.shapes.values()]
        flat = self.losses.new_zeros(len(self), sum(sizes))
        parts = dict(zip(self.shapes, flat.split(sizes, 1), strict=True))
        with FullPrecision(flat.device):
            for block, gradients in self.blocks.items():
                parts[block.name].copy_(gradients.build().reshape(len(self), -1))
        return flat
