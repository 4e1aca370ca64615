"""Independent coin flips from a keystream."""

import numpy as np

from hushgrad.randomness.keystream import Keystream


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
