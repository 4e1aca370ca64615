"""What differs between a CPU and the accelerators."""

import torch
from torch import Tensor


def has_streams(device: torch.device) -> bool:
    """Return whether `device` can copy from pinned memory on one thread while it computes for another."""
    return device.type in ("cuda", "xpu")


def has_tensor_cores(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 matrices into a float32 result, as `out_dtype` asks."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. Where the device allows, the host does not wait for the kernels that are queued."""
    if tensor.is_cpu and has_streams(device):
        # A copy of its own, since the caller may write to `tensor` while that is still on its way.
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
        return staged.to(device, non_blocking=True)
    return tensor.to(device)


def free_memory(device: torch.device) -> int | None:
    """Return the bytes that PyTorch can still allocate on an accelerator, or None where that is not known."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if device.type not in ("cuda", "xpu"):
        return None
    backend = torch.get_device_module(device)
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on Apple's GPUs, which have nothing wider."""
    return torch.float32 if device.type == "mps" else torch.float64


def widened(tensor: Tensor) -> Tensor:
    """Return `tensor` in the widest floating-point type of its device."""
    return tensor.to(widest_float(tensor.device))


def in_float64(tensor: Tensor) -> Tensor:
    """Return `tensor` in float64: on its own device, or on the CPU if that has no such type."""
    return (tensor if widest_float(tensor.device) == torch.float64 else tensor.cpu()).double()
