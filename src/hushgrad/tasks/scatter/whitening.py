"""Centring and partly whitening the features, from three noised queries.

Clipping spends an example's whole bound on a few strong directions, and noise then drowns the weak ones that tell
similar classes apart. Whitening evens them out, but a full covariance of thousands of features would be mostly noise.
So channels and cells are whitened separately, and only their strongest combinations together.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.scatter.transform import CELLS, unit_length
from hushgrad.training.progress import with_progress

_CHUNK = 256
_CORNER = 32
_DIRECTIONS = 64
# Full whitening is a power of 1/2. It would give the many directions that hold nothing as much weight as the rest.
_FACTOR_POWER = 0.25
_CORNER_POWER = 0.45
_MIN_VARIANCE = 1e-3


class Whitening(nn.Module):
    """Takes features (B, channels, cells) to rows of norm 1. Until it has learned, it only flattens them."""

    mean: Tensor
    channels: Tensor
    cells: Tensor
    directions: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, CELLS))
        self.register_buffer("channels", torch.eye(channels))
        self.register_buffer("cells", torch.eye(CELLS))
        self.register_buffer("directions", torch.zeros(_CORNER**2, _DIRECTIONS))

    def forward(self, features: Tensor) -> Tensor:
        rows = self.channels.T @ (features - self.mean) @ self.cells
        corner = rows[:, :_CORNER, :_CORNER]
        corner -= (corner.flatten(1) @ self.directions @ self.directions.T).view_as(corner)
        return unit_length(rows.flatten(1))


def learn_whitening(features: Tensor, queries: Queries) -> Whitening:
    """Return the whitening of `features`, learned with all that is left of `queries`.

    Each stage is estimated on the output of those before it. The noisier an answer, the less it changes.
    """
    whitening = Whitening(features.shape[1])
    whole = queries.left
    stages = ((_learn_mean, 0.1), (_learn_factors, 0.2), (_learn_corner, 0.7))
    for learn, part in with_progress(iter(stages), done=0, total=len(stages), what="Whitening"):
        so_far = (whitening(chunk.float()).view_as(chunk) for chunk in features.split(_CHUNK))
        learn(whitening, so_far, queries, part * whole)
    return whitening


def _learn_mean(whitening: Whitening, chunks: Iterator[Tensor], queries: Queries, share: float) -> None:
    mean = queries.sum(chunks, bound=1, share=share) / queries.size
    # It is shrunk to the part of its squared length that is not noise. The true mean's is at most 1.
    noise = mean.numel() * (queries.deviation(share) / queries.size) ** 2
    signal = (mean.square().sum() - noise).clamp(0, 1)
    whitening.mean.copy_(mean * signal / (signal + noise))


def _learn_factors(whitening: Whitening, chunks: Iterator[Tensor], queries: Queries, share: float) -> None:
    factors = (whitening.channels, whitening.cells)
    bound = math.sqrt(2)
    totals = queries.sum(map(_both_moments, chunks), bound=bound, share=share)
    for factor, total in zip(factors, totals.split([factor.numel() for factor in factors]), strict=True):
        variances, vectors, floor = _spectrum(total.view_as(factor), bound * queries.deviation(share), queries.size)
        factor.copy_(vectors * (variances + floor + _MIN_VARIANCE) ** -_FACTOR_POWER)


def _learn_corner(whitening: Whitening, chunks: Iterator[Tensor], queries: Queries, share: float) -> None:
    corners = (unit_length(chunk[:, :_CORNER, :_CORNER].flatten(1)) for chunk in chunks)
    total = queries.second_moment(corners, bound=1, share=share)
    variances, vectors, floor = _spectrum(total, queries.deviation(share), queries.size)
    kept = (variances / max(floor, 1 / len(total))).clamp(min=1) ** -_CORNER_POWER
    whitening.directions.copy_((vectors * (1 - kept).sqrt())[:, :_DIRECTIONS])


def _both_moments(features: Tensor) -> Tensor:
    """For each example, the products of its channels and those of its cells, each scaled to norm 1."""
    return torch.cat([unit_length(moment.flatten(1)) for moment in (features @ features.mT, features.mT @ features)], 1)


def _spectrum(total: Tensor, noise_std: float, size: int) -> tuple[Tensor, Tensor, float]:
    """The mean's eigenvalues from the largest down, their vectors, and the largest that its noise alone would give."""
    values, vectors = torch.linalg.eigh((total + total.T) / (2 * size))
    return values.flip(0).clamp(min=0), vectors.flip(1), noise_std * math.sqrt(2 * len(total)) / size
