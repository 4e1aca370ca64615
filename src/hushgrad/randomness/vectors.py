"""The vectors that noise is made in: NumPy's on a CPU, and tensors on an accelerator.

Noise is made on several threads. NumPy keeps to the thread that calls it, where PyTorch would start more from each.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Vector: TypeAlias = Any
"""An array or a tensor. All those in one expression are of one kind, which a union of the two could not say."""

UsePiece = Callable[[int, Vector], None]
"""Takes where a piece of noise starts among all that was asked for, and the piece, which it may overwrite."""


def as_vector(tensor: Tensor) -> Vector:
    """Return `tensor` in the form that its device's noise has. They share their memory."""
    return tensor.numpy() if tensor.is_cpu else tensor


def library_of(vector: Vector) -> ModuleType:
    """Return the module whose functions take `vector`."""
    return torch if isinstance(vector, Tensor) else np


def add_scaled(target: Vector, source: Vector, scale: float) -> None:
    """Add `scale` times `source` to `target`, in place."""
    if isinstance(target, Tensor):
        target.add_(source, alpha=scale)
    else:
        target += source if scale == 1 else source * float(scale)
