"""Exact discrete Gaussian noise from a keystream, by rejection from a staircase."""

import math
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np

from hushgrad.randomness.keystream import Keystream

_SLOTS = 1 << 16
_BLOCK = 1 << 14
# A stair is at most 2^-5 scales wide, so about one candidate in 20 is rejected.
_STAIR_BITS = 5
_UNIFORM_BITS = 32


class DiscreteGaussians:
    """Independent integers z within `reach` of 0, with probabilities exactly in proportion to exp(-z^2 / 2 scale^2).

    A candidate is uniform on a stair, which is drawn by its whole number of slots in a table. It is kept if a uniform
    falls below `height` exp(-z^2 / 2 scale^2) / slots. Floating point decides that only where its error cannot matter.
    """

    def __init__(self, stream: Keystream, scale: float, reach: int) -> None:
        self._stream = stream
        self._scale = scale
        self._reach = reach
        self._width = 1 << max(0, math.floor(math.log2(scale)) - _STAIR_BITS)
        starts = np.arange(-reach, reach + 1, self._width)
        if 4 * len(starts) > _SLOTS or self._width > 1 << 32:
            raise ValueError(f"A reach of {reach} at a scale of {scale} does not fit the table.")
        peaks = np.exp(-0.5 * (np.clip(0, starts, starts + self._width - 1) / scale) ** 2)
        self._height = int((_SLOTS - len(starts) - 1) / peaks.sum())
        slots = (self._height * peaks * (1 + 1e-9)).astype(np.int64) + 1
        slots[peaks.argmax()] += _SLOTS - slots.sum()
        self._starts = np.repeat(starts, slots)
        self._slots = np.repeat(slots, slots).astype(np.uint32)

    def take(self, count: int) -> np.ndarray:
        """Return `count` values, as int64. None is kept for later, so a forked process repeats none."""
        values = np.empty(count, np.int64)
        filled = 0
        while filled < count:
            kept = self._accepted(min(_BLOCK, 2 * (count - filled) + 8))[: count - filled]
            values[filled : filled + len(kept)] = kept
            filled += len(kept)
        return values

    def _accepted(self, count: int) -> np.ndarray:
        entries = self._stream.read(count, np.uint16).astype(np.intp)
        offsets, words = self._stream.read(2 * count, np.uint32).reshape(2, count)
        values = self._starts[entries] + (offsets & (self._width - 1))
        slots = self._slots[entries]
        uniforms = words >> (32 - _UNIFORM_BITS)
        levels = np.exp(-0.5 * np.square(values / self._scale)) * float(self._height << _UNIFORM_BITS) / slots
        # The uniform's unread bits add up to 1, and a level is wrong by far less than 1.
        gaps = levels - uniforms
        kept = gaps > 2
        for index in np.flatnonzero((gaps >= -1) ^ kept):
            kept[index] = self._decide_exactly(int(values[index]), int(slots[index]), int(uniforms[index]))
        return values[kept & (values <= self._reach)]

    def _decide_exactly(self, value: int, slots: int, uniform: int) -> bool:
        """Return whether to keep a candidate, with more bits of the uniform and of the level until that is certain."""
        exponent = -((value / Fraction(self._scale)) ** 2) / 2
        bits = _UNIFORM_BITS
        while True:
            uniform = uniform << 64 | int(self._stream.read(1, np.uint64)[0])
            bits = bits + 64
            with localcontext(prec=bits):
                density = (Decimal(exponent.numerator) / exponent.denominator).exp()
                gap = density * (self._height << bits) / slots - uniform
            if not -1 <= gap <= 2:
                return gap > 2
