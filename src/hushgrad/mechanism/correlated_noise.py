"""Noise that is correlated across steps: each step adds a fresh draw, and takes back part of the earlier ones.

`accounting.correlation` has the mathematics. The buffers here would let their reader remove the noise, so they are as
secret as its key, and nothing saves them. Whenever they do not lead up to the very step that is being noised, as after
resuming or skipping, they start again from zero. That only zeroes entries of the matrix, which costs no privacy.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from hushgrad.accounting.correlation import Banded, BufferedToeplitz, CorrelatedGaussian
from hushgrad.mechanism.noise import Draws, GaussianNoise
from hushgrad.randomness import Keystream
from hushgrad.randomness.vectors import UsePiece, Vector, add_scaled, as_vector


class CorrelatedNoise(GaussianNoise):
    """Adds noise that is correlated as `description` says to each step's gradient.

    An auxiliary query gets independent noise at the same multiplier. That costs no more than its fraction, since one
    step's part of the cost is at least that of c(0) = 1.
    """

    def __init__(self, stream: Keystream, description: CorrelatedGaussian, *, sensitivity: float) -> None:
        super().__init__(stream, sensitivity=sensitivity, noise_multiplier=description.noise_multiplier)
        self._description = description
        self._filter: _Filter | None = None
        self._expected: tuple[object, ...] = ()

    def add_to_step(self, step: int, parts: Sequence[tuple[Tensor, float]], *, divisor: float) -> None:
        size = sum(part.numel() for part, _ in parts)
        device = parts[0][0].device
        context = size, device, os.getpid()
        if self._filter is None or self._expected != (step, *context):
            self._filter = None  # The old buffers are freed before the new are made.
            self._filter = _FILTERS[type(self._description)](self._description, self._draws, size, device)
        # A step that fails halfway leaves buffers that are of no step at all.
        self._expected = ()
        self._filter.expect(size, device)
        for part, sensitivity in parts:
            self._add(self._filter, part, divisor, sensitivity)
        self._filter.finish_step()
        self._expected = (step + 1, *context)


class _Filter(ABC):
    """Turns independent draws z into y = z - weights @ buffers, for one coordinate of a step after another."""

    def __init__(self, weights: Sequence[float], draws: Draws, size: int, device: torch.device) -> None:
        self._weights = list(weights)
        self._draws = draws
        self._buffers = as_vector(torch.zeros(len(weights), size, dtype=torch.float32, device=device))
        self._position = 0

    def expect(self, count: int, device: torch.device, /) -> None:
        self._draws.expect(count, device)

    def draw(self, count: int, device: torch.device, use: UsePiece, /) -> None:
        ahead = self._buffers[:, self._position :]
        self._position += count

        def filter_piece(start: int, noise: Vector) -> None:
            buffers = ahead[:, start : start + len(noise)]
            # Not a matrix product, which an accelerator may take in lower precision.
            for buffer, weight in zip(buffers, self._weights, strict=True):
                add_scaled(noise, buffer, -weight)
            self._remember(noise, buffers)
            use(start, noise)

        self._draws.draw(count, device, filter_piece)

    def finish_step(self) -> None:
        self._position = 0

    @abstractmethod
    def _remember(self, noise: Vector, buffers: Vector) -> None:
        """Bring the `buffers` of some coordinates up to date with their `noise` in this step."""

    def __reduce__(self) -> NoReturn:
        raise TypeError("Correlated noise cannot be copied or saved: its state is as secret as the noise.")


class _BandedFilter(_Filter):
    """Keeps the noise of the last few steps. The newest overwrites the oldest, and the weights rotate to match."""

    def __init__(self, description: Banded, draws: Draws, size: int, device: torch.device) -> None:
        super().__init__(description.bands[::-1], draws, size, device)
        self._oldest = 0

    def finish_step(self) -> None:
        super().finish_step()
        self._oldest = (self._oldest + 1) % len(self._weights)
        self._weights.insert(0, self._weights.pop())

    def _remember(self, noise: Vector, buffers: Vector) -> None:
        buffers[self._oldest] = noise


class _BufferedFilter(_Filter):
    """Keeps a decaying sum of all the earlier noise for each exponential."""

    def __init__(self, description: BufferedToeplitz, draws: Draws, size: int, device: torch.device) -> None:
        super().__init__(description.weights, draws, size, device)
        self._decays = description.decays

    def _remember(self, noise: Vector, buffers: Vector) -> None:
        for buffer, decay in zip(buffers, self._decays, strict=True):
            buffer *= float(decay)
            buffer += noise


_FILTERS: dict[type, type] = {Banded: _BandedFilter, BufferedToeplitz: _BufferedFilter}
