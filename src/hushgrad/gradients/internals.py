"""Every private PyTorch interface that Hushgrad uses. `tests/gradients/test_internals.py` tests each assumption.

`torch.vmap` and `autograd.Function.vmap` reach the same C++ calls as the functions here, at a cost for each operation
that exceeds a small layer's arithmetic. What a step uses is bound directly, so that it costs no Python call.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter, or_
from types import FunctionType
from typing import Any, TypeAlias

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

# A PyTorch operation, as `__torch_function__` is given it.
TorchFunction: TypeAlias = Callable[..., Any]

# vmap

_functorch: Any = torch._C._functorch

is_batched: Callable[[Tensor], bool] = _functorch.is_batchedtensor
current_level: Callable[[], int | None] = _functorch.maybe_current_level
leave_vmap: Callable[[], object] = _functorch.pop_dynamic_layer_stack
return_to_vmap: Callable[[object], int] = _functorch.push_dynamic_layer_stack
custom_function_call: object = torch._functorch.autograd_function.custom_function_call
"""What a `TorchFunctionMode` sees when a custom `autograd.Function` is applied under vmap."""


@contextmanager
def outside_vmap() -> Iterator[None]:
    """Return a context in which operations run on physical tensors. Where speed matters, use `leave_vmap`."""
    layer = None if current_level() is None else leave_vmap()
    try:
        yield
    finally:
        if layer is not None:
            return_to_vmap(layer)


@contextmanager
def vmap_level(size: int) -> Iterator[int]:
    """Enter `vmap` over `size` examples, each with its own randomness, and yield its level."""
    level = _functorch._vmap_increment_nesting(size, "different")
    # An operation without a batching rule is looped over, which is right here, and nothing that a user should report.
    _functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield level
    finally:
        _functorch._set_vmap_fallback_warning_enabled(True)
        _functorch._vmap_decrement_nesting()


def batched(physical: Tensor, level: int, dimension: int = 0) -> Tensor:
    """Return a tensor that stands for any one row of `physical`, whose rows lie along `dimension`."""
    return _functorch._add_batch_dim(physical, dimension, level)


wrapped: Callable[[Tensor], Tensor] = _functorch.get_unwrapped
"""The very tensor that autograd knows behind a batched one. Its examples lie along `batch_dimension`."""
batch_dimension: Callable[[Tensor], int] = _functorch.maybe_get_bdim


def unbatched(tensor: Tensor) -> Tensor:
    """Return the rows that a batched tensor stands for, along dimension 0."""
    physical = _functorch.get_unwrapped(tensor)
    dimension = _functorch.maybe_get_bdim(tensor)
    return physical.movedim(dimension, 0) if dimension else physical


# Tensors and autograd

version: Callable[[Tensor], int] = attrgetter("_version")
"""A count that rises with every write to a tensor or its views, except through `.data`."""
is_view: Callable[[Tensor], bool] = Tensor._is_view
share_memory: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
is_mode_active: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
"""Whether a `TorchFunctionMode` sees the next operation. None does while it handles one."""
make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
"""Makes an instance of a subclass of `Tensor` that has no values."""
Operator = torch._ops.OpOverload
"""The type of `torch.ops.library.name.default`."""
cast: Operator = torch.ops.aten._to_copy.default
"""What `Tensor.to` and autocast come down to when they must copy."""
no_torch_function: Any = torch._C._disabled_torch_function_impl
"""The `__torch_function__` of a subclass that only has a `__torch_dispatch__`."""
modes_off: Callable[[], AbstractContextManager[object]] = torch._C.DisableTorchFunction
"""Returns a context in which no `TorchFunctionMode` sees an operation."""
grouped_mm: TorchFunction = torch._grouped_mm
copy_on_write: Callable[[Tensor], Tensor] = torch._lazy_clone
is_unwritten: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
"""Whether nothing has written to a tensor since `copy_on_write` was taken of it."""
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
gradient_hooks: Callable[[Tensor], Mapping[int, object] | None] = attrgetter("_backward_hooks")
post_accumulate_hooks: Callable[[Tensor], Mapping[int, object] | None] = attrgetter("_post_accumulate_grad_hooks")


def gradients_of_sum(losses: Tensor, wanted: tuple[Tensor | GradientEdge, ...]) -> list[Tensor | None]:
    """Return `torch.autograd.grad(losses.sum(), wanted, allow_unused=True)`, without its checks on each argument."""
    run = torch.autograd.graph._engine_run_backward
    return list(run((losses,), (torch.ones_like(losses),), False, False, wanted, True, accumulate_grad=False))


def written_operands(operator: Operator, args: Iterable[object], kwargs: Mapping[str, object]) -> list[object]:
    """Return the arguments that `operator` writes to."""
    declared = operator._schema.arguments
    given = {**dict(zip((each.name for each in declared), args, strict=False)), **kwargs}
    return [given.get(each.name) for each in declared if each.alias_info is not None and each.alias_info.is_write]


def address(tensor: Tensor) -> int:
    """Return where the memory of `tensor` starts. `data_ptr` would copy one that is saved copy-on-write."""
    return torch._C._data_address(tensor)  # type: ignore[attr-defined]


def has_one_tensor(storage: torch.UntypedStorage) -> bool:
    """Return whether only one tensor uses `storage`."""
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # The other user is `storage` itself.


def uncompiled() -> AbstractContextManager[object]:
    """Return a context in which a module from `torch.compile` runs its own code, whose operations can be seen."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


# oneDNN


def _onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The kernel asks to write to its operands, which would copy a weight that is saved copy-on-write.
    unsaved_bias = None if bias is None else _borrowed(bias)
    return torch.ops.mkldnn._linear_pointwise.default(rows, _borrowed(weight), unsaved_bias, "none", [], "")


def _borrowed(tensor: Tensor) -> Tensor:
    """Return a tensor on the memory of `tensor` that does not own it. It must only be read, while `tensor` lives."""
    if not is_unwritten(tensor):
        return tensor
    size = tensor.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address(tensor), tensor.device, size)
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


_library = torch.library.Library("hushgrad", "FRAGMENT")
_library.define("onednn_linear(Tensor rows, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("onednn_linear", _onednn_linear, "CPU")
onednn_linear: TorchFunction = torch.ops.hushgrad.onednn_linear.default
"""`F.linear` by oneDNN's kernel, without a gradient. It is an operator, so that a recording holds it as one call."""


# Recording and replaying kernels


class DispatchMode(TorchDispatchMode):
    """A mode that sees every kernel call. Unlike its base, it does not import the compiler, which takes a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


PURE_MODULES = (
    "torch.nn.modules", "torch.nn.functional", "torch.nn.parameter", "torch.nn._reduction", "torch.functional",
    "torch._tensor", "torch._VF", "torch.overrides", "torch._jit_internal", "torch.autograd.grad_mode",
    "torch.utils._contextlib", "torch.backends.mha", "torch.amp.autocast_mode",
)  # fmt: skip
"""The Python modules whose functions read only their arguments and the `kernel_settings`."""
PURE_C_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")

kernel_of: Callable[[Operator], TorchFunction] = attrgetter("_op")
"""The function that an operator calls, without the Python wrapper."""


def is_tensor_operation(function: Callable[..., object]) -> bool:
    """Return whether a function of the `torch` module computes tensors, as opposed to reading or changing a setting."""
    return getattr(torch._C._VariableFunctions, function.__name__, None) is function


def below_autograd() -> AbstractContextManager[object]:
    """Return a context in which an operator goes straight to its kernel, past autocast and autograd."""
    return torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS)


_ABOVE_KERNELS = reduce(
    or_,
    [
        torch._C.DispatchKeySet(key)
        for name, key in torch._C.DispatchKey.__members__.items()
        if name.startswith("Autocast") or name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
    ],
)


def kernel_settings(device: torch.device) -> tuple[object, ...]:
    """Return the global settings that decide which kernels some code calls."""
    return (
        torch.get_default_dtype(),
        torch.is_autocast_enabled(device.type),
        torch.get_autocast_dtype(device.type),
        torch._C._get_mkldnn_enabled(),
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        torch._C._get_deterministic_algorithms(),
    )


def _node_hook_check() -> Callable[[], bool]:
    """Return a function that says whether this thread has no `node_creation_hook`. Only C++ can ask PyTorch that."""
    if not hasattr(torch.autograd.graph, "node_creation_hook"):  # It came with PyTorch 2.14.
        return lambda: True
    # These are the linker's names for `at::impl::NodeCreationHooks::empty()`.
    if sys.platform == "win32":
        is_empty = getattr(ctypes.PyDLL("torch_cpu.dll"), "?empty@NodeCreationHooks@impl@at@@SA_NXZ", None)
    else:
        is_empty = getattr(ctypes.PyDLL(torch._C.__file__), "_ZN2at4impl17NodeCreationHooks5emptyEv", None)
    if is_empty is None:
        return lambda: False  # Examples then run one at a time, which is safe with any hook.
    is_empty.restype = ctypes.c_bool
    return is_empty


has_no_node_hooks = _node_hook_check()


def is_observed() -> bool:
    """Return whether a mode, a global hook or anomaly detection expects to see each operation or layer."""
    return bool(
        torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
        or torch.is_anomaly_enabled()
        or nn.modules.module._has_any_global_hook()
        or is_checkpointing()
        or not has_no_node_hooks()
    )


# Activation checkpointing

CHECKPOINT_SETUP = next(
    name
    for name in ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")
    if hasattr(torch.utils.checkpoint, name)
)
"""What keeps a segment's function for the backward pass, by its name since PyTorch 2.14 or else by its earlier one."""
CHECKPOINT_INPUT_SAVER = "_NoopSaveInputs"
"""The name of the custom function with which a checkpoint keeps its inputs, before PyTorch 2.12."""
StopRecomputation: type[Exception] = torch.utils.checkpoint._StopRecomputationError
"""Raised inside an operation once a segment has been run far enough."""
_saved_tensor_hooks: Callable[[bool], Any] = torch._C._autograd._top_saved_tensors_default_hooks
_LOSSLESS_HOOK_MODULES = ("torch.utils.checkpoint", "torch.autograd.graph")
HOOK_INSTALLERS = [
    (module, name)
    for module in (torch._C._autograd, torch.autograd)
    for name in ("_push_saved_tensors_default_hooks", "_push_node_creation_hook")
    if hasattr(module, name)
]
"""The functions that install hooks on saved tensors or on new nodes for a thread, each by its module and name."""


def is_checkpointing() -> bool:
    """Return whether what autograd saves now goes through hooks, as it does in a checkpointed segment."""
    return _saved_tensor_hooks(True) is not None


def has_foreign_saved_tensor_hooks() -> bool:
    """Return whether what autograd saves now goes through hooks that are not PyTorch's own, and may alter it."""
    hooks = _saved_tensor_hooks(True)
    return hooks is not None and any(getattr(hook, "__module__", None) not in _LOSSLESS_HOOK_MODULES for hook in hooks)


# Modules and optimizers

BatchNorm = _BatchNorm
"""The base of every BatchNorm layer, the lazy and synchronised ones included."""
InstanceNorm = _InstanceNorm
SpectralNormParametrization = _SpectralNorm

own_parameters: Callable[[nn.Module], Mapping[str, nn.Parameter | None]] = attrgetter("_parameters")
"""A module's parameters without its submodules'. This is much faster than `named_parameters(recurse=False)`."""


def forward_pre_hooks(module: nn.Module) -> Iterable[object]:
    """Return the hooks that run before `module` does."""
    return module._forward_pre_hooks.values()


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether any hook of its own runs before or after `module`."""
    return bool(module._forward_pre_hooks or module._forward_hooks)


def forward_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Return the module's own tables of the hooks that run before it, and after it."""
    return [module._forward_pre_hooks, module._forward_hooks]


def fsdp_attribute_names() -> tuple[str, str]:
    """Return the names under which `fully_shard` keeps its state in a module."""
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY  # It is slow to import.

    return STATE_KEY, REGISTRY_KEY


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Return whether any hook, its own or a global one, runs before or after a step of `optimizer`."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


@dataclass(frozen=True)
class ScriptAttribute:
    """A descriptor for one attribute of a TorchScript module, which keeps them in C++."""

    name: str

    def __get__(self, module: Any) -> object:
        return module._c.getattr(self.name)

    def __set__(self, module: Any, value: object) -> None:
        module._c.setattr(self.name, value)


def script_attributes(module: object) -> list[tuple[ScriptAttribute, object]]:
    """Return a TorchScript module's own parameters, buffers and other attributes. Any other object has none."""
    if not isinstance(module, getattr(torch.jit, "ScriptModule", ())):
        return []
    listing = torch._C._jit_debug_module_iterators(module._c)  # type: ignore[attr-defined]
    attributes = listing["named_attributes"]
    return [(ScriptAttribute(name), value) for name, value in attributes if not isinstance(value, torch.ScriptObject)]


def without_dispatch(function: Any) -> TorchFunction:
    """Return a copy of a function of `torch.nn.functional` that runs its body and ignores the active mode."""
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_variadic"), lambda *_: False)
    copy = FunctionType(function.__code__, function.__globals__ | checks, function.__name__, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
