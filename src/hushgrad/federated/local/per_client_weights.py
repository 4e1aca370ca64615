"""Vectorized passes over clients whose weights differ, as they do after the first local step.

The central engine's rules assume shared weights, so from then on they decline every trained parameter. The few
rules below take their place, and all other operations run under `vmap` on each client's weights in full.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.aliases import KeywordArguments
from hushgrad.federated.local.weights import ClientIndex, Copies, Factors, LocalWeights
from hushgrad.gradients import internals
from hushgrad.gradients.clipping import Block
from hushgrad.gradients.factors import Dense, EmbeddingRows, Gradients, Outer
from hushgrad.gradients.interception import READS_VALUES, Interception
from hushgrad.gradients.internals import TorchFunction
from hushgrad.gradients.passes import Passes
from hushgrad.gradients.rules import RULES
from hushgrad.gradients.rules.linear import record_product
from hushgrad.gradients.tape import Decline, Tape, Unbatchable, Weight


class PerClientTape(Tape):
    """A tape on which each of the `active` clients has its own values of the trained parameters."""

    def __init__(
        self, weights: LocalWeights, active: ClientIndex, passes: Passes, size: int, *, cautious: bool
    ) -> None:
        super().__init__(passes.parameters, size, passes.dtype, cautious=cautious)
        self.active = active
        self._held = weights.held
        self._as_shared = False
        self._lent: list[tuple[Tensor, int]] = []

    def weight(self, tensor: Tensor) -> Weight:
        """Return a shared operand. A trained parameter is declined, except under `as_shared`."""
        weight = super().weight(tensor)
        if weight.block is not None and not self._as_shared:
            raise Decline
        return weight

    @contextmanager
    def as_shared(self) -> Iterator[None]:
        """Let a central rule record the use of a weight, for a caller that sees to its values."""
        self._as_shared = True
        try:
            yield
        finally:
            self._as_shared = False

    def trained(self, tensor: Tensor) -> tuple[Weight, Factors | Copies]:
        """Return a trained parameter and the clients' values of it. Any other operand is declined."""
        weight = super().weight(tensor)
        if weight.block is None:
            raise Decline
        return weight, self._held[weight.block.name]

    def values(self, tensor: Tensor) -> Tensor:
        """Return each client's own values of an operand, with no use recorded."""
        weight = super().weight(tensor)
        if weight.block is None:
            return tensor.expand(self.size, *tensor.shape)
        return self._held[weight.block.name].values(self.active).detach().requires_grad_()

    def derive(self, weight: Weight) -> Tensor:
        """Return each client's own values of a weight as a batched tensor, and record the use."""
        if internals.current_level() not in (None, self.level):
            raise Unbatchable("a parameter is used inside another torch.func transform")
        assert weight.block is not None
        with torch.inference_mode(False), torch.enable_grad(), internals.outside_vmap():
            values = self._held[weight.block.name].values(self.active).detach().requires_grad_()
            physical = values.expand(values.shape)
        self._lent.append((physical, internals.version(physical)))
        self.record(physical, weight, Dense)
        self.count_memory(physical)
        return self.batched(physical)

    def backward(self, losses: Tensor) -> dict[Block, Gradients]:
        """Return every block's per-client gradients, unless the model wrote to a client's weights."""
        if any(internals.version(tensor) != version for tensor, version in self._lent):
            raise Unbatchable("the model writes to its own tensors")
        return super().backward(losses)


class SharedWeightsInterception(Interception):
    """The mode for the first local step, when all clients still have the global weights."""

    def __torch_function__(
        self, func: TorchFunction, types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        # Autocast rounds factors and whole weights differently, so an update would show which way it was made.
        if internals.is_any_autocast_enabled():
            self._interruption = Unbatchable("the loss runs under autocast")
            raise self._interruption
        return super().__torch_function__(func, types, args, kwargs)


class PerClientInterception(SharedWeightsInterception):
    """The mode for the later local steps, which tries the per-client rules after the central ones decline."""

    tape: PerClientTape

    def __torch_function__(
        self, func: TorchFunction, types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        # With shared weights these may see the parameter itself, which here holds the global values.
        if (func is Tensor.detach or func in READS_VALUES) and id(args[0]) in self.tape.parameter_ids:
            args = self._with_views(args)
        return super().__torch_function__(func, types, args, kwargs)

    def _ordinary(self, func: TorchFunction, args: Any, kwargs: KeywordArguments) -> Any:
        if func in _RULES and internals.current_level() == self.tape.level:
            try:
                with internals.outside_vmap():
                    return _RULES[func](self.tape, *args, **kwargs)
            except (Decline, TypeError):
                pass
        return super()._ordinary(func, args, kwargs)


def _linear(tape: PerClientTape, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    (shared, held) = tape.trained(weight)
    inputs = tape.physical(input)
    if weight.ndim != 2 or not input.ndim or not input.numel() or (bias is not None and bias.shape != weight.shape[:1]):
        raise Decline
    if isinstance(held, Factors) and held.form is not Outer:
        raise Decline
    rows = inputs.reshape(tape.size, -1, inputs.shape[-1])
    output = held.linear(tape.active, rows)
    # A sum is no view, so the model may write to it.
    output = output + (0 if bias is None else tape.physical(bias)[:, None])
    record_product(tape, output, rows, shared, None)
    return tape.batched(output.view(*inputs.shape[:-1], -1))


def _embedding(tape: PerClientTape, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    _, held = tape.trained(weight)
    if not isinstance(held, Factors) or held.form is not EmbeddingRows or not input.numel():
        raise Decline
    with tape.as_shared():
        shared = tape.physical(RULES[F.embedding](tape, input, weight, *args, **kwargs))
    indices = tape.physical(input).reshape(tape.size, -1).long()
    change = held.looked_up(tape.active, indices, shared.detach().reshape(*indices.shape, -1))
    return tape.batched(shared + change.view(shared.shape))


def _convolution(
    operation: TorchFunction,
    tape: PerClientTape,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    tape.trained(weight)
    kernels = tape.values(weight)
    biases = [None] * tape.size if bias is None else tape.values(bias)
    central: Any = RULES[operation]
    convolve, axes = central.args

    def client_by_client(images: Tensor, shared: Tensor, *_: object, **geometry: Any) -> Tensor:
        # On a CPU this is up to twice as fast as the grouped convolution that vmap would make.
        operands = zip(images.chunk(tape.size), kernels.view(-1, *shared.shape), biases, strict=True)
        return torch.cat([convolve(*own, **geometry) for own in operands])

    with tape.as_shared():
        return central.func(client_by_client, axes, tape, input, weight, bias, *args, **kwargs)


_CONVOLUTIONS = F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d
_RULES: dict[TorchFunction, Callable[..., Tensor]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    **{operation: partial(_convolution, operation) for operation in _CONVOLUTIONS},
}
