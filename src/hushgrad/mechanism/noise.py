"""Gaussian noise on a sum."""

import math

from torch import Tensor

from hushgrad.randomness import Keystream, add_normal

# The noised sum is rounded to about 2^-10 standard deviations, so its low bits say nothing of the sampler.
_GRID_BITS = 10
# A grid is never finer than this many bits below the sensitivity, or a sum counted in its steps could overflow.
_FINEST_BITS = 60
# A CPU works through blocks that fit its cache; an accelerator wants few, large kernels.
_CPU_BLOCK, _DEVICE_BLOCK = 1 << 18, 1 << 24


def add_gaussian_noise(
    stream: Keystream, total: Tensor, *, sensitivity: float, noise_multiplier: float, divisor: float = 1
) -> None:
    """Turn a vector of at least float32 into `round(total + noise) / divisor`, in place."""
    deviation = sensitivity * noise_multiplier
    grid = 2.0 ** round(max(math.log2(deviation) - _GRID_BITS, math.log2(sensitivity) - _FINEST_BITS))
    size = _CPU_BLOCK if total.is_cpu else _DEVICE_BLOCK
    for start in range(0, total.shape[0], size):
        block = total[start : start + size]
        add_normal(stream, block.mul_(1 / grid), deviation / grid)
        block.round_().mul_(grid / divisor)
