"""Updates as integers on a fixed grid, which is what secure aggregation can sum, and the way back."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import SharedNoise
from hushgrad.errors import UtilityWarning
from hushgrad.mechanism.noise_share import Rotation


@dataclass(frozen=True, kw_only=True)
class Quantizer(ABC):
    """A grid that every party works out for itself, from the terms and the model's size.

    Attributes:
        size: the number of trained weights.
        step: what 1 stands for in a vector that is summed.
        bound: the largest magnitude in such a vector, before any share of the noise.
        noise_stds: the standard deviation of the noise in each silo's weighted update, or one figure for all clients.
    """

    size: int
    step: float
    bound: int
    noise_stds: tuple[float, ...] = (0.0,)

    @abstractmethod
    def encode(self, client: int, update: Tensor) -> np.ndarray:
        """A client's update as the int32 vector that it masks. The server must not see it."""

    @property
    def length(self) -> int:
        """The length of a vector that is summed."""
        return self.size

    @property
    def shared_noise(self) -> SharedNoise | None:
        """The noise that clients add in shares on this grid, if they do."""
        return None

    def noise_stds_of(self, clients: Sequence[int]) -> np.ndarray:
        """The standard deviation of the noise in what each of `clients` adds to a sum."""
        return np.array([self.noise_stds[client % len(self.noise_stds)] for client in clients])

    def to_grid(self, update: Tensor, round_index: int) -> np.ndarray:
        """An update in steps of the grid, not yet rounded."""
        return update.detach().cpu().double().numpy() / self.step

    def decode(self, values: np.ndarray, round_index: int) -> Tensor:
        """The update, or sum of updates, that these integers stand for."""
        return torch.from_numpy(values).double() * self.step


@dataclass(frozen=True, kw_only=True)
class ClippedQuantizer(Quantizer):
    """For updates that are clipped, and get their noise from the server.

    Rounding towards zero lengthens neither an update nor any layer of it, so the sensitivity stays as it was.
    """

    def encode(self, client: int, update: Tensor) -> np.ndarray:
        return clamped(np.trunc(self.to_grid(update, 0)), self.bound)


@dataclass(frozen=True, kw_only=True)
class NoisedQuantizer(Quantizer):
    """For updates that hold all their noise, so that weighing, rounding and clamping them costs no privacy.

    Attributes:
        weights: gives the weights of clients, from their numbers.
    """

    weights: Callable[[np.ndarray], np.ndarray] = field(repr=False)

    def encode(self, client: int, update: Tensor) -> np.ndarray:
        values = np.rint(self.to_grid(update, 0) * self.weights(np.array([client])))
        if not (np.abs(values) <= self.bound).all():
            warnings.warn(
                f"The update of client {client} is beyond the secure sum's range of ±{self.bound * self.step:.3g}, and "
                "is clamped to it. Weight decay belongs on the server's optimizer.",
                UtilityWarning,
                stacklevel=2,
            )
        return clamped(values, self.bound)


@dataclass(frozen=True, kw_only=True)
class RotatedQuantizer(Quantizer):
    """For distributed noise. Vectors are rotated, which spreads their length evenly and so allows a finer grid.

    Rounding changes the sensitivity here, so `mechanism.noise_share` does it, together with the noise.
    """

    noise: SharedNoise

    def encode(self, client: int, update: Tensor) -> np.ndarray:
        return update.numpy()

    @property
    def length(self) -> int:
        return self.noise.length

    @property
    def shared_noise(self) -> SharedNoise:
        return self.noise

    def to_grid(self, update: Tensor, round_index: int) -> np.ndarray:
        return Rotation(self.length, round_index).apply(update) / self.step

    def decode(self, values: np.ndarray, round_index: int) -> Tensor:
        return Rotation(self.length, round_index).undo(values)[: self.size] * self.step


def rotated_length(size: int) -> int:
    """The length of a rotated vector of `size` values, which is padded to a power of two."""
    return 1 << (size - 1).bit_length()


def clamped(values: np.ndarray, limit: int) -> np.ndarray:
    """Whole `values` as int32 within ±`limit`. NaN becomes `limit`."""
    return np.nan_to_num(values, nan=limit).clip(-limit, limit).astype(np.int32)
