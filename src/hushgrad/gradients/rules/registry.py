"""The table of rules, and what several of them share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from hushgrad.gradients.tape import Weight

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}


def rule(*operations: Any) -> Callable[[Rule], Rule]:
    """Register a function that takes a `Tape` and then the operation's own arguments.

    It runs outside `vmap`, and must keep the rows of its physical tensors apart.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register


def value_of(weight: Weight | None) -> Tensor | None:
    return None if weight is None else weight.value


def autocast(tensor: Tensor) -> Tensor:
    """The cast that autocast is about to make, so that a rule records the input that the kernel saw."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
