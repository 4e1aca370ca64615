"""Noticing the hooks that autograd would give a whole microbatch: those on saved tensors, and those on new nodes.

Through such a hook one example could change the others' gradients, so a vectorized pass ends when it meets one. A hook
is caught as it is installed, since the code under it, such as TorchScript, need not show the pass any operation.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

from hushgrad.gradients import internals
from hushgrad.gradients.monkeypatches import Monkeypatches

_SAVED_TENSORS = "a hook on saved tensors would be given all the examples at once"
_NEW_NODES = "a node_creation_hook may be active, and would be given all the examples at once"
_REASONS = {internals.PUSH_SAVED_TENSOR_HOOKS: _SAVED_TENSORS, internals.PUSH_NODE_HOOK: _NEW_NODES}
_THREAD = threading.local()


@contextmanager
def autograd_hooks_refused(refuse: Callable[[str], NoReturn]) -> Iterator[None]:
    """Return a context that calls `refuse` with a reason if such a hook is active, or this thread installs one."""
    if internals.has_foreign_saved_tensor_hooks():
        refuse(_SAVED_TENSORS)
    if not internals.has_no_node_hooks():
        refuse(_NEW_NODES)
    outer = getattr(_THREAD, "refuse", None)
    _THREAD.refuse = refuse
    try:
        with _PATCHES:
            yield
    finally:
        _THREAD.refuse = outer


def _install(original: Callable[..., None], reason: str, hook: object, *more: object) -> None:
    refuse = getattr(_THREAD, "refuse", None)
    if refuse is not None and not internals.is_lossless_hook(hook):
        refuse(reason)
    original(hook, *more)


_PATCHES = Monkeypatches(
    {
        (internals.hook_stacks, name): partial(_install, getattr(internals.hook_stacks, name), reason)
        for name, reason in _REASONS.items()
        if hasattr(internals.hook_stacks, name)
    }
)
