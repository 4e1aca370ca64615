"""Stopping on Ctrl-C, SIGTERM and SIGHUP, at a point where the run can be saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_TERMINATIONS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# What schedulers send before they stop a job, and so what people's handlers save a checkpoint on.
_WARNINGS = _TERMINATIONS + [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class Terminated(SystemExit):
    """Ends the process after SIGTERM or SIGHUP, with the status that a shell reports for that signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


# Who is to hear of SIGTERM and SIGHUP, each with the id of its process. Several runs can be under way at once.
_listeners: list[tuple[int, Callable[[Terminated], None]]] = []


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def interrupt_deferred(notice: Callable[[], None]) -> Iterator[None]:
    """Turn a first Ctrl-C into a call of `notice`. A second interrupts at once, and a user's own handler is kept."""
    if not _in_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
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
def termination_caught(notice: Callable[[Terminated], None]) -> Iterator[None]:
    """Call `notice` on a SIGTERM or SIGHUP that would have killed the process. One that is handled or ignored stays so.

    `notice` is given the exception with which to end the process, once it has saved what it must.
    """
    if not _in_main_thread():
        yield
        return
    listener = (os.getpid(), notice)
    _listeners.append(listener)
    for number in _TERMINATIONS:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _notify_listeners)
    try:
        yield
    finally:
        _listeners.remove(listener)
        for number in _TERMINATIONS:
            # The body of a training loop may have installed a handler of its own since.
            if not _listeners and _in_main_thread() and signal.getsignal(number) is _notify_listeners:
                signal.signal(number, signal.SIG_DFL)


def _notify_listeners(number: int, _: object) -> None:
    notices = [notice for process, notice in _listeners if process == os.getpid()]
    if not notices:  # A forked worker has nothing to save.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    with ExitStack() as calls:  # Each is called, even if another raises.
        for notice in notices:
            calls.callback(notice, Terminated(number))


@contextmanager
def stops_postponed() -> Iterator[None]:
    """Let a first Ctrl-C, SIGTERM or SIGHUP take effect only after the block, whose work is paid for but not saved."""
    stops: list[BaseException] = []
    with interrupt_deferred(lambda: stops.append(KeyboardInterrupt())), termination_caught(stops.append):
        yield
    if stops:
        raise stops[0]


@contextmanager
def handlers_deferred() -> Iterator[None]:
    """Run the handlers of a scheduler's signals after the block, and not wherever the signal strikes."""
    numbers = _WARNINGS if _in_main_thread() else []
    handlers = {number: own for number in numbers if callable(own := signal.getsignal(number))}
    arrived: list[int] = []
    process = os.getpid()

    def defer(number: int, frame: FrameType | None) -> None:
        if os.getpid() == process:
            arrived.append(number)
        else:  # A process that was forked in the block never reaches its end.
            handlers[number](number, frame)

    for number in handlers:
        signal.signal(number, defer)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received in arrived:
            signal.raise_signal(received)
