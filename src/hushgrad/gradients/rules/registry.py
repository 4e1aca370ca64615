"""The table of rules, and what several of them share."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from hushgrad.gradients.internals import TorchFunction
from hushgrad.gradients.tape import Weight

Rule = TypeVar("Rule", bound=TorchFunction)

RULES: dict[TorchFunction, TorchFunction] = {}


def rule(*operations: TorchFunction) -> Callable[[Rule], Rule]:
    """Register a rule: a function that takes a `Tape` and then an operation's own arguments.

    The rule runs outside `vmap`, and must keep the rows of its physical tensors apart. It raises `Decline` for a call
    that it does not cover.

    Args:
        *operations: the PyTorch functions that the rule replaces.

    Returns:
        A decorator that registers a function and returns it unchanged.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register


def value_of(weight: Weight | None) -> Tensor | None:
    """Return the tensor that a rule should compute with for `weight`, or None if there is no weight."""
    return None if weight is None else weight.value


def autocast(tensor: Tensor) -> Tensor:
    """Return the cast that autocast is about to make, so that a rule records the input that the kernel saw."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
