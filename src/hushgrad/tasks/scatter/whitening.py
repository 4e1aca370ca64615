"""Centring and partly whitening the scattering features, from three noised queries.

A full covariance of thousands of features would be mostly noise. So channels and cells are whitened separately, and
only their strongest combinations together.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.scatter.transform import CELLS, unit_length
from hushgrad.tasks.whitening import learn_directions, learn_mean, spectrum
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
    whitening.mean.copy_(learn_mean(chunks, queries, share))


def _learn_factors(whitening: Whitening, chunks: Iterator[Tensor], queries: Queries, share: float) -> None:
    factors = (whitening.channels, whitening.cells)
    bound = math.sqrt(2)
    totals = queries.sum(map(_both_moments, chunks), bound=bound, share=share)
    for factor, total in zip(factors, totals.split([factor.numel() for factor in factors]), strict=True):
        variances, vectors, floor = spectrum(total.view_as(factor), bound * queries.deviation(share), queries.size)
        factor.copy_(vectors * (variances + floor + _MIN_VARIANCE) ** -_FACTOR_POWER)


def _learn_corner(whitening: Whitening, chunks: Iterator[Tensor], queries: Queries, share: float) -> None:
    corners = (unit_length(chunk[:, :_CORNER, :_CORNER].flatten(1)) for chunk in chunks)
    whitening.directions.copy_(learn_directions(corners, queries, share, count=_DIRECTIONS, power=_CORNER_POWER))


def _both_moments(features: Tensor) -> Tensor:
    """For each example, the products of its channels and those of its cells, each scaled to norm 1."""
    return torch.cat([unit_length(moment.flatten(1)) for moment in (features @ features.mT, features.mT @ features)], 1)
