"""How many examples to run at once."""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.gradients.records import Group

# Examples of a new shape are first run this many at a time, to learn what they weigh.
_TRIAL = 2
# On a CPU, small tensors stay in the cache and are not mapped afresh from the system each time.
_CPU_BYTES = 96 << 20
# Every pass reads and writes all the gradients, so a large model needs more examples to repay that.
_BYTES_PER_GRADIENT_BYTE = 2
_SHARE_OF_DEVICE = 4


class Microbatches:
    def __init__(self, size: int | None) -> None:
        self._automatic = size is None
        self._most = math.inf if size is None else checks.count("microbatch_size", size)
        self._weights: dict[Hashable, int] = {}

    def size(self, group: Group, gradients: Tensor) -> int:
        """The size of the next microbatch of `group`, chosen so that the rest come out even."""
        most = self._most
        if self._automatic:
            weight = self._weights.get(group.shapes())
            most = min(most, _TRIAL if weight is None else max(1, _budget(gradients) // weight))
        return math.ceil(len(group) / math.ceil(len(group) / most))

    def wants_weight(self, group: Group) -> bool:
        return self._automatic and group.shapes() not in self._weights

    def learn(self, group: Group, bytes_per_example: int) -> None:
        self._weights[group.shapes()] = max(1, bytes_per_example)

    def limit(self, size: int) -> None:
        self._most = size

    def forget(self) -> None:
        self._weights.clear()


def _budget(gradients: Tensor) -> int:
    if gradients.is_cuda:
        return torch.cuda.get_device_properties(gradients.device).total_memory // _SHARE_OF_DEVICE
    return max(_CPU_BYTES, _BYTES_PER_GRADIENT_BYTE * gradients.nbytes)
