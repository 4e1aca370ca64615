"""Models that branch on the values of tensors."""

from collections import defaultdict

import torch
from torch import Tensor

from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import fresh_torch_state, torch_generators


class Split(BaseException):
    """The examples take different branches, and each part must run on its own."""

    def __init__(self, parts: list[list[int]]) -> None:
        self.parts = parts


class Branches:
    """Which examples of a microbatch are on the path that the current pass follows.

    Running a part on its own would redraw its randomness, and make a branch that depends on a draw
    rarer than it is. So once anything has been drawn, the pass goes on with the other examples
    masked, and is replayed for them with the same draws.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.following = list(range(size))
        self._waiting: list[int] = []
        self._starts = [(generator, generator.get_state()) for generator in torch_generators(device)]
        self.replays = 0

    def choose(self, values: Tensor) -> int:
        """An example whose row of `values` is that of every example still following."""
        rows = values.detach().cpu().reshape(len(values), -1).clone(memory_format=torch.contiguous_format)
        contents = rows.flatten().view(torch.uint8).view(len(rows), -1).numpy()
        outcomes = defaultdict(list)
        for example in self.following:
            outcomes[contents[example].tobytes()].append(example)
        parts = list(outcomes.values())
        if len(parts) > 1:
            if all(torch.equal(generator.get_state(), start) for generator, start in self._starts):
                raise Split(parts)
            self.following = parts[0]
            self._waiting += [example for part in parts[1:] for example in part]
        return self.following[0]

    def replay(self) -> bool:
        """Turn to the examples that were masked, if there are any."""
        self.following, self._waiting = sorted(self._waiting), []
        if self.following:
            self.replays += 1
            for generator, start in self._starts:
                generator.set_state(start)
        elif self.replays:
            # The last path may have drawn less than another, whose draws must not be used again.
            stream = Keystream(int.from_bytes(torch.randint(256, (32,), dtype=torch.uint8).numpy().tobytes()))
            for generator, _ in self._starts:
                generator.set_state(fresh_torch_state(stream, generator.device))
        return bool(self.following)
