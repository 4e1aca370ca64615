"""Private heavy hitters: finding common tokens from one noised sum, where no client may name its own.

A client that is protected as a whole is the only holder of whatever it shows. So it spells its token into a vector of
norm 1: a hash picks one row of a table, and the bits of a checksum and of the token fill that row with equal values of
either sign. Where many clients hold one token, its bits stand out from the noise in the sum, and the checksum says so.
Reading the sum is post-processing, so no part of delta goes to a threshold.

The norm is spread over the bits, so a token needs about 15 standard deviations of holders if it has one letter, and 40
if it has 32.
"""

import hashlib
import json
import math
from collections.abc import Iterable
from itertools import product

import numpy as np

from hushgrad.mechanism.queries import MIN_HOLDERS, Token

MAX_TOKEN_BYTES = 32
# About the fewest standard deviations of holders at which a token can be read.
MIN_STDS = 15.0
_ROWS = 128
_CHECKSUM_BYTES = 3
_ROW_BITS = 8 * (_CHECKSUM_BYTES + MAX_TOKEN_BYTES)
# No text begins with this byte in UTF-8.
_NOT_TEXT = b"\xff"
# A row is read only if its checksum's mean square is this many times the noise's.
_MIN_POWER = 2.0
# Every way to flip the five least certain bits is tried.
_FLIPS = np.array(list(product((1.0, -1.0), repeat=5)))


def spell(holders: Iterable[tuple[Token, float]]) -> np.ndarray:
    """Return the sum of the vectors of tokens with so many holders each. A token that is too long adds nothing."""
    table = np.zeros((_ROWS, _ROW_BITS))
    for token, count in holders:
        name = token.encode(errors="replace") if isinstance(token, str) else _NOT_TEXT + json.dumps(token).encode()
        if len(name) <= MAX_TOKEN_BYTES:
            row, vector = _vector_of(name)
            table[row, : len(vector)] += count * vector
    return table


def read_spelt(table: np.ndarray, noise_std: float) -> dict[Token, float]:
    """Return the tokens that can be read in a noised sum of `spell`, with their noised counts."""
    found: dict[Token, float] = {}
    for row, values in enumerate(table.copy()):
        # Two tokens may share a row. The commoner is read first, and taken out.
        while (name := _strongest(row, values, noise_std)) is not None:
            _, vector = _vector_of(name)
            count = float(values[: len(vector)] @ vector)
            if count < MIN_HOLDERS + noise_std:
                break
            values[: len(vector)] -= count * vector
            token = _token_of(name)
            if token is not None:
                found[token] = found.get(token, 0.0) + count
    return found


def _vector_of(name: bytes) -> tuple[int, np.ndarray]:
    """Return the row of a token's `name`, and the vector of norm 1 that begins it."""
    row, checksum = _hashed(name)
    bits = np.unpackbits(np.frombuffer(checksum + name, np.uint8))
    return row, (2.0 * bits - 1) / math.sqrt(len(bits))


def _hashed(name: bytes) -> tuple[int, bytes]:
    digest = hashlib.sha256(name).digest()
    return digest[-1] % _ROWS, digest[:_CHECKSUM_BYTES]


def _strongest(row: int, values: np.ndarray, noise_std: float) -> bytes | None:
    """Return the name whose bits have the signs of a `row`'s `values`, but for a few uncertain ones, if any."""
    if np.mean(values[: 8 * _CHECKSUM_BYTES] ** 2) < _MIN_POWER * noise_std**2:
        return None
    for length in range(8 * _CHECKSUM_BYTES, _ROW_BITS + 1, 8):
        candidates = np.tile(values[:length], (len(_FLIPS), 1))
        candidates[:, np.argsort(np.abs(values[:length]))[: _FLIPS.shape[1]]] *= _FLIPS
        for packed in np.packbits(candidates > 0, axis=1):
            name = packed[_CHECKSUM_BYTES:].tobytes()
            if _hashed(name) == (row, packed[:_CHECKSUM_BYTES].tobytes()):
                return name
    return None


def _token_of(name: bytes) -> Token | None:
    """Return the token of `name`, or None if noise or a faulty client made up one that is no text or number."""
    try:
        token = json.loads(name.removeprefix(_NOT_TEXT)) if name.startswith(_NOT_TEXT) else name.decode()
    except ValueError:
        return None
    return token if isinstance(token, str | int | float) else None
