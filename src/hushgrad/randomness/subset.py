"""A subset of fixed size from a keystream."""

import numpy as np

from hushgrad.randomness.keystream import Keystream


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
