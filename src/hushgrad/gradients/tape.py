"""The record of how one vectorized pass used the trainable parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from hushgrad.gradients import internals
from hushgrad.gradients.clipping import Block, FullPrecision
from hushgrad.gradients.factors import Dense, Gradients, combine

# A smaller output's gradient is kept until the backward pass ends, which costs less than tapping it.
_TAPPED_ELEMENTS = 1 << 19


class Decline(Exception):
    """A rule does not cover this call, which then runs under plain `vmap`."""


class Unbatchable(BaseException):
    """This pass cannot be trusted. It is no `Exception`, so that a model's own handlers let it by."""


class Differentiates(Unbatchable):
    """The loss takes gradients itself, which only a pass that is made for that can follow."""


@dataclass(slots=True)
class Weight:
    """An operand that all examples share. It is trained if it has a `block`."""

    value: Tensor
    block: Block | None = None
    transposed: bool = False

    def t(self) -> "Weight":
        """Return the transposed matrix, or a stack of matrices with each one transposed."""
        return Weight(self.value.mT, self.block, not self.transposed)


@dataclass(slots=True)
class _Use:
    """One use of a weight. It holds what was saved until its gradients are made, and then those."""

    block: Block
    make: Callable[..., Gradients]
    saved: tuple[Tensor, ...]
    versions: list[int]
    dtype: torch.dtype
    gradients: Gradients | None = None

    def receive(self, gradient: Tensor, *recomputed: Tensor) -> None:
        tensors = (gradient, *(recomputed or self.saved))
        operands = [t.to(self.dtype) if t.dtype != self.dtype and t.is_floating_point() else t for t in tensors]
        self.gradients = self.make(*operands)
        self.saved = ()


class _Tap(torch.autograd.Function):
    """Hands a use its gradient as the backward pass goes by, so that what it no longer needs is freed at once."""

    @staticmethod
    def forward(context: Any, output: Tensor, anchor: Tensor, use: _Use) -> Tensor:
        context.use = use
        context.mark_dirty(output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        use = context.use
        context.use = None
        with FullPrecision(gradient.device):
            use.receive(gradient)
        return gradient, None, None


class _CheckpointedTap(torch.autograd.Function):
    """A tap whose use's tensors are saved by autograd, so that a checkpointed segment drops and recomputes them."""

    @staticmethod
    def forward(context: Any, output: Tensor, anchor: Tensor, use: _Use, saved: tuple[Tensor, ...]) -> Tensor:
        context.use = use
        context.save_for_backward(*saved)
        context.mark_dirty(output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        use = context.use
        context.use = None
        recomputed = context.saved_tensors
        with FullPrecision(gradient.device):
            use.receive(gradient, *recomputed)
            # An adapter's gradients are far smaller than the activations that they are made from.
            use.gradients = combine([use.gradients])
        return gradient, None, None, None


class Tape:
    """What a rule works with: physical tensors in and out, and a place to record uses of weights.

    A physical tensor has the examples along dimension 0, then the shape that the model sees.
    """

    def __init__(self, parameters: dict[str, Tensor], size: int, dtype: torch.dtype, *, cautious: bool) -> None:
        self.size = size
        self.level = 0
        # A cautious pass keeps the usual memory layout and gives each example its own scratch tensors.
        self.cautious = cautious
        self.changed_layout = False
        # A loss that differentiates runs backward passes of its own, which must not set off taps.
        self.differentiated = False
        self.follows_checkpoints = False
        self.recomputing = False
        # Then a rule must not give a kernel a shape that depends on the other examples.
        self.fixed_shapes = False
        # Then the factors of a product in bfloat16 stay in that type.
        self.tensor_cores = False
        self._parameters = parameters
        self._dtype = dtype
        # Rules compute with detached proxies, so a gradient that reaches a real parameter went round them.
        self._weights = {id(p): Weight(p.detach().requires_grad_(), Block(name)) for name, p in parameters.items()}
        self.parameter_ids = frozenset(self._weights)
        self._views: dict[int, Tensor] = {}
        self._derived: list[Tensor] = []
        self._uses: list[_Use] = []
        self._edges: list[tuple[GradientEdge, _Use]] = []
        # Asking for this tensor's gradient makes the backward pass visit every tap.
        self._anchor = torch.empty(0, requires_grad=True)
        self._counted: list[Tensor] = []

    def physical(self, tensor: Tensor) -> Tensor:
        """Return the rows that an operand stands for, with the examples along dimension 0.

        Raises:
            Decline: if the operand is not a tensor.
        """
        if not isinstance(tensor, Tensor):
            raise Decline
        if id(tensor) in self.parameter_ids:
            tensor = self.own_view(tensor)
        if internals.is_batched(tensor):
            return internals.unbatched(tensor)
        return tensor.expand(self.size, *tensor.shape)

    def batched(self, physical: Tensor) -> Tensor:
        """Return a physical tensor as the model sees it: one example's row, under `vmap`."""
        return internals.batched(physical, self.level)

    def weight(self, tensor: Tensor) -> Weight:
        """Return an operand that all the examples share.

        Raises:
            Decline: if the operand differs between examples, or is not a dense tensor.
        """
        weight = self._weights.get(id(tensor))
        if weight is not None:
            if weight.transposed and weight.value.ndim > 2:
                raise Decline
            return weight
        if not isinstance(tensor, Tensor) or internals.is_batched(tensor) or tensor.layout != torch.strided:
            raise Decline
        return Weight(tensor)

    def matrices(self, tensor: Tensor) -> Weight:
        """Return `weight(tensor)` for a stack of matrices, each of which may be transposed."""
        weight = self._weights.get(id(tensor))
        return weight if weight is not None and weight.transposed else self.weight(tensor)

    def is_weight(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is a trained parameter, or a view of one that rules recognise."""
        return id(tensor) in self._weights

    def set_trained(self, parameter: Tensor, name: str, trained: bool) -> None:
        """Say whether the uses of a parameter that are still to come pass a gradient to it."""
        self._views.pop(id(parameter), None)
        proxy = parameter.detach().requires_grad_(trained)
        self._weights[id(parameter)] = Weight(proxy, Block(name) if trained else None)

    def optional_weight(self, tensor: Tensor | None) -> Weight | None:
        """Return `weight(tensor)`, or None for an operand that is absent."""
        return None if tensor is None else self.weight(tensor)

    def makes_gradients_of(self, *weights: Weight | None) -> bool:
        """Return whether autograd need pass no gradient to these operands.

        It must for a loss that differentiates, and for an operand that was made from a parameter round the tape.
        """
        are_known = (weight is None or weight.block is not None or not weight.value.requires_grad for weight in weights)
        return not self.differentiated and all(are_known)

    def record(
        self,
        output: Tensor,
        weight: Weight | None,
        gradients: Callable[..., Gradients],
        *saved: Tensor,
        takes_bfloat16: bool = False,
    ) -> None:
        """Record one use of a weight, from which its per-sample gradients are made in the backward pass.

        Args:
            output: the physical result of the use. It must not be a view that the model can write to, since a write
                would drop it from the graph.
            weight: what was used. Nothing is recorded for None, or for a weight that is not trained.
            gradients: `gradients(gradient of output, *saved)` returns the per-sample gradients, such as a `Dense`.
            *saved: the physical tensors that `gradients` needs.
            takes_bfloat16: whether `gradients` may be given bfloat16. Otherwise it gets float32 or float64.
        """
        if weight is None or weight.block is None or output.grad_fn is None or not output.numel():
            return
        keeps_type = takes_bfloat16 and self.tensor_cores and output.dtype == torch.bfloat16
        dtype = output.dtype if keeps_type else self._dtype
        if self.follows_checkpoints and saved and self._can_tap(output) and internals.is_checkpointing():
            use = _Use(weight.block, gradients, (), [], dtype)
            _CheckpointedTap.apply(output, self._anchor, use, saved)
            self._uses.append(use)
            return
        if self.recomputing:
            return
        use = _Use(weight.block, gradients, saved, list(map(internals.version, saved)), dtype)
        self._uses.append(use)
        if output.numel() >= _TAPPED_ELEMENTS and self._can_tap(output):
            _Tap.apply(output, self._anchor, use)
        else:
            self._edges.append((get_gradient_edge(output), use))

    def _can_tap(self, output: Tensor) -> bool:
        return not self.differentiated and not internals.is_view(output)

    def own_view(self, parameter: Tensor) -> Tensor:
        """Return the parameter as each example's own copy, so that autograd keeps their gradients apart."""
        if id(parameter) not in self._views:
            self._views[id(parameter)] = self.derive(self._weights[id(parameter)])
        return self._views[id(parameter)]

    def derive(self, weight: Weight) -> Tensor:
        """Return a batched view of a weight, which rules still recognise as that weight."""
        if internals.current_level() not in (None, self.level):
            raise Differentiates("a parameter is used inside another torch.func transform")
        # The view is kept for later uses, which may want a gradient even if this one does not.
        with torch.inference_mode(False), torch.enable_grad():
            physical = weight.value.expand(self.size, *weight.value.shape)
        self.record(physical, weight, (lambda g: Dense(g.mT)) if weight.transposed else Dense)
        view = self.batched(physical)
        self._weights[id(view)] = weight
        self._derived.append(view)  # An id is unique only while its object lives.
        return view

    def count_memory(self, physical: Tensor) -> None:
        """Include a tensor in `bytes_used`."""
        self._counted.append(physical)

    def count_operands(self, fields: Iterable[object], gradients: Iterable[Gradients]) -> None:
        """Include in `bytes_used` a pass's input fields, and those of its gradients that are built in full."""
        self._counted += [field for field in fields if isinstance(field, Tensor)]
        self._counted += [part.values for part in gradients if isinstance(part, Dense)]

    def bytes_used(self) -> int:
        """Return the memory behind the counted tensors, leaving out what the examples share."""
        storages = [t.untyped_storage() for t in self._counted if t.layout == torch.strided and t.stride(0)]
        return sum({id(storage): storage.nbytes() for storage in storages}.values())

    def backward(self, losses: Tensor) -> dict[Block, Gradients]:
        """Run one backward pass that computes no weight gradient, and return every block's per-sample gradients."""
        if not losses.requires_grad:
            return {}
        if any(list(map(internals.version, use.saved)) != use.versions for use in self._uses):
            raise Unbatchable("a layer's input is overwritten after use")
        wanted: tuple[Tensor | GradientEdge, ...] = (
            self._anchor,
            *(edge for edge, _ in self._edges),
            *self._parameters.values(),
        )
        found = internals.gradients_of_sum(losses, wanted)
        for name in reversed(self._parameters):
            if found.pop() is not None:
                raise Unbatchable(f"{name} is used where operations cannot be seen, such as TorchScript")
        by_block = defaultdict(list)
        with FullPrecision(losses.device):
            # Popping frees each tensor as soon as nothing needs it.
            while self._edges:
                _, use = self._edges.pop()
                gradient = found.pop()
                if gradient is not None:
                    use.receive(gradient)
            while self._uses:
                use = self._uses.pop()
                if use.gradients is not None:
                    by_block[use.block].append(use.gradients)
            self._join_overlaps(by_block)
            return {block: combine(by_block.pop(block)) for block in list(by_block)}

    def _join_overlaps(self, by_block: dict[Block, list[Gradients]]) -> None:
        """Overlapping ranges of one parameter have cross terms, so build them into a single block."""
        for name in {block.name for block in by_block if block.span is not None}:
            shape = self._parameters[name].shape
            blocks = [block for block in by_block if block.name == name]
            spans = sorted(block.span or (0, shape[0]) for block in blocks)
            if any(before[1] > after[0] for before, after in pairwise(spans)):
                parts = {block: combine(by_block.pop(block)).build() for block in blocks}
                whole = parts[blocks[0]].new_zeros(self.size, *shape)
                for block, values in parts.items():
                    part = block.of(whole.transpose(0, 1)).transpose(0, 1)
                    part.add_(values.reshape(part.shape))
                by_block[Block(name)] = [Dense(whole)]
