"""The classifier, which takes images, or their features where those were computed beforehand."""

import torch
from torch import Tensor, nn

from hushgrad.tasks.scatter.transform import CELLS, channel_count, scattering
from hushgrad.tasks.scatter.whitening import Whitening

# The transform's intermediate maps then fit the cache.
CHUNK = 64
# The norm of the head's inputs.
# At a clipping norm of 1, an example is clipped once its probabilities are off by about 1/6.
_LENGTH = 6.0


class Scatter(nn.Module):
    """A linear classifier on the whitened scattering features of an image."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        planes, _, _ = shape
        self.whitening = Whitening(channel_count(planes))
        self.head = nn.Linear(channel_count(planes) * CELLS, classes)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return class scores of images (B, planes, height, width), or of their `head_inputs` (B, features)."""
        if inputs.ndim == 2:
            return self.head(inputs.to(self.head.weight.dtype))
        return torch.cat([self(head_inputs(self.whitening, scattering(chunk))) for chunk in inputs.split(CHUNK)])


def head_inputs(whitening: Whitening, features: Tensor) -> Tensor:
    """Return the whitened features as the head takes them. Half precision saves memory at no cost in accuracy."""
    return (_LENGTH * whitening(features.float())).half()
