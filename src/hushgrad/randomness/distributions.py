"""Laplace noise and random subsets, drawn from a keystream."""

import math

import numpy as np
import torch

from hushgrad.randomness.keystream import Keystream
from hushgrad.randomness.vectors import UsePiece, as_vector

# A uniform below 2^-8 is 2^-8 times a fresh one. Redrawn for as long as that holds, the Laplace tail has no cut-off,
# which a pure epsilon could not pay for, and every uniform keeps 45 bits.
_LAPLACE_TAIL_BITS = 8
_FLOAT64_BITS = 53
_LAPLACE_BLOCK = 1 << 18


class Laplaces:
    """Independent Laplace values of one scale, as signed exponentials in float64."""

    def __init__(self, stream: Keystream, scale: float) -> None:
        self._stream = stream
        self._scale = scale

    def expect(self, count: int, device: torch.device) -> None:
        """Do nothing, as no values are made ahead."""

    def draw(self, count: int, device: torch.device, use: UsePiece) -> None:
        """Give the next `count` values to `use`, a piece at a time."""
        for start in range(0, count, _LAPLACE_BLOCK):
            size = min(count - start, _LAPLACE_BLOCK)
            signs = np.where(self._stream.read(size) & 1, self._scale, -self._scale)
            use(start, as_vector(torch.from_numpy(self._exponentials(size) * signs).to(device)))

    def _exponentials(self, count: int) -> np.ndarray:
        uniforms = np.empty(count)
        depths = np.zeros(count)
        indices = np.arange(count)
        while len(indices):
            uniforms[indices] = (
                self._stream.read(len(indices), np.uint64) >> (64 - _FLOAT64_BITS)
            ) * 2.0**-_FLOAT64_BITS
            indices = indices[uniforms[indices] < 2.0**-_LAPLACE_TAIL_BITS]
            depths[indices] += _LAPLACE_TAIL_BITS * math.log(2)
        return depths - np.log(uniforms)


def bernoulli_indices(stream: Keystream, size: int, probability: float) -> np.ndarray:
    """Return a Poisson sample: the sorted members of `range(size)`, each drawn independently with `probability`.

    The probability is rounded down to 72 bits. The first byte decides all but one draw in 256.
    """
    if probability >= 1:
        return np.arange(size)
    numerator, denominator = probability.as_integer_ratio()
    first, rest = divmod((numerator << 72) // denominator, 2**64)
    leading = stream.read(size)
    (candidates,) = (leading <= first).nonzero()
    won = leading[candidates] < first
    (tied,) = (~won).nonzero()
    won[tied] = stream.read(len(tied), np.uint64) < rest
    return candidates[won]


def subset_indices(stream: Keystream, size: int, count: int) -> np.ndarray:
    """Return `count` sorted members of `range(size)`, with every subset exactly as likely."""
    if 2 * count > size:
        return np.setdiff1d(np.arange(size), subset_indices(stream, size, size - count), assume_unique=True)
    chosen = np.empty(0, np.int64)
    while len(chosen) < count:
        # Asking only for what is missing never overshoots, so no member is favoured by a rule for dropping some.
        draws = stream.read(count - len(chosen), np.int64) & ((1 << (size - 1).bit_length()) - 1)
        chosen = np.union1d(chosen, draws[draws < size])
    return chosen
