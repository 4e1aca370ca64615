"""Normal deviates from a keystream, by the Box-Muller transform in float32."""

import math
import os

import numpy as np
import torch
from torch import Tensor

from hushgrad.randomness.keystream import Keystream

_UNIFORM_BITS = 31
# Below 2^-16 a uniform has too few bits left, so it is drawn afresh.
_TAIL_BITS = 16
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
        taken, self._unused = self._unused[:most], self._unused[most:]
        return taken

    def prepare(self, count: int) -> None:
        """Start on the keystream for the next `count` values, on another thread."""
        self._stream.read_ahead(4 * count)

    def _block(self, pairs: int, device: torch.device) -> Tensor:
        words = self._stream.read(2 * pairs, np.int32)
        deepened = _deepen(self._stream, words[:pairs])
        integers = torch.from_numpy(words).to(device)
        values = integers.view(torch.float32).copy_(integers)
        radius, angle = values[:pairs], values[pairs:]
        radius.mul_(2.0**-_UNIFORM_BITS).log_()
        for places in deepened:
            radius[places] -= _TAIL_BITS * math.log(2)
        radius.mul_(-2 * self._deviation**2).sqrt_()
        cosine = angle.mul_(math.tau / 2**32).cos()
        angle.sin_().mul_(radius)
        radius.mul_(cosine)
        return values


def _deepen(stream: Keystream, words: np.ndarray) -> list[Tensor]:
    """Make `words` 31-bit uniforms, redraw those below 2^-16, and list the places of each redraw.

    A uniform known to lie below 2^-16 is 2^-16 times a fresh one. Repeated for as long as it takes,
    that keeps the resolution of the tail, and leaves it with no cut-off.
    """
    mask, least = 2**_UNIFORM_BITS - 1, 2 ** (_UNIFORM_BITS - _TAIL_BITS)
    words &= mask
    (places,), redraws = (words < least).nonzero(), []
    while len(places):
        words[places] = stream.read(len(places), np.int32) & mask
        redraws.append(torch.from_numpy(places))
        places = places[words[places] < least]
    return redraws
