"""A client's part of distributed noise: rotate, scale, round to integers, and add a share of discrete noise."""

import math

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import SharedNoise
from hushgrad.gradients import GradientSum
from hushgrad.mechanism.clipping import check_clipped
from hushgrad.randomness import DiscreteGaussians, Keystream

_RADIX = 16
_PAIR = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64)
_HADAMARD = torch.kron(torch.kron(_PAIR, _PAIR), torch.kron(_PAIR, _PAIR))


class Rotation:
    """Signs and a Hadamard transform, which spread a vector's length evenly over `length` values, a power of two.

    It is a public function of the round's number. It keeps lengths, and privacy needs nothing else of it.
    """

    def __init__(self, length: int, index: int) -> None:
        signs = np.where(Keystream(index, "rotation").read(length) & 1, 1.0, -1.0)
        self._signs = torch.from_numpy(signs / math.sqrt(length))

    def apply(self, vector: Tensor) -> np.ndarray:
        """Return `vector`, padded with zeros and rotated."""
        padded = torch.zeros_like(self._signs)
        padded[: len(vector)] = vector
        return _transformed(padded.mul_(self._signs)).numpy()

    def undo(self, values: np.ndarray) -> Tensor:
        """Return the vector that `values` is the rotation of, still padded."""
        return _transformed(torch.from_numpy(values).double()).mul_(self._signs)


def _transformed(values: Tensor) -> Tensor:
    left = len(values)
    while left > 1:
        # Each pass transforms the last digit of the index, and makes it the first.
        radix = min(_RADIX, left)
        values = _HADAMARD[:radix, :radix] @ values.view(-1, radix).T
        left //= radix
    return values.view(-1)


class NoiseShare:
    """Makes the integers that a client masks. Alone they have too little noise: they are for secure aggregation.

    Args:
        noise: The noise that is accounted for.
        stream: The secret source of the noise and the rounding.
        clip: The clipping norm, which becomes `noise.threshold` steps of the grid.
        bound: The largest magnitude of a value before its noise.
        limit: The largest magnitude after it.
    """

    def __init__(self, noise: SharedNoise, stream: Keystream, *, clip: float, bound: int, limit: int) -> None:
        self._noise = noise
        self._stream = stream
        self._clip = clip
        self._bound = bound
        self._shares = DiscreteGaussians(stream, noise.scale, limit - bound)
        self._rotations: dict[int, Rotation] = {}

    def rotation(self, round_index: int) -> Rotation:
        """Return the rotation of a round. The latest is kept, as every client of a simulated round asks for it."""
        if round_index not in self._rotations:
            self._rotations = {round_index: Rotation(self._noise.length, round_index)}
        return self._rotations[round_index]

    def encode(self, total: GradientSum | None, rotation: Rotation) -> np.ndarray:
        """Return a clipped sum with this client's share of the noise, as int32. None gives the share alone."""
        values = self._shares.take(self._noise.length)
        if total is not None:
            check_clipped(total, self._clip)
            values += self.rounded(rotation.apply(total.flat) * (self._noise.threshold / self._clip))
        return values.astype(np.int32)

    def rounded(self, steps: np.ndarray) -> np.ndarray:
        """Return integers within the bound. Clamping moves no vectors apart, and unlike a refusal tells nothing."""
        steps = steps.clip(1 - self._bound, self._bound - 1)
        if self._noise.rounding == "unconditional":
            return self._dithered(steps)
        # Clipping in float32 can leave a vector too long for any draw to pass.
        steps *= self._noise.threshold / max(self._noise.threshold, float(np.linalg.norm(steps)))
        while True:
            values = self._dithered(steps)
            if int(values @ values) <= self._noise.sensitivity**2:
                return values

    def _dithered(self, steps: np.ndarray) -> np.ndarray:
        return np.floor(steps + self._stream.read(len(steps), np.uint32) * 2.0**-32).astype(np.int64)
