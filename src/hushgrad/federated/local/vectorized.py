"""Vectorized local training: clients with SGD step side by side under `vmap`, each as one row.

Clients share a pass only when their minibatches have the same shape, so nothing is padded or masked.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hushgrad.federated.local.clients import Client
from hushgrad.federated.local.per_client_weights import PerClientInterception, PerClientTape, SharedWeightsInterception
from hushgrad.federated.local.sgd import Sgd
from hushgrad.federated.local.weights import ClientIndex, LocalWeights, most_terms
from hushgrad.gradients import internals
from hushgrad.gradients.branches import Branches, BranchSplit
from hushgrad.gradients.clipping import Block, FullPrecision
from hushgrad.gradients.factors import Dense, Gradients
from hushgrad.gradients.interception import Interception
from hushgrad.gradients.passes import (
    DRAWS_OUTSIDE_VMAP,
    HAS_GRADIENT_HOOK,
    OpaqueField,
    Passes,
    averaging,
)
from hushgrad.gradients.state import ModelState
from hushgrad.gradients.tape import Tape, Unbatchable
from hushgrad.randomness.generators import position, torch_generators

# Clients that see at most this many examples are of one size class.
_MIN_SIZE_CLASS = 32
# Past this many ways through one pass, one client at a time is faster.
_MAX_BRANCHES = 8

# For each size of minibatch in a turn, the clients' rows and where their minibatches start.
Turn = dict[int, list[tuple[int, int]]]


def size_class(client: Client, max_terms: int) -> int:
    """Return the power of two that bounds the examples seen. It alone decides a client's form, and so its rounding.

    `max_terms` is the model's `most_terms`. Clients too large to keep any factors are of one class, and share passes.
    """
    examples = min(client.seen, 2 * max_terms + 1)
    return max(_MIN_SIZE_CLASS, 1 << (examples - 1).bit_length())


class _DeterministicBranches(Branches):
    """Refuses a branch that may depend on any draw since `starts`, even one that all the clients take.

    Going on only when they agreed would make one client's draws depend on another's.
    """

    def __init__(self, size: int, device: torch.device, starts: list[tuple[Any, Tensor]]) -> None:
        super().__init__(size, device)
        self._starts = starts

    def choose(self, tensor: Tensor) -> Tensor:
        value = super().choose(tensor)
        if self._read_a_draw:
            raise Unbatchable("the model reads the values of a tensor after a random draw")
        return value


class VectorizedTraining:
    """The local training of clients of one kind and size class. It raises `Unbatchable` if it cannot be done."""

    def __init__(
        self, clients: list[Client], passes: Passes, state: ModelState, rules: dict[str, Sgd], *, cautious: bool
    ) -> None:
        self._clients = clients
        self._passes = passes
        self._state = state
        self._cautious = cautious
        turns: dict[tuple[int, bool, int], Turn] = defaultdict(lambda: defaultdict(list))
        for row, client in enumerate(clients):
            for start, size, turn in client.minibatches:
                turns[turn][size].append((row, start))
        self._turns = [turns[turn] for turn in sorted(turns)]
        room = sum(map(max, self._turns))
        typical = 0.75 * size_class(clients[0], most_terms(passes.parameters))
        self._weights = LocalWeights(passes.parameters, rules, len(clients), room, typical)
        self._losses = torch.zeros(len(clients), dtype=passes.dtype, device=passes.device)
        self._starts = [(generator, generator.get_state()) for generator in torch_generators(passes.device)]
        self._pass_bytes = 0

    def train(self, *, measure_memory: bool) -> tuple[dict[Block, Gradients], Tensor]:
        """Return the clients' updates and mean losses. `measure_memory` prepares `bytes_per_client`."""
        passes = self._passes
        if any(map(internals.gradient_hooks, passes.parameters.values())):
            raise Unbatchable(HAS_GRADIENT_HOOK)
        shared_randomness = list(map(position, passes.unseen_generators))
        for index, turn in enumerate(self._turns):
            waiting = sorted(turn.items())
            while waiting:
                size, members = waiting.pop()
                try:
                    self._step(members, size, moved=index > 0, measure_memory=measure_memory)
                except BranchSplit as split:
                    self._state.restore()
                    if len(split.parts) > _MAX_BRANCHES:
                        raise Unbatchable("clients take many different branches") from None
                    waiting += [(size, [members[row] for row in part]) for part in split.parts]
            self._weights.end_turn()
            if list(map(position, passes.unseen_generators)) != shared_randomness:
                raise Unbatchable(DRAWS_OUTSIDE_VMAP)
        with FullPrecision(passes.device):
            blocks = {Block(name): update for name, update in self._weights.updates().items()}
        return blocks, self._losses / self._losses.new_tensor([client.seen for client in self._clients])

    def bytes_per_client(self) -> int:
        """Return the memory that one client took, after `train(measure_memory=True)`."""
        return self._pass_bytes + self._weights.nbytes() // len(self._clients)

    def _step(self, members: list[tuple[int, int]], size: int, *, moved: bool, measure_memory: bool) -> None:
        """Take one step of the `members`, whose minibatches have `size` examples. `moved` is false for the first."""
        passes = averaging(self._passes, size)
        count = len(members)
        first = members[0][0]
        last = members[-1][0]
        are_adjacent = last - first < count
        active: ClientIndex = slice(first, last + 1) if are_adjacent else torch.tensor([row for row, _ in members])
        branches = _DeterministicBranches(count, passes.device, self._starts)
        if moved:
            tape: Tape = PerClientTape(self._weights, active, passes, count, cautious=self._cautious)
            mode: Interception = PerClientInterception(tape, branches, measure_memory=measure_memory)
        else:
            tape = Tape(passes.parameters, count, passes.dtype, cautious=self._cautious)
            mode = SharedWeightsInterception(tape, branches, measure_memory=measure_memory)
        fields = list(self._fields(members, size))
        losses = passes.forward_vectorized(mode, self._clients[0].groups[0].structure, fields)
        blocks = tape.backward(losses)
        if self._state.restore():
            raise Unbatchable("the model writes to its own tensors")
        with FullPrecision(passes.device):
            self._losses[active] += losses * size
            for name, gradient in _whole(blocks, passes.parameters, count).items():
                self._weights.step(active, name, gradient, size)
        if measure_memory:
            tape.count_operands(fields, blocks.values())
            self._pass_bytes = max(self._pass_bytes, tape.bytes_used() // count)

    def _fields(self, members: list[tuple[int, int]], size: int) -> Iterator[Tensor | OpaqueField]:
        """Return a fresh copy of the minibatches' tensors, (clients, size, ...)."""
        sources = [(self._clients[row].groups[0].columns, start) for row, start in members]
        for field, column in enumerate(sources[0][0]):
            if isinstance(column, Tensor):
                parts = [columns[field].narrow(0, start, size) for columns, start in sources]
                yield torch.stack(parts).to(self._passes.device)
            else:
                yield OpaqueField()


def _whole(blocks: dict[Block, Gradients], parameters: dict[str, Tensor], count: int) -> dict[str, Gradients]:
    """Return one gradient for each parameter, where a pass may give ranges of it."""
    whole = {block.name: gradient for block, gradient in blocks.items() if block.span is None}
    for block, gradient in blocks.items():
        if block.span is not None:
            if block.name not in whole:
                whole[block.name] = Dense(parameters[block.name].new_zeros(count, *parameters[block.name].shape))
            part = whole[block.name].build()[:, slice(*block.span)]
            part.copy_(gradient.build().reshape(part.shape))
    return whole
