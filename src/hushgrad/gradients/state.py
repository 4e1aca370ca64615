"""Undoing whatever a loss writes into its model, so that nothing but the clipped sum carries data there."""

import io
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from hushgrad.data.snapshots import ATOMS, SavedTensor, Snapshot, same_bits
from hushgrad.data.surroundings import Surroundings
from hushgrad.gradients import internals
from hushgrad.gradients.sharded import ShardedWeight
from hushgrad.randomness.generators import GENERATOR_TYPES

# Code, data and the program's own machinery are not part of a model, even if it refers to them.
_OUTSIDE = (
    type,
    FunctionType,
    MethodType,
    ModuleType,
    logging.Logger,
    io.IOBase,
    threading.Thread,
    Dataset,
    DataLoader,
    Optimizer,
)
_OUTSIDE_PACKAGES = frozenset(
    {"hushgrad", "accelerate", "datasets", "lightning", "pytorch_lightning"}
    | {"asyncio", "concurrent", "multiprocessing", "queue", "threading"}
)
# The object behind a loss often holds the data too. An attribute with more values than this in all is taken for data.
_MAX_VALUES = 100_000
_VALUES_PER_ENTRY = 100
_HOLDS_VALUES = (Tensor, np.ndarray, dict, list, tuple, set, deque)


class CopyOnWriteTensor(SavedTensor):
    """A saved tensor of any kind. Where the storage allows, the value is copied only if something writes to it."""

    __slots__ = ("_lazy", "_plain", "_requires_grad", "_version")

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
        self.tensor = tensor
        self._alias = tensor.detach()
        self._requires_grad = tensor.requires_grad
        if self._lazy:
            self._value = internals.copy_on_write(self._alias)
        else:
            # A sharded weight refuses every write.
            self._value = self._alias if isinstance(tensor, ShardedWeight) else self._alias.clone()
        self._version = 0 if self._plain else internals.version(tensor)

    def restore(self) -> bool:
        """Put the value back, and say whether it had changed."""
        tensor = self.tensor
        alias = self._alias
        if tensor.requires_grad != self._requires_grad:
            tensor.detach_().requires_grad_(self._requires_grad)
        if not self._plain:
            if isinstance(tensor, ShardedWeight):
                return False
            written = internals.version(tensor) != self._version
            tensor.detach().copy_(self._value)
            self._version = internals.version(tensor)
            return written
        moved = not tensor.is_set_to(alias) and tensor.numel() + alias.numel() > 0
        if moved:
            tensor.data = alias
        # Version counters miss writes through `.data` and those of batch normalisation.
        if (self._lazy and internals.is_unwritten(tensor)) or same_bits(alias, self._value):
            return moved
        alias.copy_(self._value)
        return True

    @staticmethod
    def free(saved: list["CopyOnWriteTensor"]) -> None:
        """Leave each tensor the plain owner of its memory, so that the optimizer's write copies nothing."""
        # All values go first: tensors may share a storage, which would be copied while any of its values lived.
        for each in saved:
            del each._value
        for each in saved:
            if each._lazy:
                each.tensor.data_ptr()


class ModelState(Snapshot):
    """Everything reachable from the attributes of a model, and of the `outside` modules that its loss can call.

    Of the object behind a loss, such as a trainer, it takes the attributes but no further objects.
    """

    _saved_tensor_type = CopyOnWriteTensor

    def __init__(self, model: nn.Module, loss: object, outside: Iterable[nn.Module] = ()) -> None:
        super().__init__()
        self._seen: set[int] = set()
        self._modules: list[nn.Module] = []
        owners = _behind(loss)
        self._walk([model, *outside, *(owner for owner in owners if isinstance(owner, nn.Module))], _belongs_to_model)
        self._walk(self._walk(owners, _belongs_to_loss), _belongs_to_model)

    def covers(self, value: object) -> bool:
        """Return whether `value` is among the objects that are saved and restored."""
        return id(value) in self._seen

    def include(self, module: nn.Module) -> None:
        """Guard one more module from now on, even in the middle of a `with` block."""
        arrays = len(self._arrays)
        tensors = len(self._tensors)
        self._walk([module], _belongs_to_model)
        if hasattr(self, "_saved_tensors"):
            self._saved_arrays += [(array, array.copy()) for array in self._arrays[arrays:]]
            self._saved_tensors += map(CopyOnWriteTensor, self._tensors[tensors:])

    def _slot_values(self, value: object) -> list[tuple[Any, object]]:
        return [*super()._slot_values(value), *internals.script_attributes(value)]

    def _walk(self, found: list[object], belongs: Callable[[object], bool]) -> list[object]:
        """Save `found` and whatever belongs with it, and give back the modules that did not belong."""
        passed: list[object] = []
        for value in found:
            if id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if isinstance(value, nn.Module):
                self._modules.append(value)  # An id is unique only while its object lives.
            for part in self.save(value):
                if type(part) in ATOMS:
                    continue
                # Most of a module is its empty tables of hooks.
                if isinstance(part, dict | set) and not part:
                    self._empty.append(part)
                elif belongs(part):
                    found.append(part)
                elif isinstance(part, nn.Module):
                    passed.append(part)
        return passed


@contextmanager
def writes_undone(model: nn.Module, loss: object = None) -> Iterator[None]:
    """Return a context after which `model`, and the modules that `loss` refers to, are as they were.

    Running a copy is not enough for that, since a copy's hooks and closures still refer to the original.
    """
    with ModelState(model, loss, Surroundings(model, loss).modules) as state:
        yield
        state.restore()


def _owns_its_memory(tensor: Tensor) -> bool:
    """False for memory that NumPy, a file or another process shares, which can change behind PyTorch's back."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu and storage.is_shared():
        return False
    if storage.resizable():
        return True
    movable = isinstance(tensor, nn.Parameter) and internals.has_one_tensor(storage)
    if movable:
        # Pretrained weights are mapped from their file. Moving them once spares a copy at every step.
        tensor.data = tensor.detach().clone()
    return movable


def _behind(loss: object) -> list[object]:
    if isinstance(loss, partial):
        # Tensors and containers may be data, so they are judged by their size as parts of `args` and `keywords`.
        objects = [given for given in (*loss.args, *loss.keywords.values()) if not isinstance(given, _HOLDS_VALUES)]
        return [*(owner for part in (loss.func, *objects) for owner in _behind(part)), loss.args, loss.keywords]
    owner = loss.__self__ if isinstance(loss, MethodType) else loss
    return [] if isinstance(owner, _OUTSIDE) else [owner]


def _belongs_to_model(value: object) -> bool:
    if isinstance(value, nn.Module | Tensor | dict):
        return True
    return not isinstance(value, _OUTSIDE) and str(type(value).__module__).partition(".")[0] not in _OUTSIDE_PACKAGES


def _belongs_to_loss(value: object) -> bool:
    if not isinstance(value, _HOLDS_VALUES):
        return isinstance(value, GENERATOR_TYPES)
    parts = [value]
    size = 0
    while parts and size <= _MAX_VALUES:
        part = parts.pop()
        if isinstance(part, Tensor | np.ndarray):
            size += math.prod(part.shape)
        elif isinstance(part, dict | list | tuple | set | deque):
            size += _VALUES_PER_ENTRY * len(part)
            if size <= _MAX_VALUES:
                parts += part.values() if isinstance(part, dict) else part
    return size <= _MAX_VALUES
