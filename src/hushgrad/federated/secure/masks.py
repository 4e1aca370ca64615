"""Masks from AES-256 in counter mode, and masked vectors as bytes."""

from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

# A block of the vector stays in the cache while every mask passes over it.
_ZEROS = memoryview(bytes(1 << 17))
# `update_into` wants room for one cipher block more than it writes.
_SLACK = 16


def apply_masks(words: np.ndarray, masks: Iterable[tuple[bytes, bool]]) -> None:
    """For each (key, adds), add that key's mask to the unsigned `words` in place, or subtract it."""
    streams = [(Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), adds) for key, adds in masks]
    scratch = np.empty(min(len(_ZEROS), words.nbytes) + _SLACK, np.uint8)
    step = len(_ZEROS) // words.itemsize
    for start in range(0, len(words), step):
        block = words[start : start + step]
        zeros = _ZEROS[: block.nbytes]
        mask = scratch[: block.nbytes].view(words.dtype)
        for stream, adds in streams:
            stream.update_into(zeros, scratch.data)
            if adds:
                block += mask
            else:
                block -= mask


def pack(words: np.ndarray, width: int) -> bytes:
    """Return the low `width` bytes of each word."""
    if width == words.itemsize:
        return words.tobytes()
    # One plane after another: copying bytes in threes is several times slower.
    return words.view(np.uint8).reshape(len(words), -1).T[:width].tobytes()


def unpack(packed: np.ndarray, width: int, word: np.dtype) -> np.ndarray:
    """Return the words that `pack` turned into the bytes `packed`, with their high bytes zero."""
    if width == word.itemsize:
        return packed.view(word)
    spread = np.zeros((len(packed) // width, word.itemsize), np.uint8)
    for byte, plane in enumerate(packed.reshape(width, -1)):
        spread[:, byte] = plane
    return spread.view(word).ravel()
