"""Normal and Laplace noise, and random subsets, drawn from a keystream."""

import math
import os

import numpy as np
import torch
from torch import Tensor

from hushgrad.randomness.keystream import Keystream

# Below 2^-18 a 32-bit uniform has too few bits left, so it is drawn afresh.
_NORMAL_TAIL_BITS = 18
# A uniform below 2^-8 is 2^-8 times a fresh one. Redrawn for as long as that holds, the Laplace tail has no cut-off,
# which a pure epsilon could not pay for, and every uniform keeps 45 bits.
_LAPLACE_TAIL_BITS = 8
_FLOAT64_BITS = 53
# A CPU works through blocks that fit its cache; an accelerator wants few, large kernels.
_CPU_BLOCK = 1 << 18
_DEVICE_BLOCK = 1 << 24


class Normals:
    """Independent normal values of one standard deviation, by the Box-Muller transform in float32.

    They are made a block at a time, and each is given out once.
    """

    def __init__(self, stream: Keystream, std: float) -> None:
        self._stream = stream
        self._std = std
        self._unused = torch.empty(0)
        self._process = os.getpid()

    def take(self, limit: int, device: torch.device) -> Tensor:
        """Return at least one value and at most `limit`. The caller owns them."""
        if not self._unused.numel() or self._unused.device != device or self._process != os.getpid():
            size = _CPU_BLOCK if device.type == "cpu" else min(_DEVICE_BLOCK, max(_CPU_BLOCK, limit))
            self._unused = self._block((size + 1) // 2, device)
            self._process = os.getpid()
        count = min(limit, self._unused.numel())
        taken, self._unused = self._unused.split_with_sizes([count, self._unused.numel() - count])
        return taken

    def prepare(self, count: int) -> None:
        """Start on the keystream for the next `count` values, on another thread."""
        self._stream.read_ahead(4 * count)

    def _block(self, pairs: int, device: torch.device) -> Tensor:
        words = self._stream.read(2 * pairs, np.uint32)
        deepened = _deepen(self._stream, words[:pairs])
        integers = torch.from_numpy(words.view(np.int32)).to(device)
        values = integers.view(torch.float32).copy_(integers.view(torch.uint32))
        radius = values[:pairs]
        angle = values[pairs:]
        radius.mul_(2.0**-32).log_()
        for indices in deepened:
            radius[indices] -= _NORMAL_TAIL_BITS * math.log(2)
        radius.mul_(-2 * self._std**2).sqrt_()
        cosine = angle.mul_(math.tau / 2**32).cos()
        angle.sin_().mul_(radius)
        radius.mul_(cosine)
        return values


def _deepen(stream: Keystream, words: np.ndarray) -> list[Tensor]:
    """Redraw the uniforms below 2^-18, and list the indices of each redraw.

    A uniform known to lie below 2^-18 is 2^-18 times a fresh one. Repeated for as long as it takes,
    that keeps the resolution of the tail, and leaves it with no cut-off.
    """
    cutoff = 2 ** (32 - _NORMAL_TAIL_BITS)
    redraws = []
    indices = np.flatnonzero(words < cutoff)
    while len(indices):
        words[indices] = stream.read(len(indices), np.uint32)
        redraws.append(torch.from_numpy(indices))
        indices = indices[words[indices] < cutoff]
    return redraws


class Laplaces:
    """Independent Laplace values of one scale, as signed exponentials in float64."""

    def __init__(self, stream: Keystream, scale: float) -> None:
        self._stream = stream
        self._scale = scale

    def take(self, limit: int, device: torch.device) -> Tensor:
        """Return at least one value and at most `limit`. The caller owns them."""
        count = min(limit, _CPU_BLOCK)
        signs = np.where(self._stream.read(count) & 1, self._scale, -self._scale)
        return torch.from_numpy(self._exponentials(count) * signs).to(device)

    def prepare(self, count: int) -> None:
        """Start on the keystream for the next `count` values, on another thread."""
        self._stream.read_ahead(9 * count)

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
