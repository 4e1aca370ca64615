"""Spectral norm, whose buffers follow the weights and never the data."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm


def iterates(module: nn.Module) -> bool:
    """Whether calling `module` would run a power iteration."""
    return bool(_parametrisations(module) or _hooks(module))


@contextmanager
def advanced_once(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Run each module's power iteration once, and hold it still while the loss runs."""
    with ExitStack() as undo:
        for module in modules:
            if norms := _parametrisations(module):
                with torch.no_grad():
                    module()
            for norm in norms:
                undo.callback(norm.train)
                norm.eval()
            for hook in _hooks(module):
                hook.compute_weight(module, do_power_iteration=True)
                undo.callback(setattr, hook, "n_power_iterations", hook.n_power_iterations)
                hook.n_power_iterations = 0
        yield


def _parametrisations(module: nn.Module) -> list[nn.Module]:
    parts = module if isinstance(module, ParametrizationList) else ()
    return [part for part in parts if isinstance(part, _SpectralNorm) and part.training]


def _hooks(module: nn.Module) -> list[SpectralNorm]:
    hooks = module._forward_pre_hooks.values() if module.training else ()
    return [hook for hook in hooks if isinstance(hook, SpectralNorm)]
