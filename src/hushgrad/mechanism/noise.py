"""Gaussian noise on a sum."""

import math

import torch
from torch import Tensor

from hushgrad.randomness import Keystream, Normals

# The noised sum is rounded to about 2^-10 standard deviations, so its low bits say nothing of the sampler.
_GRID_BITS = 10
# A grid is never finer than this many bits below the sensitivity, or a sum counted in its steps could overflow.
_FINEST_BITS = 60


class GaussianNoise:
    def __init__(self, stream: Keystream, *, sensitivity: float, noise_multiplier: float) -> None:
        deviation = sensitivity * noise_multiplier
        self._grid = 2.0 ** round(max(math.log2(deviation) - _GRID_BITS, math.log2(sensitivity) - _FINEST_BITS))
        self._normals = Normals(stream, deviation / self._grid)

    def add_to(self, total: Tensor, *, divisor: float = 1) -> None:
        """Turn a vector of at least float32 into `round(total + noise) / divisor`, in place."""
        start, size = 0, total.numel()
        while start < size:
            noise = self._normals.take(size - start, total.device)
            part = total[start : (start := start + noise.numel())]
            torch.add(noise, part, alpha=1 / self._grid, out=part).round_().mul_(self._grid / divisor)
        if not total.is_cpu:
            # The host would otherwise make the accelerator wait for the next release's keystream.
            self._normals.prepare(size)
