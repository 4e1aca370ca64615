"""Undoing whatever a loss writes into its model, so that nothing but the clipped sum carries data there."""

import io
import logging
import threading
from collections import deque
from collections.abc import Iterable
from functools import cache
from itertools import starmap
from operator import is_
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.gradients import internals

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, complex, torch.dtype, torch.device})
# Code, and the program's own machinery, are not part of a model even if it refers to them.
_OUTSIDE = (type, FunctionType, MethodType, ModuleType, logging.Logger, io.IOBase, threading.Thread)
_UNSET = object()


class _SavedTensor:
    """A tensor's value. Where the storage allows, it is copied only if something writes to it."""

    __slots__ = ("alias", "lazy", "plain", "requires_grad", "tensor", "value", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.alias, self.requires_grad = tensor, tensor.detach(), tensor.requires_grad
        self.plain = type(self.alias) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
        # Memory that NumPy, a file or another process shares can change behind PyTorch's back.
        self.lazy = (
            self.plain
            and (storage := tensor.untyped_storage()).resizable()
            and not (tensor.is_cpu and storage.is_shared())
        )
        self.value = internals.copy_on_write(self.alias) if self.lazy else self.alias.clone()
        self.version = 0 if self.plain else tensor._version

    def restore(self) -> bool:
        """Put the value back, and say whether it had changed."""
        tensor = self.tensor
        if tensor.requires_grad != self.requires_grad:
            tensor.detach_().requires_grad_(self.requires_grad)
        if not self.plain:
            if written := tensor._version != self.version:
                self.version = self.alias.copy_(self.value)._version
            return written
        if moved := not tensor.is_set_to(self.alias) and tensor.numel() + self.alias.numel() > 0:
            tensor.data = self.alias
        # Version counters miss writes through `.data` and those of batch normalisation.
        if (self.lazy and internals.is_unwritten(tensor)) or same_bits(self.alias, self.value):
            return moved
        self.alias.copy_(self.value)
        return True


class ModelState:
    """Everything reachable from some modules' attributes: containers, objects, tensors and arrays.

    The structure is recorded once, and serves while `is_current`. Values are saved for one `with` block.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._empty: list[Any] = []
        self._dictionaries: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._collections: list[tuple[Any, list[Any]]] = []
        self._slots: list[tuple[object, Any, object]] = []
        self._arrays: list[np.ndarray] = []
        self._tensors: list[Tensor] = []
        seen: set[int] = set()
        found = list(roots)
        for value in found:
            if id(value) not in seen:
                seen.add(id(value))
                for part in self._save(value):
                    if type(part) in _ATOMS:
                        continue
                    # Most of a module is its empty tables of hooks.
                    if isinstance(part, dict | set) and not part:
                        self._empty.append(part)
                    else:
                        found.append(part)

    def __enter__(self) -> Self:
        self._saved_arrays = [(array, array.copy()) for array in self._arrays]
        self._saved_tensors = list(map(_SavedTensor, self._tensors))
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is not None:
            self.restore()
        # While the saved values live, the optimizer's writes would copy every parameter.
        del self._saved_arrays, self._saved_tensors

    def is_current(self) -> bool:
        """Whether every container and attribute still holds the very objects that it held."""
        return (
            not any(self._empty)
            and all(starmap(_same_entries, self._dictionaries))
            and all(starmap(_same_items, self._collections))
            and all(_read(slot, owner) is value for owner, slot, value in self._slots)
        )

    def restore(self) -> list[Tensor]:
        """Put everything back, and list the tensors that had been written to."""
        if not self.is_current():
            self._restore_structure()
        for array, copy in self._saved_arrays:
            np.copyto(array, copy)
        return [saved.tensor for saved in self._saved_tensors if saved.restore()]

    def _restore_structure(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for dictionary, saved in self._dictionaries:
            if not _same_entries(dictionary, saved):
                dictionary.clear()
                dictionary.update(saved)
        for collection, items in self._collections:
            if not _same_items(collection, items):
                collection.clear()
                (collection.update if isinstance(collection, set) else collection.extend)(items)
        for owner, slot, value in self._slots:
            if _read(slot, owner) is not value:
                slot.__delete__(owner) if value is _UNSET else slot.__set__(owner, value)

    def _save(self, value: Any) -> Iterable[object]:
        """Save one object, and give the objects that it holds."""
        if isinstance(value, nn.Module):
            return self._save_dictionary(vars(value))
        if isinstance(value, Tensor):
            if not (value.is_meta or nn.parameter.is_lazy(value)):
                self._tensors.append(value)
            return ()
        if isinstance(value, dict):
            return self._save_dictionary(value)
        if isinstance(value, tuple | frozenset):
            return value
        if isinstance(value, list | set | deque | bytearray):
            self._collections.append((value, list(value)))
            return value
        if isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._arrays.append(value)
            return ()
        if isinstance(value, _OUTSIDE):
            return ()
        slots = [(value, slot, _read(slot, value)) for slot in _slots_of(value.__class__)]
        self._slots += slots
        return [getattr(value, "__dict__", None), *(held for _, _, held in slots)]

    def _save_dictionary(self, dictionary: dict[Any, Any]) -> Iterable[object]:
        self._dictionaries.append((dictionary, dict(dictionary.items())))
        return dictionary.values()


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Equality under which NaN equals itself."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def _same_items(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _same_entries(now: dict[Any, Any], before: dict[Any, Any]) -> bool:
    return _same_items(now, before) and all(map(is_, now.values(), before.values()))


@cache
def _slots_of(kind: type) -> list[Any]:
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _read(slot: Any, owner: object) -> object:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return _UNSET
