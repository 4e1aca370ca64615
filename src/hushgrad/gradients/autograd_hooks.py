"""Noticing the hooks that autograd would give a whole microbatch: those on saved tensors, and those on new nodes.

Through such a hook one example could change the others' gradients, so a vectorized pass ends when it meets one. It
looks at every operation, and also whenever a hook is installed, since TorchScript under a hook shows it no operation.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from hushgrad.gradients import internals
from hushgrad.gradients.monkeypatches import Monkeypatches
from hushgrad.gradients.tape import Unbatchable

_THREAD = threading.local()


def refuse_autograd_hooks() -> None:
    """Raise `Unbatchable` if such a hook is active on this thread."""
    if internals.has_foreign_saved_tensor_hooks():
        raise Unbatchable("a hook on saved tensors would be given all the examples at once")
    if not internals.has_no_node_hooks():
        raise Unbatchable("a node_creation_hook may be active, and would be given all the examples at once")


@contextmanager
def new_hooks_noticed(notice: Callable[[Unbatchable], None]) -> Iterator[None]:
    """Return a context that refuses an active hook, and gives `notice` the error for any that this thread installs.

    That error is not raised, since the user's code may go on to remove its hook whatever happens.
    """
    refuse_autograd_hooks()
    outer = getattr(_THREAD, "notice", None)
    _THREAD.notice = notice
    try:
        with _PATCHES:
            yield
    finally:
        _THREAD.notice = outer


def _install(original: Callable[..., None], *hooks: object) -> None:
    original(*hooks)
    if getattr(_THREAD, "notice", None) is not None:
        try:
            refuse_autograd_hooks()
        except Unbatchable as error:
            _THREAD.notice(error)


_PATCHES = Monkeypatches(
    {(module, name): partial(_install, getattr(module, name)) for module, name in internals.HOOK_INSTALLERS}
)
