"""Snapshots of Python objects, arrays and tensors, so that writes to them can be noticed and undone."""

from collections import deque
from collections.abc import Iterable
from functools import cache
from itertools import starmap
from operator import is_
from types import MemberDescriptorType
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.randomness.generators import GENERATOR_TYPES, RandomGenerator

ATOMS = frozenset({type(None), bool, int, float, str, bytes, complex, torch.dtype, torch.device})
"""The types whose values cannot change and hold nothing else."""
_UNSET = object()


class SavedTensor:
    """A copy of a plain tensor's value."""

    __slots__ = ("_alias", "_value", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._alias = tensor.detach()
        self._value = self._alias.clone()

    def restore(self) -> bool:
        """Put the value back, and return whether it had changed."""
        moved = not self.tensor.is_set_to(self._alias) and self.tensor.numel() + self._alias.numel() > 0
        if moved:
            self.tensor.data = self._alias
        if same_bits(self._alias, self._value):
            return moved
        self._alias.copy_(self._value)
        return True

    @staticmethod
    def free(saved: list[Any]) -> None:
        """Drop the copies of some saved tensors."""
        for each in saved:
            del each._value


class Snapshot:
    """The contents of some containers, objects, tensors and arrays, which can be put back.

    The structure is recorded once, and serves while `is_current`. Values are saved for one `with` block.
    """

    _saved_tensor_type: ClassVar[type[SavedTensor]] = SavedTensor

    def __init__(self) -> None:
        self.generators: list[RandomGenerator] = []
        self._empty: list[Any] = []
        self._dictionaries: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._collections: list[tuple[Any, list[Any]]] = []
        self._slots: list[tuple[object, Any, object]] = []
        self._arrays: list[np.ndarray] = []
        self._tensors: list[Tensor] = []

    def __enter__(self) -> Self:
        self._saved_arrays = [(array, array.copy()) for array in self._arrays]
        self._saved_tensors = list(map(self._saved_tensor_type, self._tensors))
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is not None:
            self.restore()
        self._saved_tensor_type.free(self._saved_tensors)
        del self._saved_arrays, self._saved_tensors

    def is_current(self) -> bool:
        """Return whether every container and attribute still holds the very objects that it held."""
        return (
            not any(self._empty)
            and all(starmap(_same_entries, self._dictionaries))
            and all(starmap(same_items, self._collections))
            and all(_read(slot, owner) is value for owner, slot, value in self._slots)
        )

    def restore(self) -> list[Tensor]:
        """Put everything back, and return the tensors that had been written to."""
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
            if not same_items(collection, items):
                collection.clear()
                if isinstance(collection, set):
                    collection.update(items)
                else:
                    collection.extend(items)
        for owner, slot, value in self._slots:
            if _read(slot, owner) is value:
                continue
            if value is _UNSET:
                slot.__delete__(owner)
            else:
                slot.__set__(owner, value)

    def save(self, value: Any) -> Iterable[object]:
        """Save one object, and return the objects that it holds."""
        if isinstance(value, GENERATOR_TYPES):
            self.generators.append(value)
            return ()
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
        slots = [(value, slot, held) for slot, held in self._slot_values(value)]
        self._slots += slots
        return [*self._save_dictionary(getattr(value, "__dict__", {})), *(held for _, _, held in slots)]

    def _slot_values(self, value: Any) -> list[tuple[Any, object]]:
        """Return a descriptor and a value for each attribute that `value` keeps outside its `__dict__`."""
        return [(slot, _read(slot, value)) for slot in slots_of(value.__class__)]

    def _save_dictionary(self, dictionary: dict[Any, Any]) -> Iterable[object]:
        self._dictionaries.append((dictionary, dict(dictionary.items())))
        return dictionary.values()


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors have the same shape, type and bits. Unlike `torch.equal`, NaN equals itself."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(as_bytes(first), as_bytes(second))


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor's elements as one vector of bytes."""
    return tensor.detach().to_dense().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def same_items(now: Any, before: Any) -> bool:
    """Return whether two collections hold the very same objects in the same order."""
    return len(now) == len(before) and all(map(is_, now, before))


def _same_entries(now: dict[Any, Any], before: dict[Any, Any]) -> bool:
    return same_items(now, before) and all(map(is_, now.values(), before.values()))


@cache
def slots_of(kind: type) -> list[Any]:
    """Return the descriptors of all the `__slots__` of a class and its bases."""
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _read(slot: Any, owner: object) -> object:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return _UNSET
