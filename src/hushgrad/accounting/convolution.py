"""The distribution of a sum of many independent integers, by FFT, with a bound on the round-off."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hushgrad.accounting.numerics import ROUND_OFF, Floats


class Summand(NamedTuple):
    """`copies` draws of an integer that is `first`, `first` + 1, ... with probabilities `masses`."""

    first: int
    masses: Floats
    copies: int


def convolve(summands: Iterable[Summand], *, first: int, size: int) -> tuple[Floats, float]:
    """The sum's masses at `size` integers from `first` on, and a bound on the L2 norm of their error.

    Mass outside that window wraps around into it, so no entry loses any.
    """
    angles = np.arange(size // 2 + 1) * (2 * math.pi / size)
    root_minus_one = -2 * np.sin(angles / 2) ** 2 - 1j * np.sin(angles)
    fft_error = ROUND_OFF * (math.log2(size) + 4)
    log_modulus, phase, log_growth = np.zeros((3, len(angles)))
    offset = 0
    for start, masses, copies in summands:
        # Raising a transform to the power `copies` multiplies its error by as much. Summation by parts gives
        # its distance from 1 instead, with an error that shrinks at the low frequencies, which alone survive.
        centre = round(float(masses @ np.arange(len(masses))))
        tails = np.concatenate([-np.cumsum(masses[:centre]), np.cumsum(masses[:centre:-1])[::-1]])
        positions = np.arange(len(tails)) - centre
        change = root_minus_one * np.fft.rfft(np.bincount(positions % size, weights=tails, minlength=size))

        spread, second_spread = np.abs(tails).sum(), np.abs(tails) @ (np.abs(positions) + 1)
        transform_error = (fft_error + ROUND_OFF * (len(tails) // size)) * spread * angles
        cumsum_error = ROUND_OFF * np.minimum(2 * spread, second_spread * angles)

        modulus = np.maximum(np.abs(1 + change), ROUND_OFF)
        squared_change = np.maximum(2 * change.real + change.real**2 + change.imag**2, -0.9)
        log_modulus += copies * np.where(modulus > 0.5, np.log1p(squared_change) / 2, np.log(modulus))
        phase += copies * np.arctan2(change.imag, 1 + change.real)
        log_growth += copies * np.log1p((transform_error + cumsum_error) / modulus)
        offset += copies * (start + centre)

    # Frequencies that have died away are below the inverse transform's error, which is charged.
    alive = log_modulus + log_growth > -100
    spectrum = np.zeros(len(angles), dtype=complex)
    spectrum[alive] = np.exp(log_modulus[alive] + 1j * phase[alive])
    errors = np.exp(log_modulus[alive] + log_growth[alive]) * -np.expm1(-log_growth[alive])
    summed = np.fft.irfft(spectrum, size)
    # By Parseval's identity; each frequency here also stands for its mirror image.
    error = math.sqrt(2 * (errors @ errors) / size) + fft_error * math.sqrt(summed @ summed)
    return np.roll(summed, (offset - first) % size), error
