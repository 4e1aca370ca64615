"""Secret seeds for the generators behind dropout and augmentation."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from hushgrad.randomness.keystream import Keystream


@contextmanager
def secret_generators(stream: Keystream, device: torch.device, *, beyond_torch: bool) -> Iterator[None]:
    """Seed the global generators from `stream`, and put their states back afterwards.

    One more example shifts the draws of all that follow it. That is harmless only while the draws
    are unknown, which they are not after `torch.manual_seed(0)`. Putting the states back keeps
    them from counting the examples. `beyond_torch` includes `random` and NumPy, which cost more.
    """
    host_seed, device_seed, python_seed, numpy_seed = stream.read(4, np.uint64).tolist()
    with ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(host_seed)
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(device_seed).get_state(), device)
        if beyond_torch:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            random.seed(python_seed)
            np.random.seed(divmod(numpy_seed, 2**32))
        yield
