"""A tensor's value, kept so that a write can be noticed and undone."""

import torch
from torch import Tensor, nn

from hushgrad.gradients import internals


class SavedTensor:
    """Where the storage allows, the value is copied only if something writes to it."""

    __slots__ = ("_alias", "_lazy", "_plain", "_requires_grad", "_value", "_version", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self._plain = (
            (type(tensor) is nn.Parameter or type(tensor.detach()) is Tensor)
            and tensor.layout == torch.strided
            and not tensor.is_quantized
        )
        # An empty tensor is there to be resized, which PyTorch cannot do to one that is copied on write.
        # Only on a CPU and on CUDA does every write end copy-on-write.
        self._lazy = (
            self._plain and tensor.numel() > 0 and (tensor.is_cpu or tensor.is_cuda) and _owns_its_memory(tensor)
        )
        self.tensor, self._alias, self._requires_grad = tensor, tensor.detach(), tensor.requires_grad
        self._value = internals.copy_on_write(self._alias) if self._lazy else self._alias.clone()
        self._version = 0 if self._plain else tensor._version

    def restore(self) -> bool:
        """Put the value back, and say whether it had changed."""
        tensor, alias = self.tensor, self._alias
        if tensor.requires_grad != self._requires_grad:
            tensor.detach_().requires_grad_(self._requires_grad)
        if not self._plain:
            written = tensor._version != self._version
            tensor.detach().copy_(self._value)
            self._version = tensor._version
            return written
        if moved := not tensor.is_set_to(alias) and tensor.numel() + alias.numel() > 0:
            tensor.data = alias
        # Version counters miss writes through `.data` and those of batch normalisation.
        if (self._lazy and internals.is_unwritten(tensor)) or same_bits(alias, self._value):
            return moved
        alias.copy_(self._value)
        return True


def release(saved: list[SavedTensor]) -> None:
    """Leave each tensor the plain owner of its memory, so that the optimizer's write copies nothing."""
    # All values go first: tensors may share a storage, which would be copied while any of its values lived.
    for each in saved:
        del each._value
    for each in saved:
        if each._lazy:
            each.tensor.data_ptr()


def same_bits(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(as_bytes(first), as_bytes(second))


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _owns_its_memory(tensor: Tensor) -> bool:
    """False for memory that NumPy, a file or another process shares, which can change behind PyTorch's back."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu and storage.is_shared():
        return False
    if storage.resizable():
        return True
    if movable := isinstance(tensor, nn.Parameter) and internals.has_one_tensor(storage):
        # Pretrained weights are mapped from their file. Moving them once spares a copy at every step.
        tensor.data = tensor.detach().clone()
    return movable
