"""Laplace deviates from a keystream, as signed exponentials in float64."""

import math

import numpy as np
import torch
from torch import Tensor

from hushgrad.randomness.keystream import Keystream

# A uniform below 2^-8 is 2^-8 times a fresh one. Redrawn for as long as that holds, the tail has no cut-off,
# which a pure epsilon could not pay for, and every uniform keeps 45 bits.
_TAIL_BITS, _UNIFORM_BITS = 8, 53
_BLOCK = 1 << 18


class Laplaces:
    """Independent Laplace deviates of one scale."""

    def __init__(self, stream: Keystream, scale: float) -> None:
        self._stream, self._scale = stream, scale

    def take(self, most: int, device: torch.device) -> Tensor:
        """At least one value and at most `most`. The caller owns them."""
        count = min(most, _BLOCK)
        signs = np.where(self._stream.read(count) & 1, self._scale, -self._scale)
        return torch.from_numpy(self._exponentials(count) * signs).to(device)

    def prepare(self, count: int) -> None:
        """Start on the keystream for the next `count` values, on another thread."""
        self._stream.read_ahead(9 * count)

    def _exponentials(self, count: int) -> np.ndarray:
        uniforms, depths, places = np.empty(count), np.zeros(count), np.arange(count)
        while len(places):
            uniforms[places] = (self._stream.read(len(places), np.uint64) >> (64 - _UNIFORM_BITS)) * 2.0**-_UNIFORM_BITS
            places = places[uniforms[places] < 2.0**-_TAIL_BITS]
            depths[places] += _TAIL_BITS * math.log(2)
        return depths - np.log(uniforms)
