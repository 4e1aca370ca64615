"""Holding Ctrl-C and other signals back until a step is whole."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# What schedulers send before they stop a job, and so what people's handlers save a checkpoint on.
_WARNINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


@contextmanager
def interrupt_deferred(notice: Callable[[], None]) -> Iterator[None]:
    """Turn a first Ctrl-C into a call of `notice`. A second interrupts at once, and a user's own handler is kept."""
    if threading.current_thread() is not threading.main_thread() or (
        signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return

    def defer(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        notice()

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def handlers_deferred() -> Iterator[None]:
    """Run the user's own handlers of those signals after the block, and not wherever the signal strikes."""
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {number: own for number in _WARNINGS if in_main and callable(own := signal.getsignal(number))}
    arrived: list[int] = []
    for number in handlers:
        signal.signal(number, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received in arrived:
            signal.raise_signal(received)
