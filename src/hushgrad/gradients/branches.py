"""Data-dependent control flow under `vmap`: models that branch on the values of tensors."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from hushgrad.data.snapshots import as_bytes
from hushgrad.gradients import internals
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import fresh_torch_state, torch_generators


class BranchSplit(BaseException):
    """The examples take different branches, and each part must run on its own."""

    def __init__(self, parts: list[list[int]]) -> None:
        self.parts = parts


class Branches:
    """Which examples of a microbatch are on the path that the current pass follows.

    Running a part on its own would redraw its randomness, and make a branch that depends on a draw rarer than it is.
    So once a branch may have depended on a draw, the pass goes on with the other examples masked, and is run again for
    them with the same draws. To spare padding masks that cost, the batch's fields and the integers computed from them
    alone are known to be deterministic.

    The last `padding` of the `size` rows are no examples, and never follow.

    Attributes:
        following: the examples whose results this pass gives.
        masked: the examples that would have left the path. What they compute from there on is discarded.
        reruns: how often the pass has been run again.
    """

    def __init__(self, size: int, device: torch.device, *, padding: int = 0) -> None:
        self.following = list(range(size - padding))
        self._waiting: list[int] = []
        self.masked: list[int] = []
        self._size = size
        self._starts = [(generator, generator.get_state()) for generator in torch_generators(device)]
        self.reruns = 0
        self._deterministic: dict[int, tuple[Tensor, int]] = {}
        self._read_a_draw = False

    def mark_deterministic(self, tensor: Tensor) -> Tensor:
        """Note that a batched tensor, as it is now, depends on no draw."""
        self._deterministic[id(tensor)] = tensor, internals.version(internals.unbatched(tensor))
        return tensor

    def is_deterministic(self, value: object) -> bool:
        """Return whether a value, or every value of a list, is known to depend on no random draw."""
        if isinstance(value, list | tuple):
            return all(map(self.is_deterministic, value))
        if not isinstance(value, Tensor) or not internals.is_batched(value):
            return True  # Under vmap, every draw is batched.
        marked = self._deterministic.get(id(value))
        return marked is not None and marked[1] == internals.version(internals.unbatched(value))

    def choose(self, tensor: Tensor) -> Tensor:
        """Return the value of a batched tensor for every example that is still following."""
        if not self.is_deterministic(tensor):
            self._read_a_draw |= not all(torch.equal(source.get_state(), start) for source, start in self._starts)
        values = internals.unbatched(tensor).detach()
        contents = as_bytes(values.cpu()).view(len(values), -1).numpy()
        outcomes = defaultdict(list)
        for example in self.following:
            outcomes[contents[example].tobytes()].append(example)
        parts = list(outcomes.values())
        if len(parts) > 1:
            if not self._read_a_draw:
                raise BranchSplit(parts)
            self.following = parts[0]
            self._waiting += [example for part in parts[1:] for example in part]
        if len(self.following) < self._size:
            left = np.flatnonzero((contents != contents[self.following[0]]).any(1))
            self.masked = np.union1d(left, np.array(self.masked, int)).tolist()
        return values[self.following[0]]

    def overwrite_masked(self, value: object) -> None:
        """Overwrite the masked examples' rows of an operand with those of an example on the path.

        The branch may be what keeps an index in range, and on an accelerator a kernel that checks its values ends the
        process. A CPU only raises, so there floats are not worth the copying. Which rows are covered, and by which,
        depends on the path alone, so a rerun computes the same values and repeats its draws.
        """
        if isinstance(value, list | tuple):
            for part in value:
                self.overwrite_masked(part)
        elif isinstance(value, Tensor) and internals.is_batched(value):
            rows = internals.unbatched(value)
            if rows.stride(0) and rows.numel() and not (rows.is_cpu and rows.is_floating_point()):
                # Through `data`, so that this does not count as a write; and once only where the tensor is expanded.
                rows = rows.data[tuple(slice(None if stride else 1) for stride in rows.stride())]
                on_path = next((row for row, masked in enumerate(self.masked) if row != masked), len(self.masked))
                rows[self.masked] = rows[on_path].clone()

    def rerun(self) -> bool:
        """Turn to the examples that were masked, and return whether there are any."""
        self.following = sorted(self._waiting)
        self._waiting = []
        self.masked = []
        self._deterministic.clear()
        if self.following:
            self.reruns += 1
            for generator, start in self._starts:
                generator.set_state(start)
        elif self.reruns:
            # The last path may have drawn less than another, whose draws must not be used again.
            stream = Keystream(int.from_bytes(torch.randint(256, (32,), dtype=torch.uint8).numpy().tobytes()))
            for generator, _ in self._starts:
                generator.set_state(fresh_torch_state(stream, generator.device))
        return bool(self.following)
