"""The private PyTorch interfaces that the engine rests on, kept in one place.

`torch.vmap` and `autograd.Function.vmap` reach the same C++ calls, at a cost per tapped operation
that exceeds a small layer's arithmetic.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

_functorch: Any = torch._C._functorch

is_batched: Callable[[Tensor], bool] = _functorch.is_batchedtensor
current_level: Callable[[], int | None] = _functorch.maybe_current_level
leave_vmap: Callable[[], object] = _functorch.pop_dynamic_layer_stack
return_to_vmap: Callable[[object], int] = _functorch.push_dynamic_layer_stack
is_unwritten: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
copy_on_write: Callable[[Tensor], Tensor] = torch._lazy_clone


@contextmanager
def vmap_level(size: int) -> Iterator[int]:
    """Enter `vmap` over `size` examples, each with its own randomness."""
    level = _functorch._vmap_increment_nesting(size, "different")
    try:
        yield level
    finally:
        _functorch._vmap_decrement_nesting()


def batched(physical: Tensor, level: int) -> Tensor:
    """A tensor that stands for any one row of `physical`."""
    return _functorch._add_batch_dim(physical, 0, level)


def unbatched(tensor: Tensor) -> Tensor:
    """The rows that a batched tensor stands for, along dimension 0."""
    physical, dimension = _functorch.get_unwrapped(tensor), _functorch.maybe_get_bdim(tensor)
    return physical.movedim(dimension, 0) if dimension else physical


def gradients_of_sum(losses: Tensor, wanted: tuple[Any, ...]) -> list[Tensor | None]:
    """`torch.autograd.grad(losses.sum(), wanted, allow_unused=True)`, without its checks on each argument."""
    run = torch.autograd.graph._engine_run_backward
    return list(run((losses,), (torch.ones_like(losses),), False, False, wanted, True, accumulate_grad=False))


def has_one_tensor(storage: torch.UntypedStorage) -> bool:
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # The other user is `storage` itself.


def script_attributes(module: object) -> list[tuple[str, Any]]:
    """A TorchScript module's own parameters, buffers and other attributes. Any other object has none."""
    if not isinstance(module, getattr(torch.jit, "ScriptModule", ())):
        return []
    listing = torch._C._jit_debug_module_iterators(module._c)  # type: ignore[attr-defined]
    return [(name, value) for name, value in listing["named_attributes"] if not isinstance(value, torch.ScriptObject)]


def without_dispatch(function: Any) -> Callable[..., Any]:
    """A function of `torch.nn.functional` that runs its body instead of deferring to the active mode."""
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
