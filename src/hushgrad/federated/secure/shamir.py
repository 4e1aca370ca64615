"""Shamir secret sharing over the largest 16-bit prime, for many secrets and holders at once.

A secret is drawn as 16 field elements (255.99 bits) and keys are derived from it, so a share is no longer than its
secret. Client i holds the polynomial's value at i + 1.
"""

import math
import os

import numpy as np

PRIME = 65521
ELEMENT = np.dtype("<u2")
SECRET_SIZE = 32


def draw(count: int) -> np.ndarray:
    """Return `count` fresh secrets, as bytes of shape (count, SECRET_SIZE)."""
    return _uniform(count, SECRET_SIZE // ELEMENT.itemsize).view(np.uint8)


def split(secrets: np.ndarray, holders: np.ndarray, threshold: int) -> np.ndarray:
    """Return each holder's share of every secret: bytes of shape (holders, secrets, SECRET_SIZE)."""
    constant = secrets.view(ELEMENT)
    points = (holders + 1).astype(np.uint32)[:, None, None]
    values = np.zeros((len(holders), *constant.shape), np.uint32)
    for coefficient in (*_uniform(threshold - 1, *constant.shape), constant):
        values = (values * points + coefficient) % PRIME
    return values.astype(ELEMENT).view(np.uint8)


def combine(shares: np.ndarray, holders: np.ndarray) -> np.ndarray:
    """Return the secrets behind `shares` (secrets, threshold, SECRET_SIZE), each with its own row of `holders`."""
    points = holders.astype(np.int64) + 1
    # Lagrange interpolation at 0.
    numerators = np.ones_like(points)
    denominators = np.ones_like(points)
    for column in points.T[:, :, None]:
        itself = column == points
        numerators = numerators * np.where(itself, 1, column) % PRIME
        denominators = denominators * np.where(itself, 1, column - points) % PRIME
    weights = numerators * _inverse(denominators) % PRIME
    return (np.einsum("st,ste->se", weights, shares.view(ELEMENT)) % PRIME).astype(ELEMENT).view(np.uint8)


def _inverse(values: np.ndarray) -> np.ndarray:
    """Return the inverse of each value modulo PRIME, by Fermat's little theorem."""
    power = np.ones_like(values)
    for bit in f"{PRIME - 2:b}":
        power = power * power * (values if bit == "1" else 1) % PRIME
    return power


def _uniform(*shape: int) -> np.ndarray:
    """Return uniform field elements, by rejection sampling from the operating system's generator."""
    count = math.prod(shape)
    kept = np.empty(0, ELEMENT)
    while len(kept) < count:
        drawn = np.frombuffer(os.urandom((count - len(kept)) * ELEMENT.itemsize), ELEMENT)
        kept = np.concatenate([kept, drawn[drawn < PRIME]], dtype=ELEMENT)
    return kept.reshape(shape)
