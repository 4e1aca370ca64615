"""What a loss, a model or a dataset can reach outside itself: globals, closures, class attributes and objects.

The search serves three ends. The generators that it finds are seeded secretly, the modules are guarded like the model,
and whatever a dry run writes is undone. It cannot see everything, so the validators also check the behaviour.
"""

import os
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from logging import Logger
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.data.snapshots import ATOMS, Snapshot, same_items, slots_of
from hushgrad.randomness.generators import GENERATOR_TYPES, RandomGenerator, distinct

# A larger collection is taken for data, and only its first entries are searched.
_MAX_ENTRIES = 100
_FIRST_ENTRIES = 8
_MAX_OBJECTS = 100_000
# Tensors and arrays are saved, smallest first, up to this many bytes. The rest are taken for data too.
_MAX_SAVED_BYTES = 64 << 20
# A tensor that shares more memory than this with NumPy or a file is taken for data.
_MAX_SHARED_BYTES = 64 << 10
STRAY_GENERATOR_MESSAGE = (
    "The {} draws from a random generator in a global variable, closure, class attribute or slot. One more example "
    "shifts the draws of all that follow, so whoever knows the seed could tell. Make the generator an ordinary "
    "attribute of the {}, or draw from the global generators of PyTorch, NumPy or `random`: Hushgrad seeds those "
    "secretly."
)
_COLLECTIONS = (list, tuple, set, frozenset, deque)


@dataclass(frozen=True, eq=False)
class _Globals:
    """Those global variables of a Python module that some code names."""

    namespace: dict[str, object]
    names: frozenset[str]


class Surroundings:
    """Everything that can be reached from `roots` through attributes, containers and the variables that code names.

    The objects of installed libraries are searched, but their state is their own: it is never saved or restored.

    Attributes:
        modules: the PyTorch modules that the user's own code and objects refer to.
    """

    def __init__(self, *roots: object) -> None:
        self.modules: list[nn.Module] = []
        self._owned: list[object] = []
        self._generator_holders: list[object] = []
        self._users_generators: list[RandomGenerator] = []
        self._module_holders: list[tuple[object, object, nn.Module]] = []
        self._search(roots)

    def generators(self) -> list[RandomGenerator]:
        """Return the random generators that are there now. The user may replace one between steps."""
        values = [value for holder in self._generator_holders for value in _contents(holder).values()]
        return distinct(filter(_is_own_generator, values))

    def stray_generators(self, known: Iterable[object]) -> list[RandomGenerator]:
        """Return the generators that the user's own code holds, except `known` ones and those with a secret seed."""
        ignored = set(map(id, known))
        return [found for found in self._users_generators if id(found) not in ignored and not _has_secret_seed(found)]

    def is_current(self) -> bool:
        """Return whether the variables that held modules still hold the same ones."""
        return all(_contents(holder).get(key) is module for holder, key, module in self._module_holders)

    @contextmanager
    def saved(
        self, is_guarded: Callable[[object], bool] = lambda _: False, max_bytes: int = _MAX_SAVED_BYTES
    ) -> Iterator["SavedSurroundings"]:
        """Return a context that ends with the user's variables and objects as they were, except the guarded ones."""
        objects = [value for value in self._owned if not is_guarded(value)]
        with SavedSurroundings(objects, max_bytes) as snapshot:
            try:
                yield snapshot
            finally:
                snapshot.restore()

    def _search(self, roots: Iterable[object]) -> None:
        # Each object comes with whether the user's own code or object refers to it.
        queue = [(root, True) for root in roots]
        seen: set[tuple[int, bool]] = set()
        for value, from_user in queue:
            if (id(value), from_user) in seen or isinstance(value, GENERATOR_TYPES) or len(seen) > _MAX_OBJECTS:
                continue
            seen.add((id(value), from_user))
            owned = _is_owned(value, from_user)
            if isinstance(value, nn.Module):
                if from_user:
                    self.modules.append(value)
            elif owned:
                self._owned.append(value)
            # A library's wrapper, such as a decorator or a partial, passes on what the user gave it.
            passes_on = owned or (
                from_user and isinstance(value, FunctionType | MethodType | BuiltinMethodType | partial)
            )
            passes_on = passes_on and not isinstance(value, nn.Module)
            parts = {key: part for key, part in _contents(value).items() if type(part) not in ATOMS}
            if generators := list(filter(_is_own_generator, parts.values())):
                self._generator_holders.append(value)
                if passes_on:
                    self._users_generators += generators
            if passes_on:
                self._module_holders += [(value, k, part) for k, part in parts.items() if isinstance(part, nn.Module)]
            queue += [(part, passes_on) for part in (*parts.values(), *_code_behind(value))]


class SavedSurroundings(Snapshot):
    """A snapshot that also holds global variables, closures and class attributes."""

    def __init__(self, objects: list[object], max_bytes: int) -> None:
        super().__init__()
        self._variables: list[tuple[object, dict[Any, object]]] = []
        for value in objects:
            if isinstance(value, _Globals | CellType | type):
                self._variables.append((value, _contents(value)))
            elif not isinstance(value, Tensor | np.ndarray):
                self.save(value)
        room = max_bytes
        for value in sorted((value for value in objects if isinstance(value, Tensor | np.ndarray)), key=_bytes_behind):
            room -= _bytes_behind(value)
            if room >= 0:
                self.save(value)

    def is_overwritten(self) -> bool:
        """Restore everything, and say whether a value had been replaced or a list had changed.

        Filling a dictionary, as a cache does, or a None does not count.
        """
        pairs = [*((_contents(holder), before) for holder, before in self._variables), *self._dictionaries]
        replaced = any(
            value is not None and now.get(key) is not value for now, before in pairs for key, value in before.items()
        )
        written = any(array.tobytes() != copy.tobytes() for array, copy in self._saved_arrays)
        changed = not all(same_items(collection, items) for collection, items in self._collections)
        return bool(self.restore()) or replaced or written or changed

    def has_changed(self) -> bool:
        """Return whether anything has been written, a new entry or variable included."""
        added = any(
            value is not before.get(name, self)
            for holder, before in self._variables
            for name, value in _contents(holder).items()
        )
        return added or not self.is_current() or self.is_overwritten()

    def advance_counters(self, amount: int) -> bool:
        """Add `amount` to every whole number that has risen since the snapshot, and say whether there was any."""
        counters = []
        for holder, before in self._variables:
            store = holder.namespace.__setitem__ if isinstance(holder, _Globals) else partial(setattr, holder)
            counters += [(store, key, value) for key, value in _risen(_contents(holder), before)]
        for dictionary, before in self._dictionaries:
            counters += [(dictionary.__setitem__, key, value) for key, value in _risen(dictionary, before)]
        for store, key, value in counters:
            store(key, value + amount)
        return bool(counters)

    def restore(self) -> list[Tensor]:
        """Put the variables and objects back, and return the tensors that had been written to."""
        for holder, before in self._variables:
            now = _contents(holder)
            for name in now.keys() - before.keys():
                if isinstance(holder, _Globals):
                    del holder.namespace[name]
                else:
                    delattr(holder, name)
            changed = {name: value for name, value in before.items() if name not in now or now[name] is not value}
            if isinstance(holder, _Globals):
                holder.namespace.update(changed)
            else:
                for name, value in changed.items():
                    setattr(holder, name, value)
        return super().restore()


def is_fresh_randomness(call: Callable[[], object], outside: SavedSurroundings) -> bool:
    """Return whether results differ because `call` takes entropy from the operating system, as `default_rng()` does.

    Such randomness is harmless, but would hide state, so `call` must also have overwritten nothing.
    """
    if outside.is_overwritten():
        return False
    draws = []

    def watch(frame: FrameType, event: str, function: object) -> None:
        seeds_itself = frame.f_code is random.Random.seed.__code__ and event == "call" and frame.f_locals["a"] is None
        is_torch_seed = getattr(function, "__qualname__", None) == "Generator.seed" and event == "c_call"
        if function is os.urandom or seeds_itself or is_torch_seed:
            draws.append(event)

    profiler = sys.getprofile()
    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
    return bool(draws)


def _risen(now: dict[Any, object], before: dict[Any, object]) -> list[tuple[Any, int]]:
    """Return the entries of `now` that are whole numbers, and larger than they were `before`."""
    triples = [(key, before.get(key), new) for key, new in now.items()]
    return [(key, new) for key, old, new in triples if type(old) is int and type(new) is int and old < new]


def _contents(holder: object) -> dict[Any, object]:
    """Return the objects that `holder` holds now, by name or index."""
    if isinstance(holder, _Globals):
        return {name: holder.namespace[name] for name in holder.names if name in holder.namespace}
    if isinstance(holder, CellType):
        with suppress(ValueError):  # The variable is not yet assigned.
            return {"cell_contents": holder.cell_contents}
        return {}
    if isinstance(holder, type):
        return dict(vars(holder)) if _is_users(holder.__module__) else {}
    if isinstance(holder, partial):
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    if isinstance(holder, MethodType | BuiltinMethodType | staticmethod | classmethod | property):
        return {name: getattr(holder, name, None) for name in ("__self__", "__func__", "fget")}
    if isinstance(holder, ModuleType | Logger | Tensor | np.ndarray) or _is_engine(holder):
        return {}
    contents: dict[Any, object] = dict(getattr(holder, "__dict__", {}))
    if isinstance(holder, nn.Module):
        return {name: value for name, value in contents.items() if name not in _module_bookkeeping()}
    kind: type = type(holder)
    for slot in slots_of(kind):
        with suppress(AttributeError):
            contents[slot.__name__] = slot.__get__(holder)
    if isinstance(holder, (dict, *_COLLECTIONS)):
        count = len(holder) if len(holder) <= _MAX_ENTRIES else _FIRST_ENTRIES
        contents.update(zip(range(count), holder.values() if isinstance(holder, dict) else holder, strict=False))
    return contents


@cache
def _module_bookkeeping() -> frozenset[str]:
    """Return the attributes that PyTorch gives every module, except those that hold submodules and forward hooks."""
    module = nn.Sequential(nn.Identity())
    module.register_forward_pre_hook(lambda *_: None)
    module.register_forward_hook(lambda *_: None)
    return frozenset(name for name, value in vars(module).items() if not (isinstance(value, dict) and value))


def _code_behind(value: object) -> list[object]:
    """Return the classes, closures and global variables through which `value` can reach more when it runs."""
    if isinstance(value, _Globals):
        imported = [module for module in _contents(value).values() if isinstance(module, ModuleType)]
        return _globals_of_modules(imported, value.names)
    if isinstance(value, FunctionType):
        found: list[object] = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
        if _is_users(value.__globals__.get("__name__")):
            found.append(_Globals(value.__globals__, _names_in(value.__code__)))
        return [part for part in found if part is not None]
    bases = value.__mro__ if isinstance(value, type) else type(value).__mro__
    return [base for base in bases if _is_users(base.__module__)]


def _globals_of_modules(modules: list[ModuleType], names: frozenset[str]) -> list[object]:
    """For code such as `utils.augment.rng.normal()`. Modules may import one another, so each is taken once."""
    namespaces = {}
    for module in modules:
        if _is_users(module.__name__) and module.__name__ not in namespaces:
            namespaces[module.__name__] = namespace = vars(module)
            modules += [namespace[name] for name in names if isinstance(namespace.get(name), ModuleType)]
    return [
        _Globals(namespace, frozenset(name for name in names if not isinstance(namespace.get(name), ModuleType)))
        for namespace in namespaces.values()
    ]


def _names_in(code: CodeType) -> frozenset[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*nested)


def _is_owned(value: object, from_user: bool) -> bool:
    """Return whether `value` is the user's to write to, as opposed to a library's inner workings or the data."""
    if isinstance(value, Tensor):
        if not from_user or type(value) is not Tensor or value.requires_grad or value.layout != torch.strided:
            return False
        try:
            storage = value.untyped_storage()
        except NotImplementedError:  # The loss kept this tensor from an earlier pass under vmap.
            return False
        return storage.resizable() or storage.nbytes() <= _MAX_SHARED_BYTES
    if isinstance(value, np.ndarray):
        return from_user and not isinstance(value, np.memmap)
    if isinstance(value, (CellType, SimpleNamespace, dict, *_COLLECTIONS)):
        return from_user
    if isinstance(value, FunctionType):
        return _is_users(value.__globals__.get("__name__"))
    return isinstance(value, _Globals) or _is_users((value if isinstance(value, type) else type(value)).__module__)


def _bytes_behind(values: Tensor | np.ndarray) -> int:
    return values.untyped_storage().nbytes() if isinstance(values, Tensor) else values.nbytes


def _is_own_generator(value: object) -> TypeGuard[RandomGenerator]:
    """Return whether `value` is a generator with a state, other than the global ones of PyTorch, NumPy and `random`."""
    if not isinstance(value, GENERATOR_TYPES) or isinstance(value, random.SystemRandom):
        return False
    return not any(value is shared for shared in (torch.default_generator, np.random.mtrand._rand, random._inst))


def _has_secret_seed(generator: object) -> bool:
    """Only NumPy's `Generator` remembers its seed. The operating system gives it 128 bits."""
    seeds = generator.bit_generator.seed_seq if isinstance(generator, np.random.Generator) else None
    entropy = getattr(seeds, "entropy", None)
    return isinstance(entropy, int) and entropy.bit_length() > 64


def _is_engine(value: object) -> bool:
    """A loss may refer to its own run, through which the search would find the records and the engine's state."""
    return type(value).__module__ in ("hushgrad.gradients.engine", "hushgrad.gradients.guard", __name__)


@cache
def _is_users(module_name: object) -> bool:
    """Return whether a Python module is neither installed nor part of the standard library."""
    package = str(module_name).partition(".")[0]
    if package in sys.stdlib_module_names or package in ("hushgrad", "torch", "numpy", "pybind11_builtins"):
        return False
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "__main__" or not ("site-packages" in path or "dist-packages" in path)
