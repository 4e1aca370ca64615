"""The two ways to get per-sample gradients: many examples vectorized by `vmap`, or one example by plain autograd."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hushgrad.aliases import Batch, UserModel
from hushgrad.data import failures
from hushgrad.data.records import Group, rows_of
from hushgrad.data.structure import Structure, put_together
from hushgrad.devices import has_tensor_cores, sent
from hushgrad.errors import HushgradError, ModelError
from hushgrad.gradients import internals
from hushgrad.gradients.branches import Branches
from hushgrad.gradients.clipping import Block
from hushgrad.gradients.factors import Dense, Gradients
from hushgrad.gradients.flexible import FlexibleInterception
from hushgrad.gradients.indices import INDEXING_FUNCTIONS, check_indices
from hushgrad.gradients.interception import Interception, inference_kernels_off
from hushgrad.gradients.internals import TorchFunction
from hushgrad.gradients.patches import Kernel
from hushgrad.gradients.tape import Tape, Unbatchable
from hushgrad.gradients.validators import (
    WEIGHTED_LOSSES,
    checked_loss,
    refuse_weighted_mean,
)
from hushgrad.randomness.generators import RandomGenerator, position

Loss = Callable[[UserModel, Batch], Tensor]

HAS_GRADIENT_HOOK = "a parameter has a gradient hook"
DRAWS_OUTSIDE_VMAP = "the loss draws from `random`, NumPy or a generator of its own"
_BATCH_OF_ONE = (
    "Hushgrad runs the loss, and any metric, on a batch of one example at a time, so that examples cannot mix. If this "
    "code works on a larger batch, look for squeeze() without a dimension, a reshape across examples, or statistics "
    "of the batch."
)


class Tier(IntEnum):
    """The ways to run a vectorized pass, from the fastest to the one that can run the most."""

    PLAIN = 0
    CAUTIOUS = 1
    """Keeps the usual memory layout, and gives each example its own scratch tensors."""
    FLEXIBLE = 2
    """Also runs single operations per example, and follows checkpoints and custom functions."""
    DIFFERENTIATED = 3
    """Also follows gradients that the loss takes, with ghost clipping only for linear layers."""


class PassSettings(NamedTuple):
    """How to run one vectorized pass.

    Attributes:
        fixed_shapes: Whether no kernel's shape may depend on the other examples.
        measure_memory: Whether to count the memory that an example takes.
        watch_precision: Whether to notice results in less than float32.
    """

    tier: Tier
    fixed_shapes: bool
    measure_memory: bool
    watch_precision: bool


class OpaqueField:
    """A placeholder for text and other objects in a vectorized pass, which is valid only if nothing reads them."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Unbatchable("the loss reads a field that is not a tensor")

    __getitem__ = __iter__ = __len__ = __eq__ = __repr__ = __contains__ = _refuse


@dataclass(slots=True)
class PassResult:
    """The per-sample gradients and losses of one pass, and what its settings asked it to measure."""

    blocks: dict[Block, Gradients]
    losses: Tensor
    bytes_per_example: int = 0
    reduced_precision: bool = False


class _LossValidator(TorchFunctionMode):
    def __torch_function__(
        self, func: TorchFunction, types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in WEIGHTED_LOSSES:
            refuse_weighted_mean(func, args, kwargs or {})
        if func in INDEXING_FUNCTIONS:
            check_indices(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True, slots=True)
class Passes:
    """Runs `loss(model, batch)`, and takes its gradients by `parameters` in `dtype`."""

    model: nn.Module
    loss: Loss
    parameters: dict[str, Tensor]
    device: torch.device
    dtype: torch.dtype
    unseen_generators: list[RandomGenerator]
    """Generators whose draws `vmap` cannot give to each example separately."""

    def vectorized(self, group: Group, branches: Branches, settings: PassSettings) -> PassResult:
        """Return the gradients of a microbatch. They are right for the examples left in `branches.following`.

        Raises:
            Unbatchable: if the model cannot run under `vmap`.
            BranchSplit: if the examples take different branches.
        """
        if any(map(internals.gradient_hooks, self.parameters.values())):
            raise Unbatchable(HAS_GRADIENT_HOOK)
        torch.clear_autocast_cache()  # Or autocast around the loop would keep a cast of every pass's weights.
        tape = Tape(self.parameters, len(group), self.dtype, cautious=settings.tier >= Tier.CAUTIOUS)
        tape.differentiated = settings.tier == Tier.DIFFERENTIATED
        tape.fixed_shapes = settings.fixed_shapes
        tape.tensor_cores = settings.fixed_shapes and self.dtype == torch.float32 and has_tensor_cores(self.device)
        if settings.tier < Tier.FLEXIBLE:
            return self._vectorized(
                group, Interception(tape, branches, measure_memory=settings.measure_memory), settings
            )
        mode = FlexibleInterception(tape, branches, self.parameters, measure_memory=settings.measure_memory)
        with mode.installed():
            return self._vectorized(group, mode, settings)

    def _vectorized(self, group: Group, mode: Interception, settings: PassSettings) -> PassResult:
        tape = mode.tape
        mode.watch_precision = settings.watch_precision
        fields = [
            sent(rows_of(column, group.rows), self.device).unsqueeze(1) if isinstance(column, Tensor) else OpaqueField()
            for column in group.columns
        ]
        positions = list(map(position, self.unseen_generators))
        try:
            losses = self.forward_vectorized(mode, group.structure, fields).reshape(-1)
            if list(map(position, self.unseen_generators)) != positions:
                raise Unbatchable(DRAWS_OUTSIDE_VMAP)
            blocks = tape.backward(losses)
            mode.check()  # A checkpointed segment has run again.
        finally:
            mode.forget()
        if settings.measure_memory:
            tape.count_operands(fields, [part.matrix if isinstance(part, Kernel) else part for part in blocks.values()])
        return PassResult(blocks, losses.detach(), tape.bytes_used() // len(group), mode.reduced_precision)

    def forward_vectorized(
        self, mode: Interception, structure: Structure, fields: list[Tensor | OpaqueField]
    ) -> Tensor:
        """Run the loss under `vmap` and `mode`, and return one loss for each row of the `fields`.

        A row is a batch of one example in central training, and one client's minibatch in local training.
        """
        tape = mode.tape
        mark = mode.branches.mark_deterministic
        with inference_kernels_off(), internals.vmap_level(tape.size) as tape.level:
            batched = (mark(tape.batched(field)) if isinstance(field, Tensor) else field for field in fields)
            batch = put_together(structure, batched)
            mode.begin()
            with mode.watching():
                value = mode.result(self.loss(self.model, batch))
            mode.check()
            return tape.physical(checked_loss(value))

    def forward_sequential(self, example: Group) -> Tensor:
        """Return the loss of one example, computed on ordinary tensors."""
        torch.clear_autocast_cache()  # Or a cast made before the last optimizer step would be reused.
        batch = example.batch(self.device)
        try:
            with _LossValidator():
                value = self.loss(self.model, batch)
        except Exception as error:
            if len(example) == 1 and not isinstance(error, HushgradError):
                error.add_note(_BATCH_OF_ONE)
            raise
        return checked_loss(value).reshape(1)

    def sequential(self, example: Group) -> PassResult:
        """Return one example's gradients, or NaN if it fails where failures count as zero."""
        try:
            return self.backward_sequential(example)
        except (Exception, SystemExit) as error:
            failures.report_or_raise(error)
        # A gradient that is not finite makes its whole unit count as zero.
        name, parameter = next(item for item in self.parameters.items() if item[1].numel())
        values = torch.full((1, *parameter.shape), torch.nan, dtype=self.dtype, device=self.device)
        return PassResult({Block(name): Dense(values)}, values.new_full((1,), torch.nan))

    def backward_sequential(self, example: Group) -> PassResult:
        """Return one example's gradients by plain `backward`, which is what checkpointing and hooks expect."""
        with gradients_set_aside(list(self.model.parameters())):
            loss = self.forward_sequential(example)
            # The loss may itself have called `backward`, or may use trainable tensors from outside the model.
            with gradients_set_aside([*self.parameters.values(), *_leaves(loss)]):
                if loss.requires_grad:
                    loss.backward()
                found = {name: p.grad for name, p in self.parameters.items() if p.grad is not None and p.numel()}
        blocks: dict[Block, Gradients] = {
            Block(name): Dense(gradient.detach().to_dense().to(self.dtype)[None]) for name, gradient in found.items()
        }
        return PassResult(blocks, loss.detach())


def raise_if_refusal(error: BaseException) -> None:
    """Raise what ended a vectorized pass if it refuses the model or exits, since a slower path would only repeat it."""
    cause = error.__cause__ or error
    if isinstance(cause, ModelError | SystemExit) and not failures.are_contained():
        raise cause from None


def averaging(passes: Passes, size: int) -> Passes:
    """Return a copy of `passes` whose loss is the mean over a minibatch of `size` examples."""
    return replace(passes, loss=partial(_mean_loss, passes.loss, size))


def _mean_loss(loss: Loss, size: int, model: nn.Module, batch: Batch) -> Tensor:
    with _BatchNormOfOne() if size == 1 else nullcontext():
        value = loss(model, batch)
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return checked_loss(value)
    if value.numel() not in (1, size):
        raise ModelError(
            f"The loss must return one value per example, shape (B,), or their mean, but gave shape "
            f"{tuple(value.shape)} for a minibatch of {size}. Reduce over the other dimensions."
        )
    return value.mean()


class _BatchNormOfOne(TorchFunctionMode):
    """Lets BatchNorm turn a single value into zero. PyTorch's error would stop a run at a client's short minibatch."""

    def __torch_function__(
        self, func: TorchFunction, types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.batch_norm or args[1] is not None or args[0].numel() != args[0].shape[1]:
            return func(*args, **kwargs)
        zeros = args[0] * 0
        return zeros if kwargs["bias"] is None else zeros + kwargs["bias"].view(zeros.shape)


@contextmanager
def gradients_set_aside(tensors: list[Tensor]) -> Iterator[None]:
    """Return a context that starts with no `.grad` on `tensors`, and ends with the ones that they had."""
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
