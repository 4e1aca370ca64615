"""Normal deviates from a keystream, by the Box-Muller transform in float32."""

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
_CPU_BLOCK, _DEVICE_BLOCK = 1 << 18, 1 << 24


class Normals:
    """Independent normals of one standard deviation. They are made a block at a time, and each is given out once."""

    def __init__(self, stream: Keystream, deviation: float) -> None:
        self._stream, self._deviation = stream, deviation
        self._unused, self._process = torch.empty(0), os.getpid()

    def take(self, most: int, device: torch.device) -> Tensor:
        """At least one value and at most `most`. The caller owns them."""
        if not self._unused.numel() or self._unused.device != device or self._process != os.getpid():
            size = _CPU_BLOCK if device.type == "cpu" else min(_DEVICE_BLOCK, max(_CPU_BLOCK, most))
            self._unused, self._process = self._block((size + 1) // 2, device), os.getpid()
        count = min(most, self._unused.numel())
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
        radius, angle = values[:pairs], values[pairs:]
        radius.mul_(2.0**-32).log_()
        for places in deepened:
            radius[places] -= _NORMAL_TAIL_BITS * math.log(2)
        radius.mul_(-2 * self._deviation**2).sqrt_()
        cosine = angle.mul_(math.tau / 2**32).cos()
        angle.sin_().mul_(radius)
        radius.mul_(cosine)
        return values


def _deepen(stream: Keystream, words: np.ndarray) -> list[Tensor]:
    """Redraw the uniforms below 2^-18, and list the places of each redraw.

    A uniform known to lie below 2^-18 is 2^-18 times a fresh one. Repeated for as long as it takes,
    that keeps the resolution of the tail, and leaves it with no cut-off.
    """
    least, redraws = 2 ** (32 - _NORMAL_TAIL_BITS), []
    places = np.flatnonzero(words < least)
    while len(places):
        words[places] = stream.read(len(places), np.uint32)
        redraws.append(torch.from_numpy(places))
        places = places[words[places] < least]
    return redraws


class Laplaces:
    """Independent Laplace deviates of one scale."""

    def __init__(self, stream: Keystream, scale: float) -> None:
        self._stream, self._scale = stream, scale

    def take(self, most: int, device: torch.device) -> Tensor:
        """At least one value and at most `most`. The caller owns them."""
        count = min(most, _CPU_BLOCK)
        signs = np.where(self._stream.read(count) & 1, self._scale, -self._scale)
        return torch.from_numpy(self._exponentials(count) * signs).to(device)

    def prepare(self, count: int) -> None:
        """Start on the keystream for the next `count` values, on another thread."""
        self._stream.read_ahead(9 * count)

    def _exponentials(self, count: int) -> np.ndarray:
        uniforms, depths, places = np.empty(count), np.zeros(count), np.arange(count)
        while len(places):
            uniforms[places] = (self._stream.read(len(places), np.uint64) >> (64 - _FLOAT64_BITS)) * 2.0**-_FLOAT64_BITS
            places = places[uniforms[places] < 2.0**-_LAPLACE_TAIL_BITS]
            depths[places] += _LAPLACE_TAIL_BITS * math.log(2)
        return depths - np.log(uniforms)


def bernoulli_indices(stream: Keystream, size: int, probability: float) -> np.ndarray:
    """The sorted members of `range(size)` that each won an independent draw.

    The probability is rounded down to 72 bits. The first byte settles all but one draw in 256.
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
    """`count` sorted members of `range(size)`, with every subset exactly as likely."""
    if 2 * count > size:
        return np.setdiff1d(np.arange(size), subset_indices(stream, size, size - count), assume_unique=True)
    chosen = np.empty(0, np.int64)
    while len(chosen) < count:
        # Asking only for what is missing never overshoots, so no member is favoured by a rule for dropping some.
        draws = stream.read(count - len(chosen), np.int64) & ((1 << (size - 1).bit_length()) - 1)
        chosen = np.union1d(chosen, draws[draws < size])
    return chosen
