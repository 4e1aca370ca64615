"""The two ways to get per-example gradients: many examples under `vmap`, or one example alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hushgrad.gradients import internals
from hushgrad.gradients.branches import Branches
from hushgrad.gradients.clipping import Block
from hushgrad.gradients.factors import Dense, Gradients
from hushgrad.gradients.interception import Interception
from hushgrad.gradients.kernels import Kernel
from hushgrad.gradients.records import Group
from hushgrad.gradients.screening import WEIGHTED_LOSSES, checked_loss, refuse_weighted_mean
from hushgrad.gradients.structure import put_together
from hushgrad.gradients.tape import Tape, Unbatchable
from hushgrad.randomness.generators import position

Loss = Callable[[Any, Any], Tensor]


@dataclass(slots=True)
class Result:
    blocks: dict[Block, Gradients]
    losses: Tensor
    bytes_per_example: int = 0


class _LossScreen(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in WEIGHTED_LOSSES:
            refuse_weighted_mean(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True, slots=True)
class Passes:
    model: nn.Module
    loss: Loss
    parameters: dict[str, Tensor]
    device: torch.device
    dtype: torch.dtype
    unseen_generators: list[Any]
    """Generators whose draws `vmap` cannot give to each example separately."""

    def batched(self, group: Group, branches: Branches, *, cautious: bool, weigh: bool) -> Result:
        """Gradients that are right for the examples left in `branches.following`."""
        if any(parameter._backward_hooks for parameter in self.parameters.values()):
            raise Unbatchable("a parameter has a gradient hook")
        tape = Tape(self.parameters, len(group), self.dtype, cautious=cautious)
        mode = Interception(tape, branches, weigh=weigh)
        fields, shared_randomness = group.fields(self.device), list(map(position, self.unseen_generators))
        with inference_kernels_off(), internals.vmap_level(len(group)) as tape.level:
            batch = put_together(
                group.structure,
                (branches.mark_certain(tape.batched(f)) if isinstance(f, Tensor) else f for f in fields),
            )
            with mode:
                value = self.loss(self.model, batch)
            mode.check()
            value = checked_loss(value)
            losses = tape.physical(value).reshape(-1)
        if list(map(position, self.unseen_generators)) != shared_randomness:
            raise Unbatchable("the loss draws from `random`, NumPy or a generator of its own")
        blocks = tape.backward(losses)
        if weigh:
            parts = [part.matrix if isinstance(part, Kernel) else part for part in blocks.values()]
            for tensor in [*fields, *(part.values for part in parts if isinstance(part, Dense))]:
                if isinstance(tensor, Tensor):
                    tape.count_memory(tensor)
        return Result(blocks, losses.detach(), tape.bytes_used() // len(group))

    def forward_alone(self, example: Group) -> Tensor:
        torch.clear_autocast_cache()  # Or a cast made before the last optimizer step would be reused.
        batch = example.batch(self.device)
        with _LossScreen():
            value = self.loss(self.model, batch)
        return checked_loss(value).reshape(1)

    def alone(self, example: Group) -> Result:
        """One example by plain `backward`, which is what checkpointing and hooks expect."""
        with gradients_set_aside(list(self.model.parameters())):
            loss = self.forward_alone(example)
            # The loss may itself have called `backward`, or may use trainable tensors from outside the model.
            with gradients_set_aside([*self.parameters.values(), *_leaves(loss)]):
                if loss.requires_grad:
                    loss.backward()
                found = {name: p.grad for name, p in self.parameters.items() if p.grad is not None and p.numel()}
        blocks: dict[Block, Gradients] = {
            Block(name): Dense(gradient.detach().to_dense().to(self.dtype)[None]) for name, gradient in found.items()
        }
        return Result(blocks, loss.detach())


@contextmanager
def gradients_set_aside(tensors: list[Tensor]) -> Iterator[None]:
    saved = [tensor.grad for tensor in tensors]
    for tensor in tensors:
        tensor.grad = None
    try:
        yield
    finally:
        for tensor, gradient in zip(tensors, saved, strict=True):
            tensor.grad = gradient


def _leaves(loss: Tensor) -> list[Tensor]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn is not None else []
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if node.name() == "torch::autograd::AccumulateGrad"]


@contextmanager
def inference_kernels_off() -> Iterator[None]:
    """PyTorch's fused transformer kernels for inference have no batching rule."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
