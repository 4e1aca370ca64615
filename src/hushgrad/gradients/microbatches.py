"""Choosing how many examples to run at once.

Kernels are chosen by shape, and round differently. In float32 on a CPU that moves a sum by about 1e-6 clipping norms,
unless an input is huge and cancels, which the threat model lists as a limit. In reduced precision it can move it by a
good part of one, so there one more example must not change the shape that the others run in: every microbatch of one
example shape has the same size, and a short one is padded.
"""

import math
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.data.records import Group
from hushgrad.devices import free_memory
from hushgrad.gradients.sharded import held_bytes

# Examples of a new shape are first run this many at a time, to measure their memory.
_TRIAL_SIZE = 2
# On a CPU, small tensors stay in the cache and are not mapped afresh from the system each time.
_CPU_BYTES = 96 << 20
# Every pass reads all the weights, so a large model needs more examples to repay that.
_BYTES_PER_MODEL_BYTE = 2
# Every pass also pays Python's overhead on each parameter.
_BYTES_PER_PARAMETER = 2 << 20
# The rest is for the sum, the noise and the optimizer's state, which do not exist yet when memory is first measured.
_FREE_MEMORY_FRACTION = 0.5
# An accelerator finishes a smaller pass than this before the host has launched it, so a pass is no cheaper for less.
_DEVICE_BYTES_PER_PARAMETER = 64 << 20
# A batch is larger than its mean by this many standard deviations in one step in forty, which takes one more pass.
_BATCH_DEVIATIONS = 2
# On a CPU, with microbatches of this fraction of a batch, an eighth of the work goes on padding.
_FIXED_FRACTION = 0.25
# Tokens of many lengths make many short microbatches, and each of them is padded.
_FIXED_FRACTION_OF_TOKENS = 1 / 16
_DEFAULT_BATCH_SIZE = 64


class Microbatches:
    """Sizes microbatches: to at most `size` examples, or if that is None by the memory that examples took.

    Attributes:
        fixed: Whether all microbatches of one example shape must have one size. Once set, it stays.
        expected_batch_size: A public figure for the units in a batch, which bounds that size.
        one_shape: Whether the type of the data, and not its records, shows that all examples have one shape.
    """

    def __init__(self, size: int | None) -> None:
        self.fixed = False
        self.expected_batch_size = _DEFAULT_BATCH_SIZE
        self.one_shape = False
        self._automatic = size is None
        self._limit = math.inf if size is None else checks.count("microbatch_size", size)
        self._budget = _CPU_BYTES
        self._busy_bytes: int | None = None
        self._example_bytes: dict[Hashable, int] = {}

    def size(self, group: Group) -> int:
        """Return how many of `group` to run next. Unless sizes are fixed, the rest then come out even."""
        limit = self._most(group)
        return min(len(group), limit) if self.fixed else math.ceil(len(group) / math.ceil(len(group) / limit))

    def padded(self, group: Group) -> Group:
        """Return the microbatch `group`, followed by copies of its first example if it is shorter than it must be."""
        missing = self._most(group) - len(group) if self.fixed else 0
        return group[[*range(len(group)), *[0] * missing]] if missing > 0 else group

    def is_new(self, group: Group) -> bool:
        """Return whether no pass has run on examples of this shape."""
        return group.shapes() not in self._example_bytes

    def needs_measuring(self, group: Group) -> bool:
        """Return whether the memory of examples of this shape is still to be measured."""
        return self._automatic and self.is_new(group)

    def learn(self, group: Group, bytes_per_example: int) -> None:
        """Remember the memory that each example of this shape takes."""
        self._example_bytes[group.shapes()] = max(1, bytes_per_example)

    def example_bytes(self, group: Group) -> int:
        """Return the memory that each example of this shape took, or 1 if that was not measured."""
        return self._example_bytes[group.shapes()]

    def halve(self, group: Group) -> bool:
        """From now on, run half as many examples as in the pass on `group`, which did not fit. False if it had one."""
        size = len(self.padded(group))
        self._limit = math.ceil(size / 2)
        return size > 1

    def start_over(self, parameters: Iterable[Tensor], device: torch.device) -> None:
        """Forget what was learned, as the model has changed."""
        self._example_bytes.clear()
        sizes = list(map(held_bytes, parameters))
        self._busy_bytes = None if device.type == "cpu" else _DEVICE_BYTES_PER_PARAMETER * len(sizes)
        free = free_memory(device)
        if free is None:
            self._budget = max(_CPU_BYTES, _BYTES_PER_MODEL_BYTE * sum(sizes), _BYTES_PER_PARAMETER * len(sizes))
        else:
            self._budget = int(free * _FREE_MEMORY_FRACTION)

    def _most(self, group: Group) -> int:
        if not self._automatic:
            return int(self._limit)
        example_bytes = self._example_bytes.get(group.shapes())
        if example_bytes is None:
            return int(min(self._limit, _TRIAL_SIZE))
        fitting = max(1, self._budget // example_bytes)
        return int(min(self._limit, self._fixed_size(group, fitting, example_bytes) if self.fixed else fitting))

    def _fixed_size(self, group: Group, fitting: int, example_bytes: int) -> int:
        """Return the one size for `group`'s shape. It follows from public figures and that shape's type and memory."""
        # Powers of two, so that the size hardly depends on which examples were measured.
        fitting = _power_of_two(fitting)
        expected = self.expected_batch_size
        usual = math.ceil(expected * _FIXED_FRACTION)
        has_tokens = any(
            isinstance(column, Tensor) and column.ndim == 2 and column.dtype in (torch.int32, torch.int64)
            for column in group.columns
        )
        has_many_shapes = has_tokens and not self.one_shape
        if self._busy_bytes is None:
            small = max(2, math.ceil(expected * _FIXED_FRACTION_OF_TOKENS)) if has_many_shapes else usual
            return min(fitting, usual, small)
        most = min(fitting, _power_of_two(self._busy_bytes // example_bytes))
        if has_many_shapes:
            return min(most, usual)
        large_batch = expected + _BATCH_DEVIATIONS * math.sqrt(expected)
        return math.ceil(large_batch / math.ceil(large_batch / most))


def _power_of_two(count: int) -> int:
    """Return the largest power of two that is at most `count`, and at least 1."""
    return 1 << max(1, count).bit_length() - 1
