"""Choosing how many examples to run at once."""

import math
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.data.records import Group

# Examples of a new shape are first run this many at a time, to measure their memory.
_TRIAL_SIZE = 2
# On a CPU, small tensors stay in the cache and are not mapped afresh from the system each time.
_CPU_BYTES = 96 << 20
# Every pass reads all the weights, so a large model needs more examples to repay that.
_BYTES_PER_MODEL_BYTE = 2
# Every pass also pays Python's overhead on each parameter.
_BYTES_PER_PARAMETER = 2 << 20
_DEVICE_MEMORY_DIVISOR = 4


class Microbatches:
    """Sizes microbatches: to at most `size` examples, or if that is None by the memory that examples took."""

    def __init__(self, size: int | None) -> None:
        self._automatic = size is None
        self._limit = math.inf if size is None else checks.count("microbatch_size", size)
        self._cpu_bytes = _CPU_BYTES
        self._example_bytes: dict[Hashable, int] = {}

    def size(self, group: Group, device: torch.device) -> int:
        """Return the size of the next microbatch of `group`, chosen so that the rest come out even."""
        limit = self._limit
        if self._automatic:
            example_bytes = self._example_bytes.get(group.shapes())
            limit = min(limit, _TRIAL_SIZE if example_bytes is None else max(1, self._budget(device) // example_bytes))
        return math.ceil(len(group) / math.ceil(len(group) / limit))

    def needs_measuring(self, group: Group) -> bool:
        """Return whether the memory of examples of this shape is still to be measured."""
        return self._automatic and group.shapes() not in self._example_bytes

    def learn(self, group: Group, bytes_per_example: int) -> None:
        """Remember the memory that each example of this shape takes."""
        self._example_bytes[group.shapes()] = max(1, bytes_per_example)

    def halve(self, group: Group) -> None:
        """From now on, run at most half as many examples as `group`, which did not fit."""
        self._limit = math.ceil(len(group) / 2)

    def start_over(self, parameters: Iterable[Tensor]) -> None:
        """Forget what was learned, as the model has changed."""
        self._example_bytes.clear()
        sizes = [parameter.numel() * parameter.element_size() for parameter in parameters]
        self._cpu_bytes = max(_CPU_BYTES, _BYTES_PER_MODEL_BYTE * sum(sizes), _BYTES_PER_PARAMETER * len(sizes))

    def _budget(self, device: torch.device) -> int:
        if device.type == "cuda":
            return torch.cuda.get_device_properties(device).total_memory // _DEVICE_MEMORY_DIVISOR
        return self._cpu_bytes
