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
        self._sensitivity, self._multiplier = sensitivity, noise_multiplier
        self._grid = self._grid_for(sensitivity)
        self._normals = Normals(stream, sensitivity * noise_multiplier / self._grid)

    def add_to(self, total: Tensor, *, divisor: float = 1, sensitivity: float | None = None) -> None:
        """Turn a vector of at least float32 into `round(total + noise) / divisor`, in place.

        `sensitivity` is that of this sum, if it is not the usual one.
        """
        grid, stretch = self._grid, 1.0
        if sensitivity is not None and sensitivity != self._sensitivity:
            grid = self._grid_for(sensitivity)
            stretch = (sensitivity / grid) / (self._sensitivity / self._grid)
        start, size = 0, total.numel()
        while start < size:
            noise = self._normals.take(size - start, total.device)
            part = total[start : (start := start + noise.numel())]
            noise = noise if stretch == 1 else noise.mul_(stretch)
            torch.add(noise, part, alpha=1 / grid, out=part).round_().mul_(grid / divisor)
        if not total.is_cpu:
            # The host would otherwise make the accelerator wait for the next release's keystream.
            self._normals.prepare(size)

    def _grid_for(self, sensitivity: float) -> float:
        return 2.0 ** round(math.log2(sensitivity) + max(math.log2(self._multiplier) - _GRID_BITS, -_FINEST_BITS))
