"""The per-sample gradients of a convolution kernel: products with patches of the input."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hushgrad.gradients.factors import Dense, Gradients, MeasuredNorms, Outer, cheaper_to_build, examples_at_once

# Patches repeat each pixel many times, so they are copied out a few examples at a time and stay in the cache.
_CPU_ELEMENTS = 1 << 19
_DEVICE_ELEMENTS = 1 << 26
# Gram matrices need the patches copied out twice, once to measure and once to add. A small kernel costs less to build.
_SMALL_KERNEL = 1 << 14


@dataclass(slots=True)
class Patches:
    """An `Outer` for each group of channels, whose right factor is still a strided view of the input."""

    left: Tensor  # (B, groups, T, P)
    right: Tensor  # (B, groups, ...), which reshapes to (B, groups, T, Q)

    def measure(self) -> MeasuredNorms:
        """Return each gradient's norm. This is valid for one group only, as are `add_to`, `dot` and `as_outer`."""
        measures = [self._outer(examples).measure() for examples in self._parts()]
        norms, uncancelled, factors = zip(*measures, strict=True)
        return MeasuredNorms(torch.cat(norms), torch.cat(uncancelled), (torch.cat([size for (size,) in factors]),))

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        for examples in self._parts():
            self._outer(examples).add_to(total, scales[examples])

    def dot(self, direction: Tensor) -> Tensor:
        return torch.cat([self._outer(examples).dot(direction) for examples in self._parts()])

    def dimensions(self) -> tuple[int, int, int]:
        """Return T, P and Q."""
        tokens, height = self.left.shape[2:]
        return tokens, height, self.right.shape[2:].numel() // tokens

    def as_outer(self) -> Outer:
        """Copy the patches out, and return their outer products."""
        left = self.left.flatten(0, 1)
        # In one dimension the patches reshape to overlapping rows, which would be multiplied one example at a time.
        return Outer(left, self.right.reshape(*left.shape[:2], -1).contiguous())

    def build(self) -> Tensor:
        built = self.left.new_empty(*self.left.shape[:2], *self.dimensions()[1:])
        for examples in self._parts():
            self._outer(examples).build(out=built[examples].flatten(0, 1))
        return built

    def select(self, examples: Tensor | slice) -> "Patches":
        return Patches(self.left[examples], self.right[examples])

    def _parts(self) -> list[slice]:
        each = self.right.shape[1:].numel()
        step = examples_at_once(_CPU_ELEMENTS, each) if self.left.is_cpu else max(1, _DEVICE_ELEMENTS // each)
        return [slice(start, start + step) for start in range(0, self.left.shape[0], step)]

    def _outer(self, examples: slice) -> Outer:
        return self.select(examples).as_outer()


@dataclass(slots=True)
class Kernel:
    """Gradients of a kernel of the given `shape`, held with its input channels last."""

    matrix: Gradients
    shape: torch.Size

    @classmethod
    def cheapest(cls, patches: Patches, shape: torch.Size) -> "Kernel":
        """Return the gradients of `patches`, built in full if that costs less than their ghost norms."""
        _, groups, tokens, height = patches.left.shape
        width = shape[1:].numel()
        small = height * width <= min(_SMALL_KERNEL, tokens * (height + width) * 2)
        build = groups > 1 or small or cheaper_to_build(tokens, height, width)
        return cls(Dense(patches.build()) if build else patches, shape)

    def measure(self) -> MeasuredNorms:
        return self.matrix.measure()

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        summed = total.new_zeros(self.shape[0], self.shape[1:].numel())
        self.matrix.add_to(summed, scales)
        total.add_(self._reordered(summed)[0])

    def dot(self, direction: Tensor) -> Tensor:
        return self.matrix.dot(direction.movedim(1, -1).reshape(self.shape[0], -1).contiguous())

    def build(self) -> Tensor:
        return self._reordered(self.matrix.build())

    def select(self, examples: Tensor | slice) -> "Kernel":
        return Kernel(self.matrix.select(examples), self.shape)

    def _reordered(self, values: Tensor) -> Tensor:
        return values.reshape(-1, self.shape[0], *self.shape[2:], self.shape[1]).movedim(-1, 2)
