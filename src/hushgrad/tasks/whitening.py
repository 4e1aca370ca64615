"""The noised queries that centre and partly whiten features, each row of which has a norm of at most 1.

Clipping spends an example's whole bound on its mean and a few strong directions, and noise then drowns the weak ones
that tell similar classes apart. The noisier an answer is, the less it is allowed to change.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hushgrad.mechanism.queries import Queries, Vectors


class Spectrum(NamedTuple):
    """The eigenvalues of a noised second moment from the largest down, and their vectors as columns.

    `floor` is the largest eigenvalue that its noise alone would give.
    """

    variances: Tensor
    vectors: Tensor
    floor: float


def learn_mean(rows: Vectors, queries: Queries, share: float) -> Tensor:
    """Return the noised mean of `rows`, shrunk to the part of its squared length that is not noise."""
    mean = queries.sum(rows, bound=1, share=share) / queries.size
    noise = mean.numel() * (queries.deviation(share) / queries.size) ** 2
    signal = (mean.square().sum() - noise).clamp(0, 1)
    return mean * signal / (signal + noise)


def learn_directions(rows: Vectors, queries: Queries, share: float, *, count: int, power: float) -> Tensor:
    """Return a matrix `D` of up to `count` columns, such that `row - row @ D @ D.T` weakens the strongest directions.

    A direction is scaled by its variance to the power `-power`, where a power of 1/2 would whiten it fully.
    """
    total = queries.second_moment(rows, bound=1, share=share)
    variances, vectors, floor = spectrum(total, queries.deviation(share), queries.size)
    kept = (variances / max(floor, 1 / len(total))).clamp(min=1) ** -power
    return (vectors * (1 - kept).sqrt())[:, :count]


def spectrum(total: Tensor, noise_std: float, size: int) -> Spectrum:
    """Return the spectrum of the mean of `size` outer products, from their noised `total`."""
    values, vectors = torch.linalg.eigh((total + total.T) / (2 * size))
    # An eigenvector's sign differs between platforms, but the sites of a federation must agree on it.
    vectors = vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
    return Spectrum(values.flip(0).clamp(min=0), vectors.flip(1), noise_std * math.sqrt(2 * len(total)) / size)
