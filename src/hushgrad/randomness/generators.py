"""The ordinary generators behind dropout and augmentation, and secret seeds for them."""

import ctypes
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from logging import Logger
from types import BuiltinMethodType, MethodType, ModuleType

import numpy as np
import torch

from hushgrad.randomness.keystream import Keystream

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
PYTHON_GENERATORS: tuple[ModuleType, ...] = (random, np.random)

_TWISTER_WORDS = 624
# PyTorch saves its CPU generator as 24 bytes of position, then each word of the twister in 8 bytes.
_TORCH_TWISTER = slice(24, 24 + 8 * _TWISTER_WORDS)
_FRESH_STATE = torch.Generator().get_state().numpy()
_SEARCH_WIDTH = 1000
_SEARCH_OBJECTS = 100_000


class _DeviceGenerator:
    """An accelerator's global generator, in the form of a `torch.Generator`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._backend = torch.get_device_module(device)

    def get_state(self) -> torch.Tensor:
        return self._backend.get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        self._backend.set_rng_state(state, self.device)


RandomGenerator = (
    torch.Generator | _DeviceGenerator | random.Random | np.random.Generator | np.random.RandomState | ModuleType
)
"""Any source of ordinary randomness. The modules `random` and `numpy.random` stand for their global generators."""


def torch_generators(device: torch.device) -> list[torch.Generator | _DeviceGenerator]:
    """Return the global generators that a model on `device` draws from."""
    return [torch.default_generator] if device.type == "cpu" else [torch.default_generator, _DeviceGenerator(device)]


def seed_secretly(stream: Keystream, generators: Iterable[RandomGenerator], undo: ExitStack) -> None:
    """Seed each generator from `stream`, until `undo` puts its state back.

    One more example shifts the draws of all that follow it. That is harmless only while the draws
    are unknown, which they are not after `torch.manual_seed(0)`. Putting the states back keeps
    them from counting the examples.
    """
    for generator in generators:
        if isinstance(generator, torch.Generator | _DeviceGenerator):
            undo.callback(generator.set_state, generator.get_state())
            generator.set_state(fresh_torch_state(stream, generator.device))
        elif isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            undo.callback(setattr, bits, "state", bits.state)
            bits.state = type(bits)(stream.read(4, np.uint32)).state
        elif isinstance(generator, np.random.RandomState) or generator is np.random:
            undo.callback(generator.set_state, generator.get_state(legacy=False))
            generator.seed(stream.read(4, np.uint32))
        elif not isinstance(generator, random.SystemRandom):
            undo.callback(generator.setstate, generator.getstate())
            generator.seed(stream.read(16).tobytes())


@contextmanager
def dry_run(generators: Iterable[RandomGenerator], seed: int = 0) -> Iterator[None]:
    """Return a context with repeatable randomness and no warnings, which leaves the generators as they were."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        seed_secretly(Keystream(seed), generators, undo)
        yield


def draws_from(generators: list[RandomGenerator], call: Callable[[], object], others: list[RandomGenerator]) -> bool:
    """Return whether `call` moves any of `generators`. They and the `others` are left as they were."""
    with dry_run([*others, *generators]):
        before = list(map(position, generators))
        with suppress(Exception):
            call()
        return list(map(position, generators)) != before


def distinct(generators: Iterable[RandomGenerator]) -> list[RandomGenerator]:
    """Return the generators in order, each once."""
    return list({id(generator): generator for generator in generators}.values())


def position(generator: RandomGenerator) -> object:
    """Return a value that changes whenever the generator is drawn from."""
    if generator is np.random and type(bits := generator.get_bit_generator()) is np.random.MT19937:
        # The words and the position among them. Asking NumPy for these takes a twentieth of a small model's step.
        return ctypes.string_at(bits.ctypes.state_address, 4 * (_TWISTER_WORDS + 1))
    if isinstance(generator, torch.Generator | _DeviceGenerator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return repr(generator.get_state(legacy=False))
    return object() if isinstance(generator, random.SystemRandom) else generator.getstate()


def generators_in(holder: object) -> list[RandomGenerator]:
    """Return the generators among an object's attributes, theirs, and so on. Large collections are taken for data."""
    found = [holder]
    seen = {id(holder)}
    for value in found:
        if len(found) < _SEARCH_OBJECTS and not isinstance(value, GENERATOR_TYPES):
            fresh = {id(part): part for part in _parts(value) if id(part) not in seen}
            seen.update(fresh)
            found += fresh.values()
    return [value for value in found if isinstance(value, GENERATOR_TYPES)]


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, list | tuple | dict):
        items: Iterable[object] = value.values() if isinstance(value, dict) else value
        if len(value) > _SEARCH_WIDTH:
            items = ()
        return [*items, *getattr(value, "__dict__", {}).values()]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType | BuiltinMethodType):
        return (value.__self__,)
    return () if isinstance(value, type | ModuleType | Logger) else getattr(value, "__dict__", {}).values()


def fresh_torch_state(stream: Keystream, device: torch.device) -> torch.Tensor:
    """Return a state for PyTorch's generator on `device`, seeded from `stream`."""
    if device.type != "cpu":
        return torch.Generator(device).manual_seed(stream.read(1, np.uint64).item()).get_state()
    # On a CPU, `manual_seed` would keep only 32 bits of the secret.
    state = _FRESH_STATE.copy()
    state[_TORCH_TWISTER].view(np.uint64)[:] = stream.read(_TWISTER_WORDS, np.uint32)
    return torch.from_numpy(state)
