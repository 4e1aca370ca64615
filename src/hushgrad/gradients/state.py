"""Undoing whatever a loss writes into its model, so that nothing but the clipped sum carries data there."""

import io
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import starmap
from operator import is_
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from hushgrad.gradients import internals
from hushgrad.gradients.saved_tensor import SavedTensor, release
from hushgrad.randomness.generators import GENERATOR_TYPES

ATOMS = frozenset({type(None), bool, int, float, str, bytes, complex, torch.dtype, torch.device})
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
_UNSET = object()


class Snapshot:
    """The contents of some containers, objects, tensors and arrays, which can be put back.

    The structure is recorded once, and serves while `is_current`. Values are saved for one `with` block.
    """

    def __init__(self) -> None:
        self.generators: list[Any] = []
        self._empty: list[Any] = []
        self._dictionaries: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._collections: list[tuple[Any, list[Any]]] = []
        self._slots: list[tuple[object, Any, object]] = []
        self._arrays: list[np.ndarray] = []
        self._tensors: list[Tensor] = []

    def __enter__(self) -> Self:
        self._saved_arrays = [(array, array.copy()) for array in self._arrays]
        self._saved_tensors = list(map(SavedTensor, self._tensors))
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is not None:
            self.restore()
        release(self._saved_tensors)
        del self._saved_arrays, self._saved_tensors

    def is_current(self) -> bool:
        """Whether every container and attribute still holds the very objects that it held."""
        return (
            not any(self._empty)
            and all(starmap(_same_entries, self._dictionaries))
            and all(starmap(same_items, self._collections))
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
            if not same_items(collection, items):
                collection.clear()
                (collection.update if isinstance(collection, set) else collection.extend)(items)
        for owner, slot, value in self._slots:
            if _read(slot, owner) is not value:
                slot.__delete__(owner) if value is _UNSET else slot.__set__(owner, value)

    def save(self, value: Any) -> Iterable[object]:
        """Save one object, and give the objects that it holds."""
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
        slots = [(value, slot, _read(slot, value)) for slot in slots_of(value.__class__)]
        slots += [(value, _ScriptAttribute(name), held) for name, held in internals.script_attributes(value)]
        self._slots += slots
        return [*self._save_dictionary(getattr(value, "__dict__", {})), *(held for _, _, held in slots)]

    def _save_dictionary(self, dictionary: dict[Any, Any]) -> Iterable[object]:
        self._dictionaries.append((dictionary, dict(dictionary.items())))
        return dictionary.values()


class ModelState(Snapshot):
    """Everything reachable from the attributes of a model, and of the `outside` modules that its loss can call.

    Of the object behind a loss, such as a trainer, it takes the attributes but no further objects.
    """

    def __init__(self, model: nn.Module, loss: object, outside: Iterable[nn.Module] = ()) -> None:
        super().__init__()
        self._seen: set[int] = set()
        self._modules: list[nn.Module] = []
        owners = _behind(loss)
        self._walk([model, *outside, *(owner for owner in owners if isinstance(owner, nn.Module))], _belongs_to_model)
        self._walk(self._walk(owners, _belongs_to_loss), _belongs_to_model)

    def covers(self, value: object) -> bool:
        return id(value) in self._seen

    def include(self, module: nn.Module) -> None:
        """Guard one more module from now on, even in the middle of a `with` block."""
        arrays = len(self._arrays)
        tensors = len(self._tensors)
        self._walk([module], _belongs_to_model)
        if hasattr(self, "_saved_tensors"):
            self._saved_arrays += [(array, array.copy()) for array in self._arrays[arrays:]]
            self._saved_tensors += map(SavedTensor, self._tensors[tensors:])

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


@dataclass(frozen=True)
class _ScriptAttribute:
    """TorchScript keeps a module's attributes in C++. This reaches one as if it were a slot."""

    name: str

    def __get__(self, module: Any) -> object:
        return module._c.getattr(self.name)

    def __set__(self, module: Any, value: object) -> None:
        module._c.setattr(self.name, value)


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
    parts, size = [value], 0
    while parts and size <= _MAX_VALUES:
        part = parts.pop()
        if isinstance(part, Tensor | np.ndarray):
            size += math.prod(part.shape)
        elif isinstance(part, dict | list | tuple | set | deque):
            size += _VALUES_PER_ENTRY * len(part)
            if size <= _MAX_VALUES:
                parts += part.values() if isinstance(part, dict) else part
    return size <= _MAX_VALUES


def same_items(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _same_entries(now: dict[Any, Any], before: dict[Any, Any]) -> bool:
    return same_items(now, before) and all(map(is_, now.values(), before.values()))


@cache
def slots_of(kind: type) -> list[Any]:
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _read(slot: Any, owner: object) -> object:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return _UNSET
