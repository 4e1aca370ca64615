"""Distributions drawn from a keystream."""

import math
from fractions import Fraction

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
    first, rest = divmod(math.floor(Fraction(probability) * 2**72), 2**64)
    leading = stream.read(size)
    candidates = np.flatnonzero(leading <= first)
    won = leading[candidates] < first
    tied = np.flatnonzero(~won)
    won[tied] = stream.read(len(tied), np.uint64) < np.uint64(rest)
    return candidates[won]


def add_normal(stream: Keystream, values: Tensor, deviation: float) -> None:
    """Add independent normal noise to a vector in place, by the Box-Muller transform.

    The tails have no cut-off: see `_log_uniform`.
    """
    pairs = (len(values) + 1) // 2
    radius = _log_uniform(stream, pairs, values).mul_(-2 * deviation**2).sqrt_()
    angle = _like(stream.read(pairs, np.int32), values).mul_(math.tau / 2**32)
    values[:pairs].addcmul_(radius, angle.cos())
    others = len(values) - pairs
    values[pairs:].addcmul_(radius[:others], angle.sin_()[:others])


def _log_uniform(stream: Keystream, count: int, like: Tensor) -> Tensor:
    """Logarithms of uniforms on (0, 1].

    A uniform known to lie below 2^-16 is 2^-16 times a fresh uniform. Applied recursively, this
    keeps the resolution in the tail and leaves the logarithm unbounded.
    """
    words = stream.read(count, np.int32)
    words &= 2**_UNIFORM_BITS - 1
    logarithms = _like(words, like).mul_(2.0**-_UNIFORM_BITS).log_()
    tail = np.flatnonzero(words < 2 ** (_UNIFORM_BITS - _TAIL_BITS))
    if len(tail):
        deeper = _log_uniform(stream, len(tail), like).sub_(_TAIL_BITS * math.log(2))
        logarithms[torch.from_numpy(tail)] = deeper
    return logarithms


def _like(words: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(words).to(like.device).to(like.dtype)
