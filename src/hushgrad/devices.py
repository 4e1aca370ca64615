"""What differs between a CPU and the accelerators."""

import torch


def has_streams(device: torch.device) -> bool:
    """Return whether `device` can copy from pinned memory on one thread while it computes for another."""
    return device.type in ("cuda", "xpu")


def free_memory(device: torch.device) -> int | None:
    """Return the bytes that PyTorch can still allocate on an accelerator, or None where that is not known."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if device.type not in ("cuda", "xpu"):
        return None
    backend = torch.get_device_module(device)
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)
