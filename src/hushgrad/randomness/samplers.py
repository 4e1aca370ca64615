"""Distributions drawn from a keystream."""

import math

import numpy as np
import torch
from torch import Tensor

from hushgrad.randomness.keystream import Keystream

_UNIFORM_BITS = 31
# Below 2^-16 a uniform has too few bits left, so it is drawn afresh.
_TAIL_BITS = 16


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


def add_normal(stream: Keystream, values: Tensor, deviation: float) -> None:
    """Add independent normal noise to a vector in place, by the Box-Muller transform in float32."""
    count = values.shape[0]
    pairs = (count + 1) // 2
    words = stream.read(2 * pairs, np.int32)
    deepened = _deepen(stream, words[:pairs])
    integers = torch.from_numpy(words).to(values.device)
    radius, angle = integers.view(torch.float32).copy_(integers).view(2, pairs).unbind()
    radius.mul_(2.0**-_UNIFORM_BITS).log_()
    for places in deepened:
        radius[places] -= _TAIL_BITS * math.log(2)
    radius.neg_().sqrt_()
    angle.mul_(math.tau / 2**32)
    first, second = values.split_with_sizes([pairs, count - pairs])
    first.addcmul_(radius, angle.cos(), value=deviation * math.sqrt(2))
    if count % 2:
        radius, angle = radius[:-1], angle[:-1]
    second.addcmul_(radius, angle.sin_(), value=deviation * math.sqrt(2))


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
