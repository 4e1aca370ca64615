"""The classifier, which takes images, or their features where those were computed beforehand."""

import torch
from torch import Tensor, nn

from hushgrad.tasks.scatter.transform import CELLS, channel_count, scattering
from hushgrad.tasks.scatter.whitening import Whitening

# The transform's intermediate maps then fit the cache.
CHUNK = 64
# Of the head's inputs. At a threshold of 1, an example is clipped once its probabilities are off by about 1/6.
_LENGTH = 6.0


class Scatter(nn.Module):
    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        planes, _, _ = shape
        self.whitening = Whitening(channel_count(planes))
        self.head = nn.Linear(channel_count(planes) * CELLS, classes)

    def forward(self, inputs: Tensor) -> Tensor:
        """Class scores of images (B, planes, height, width), or of `stored` features (B, features)."""
        if inputs.ndim == 2:
            return self.head(inputs.to(self.head.weight.dtype))
        return torch.cat([self(stored(self.whitening, scattering(chunk))) for chunk in inputs.split(CHUNK)])


def stored(whitening: Whitening, features: Tensor) -> Tensor:
    """The head's inputs. Half precision halves their memory, and costs no accuracy."""
    return (_LENGTH * whitening(features.float())).half()
